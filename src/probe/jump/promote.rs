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
use crate::probe::plan::{Environment, GuestCode, JUMP_LENGTH, Obstacle, Role, Span, first_obstacle};
use crate::sync::lock;
use crate::vm::Hold;
use crate::x86::{self, Bitness, Cpu, Memory, Segment, paging};

type Attempt<T> = std::result::Result<T, Obstacle>;

pub(crate) struct Promoter<'a> {
    pub stubs: &'a Stubs,
    pub patches: &'a Patches,
    pub places: &'a Places,
    pub subscribers: &'a SubscriberList,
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
        match self.check(span, start, &reasons).and_then(|hooked| self.jump(vcpu, cpu, &span.guest, hooked)) {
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
        let is_for_branches = reasons[0].iter().any(|reason| matches!(reason, StopReason::InBranchSpan(_)));
        let is_probed = reasons.iter().flatten().any(|it| it.hook().is_some() || it.breakpoint().is_some());
        let needs_stop = |reason: &StopReason| match reason {
            StopReason::Hook(hook) => hook.point.jump.is_err() || self.has_subscriber(hook),
            StopReason::Breakpoint(breakpoint) => breakpoint.span.is_none(),
            StopReason::Branch => !is_for_branches,
            StopReason::InSpan(_) | StopReason::InBreakpointSpan(_) | StopReason::InBranchSpan(_) => false,
            _ => true,
        };
        let is_shared = reasons.iter().flatten().any(needs_stop) || !self.patches.allows_jump(start, span);
        let had_traps = reasons[0].iter().filter_map(StopReason::span).any(|(_, from_start)| from_start);
        let may_be_interrupted =
            span.guest.environment != Ok(Environment::VmmTables) && instructions.len() > 1 && !had_traps;
        first_obstacle([
            (is_shared, "something else there needs a stopped vCPU"),
            (self.guest_has_breakpoints, "the guest has breakpoints of its own"),
            (self.has_watchpoints, "the run has a watchpoint"),
            (self.has_branch_trace && is_probed, "the run has a branch trace"),
            (may_be_interrupted, "it was armed late, when the guest may have been interrupted within the jump's bytes"),
        ])?;
        let hooked = |(instruction, reasons): (Instruction, &Vec<StopReason>)| Hooked {
            instruction,
            hooks: reasons.iter().filter_map(StopReason::hook).cloned().collect(),
            breakpoints: reasons.iter().filter_map(StopReason::breakpoint).cloned().collect(),
            is_traced: reasons.contains(&StopReason::Branch),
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

    fn jump(&self, vcpu: u32, cpu: &Cpu, guest: &GuestCode, span: HookedSpan) -> Attempt<JumpPatch> {
        let (region, start) = (self.region_for(vcpu, cpu, guest)?, span.start());
        if !span.instructions.iter().flat_map(Hooked::stop_conditions).all(|it| condition::compiles(it, region)) {
            return Err("its condition for stopping may fail");
        }
        let stub = self.stubs.stub(region, span)?;
        let distance = i32::try_from((stub.code.start - (start + JUMP_LENGTH)) as i64)
            .or(Err("generated code would be out of its reach"))?;
        let [a, b, c, d] = distance.to_le_bytes();
        let entries = Vec::from_iter(stub.instructions.iter().map(|relocated| (relocated.original, relocated.entry)));
        let fallbacks = stub.instructions.iter().enumerate().filter_map(|(index, relocated)| {
            let next = entries.get(index + 1).copied();
            Some((region.physical(relocated.fallback?), Fallback { site: relocated.original, next }))
        });
        let fallbacks = fallbacks.collect();
        Ok(JumpPatch { original: stub.span.bytes.clone(), jump: [0xe9, a, b, c, d], entries, fallbacks })
    }

    /// The stubs' region, if `vcpu` can run a stub there as it stands.
    fn region_for(&self, vcpu: u32, cpu: &Cpu, guest: &GuestCode) -> Attempt<&StubRegion> {
        let (Stubs { layout, ram, region, .. }, view, environment) =
            (self.stubs, View(self.patches), guest.environment?);
        let allows_ring3 = match environment {
            Environment::OwnTables(space) => space.allows_ring3,
            _ => environment == Environment::VmmTables,
        };
        let is_flat = |segment: Segment| segment.base == 0 && segment.contains(u32::MAX.into(), 1);
        let has_flat_segments =
            cpu.bitness() == Bitness::Bits64 || [Register::CS, Register::SS].iter().all(|it| is_flat(cpu.segment(*it)));
        let is_in_other_mode = cpu.bitness() != guest.program.bitness() || cpu.ring() != 0 && !allows_ring3;
        first_obstacle([
            (!self.has_shared_tsc, "this host's KVM cannot give the guest its own TSC, which needs Linux 5.16"),
            (is_in_other_mode, "it runs in another mode or ring than generated code can"),
            (!has_flat_segments, "its code or stack segment is not flat"),
        ])?;
        let region = match region.get() {
            Some(region) => region,
            None => StubRegion::map(guest, cpu, layout, ram).map(|new| region.get_or_init(|| new))?,
        };
        let is_fetched = |addr, ring| paging::walk(cpu, &view, addr).is_ok_and(|it| it.allows_fetch(cpu, ring));
        let misses_stubs = |ring: u8| is_fetched(cpu.pc(), ring) && !is_fetched(region.code.start, ring);
        first_obstacle([
            (region.environment != environment, "another of the guest's programs has jumps already"),
            (
                region.template.ring() != cpu.ring() && environment != Environment::VmmTables,
                "the first jump was in another ring",
            ),
            (
                guest.has_own_tables() && [0, 3].into_iter().any(misses_stubs),
                "a ring that can run it cannot run the jump space",
            ),
        ])?;
        let log_number = match environment {
            Environment::Linux { cpu_number, .. } => {
                paging::read_int(cpu, &view, VirtAddr(cpu.segment(Register::GS).base) + cpu_number, 4)
            }
            Environment::OwnTables(_) => Some(vcpu.into()),
            Environment::VmmTables | Environment::OwnIdt => Some(0),
        };
        let leads_to = |addr, target| paging::translate(cpu, &view, addr) == Some(target);
        let is_mapped = leads_to(region.code.start, region.physical(region.code.start))
            && log_number.is_some_and(|number| leads_to(region.log + number * region.log_size, region.log_of(vcpu)));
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
    let now = x86::decode(bytes, span.range().start.0, span.guest.program.bitness());
    let is_whole = matches!(now.code(), Code::Jmp_rel32_64 | Code::Call_rel32_64 | Code::Retnq)
        || now.mnemonic() == Mnemonic::Nop && now.len() == bytes.len();
    matches!(span.instructions[..], [only] if is_whole && only.len() as u64 == JUMP_LENGTH).then(|| vec![now])
}
