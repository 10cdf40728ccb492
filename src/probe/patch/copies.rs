//! Recognising a trap that the guest has copied along with its code, as a fork or a boot sector does.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::addr::PhysAddr;
use crate::probe::hook::Hook;

/// How many bytes are kept on either side of a trap.
const SIDE: usize = 16;
/// So many of them must be equal, in a row but for other traps.
const ENOUGH: usize = 12;
/// And so many must differ from each other, since padding is alike everywhere.
const ENOUGH_DISTINCT: usize = 8;

pub(super) type Surroundings = [u8; 2 * SIDE];

/// What lay around each hook's first trap. It outlives the site, as a copy may.
#[derive(Default)]
pub(super) struct TrapHistory(FxHashMap<usize, (Arc<Hook>, PhysAddr, Surroundings)>);

/// One way to explain a trap instruction at a place where guestflow has put none.
pub(crate) struct CopiedTrap {
    pub hook: Arc<Hook>,
    /// The guest's own bytes, for that trap and those next to it.
    pub originals: Vec<(PhysAddr, u8)>,
}

pub(super) fn surroundings(addr: PhysAddr, byte: impl Fn(PhysAddr) -> Option<u8>) -> Surroundings {
    std::array::from_fn(|index| byte(addr.back(SIDE as u64) + index as u64).unwrap_or(0))
}

impl TrapHistory {
    /// `read` gives the guest's own bytes.
    pub fn remember(&mut self, hook: &Arc<Hook>, addr: PhysAddr, read: impl FnOnce() -> Surroundings) {
        self.0.entry(Arc::as_ptr(hook).addr()).or_insert_with(|| (hook.clone(), addr, read()));
    }

    /// The best explanations for the `trap` at `addr`, which lies in the middle of `found`.
    pub fn explain(&self, addr: PhysAddr, found: &Surroundings, trap: u8) -> Vec<CopiedTrap> {
        // At its own place it is the guest's own, unless that memory has held several programs.
        let others = self.0.values().filter(|(hook, own, _)| *own != addr || hook.probe.object.is_some());
        let scored = others.filter(|(.., known)| known[SIDE] != trap).filter_map(|(hook, _, known)| {
            let agrees = |index: &usize| found[*index] == known[*index] || found[*index] == trap;
            let run =
                SIDE - (0..SIDE).rev().take_while(agrees).count()..SIDE + (SIDE..2 * SIDE).take_while(agrees).count();
            let equal = Vec::from_iter(found[run.clone()].iter().filter(|byte| **byte != trap));
            let is_enough = equal.len() >= ENOUGH && BTreeSet::from_iter(&equal).len() >= ENOUGH_DISTINCT;
            is_enough.then_some((equal.len(), hook, known, run))
        });
        let scored = Vec::from_iter(scored);
        let best = scored.iter().map(|(equal, ..)| *equal).max();
        let explanations =
            scored.into_iter().filter(|(equal, ..)| Some(*equal) == best).map(|(_, hook, known, run)| {
                let traps = run.filter(|index| found[*index] != known[*index]);
                let originals = traps.map(|index| (addr.back(SIDE as u64) + index as u64, known[index])).collect();
                CopiedTrap { hook: hook.clone(), originals }
            });
        explanations.collect()
    }
}
