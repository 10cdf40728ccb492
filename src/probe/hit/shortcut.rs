//! Recording logged hits straight from their words, with the same records as the [`HitHandler`] would make.
//!
//! A call that begins and ends between two exits is paired here, on a stack that no other vCPU sees. Before the handler
//! gets an entry or an exit, the calls that are still open move to its table.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::{Code, Instruction, Register as Iced};

use super::direct::{CallDetails, DirectRow, Stamped, Times};
use super::handler::HitHandler;
use super::logged::{self, Word};
use super::open_calls::{Call, Recorded};
use super::overhead::Overhead;
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::When;
use crate::expr::Expr;
use crate::probe::hook::Hook;
use crate::probe::notify::UserData;
use crate::probe::plan::{Input, Needs, Role};
use crate::recording::{ProbeId, Row, VcpuRows};
use crate::x86::graph::Departure;
use crate::x86::{Cpu, Register};

const MAX_OPEN: usize = 1024;
const FREE_SLOTS: usize = 256;

/// How to record one kind of entry, which a stub logs for one hook alone.
struct Shortcut {
    step: Step,
    probe: ProbeId,
    hook: Arc<Hook>,
    needs: Needs,
    /// The words with rsp and with the top of the stack.
    stack_words: [usize; 2],
    /// The [`Shortcuts::epoch`] at which its module was last seen enabled.
    enabled_at: u64,
}

#[repr(u8)]
enum Step {
    Single(DirectRow),
    /// With the row of its return, once that is known, if that needs no evaluation.
    Enter(DirectRow, Option<Option<Box<DirectRow>>>),
    Return,
}

struct OpenCall {
    /// The kind of its entry, and where the words of that are.
    kind: usize,
    words: Range<usize>,
    slot: VirtAddr,
    space: Option<PhysAddr>,
    details: CallDetails,
    time_ns: u64,
    /// [`Overhead::logging`] at its entry.
    logging: u64,
}

/// Of one vCPU.
#[derive(Default)]
pub(crate) struct Shortcuts {
    by_kind: Vec<Option<Shortcut>>,
    stamp: Stamped,
    /// Outermost first.
    open: Vec<OpenCall>,
    last_closed: Option<OpenCall>,
    /// By hash, slots that the handler's table was found to lack, each with the epoch of that.
    free_slots: Vec<(ProbeId, VirtAddr, u64)>,
    /// Rises whenever that table or a module may have changed.
    epoch: u64,
}

impl Shortcut {
    fn new(vcpu: u32, instruction: &Instruction, hook: &Arc<Hook>, needs: &Needs, is_filtered: bool) -> Option<Self> {
        let (point, probe) = (&hook.point, &hook.probe);
        let row = || DirectRow::new(vcpu, hook.before?, &point.captures, needs);
        let is_plain_call = hook.when() == When::Call && probe.pairs_calls && probe.module.takes_every_hit();
        let step = match &point.role {
            _ if probe.spec.flow.is_some() || probe.spec.stop || needs.stack.is_some() || point.kept.stack > 0 => {
                return None;
            }
            Role::Instruction | Role::Block | Role::Copy if is_filtered && hook.after.is_none() => Step::Single(row()?),
            Role::Entry(_) if is_plain_call && point.captures.condition.is_none() => Step::Enter(row()?, None),
            Role::Exit(Some(Departure::Return), _)
                if is_plain_call && matches!(instruction.code(), Code::Retnq | Code::Retnd) =>
            {
                Step::Return
            }
            _ => return None,
        };
        let stack_words = [needs.register_word(Iced::RSP.number()), needs.top_of_stack_word()];
        Some(Self { step, probe: probe.id, hook: hook.clone(), needs: needs.clone(), stack_words, enabled_at: 0 })
    }
}

impl Shortcuts {
    /// Adds the next kind of entry, which is logged at `instruction` for `hooks`. `is_filtered` says that each gets a record.
    pub fn add_kind(
        &mut self,
        vcpu: u32,
        instruction: &Instruction,
        hooks: &[Arc<Hook>],
        needs: &Needs,
        is_filtered: bool,
    ) {
        let only_hook = hooks.first().filter(|_| hooks.len() == 1);
        self.by_kind.push(only_hook.and_then(|hook| Shortcut::new(vcpu, instruction, hook, needs, is_filtered)));
    }

    /// The vCPU has left the guest, and its log is about to be read.
    pub fn begin(&mut self, hits: &HitHandler<'_>) {
        let mut row = Row::default();
        hits.rows.stamp.apply(&mut row);
        self.stamp.change(row.details);
        self.free_slots.resize(FREE_SLOTS, Default::default());
        self.epoch += 1;
    }

