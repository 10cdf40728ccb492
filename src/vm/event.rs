//! Why a vCPU stopped. An event is the same on every host.

use super::bus::Address;
use crate::addr::PhysAddr;

/// An exit that the vCPU's own loop does not answer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Event {
    /// rip is at one of the caller's patches or hardware breakpoints, and the instruction there has not run.
    Trap,
    /// KVM cannot run the instruction at rip.
    Blocked(Blocked),
    /// rip is at an `int3` of the guest's own.
    Breakpoint,
    /// A #DB of the guest's own.
    Debug { dr6: u64 },
    /// A vector reached the table that the VMM supplied. The registers are those that it interrupted.
    Exception { vector: u8, error_code: Option<u64> },
    /// A finished `out` of 2 or 4 bytes to a port below 256. No device has seen it yet.
    PortWrite { port: u16, size: usize, value: u32 },
    /// A finished `out` of this value to the marker port.
    Marker(u32),
    /// KVM emulated a store to a protected page, and leaves the write itself to the VMM.
    RamWrite { addr: PhysAddr, bytes: Vec<u8> },
    /// KVM is emulating the instruction at rip, and waits for these bytes of a watched page.
    RamRead { addr: PhysAddr, size: usize },
    /// The vCPU's log of accesses has new entries. The instruction may be half done.
    Accessed,
    /// rip is at an `rdmsr` or `wrmsr` that the filter has stopped, and that only KVM can carry out exactly.
    Msr,
    /// The device at this address is about to access guest memory.
    Dma(Address),
    /// An instruction has completed that read a drive's last bytes, or that KVM emulated a read of a protected page for.
    /// The latter comes only while the RAM logs writes.
    Loaded,
    /// The periodic interruption, counted from 1. An idle vCPU has halted for good, or has not been started.
    Tick { number: u64, is_idle: bool },
    /// The vCPU stands between two instructions, because its caller has asked for that or another thread wants a hold.
    Held,
    /// The CPU has shut down. The loop ends the run, and gives its caller [`Self::Stop`].
    TripleFault,
    /// This vCPU will not run again.
    Stop,
}

/// What is known of an instruction that KVM cannot run. It has had no effect yet.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Blocked {
    /// A protected page may be the cause. KVM does not say which, and not every host says whether.
    pub by_protection: bool,
    /// The pages that the instruction is fetched from, and those that it accesses.
    pub code: Vec<PhysAddr>,
    pub data: Vec<PhysAddr>,
    /// Set if it was not the instruction that was blocked, but the delivery of this vector before it.
    pub vector: Option<u8>,
    pub(super) is_emulation_failure: bool,
}
