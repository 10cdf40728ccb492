//! One vCPU's decoded sites, which spare its hits the lock on the shared table.

use std::rc::Rc;
use std::sync::Arc;

use iced_x86::Instruction;
use rustc_hash::FxHashMap;

use crate::addr::PhysAddr;
use crate::probe::hook::Hook;
use crate::probe::plan::Span;
use crate::probe::sites::{Fallback, Tenant, View};
use crate::x86::{self, Cpu, MAX_INSTRUCTION, paging};

const MAX_CACHED: usize = 1 << 18;

/// An instruction at which a vCPU has stopped, decoded once.
pub(super) struct Site {
    pub instruction: Instruction,
    pub bytes: [u8; MAX_INSTRUCTION],
    pub is_patched: bool,
    pub hooks: Vec<Arc<Hook>>,
    pub loads_idt: bool,
    pub concerns_os: bool,
    /// The span that is waiting for its jump, or has one.
    pub span: Option<Arc<Span>>,
    /// Set for a trap in generated code.
    pub fallback: Option<Fallback>,
}

#[derive(Default)]
pub(super) struct Cache {
    /// By address, offset in the code segment, and bitness.
    sites: FxHashMap<(PhysAddr, u64, u32), Rc<Site>>,
    /// The generation of the table that they are valid for.
    generation: u64,
}

impl Cache {
    /// The instruction at offset `ip` of the code segment, with whatever is hooked there.
    pub fn site(&mut self, view: View<'_>, cpu: &Cpu, ip: u64) -> Option<Rc<Site>> {
        let table = view.sites;
        if self.generation != table.generation() || self.sites.len() > MAX_CACHED {
            *self = Self { sites: FxHashMap::default(), generation: table.generation() };
        }
        let addr = cpu.code_address(ip);
        let phys = paging::translate(cpu, &view, addr)?;
        let key = (phys, ip, cpu.bitness() as u32);
        if let Some(site) = self.sites.get(&key) {
            return Some(site.clone());
        }
        let (instruction, bytes) = x86::fetch(&Cpu { rip: ip, ..cpu.clone() }, &view);
        let (is_patched, tenants) = table.at(phys, addr);
        let loads_idt = tenants.iter().any(|tenant| matches!(tenant, Tenant::IdtLoad));
        let concerns_os = tenants.iter().any(|tenant| matches!(tenant, Tenant::Os(_)));
        let span = tenants.iter().find_map(|tenant| Some(tenant.as_anchor()?.point.jump.as_ref().ok()?.span.clone()));
        let (span, fallback) = (span.filter(|span| span.range().contains(&addr)), table.fallback(phys));
        let is_patched = is_patched || fallback.is_some();
        let hooks = Vec::from_iter(tenants.into_iter().filter_map(Tenant::into_hook));
        let site = Rc::new(Site { instruction, bytes, is_patched, hooks, loads_idt, concerns_os, span, fallback });
        // Only writes to the bytes of a patched instruction on its own page start a new generation.
        if is_patched && !instruction.is_invalid() && (addr + (instruction.len() as u64 - 1)).page() == addr.page() {
            self.sites.insert(key, site.clone());
        }
        Some(site)
    }
}