    /// Records the hit that has these `words` of the `log`, at the time that `rows` has reached. False if the handler has to.
    ///
    /// `cpu` has the registers that no stub logs.
    #[inline(always)]
    pub fn take(
        &mut self,
        kind: usize,
        log: &[Word],
        words: Range<usize>,
        cpu: &Cpu,
        hits: &mut HitHandler<'_>,
        rows: &mut VcpuRows,
    ) -> bool {
        let (Some(shortcut), own) = (&mut self.by_kind[kind], &log[words.clone()]) else { return false };
        if shortcut.enabled_at != self.epoch {
            if !shortcut.hook.probe.module.is_enabled() {
                return false;
            }
            shortcut.enabled_at = self.epoch;
        }
        let (probe, stack_word) =
            (shortcut.probe, |index: usize| VirtAddr(u64::from_le_bytes(own[shortcut.stack_words[index]])));
        match &mut shortcut.step {
            Step::Single(row) if row.suits(own) => row.push(rows, own, None, None, &self.stamp),
            Step::Enter(row, _) if row.suits(own) && self.open.len() < MAX_OPEN => {
                let (slot, caller, space) = (stack_word(0), stack_word(1), logged::space(&shortcut.needs, own));
                let around = match self.open.last() {
                    Some(outer) => (slot < outer.slot && space == outer.space)
                        .then_some(Some((outer.details.id, outer.details.depth))),
                    None => hits.calls.plain_parent(slot, space),
                };
                let (Some(around), Some(place)) = (around, hits.rows.known_place(caller, true)) else { return false };
                let known = &mut self.free_slots[(slot.0 / 16) as usize % FREE_SLOTS];
                if *known != (probe, slot, self.epoch) {
                    if !hits.calls.is_free(probe, slot, cpu, hits.guest) {
                        return false;
                    }
                    *known = (probe, slot, self.epoch);
                }
                let (parent, depth) = around.map_or((None, 0), |(id, depth)| (Some(id), depth.saturating_add(1)));
                let details = CallDetails { id: hits.next_id(), depth, caller: (caller, place), parent };
                row.push(rows, own, Some(&details), None, &self.stamp);
                let (time_ns, logging) = (rows.time_ns(), hits.overhead.logging);
                self.open.push(OpenCall { kind, words, slot, space, details, time_ns, logging });
            }
            Step::Return => {
                let slot = stack_word(0);
                if self.leave(kind, slot, own, hits.guest.vcpu, &hits.overhead, rows).is_none() {
                    return false;
                }
            }
            _ => return false,
        }
        hits.admission.add_hits(probe, 1);
        true
    }

    /// Records as many of `entries` as it can, which are of the `kind` just [taken](Self::take). Returns how many.
    ///
    /// Most of the work for an entry is the same for the next of its kind, and a probe in a hot loop logs little else.
    #[inline(never)]
    pub fn take_run<'a>(
        &self,
        kind: usize,
        entries: impl Iterator<Item = (u64, &'a [Word])>,
        hits: &mut HitHandler<'_>,
        rows: &mut VcpuRows,
    ) -> usize {
        let Some(Shortcut { step: Step::Single(row), probe, .. }) = &self.by_kind[kind] else { return 0 };
        let count = row.push_run(rows, entries, &self.stamp);
        hits.admission.add_hits(*probe, count as u64);
        count
    }

    /// Those of the entry and the return of the call that the entry just [taken](Self::take), of this `kind`, has ended.
    #[inline(always)]
    pub fn kinds_of_last_call(&self, kind: usize) -> Option<[usize; 2]> {
        let is_return = matches!(self.by_kind[kind], Some(Shortcut { step: Step::Return, .. }));
        self.last_closed.as_ref().filter(|_| is_return).map(|call| [call.kind, kind])
    }

