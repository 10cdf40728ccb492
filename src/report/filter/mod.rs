//! Choosing records.

mod criteria;
mod matcher;
mod query;

pub use self::criteria::Filter;
pub(super) use self::criteria::covers;
pub(super) use self::matcher::Matcher;
pub(super) use self::query::Query;
use crate::error::Result;
use crate::recording::{Cursor, Record, Recording};

/// The records that pass a [`Filter`], in order of seq. It ends after an error.
pub struct Records<'a> {
    cursor: Option<Cursor<'a>>,
    matcher: Matcher<'a>,
}

impl Iterator for Records<'_> {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        self.cursor.as_mut()?.next_record(&self.matcher).inspect_err(|_| self.cursor = None).transpose()
    }
}

impl Recording {
    /// The records that pass `filter`. It is an error if the filter names what the recording does not have.
    pub fn records(&self, filter: &Filter) -> Result<Records<'_>> {
        Ok(Records { cursor: Some(Cursor::new(self)), matcher: Matcher::new(self, filter)? })
    }

    /// How many records pass `filter`.
    pub fn count(&self, filter: &Filter) -> Result<u64> {
        if filter.tests.is_empty() && !filter.invert {
            return Ok(self.record_count());
        }
        let sums = self.count_selected(&Matcher::new(self, filter)?, |sum: &mut u64, counted| *sum += counted.rows)?;
        Ok(sums.into_iter().sum())
    }
}
