//! Listing and counting the records that pass a filter.

use super::criteria::Filter;
use super::matcher::Matcher;
use crate::error::Result;
use crate::recording::{Cursor, OpenEntries, Record, Recording, Selection};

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

impl Records<'_> {
    /// Exchanges the calls that it has seen begin with those of `other`, to carry them from one batch to the next.
    pub(crate) fn swap_open_entries(&mut self, other: &mut OpenEntries) {
        self.cursor.iter_mut().for_each(|cursor| std::mem::swap(&mut cursor.open_entries, other));
    }
}

impl Recording {
    /// The records that pass `filter`. It is an error if the filter names what the recording does not have.
    pub fn records(&self, filter: &Filter) -> Result<Records<'_>> {
        Ok(Records { cursor: Some(Cursor::new(self)), matcher: Matcher::new(self, filter)? })
    }

    /// How many records pass `filter`.
    pub fn count(&self, filter: &Filter) -> Result<u64> {
        if filter.is_empty() {
            return Ok(self.record_count());
        }
        let matcher = Matcher::new(self, filter)?;
        if matcher.pairs_calls() {
            let (mut cursor, mut count) = (Cursor::new(self), 0);
            while cursor.next(&matcher)?.is_some() {
                count += 1;
            }
            return Ok(count);
        }
        Ok(self.count_selected(&matcher, |sum: &mut u64, counted| *sum += counted.rows)?.into_iter().sum())
    }
}
