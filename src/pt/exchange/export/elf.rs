//! A process's code as an ELF file, with a segment and a section for each range, and a symbol for each function.

use std::collections::{HashMap, HashSet};

use object::write::elf::{FileHeader, ProgramHeader, SectionHeader, Sym, Writer};
use object::{Endianness, elf};

use super::memory::Memory;
use crate::addr::{PAGE_SIZE, VirtAddr};
use crate::error::{Context, Result, bail};
use crate::pt::sideband::Spaces;
use crate::x86::Bitness;

/// Section numbers have 16 bits, and the highest mean other things.
const MAX_SEGMENTS: usize = 60_000;

pub(super) struct ElfFile {
    pub bytes: Vec<u8>,
    /// The address, size and file offset of each segment, in order.
    pub segments: Vec<(VirtAddr, u64, u64)>,
}

impl ElfFile {
    pub fn new(memory: &Memory, spaces: &Spaces) -> Result<Self> {
        let (code, functions) = (memory.segments(), memory.functions(spaces));
        if code.len() > MAX_SEGMENTS {
            bail!("the code lies in more than {MAX_SEGMENTS} places; choose a part with --addr");
        }
        let (is_64, mut bytes) = (memory.bitness == Some(Bitness::Bits64), Vec::new());
        let mut out = Writer::new(Endianness::Little, is_64, &mut bytes);

        // The writer takes two passes, in the same order: one reserves file offsets, and one fills them.
        out.reserve_file_header();
        out.reserve_program_headers(code.len() as u32);
        out.reserve_until(out.reserved_len().next_multiple_of(PAGE_SIZE as usize));
        let segments = code.iter().map(|(addr, code)| (*addr, code.len() as u64, out.reserve(code.len(), 1) as u64));
        let segments = Vec::from_iter(segments);
        let sections = Vec::from_iter(code.iter().map(|_| out.reserve_section_index()));
        // Its string table is quicksorted with the first name as pivot. A random order keeps the recursion shallow.
        let names: HashSet<_> = functions.values().map(|(name, _)| *name).collect();
        let names: HashMap<_, _> = names.into_iter().map(|name| (name, out.add_string(name.as_bytes()))).collect();
        out.reserve_null_symbol_index();
        functions.keys().for_each(|_| _ = out.reserve_symbol_index(None));
        let text = out.add_section_name(b".text");
        out.reserve_symtab_section_index();
        out.reserve_strtab_section_index();
        out.reserve_shstrtab_section_index();
        out.reserve_symtab();
        out.reserve_strtab();
        out.reserve_shstrtab();
        out.reserve_section_headers();

        let e_machine = if is_64 { elf::EM_X86_64 } else { elf::EM_386 };
        let e_entry = code.first().map_or(0, |(addr, _)| addr.0);
        let header = FileHeader { os_abi: 0, abi_version: 0, e_type: elf::ET_EXEC, e_machine, e_entry, e_flags: 0 };
        out.write_file_header(&header).context("cannot write the code as an ELF file")?;
        for &(addr, size, p_offset) in &segments {
            out.write_program_header(&ProgramHeader {
                p_type: elf::PT_LOAD,
                p_flags: elf::PF_R | elf::PF_X,
                p_offset,
                p_vaddr: addr.0,
                p_paddr: addr.0,
                p_filesz: size,
                p_memsz: size,
                p_align: PAGE_SIZE,
            });
        }
        out.write_align(PAGE_SIZE as usize);
        code.iter().for_each(|(_, code)| out.write(code));
        out.write_null_symbol();
        for (addr, (name, st_size)) in functions {
            let section = Some(sections[segments.partition_point(|(start, ..)| *start <= addr) - 1]);
            let (name, st_info) = (Some(names[name]), elf::STB_GLOBAL << 4 | elf::STT_FUNC);
            out.write_symbol(&Sym { name, section, st_info, st_other: 0, st_shndx: 0, st_value: addr.0, st_size });
        }
        out.write_strtab();
        out.write_shstrtab();
        out.write_null_section_header();
        for &(addr, sh_size, sh_offset) in &segments {
            out.write_section_header(&SectionHeader {
                name: Some(text),
                sh_type: elf::SHT_PROGBITS,
                sh_flags: (elf::SHF_ALLOC | elf::SHF_EXECINSTR).into(),
                sh_addr: addr.0,
                sh_offset,
                sh_size,
                sh_link: 0,
                sh_info: 0,
                sh_addralign: 1,
                sh_entsize: 0,
            });
        }
        out.write_symtab_section_header(1);
        out.write_strtab_section_header();
        out.write_shstrtab_section_header();
        Ok(Self { bytes, segments })
    }
}