    /// Records further `calls` of [those kinds](Self::kinds_of_last_call), for as long as they come from the same place. Returns how many.
    ///
    /// They have the same caller and parent, and a probe on one function often logs little else.
    #[inline(never)]
    pub fn take_calls<'a>(
        &mut self,
        kind: usize,
        calls: impl Iterator<Item = [(u64, &'a [Word]); 2]>,
        hits: &mut HitHandler<'_>,
        rows: &mut VcpuRows,
    ) -> usize {
        let Some(&OpenCall { kind: entry, slot, space, details, .. }) = self.last_closed.as_ref() else { return 0 };
        let Ok([Some(entry), Some(exit)]) = self.by_kind.get_disjoint_mut([entry, kind]) else { return 0 };
        let Step::Enter(at_entry, Some(Some(at_return))) = &mut entry.step else { return 0 };
        let Some(stub_ns) = hits.overhead.of_unstalled_entry() else { return 0 };
        let ([slot_word, caller_word], popped_word, mut count) = (entry.stack_words, exit.stack_words[0], 0);
        for [(entered_ns, first), (left_ns, second)] in calls {
            let found = [first[slot_word], second[popped_word], first[caller_word]].map(u64::from_le_bytes);
            let is_alike = found[0] == slot.0 && found[1] == slot.0 && found[2] == details.caller.0.0;
            if !is_alike || logged::space(&entry.needs, first) != space || !at_entry.suits(first) {
                break;
            }
            let details = CallDetails { id: hits.next_id(), ..details };
            rows.advance(entered_ns);
            let entered_ns = rows.time_ns();
            at_entry.push(rows, first, Some(&details), None, &self.stamp);
            rows.advance(left_ns);
            let duration_ns = rows.time_ns() - entered_ns;
            let times = Times { duration_ns, overhead_ns: stub_ns.min(duration_ns) };
            at_return.push(rows, second, Some(&details), Some(times), &self.stamp);
            count += 1;
        }
        hits.overhead.count_entries(2 * count as u64);
        hits.admission.add_hits(entry.probe, 2 * count as u64);
        count
    }

    /// An entry of this `kind` has popped `slot`.
    #[inline(always)]
    fn leave(
        &mut self,
        kind: usize,
        slot: VirtAddr,
        words: &[Word],
        vcpu: u32,
        overhead: &Overhead,
        rows: &mut VcpuRows,
    ) -> Option<()> {
        let call = self.open.last().filter(|call| call.slot == slot)?;
        let [Some(entry), Some(exit)] = self.by_kind.get_disjoint_mut([call.kind, kind]).ok()? else { return None };
        let Step::Enter(_, at_return) = &mut entry.step else { return None };
        (entry.probe == exit.probe).then_some(())?;
        // All the returns of one probe log the same.
        let row = at_return.get_or_insert_with(|| return_row(vcpu, &entry.hook, &exit.needs)).as_mut()?;
        let overhead_ns = overhead.within_log(call.logging, call.time_ns, rows.time_ns())?;
        let times = Times { duration_ns: rows.time_ns() - call.time_ns, overhead_ns };
        row.push(rows, words, Some(&call.details), Some(times), &self.stamp);
        self.last_closed = self.open.pop();
        Some(())
    }

    /// Leaves the open calls, whose entries are in `log`, to the handler.
    pub fn hand_over(&mut self, log: &[Word], cpu: &Cpu, hits: &mut HitHandler<'_>) {
        self.epoch += 1;
        for OpenCall { kind, words, slot, space, details, time_ns, logging } in self.open.drain(..) {
            let Some(Shortcut { hook, probe, needs, .. }) = &self.by_kind[kind] else { continue };
            let (nesting, mut registers) = (hits.calls.chain.enter(details.id, slot, space, false), [0; 16]);
            needs
                .register_numbers()
                .zip(&log[words])
                .for_each(|(number, word)| registers[number] = u64::from_le_bytes(*word));
            let (vcpu, user_data) = (hits.guest.vcpu, UserData::default());
            let guest_time = hits.overhead.guest_time_of_entry(time_ns, logging);
            let recorded = Some(Recorded { nesting, is_in_chain: true, time_ns, vcpu, guest_time, user_data });
            let task = hits.rows.stamp.running.identity;
            let call =
                Call { entry: hook.clone(), caller: details.caller.0, task, registers, arguments: None, recorded };
            hits.open(hits.calls.slot_at(*probe, slot, cpu, hits.guest), call);
        }
    }
}

/// For the calls that begin at `entry`, if what a stub logs just before `ret` is what they record after it.
#[inline(never)]
fn return_row(vcpu: u32, entry: &Hook, needs: &Needs) -> Option<Box<DirectRow>> {
    fn is_as_logged(expr: &Expr<Input>) -> bool {
        match expr {
            Expr::Input(Input::Register(Register::General(register))) => register.full_register() != Iced::RSP,
            Expr::Input(_) => false,
            _ => expr.operands().iter().all(is_as_logged),
        }
    }
    let Role::Entry(captures) = &entry.point.role else { return None };
    captures.values.iter().all(|capture| is_as_logged(&capture.compiled.expr)).then_some(())?;
    DirectRow::new(vcpu, entry.after?, captures, needs).map(Box::new)
}
