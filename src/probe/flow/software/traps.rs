//! The traps of the software source: at the stops in the traced code, and at each interrupt handler.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::interrupts::Waiting;
use super::stops;
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::{Result, bail};
use crate::probe::flow::code::{Code, Region, Target};
use crate::probe::patch::{Location, Patches, StopReason};
use crate::symbols::{CodeRange, Program};
use crate::sync::lock;
use crate::vm::Hold;

const MAX_STOPS: usize = 1_000_000;
/// A guest may fill any number of IDTs.
const MAX_HANDLERS: usize = 4096;

#[derive(Default)]
pub(super) struct Traps {
    /// The stops in each region of the code.
    stops: Vec<Mutex<Arc<[VirtAddr]>>>,
    handlers: Mutex<BTreeSet<PhysAddr>>,
    pub waiting: Mutex<Waiting>,
    /// How often the traps have come and gone, so odd while they are there. It changes under a hold.
    pub armings: AtomicU64,
}

fn sites(patches: &Patches, region: &Region, stops: &[VirtAddr]) -> Vec<(Location, StopReason)> {
    let in_ram = stops.iter().map(|stop| region.physical(*stop)).filter(|addr| patches.can_patch(*addr));
    in_ram.map(|addr| (Location::Memory(addr), StopReason::Branch)).collect()
}

fn handler_site(addr: PhysAddr) -> (Location, StopReason) {
    (Location::Memory(addr), StopReason::InterruptHandler)
}

impl Traps {
    pub fn plan(&mut self, ranges: &[CodeRange], program: &Program) -> Result<()> {
        let mut count = 0;
        for range in ranges {
            let stops = stops::stops(range, program.code(range.addrs.start));
            count += stops.len();
            if count > MAX_STOPS {
                bail!("the branch trace needs more than the limit of {MAX_STOPS} sites; choose fewer functions");
            }
            self.stops.push(Mutex::new(stops.into()));
        }
        Ok(())
    }

    /// Puts them in place, or takes them away.
    pub fn arm(&self, code: &Code, hold: &Hold<'_>, is_needed: bool) -> Result<()> {
        self.armings.fetch_add(1, Relaxed);
        let patches = &code.target.patches;
        let sites = code.regions.iter().enumerate().flat_map(|(index, it)| sites(patches, it, &self.stops_in(index)));
        if is_needed {
            return patches.add(hold, sites);
        }
        *lock(&self.waiting) = Waiting::default();
        let handlers = std::mem::take(&mut *lock(&self.handlers)).into_iter().map(handler_site);
        patches.remove(hold, sites.chain(handlers))
    }

    pub fn stops_in(&self, region: usize) -> Arc<[VirtAddr]> {
        lock(&self.stops[region]).clone()
    }

    fn is_armed(&self) -> bool {
        self.armings.load(Relaxed) % 2 == 1
    }

    /// Moves the traps of a region that the guest has rewritten.
    pub fn replan(&self, code: &Code, hold: &Hold<'_>, index: usize) -> Result<()> {
        let (region, patches) = (&code.regions[index], &code.target.patches);
        let new: Arc<[VirtAddr]> = stops::stops(&region.range, &region.bytes()).into();
        let old = std::mem::replace(&mut *lock(&self.stops[index]), new.clone());
        if !self.is_armed() {
            return Ok(());
        }
        let only_in = |these: &[VirtAddr], those: &[VirtAddr]| {
            let stops = these.iter().copied().filter(|stop| those.binary_search(stop).is_err());
            sites(patches, region, &Vec::from_iter(stops))
        };
        patches.add(hold, only_in(&new, &old))?;
        patches.remove(hold, only_in(&old, &new))
    }

    pub fn watch_handlers(&self, target: &Target, mut handlers: Vec<PhysAddr>) -> Result<()> {
        handlers.retain(|addr| target.patches.can_patch(*addr) && !lock(&self.handlers).contains(addr));
        if handlers.is_empty() {
            return Ok(());
        }
        let hold = target.pause.hold();
        let mut known = lock(&self.handlers);
        handlers.retain(|addr| self.is_armed() && known.len() < MAX_HANDLERS && known.insert(*addr));
        if known.len() == MAX_HANDLERS {
            target.recorder.note(format!("the branch trace follows only the first {MAX_HANDLERS} interrupt handlers"));
        }
        target.patches.add(&hold, handlers.into_iter().map(handler_site))
    }
}
