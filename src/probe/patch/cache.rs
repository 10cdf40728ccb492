//! One vCPU's decoded sites, which spare its hits the lock on the shared table.

use std::rc::Rc;
use std::sync::Arc;

use iced_x86::Instruction;
use rustc_hash::FxHashMap;

use super::{CopiedTrap, Fallback, Patches, StopReason, View};
use crate::addr::PhysAddr;
use crate::probe::breakpoint::Breakpoint;
use crate::probe::hook::Hook;
use crate::probe::plan::Span;
use crate::vm::PatchSet;
use crate::x86::{self, Cpu, MAX_INSTRUCTION, Memory, paging};

const MAX_CACHED: usize = 1 << 18;

/// An instruction at which a vCPU has stopped, decoded once.
pub(crate) struct DecodedSite {
    pub instruction: Instruction,
    pub bytes: [u8; MAX_INSTRUCTION],
    pub is_patched: bool,
    /// Not empty if the instruction is under a trap that the guest has copied from elsewhere.
    pub copied: Vec<CopiedTrap>,
    pub hooks: Vec<Arc<Hook>>,
    pub breakpoints: Vec<Arc<Breakpoint>>,
    pub loads_idt: bool,
    pub concerns_os: bool,
    pub is_crossing: bool,
    pub uses_pages: bool,
    /// The span that is waiting for its jump, or has one.
    pub span: Option<Arc<Span>>,
    /// Set for a trap in a stub.
    pub fallback: Option<Fallback>,
}

pub(crate) struct SiteCache<'a> {
    patches: &'a Patches,
    /// By address, offset in the code segment, and bitness.
    sites: FxHashMap<(PhysAddr, u64, u32), Rc<DecodedSite>>,
    /// The generation of the table that they are valid for.
    generation: u64,
}

impl<'a> SiteCache<'a> {
    pub fn new(patches: &'a Patches) -> Self {
        Self { patches, sites: FxHashMap::default(), generation: patches.generation() }
    }

    /// The instruction at offset `ip` of the code segment, with whatever is hooked there.
    pub fn site(&mut self, cpu: &Cpu, ip: u64) -> Option<Rc<DecodedSite>> {
        let (patches, addr) = (self.patches, cpu.code_address(ip));
        if self.generation != patches.generation() || self.sites.len() > MAX_CACHED {
            *self = Self::new(patches);
        }
        let phys = paging::translate(cpu, &View(patches), addr)?;
        let key = (phys, ip, cpu.bitness() as u32);
        if let Some(site) = self.sites.get(&key) {
            return Some(site.clone());
        }
        let (instruction, bytes) = x86::fetch(&Cpu { rip: ip, ..cpu.clone() }, &View(patches));
        let (reasons, is_patched) = (patches.reasons(phys, addr), patches.is_patched(phys));
        let span = reasons.iter().find_map(|reason| Some(reason.span()?.0));
        let site = Rc::new(DecodedSite {
            instruction,
            bytes,
            is_patched,
            copied: if is_patched { Vec::new() } else { patches.copied_trap(phys) },
            hooks: reasons.iter().filter_map(StopReason::hook).cloned().collect(),
            breakpoints: reasons.iter().filter_map(StopReason::breakpoint).cloned().collect(),
            loads_idt: reasons.contains(&StopReason::IdtLoad),
            concerns_os: reasons.iter().any(|reason| matches!(reason, StopReason::Os(_))),
            is_crossing: reasons.iter().any(|reason| matches!(reason, StopReason::Crossing(_))),
            uses_pages: reasons.contains(&StopReason::PageUse),
            span: span.filter(|span| span.range().contains(&addr)).cloned(),
            fallback: patches.fallback(phys),
        });
        // Only writes to the bytes of a patched instruction on its own page start a new generation.
        let is_on_one_page = || (addr + (instruction.len() as u64 - 1)).page() == addr.page();
        if site.is_patched && !instruction.is_invalid() && is_on_one_page() {
            self.sites.insert(key, site.clone());
        }
        Some(site)
    }
}

impl PatchSet for SiteCache<'_> {
    fn memory(&self) -> impl Memory {
        View(self.patches)
    }

    fn is_patched(&mut self, cpu: &Cpu, ip: u64) -> bool {
        self.site(cpu, ip).is_some_and(|site| site.is_patched || !site.copied.is_empty())
    }

    fn generation(&self) -> Option<u64> {
        Some(self.patches.generation())
    }
}
