//! Straight runs of code, each decoded once and linked to those that follow it.

use rustc_hash::FxHashMap;

use crate::addr::VirtAddr;
use crate::pt::branch::{Branch, Exit};
use crate::pt::item::Problem;
use crate::pt::sideband::{Spaces, View};
use crate::x86;

const MAX_INSTRUCTIONS: u32 = 256;
/// At this many runs or views, the cache starts afresh.
const CAPACITY: usize = 1 << 19;
pub(super) const UNKNOWN: u32 = u32::MAX;

/// Instructions up to the first that a packet can be about.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Run {
    pub start: u64,
    pub last: u64,
    pub branch: Branch,
    pub count: u32,
    /// What its addresses mean, for [`Decoder::view`](super::Decoder::view).
    pub(super) view: u32,
    /// The runs at the branch's end and at its target, once they are known.
    pub(super) links: [u32; 2],
}

pub(super) struct Runs<'t> {
    spaces: &'t Spaces,
    pub all: Vec<Run>,
    by_start: FxHashMap<(u32, u64), u32>,
    pub views: Vec<View>,
    view_ids: FxHashMap<View, u32>,
    current: u32,
}

impl<'t> Runs<'t> {
    pub fn new(spaces: &'t Spaces, view: View) -> Self {
        let (all, by_start, views, view_ids) = Default::default();
        let mut runs = Self { spaces, all, by_start, views, view_ids, current: 0 };
        runs.switch(view);
        runs
    }

    pub fn switch(&mut self, view: View) {
        self.current = *self.view_ids.entry(view).or_insert_with(|| {
            self.views.push(view);
            self.views.len() as u32 - 1
        });
    }

    /// Keeps memory bounded. Afterwards, indices from before may be invalid.
    pub fn make_room(&mut self) {
        if self.all.len().max(self.views.len()) >= CAPACITY {
            *self = Self::new(self.spaces, self.views[self.current as usize]);
        }
    }

    /// The run at `ip`, or [`UNKNOWN`] if it has yet to be decoded.
    #[inline]
    pub fn known(&self, ip: u64) -> u32 {
        self.by_start.get(&(self.current, ip)).copied().unwrap_or(UNKNOWN)
    }

    pub fn at(&mut self, ip: u64) -> Result<u32, Problem> {
        if let Some(known) = self.by_start.get(&(self.current, ip)) {
            return Ok(*known);
        }
        self.all.push(self.decode(ip, |_| false)?);
        self.by_start.insert((self.current, ip), self.all.len() as u32 - 1);
        Ok(self.all.len() as u32 - 1)
    }

    /// The run from `start`, cut short where it `stops_at` the address of the next instruction.
    pub fn decode(&self, start: u64, stops_at: impl Fn(u64) -> bool) -> Result<Run, Problem> {
        let branch = self.instruction(start)?;
        let mut run = Run { start, last: start, branch, count: 1, view: self.current, links: [UNKNOWN; 2] };
        while run.branch.exit == Exit::Next
            && run.count < MAX_INSTRUCTIONS
            && !stops_at(run.branch.end)
            && let Ok(branch) = self.instruction(run.branch.end)
        {
            run = Run { last: run.branch.end, branch, count: run.count + 1, ..run };
        }
        Ok(run)
    }

    fn instruction(&self, ip: u64) -> Result<Branch, Problem> {
        let view = &self.views[self.current as usize];
        let (_, bytes, count) = self.spaces.fetch(view, VirtAddr(ip)).ok_or(Problem::MissingCode)?;
        let instruction = x86::decode(&bytes[..count], ip, view.bitness());
        if instruction.is_invalid() { Err(Problem::BadInstruction) } else { Ok(Branch::of(&instruction, ip)) }
    }
}
