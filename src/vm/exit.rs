//! Why a vCPU stopped, and why a run ended.

use crate::addr::PhysAddr;
use crate::error::Error;
use crate::x86::{Cpu, tables};

/// An exit that no device could answer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Exit {
    /// A debug exit, with rip at an `int3`.
    Breakpoint,
    /// A debug exit for #DB.
    Debug { dr6: u64 },
    /// KVM had to emulate the instruction at rip, and could not.
    CannotEmulate,
    /// A vector reached the table that the VMM supplied. The registers are those that it interrupted.
    Exception { vector: u8, error_code: Option<u64> },
    /// A finished `out` of 2 or 4 bytes to a port below 256 or to the marker port. No device has seen it yet.
    PortWrite { port: u16, size: usize, value: u32 },
    /// The guest touched a protected page. Nothing has happened yet, and KVM does not say which page it was.
    Protected,
    /// KVM emulated a store to a protected page, and leaves the write itself to us.
    RamWrite { addr: PhysAddr, bytes: Vec<u8> },
    /// The guest has requests for the disk, whose transfers have to mind the probes in its memory.
    DiskRequests,
    /// The periodic interruption.
    Tick,
    /// Another thread wants a hold, which this vCPU waits out when it is next run.
    Held,
    /// This vCPU will not run again.
    Stop,
}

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
    pub advice: Option<&'static str>,
    pub vcpu: u32,
    /// `None` where KVM has lost the registers.
    pub cpu: Option<Cpu>,
}

/// The cause of a crash by a vector that the guest does not handle.
pub(super) fn describe_vector(cpu: &Cpu, vector: u8, error_code: Option<u64>) -> String {
    match (tables::EXCEPTIONS.iter().find(|(known, _)| *known == vector), error_code) {
        (Some((tables::PAGE_FAULT, name)), Some(code)) => {
            let access = if code & 16 != 0 {
                "executing"
            } else if code & 2 != 0 {
                "writing"
            } else {
                "reading"
            };
            let why = if code & 1 == 0 { "which is not mapped" } else { "which its page forbids" };
            format!("{name} {access} {:#x}, {why}", cpu.cr2)
        }
        (Some((_, name)), Some(code)) => format!("{name}, error code {code:#x}"),
        (Some((_, name)), None) if cpu.is_protected() || vector < 8 => (*name).into(),
        _ if cpu.is_protected() => format!("interrupt {vector:#x}, for which the guest has no handler"),
        _ => format!("interrupt {vector:#x} in real mode, and this machine has no BIOS"),
    }
}
