//! A row on its way from a vCPU to the disk. The commonest kind travels without an allocation.

use std::mem;

use super::catalog::Site;
use super::model::{FieldId, SiteId};
use super::row::{Detail, Row};
use crate::value::Value;

const SLIM_VALUES: usize = 4;
/// A mebibyte of captures, with room for their bookkeeping.
const MAX_WEIGHT: usize = 3 << 19;

pub(super) enum Cargo {
    /// A few integers at the site's own address.
    Slim {
        site: SiteId,
        vcpu: u8,
        count: u8,
        signed: u8,
        fields: [FieldId; SLIM_VALUES],
        bits: [u64; SLIM_VALUES],
    },
    Whole(Box<Row>),
}

impl Cargo {
    #[inline]
    pub fn slim(row: &Row) -> Option<Self> {
        if !row.details.is_empty() || row.values.len() > SLIM_VALUES {
            return None;
        }
        let (mut signed, mut fields, mut bits) = (0, [FieldId(0); SLIM_VALUES], [0; SLIM_VALUES]);
        for (index, (field, value)) in row.values.iter().enumerate() {
            fields[index] = *field;
            bits[index] = match *value {
                Value::Unsigned(bits) => bits,
                Value::Signed(number) => {
                    signed |= 1 << index;
                    number as u64
                }
                _ => return None,
            };
        }
        let (vcpu, count) = (row.vcpu.try_into().ok()?, row.values.len() as u8);
        Some(Self::Slim { site: row.site, vcpu, count, signed, fields, bits })
    }

    /// Takes the contents of `row`.
    pub fn whole(row: &mut Row) -> Self {
        if row.weight() > MAX_WEIGHT {
            row.values.clear();
            row.details.retain(|detail| !matches!(detail, Detail::Range(_) | Detail::Error(_)));
            row.details.push(Detail::Error("the values of one record may take at most 1 MiB".into()));
        }
        Self::Whole(mem::take(row).into())
    }

    pub fn site(&self) -> SiteId {
        match self {
            Self::Slim { site, .. } => *site,
            Self::Whole(row) => row.site,
        }
    }

    /// About how many bytes it takes in memory.
    pub fn weight(&self) -> usize {
        size_of::<(u64, Self)>() + if let Self::Whole(row) = self { row.weight() } else { 0 }
    }

    pub fn add_duration(&mut self, ns: u64) {
        if let Self::Whole(row) = self {
            row.details.push(Detail::Duration(ns));
        }
    }

    /// Moves its contents to `row`.
    #[inline]
    pub fn unload(&mut self, at: &Site, row: &mut Row) {
        match self {
            Self::Whole(whole) => mem::swap(row, whole),
            Self::Slim { site, vcpu, count, signed, fields, bits } => {
                (row.vcpu, row.site, row.addr, row.place) = ((*vcpu).into(), *site, at.addr, at.place);
                row.details.clear();
                row.values.clear();
                for (index, (field, bits)) in fields.iter().zip(*bits).enumerate().take((*count).into()) {
                    let is_signed = *signed >> index & 1 == 1;
                    row.values
                        .push((*field, if is_signed { Value::Signed(bits as i64) } else { Value::Unsigned(bits) }));
                }
            }
        }
    }
}
