//! Moving through a stream in either direction.
//!
//! Packets decode only forwards. So the cursor keeps one window of items, and checkpoints of the decoder from which it
//! can fill any other.

use super::decoder::{Checkpoint, Decoder, Run, Step};
use super::item::{Instruction, Item, Kind};
use super::sideband::Spaces;
use crate::addr::VirtAddr;
use crate::pt::branch::Branch;
use crate::x86;

const WINDOW: u64 = 1 << 13;
/// At this many checkpoints, every other one is dropped.
const MAX_CHECKPOINTS: usize = 4096;

/// Where to put a [`Cursor`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Seek {
    /// After this many items, which is before the item with this id.
    Start(u64),
    /// Before this many of the last items.
    End(u64),
    /// Before the first item at or after this time.
    Time(u64),
}

/// A place between two items of a stream. As an iterator it moves forwards. Its memory does not grow with the stream.
pub struct Cursor<'t> {
    decoder: Decoder<'t>,
    spaces: &'t Spaces,
    vcpu: u32,
    /// The id of the item after the cursor.
    position: u64,
    /// The id of the first item of the decoder's next step.
    decoded: u64,
    /// Items up to `decoded`, without a gap.
    window: Vec<Item>,
    checkpoints: Vec<(u64, Checkpoint)>,
    spacing: u64,
    length: Option<u64>,
}

impl<'t> Cursor<'t> {
    pub(super) fn new(decoder: Decoder<'t>, spaces: &'t Spaces, vcpu: u32) -> Self {
        let (checkpoints, window) = (vec![(0, decoder.checkpoint())], Vec::new());
        Self { decoder, spaces, vcpu, position: 0, decoded: 0, window, checkpoints, spacing: WINDOW, length: None }
    }

    /// The id of the item that [`next`](Iterator::next) would give.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Moves back over one item, and gives it.
    pub fn previous(&mut self) -> Option<Item> {
        let item = self.item(self.position.checked_sub(1)?)?;
        self.position = item.id;
        Some(item)
    }

    /// Moves the cursor, no further than either end, and gives its new position.
    ///
    /// The first move to a place decodes all that comes before it.
    pub fn seek(&mut self, to: Seek) -> u64 {
        self.position = match to {
            Seek::Start(id) if self.item(id).is_some() => id,
            Seek::Start(_) => self.length(),
            Seek::End(count) => self.length().saturating_sub(count),
            Seek::Time(time_ns) => {
                self.restore(self.checkpoints.partition_point(|(_, point)| point.time_ns() < time_ns));
                let mut first = self.decoded;
                while self.step().is_some() && self.decoder.time_ns() < time_ns {
                    first = self.decoded;
                }
                first
            }
        };
        self.position
    }

    fn length(&mut self) -> u64 {
        if self.length.is_none() {
            self.restore(self.checkpoints.len());
            while self.step().is_some() {}
        }
        self.length.unwrap_or(0)
    }

    /// Goes to the last of the first `count` checkpoints.
    fn restore(&mut self, count: usize) {
        let (id, checkpoint) = &self.checkpoints[count.saturating_sub(1)];
        self.decoder.restore(checkpoint);
        self.decoded = *id;
        self.window.clear();
    }

    fn item(&mut self, id: u64) -> Option<Item> {
        let in_window = |cursor: &Self| cursor.window.get(id.checked_sub(cursor.window.first()?.id)? as usize).copied();
        if in_window(self).is_none() && self.length.is_none_or(|length| id < length) {
            self.fill(if id == self.decoded { id } else { id - id % WINDOW });
        }
        in_window(self)
    }

    fn fill(&mut self, first: u64) {
        let earlier = self.checkpoints.partition_point(|(id, _)| *id <= first);
        if !(self.checkpoints[earlier - 1].0..=first).contains(&self.decoded) {
            self.restore(earlier);
        }
        self.window.clear();
        while self.decoded < first.saturating_add(WINDOW) {
            let id = self.decoded;
            let Some(step) = self.step() else { break };
            let (vcpu, time_ns, thread) = (self.vcpu, self.decoder.time_ns(), self.decoder.thread());
            let item = |addr, kind| Item { id, vcpu, time_ns, addr: VirtAddr(addr), kind, thread };
            match step {
                _ if self.decoded <= first => {}
                Step::Ran(run, _) => self.expand(id, &run),
                Step::Event(event, addr) => self.window.push(item(addr, Kind::Event(event))),
                Step::Error(problem, addr) => self.window.push(item(addr, Kind::Error(problem))),
            }
        }
    }

    fn step(&mut self) -> Option<Step> {
        let last = self.checkpoints[self.checkpoints.len() - 1].0;
        if self.decoded >= last + self.spacing && self.decoder.is_between_steps() {
            if self.checkpoints.len() == MAX_CHECKPOINTS {
                self.checkpoints = self.checkpoints.drain(..).step_by(2).collect();
                self.spacing *= 2;
            }
            self.checkpoints.push((self.decoded, self.decoder.checkpoint()));
        }
        let step = self.decoder.next();
        match step {
            Some(Step::Ran(run, _)) => self.decoded += u64::from(run.count),
            Some(_) => self.decoded += 1,
            None => self.length = Some(self.decoded),
        }
        step
    }

    fn expand(&mut self, first_id: u64, run: &Run) {
        let (view, mut addr) = (self.decoder.view(run), VirtAddr(run.start));
        let (vcpu, time_ns, is_speculative) = (self.vcpu, self.decoder.time_ns(), self.decoder.is_speculative());
        for id in first_id..first_id + u64::from(run.count) {
            let (mapping, mut bytes, _) = self.spaces.fetch(&view, addr).unwrap_or_default();
            let (decoded, bitness) = (x86::decode(&bytes, addr.0, view.bitness()), view.bitness());
            let (size, is_branch) = (decoded.len(), Branch::of(&decoded, addr.0).exit.is_branch());
            bytes[size..].fill(0);
            let instruction =
                Instruction { addr, bytes, size: size as u8, bitness, is_branch, is_speculative, mapping };
            self.window.push(Item {
                id,
                vcpu,
                time_ns,
                addr,
                kind: Kind::Instruction(instruction),
                thread: self.decoder.thread(),
            });
            addr = addr + size as u64;
        }
    }
}

impl Iterator for Cursor<'_> {
    type Item = Item;

    fn next(&mut self) -> Option<Item> {
        self.item(self.position).inspect(|_| self.position += 1)
    }
}
