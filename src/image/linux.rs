//! Linux kernels: a vmlinux, or a bzImage with one packed inside.

use object::{Object, ObjectSection, elf};

use super::{Elf, Image, Protocol, unpack};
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
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
/// The first version of the boot protocol that says where the payload is.
const OLDEST_VERSION: u64 = 0x208;
const SECTOR: usize = 512;

pub(super) fn is_bzimage(file: &[u8]) -> bool {
    !Elf::is_elf(file) && file.get(MAGIC..MAGIC + 4) == Some(b"HdrS")
}

/// The kernel in a bzImage, and its ELF file.
pub(super) fn from_bzimage(file: &[u8]) -> Result<(Image, Vec<u8>)> {
    let truncated = || Error::new("the bzImage is truncated or damaged; copy it again");
    let field = |at: usize, size: usize| file.get(at..at + size).map(little_endian).ok_or_else(truncated);
    let header = file.get(SETUP_HEADER..MAGIC + field(HEADER_LENGTH, 1)? as usize).ok_or_else(truncated)?;
    if field(VERSION, 2)? < OLDEST_VERSION {
        bail!("this bzImage is older than boot protocol 2.08; use a newer kernel");
    }
    let setup_sectors = Some(usize::from(header[0])).filter(|count| *count != 0).unwrap_or(4);
    let start = (1 + setup_sectors) * SECTOR + field(PAYLOAD_OFFSET, 4)? as usize;
    let payload = file.get(start..start + field(PAYLOAD_LENGTH, 4)? as usize).ok_or_else(truncated)?;
    let vmlinux = unpack(payload, MAX_KERNEL)?;
    if !Elf::is_elf(&vmlinux) {
        return Err(truncated());
    }
    Ok((Image { setup_header: header.into(), ..from_vmlinux(Elf::parse(&vmlinux)?)? }, vmlinux))
}

pub(super) fn is_vmlinux(elf: &Elf) -> bool {
    elf.has_linux_note && elf.segments.iter().any(|segment| segment.virt >= KERNEL_MAP)
}

pub(super) fn from_vmlinux(mut elf: Elf) -> Result<Image> {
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
    Image::from_elf(Protocol::Linux, elf.physical_entry(), elf)
}

/// Takes the executable flag off `.data` in the ELF `file`. Debian's 6.19 and later have it, so variables pass for code.
pub(super) fn unmark_data(file: &mut [u8]) {
    const SECTION_HEADERS: std::ops::Range<usize> = 0x28..0x30;
    const HEADER_SIZE: usize = 64;
    const FLAGS: usize = 8;
    let data = object::File::parse(&*file).ok().and_then(|parsed| Some(parsed.section_by_name(".data")?.index()));
    let at = data.map(|index| little_endian(&file[SECTION_HEADERS]) as usize + index.0 * HEADER_SIZE + FLAGS);
    if let Some(flags) = at.and_then(|at| file.get_mut(at)) {
        *flags &= !(elf::SHF_EXECINSTR as u8);
    }
}
