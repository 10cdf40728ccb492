//! The registers and memory at a hit, as expressions and callbacks see them.

use super::logged::Logged;
use super::stamp::Tasks;
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{Hit, Inspect};
use crate::expr::{Env, Space};
use crate::probe::patch::View;
use crate::probe::plan::{Input, Kept, Watch};
use crate::value::{Fault, FaultKind, Value};
use crate::vm::{Layout, Vcpu};
use crate::x86::{Cpu, Memory, Register, paging};

/// The registers that do not come with an exit.
pub(crate) trait FloatRegisters {
    fn xmm(&self, index: usize) -> Option<u128>;
    fn st0(&self) -> Option<u128>;
}

impl FloatRegisters for Vcpu<'_> {
    fn xmm(&self, index: usize) -> Option<u128> {
        self.xmm(index)
    }

    fn st0(&self) -> Option<u128> {
        self.st0()
    }
}

/// What stays the same for all hits of one vCPU.
#[derive(Clone, Copy)]
pub(crate) struct GuestAccess<'a> {
    pub vcpu: u32,
    pub memory: View<'a>,
    pub layout: &'a Layout,
    pub tasks: &'a dyn Tasks,
}

#[derive(Clone, Copy)]
pub(crate) struct HitContext<'a> {
    pub guest: &'a GuestAccess<'a>,
    pub floats: &'a dyn FloatRegisters,
    pub cpu: &'a Cpu,
    /// The general registers before the instruction or, at a return, before the call.
    pub entry: Option<&'a [u64; 16]>,
    /// At a return, what else the call began with.
    pub arguments: Option<&'a Arguments>,
    /// How far the probed program lies from where it was linked.
    pub slide: u64,
    /// Set if the vCPU has moved on since the hit.
    pub logged: Option<&'a Logged<'a>>,
    pub occurrence: Occurrence<'a>,
}

/// What an event or an access to watched memory brings with it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Occurrence<'a> {
    /// In the order in which the plan names them.
    pub values: &'a [Value],
    /// The watched bytes before the access and after it.
    pub old_and_new: Option<[&'a [u8]; 2]>,
}

impl Occurrence<'_> {
    fn watched(&self, addr: u64, size: usize) -> Option<&[u8]> {
        let mut both = Watch::OLD_AND_NEW.into_iter().zip(self.old_and_new?);
        both.find_map(|(start, bytes)| bytes.get(usize::try_from(addr.wrapping_sub(start)).ok()?..)?.get(..size))
    }
}

/// The arguments of a call that are not in general registers. By its return, the callee may have overwritten them.
pub(crate) struct Arguments {
    stack_top: VirtAddr,
    stack: Vec<u8>,
    vectors: Vec<Value>,
}

impl Arguments {
    const VECTORS: usize = 8;

    /// Of a call that has only been tried out on `memory`, with the registers `cpu` at its entry.
    pub(super) fn of_trial(cpu: &Cpu, memory: &impl Memory) -> Self {
        const STACK: usize = 1024;
        let (stack_top, mut stack) = (cpu.stack_top(), vec![0; STACK]);
        let readable = paging::read_some(cpu, memory, stack_top, &mut stack);
        stack.truncate(readable);
        Self { stack_top, stack, vectors: Vec::new() }
    }

    fn on_stack(&self, addr: VirtAddr, size: usize) -> Option<&[u8]> {
        self.stack.get(usize::try_from(addr - self.stack_top).ok()?..)?.get(..size)
    }
}

impl<'a> HitContext<'a> {
    pub fn new(guest: &'a GuestAccess<'a>, floats: &'a dyn FloatRegisters, cpu: &'a Cpu) -> Self {
        Self {
            guest,
            floats,
            cpu,
            entry: None,
            arguments: None,
            slide: 0,
            logged: None,
            occurrence: Occurrence::default(),
        }
    }

    /// What is `kept` of a call that begins now.
    pub fn keep(&self, kept: Kept) -> Option<Box<Arguments>> {
        let arguments = || {
            let (stack_top, mut stack) = (self.cpu.stack_top(), vec![0; kept.stack]);
            let readable = match self.logged {
                Some(logged) => usize::from(logged.read(stack_top, &mut stack)) * kept.stack,
                None => paging::read_some(self.cpu, &self.guest.memory, stack_top, &mut stack),
            };
            stack.truncate(readable);
            let vectors =
                (0..Arguments::VECTORS).filter(|_| kept.vectors).map(|number| self.register(Register::Xmm(number)));
            Box::new(Arguments { stack_top, stack, vectors: vectors.collect() })
        };
        (kept != Kept::default()).then(arguments)
    }

