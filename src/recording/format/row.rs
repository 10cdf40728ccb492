//! A record as it is stored: ids in place of names.

use super::model::{FieldId, PlaceId, SiteId, StackId};
use super::timeline::Task;
use crate::addr::VirtAddr;
use crate::value::Value;

/// What one hit captured. Its probe and phase are those of its site.
#[derive(Debug, Clone, Default)]
pub(crate) struct Row {
    pub vcpu: u32,
    pub site: SiteId,
    pub addr: VirtAddr,
    pub place: Option<PlaceId>,
    pub values: Vec<(FieldId, Value)>,
    pub details: Vec<Detail>,
}

/// What only some rows have.
#[derive(Debug, Clone)]
pub(crate) enum Detail {
    /// Shared by the two rows of a pair.
    Id(u64),
    /// The id of the enclosing traced call.
    Parent(u64),
    Depth(u32),
    Caller(VirtAddr, Option<PlaceId>),
    Duration(u64),
    /// The tracer's own nanoseconds within `Duration`.
    Overhead(u64),
    /// By how much `Overhead` may be off. Without this, by half of it.
    Margin(u64),
    Stack(StackId),
    /// Unwinding could not go on, although the stack has more frames.
    StackCut,
    Range(String),
    Correlation(u64),
    Error(String),
    Task(Task),
}

/// Why a hit has no row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unrecorded {
    Filtered,
    ConditionFaulted,
    Counted,
}

/// A row in its place among all the others.
#[derive(Debug, Clone, Default)]
pub(crate) struct Entry {
    pub seq: u64,
    pub time_ns: u64,
    pub row: Row,
    /// For a return, its call's entry, if the cursor pairs them.
    pub entered: Option<Box<Entry>>,
    /// Whether it is a return that has been given the values of that entry.
    pub has_borrowed: bool,
}

impl Entry {
    /// Gives a return the values whose `name` only its entry has, and the entry's stack.
    pub fn borrow_from_entry<'a>(&mut self, name: impl Fn(&FieldId) -> Option<&'a str>) {
        let (row, Some(entered)) = (&mut self.row, &self.entered) else { return };
        let own = std::mem::take(&mut row.values);
        let borrowed = entered.row.values.iter().filter(|(id, _)| own.iter().all(|(known, _)| name(known) != name(id)));
        row.values.extend(borrowed.cloned());
        row.values.extend(own);
        if row.stack().is_none() {
            let stack = entered.row.details.iter().filter(|it| matches!(it, Detail::Stack(_) | Detail::StackCut));
            row.details.extend(stack.cloned());
        }
        row.limit_size();
    }
}

macro_rules! detail_accessors {
    ($($name:ident -> $result:ty: $pattern:pat => $value:expr;)*) => {$(
        pub fn $name(&self) -> Option<$result> {
            self.details.iter().find_map(|detail| if let $pattern = detail { Some($value) } else { None })
        }
    )*};
}

impl Row {
    pub fn new(vcpu: u32, site: SiteId, addr: VirtAddr, place: Option<PlaceId>) -> Self {
        Self { vcpu, site, addr, place, values: Vec::new(), details: Vec::new() }
    }

    /// Makes it an empty row at `addr` and `place`, and keeps its memory.
    #[inline]
    pub fn reset(&mut self, vcpu: u32, site: SiteId, (addr, place): (VirtAddr, Option<PlaceId>)) {
        (self.vcpu, self.site, self.addr, self.place) = (vcpu, site, addr, place);
        self.values.clear();
        self.details.clear();
    }

    detail_accessors! {
        id -> u64: Detail::Id(id) => *id;
        parent -> u64: Detail::Parent(id) => *id;
        depth -> u32: Detail::Depth(depth) => *depth;
        caller -> (VirtAddr, Option<PlaceId>): Detail::Caller(addr, place) => (*addr, *place);
        duration_ns -> u64: Detail::Duration(ns) => *ns;
        overhead_ns -> u64: Detail::Overhead(ns) => *ns;
        stack -> StackId: Detail::Stack(stack) => *stack;
        range -> &str: Detail::Range(name) => name.as_str();
        correlation -> u64: Detail::Correlation(id) => *id;
        error -> &str: Detail::Error(message) => message.as_str();
        task -> &Task: Detail::Task(task) => task;
    }

    /// The duration without the tracer's part of it, as far as that is known.
    pub fn net_ns(&self) -> Option<u64> {
        Some(self.duration_ns()?.saturating_sub(self.overhead_ns().unwrap_or(0)))
    }

    /// By how much [`Self::net_ns`] may be off.
    pub fn margin_ns(&self) -> Option<u64> {
        let stated = self.details.iter().find_map(|it| if let Detail::Margin(ns) = it { Some(*ns) } else { None });
        stated.or(self.overhead_ns().map(|ns| ns / 2)).or(self.duration_ns())
    }

    pub fn stack_is_cut(&self) -> bool {
        self.details.iter().any(|detail| matches!(detail, Detail::StackCut))
    }

    /// About how many bytes the row takes in memory.
    pub fn memory_size(&self) -> usize {
        let values = self.values.iter().map(|(_, value)| value.payload_size());
        let texts = self.range().map_or(0, str::len) + self.error().map_or(0, str::len);
        let fixed = size_of::<Entry>() + size_of_val(&self.values[..]) + size_of_val(&self.details[..]);
        fixed + values.sum::<usize>() + texts
    }

    /// Leaves out its values and texts, and says so, if they are too large.
    pub fn limit_size(&mut self) {
        /// A mebibyte of captures, with room for their bookkeeping.
        const MAX_BYTES: usize = 3 << 19;
        if self.memory_size() > MAX_BYTES {
            self.values.clear();
            self.details.retain(|detail| !matches!(detail, Detail::Range(_) | Detail::Error(_)));
            self.details.push(Detail::Error("the values of one record may take at most 1 MiB".into()));
        }
    }
}
