//! Rows on their way from a vCPU to the disk.
//!
//! They lie flat in three lists. A row with memory of its own would be allocated on one thread and freed on another, which
//! costs more than all the rest of a hit.

use std::collections::VecDeque;

use crate::addr::VirtAddr;
use crate::recording::format::model::{FieldId, PlaceId, SiteId};
use crate::recording::format::row::{Detail, Row};
use crate::recording::format::slim::Slim;
use crate::value::Value;

/// A mebibyte of captures, with room for their bookkeeping.
const MAX_BYTES: usize = 3 << 19;

/// A row with its time.
pub(super) type TimedRow = (u64, QueuedRow);

#[derive(Default)]
pub(super) struct Queue {
    pub rows: Vec<TimedRow>,
    pub parts: Parts,
}

/// A row whose values and details, if it has any, are in the queue's [`Parts`].
pub(super) enum QueuedRow {
    /// With its vCPU.
    Slim(u8, Slim),
    Full(Head),
}

/// A row, with the numbers of its values and details in their place.
pub(super) struct Head {
    vcpu: u32,
    site: SiteId,
    addr: VirtAddr,
    place: Option<PlaceId>,
    values: usize,
    details: usize,
    /// What those take in memory.
    bytes: usize,
}

/// What belongs to the heads, in their order.
#[derive(Default)]
pub(super) struct Parts {
    values: VecDeque<(FieldId, Value)>,
    details: VecDeque<Detail>,
}

impl Queue {
    /// Takes the values and details of `row`, and returns about how many bytes the queue has grown by.
    pub fn push(&mut self, time_ns: u64, row: &mut Row) -> usize {
        let mut bytes = row.memory_size();
        if bytes > MAX_BYTES {
            row.values.clear();
            row.details.retain(|detail| !matches!(detail, Detail::Range(_) | Detail::Error(_)));
            row.details.push(Detail::Error("the values of one record may take at most 1 MiB".into()));
            bytes = row.memory_size();
        }
        let Row { vcpu, site, addr, place, .. } = *row;
        let (values, details) = (row.values.len(), row.details.len());
        self.rows.push((time_ns, QueuedRow::Full(Head { vcpu, site, addr, place, values, details, bytes })));
        self.parts.values.extend(row.values.drain(..));
        self.parts.details.extend(row.details.drain(..));
        size_of::<TimedRow>() + bytes
    }

    /// As [`Self::push`], for the commonest kind of row.
    #[inline]
    pub fn push_slim(&mut self, vcpu: u32, rows: impl Iterator<Item = (u64, Slim)>) -> usize {
        let before = self.rows.len();
        self.rows.extend(rows.map(|(time_ns, slim)| (time_ns, QueuedRow::Slim(vcpu as u8, slim))));
        size_of_val(&self.rows[before..])
    }

    /// Moves all rows but the first `kept` to `other`, and returns their bytes.
    pub fn move_tail(&mut self, kept: usize, other: &mut Self) -> usize {
        let (mut values, mut details) = (self.parts.values.len(), self.parts.details.len());
        let mut bytes = size_of_val(&self.rows[kept..]);
        for (_, queued) in &self.rows[kept..] {
            if let QueuedRow::Full(head) = queued {
                (values, details, bytes) = (values - head.values, details - head.details, bytes + head.bytes);
            }
        }
        other.rows.extend(self.rows.drain(kept..));
        other.parts.values.extend(self.parts.values.drain(values..));
        other.parts.details.extend(self.parts.details.drain(details..));
        bytes
    }

    pub fn clear(&mut self) {
        self.rows.clear();
        self.parts.values.clear();
        self.parts.details.clear();
    }
}

impl QueuedRow {
    pub fn site(&self) -> SiteId {
        match self {
            Self::Slim(_, slim) => slim.site,
            Self::Full(head) => head.site,
        }
    }
}

impl Parts {
    /// Makes `row` the row of `head`, which must be the oldest that has not been unpacked.
    pub fn unpack(&mut self, head: &Head, row: &mut Row) {
        (row.vcpu, row.site, row.addr, row.place) = (head.vcpu, head.site, head.addr, head.place);
        row.values.clear();
        row.values.extend(self.values.drain(..head.values));
        row.details.clear();
        row.details.extend(self.details.drain(..head.details));
    }
}
