//! Turning the traps of a span into a jump, once what the plan could not know has been checked.

use std::sync::atomic::Ordering::Relaxed;

use iced_x86::{Code, Instruction, Mnemonic, Register};

use super::condition;
use super::region::StubRegion;
use super::stub::{Hooked, HookedSpan};
use super::stubs::Stubs;
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{Mechanism, When};
use crate::error::Result;
use crate::probe::hook::Hook;
use crate::probe::notify::{Kind, SubscriberList};
use crate::probe::patch::{Fallback, JumpPatch, Location, Patches, StopReason, View};
use crate::probe::places::Places;
use crate::probe::plan::{Environment, JUMP_LENGTH, Obstacle, Role, Span, first_obstacle};
use crate::sync::lock;
use crate::vm::Hold;
use crate::x86::{self, Bitness, Cpu, Memory, paging};

type Attempt<T> = std::result::Result<T, Obstacle>;

pub(crate) struct Promoter<'a> {
    pub stubs: &'a Stubs,
    pub patches: &'a Patches,
    pub places: &'a Places,
    pub subscribers: &'a SubscriberList,
    pub environment: Attempt<Environment>,
    pub has_shared_tsc: bool,
    pub guest_has_breakpoints: bool,
    pub has_watchpoints: bool,
    pub has_branch_trace: bool,
}

