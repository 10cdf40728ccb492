//! Keeping patches from the kernel's sight, from the entry of one of its functions to the return.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Mutex;

use iced_x86::Code;

use super::Stopped;
use super::patchers::BRANCH;
use super::programs::Mapping;
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::probe::sites::{Location, Tenant};
use crate::sync::lock;
use crate::vm::{Hold, Vcpu};
use crate::x86::{self, MAX_INSTRUCTION};

/// More than there can be callers at once, unless the guest never lets them return.
const MAX_GUARDS: usize = 4096;

#[derive(Default)]
pub(super) struct Cover {
    /// Pages on which every access exits, so that probes fire although nothing is patched.
    pub hidden: Vec<PhysAddr>,
    /// Sites that cannot fire meanwhile. With these, all pages are open to writes, and interrupts wait.
    pub bare: Option<BTreeSet<PhysAddr>>,
    /// The entries of the functions with bare sites, to learn if one of them runs after all.
    pub alarms: BTreeSet<PhysAddr>,
    /// Code whose instructions may start elsewhere afterwards.
    pub rewritten: Vec<Range<VirtAddr>>,
    /// Where the function maps pages of a probed program.
    pub maps: Option<Mapping>,
}

struct Guard {
    /// Where the function's return address lies, and where that leads.
    slot: VirtAddr,
    resume: PhysAddr,
    cover: Cover,
}

impl Guard {
    fn tenants(&self) -> impl Iterator<Item = (Location, Tenant)> {
        self.cover.alarms.iter().chain([&self.resume]).map(|addr| (Location::Memory(*addr), Tenant::Os(self.slot.0)))
    }
}

/// Its lock is never kept while waiting for a hold.
#[derive(Default)]
pub(super) struct Guards(Mutex<Vec<Guard>>);

impl Guards {
    /// Applies `cover` until the function that is being entered returns.
    pub fn raise(&self, mut cover: Cover, at: Stopped<'_>, vcpu: &mut Vcpu<'_>) -> Result<()> {
        let (engine, slot) = (at.engine, at.cpu.stack_top());
        let Some(resume) = at.pointer(slot).and_then(|caller| at.physical(caller)) else { return Ok(()) };
        let hold = engine.vm.crew.hold();
        let mut guards = lock(&self.0);
        if guards.len() >= MAX_GUARDS || guards.iter().any(|guard| guard.cover.bare.is_some()) {
            return Ok(());
        }
        if cover.bare.as_ref().is_some_and(|bare| bare.contains(&resume))
            || cover.rewritten.iter().any(|code| at.pointer(slot).is_some_and(|caller| code.contains(&caller)))
        {
            cover.hidden.push(resume.page());
        }
        let guard = Guard { slot, resume, cover };
        engine.sites.add(&hold, &engine.vm.ram, guard.tenants())?;
        engine.sites.pin(&hold, &engine.vm.ram, &guard.cover.hidden, true)?;
        if let Some(bare) = &guard.cover.bare {
            engine.sites.lift(&hold, &engine.vm.ram, Some(bare.clone()))?;
            vcpu.defer_interrupts(true)?;
        }
        guards.push(guard);
        Ok(())
    }

    /// Ends the guards whose function has just returned, and gives what those have mapped.
    pub fn reached(&self, at: Stopped<'_>, vcpu: &mut Vcpu<'_>) -> Result<Vec<Mapping>> {
        let (engine, here) = (at.engine, at.physical(at.cpu.pc()));
        let mut guards = lock(&self.0);
        if here.is_some_and(|here| guards.iter().any(|guard| guard.cover.alarms.contains(&here))) {
            let warning = "a probed function ran while the booting kernel patched it, so hits may be missing";
            engine.warn_once(warning, at.cpu.pc());
        }
        let has_returned = |guard: &mut Guard| Some(guard.resume) == here && guard.slot + 8 == at.cpu.stack_top();
        let ended = Vec::from_iter(guards.extract_if(.., has_returned));
        drop(guards);
        for guard in &ended {
            let hold = engine.vm.crew.hold();
            guard.cover.rewritten.iter().for_each(|code| realign(code, at, &hold));
            engine.sites.remove(&hold, &engine.vm.ram, guard.tenants())?;
            engine.sites.pin(&hold, &engine.vm.ram, &guard.cover.hidden, false)?;
            if guard.cover.bare.is_some() {
                engine.sites.lift(&hold, &engine.vm.ram, None)?;
                vcpu.defer_interrupts(false)?;
            }
        }
        Ok(ended.into_iter().filter_map(|guard| guard.cover.maps).collect())
    }
}

/// Leaves bare the sites that now lie inside an instruction of `code`, and patches again those that no longer do.
fn realign(code: &Range<VirtAddr>, at: Stopped<'_>, hold: &Hold<'_>) {
    const INT3: u64 = 0xcc;
    const MAX_LENGTH: u64 = 4096;
    let (engine, length) = (at.engine, (code.end - code.start).clamp(BRANCH, MAX_LENGTH));
    // The kernel replaces an instruction in three steps, and its first byte is `int3` until the last.
    if at.number(code.start.back(1), 1) == Some(INT3) {
        return;
    }
    let bytes = at.bytes(code.start, length as usize + MAX_INSTRUCTION);
    let instructions = x86::sweep(&bytes, code.start, at.cpu.bitness());
    for instruction in
        instructions.take_while(|found| VirtAddr(found.ip()) - code.start < length && found.code() != Code::Int3)
    {
        for (addr, site) in at.sites(VirtAddr(instruction.ip())..VirtAddr(instruction.next_ip())) {
            let is_inside = addr.0 != instruction.ip();
            engine.sites.displace(hold, &engine.vm.ram, site, is_inside);
            if is_inside && engine.sites.has_hooks(site) {
                engine.warn_once("the kernel wrote another instruction over a site, which cannot fire meanwhile", addr);
            }
        }
    }
}
