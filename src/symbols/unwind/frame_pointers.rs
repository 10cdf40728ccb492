//! How far a plain walk along saved frame pointers finds the frames that the unwinder does.

use std::ops::Range;

use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::symbols::stack::{Base, Offsets, Rule, StackFrame};

/// Where a function has its return address and its caller's frame pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FrameRecord {
    /// In two words at the frame pointer.
    AtFramePointer,
    /// At these offsets from the stack pointer. Without the second, the frame pointer still is the caller's.
    OnStack(u64, Option<u64>),
}

/// The return addresses at which such a walk cannot go on.
#[derive(Debug, Default)]
pub(crate) struct ChainEnds {
    /// Those of functions that have no caller.
    pub outermost: Vec<Range<VirtAddr>>,
    /// Those of functions that keep no frame pointer, or return by `iret`.
    pub frameless: Vec<Range<VirtAddr>>,
}

impl Program {
    /// Of the function that stands at `pc`, unless it is an interrupt's handler or has no caller.
    pub fn frame_record(&self, pc: VirtAddr) -> Option<FrameRecord> {
        self.record_by(self.rule(StackFrame { addr: pc, is_return_address: false }, self.bitness))
    }

    fn record_by(&self, rule: Rule) -> Option<FrameRecord> {
        let Rule::Call(Offsets { base, frame, return_address, saved_bp }) = rule else { return None };
        let (word, slot) = (self.bitness.word() as i64, |offset| u64::try_from(frame.checked_add(offset)?).ok());
        match base {
            Base::Stack => Some(FrameRecord::OnStack(slot(return_address)?, saved_bp.and_then(slot))),
            Base::Frame => ((frame, return_address, saved_bp) == (2 * word, -word, Some(-2 * word)))
                .then_some(FrameRecord::AtFramePointer),
        }
    }

    /// `None` if there are more than `most` such functions, or if the compiler has left out frame pointers.
    pub fn chain_ends(&self, most: usize) -> Option<ChainEnds> {
        let mut ends = ChainEnds::default();
        for stretch in self.stretches() {
            let calls =
                self.listing(&stretch, self.bitness).filter(|it| it.is_call_near() || it.is_call_near_indirect());
            let frames = calls.map(|call| StackFrame { addr: VirtAddr(call.next_ip()), is_return_address: true });
            let rules = Vec::from_iter(frames.map(|frame| self.rule(frame, self.bitness)));
            let return_addresses = stretch.start + 1..stretch.end + 1;
            if rules.is_empty() {
                continue;
            } else if self.is_in_first_function(stretch.start) || rules.iter().all(|it| matches!(it, Rule::Outermost)) {
                ends.outermost.push(return_addresses);
            } else if rules.iter().any(|rule| self.record_by(*rule) != Some(FrameRecord::AtFramePointer)) {
                let is_handler = rules.iter().any(|rule| matches!(rule, Rule::Interrupt(_)));
                (is_handler || !self.is_compiled(stretch.start)).then_some(())?;
                ends.frameless.push(return_addresses);
            }
            (ends.outermost.len() + ends.frameless.len() <= most).then_some(())?;
        }
        Some(ends)
    }
}
