//! A row on its way from a vCPU to the disk. The commonest kind travels without an allocation.

use std::mem;

use crate::recording::format::model::SiteId;
use crate::recording::format::row::{Detail, Row};
use crate::recording::format::slim::Slim;

/// A mebibyte of captures, with room for their bookkeeping.
const MAX_WEIGHT: usize = 3 << 19;

pub(super) enum Cargo {
    /// With its vCPU.
    Slim(u8, Slim),
    Whole(Box<Row>),
}

impl Cargo {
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
            Self::Slim(_, slim) => slim.site,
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
}