impl Promoter<'_> {
    /// `vcpu` stands in `span`, whose first byte is at `start`. Gives the span its jump, or leaves it to traps.
    pub fn promote(&self, hold: &Hold<'_>, vcpu: u32, cpu: &Cpu, span: &Span, start: PhysAddr) -> Result<()> {
        let physical = |addr: VirtAddr| start + (addr - span.range().start);
        let reasons = Vec::from_iter(span.addrs().map(|addr| self.patches.reasons(physical(addr), addr)));
        let owners = Vec::from_iter(reasons[0].iter().filter(|reason| reason.span().is_some()));
        if owners.is_empty() || self.patches.has_jump(start) {
            return Ok(());
        }
        match self.check(span, start, &reasons).and_then(|span| self.jump(vcpu, cpu, span)) {
            Ok(jump) => self.patches.add_jump(hold, start, jump),
            Err(obstacle) => {
                tracing::debug!(span = %span.range().start, "a trap, because {obstacle}");
                owners.iter().filter_map(|it| it.span_owner()).for_each(|hook| self.fall_back_to_trap(hook, obstacle));
                let stops = |addr| owners.iter().map(move |&it| (Location::Memory(addr), it.clone()));
                self.patches.remove(hold, span.addrs().map(physical).flat_map(stops))?;
            }
        }
        Ok(())
    }

    /// `reasons` are those to stop at each instruction of `span`.
    fn check(&self, span: &Span, start: PhysAddr, reasons: &[Vec<StopReason>]) -> Attempt<HookedSpan> {
        let mut bytes = vec![0; span.bytes.len()];
        View(self.patches).read(start, &mut bytes);
        let instructions = present_instructions(span, &bytes).ok_or("the guest has rewritten the code")?;
        let needs_stop = |reason: &StopReason| match reason {
            StopReason::Hook(hook) => hook.point.jump.is_err() || self.has_subscriber(hook),
            StopReason::Breakpoint(breakpoint) => breakpoint.span.is_none(),
            StopReason::InSpan(_) | StopReason::InBreakpointSpan(_) => false,
            _ => true,
        };
        let is_shared = reasons.iter().flatten().any(needs_stop) || !self.patches.allows_jump(start, span);
        let had_traps = reasons[0].iter().filter_map(StopReason::span).any(|(_, from_start)| from_start.load(Relaxed));
        let may_be_interrupted = self.environment != Ok(Environment::VmmTables) && instructions.len() > 1 && !had_traps;
        first_obstacle([
            (is_shared, "something else there needs a stopped vCPU"),
            (self.guest_has_breakpoints, "the guest has breakpoints of its own"),
            (self.has_watchpoints, "the run has a watchpoint"),
            (self.has_branch_trace, "the run has a branch trace"),
            (may_be_interrupted, "it was armed late, when the guest may have been interrupted within the jump's bytes"),
        ])?;
        let hooked = |(instruction, reasons): (Instruction, &Vec<StopReason>)| Hooked {
            instruction,
            hooks: reasons.iter().filter_map(StopReason::hook).cloned().collect(),
            breakpoints: reasons.iter().filter_map(StopReason::breakpoint).cloned().collect(),
        };
        Ok(HookedSpan { bytes, instructions: instructions.into_iter().zip(reasons).map(hooked).collect() })
    }

    /// Whether a subscriber, for whom the vCPU must be stopped, may hear of a hit of `hook`.
    fn has_subscriber(&self, hook: &Hook) -> bool {
        let kind = Kind::of(&hook.probe.spec);
        let is_wanted = |addr, asked_for| self.subscribers.want(kind, &self.places.function_name(addr, asked_for));
        match &hook.point.role {
            _ if !self.subscribers.want_any(kind) => false,
            Role::Exit(_, extent) if hook.when() == When::Call => {
                let planner = lock(&hook.probe.planner);
                planner.functions_ending_in(extent.entry).any(|site| is_wanted(site.addr, site.name.as_deref()))
            }
            _ => is_wanted(hook.point.addr, hook.point.function.as_deref()),
        }
    }

    fn jump(&self, vcpu: u32, cpu: &Cpu, span: HookedSpan) -> Attempt<JumpPatch> {
        let (region, start) = (self.region_for(vcpu, cpu)?, span.start());
        if !span.instructions.iter().flat_map(Hooked::stop_conditions).all(|it| condition::compiles(it, region)) {
            return Err("its condition for stopping may fail");
        }
        let stub = self.stubs.stub(region, span)?;
        let distance = i32::try_from((stub.code.start - (start + JUMP_LENGTH)) as i64)
            .or(Err("generated code would be out of its reach"))?;
        let [a, b, c, d] = distance.to_le_bytes();
        let physical = |addr: VirtAddr| self.stubs.layout.generated_code().start + (addr - region.code.start);
        let entries = Vec::from_iter(stub.instructions.iter().map(|relocated| (relocated.original, relocated.entry)));
        let fallbacks = stub.instructions.iter().enumerate().filter_map(|(index, relocated)| {
            let next = entries.get(index + 1).copied();
            Some((physical(relocated.fallback?), Fallback { site: relocated.original, next }))
        });
        let fallbacks = fallbacks.collect();
        Ok(JumpPatch { original: stub.span.bytes.clone(), jump: [0xe9, a, b, c, d], entries, fallbacks })
    }

    /// The stubs' region, if `vcpu` can run a stub there as it stands.
    fn region_for(&self, vcpu: u32, cpu: &Cpu) -> Attempt<&StubRegion> {
        let (layout, view, environment) = (&self.stubs.layout, View(self.patches), self.environment?);
        let is_in_other_mode =
            cpu.bitness() != Bitness::Bits64 || cpu.ring() != 0 && environment != Environment::VmmTables;
        first_obstacle([
            (!self.has_shared_tsc, "this host's KVM cannot give the guest its own TSC, which needs Linux 5.16"),
            (is_in_other_mode, "it runs in another mode than the guest started in"),
        ])?;
        let region = self.stubs.region.get_or_init(|| StubRegion::map(environment, cpu, layout, &self.stubs.ram));
        let mut log = Some(region.log);
        if let Environment::Linux { cpu_number, .. } = environment {
            let number = paging::read_int(cpu, &view, VirtAddr(cpu.segment(Register::GS).base) + cpu_number, 4);
            log = number.map(|number| region.log + number * region.log_size);
        }
        let leads_to = |addr, target| paging::translate(cpu, &view, addr) == Some(target);
        let is_mapped = leads_to(region.code.start, layout.generated_code().start)
            && log.is_some_and(|log| leads_to(log, layout.log(vcpu)));
        if is_mapped { Ok(region) } else { Err("the guest's page tables lack the generated code") }
    }

    fn fall_back_to_trap(&self, hook: &Hook, obstacle: Obstacle) {
        let recorder = &self.stubs.recorder;
        hook.is_armed_from_start.store(false, Relaxed);
        if !hook.has_fallen_back.swap(true, Relaxed) {
            let one_jump_fewer = |[jumps, traps]: &mut [usize; 2]| (*jumps, *traps) = (*jumps - 1, *traps + 1);
            hook.probe.recount(one_jump_fewer, |id, info| recorder.describe_probe(id, info));
        }
        if hook.probe.spec.mechanism == Mechanism::Jump {
            recorder.note(format!("a site of `{}` got a trap, because {obstacle}", hook.probe.name));
        }
    }
}

/// The instructions of `span`, which has `bytes` by now, unless they have changed in a way that a stub cannot follow.
fn present_instructions(span: &Span, bytes: &[u8]) -> Option<Vec<Instruction>> {
    if bytes == span.bytes {
        return Some(span.instructions.clone());
    }
    // Linux turns a jump to a thunk into a return, and a nop into a jump.
    let now = x86::decode(bytes, span.range().start.0, Bitness::Bits64);
    let is_whole = matches!(now.code(), Code::Jmp_rel32_64 | Code::Call_rel32_64 | Code::Retnq)
        || now.mnemonic() == Mnemonic::Nop && now.len() == bytes.len();
    matches!(span.instructions[..], [only] if is_whole && only.len() as u64 == JUMP_LENGTH).then(|| vec![now])
}
