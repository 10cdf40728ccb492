//! Guest images: which bytes go where, and how they are started.

mod elf;
mod linux;
mod multiboot;
mod relocate;
#[cfg(test)]
pub(crate) mod tests;
mod unpack;

use std::path::PathBuf;

pub(crate) use elf::Elf;
pub(crate) use linux::{KERNEL_MAP, SETUP_HEADER};
pub(crate) use unpack::{unpack, unpack_section};

use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{CpuMode, Guest};
use crate::error::{Context, Result, bail};
use crate::files;
use crate::recording::ImageInfo;
use crate::x86::Bitness;

/// The largest image or symbol file.
pub(crate) const MAX_FILE: u64 = 2 << 30;
/// Where a position-independent image is loaded.
const PIE_BASE: u64 = 0x40_0000;

/// A guest image, ready to be copied into memory.
#[derive(Debug, Clone)]
pub(crate) struct Image {
    pub path: PathBuf,
    pub protocol: Protocol,
    /// Virtual for [`Protocol::Elf64`], else physical.
    pub entry: u64,
    pub segments: Vec<Segment>,
    /// In hex.
    pub build_id: Option<String>,
    /// How far the image was moved from where it was linked.
    pub shift: u64,
    /// A bzImage's setup header, which belongs at [`SETUP_HEADER`] in the zero page. Empty for any other image.
    pub setup_header: Vec<u8>,
}

/// How an image expects to be started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    Elf64,
    Flat(CpuMode),
    /// The 64-bit boot protocol, entered at the unpacked kernel's `startup_64`.
    Linux,
    Multiboot,
    Pvh,
}

impl Protocol {
    /// The bitness of the first instruction.
    pub fn bitness(self) -> Bitness {
        match self {
            Self::Flat(CpuMode::Real) => Bitness::Bits16,
            Self::Flat(CpuMode::Protected) | Self::Multiboot | Self::Pvh => Bitness::Bits32,
            Self::Flat(CpuMode::Long) | Self::Elf64 | Self::Linux => Bitness::Bits64,
        }
    }
}

/// A stretch of memory that starts with `bytes` and goes on with zeros. Neither of its ends wraps around.
#[derive(Debug, Clone)]
pub(crate) struct Segment {
    pub virt: VirtAddr,
    pub phys: PhysAddr,
    pub bytes: Vec<u8>,
    /// In memory.
    pub size: u64,
    pub executable: bool,
    /// Where an ELF file holds `bytes`.
    pub file_offset: u64,
}

impl Segment {
    /// Code and data together, at the same virtual and physical address.
    fn flat(addr: u64, bytes: &[u8], size: u64) -> Result<Self> {
        Self { virt: VirtAddr(addr), phys: PhysAddr(addr), bytes: bytes.into(), size, executable: true, file_offset: 0 }
            .checked()
    }

    pub fn checked(self) -> Result<Self> {
        if self.virt.0.max(self.phys.0).checked_add(self.size).is_none() {
            bail!("the segment at {} runs past the end of the address space; place it lower", self.virt);
        } else if self.bytes.len() as u64 > self.size {
            bail!("the segment at {} is larger in the file than in memory; rebuild the file", self.virt);
        }
        Ok(self)
    }

    /// How far into the segment `addr` is.
    pub fn offset_of(&self, addr: VirtAddr) -> Option<u64> {
        Some(addr - self.virt).filter(|offset| *offset < self.size)
    }

    pub fn physical_offset_of(&self, addr: PhysAddr) -> Option<u64> {
        Some(addr - self.phys).filter(|offset| *offset < self.size)
    }
}

/// The file's bytes from `addr` to the end of their segment.
pub(crate) fn bytes_at(segments: &[Segment], addr: VirtAddr) -> Option<&[u8]> {
    segments
        .iter()
        .find_map(|segment| segment.bytes.get((addr - segment.virt) as usize..).filter(|rest| !rest.is_empty()))
}

impl Image {
    /// The contents of the guest's image file.
    pub fn read(guest: &Guest) -> Result<Vec<u8>> {
        if guest.image.as_os_str().is_empty() {
            bail!("no guest image was given; name one on the command line, or as `image` under [guest]");
        }
        files::read(&guest.image, MAX_FILE)
    }

    /// The image that `file` holds.
    #[cfg(test)]
    pub fn parse(guest: &Guest, file: &[u8]) -> Result<Self> {
        Ok(Self::open(guest, file.into())?.0)
    }

    /// The image that `file` holds, and the file that describes it: the same one, unless that is packed inside.
    pub fn open(guest: &Guest, file: Vec<u8>) -> Result<(Self, Vec<u8>)> {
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

    pub fn describe(&self) -> ImageInfo {
        let base = self.segments.iter().map(|segment| segment.virt).min().unwrap_or(VirtAddr(0));
        let size = self.segments.iter().map(|segment| segment.virt + segment.size - base).max().unwrap_or(0);
        ImageInfo { name: self.path.display().to_string(), build_id: self.build_id.clone(), base, size }
    }

    pub fn new(protocol: Protocol, entry: u64, segments: Vec<Segment>) -> Self {
        Self { path: PathBuf::new(), protocol, entry, segments, build_id: None, shift: 0, setup_header: Vec::new() }
    }

    fn from_elf(protocol: Protocol, entry: u64, elf: Elf) -> Result<Self> {
        let holds_entry = |segment: &Segment| {
            let start = if protocol == Protocol::Elf64 { segment.virt.0 } else { segment.phys.0 };
            entry.wrapping_sub(start) < segment.bytes.len() as u64
        };
        if !elf.segments.iter().any(holds_entry) {
            bail!("its entry point {entry:#x} is not in any of its segments; name one when linking, as with -e _start");
        }
        Ok(Self { build_id: elf.build_id, shift: elf.shift, ..Self::new(protocol, entry, elf.segments) })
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
    if elf.needs_libraries() {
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
