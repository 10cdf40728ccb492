//! Turning the traps of a span into a jump, once what the plan could not know has been checked.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use iced_x86::{Code, Mnemonic, Register};

use super::assembler::Assembler;
use super::stub::{Builder, Recipe, Stub};
use super::{Annex, Jumps, log};
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::Mechanism;
use crate::error::Result;
use crate::probe::hook::Hook;
use crate::probe::live::Engine;
use crate::probe::plan::{Ground, JUMP_LENGTH, Obstacle, Span};
use crate::probe::sites::{Detour, Fallback, Location, Tenant};
use crate::sync::lock;
use crate::vm::{LARGE_PAGE, OWN_LOG, Vcpu};
use crate::x86::paging::entry::{ACCESSED, DIRTY, LARGE, NO_EXECUTE, PRESENT, WRITABLE};
use crate::x86::{self, Bitness, Cpu, Memory, paging};

/// Linux uses nothing above this. Its very last page must stay unmapped, for error pointers to fault.
const LINUX_HOLE: VirtAddr = VirtAddr(0xffff_ffff_ff80_0000);

type Attempt<T> = std::result::Result<T, Obstacle>;

impl Jumps {
    /// `vcpu` stands in `span`, whose first byte is at `start`. Gives the span its jump, or leaves it to traps.
    pub fn promote(&self, engine: &Engine, vcpu: &Vcpu<'_>, span: &Span, start: PhysAddr) -> Result<()> {
        let (hold, sites) = (engine.vm.crew.hold(), &engine.sites);
        let place = |addr: VirtAddr| start + (addr - span.range().start);
        let tenants = Vec::from_iter(span.addrs().map(|addr| sites.at(place(addr), addr).1));
        let anchors = Vec::from_iter(tenants[0].iter().filter_map(Tenant::as_anchor));
        if anchors.is_empty() || sites.has_detour(start) {
            return Ok(());
        }
        let recipe = self.recipe(engine, span, start, &tenants);
        match recipe.and_then(|recipe| self.detour(engine, vcpu, recipe)) {
            Ok(detour) => sites.add_detour(&hold, &engine.vm.ram, start, detour),
            Err(obstacle) => {
                tracing::debug!(span = %span.range().start, "a trap, because {obstacle}");
                anchors.iter().for_each(|hook| give_up(engine, hook, obstacle));
                let each =
                    |addr| anchors.iter().map(move |hook| (Location::Memory(addr), Tenant::Anchor((*hook).clone())));
                sites.remove(&hold, &engine.vm.ram, span.addrs().map(place).flat_map(each))?;
            }
        }
        Ok(())
    }

    fn recipe(&self, engine: &Engine, span: &Span, start: PhysAddr, tenants: &[Vec<Tenant>]) -> Attempt<Recipe> {
        let (mut bytes, mut instructions) = (vec![0; span.bytes.len()], span.instructions.clone());
        engine.view().read(start, &mut bytes);
        if bytes != span.bytes {
            // Linux turns a jump to a thunk into a return, and a nop into a jump.
            let now = x86::decode(&bytes, span.range().start.0, Bitness::Bits64);
            let is_whole = matches!(now.code(), Code::Jmp_rel32_64 | Code::Call_rel32_64)
                || now.mnemonic() == Mnemonic::Nop && now.len() == bytes.len()
                || now.code() == Code::Retnq;
            match &mut instructions[..] {
                [only] if is_whole && only.len() as u64 == JUMP_LENGTH => *only = now,
                _ => return Err("the guest has rewritten the code"),
            }
        }
        let can_jump = |tenant: &Tenant| match tenant {
            Tenant::Hook(hook) => hook.point.jump.is_ok() && !engine.subscribers.cover(hook),
            Tenant::Anchor(_) => true,
            _ => false,
        };
        let is_early = |tenant: &Tenant| tenant.as_anchor().is_some_and(|hook| hook.is_early.load(Relaxed));
        if !tenants.iter().flatten().all(can_jump) || !engine.sites.has_room(start, span) {
            return Err("something else there needs a stopped vCPU");
        } else if engine.os.may_debug() == Some(true) {
            return Err("the guest has breakpoints of its own");
        } else if engine.terrain.ground != Ok(Ground::Quiet)
            && instructions.len() > 1
            && !tenants[0].iter().any(is_early)
        {
            return Err("it was armed late, when the guest may have been interrupted within the jump's bytes");
        }
        let hooks = tenants.iter().map(|tenants| tenants.iter().cloned().filter_map(Tenant::into_hook).collect());
        Ok(Recipe { bytes, instructions: instructions.into_iter().zip(hooks).collect() })
    }

