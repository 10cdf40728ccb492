//! The rule that leads from a frame to its caller's: as call frame information states it, or else as the code shows.

use iced_x86::Register;

use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::symbols::activation::number_of;
use crate::symbols::dwarf::{Cfa, FrameRules, Saved};
use crate::symbols::stack::{Base, Offsets, Rule, StackFrame};
use crate::x86::Bitness;

impl Program {
    /// Whether `addr` lies in the function that the program starts in.
    pub(super) fn is_in_first_function(&self, addr: VirtAddr) -> bool {
        let function = |addr| self.containing(addr).map(|symbol| symbol.addr);
        function(addr).is_some_and(|start| Some(start) == function(self.entry()))
    }

    pub(super) fn rule(&self, frame: StackFrame, bitness: Bitness) -> Rule {
        self.cache.rules.get((frame, bitness), || {
            let (pc, inside) = (self.linked(frame.addr), self.linked(frame.inside()));
            let mut files = self.files.iter().filter(|_| bitness == self.bitness);
            let stated =
                files.find_map(|file| Rule::stated(&file.frame_rules(file.elf.unshifted(inside)?, bitness)?, bitness));
            let goes_on = self.sized_function(inside).is_none_or(|function| function.range().contains(&pc));
            match (stated, self.interrupt_return(pc, bitness).filter(|_| goes_on)) {
                (Some(Rule::Call(offsets)), Some(_)) | (_, Some(offsets)) => Rule::Interrupt(offsets),
                (Some(stated), None) => stated,
                (None, None) => Rule::Call(self.offsets_from_code(pc, inside, bitness)),
            }
        })
    }
}

impl Rule {
    /// `None` if it is not said in simple terms.
    fn stated(rules: &FrameRules, bitness: Bitness) -> Option<Self> {
        let return_address = match rules.return_address() {
            Some(Saved::At(offset)) => *offset,
            Some(Saved::Undefined) | None => return Some(Self::Outermost),
            Some(_) => return None,
        };
        let (sp, bp) = (number_of(Register::RSP, bitness)?, number_of(Register::RBP, bitness)?);
        let (base, frame) = match rules.cfa {
            Cfa::Register(number, offset) if number == sp => (Base::Stack, offset),
            Cfa::Register(number, offset) if number == bp => (Base::Frame, offset),
            _ => return None,
        };
        let saved_bp = if let Some(Saved::At(offset)) = rules.saved(bp) { Some(*offset) } else { None };
        Some(Self::Call(Offsets { base, frame, return_address, saved_bp }))
    }
}
