//! Call frame information, from `.eh_frame` and `.debug_frame`.

use gimli::{BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, RegisterRule, UnwindContext, UnwindSection};

use super::{Computation, Reader};
use crate::symbols::elf::ElfFile;
use crate::x86::Bitness;

/// How to get from a function's registers, at one address, to its caller's. Registers have DWARF's numbers.
pub(in crate::symbols) struct FrameRules {
    /// The canonical frame address: the stack pointer before the call.
    pub cfa: Cfa,
    /// The registers that the function has put away.
    saved: Vec<(u16, Saved)>,
    return_address: u16,
}

pub(in crate::symbols) enum Cfa {
    Register(u16, i64),
    Computed(Computation<'static>),
}

#[derive(Clone)]
pub(in crate::symbols) enum Saved {
    /// This far from the canonical frame address.
    At(i64),
    /// It has no value, as with the return address in the outermost function.
    Undefined,
    Otherwise,
}

impl FrameRules {
    pub fn saved(&self, register: u16) -> Option<&Saved> {
        self.saved.iter().find(|(number, _)| *number == register).map(|(_, saved)| saved)
    }

    pub fn return_address(&self) -> Option<&Saved> {
        self.saved(self.return_address)
    }
}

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

    pub fn rules(&self, addr: u64) -> Option<FrameRules> {
        self.eh_frame.rules(addr).or_else(|| self.debug_frame.rules(addr))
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
        let descriptions = section.entries(&bases).map_while(Result::ok).filter_map(|entry| match entry {
            CieOrFde::Fde(partial) => partial.parse(S::cie_from_offset).ok(),
            CieOrFde::Cie(_) => None,
        });
        let mut entries = Vec::from_iter(descriptions);
        entries.sort_by_key(gimli::FrameDescriptionEntry::initial_address);
        Self { section, bases, entries }
    }

    fn rules(&self, addr: u64) -> Option<FrameRules> {
        let entry = self.entries[..self.entries.partition_point(|entry| entry.initial_address() <= addr)].last()?;
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&self.section, &self.bases, &mut context, addr).ok()?;
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Cfa::Register(register.0, *offset),
            CfaRule::Expression(expression) => {
                let code = expression.get(&self.section).ok()?.0;
                Cfa::Computed(Computation { code, encoding: entry.cie().encoding(), unit: None })
            }
        };
        let saved = row.registers().filter_map(|(register, rule)| {
            let saved = match rule {
                RegisterRule::SameValue => return None,
                RegisterRule::Offset(offset) => Saved::At(*offset),
                RegisterRule::Undefined => Saved::Undefined,
                _ => Saved::Otherwise,
            };
            Some((register.0, saved))
        });
        Some(FrameRules { cfa, saved: saved.collect(), return_address: entry.cie().return_address_register().0 })
    }
}
