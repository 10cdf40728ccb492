//! An image as it is loaded, whatever its format.

use std::ops::Range;
use std::path::PathBuf;

use crate::addr::{PhysAddr, VirtAddr};
use crate::config::CpuMode;
use crate::error::{Result, bail};
use crate::recording::ImageInfo;
use crate::x86::Bitness;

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

impl Image {
    pub fn new(protocol: Protocol, entry: u64, segments: Vec<Segment>) -> Self {
        Self { path: PathBuf::new(), protocol, entry, segments, build_id: None, shift: 0, setup_header: Vec::new() }
    }

    /// The virtual address that the byte at `addr` was linked for.
    pub fn linked_at(&self, addr: PhysAddr) -> Option<VirtAddr> {
        self.segments.iter().find_map(|segment| Some(segment.virt + segment.physical_offset_of(addr)?))
    }

    /// Where the file has bytes that may run.
    pub fn executable_ranges(&self) -> impl Iterator<Item = Range<VirtAddr>> {
        let segments = self.segments.iter().filter(|segment| segment.executable);
        segments.map(|segment| segment.virt..segment.virt + segment.bytes.len() as u64)
    }

    pub fn describe(&self) -> ImageInfo {
        let base = self.segments.iter().map(|segment| segment.virt).min().unwrap_or(VirtAddr(0));
        let size = self.segments.iter().map(|segment| segment.virt + segment.size - base).max().unwrap_or(0);
        ImageInfo { name: self.path.display().to_string(), build_id: self.build_id.clone(), base, size }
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
    pub(super) fn flat(addr: u64, bytes: &[u8], size: u64) -> Result<Self> {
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
