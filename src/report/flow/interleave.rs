//! Putting one vCPU's records among its instructions.
//!
//! Items take their time from the packet that proved them, which comes after they ran. So a record belongs to the first
//! items that are no older than it, and among those to the instruction at its address.

use std::collections::VecDeque;
use std::iter::{self, Peekable};

use crate::error::Result;
use crate::pt::{Cursor, Event, Item, Kind};
use crate::recording::{Phase, Record};

/// Items of one time are taken together, but never across a multiple of this among their ids.
const MAX_GROUP: u64 = 1 << 16;

type Items<'a> = Box<dyn Iterator<Item = Item> + 'a>;
pub(super) type Records<'a> = Box<dyn Iterator<Item = Result<Record>> + 'a>;

pub(super) enum Row {
    Item(Item),
    Record(Box<Record>),
}

impl Row {
    pub fn time_ns(&self) -> u64 {
        match self {
            Self::Item(item) => item.time_ns,
            Self::Record(record) => record.time_ns(),
        }
    }
}

pub(super) struct Interleaved<'t> {
    items: Peekable<Items<'t>>,
    records: Peekable<Records<'t>>,
    is_backwards: bool,
    /// What is left of the present items of one time, in the order in which they are shown.
    group: VecDeque<Item>,
    group_time: u64,
    /// How many of those come before the next record, if that is among them.
    before_record: Option<usize>,
}

impl<'t> Interleaved<'t> {
    pub fn new(mut cursor: Cursor<'t>, records: Records<'t>, is_backwards: bool) -> Self {
        let items: Items =
            Box::new(iter::from_fn(move || if is_backwards { cursor.previous() } else { cursor.next() }));
        let (items, records) = (items.peekable(), records.peekable());
        // Backwards, the records that are newer than every item come first, as a group of their own.
        let group_time = if is_backwards { u64::MAX } else { 0 };
        Self { items, records, is_backwards, group: VecDeque::new(), group_time, before_record: None }
    }

    fn next_group(&mut self) -> Option<()> {
        let first = self.items.next()?;
        let belongs = |item: &Item| item.time_ns == first.time_ns && item.id / MAX_GROUP == first.id / MAX_GROUP;
        self.group.push_back(first);
        self.group.extend(iter::from_fn(|| self.items.next_if(belongs)));
        self.group_time = first.time_ns;
        Some(())
    }

    /// Where in the group the next record goes, if it belongs there.
    fn place_record(&mut self) -> Option<usize> {
        let Ok(record) = self.records.peek()? else { return Some(0) };
        let following = self.items.peek().map(|item| item.time_ns);
        let belongs = match following {
            _ if !self.is_backwards && record.time_ns() <= self.group_time => true,
            Some(older) if self.is_backwards => record.time_ns() > older,
            None if !self.is_backwards => return self.group.is_empty().then_some(0),
            following => following.is_none(),
        };
        let is_instruction = |item: &Item| matches!(item.kind, Kind::Instruction(_));
        // The instruction may not have completed.
        let stands_for_one = |item: &Item| matches!(item.kind, Kind::Event(Event::Suspended | Event::Interrupt(_)));
        let is_its = |item: &Item| item.addr == record.addr() && (is_instruction(item) || stands_for_one(item));
        let (own, comes_after) = match record.phase() {
            _ if !belongs => return None,
            Phase::Return if self.is_backwards => (self.group.iter().position(is_instruction), true),
            Phase::Return => (self.group.iter().rposition(is_instruction), true),
            phase => (self.group.iter().position(is_its), phase == Phase::After),
        };
        // A record from outside the traced code comes before the event of going back into that.
        let is_outside = self.is_backwards && !self.group.iter().any(is_instruction);
        Some(own.map_or(if is_outside { self.group.len() } else { 0 }, |own| {
            own + usize::from(comes_after != self.is_backwards)
        }))
    }
}

impl Iterator for Interleaved<'_> {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            self.before_record = self.before_record.or_else(|| self.place_record());
            if self.before_record.take_if(|count| *count == 0).is_some() {
                return Some(self.records.next()?.map(|record| Row::Record(record.into())));
            } else if let Some(item) = self.group.pop_front() {
                self.before_record = self.before_record.map(|count| count - 1);
                return Some(Ok(Row::Item(item)));
            }
            self.next_group()?;
        }
    }
}
