//! A debugger's breakpoints and watchpoints. Unlike probes, they leave nothing in the recording.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::plan::{Input, Span};
use crate::addr::VirtAddr;
use crate::expr::Expr;

/// It equals only itself.
pub(crate) struct Breakpoint {
    pub addr: VirtAddr,
    /// A vCPU stops unless this is false.
    pub condition: Option<Expr<Input>>,
    /// Where a jump could evaluate the condition.
    pub span: Option<Arc<Span>>,
    /// The image does not hold its instruction, which the guest has yet to load.
    pub awaits_its_code: bool,
    /// That span has had its traps since before the guest started. It changes under a hold.
    pub is_armed_from_start: AtomicBool,
    /// How many exits it has caused. Nothing else is ordered by it.
    pub exits: AtomicU64,
}

impl PartialEq for Breakpoint {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Watchpoint {
    pub addr: VirtAddr,
    pub size: u64,
    pub sees_reads: bool,
    pub sees_writes: bool,
}
