//! A call stack, and the rules that lead from one of its frames to the next.

use crate::addr::VirtAddr;

pub(crate) struct Stack {
    /// The innermost first.
    pub frames: Vec<StackFrame>,
    /// It has more frames, which could not be found.
    pub is_cut: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StackFrame {
    pub addr: VirtAddr,
    /// Otherwise the function stands at `addr` itself: it is the innermost, or was interrupted there.
    pub is_return_address: bool,
}

impl StackFrame {
    /// An address within its function, whose last instruction may be the call.
    pub(super) fn inside(self) -> VirtAddr {
        self.addr.back(self.is_return_address.into())
    }
}

/// Why a walk has ended.
pub(super) enum End {
    Outermost,
    Cut,
}

impl Stack {
    /// Follows `caller` from the `innermost` level, for at most so many `frames`.
    pub(super) fn walk<L>(
        innermost: L,
        frame: impl Fn(&L) -> StackFrame,
        caller: impl Fn(&L) -> Result<L, End>,
        frames: usize,
    ) -> Self {
        let (mut stack, mut level) = (Self { frames: Vec::new(), is_cut: false }, Ok(innermost));
        while stack.frames.len() < frames {
            match level {
                Ok(found) => {
                    stack.frames.push(frame(&found));
                    level = if stack.frames.len() < frames { caller(&found) } else { Err(End::Outermost) };
                }
                Err(end) => return Self { is_cut: matches!(end, End::Cut), ..stack },
            }
        }
        stack
    }
}

/// How to get from a function's registers to its caller's.
#[derive(Debug, Clone, Copy)]
pub(super) enum Rule {
    Call(Offsets),
    /// It returns by `iret`. In place of a return address it has the frame that the CPU pushed.
    Interrupt(Offsets),
    /// It has no caller.
    Outermost,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Offsets {
    pub base: Base,
    /// From the base register to the caller's stack pointer, from which the other offsets count.
    pub frame: i64,
    pub return_address: i64,
    /// `None` if the frame pointer still is the caller's.
    pub saved_bp: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Base {
    Stack,
    Frame,
}
