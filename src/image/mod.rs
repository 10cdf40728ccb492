//! Guest images: which bytes go where, and how they are started.

mod elf;
mod linux;
mod model;
mod multiboot;
mod relocate;
#[cfg(test)]
pub(crate) mod tests;
mod unpack;

pub(crate) use elf::Elf;
pub(crate) use linux::{KERNEL_MAP, SETUP_HEADER};
pub(crate) use model::{Image, Protocol, Segment, bytes_at};
pub(crate) use unpack::{unpack, unpack_section};

use crate::addr::PhysAddr;
use crate::config::{CpuMode, Guest};
use crate::error::{Context, Result, bail};
use crate::files;

/// The largest image or symbol file.
pub(crate) const MAX_FILE: u64 = 2 << 30;
/// Where a position-independent image is loaded.
const PIE_BASE: u64 = 0x40_0000;

impl Image {
    /// The guest's image, and the file that describes it: its own, unless that is packed inside.
    pub fn open(guest: &Guest) -> Result<(Self, Vec<u8>)> {
        if guest.image.as_os_str().is_empty() {
            bail!("no guest image was given; name one on the command line, or as `image` under [guest]");
        }
        let file = files::read(&guest.image, MAX_FILE)?;
        let opened = match guest.flat {
            _ if file.is_empty() => bail!("{}: the file is empty; rebuild the image", guest.image.display()),
            Some(mode) => flat(mode, guest.load_address, &file).map(|image| (image, file)),
            None if linux::is_bzimage(&file) => linux::from_bzimage(&file),
            None => recognise(&file).map(|image| (image, file)),
        };
        let (image, mut file) = opened.context(guest.image.display())?;
        if image.protocol == Protocol::Linux {
            linux::unmark_data(&mut file);
        }
        Ok((Self { path: guest.image.clone(), ..image }, file))
    }
}

fn flat(mode: CpuMode, load_address: Option<PhysAddr>, file: &[u8]) -> Result<Image> {
    let start = load_address.map_or(if mode == CpuMode::Real { 0x7c00 } else { 0x10_0000 }, |addr| addr.0);
    let segment = Segment::flat(start, file, file.len() as u64)?;
    let end = start + segment.size;
    match mode {
        CpuMode::Real if end > 1 << 20 => {
            bail!("real-mode code must lie below 1 MiB, but this ends at {end:#x}; lower the load address")
        }
        CpuMode::Protected if end > 1 << 32 => {
            bail!("protected-mode code must lie below 4 GiB, but this ends at {end:#x}; lower the load address")
        }
        _ => Ok(Image::new(Protocol::Flat(mode), start, vec![segment])),
    }
}

fn recognise(file: &[u8]) -> Result<Image> {
    let header = multiboot::Header::find(file);
    if let Some(header) = header.filter(multiboot::Header::has_addresses) {
        return header.load(file);
    } else if !Elf::is_elf(file) {
        if header.is_some() {
            bail!("its Multiboot header has no address fields and it is not ELF; set bit 16 of the flags and add them");
        }
        multiboot::refuse_version_2(file)?;
        bail!("this is not an ELF, Linux, Multiboot or PVH image; for a flat binary, add --flat real|protected|long");
    }
    let mut elf = Elf::parse(file)?;
    if elf.dynamic(object::elf::DT_NEEDED).is_some() {
        bail!("this is a dynamically linked program, which needs an operating system; link it with -static -nostdlib");
    } else if linux::is_vmlinux(&elf) {
        return linux::from_vmlinux(elf);
    } else if header.is_some() {
        return Image::from_elf(Protocol::Multiboot, elf.physical_entry(), elf);
    } else if let Some(entry) = elf.pvh_entry {
        return Image::from_elf(Protocol::Pvh, entry, elf);
    }
    multiboot::refuse_version_2(file)?;
    if !elf.is_64 {
        bail!("a 32-bit ELF needs a Multiboot header in its first 8 KiB, or a PVH note; add one, or build for x86-64");
    } else if elf.is_position_independent {
        let is_low = elf.segments.iter().any(|segment| segment.virt.0 < PIE_BASE);
        elf.move_by(if is_low { PIE_BASE } else { 0 })?;
        relocate::apply(&mut elf)?;
    }
    Image::from_elf(Protocol::Elf64, elf.entry, elf)
}
