//! An ELF core: a note for each vCPU, and one sparse copy of RAM that segments map at the guest's virtual addresses.

mod notes;
mod segments;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use object::write::elf::{FileHeader, ProgramHeader, Writer};
use object::{Endianness, elf};

use self::segments::Segments;
use crate::addr::{PAGE_SIZE, VirtAddr};
use crate::bytes::little_endian;
use crate::draft::{self, Draft};
use crate::error::{Context, Result, bail};
use crate::probe::debug::DebugMemory;
use crate::vm::{Crash, Registers};
use crate::x86::{Bitness, Cpu, Memory};

/// Refuses a `path` that no core could be written to.
pub(super) fn check(path: &Path) -> Result<Draft> {
    if path.metadata().is_ok_and(|file| !file.is_file()) {
        bail!("cannot write {}: it is not a regular file", path.display());
    }
    drop(draft::claim(path).context(format_args!("cannot write {}", path.display()))?);
    Draft::new(path)
}

/// Writes a core of a guest whose vCPUs have stopped with `registers`.
pub(super) fn write(path: &Path, memory: &DebugMemory, registers: &[Registers], crash: Option<&Crash>) -> Result<()> {
    let draft = check(path)?;
    let written = fill(&draft.file, memory, registers, crash);
    written.context(format_args!("cannot write {}", path.display())).and_then(|()| draft.publish(None))
}

fn fill(file: &File, memory: &DebugMemory, registers: &[Registers], crash: Option<&Crash>) -> Result<()> {
    let is_64 = memory.places.program.principal().bitness() == Bitness::Bits64
        || registers.iter().any(|registers| registers.cpu.is_long_mode());
    // GDB starts in the first thread. The readers of a Linux core count its CPUs by their order.
    let mut vcpus = Vec::from_iter((0..).zip(registers));
    vcpus.sort_by_key(|(vcpu, _)| crash.is_none_or(|crash| crash.vcpu != *vcpu));
    let mut segments = Segments::of(memory, vcpus.iter().map(|(_, registers)| &registers.cpu));
    if memory.runs_linux() {
        vcpus.sort_by_key(|(vcpu, _)| *vcpu);
    }
    let signal = |vcpu| crash.filter(|crash| crash.vcpu == vcpu).map_or(0, |crash| crash.signal as u8);
    let known = vcpus.iter().filter(|(_, registers)| !registers.are_lost);
    let mut notes = Vec::from_iter(known.flat_map(|(vcpu, it)| notes::of_vcpu(*vcpu, it, signal(*vcpu), is_64)));
    let kernel_info = registers.iter().find_map(|registers| vmcoreinfo(memory, &registers.cpu));
    notes.extend(kernel_info.into_iter().flat_map(|text| notes::note("VMCOREINFO", 0, &text)));

    if !is_64 {
        segments.keep_within(u32::MAX.into());
    }
    let head = head(&segments, &notes, is_64)?;
    file.write_all_at(&head, 0)?;
    file.set_len(head.len() as u64 + segments.size())?;
    for (range, offset) in segments.ram() {
        memory.patches.ram.each_used_page(range.clone(), |page| {
            let mut bytes = [0; PAGE_SIZE as usize];
            memory.physical().read(page, &mut bytes);
            Ok(file.write_all_at(&bytes, head.len() as u64 + offset + (page - range.start))?)
        })?;
    }
    Ok(file.sync_data()?)
}

/// All that comes before the copy of RAM, which starts at a page.
fn head(segments: &Segments, notes: &[u8], is_64: bool) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut out = Writer::new(Endianness::Little, is_64, &mut bytes);
    out.reserve_file_header();
    out.reserve_program_headers(1 + segments.all().count() as u32);
    let (p_offset, p_filesz) = (out.reserve(notes.len(), 4) as u64, notes.len() as u64);
    let ram_start = out.reserved_len().next_multiple_of(PAGE_SIZE as usize);
    out.reserve_until(ram_start);

    let e_machine = if is_64 { elf::EM_X86_64 } else { elf::EM_386 };
    let header = FileHeader { os_abi: 0, abi_version: 0, e_type: elf::ET_CORE, e_machine, e_entry: 0, e_flags: 0 };
    out.write_file_header(&header).context("its header is too large")?;
    let [p_vaddr, p_paddr, p_memsz] = [0; 3];
    let of_notes =
        ProgramHeader { p_type: elf::PT_NOTE, p_flags: 0, p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align: 4 };
    out.write_program_header(&of_notes);
    for (start, segment) in segments.all() {
        out.write_program_header(&ProgramHeader {
            p_type: elf::PT_LOAD,
            p_flags: elf::PF_R | elf::PF_W | elf::PF_X,
            p_offset: ram_start as u64 + segment.offset,
            p_vaddr: start.0,
            p_paddr: segment.phys.0,
            p_filesz: segment.size,
            p_memsz: segment.size,
            p_align: 1,
        });
    }
    out.write(notes);
    out.pad_until(ram_start);
    Ok(bytes)
}

/// The text in which Linux describes itself to the readers of its cores.
fn vmcoreinfo(memory: &DebugMemory, cpu: &Cpu) -> Option<Vec<u8>> {
    let kernel = memory.programs().into_iter().find(|program| program.is_linux())?;
    let read = |addr, size: u64| {
        let mut bytes = vec![0; size.min(16 * PAGE_SIZE) as usize];
        (memory.read(cpu, addr, &mut bytes) == bytes.len()).then_some(bytes)
    };
    let variable = |name| Some(little_endian(&read(kernel.address(name)?, 8)?));
    read(VirtAddr(variable("vmcoreinfo_data")?), variable("vmcoreinfo_size").filter(|size| *size > 0)?)
}
