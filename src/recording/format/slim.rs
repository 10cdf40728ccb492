//! The commonest kind of row, in a form that needs no allocation.

use super::catalog::Site;
use super::model::{FieldId, SiteId};
use super::row::Row;
use crate::value::Value;

const SLIM_VALUES: usize = 4;

/// A row of a few integers, at its site's own address.
#[derive(Clone, Copy)]
pub(crate) struct Slim {
    pub(in crate::recording) site: SiteId,
    count: u8,
    /// A bit for each value.
    signed: u8,
    fields: [FieldId; SLIM_VALUES],
    pub bits: [u64; SLIM_VALUES],
}

impl Slim {
    pub fn new(site: SiteId) -> Self {
        Self { site, count: 0, signed: 0, fields: [FieldId(0); SLIM_VALUES], bits: [0; SLIM_VALUES] }
    }

    /// `None` if there is no room.
    pub fn add(&mut self, field: FieldId, bits: u64, is_signed: bool) -> Option<()> {
        let index = usize::from(self.count);
        (*self.fields.get_mut(index)?, self.bits[index]) = (field, bits);
        (self.count, self.signed) = (self.count + 1, self.signed | u8::from(is_signed) << index);
        Some(())
    }

    pub(in crate::recording) fn of(row: &Row) -> Option<Self> {
        let mut slim = row.details.is_empty().then(|| Self::new(row.site))?;
        for (field, value) in &row.values {
            match *value {
                Value::Unsigned(bits) => slim.add(*field, bits, false)?,
                Value::Signed(number) => slim.add(*field, number as u64, true)?,
                _ => return None,
            }
        }
        Some(slim)
    }

    /// Each value's field and bits, and whether it is signed.
    #[inline]
    pub(in crate::recording) fn values(&self) -> impl Iterator<Item = (FieldId, u64, bool)> {
        let value = |index: usize| (self.fields[index], self.bits[index], self.signed >> index & 1 == 1);
        (0..usize::from(self.count).min(SLIM_VALUES)).map(value)
    }

    pub(in crate::recording) fn to_row(self, vcpu: u32, site: &Site) -> Row {
        let value = |bits, is_signed| if is_signed { Value::Signed(bits as i64) } else { Value::Unsigned(bits) };
        let values = self.values().map(|(field, bits, is_signed)| (field, value(bits, is_signed))).collect();
        Row { values, ..Row::new(vcpu, self.site, site.addr, site.place) }
    }
}
