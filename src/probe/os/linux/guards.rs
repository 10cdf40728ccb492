//! Keeping patches out of the way of one of the kernel's functions, from its entry to its return.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use iced_x86::{Code, Instruction};

use super::stopped::Stopped;
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::probe::notify::Warnings;
use crate::probe::patch::{Location, Patches, StopReason};
use crate::sync::lock;
use crate::vm::{Hold, Pause, Vcpu};
use crate::x86::{self, MAX_INSTRUCTION};

/// The length of a near call or jump, which is what the kernel most often replaces.
pub(super) const BRANCH: u64 = 5;
/// More than there can be callers at once, unless the guest never lets them return.
const MAX_GUARDS: usize = 4096;

/// What is to hold while the function runs, and to be looked at when it returns.
#[derive(Default)]
pub(super) struct Guard {
    /// Pages that it reads or writes. Every access to them exits, so probes there fire although nothing is patched.
    pub unpatched: Vec<PhysAddr>,
    /// For a bulk rewrite, the sites that cannot fire meanwhile. All other pages are then writable, and interrupts wait.
    pub suspended: Option<BTreeSet<PhysAddr>>,
    /// The entries of the functions with suspended sites, to learn if one of them runs after all.
    pub suspended_functions: BTreeSet<PhysAddr>,
    /// Code whose instructions may start elsewhere afterwards.
    pub rewritten: Vec<Range<VirtAddr>>,
    /// Where the function maps pages of a probed program.
    pub maps: Option<Mapping>,
}

/// A stretch of an address space that holds code from a probed file.
pub(super) struct Mapping {
    pub name: String,
    /// The file's `address_space`.
    pub cache: VirtAddr,
    pub start: VirtAddr,
    pub size: u64,
    pub file_offset: u64,
}

struct GuardedCall {
    /// Where the function's return address lies, and where that leads.
    slot: VirtAddr,
    resume: PhysAddr,
    guard: Guard,
}

impl GuardedCall {
    fn stops(&self) -> impl Iterator<Item = (Location, StopReason)> {
        let addrs = self.guard.suspended_functions.iter().chain([&self.resume]);
        addrs.map(|addr| (Location::Memory(*addr), StopReason::Os(self.slot.0)))
    }
}

pub(super) struct Guards {
    pause: Arc<Pause>,
    patches: Arc<Patches>,
    warnings: Arc<Warnings>,
    /// Its lock is never kept while waiting for a hold.
    calls: Mutex<Vec<GuardedCall>>,
}

impl Guards {
    pub fn new(pause: Arc<Pause>, patches: Arc<Patches>, warnings: Arc<Warnings>) -> Self {
        Self { pause, patches, warnings, calls: Mutex::default() }
    }

    /// Applies `guard` until the function that is being entered returns.
    pub fn begin(&self, mut guard: Guard, at: Stopped<'_>, vcpu: &mut Vcpu<'_>) -> Result<()> {
        let slot = at.cpu.stack_top();
        let Some((caller, resume)) = at.pointer(slot).and_then(|it| Some((it, at.physical(it)?))) else {
            return Ok(());
        };
        let (hold, mut calls) = (self.pause.hold(), lock(&self.calls));
        if calls.len() >= MAX_GUARDS || calls.iter().any(|call| call.guard.suspended.is_some()) {
            return Ok(());
        }
        let is_return_unpatchable = guard.suspended.as_ref().is_some_and(|sites| sites.contains(&resume))
            || guard.rewritten.iter().any(|code| code.contains(&caller));
        guard.unpatched.extend(is_return_unpatchable.then(|| resume.page()));
        let call = GuardedCall { slot, resume, guard };
        self.patches.add(&hold, call.stops())?;
        self.patches.keep_unpatched(&hold, &call.guard.unpatched, true)?;
        if call.guard.suspended.is_some() {
            self.patches.set_bulk_rewrite(&hold, call.guard.suspended.clone())?;
            vcpu.defer_interrupts(true)?;
        }
        calls.push(call);
        Ok(())
    }

    /// Ends the guards whose function has just returned, and gives what those have mapped.
    pub fn reached(&self, at: Stopped<'_>, vcpu: &mut Vcpu<'_>) -> Result<Vec<Mapping>> {
        let (here, mut calls) = (at.physical(at.cpu.pc()), lock(&self.calls));
        if here.is_some_and(|here| calls.iter().any(|call| call.guard.suspended_functions.contains(&here))) {
            let warning = "a probed function ran while the booting kernel patched it, so hits may be missing";
            self.warnings.once(warning, at.cpu.pc());
        }
        let has_returned = |call: &mut GuardedCall| Some(call.resume) == here && call.slot + 8 == at.cpu.stack_top();
        let ended = Vec::from_iter(calls.extract_if(.., has_returned));
        drop(calls);
        for call in &ended {
            let hold = self.pause.hold();
            call.guard.rewritten.iter().for_each(|code| self.realign(&hold, code, at));
            self.patches.remove(&hold, call.stops())?;
            self.patches.keep_unpatched(&hold, &call.guard.unpatched, false)?;
            if call.guard.suspended.is_some() {
                self.patches.set_bulk_rewrite(&hold, None)?;
                vcpu.defer_interrupts(false)?;
            }
        }
        Ok(ended.into_iter().filter_map(|call| call.guard.maps).collect())
    }

    /// Takes the traps from the sites that now lie inside an instruction of `code`, and gives them back to the others.
    fn realign(&self, hold: &Hold<'_>, code: &Range<VirtAddr>, at: Stopped<'_>) {
        const INT3: u64 = 0xcc;
        const MAX_LENGTH: u64 = 4096;
        // The kernel replaces an instruction in three steps, and its first byte is `int3` until the last.
        if at.number(code.start.back(1), 1) == Some(INT3) {
            return;
        }
        let length = (code.end - code.start).clamp(BRANCH, MAX_LENGTH);
        let bytes = at.bytes(code.start, length as usize + MAX_INSTRUCTION);
        let instructions = x86::sweep(&bytes, code.start, at.cpu.bitness());
        let is_rewritten = |it: &Instruction| VirtAddr(it.ip()) - code.start < length && it.code() != Code::Int3;
        for instruction in instructions.take_while(is_rewritten) {
            for (addr, site) in at.sites(VirtAddr(instruction.ip())..VirtAddr(instruction.next_ip())) {
                let is_inside = addr.0 != instruction.ip();
                self.patches.set_displaced(hold, site, is_inside);
                if is_inside && self.patches.has_hooks(site) {
                    let warning = "the kernel wrote another instruction over a site, which cannot fire meanwhile";
                    self.warnings.once(warning, addr);
                }
            }
        }
    }
}
