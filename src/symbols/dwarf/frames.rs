//! Call frame information, from `.eh_frame` and `.debug_frame`.

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, RegisterRule, UnwindContext, UnwindSection, X86, X86_64,
};

use super::Reader;
use crate::symbols::elf::ElfFile;
use crate::symbols::unwind::{Base, Rule};
use crate::x86::Bitness;

pub(in crate::symbols) struct CallFrames {
    eh_frame: Indexed<EhFrame<Reader>>,
    debug_frame: Indexed<DebugFrame<Reader>>,
}

impl CallFrames {
    pub fn parse(file: &ElfFile, bitness: Bitness) -> Self {
        let word = bitness.word().max(4) as u8;
        let (addr, bytes) = file.section(".eh_frame");
        let (mut eh_frame, mut debug_frame) = (EhFrame::from(bytes), DebugFrame::from(file.section(".debug_frame").1));
        eh_frame.set_address_size(word);
        debug_frame.set_address_size(word);
        let bases = BaseAddresses::default().set_eh_frame(addr);
        Self { eh_frame: Indexed::new(eh_frame, bases.clone()), debug_frame: Indexed::new(debug_frame, bases) }
    }

    /// How to find the caller at `addr`: `None` if that is not said in simple terms, `Some(None)` if there is none.
    pub fn rule(&self, addr: u64, bitness: Bitness) -> Option<Option<Rule>> {
        self.eh_frame.rule(addr, bitness).or_else(|| self.debug_frame.rule(addr, bitness))
    }
}

struct Indexed<S> {
    section: S,
    bases: BaseAddresses,
    /// By address.
    entries: Vec<gimli::FrameDescriptionEntry<Reader>>,
}

impl<S: UnwindSection<Reader>> Indexed<S> {
    fn new(section: S, bases: BaseAddresses) -> Self {
        let mut entries = Vec::new();
        let mut all = section.entries(&bases);
        while let Ok(Some(entry)) = all.next() {
            if let CieOrFde::Fde(partial) = entry {
                entries.extend(partial.parse(S::cie_from_offset));
            }
        }
        entries.sort_by_key(gimli::FrameDescriptionEntry::initial_address);
        Self { section, bases, entries }
    }

    fn rule(&self, addr: u64, bitness: Bitness) -> Option<Option<Rule>> {
        let entry =
            &self.entries[self.entries.partition_point(|entry| entry.initial_address() <= addr).checked_sub(1)?];
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&self.section, &self.bases, &mut context, addr).ok()?;
        let (sp, bp) = if bitness == Bitness::Bits64 { (X86_64::RSP, X86_64::RBP) } else { (X86::ESP, X86::EBP) };
        let return_address = match row.register(entry.cie().return_address_register())? {
            RegisterRule::Offset(offset) => offset,
            RegisterRule::Undefined => return Some(None),
            _ => return None,
        };
        let (base, frame) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } if register == sp => (Base::Stack, offset),
            CfaRule::RegisterAndOffset { register, offset } if register == bp => (Base::Frame, offset),
            _ => return None,
        };
        let saved_bp = if let Some(RegisterRule::Offset(offset)) = row.register(bp) { Some(offset) } else { None };
        Some(Some(Rule { base, frame, return_address, saved_bp }))
    }
}