    /// As the library shows it, for an event at `addr`.
    pub fn as_hit(&self, addr: VirtAddr) -> Hit<'_> {
        Hit { stopped: self, vcpu: self.guest.vcpu, addr, added: Vec::new() }
    }

    pub fn top_of_stack(&self) -> Option<u64> {
        let read = || paging::read_int(self.cpu, &self.guest.memory, self.cpu.stack_top(), self.cpu.bitness().word());
        self.logged.map_or_else(read, Logged::top_of_stack)
    }
}

impl Inspect for HitContext<'_> {
    fn register(&self, register: Register) -> Value {
        let value = match register {
            Register::Xmm(index) => self.floats.xmm(index).map(Value::Vector),
            Register::X87(size) => self.floats.st0().map(|bits| Value::Unsigned(crate::x86::x87::narrow(bits, size))),
            _ => register.read(self.cpu).map(Value::Unsigned),
        };
        value.unwrap_or(Value::unavailable())
    }

    fn read(&self, space: Space, addr: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        match space {
            Space::Virtual if !bytes.is_empty() && self.guest.layout.is_null(self.cpu, VirtAddr(addr)) => {
                Err(FaultKind::NotMapped.at(addr))
            }
            _ if let Some(logged) = self.logged => {
                logged.read(VirtAddr(addr), bytes).then_some(()).ok_or(FaultKind::Unavailable.into())
            }
            Space::Physical => paging::read_physical(&self.guest.memory, PhysAddr(addr), bytes),
            Space::Virtual => paging::read(self.cpu, &self.guest.memory, VirtAddr(addr), bytes),
        }
    }
}

impl Env<Input> for HitContext<'_> {
    const LENIENT: bool = false;

    fn input(&self, input: &Input) -> Result<Value, Fault> {
        match (*input, self.entry) {
            (Input::Vcpu, _) => Ok(Value::Unsigned(self.guest.vcpu.into())),
            (Input::Slide, _) => Ok(Value::Unsigned(self.slide)),
            (Input::Number(index) | Input::Text(index), _) => match self.occurrence.values.get(index) {
                Some(Value::Fault(fault)) => Err(*fault),
                value => value.cloned().ok_or(FaultKind::Unavailable.into()),
            },
            (Input::PerCpuOffset, _) => {
                let offset = self.guest.tasks.per_cpu_offset(self.guest.vcpu, self.cpu);
                offset.map(|offset| Value::Unsigned(offset.0)).ok_or(FaultKind::Unavailable.into())
            }
            (Input::Task(field), _) => {
                let present = || self.guest.tasks.running(self.guest.vcpu, self.cpu).task;
                let task = self.logged.map_or_else(present, |logged| logged.task.cloned());
                task.map(field).ok_or(FaultKind::Unavailable.into())
            }
            (Input::Register(register), _) => Ok(self.register(register)),
            (Input::AtEntry(Register::General(register)), Some(general)) => {
                Ok(Value::Unsigned(Cpu { general: *general, ..Cpu::default() }.get(register)))
            }
            (Input::AtEntry(register), Some(general)) if std::ptr::eq(general, &self.cpu.general) => {
                Ok(self.register(register))
            }
            (Input::AtEntry(Register::Xmm(number)), _)
                if let Some(value) = self.arguments.and_then(|it| it.vectors.get(number)) =>
            {
                Ok(value.clone())
            }
            (Input::AtEntry(_), _) => Err(FaultKind::Unavailable.into()),
        }
    }

    fn read(&self, space: Space, addr: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        let arguments = self.arguments.filter(|_| space == Space::Virtual);
        let on_stack = arguments.and_then(|it| it.on_stack(VirtAddr(addr), bytes.len()));
        match on_stack.or_else(|| self.occurrence.watched(addr, bytes.len())) {
            Some(kept) => bytes.copy_from_slice(kept),
            None => Inspect::read(self, space, addr, bytes)?,
        }
        Ok(())
    }
}
