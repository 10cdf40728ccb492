//! A process's code as an ELF file, with a segment and a section for each stretch, and a symbol for each function.

use object::elf::{
    EM_386, EM_X86_64, ET_EXEC, PF_R, PF_X, PT_LOAD, SHF_ALLOC, SHF_EXECINSTR, SHT_PROGBITS, SHT_STRTAB, SHT_SYMTAB,
};

use super::memory::Memory;
use crate::addr::{PAGE_SIZE, VirtAddr};
use crate::error::{Result, bail};
use crate::pt::sideband::Spaces;
use crate::x86::Bitness;

/// Section numbers have 16 bits, and the highest mean other things.
const MAX_SEGMENTS: usize = 60_000;
const GLOBAL_FUNCTION: u64 = 0x12;
/// The strings that the sections are named by: at 1, 7 and 15.
const NAMES: &[u8] = b"\0.text\0.symtab\0.strtab\0";

pub(super) struct ElfFile {
    pub bytes: Vec<u8>,
    /// The address, size and file offset of each segment, in order.
    pub segments: Vec<(VirtAddr, u64, u64)>,
}

/// Appends numbers, each with its size.
fn put(out: &mut Vec<u8>, fields: &[(u64, usize)]) {
    fields.iter().for_each(|(number, size)| out.extend(&number.to_le_bytes()[..*size]));
}

impl ElfFile {
    pub fn new(memory: &Memory, spaces: &Spaces) -> Result<Self> {
        let code = memory.segments();
        if code.len() > MAX_SEGMENTS {
            bail!("the code lies in more than {MAX_SEGMENTS} places; choose a part with --addr");
        }
        let is_64 = memory.bitness == Some(Bitness::Bits64);
        let (word, header_size, segment_size, section_size, symbol_size) =
            if is_64 { (8, 64, 56, 64, 24) } else { (4, 52, 32, 40, 16) };
        let count = code.len() as u64;
        let mut bytes = vec![0; (header_size + count * segment_size).next_multiple_of(PAGE_SIZE) as usize];
        let mut segments = Vec::new();
        for (addr, code) in code {
            segments.push((addr, code.len() as u64, bytes.len() as u64));
            bytes.extend(code);
        }

        let (symbols_at, mut names) = (bytes.len() as u64, NAMES.to_vec());
        bytes.resize(bytes.len() + symbol_size as usize, 0);
        for (addr, (name, size)) in memory.functions(spaces) {
            let section = segments.partition_point(|(start, ..)| *start <= addr) as u64;
            let (kind, place) = ([(GLOBAL_FUNCTION, 2), (section, 2)], [(addr.0, word), (size, word)]);
            put(&mut bytes, &[(names.len() as u64, 4)]);
            put(&mut bytes, &if is_64 { [kind, place] } else { [place, kind] }.concat());
            names.extend(name.bytes().chain([0]));
        }
        let names_at = bytes.len() as u64;
        bytes.extend(&names);
        bytes.resize(bytes.len().next_multiple_of(8), 0);

        let sections_at = bytes.len() as u64;
        let mut section =
            |name, kind: u32, flags: u32, (addr, size, offset): (VirtAddr, u64, u64), link, entry_size| {
                put(
                    &mut bytes,
                    &[(name, 4), (kind.into(), 4), (flags.into(), word), (addr.0, word), (offset, word), (size, word)],
                );
                put(&mut bytes, &[(link, 4), (u64::from(link != 0), 4), (1, word), (entry_size, word)]);
            };
        section(0, 0, 0, Default::default(), 0, 0);
        segments.iter().for_each(|segment| section(1, SHT_PROGBITS, SHF_ALLOC | SHF_EXECINSTR, *segment, 0, 0));
        section(7, SHT_SYMTAB, 0, (VirtAddr(0), names_at - symbols_at, symbols_at), count + 2, symbol_size);
        section(15, SHT_STRTAB, 0, (VirtAddr(0), names.len() as u64, names_at), 0, 0);

        let mut head = [&b"\x7fELF"[..], &[word as u8 / 4, 1, 1], &[0; 9]].concat();
        let (machine, entry) = (if is_64 { EM_X86_64 } else { EM_386 }, segments.first().map_or(0, |first| first.0.0));
        put(
            &mut head,
            &[
                (ET_EXEC.into(), 2),
                (machine.into(), 2),
                (1, 4),
                (entry, word),
                (header_size, word),
                (sections_at, word),
                (0, 4),
            ],
        );
        put(
            &mut head,
            &[header_size, segment_size, count, section_size, count + 3, count + 2].map(|number| (number, 2)),
        );
        for (addr, size, offset) in &segments {
            let (flags, place) =
                ([(u64::from(PF_R | PF_X), 4)], [*offset, addr.0, addr.0, *size, *size].map(|it| (it, word)));
            put(&mut head, &[(PT_LOAD.into(), 4)]);
            put(&mut head, &if is_64 { [&flags[..], &place] } else { [&place[..], &flags] }.concat());
            put(&mut head, &[(PAGE_SIZE, word)]);
        }
        bytes[..head.len()].copy_from_slice(&head);
        Ok(Self { bytes, segments })
    }
}
