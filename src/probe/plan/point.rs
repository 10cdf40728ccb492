//! One instruction at which a probe stops, or the one stand-in for all of a watchpoint or an event.

use std::sync::Arc;

use super::captures::Captures;
use super::jumps::{Jump, Obstacle};
use super::source::Source;
use super::stage::Kept;
use super::watch::Watch;
use crate::addr::VirtAddr;
use crate::config::When;
use crate::symbols::{Program, Tracepoint};
use crate::x86::graph::{Departure, Extent};

#[derive(Clone)]
pub(crate) struct Point {
    pub addr: VirtAddr,
    /// Where the patch goes: at `addr`, past a prologue that changes nothing, or on the way to `addr`.
    pub stop: VirtAddr,
    /// A hit is the instruction at `stop` leading to `addr`.
    pub is_on_edge: bool,
    /// The function that was asked for, where the symbol at `addr` may have another name.
    pub function: Option<Arc<str>>,
    /// What an entry keeps for its return.
    pub kept: Kept,
    pub role: Role,
    pub captures: Arc<Captures>,
    pub jump: Result<Jump, Obstacle>,
}

impl Point {
    /// A trap, until the planner finds that it can be a jump.
    pub fn new(program: &Program, addr: VirtAddr, role: Role, when: When, captures: Arc<Captures>) -> Self {
        let is_first_step = match role {
            Role::Instruction => when == When::Before,
            _ => matches!(role, Role::Entry(_) | Role::Copy | Role::Trigger),
        };
        let stop = if is_first_step { program.stop_for(addr) } else { addr };
        let jump = Err("it is one of guestflow's own stops");
        Self { addr, stop, is_on_edge: false, function: None, kept: Kept::default(), role, captures, jump }
    }
}

#[derive(Clone)]
pub(crate) enum Role {
    /// `before`, `after` or `both`.
    Instruction,
    /// A function's first instruction, with the captures for its return or, under `blocks`, for a loop back to it.
    Entry(Arc<Captures>),
    /// The start of a call that has no return to see, as in an inlined copy.
    Copy,
    Block,
    /// An instruction that may leave the function or, with no departure, jump back to its entry.
    Exit(Option<Departure>, Arc<Extent>),
    /// `arm_at`.
    Trigger,
    Watch(Arc<Watch>),
    /// With the captures for the return of a system call.
    Event(Source, Option<Arc<Captures>>),
    Tracepoint(Arc<Tracepoint>),
}

impl Role {
    /// False for one that any instruction may fire. Its point's addresses are 0.
    pub fn has_site(&self) -> bool {
        !matches!(self, Self::Watch(_) | Self::Event(..))
    }
}
