//! The source for any host: a trap on each branch, and the packets that a CPU would have made of it.
//!
//! Between two [`stops`] a vCPU can only run straight on or be interrupted, so each handler has a trap as well.

mod interrupts;
mod stops;
mod tap;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use self::interrupts::Waiting;
use self::tap::SoftwareTap;
use super::code::{Code, Region};
use super::source::{SYNC_EVERY, Setting, Settings, Source, Tap};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::{Result, bail};
use crate::probe::live::Engine;
use crate::probe::sites::{Location, Tenant};
use crate::pt::encoder::Encoder;
use crate::recording::branches::StreamInfo;
use crate::symbols::{CodeRange, Program};
use crate::sync::lock;
use crate::vm::{Hold, Vcpu};

const MAX_STOPS: usize = 1_000_000;
/// A guest may fill any number of IDTs.
const MAX_HANDLERS: usize = 4096;
const BUFFER: Setting = Setting {
    name: "buffer",
    about: "bytes that a vCPU gathers before it writes them",
    default: 64 << 10,
    range: (4 << 10, 1 << 30),
};

#[derive(Default)]
pub(super) struct Software {
    buffer: usize,
    sync_every: u64,
    /// The stops in each region of the code.
    stops: Vec<Mutex<Arc<[VirtAddr]>>>,
    handlers: Mutex<BTreeSet<PhysAddr>>,
    waiting: Mutex<Waiting>,
    /// How often the traps have come and gone, so odd while they are there. It changes under a hold.
    armings: AtomicU64,
}

impl Source for Software {
    fn name(&self) -> &'static str {
        "software"
    }

    fn schema(&self) -> &'static [Setting] {
        &[BUFFER, SYNC_EVERY]
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn prepare(&mut self, ranges: Vec<CodeRange>, settings: &Settings, program: &Program) -> Result<Vec<CodeRange>> {
        (self.buffer, self.sync_every) = (settings.get(&BUFFER) as usize, settings.get(&SYNC_EVERY));
        let mut count = 0;
        for range in &ranges {
            let stops = stops::stops(range, program.code(range.addrs.start));
            count += stops.len();
            if count > MAX_STOPS {
                bail!("the branch trace needs more than the limit of {MAX_STOPS} sites; choose fewer functions");
            }
            self.stops.push(Mutex::new(stops.into()));
        }
        Ok(ranges)
    }

    fn arm(&self, engine: &Engine, code: &Code, hold: &Hold<'_>, is_needed: bool) -> Result<()> {
        self.armings.fetch_add(1, Relaxed);
        let sites =
            code.regions.iter().enumerate().flat_map(|(index, region)| sites(engine, region, &self.stops_in(index)));
        if is_needed {
            return engine.add_stops(hold, sites);
        }
        *lock(&self.waiting) = Waiting::default();
        let handlers = std::mem::take(&mut *lock(&self.handlers)).into_iter().map(handler_site);
        engine.sites.remove(hold, &engine.vm.ram, sites.chain(handlers))
    }

    fn tap<'e>(&'e self, engine: &'e Engine, code: &'e Code, _: &Vcpu<'_>) -> Result<(StreamInfo, Box<dyn Tap + 'e>)> {
        Ok((
            StreamInfo { timing: Encoder::TIMING, ..StreamInfo::default() },
            Box::new(SoftwareTap::new(self, engine, code)),
        ))
    }
}

fn sites(engine: &Engine, region: &Region, stops: &[VirtAddr]) -> Vec<(Location, Tenant)> {
    let in_ram = stops.iter().map(|stop| region.physical(*stop)).filter(|addr| engine.can_patch(*addr));
    in_ram.map(|addr| (Location::Memory(addr), Tenant::Branch)).collect()
}

fn handler_site(addr: PhysAddr) -> (Location, Tenant) {
    (Location::Memory(addr), Tenant::Handler)
}

impl Software {
    fn stops_in(&self, region: usize) -> Arc<[VirtAddr]> {
        lock(&self.stops[region]).clone()
    }

    fn is_armed(&self) -> bool {
        self.armings.load(Relaxed) % 2 == 1
    }

    /// Moves the traps of a region that the guest has rewritten.
    fn replan(&self, engine: &Engine, code: &Code, hold: &Hold<'_>, index: usize) -> Result<()> {
        let region = &code.regions[index];
        let new: Arc<[VirtAddr]> = stops::stops(&region.range, &region.bytes()).into();
        let old = std::mem::replace(&mut *lock(&self.stops[index]), new.clone());
        if !self.is_armed() {
            return Ok(());
        }
        let only_in = |these: &[VirtAddr], those: &[VirtAddr]| {
            sites(
                engine,
                region,
                &Vec::from_iter(these.iter().copied().filter(|stop| those.binary_search(stop).is_err())),
            )
        };
        engine.add_stops(hold, only_in(&new, &old))?;
        engine.sites.remove(hold, &engine.vm.ram, only_in(&old, &new))
    }

    fn watch_handlers(&self, engine: &Engine, mut handlers: Vec<PhysAddr>) -> Result<()> {
        handlers.retain(|addr| engine.can_patch(*addr) && !lock(&self.handlers).contains(addr));
        if handlers.is_empty() {
            return Ok(());
        }
        let hold = engine.vm.crew.hold();
        let mut known = lock(&self.handlers);
        handlers.retain(|addr| self.is_armed() && known.len() < MAX_HANDLERS && known.insert(*addr));
        if known.len() == MAX_HANDLERS {
            engine.recorder.note(format!("the branch trace follows only the first {MAX_HANDLERS} interrupt handlers"));
        }
        engine.add_stops(&hold, handlers.into_iter().map(handler_site))
    }
}
