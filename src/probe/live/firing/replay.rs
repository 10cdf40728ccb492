//! Firing the hits that jump probes have logged.

use iced_x86::{FlowControl, Register};

use super::{Firing, Pending};
use crate::probe::jump::{Event, Half};
use crate::probe::live::capture::{Logged, Moment};
use crate::recording::Task;
use crate::vm::Vcpu;
use crate::x86::{self, Cpu};

/// A hit whose instruction has yet to complete. Traps may come between the two halves of a logged one.
#[derive(Default)]
pub(super) struct Unfinished {
    pub pending: Vec<Pending>,
    /// The registers before the instruction.
    pub before: Cpu,
}

pub(crate) struct Replay<'a, 'e> {
    firing: &'a mut Firing<'e>,
    vcpu: &'a Vcpu<'a>,
    /// A switch of tasks is a trap, so one task has made all the hits between two exits.
    task: Option<Task>,
}

impl<'e> Firing<'e> {
    pub fn replay<'a>(&'a mut self, vcpu: &'a Vcpu<'a>) -> Replay<'a, 'e> {
        self.observe(&vcpu.cpu);
        self.user = None;
        std::mem::swap(&mut self.hit, &mut self.logged_hit);
        Replay { task: self.context.running.task.clone(), firing: self, vcpu }
    }
}

impl Drop for Replay<'_, '_> {
    fn drop(&mut self) {
        std::mem::swap(&mut self.firing.hit, &mut self.firing.logged_hit);
    }
}

impl Replay<'_, '_> {
    /// Whether the records of `event` would be just their captures.
    pub fn has_nothing_to_add(&self, event: &Event) -> bool {
        self.firing.context.is_empty() && event.hooks.iter().all(|hook| hook.probe.module.is_enabled())
    }

    /// `cpu` has the registers that `event` logs.
    pub fn fire(&mut self, event: &Event, cpu: &mut Cpu, logged: Logged<'_>) {
        let (firing, instruction) = (&mut *self.firing, &event.instruction);
        let (engine, vcpu, logged) = (firing.engine, self.vcpu, &Logged { task: self.task.as_ref(), ..logged });
        if event.half != Half::Second {
            cpu.rip = instruction.ip();
            let now = Moment { entry: Some(&cpu.general), logged: Some(logged), ..Moment::of(engine, vcpu, cpu) };
            // A stub may have been interrupted while its module was disabled.
            firing.fire_before(event.hooks.iter().filter(|hook| hook.probe.module.is_enabled()), now);
        }
        if event.half == Half::First || firing.hit.pending.is_empty() {
            return;
        }
        let is_branch = instruction.flow_control() != FlowControl::Next;
        if is_branch {
            let popped = instruction.stack_pointer_increment().into();
            cpu.set(Register::RSP, cpu.get(Register::RSP).wrapping_add_signed(popped));
        }
        cpu.rip = match instruction.flow_control() {
            FlowControl::Return => logged.top_of_stack.unwrap_or_default(),
            _ if is_branch && x86::holds(instruction.condition_code(), cpu.rflags) => instruction.near_branch_target(),
            _ => instruction.next_ip(),
        };
        firing.fire_after(Moment { logged: Some(logged), ..Moment::of(engine, vcpu, cpu) });
    }
}
