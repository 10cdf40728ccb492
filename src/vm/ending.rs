//! Why a run ended.

use crate::error::Error;
use crate::x86::Cpu;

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
    /// `None` where KVM has lost the registers.
    pub cpu: Option<Cpu>,
}
