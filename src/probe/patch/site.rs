//! Where a vCPU stops, why, and whether there is a trap there now.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::addr::{PhysAddr, VirtAddr};
use crate::probe::breakpoint::Breakpoint;
use crate::probe::hook::Hook;
use crate::probe::plan::Span;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Location {
    Memory(PhysAddr),
    DebugRegister(VirtAddr),
    /// Of watchpoints and events, which any instruction may fire.
    Anywhere,
}

impl Location {
    pub fn in_memory(self) -> Option<PhysAddr> {
        if let Self::Memory(addr) = self { Some(addr) } else { None }
    }

    pub fn in_debug_register(self) -> Option<VirtAddr> {
        if let Self::DebugRegister(addr) = self { Some(addr) } else { None }
    }
}

#[derive(Clone, PartialEq)]
pub(crate) enum StopReason {
    Hook(Arc<Hook>),
    /// The instruction is among those that a jump for this hook would displace.
    InSpan(Arc<Hook>),
    Breakpoint(Arc<Breakpoint>),
    InBreakpointSpan(Arc<Breakpoint>),
    /// The instruction that this vCPU is to step for a debugger, once it has handled an interrupt.
    AwaitedStep(u32),
    /// The handler to which traps in ring 3 go on this vCPU.
    UserTrapHandler(u32),
    /// An `lidt`, after which that handler may be another.
    IdtLoad,
    /// A stop for following the guest's operating system. The number tells several at one place apart.
    Os(u64),
    /// A way into the kernel or out of it, at which this vCPU may have an event.
    Crossing(u32),
    /// An instruction after which the host may need a watched page as a stack or a page table.
    PageUse,
    /// A stop of the branch trace, in the traced code or at the start of an interrupt handler.
    Branch,
    InterruptHandler,
    /// The instruction is among those that a jump for such a stop would displace.
    InBranchSpan(Arc<Span>),
}

impl StopReason {
    pub fn hook(&self) -> Option<&Arc<Hook>> {
        if let Self::Hook(hook) = self { Some(hook) } else { None }
    }

    pub fn breakpoint(&self) -> Option<&Arc<Breakpoint>> {
        if let Self::Breakpoint(breakpoint) = self { Some(breakpoint) } else { None }
    }

    pub(super) fn awaits_its_code(&self) -> bool {
        self.hook().is_some_and(|it| it.awaits_its_code) || self.breakpoint().is_some_and(|it| it.awaits_its_code)
    }

    /// The span that this is a stop for, and whether that has had its traps since before its code first ran.
    pub fn span(&self) -> Option<(&Arc<Span>, bool)> {
        match self {
            Self::InBranchSpan(span) => Some((span, false)),
            Self::InSpan(hook) => Some((&hook.point.jump.as_ref().ok()?.span, hook.is_armed_from_start.load(Relaxed))),
            Self::InBreakpointSpan(breakpoint) => {
                Some((breakpoint.span.as_ref()?, breakpoint.is_armed_from_start.load(Relaxed)))
            }
            _ => None,
        }
    }

    pub fn span_owner(&self) -> Option<&Arc<Hook>> {
        if let Self::InSpan(hook) = self { Some(hook) } else { None }
    }
}

/// What a byte that no jump covers is for. Where several apply, the first does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum SiteState {
    /// It is part of the instruction that the CPU is running in place.
    BeingStepped,
    /// That instruction may lead here.
    StepTarget,
    /// It follows an `out` trap, and would name a port that causes no exit.
    PortOperand,
    NoSite,
    /// The guest's kernel is rewriting the instruction, or has put the middle of another one there.
    Suspended,
    /// Its page has no patches at present.
    PageUnpatched,
    Armed,
}

impl SiteState {
    pub fn has_trap(self) -> bool {
        matches!(self, Self::StepTarget | Self::PortOperand | Self::Armed)
    }
}
