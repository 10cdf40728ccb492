//! What an ELF file's program headers say.

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{LittleEndian as LE, Object, ObjectSymbol};

use super::{Image, Protocol, Segment};
use crate::addr::{PhysAddr, VirtAddr};
use crate::bytes::little_endian;
use crate::error::{Error, Result, bail};
use crate::text;

const MAX_HEADERS: usize = 256;
const XEN_ELFNOTE_GUEST_OS: u32 = 6;
const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;

/// An x86 executable of either class.
#[derive(Debug, Default)]
pub(crate) struct Elf {
    pub is_64: bool,
    pub is_position_independent: bool,
    pub entry: u64,
    pub segments: Vec<Segment>,
    pub build_id: Option<String>,
    /// How far it has been moved from where it was linked.
    pub shift: u64,
    pub(super) pvh_entry: Option<u64>,
    pub(super) has_linux_note: bool,
    /// The dynamic section's tags and values.
    dynamic: Vec<(u64, u64)>,
}

fn truncated<E>(_: E) -> Error {
    Error::new("the ELF file is truncated or damaged; copy or build it again")
}

impl Elf {
    pub fn is_elf(file: &[u8]) -> bool {
        file.starts_with(&elf::ELFMAG)
    }

    pub fn parse(file: &[u8]) -> Result<Self> {
        let &[_, _, _, _, class, order, .., first, second] = file.first_chunk::<20>().ok_or_else(|| truncated(()))?;
        let machine = u16::from_le_bytes(if order == elf::ELFDATA2MSB { [second, first] } else { [first, second] });
        let foreign = match machine {
            elf::EM_X86_64 | elf::EM_386 if class == elf::ELFCLASS32 => return Self::read::<FileHeader32<LE>>(file),
            elf::EM_X86_64 | elf::EM_386 => return Self::read::<FileHeader64<LE>>(file),
            elf::EM_AARCH64 => "AArch64".into(),
            elf::EM_ARM => "ARM".into(),
            elf::EM_RISCV => "RISC-V".into(),
            other => format!("ELF machine {other}"),
        };
        bail!("it was built for another architecture, {foreign}; build it for x86-64")
    }

    fn read<H: FileHeader<Endian = LE>>(file: &[u8]) -> Result<Self> {
        let header = H::parse(file).map_err(truncated)?;
        header.endian().map_err(truncated)?;
        match header.e_type(LE) {
            elf::ET_EXEC | elf::ET_DYN => {}
            elf::ET_REL => {
                bail!("this is an object file; link it into an executable first, or give a .ko with --kernel-modules")
            }
            _ => bail!("this ELF file is not an executable; give the linker's output"),
        }
        let mut elf = Self {
            is_64: header.is_class_64() && header.e_machine(LE) == elf::EM_X86_64,
            is_position_independent: header.e_type(LE) == elf::ET_DYN,
            entry: header.e_entry(LE).into(),
            ..Self::default()
        };
        // The section headers come last, so they show a cut that spares the segments.
        header.section_headers(LE, file).map_err(truncated)?;
        let parts = header.program_headers(LE, file).map_err(truncated)?;
        if parts.len() > MAX_HEADERS {
            bail!("it has more than {MAX_HEADERS} segments; merge them in the linker script");
        }
        let mut unclaimed = file.len();
        for part in parts {
            if part.p_type(LE) == elf::PT_LOAD && part.p_memsz(LE).into() != 0 {
                let bytes = if part.p_filesz(LE).into() == 0 { &[] } else { part.data(LE, file).map_err(truncated)? };
                unclaimed = unclaimed.checked_sub(bytes.len()).ok_or_else(|| truncated(()))?;
                let segment = Segment {
                    virt: VirtAddr(part.p_vaddr(LE).into()),
                    phys: PhysAddr(part.p_paddr(LE).into()),
                    bytes: bytes.into(),
                    size: part.p_memsz(LE).into(),
                    executable: part.p_flags(LE) & elf::PF_X != 0,
                    writable: part.p_flags(LE) & elf::PF_W != 0,
                    file_offset: part.p_offset(LE).into(),
                };
                elf.segments.push(segment.checked()?);
            } else if let Ok(Some(entries)) = part.dynamic(LE, file) {
                let pairs = entries.iter().map(|entry| (entry.d_tag(LE).into(), entry.d_val(LE).into()));
                elf.dynamic = pairs.take_while(|(tag, _)| *tag != 0).collect();
            } else if let Ok(Some(notes)) = part.notes(LE, file) {
                for note in notes.map_while(Result::ok) {
                    match (note.name(), note.n_type(LE), note.desc()) {
                        (b"GNU", elf::NT_GNU_BUILD_ID, id) => elf.build_id = Some(text::hex(id)),
                        (b"Xen", XEN_ELFNOTE_PHYS32_ENTRY, entry) => elf.pvh_entry = entry.get(..4).map(little_endian),
                        (b"Linux", ..) | (b"Xen", XEN_ELFNOTE_GUEST_OS, b"linux\0") => elf.has_linux_note = true,
                        _ => {}
                    }
                }
            }
        }
        Ok(elf)
    }

    /// Adds `shift` to every address, wrapping around.
    pub fn move_by(&mut self, shift: u64) -> Result<()> {
        let moved = |old: Segment| Segment { virt: old.virt + shift, phys: old.phys + shift, ..old }.checked();
        self.segments = self.segments.drain(..).map(moved).collect::<Result<_>>()?;
        (self.entry, self.shift) = (self.entry.wrapping_add(shift), self.shift.wrapping_add(shift));
        Ok(())
    }

    /// The file may state its entry point as a virtual or as a physical address.
    pub(super) fn physical_entry(&self) -> u64 {
        let physical = |segment: &Segment| Some(segment.phys.0 + segment.offset_of(VirtAddr(self.entry))?);
        self.segments.iter().find_map(physical).unwrap_or(self.entry)
    }

    pub(super) fn virtual_entry(&self) -> u64 {
        let is_virtual = self.segments.iter().any(|segment| segment.offset_of(VirtAddr(self.entry)).is_some());
        let linked = |segment: &Segment| Some(segment.virt.0 + segment.physical_offset_of(PhysAddr(self.entry))?);
        self.segments.iter().find_map(linked).filter(|_| !is_virtual).unwrap_or(self.entry)
    }

    /// Whether `file`, which this is parsed from, has a function of a known size there, as compiled code does.
    pub(super) fn has_function_at_entry(&self, file: &[u8]) -> bool {
        let is_entry = |symbol: object::Symbol| symbol.address() == self.entry && symbol.size() != 0;
        object::File::parse(file).is_ok_and(|file| file.symbols().any(is_entry))
    }

    pub(super) fn dynamic(&self, tag: u32) -> Option<u64> {
        self.dynamic.iter().find(|(found, _)| *found == u64::from(tag)).map(|(_, value)| *value)
    }
}

impl Image {
    /// The image that is started by `protocol` at `entry`.
    pub(super) fn from_elf(protocol: Protocol, entry: u64, elf: Elf) -> Result<Self> {
        let holds_entry = |segment: &Segment| {
            let start = if protocol.has_virtual_entry() { segment.virt.0 } else { segment.phys.0 };
            entry.wrapping_sub(start) < segment.bytes.len() as u64
        };
        if !elf.segments.iter().any(holds_entry) {
            bail!("its entry point {entry:#x} is not in any of its segments; name one when linking, as with -e _start");
        }
        Ok(Self { build_id: elf.build_id, shift: elf.shift, ..Self::new(protocol, entry, elf.segments) })
    }
}
