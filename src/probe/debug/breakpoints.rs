//! Putting a debugger's breakpoints among the sites, each as soon as it is known where its code lies.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::memory::DebugMemory;
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::error::{Result, bail};
use crate::expr::Expr;
use crate::probe::breakpoint::Breakpoint;
use crate::probe::patch::{Location, StopReason};
use crate::probe::plan::{Input, JumpAnalysis};
use crate::symbols::Program;
use crate::sync::lock;
use crate::vm::Hold;
use crate::x86::{Cpu, paging};

pub(crate) struct Breakpoints {
    memory: DebugMemory,
    /// `None` where a jump would be slower than a trap.
    jumps: Option<Arc<JumpAnalysis>>,
    /// Its lock is never kept while waiting for a hold.
    all: Mutex<BTreeMap<usize, Placed>>,
    /// It changes under a hold.
    has_unplaced: AtomicBool,
}

type Placed = (Arc<Breakpoint>, Option<PhysAddr>);

fn identity(breakpoint: &Arc<Breakpoint>) -> usize {
    Arc::as_ptr(breakpoint).addr()
}

/// One that can be a jump starts with a trap on each instruction of its span, as a probe does.
fn stops(breakpoint: &Arc<Breakpoint>, site: PhysAddr) -> impl Iterator<Item = (Location, StopReason)> {
    let span = breakpoint.span.iter().flat_map(|span| span.addrs()).map(move |addr| site + (addr - breakpoint.addr));
    let span = span.map(|addr| (Location::Memory(addr), StopReason::InBreakpointSpan(breakpoint.clone())));
    span.chain([(Location::Memory(site), StopReason::Breakpoint(breakpoint.clone()))])
}

impl Breakpoints {
    pub fn new(memory: DebugMemory, jumps: Option<Arc<JumpAnalysis>>) -> Self {
        Self { memory, jumps, all: Mutex::default(), has_unplaced: false.into() }
    }

    /// Makes a breakpoint for [`Self::set`], unless there can be none at `addr`.
    pub fn plan(&self, addr: VirtAddr, condition: Option<Expr<Input>>) -> Result<Arc<Breakpoint>> {
        let is_in_lower_half = addr.0 as i64 >= 0;
        let is_known = || self.memory.programs().iter().any(|program| program.physical(addr).is_some());
        if is_in_lower_half && self.memory.runs_linux() && !is_known() {
            bail!("Linux moves a program's pages, so a breakpoint cannot stay there; use a probe with `stop = true`");
        }
        let span = self.jumps.as_ref().zip(condition.as_ref()).and_then(|(jumps, it)| jumps.span_for(addr, it).ok());
        let awaits_its_code = !self.memory.places.program.is_in_image(addr);
        let (is_armed_from_start, exits) = Default::default();
        Ok(Arc::new(Breakpoint { addr, condition, span, awaits_its_code, is_armed_from_start, exits }))
    }

    /// Where the instruction at `addr` lies, if that is known yet. Its place may hold a loader's code until then.
    pub fn locate(&self, cpu: &Cpu, addr: VirtAddr) -> Option<PhysAddr> {
        let patches = &self.memory.patches;
        let has_code = |program: &Arc<Program>| program.is_text(addr) && !program.is_user;
        let is_awaited = self.is_in_guest_loaded(addr) && !self.memory.programs().iter().any(has_code);
        // A program in ring 3 has no one place, and is there when the vCPU's tables map its bytes.
        let is_there = |found: &PhysAddr| {
            let is_its_code = |program: &Arc<Program>| {
                let (code, mut bytes) = (program.code(addr), [0; 8]);
                let length = code.len().min(self.memory.read(cpu, addr, &mut bytes));
                length > 0 && code[..length] == bytes[..length]
            };
            let has_code = !is_awaited || self.memory.places.program.guest_loaded.iter().any(is_its_code);
            has_code && !patches.is_freed(*found) && !patches.ram.is_read_only(*found)
        };
        self.memory.locate(cpu, addr).filter(is_there)
    }

    /// Whether `addr` is in a program that the guest is expected to load.
    pub fn is_in_guest_loaded(&self, addr: VirtAddr) -> bool {
        self.memory.places.program.guest_loaded.iter().any(|program| program.is_text(addr))
    }

    /// The guest is about to run, with these breakpoints and no other. `cpu` has the page tables that they mean.
    pub fn set<'a>(&self, wanted: impl Iterator<Item = &'a Arc<Breakpoint>>, cpu: &Cpu, has_run: bool) -> Result<()> {
        let (hold, all) = (self.memory.pause.hold(), &mut *lock(&self.all));
        let kept_or_new =
            |it: &Arc<Breakpoint>| (identity(it), all.remove(&identity(it)).unwrap_or((it.clone(), None)));
        let wanted = wanted.map(kept_or_new).collect();
        for (breakpoint, site) in std::mem::replace(all, wanted).into_values() {
            tracing::debug!(target: "guestflow::breakpoints", "{} exits at {}", breakpoint.exits.load(Relaxed), breakpoint.addr);
            site.map_or(Ok(()), |site| self.memory.patches.remove(&hold, stops(&breakpoint, site)))?;
        }
        self.place(&hold, all, cpu, has_run)
    }

    /// Places those whose code has turned up, for `cpu`.
    pub fn place_the_rest(&self, cpu: &Cpu) -> Result<()> {
        let can_be_placed = |(it, site): &Placed| site.is_none() && self.locate(cpu, it.addr).is_some();
        if self.has_unplaced.load(Relaxed) && lock(&self.all).values().any(can_be_placed) {
            self.place(&self.memory.pause.hold(), &mut lock(&self.all), cpu, true)?;
        }
        Ok(())
    }

    /// Whether a function that GDB calls is to return to `addr`, which then lies on the stack.
    fn is_return_of_call(&self, addr: VirtAddr, cpu: &Cpu) -> bool {
        let on_top = paging::read_int(cpu, &self.memory.physical(), cpu.stack_top(), cpu.bitness().word());
        on_top == Some(addr.0) && addr - cpu.stack_top() < PAGE_SIZE
    }

    fn place(&self, hold: &Hold<'_>, all: &mut BTreeMap<usize, Placed>, cpu: &Cpu, has_run: bool) -> Result<()> {
        for (breakpoint, site) in all.values_mut().filter(|(_, site)| site.is_none()) {
            *site = self.locate(cpu, breakpoint.addr);
            breakpoint.is_armed_from_start.store(!has_run, Relaxed);
            let Some(site) = *site else { continue };
            self.memory.patches.add(hold, stops(breakpoint, site))?;
            if self.is_return_of_call(breakpoint.addr, cpu) {
                self.memory.patches.unprotect(hold, site.page())?;
            }
        }
        self.has_unplaced.store(all.values().any(|(_, site)| site.is_none()), Relaxed);
        Ok(())
    }
}
