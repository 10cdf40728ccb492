//! A stopped vCPU as expressions and callbacks see it.

use super::Engine;
use crate::addr::{PhysAddr, VirtAddr};
use crate::expr::{Env, Space};
use crate::hit::Stopped;
use crate::probe::plan::Input;
use crate::value::{Fault, FaultKind, Value};
use crate::vm::Vcpu;
use crate::x86::{Cpu, Register, paging};

/// What all the values of one record may take together, in bytes.
const MAX_RECORD: usize = 512 << 10;

#[derive(Clone, Copy)]
pub(super) struct Moment<'a> {
    pub engine: &'a Engine,
    pub vcpu: &'a Vcpu<'a>,
    pub cpu: &'a Cpu,
    /// The general registers before the instruction or, at a return, before the call.
    pub entry: Option<&'a [u64; 16]>,
    /// How far the probed program lies from where it was linked.
    pub slide: u64,
}

impl Stopped for Moment<'_> {
    fn register(&self, register: Register) -> Value {
        let value = match register {
            Register::Xmm(index) => self.vcpu.xmm(index).map(Value::Vector),
            _ => register.read(self.cpu).map(Value::Unsigned),
        };
        value.unwrap_or(Value::Fault(FaultKind::Unavailable.into()))
    }

    fn read(&self, space: Space, addr: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        match space {
            Space::Physical => paging::read_physical(&self.engine.view(), PhysAddr(addr), bytes),
            Space::Virtual if !bytes.is_empty() && self.engine.vm.layout.is_null(self.cpu, VirtAddr(addr)) => {
                Err(FaultKind::NotMapped.at(addr))
            }
            Space::Virtual => paging::read(self.cpu, &self.engine.view(), VirtAddr(addr), bytes),
        }
    }
}

impl Env<Input> for Moment<'_> {
    const LENIENT: bool = false;

    fn input(&self, input: &Input) -> Result<Value, Fault> {
        match (*input, self.entry) {
            (Input::Vcpu, _) => Ok(Value::Unsigned(self.vcpu.index.into())),
            (Input::Slide, _) => Ok(Value::Unsigned(self.slide)),
            (Input::Task(field), _) => {
                let task = self.engine.os.running(self.engine, self.vcpu.index, self.cpu).task;
                task.map(field).ok_or(FaultKind::Unavailable.into())
            }
            (Input::Register(register), _) => Ok(self.register(register)),
            (Input::AtEntry(Register::General(register)), Some(general)) => {
                Ok(Value::Unsigned(Cpu { general: *general, ..Cpu::default() }.get(register)))
            }
            (Input::AtEntry(register), Some(general)) if std::ptr::eq(general, &self.cpu.general) => {
                Ok(self.register(register))
            }
            (Input::AtEntry(_), _) => Err(FaultKind::Unavailable.into()),
        }
    }

    fn read(&self, space: Space, addr: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        Stopped::read(self, space, addr, bytes)
    }
}

/// Keeps one record within [`MAX_RECORD`].
#[derive(Default)]
pub(super) struct Room {
    used: usize,
}

impl Room {
    /// `value`, or a fault if it no longer fits.
    pub fn admit(&mut self, value: Value) -> Value {
        let size = match &value {
            Value::Bytes(bytes) => bytes.len(),
            Value::Text(text) | Value::Enum(_, text) => text.len(),
            _ => 0,
        };
        if self.used + size > MAX_RECORD {
            return Value::Fault(FaultKind::TooLong.into());
        }
        self.used += size;
        value
    }
}
