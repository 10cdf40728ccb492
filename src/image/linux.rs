//! Linux kernels: a vmlinux, or a bzImage with one packed inside. Other programs use the format of a bzImage too.

use object::{Object, ObjectSection, elf};

use super::{Elf, Image, Protocol, Segment, unpack};
use crate::addr::VirtAddr;
use crate::bytes::little_endian;
use crate::error::{Error, Result, bail};

/// Where the kernel maps physical address 0 for its own code and data.
pub(crate) const KERNEL_MAP: VirtAddr = VirtAddr(0xffff_ffff_8000_0000);
/// Where the setup header starts, in a bzImage and in the zero page.
pub(crate) const SETUP_HEADER: usize = 0x1f1;
/// The kernel's mapping has room for no more.
const MAX_KERNEL: u64 = 1 << 30;

const HEADER_LENGTH: usize = 0x201;
const MAGIC: usize = 0x202;
const VERSION: usize = 0x206;
const LOAD_FLAGS: usize = 0x211;
const CODE32_START: usize = 0x214;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const INIT_SIZE: usize = 0x260;
/// The first version of the boot protocol that says where the payload is.
const PAYLOAD_VERSION: u64 = 0x208;
/// Programs that state an older one may do all their work in the setup code, with a BIOS.
const MODERN_VERSION: u64 = 0x20c;
const SECTOR: usize = 512;

fn truncated() -> Error {
    Error::new("the bzImage is truncated or damaged; copy it again")
}

fn field(file: &[u8], at: usize, size: usize) -> Result<u64> {
    file.get(at..at + size).map(little_endian).ok_or_else(truncated)
}

fn header(file: &[u8]) -> Result<Vec<u8>> {
    let end = MAGIC + field(file, HEADER_LENGTH, 1)? as usize;
    file.get(SETUP_HEADER..end).map(Vec::from).ok_or_else(truncated)
}

pub(crate) fn is_bzimage(file: &[u8]) -> bool {
    !Elf::is_elf(file) && file.get(MAGIC..MAGIC + 4) == Some(b"HdrS")
}

fn has_version(file: &[u8], oldest: u64) -> bool {
    is_bzimage(file) && field(file, VERSION, 2).is_ok_and(|version| version >= oldest)
}

pub(super) fn holds_linux(file: &[u8]) -> bool {
    has_version(file, PAYLOAD_VERSION) && field(file, PAYLOAD_LENGTH, 4).ok() != Some(0)
}

pub(super) fn has_32_bit_entry(file: &[u8]) -> bool {
    has_version(file, MODERN_VERSION)
}

/// How many bytes of a bzImage are for real mode.
pub(crate) fn setup_size(file: &[u8]) -> usize {
    (1 + file.get(SETUP_HEADER).map(|count| usize::from(*count)).filter(|count| *count != 0).unwrap_or(4)) * SECTOR
}

/// Refuses a file whose setup code cannot be started.
pub(super) fn check_setup(file: &[u8]) -> Result<()> {
    const LOADED_HIGH: u64 = 1;
    const MAX_SETUP: usize = 32 << 10;
    if !(SECTOR..=MAX_SETUP.min(file.len())).contains(&setup_size(file)) {
        return Err(truncated());
    } else if !has_version(file, 0x202) || field(file, LOAD_FLAGS, 1)? & LOADED_HIGH == 0 {
        bail!("this is a zImage, or a bzImage older than boot protocol 2.02; use a newer one");
    }
    Ok(())
}

/// The kernel in a bzImage, and its ELF file.
pub(super) fn from_bzimage(file: &[u8]) -> Result<(Image, Vec<u8>)> {
    let start = setup_size(file) + field(file, PAYLOAD_OFFSET, 4)? as usize;
    let payload = file.get(start..start + field(file, PAYLOAD_LENGTH, 4)? as usize).ok_or_else(truncated)?;
    let vmlinux = unpack(payload, MAX_KERNEL)?;
    if !Elf::is_elf(&vmlinux) {
        return Err(truncated());
    }
    let (image, vmlinux) = from_vmlinux(Elf::parse(&vmlinux)?, vmlinux)?;
    Ok((Image { setup_header: header(file)?, ..image }, vmlinux))
}

/// The protected-mode part of a bzImage that does not hold Linux.
pub(super) fn from_other(file: &[u8]) -> Result<Image> {
    const SYSTEM_SIZE: usize = 0x1f4;
    let (start, bytes) = (field(file, CODE32_START, 4)?, file.get(setup_size(file)..).unwrap_or_default());
    // That size counts in units of 16 bytes, of which the last may be partial.
    if bytes.is_empty() || field(file, SYSTEM_SIZE, 4)? > bytes.len().div_ceil(16) as u64 + 1 {
        return Err(truncated());
    }
    let segment = Segment::flat(start, bytes, field(file, INIT_SIZE, 4)?.max(bytes.len() as u64))?;
    Ok(Image { setup_header: header(file)?, ..Image::new(Protocol::LinuxFormat, start, vec![segment]) })
}

pub(super) fn is_vmlinux(elf: &Elf) -> bool {
    elf.has_linux_note && elf.segments.iter().any(|segment| segment.virt >= KERNEL_MAP)
}

/// The kernel in `file`, which `elf` is parsed from, and that file.
pub(super) fn from_vmlinux(mut elf: Elf, mut file: Vec<u8>) -> Result<(Image, Vec<u8>)> {
    if !elf.is_64 {
        bail!("this is a 32-bit Linux kernel; use one for x86-64");
    }
    // Per-CPU data is linked at 0, so that its addresses are offsets. Its template lies among the other segments.
    for segment in &mut elf.segments {
        if segment.virt.0 == 0 {
            segment.virt = KERNEL_MAP + segment.phys.0;
        }
    }
    elf.move_by(0)?;
    unmark_data(&mut file);
    Ok((Image::from_elf(Protocol::Linux, elf.physical_entry(), elf)?, file))
}

/// Takes the executable flag off `.data` in the ELF `file`. Debian's 6.19 and later have it, so variables pass for code.
fn unmark_data(file: &mut [u8]) {
    const SECTION_HEADERS: std::ops::Range<usize> = 0x28..0x30;
    const HEADER_SIZE: usize = 64;
    const FLAGS: usize = 8;
    let data = object::File::parse(&*file).ok().and_then(|parsed| Some(parsed.section_by_name(".data")?.index()));
    let at = data.map(|index| little_endian(&file[SECTION_HEADERS]) as usize + index.0 * HEADER_SIZE + FLAGS);
    if let Some(flags) = at.and_then(|at| file.get_mut(at)) {
        *flags &= !(elf::SHF_EXECINSTR as u8);
    }
}
