//! The events at which a vCPU enters its kernel or leaves it: `exception`, `interrupt` and `syscall`.

use iced_x86::{Mnemonic, Register};

use super::gates::Delivery;
use super::probes::EventProbes;
use super::system_calls::{Caller, OpenCall};
use crate::addr::VirtAddr;
use crate::probe::hit::{HitContext, HitHandler, Occurrence, Origin};
use crate::probe::patch::View;
use crate::probe::plan::Source;
use crate::recording::Phase;
use crate::value::Value;
use crate::vm::Vcpu;
use crate::x86::{self, Cpu, paging, tables};

const SYSCALL_LENGTH: u64 = 2;
/// Where Linux's `struct pt_regs` has rax.
const SAVED_RAX: u64 = 80;

fn source_of(vector: u8) -> Source {
    if tables::is_exception(vector) { Source::Exception } else { Source::Interrupt }
}

impl EventProbes<'_> {
    /// `vcpu` stands at a stop that the event probes of some vCPU have asked for.
    pub fn cross(&self, vcpu: &Vcpu<'_>, hits: &mut HitHandler<'_>) {
        let (cpu, memory) = (&vcpu.cpu, &View(&self.shared.patches));
        let is_instruction = |addr| self.shared.places.starts_instruction(addr);
        if let Some(Delivery { vectors, error_code, interrupted }) =
            self.gates.delivered(cpu, memory, is_instruction, || vcpu.vectors_in_service())
        {
            self.report_vector(&vectors, error_code, &interrupted, Some(cpu.pc()), vcpu, hits);
        } else if self.gates.has_handler(cpu.pc()) {
            self.shared.warnings.once("a handler's frame could not be read, so its event is missing", cpu.pc());
        } else if Some(cpu.pc()) == self.system_call_entry {
            self.enter_system_call(vcpu, hits);
        } else if self.system_call_exits.contains(&cpu.pc()) {
            self.leave_system_call(vcpu, hits);
        }
    }

    /// One of `vectors` has `interrupted` these registers. Which one is not known if they share their `handler`.
    pub fn report_vector(
        &self,
        vectors: &[u8],
        error_code: Option<u64>,
        interrupted: &Cpu,
        handler: Option<VirtAddr>,
        vcpu: &Vcpu<'_>,
        hits: &mut HitHandler<'_>,
    ) {
        let vector = vectors.first().copied().filter(|_| vectors.len() == 1);
        let name = match vector {
            Some(tables::NMI) => Some("NMI".into()),
            Some(tables::OVERFLOW) => Some("overflow (#OF)".into()),
            _ => tables::EXCEPTIONS.iter().find(|(known, _)| Some(*known) == vector).map(|(_, name)| name.to_string()),
        };
        let values = [
            vector.map(|vector| Value::Signed(vector.into())),
            name.or_else(|| self.shared.places.label(handler?)).map(Value::Text),
            error_code.map(Value::Unsigned),
            (vector == Some(tables::PAGE_FAULT) && error_code.is_some()).then_some(Value::Unsigned(interrupted.cr2)),
        ];
        let cpu = self.shared.stubs.unwind(interrupted);
        let (values, cpu) = (values.map(|it| it.unwrap_or(Value::unavailable())), cpu.as_ref().unwrap_or(interrupted));
        for source in [Source::Exception, Source::Interrupt] {
            if self.has(source) && vectors.iter().any(|vector| source_of(*vector) == source) {
                hits.observe(&vcpu.cpu, &[]);
                self.fire(source, &values, Origin::at(cpu), HitContext::new(hits.guest, vcpu, cpu), hits);
            }
        }
    }

    /// The number and the name of the system call that `cpu` makes.
    fn identify(&self, cpu: &Cpu) -> (Value, Option<&str>) {
        let Some(kernel) = self.shared.programs().find(|program| program.is_linux()) else {
            return (Value::Signed(cpu.get(Register::RAX) as i64), None);
        };
        let (names, number) =
            (self.shared.system_call_names.get_or_init(|| kernel.system_call_names()), cpu.get(Register::EAX));
        (Value::Signed((number as i32).into()), names.get(number as usize).and_then(Option::as_deref))
    }

    fn enter_system_call(&self, vcpu: &Vcpu<'_>, hits: &mut HitHandler<'_>) {
        hits.observe(&vcpu.cpu, &[]);
        let resume = vcpu.cpu.get(Register::RCX);
        let cpu =
            Cpu { rip: resume.wrapping_sub(SYSCALL_LENGTH), rflags: vcpu.cpu.get(Register::R11), ..vcpu.cpu.clone() };
        let (number, name) = self.identify(&cpu);
        let values = [number, name.unwrap_or_default().into()];
        let occurrence = Occurrence { values: &values, old_and_new: None };
        let now = HitContext { occurrence, entry: Some(&cpu.general), ..HitContext::new(hits.guest, vcpu, &cpu) };
        let (origin, mut hooks) = (Origin { name, ..Origin::at(&cpu) }, Vec::new());
        for hook in self.hooks(Source::SystemCall) {
            let phase = if hook.when().covers_functions() { Phase::Enter } else { Phase::Event };
            let begun = hits.occur(hook, phase, origin, now);
            hooks.extend(hook.after.map(|_| (hook.clone(), begun)));
        }
        if !hooks.is_empty() {
            let frame = Caller::Frame(VirtAddr(resume), cpu.get(Register::RSP), cpu.cr3);
            self.shared.system_calls.enter(task_of(hits).unwrap_or(frame), OpenCall { cpu, hooks }, hits.rows.recorder);
        }
    }

    fn leave_system_call(&self, vcpu: &Vcpu<'_>, hits: &mut HitHandler<'_>) -> Option<()> {
        let (cpu, memory) = (&vcpu.cpu, &View(&self.shared.patches));
        let on_stack = |offset| paging::read_int(cpu, memory, cpu.stack_top() + offset, 8);
        hits.observe(cpu, &[]);
        let [rax, rcx, rsp] = [Register::RAX, Register::RCX, Register::RSP].map(|register| cpu.get(register));
        let (caller, result) = match x86::fetch(cpu, memory).0.mnemonic() {
            _ if let Some(task) = task_of(hits) => (task, on_stack(SAVED_RAX)?),
            Mnemonic::Sysretq => (Caller::Frame(VirtAddr(rcx), rsp, cpu.cr3), rax),
            _ => (Caller::Frame(VirtAddr(on_stack(0)?), on_stack(24)?, cpu.cr3), rax),
        };
        let call = self.shared.system_calls.leave(caller)?;
        let (number, name) = self.identify(&call.cpu);
        let values = [number, name.unwrap_or_default().into(), Value::Signed(result as i64)];
        let occurrence = Occurrence { values: &values, old_and_new: None };
        let now = HitContext { occurrence, entry: Some(&call.cpu.general), ..HitContext::new(hits.guest, vcpu, cpu) };
        for (hook, begun) in call.hooks {
            hits.conclude(&hook, begun, Origin { name, ..Origin::at(&call.cpu) }, now);
        }
        Some(())
    }
}

fn task_of(hits: &HitHandler<'_>) -> Option<Caller> {
    let running = &hits.rows.stamp.running;
    running.task.as_ref().map(|_| Caller::Task(running.identity))
}
