//! How a stub finds the words of a stack that the unwinder will ask for: by following the saved frame pointers.

use std::sync::Arc;

use iced_x86::Register as Iced;

use super::obstacle::{Obstacle, first_obstacle};
use crate::addr::VirtAddr;
use crate::expr::Expr;
use crate::probe::plan::Input;
use crate::symbols::{ChainEnds, FrameRecord, Program};
use crate::x86::Register;

const MAX_FRAMES: usize = 64;

/// It logs the first frame pointer, the number of frame records, and then each as a frame pointer and a return address.
#[derive(Debug, Clone)]
pub(crate) struct StackWalk {
    /// The return address of the innermost function, if that has no frame record yet or any more.
    pub caller: Option<Expr<Input>>,
    pub frame_pointer: Expr<Input>,
    /// How many frame records it logs at most.
    pub records: usize,
    pub ends: Arc<ChainEnds>,
}

impl StackWalk {
    /// For so many `frames` of the stack before the instruction at `addr`.
    pub(super) fn plan(
        program: &Program,
        addr: VirtAddr,
        frames: usize,
        ends: Arc<ChainEnds>,
    ) -> Result<Self, Obstacle> {
        first_obstacle([(frames > MAX_FRAMES, "its `stack` has more than 64 frames")])?;
        let register = |register| Expr::Input(Input::Register(Register::General(register)));
        let slot = |offset| Expr::Load(program.bitness().word(), register(Iced::RSP).plus(offset).into());
        let (caller, saved) = match program.frame_record(addr).ok_or("it has a `stack`, and no plain frame")? {
            FrameRecord::AtFramePointer => (None, None),
            FrameRecord::OnStack(caller, saved) => (Some(slot(caller)), saved.map(slot)),
        };
        let records = frames.saturating_sub(1 + usize::from(caller.is_some()));
        Ok(Self { caller, frame_pointer: saved.unwrap_or_else(|| register(Iced::RBP)), records, ends })
    }

    pub fn words(&self) -> usize {
        2 + 2 * self.records
    }
}