    fn detour(&self, engine: &Engine, vcpu: &Vcpu<'_>, recipe: Recipe) -> Attempt<Detour> {
        let annex = self.annex_for(engine, vcpu)?;
        let start = VirtAddr(recipe.instructions[0].0.ip());
        let stub = self.stub(engine, annex, recipe)?;
        let distance = i32::try_from((stub.code.start - (start + JUMP_LENGTH)) as i64)
            .or(Err("generated code would be out of its reach"))?;
        let [a, b, c, d] = distance.to_le_bytes();
        let physical = |addr: VirtAddr| engine.vm.layout.generated_code().start + (addr - annex.code.start);
        let fallbacks = stub.stations.iter().enumerate().filter_map(|(index, station)| {
            let next = stub.stations.get(index + 1).map(|next| (next.original, next.entry));
            Some((physical(station.fallback?), Fallback { site: station.original, next }))
        });
        Ok(Detour {
            own: stub.recipe.bytes.clone(),
            jump: [0xe9, a, b, c, d],
            entries: stub.stations.iter().map(|station| (station.original, station.entry)).collect(),
            fallbacks: fallbacks.collect(),
        })
    }

    fn stub(&self, engine: &Engine, annex: &Annex, recipe: Recipe) -> Attempt<Arc<Stub>> {
        const ALIGNMENT: u64 = 16;
        let (built, span) = (&mut *lock(&self.built), VirtAddr(recipe.instructions[0].0.ip()));
        if let Some(stub) = built.by_span.get(&span).into_iter().flatten().find(|stub| stub.recipe.is(&recipe)) {
            return Ok(stub.clone());
        }
        let offset = built.stubs.last().map_or(0, |last| last.code.end - annex.code.start).next_multiple_of(ALIGNMENT);
        let fences = engine.vm.layout.vcpus > 1 && !engine.host_emulates;
        let builder = Builder { annex, built, patch: engine.sites.patch, fences, code: Assembler::default() };
        let (stub, code) = builder
            .build(recipe, annex.code.start + offset)
            .ok_or("an operand is too far away, or a hit too large for a log")?;
        if !annex.code.contains(&stub.code.end) {
            return Err("the room for generated code is used up");
        }
        engine.vm.ram.write(engine.vm.layout.generated_code().start + offset, &code);
        let stub = Arc::new(stub);
        built.stubs.push(stub.clone());
        built.by_span.entry(span).or_default().push(stub.clone());
        Ok(stub)
    }

    /// The annex, if `vcpu` can run a stub there as it stands.
    fn annex_for(&self, engine: &Engine, vcpu: &Vcpu<'_>) -> Attempt<&Annex> {
        let (layout, view, cpu, ground) = (&engine.vm.layout, engine.view(), &vcpu.cpu, engine.terrain.ground?);
        if !engine.vm.clock.is_shared() {
            return Err("this host's KVM cannot give the guest its own TSC, which needs Linux 5.16");
        } else if cpu.bitness() != Bitness::Bits64 || cpu.ring() != 0 && ground != Ground::Quiet {
            return Err("it runs in another mode than the guest started in");
        }
        let annex = self.annex.get_or_init(|| {
            let annex = map(engine, ground, cpu);
            (0..layout.vcpus).for_each(|vcpu| log::format(&annex, &engine.vm.ram, layout.log(vcpu)));
            annex
        });
        let mut log = Some(annex.log);
        if let Ground::Linux { cpu_number, .. } = ground {
            let number = paging::read_int(cpu, &view, VirtAddr(cpu.segment(Register::GS).base) + cpu_number, 4);
            log = number.map(|number| annex.log + number * annex.log_size);
        }
        let leads_to = |addr, target| paging::translate(cpu, &view, addr) == Some(target);
        let is_mapped = leads_to(annex.code.start, layout.generated_code().start)
            && log.is_some_and(|log| leads_to(log, layout.log(vcpu.index)));
        if is_mapped { Ok(annex) } else { Err("the guest's page tables lack the generated code") }
    }
}

/// Other guests have it in the page tables that they started with. Linux gets it now.
fn map(engine: &Engine, ground: Ground, cpu: &Cpu) -> Annex {
    let (layout, ram) = (&engine.vm.layout, &engine.vm.ram);
    let (code, log_size) = (layout.generated_code(), layout.log_size());
    let Ground::Linux { root, last_table, .. } = ground else {
        let start = layout.generated_code_address();
        return Annex {
            ground,
            code: start..start + (code.end - code.start),
            log: OWN_LOG,
            log_size,
            template: cpu.clone(),
        };
    };
    let pages = [code.start.0, code.start.0 + LARGE_PAGE, layout.log(0).0 | WRITABLE | DIRTY | NO_EXECUTE];
    for (index, page) in (LINUX_HOLE.0 / LARGE_PAGE % 512..).zip(pages) {
        let mut old = [0; 8];
        if ram.read(last_table + 8 * index, &mut old) && old == [0; 8] {
            ram.write(last_table + 8 * index, &(page | PRESENT | ACCESSED | LARGE).to_le_bytes());
        }
    }
    let log = LINUX_HOLE + 2 * LARGE_PAGE;
    Annex { ground, code: LINUX_HOLE..log, log, log_size, template: Cpu { cr3: root.0, ..cpu.clone() } }
}

fn give_up(engine: &Engine, hook: &Hook, obstacle: Obstacle) {
    hook.fall_back_to_trap();
    if hook.probe.spec.mechanism == Mechanism::Jump {
        engine.recorder.note(format!("a site of `{}` got a trap, because {obstacle}", hook.probe.name));
    }
}
