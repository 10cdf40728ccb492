//! What the entries and counters in a log stand for.

use std::sync::Arc;

use iced_x86::Instruction;

use crate::probe::hook::Hook;
use crate::probe::plan::Needs;
use crate::recording::{ProbeId, SiteId, Unrecorded};

/// A log names each kind and each counter by its index here.
#[derive(Default)]
pub(super) struct Catalog {
    pub kinds: Vec<Arc<EntryKind>>,
    pub counters: Vec<(ProbeId, SiteId, Unrecorded)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Half {
    Whole,
    /// Before an instruction whose result the next entry has.
    First,
    Second,
}

/// An entry's words are the TSC, its kind's tag, and what `needs` lists, in that order.
#[derive(Clone)]
pub(super) struct EntryKind {
    pub instruction: Instruction,
    pub hooks: Vec<Arc<Hook>>,
    pub needs: Needs,
    pub half: Half,
    /// The stub has tested the condition of its one hook, and logs only hits that get a record.
    pub is_filtered: bool,
    /// The instruction is a stop of the branch trace.
    pub is_traced: bool,
}

impl EntryKind {
    pub fn size(&self) -> u64 {
        8 * (2 + self.needs.words() as u64)
    }
}
