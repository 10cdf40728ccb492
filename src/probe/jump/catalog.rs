//! What the entries and counters in a log stand for.

use std::sync::Arc;

use iced_x86::Instruction;

use super::direct::DirectRow;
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
    pub direct: Option<DirectRow>,
}

impl EntryKind {
    pub fn registers(&self) -> impl Iterator<Item = usize> {
        let mut rest = self.needs.registers;
        std::iter::from_fn(move || {
            let index = (rest != 0).then(|| rest.trailing_zeros() as usize);
            rest &= rest.wrapping_sub(1);
            index
        })
    }

    pub fn size(&self) -> u64 {
        8 * (2 + self.needs.words() as u64)
    }
}
