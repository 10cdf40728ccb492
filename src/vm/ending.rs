//! Why a run ended.

use crate::error::Error;
use crate::x86::{Cpu, tables};

#[derive(Debug, Clone)]
pub(crate) enum Ending {
    /// The guest wrote this byte to the exit port.
    Exit(u8),
    PowerOff,
    Reset,
    /// Every vCPU has halted for good.
    Halted,
    Timeout,
    /// The process got this signal.
    Signal(u8),
    /// A program asked for it.
    Stopped,
    Crash(Box<Crash>),
    Failed(Error),
}

#[derive(Debug, Clone)]
pub(crate) struct Crash {
    pub cause: String,
    pub advice: Option<String>,
    pub vcpu: u32,
    pub signal: Signal,
    /// `None` where KVM has lost the registers.
    pub cpu: Option<Cpu>,
}

/// What a process would have died of, for debuggers. Linux and GDB's protocol agree on these numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signal {
    IllegalInstruction = 4,
    Trap = 5,
    Abort = 6,
    Arithmetic = 8,
    Segmentation = 11,
}

impl Signal {
    pub(super) fn of_vector(vector: u8) -> Self {
        match vector {
            tables::DIVIDE_ERROR => Self::Arithmetic,
            tables::DEBUG | tables::BREAKPOINT => Self::Trap,
            tables::INVALID_OPCODE => Self::IllegalInstruction,
            _ => Self::Segmentation,
        }
    }
}
