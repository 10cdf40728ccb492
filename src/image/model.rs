//! An image as it is loaded, whatever its format.

use std::ops::Range;
use std::path::PathBuf;

use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{CpuMode, Guest, Machine};
use crate::error::{Result, bail};
use crate::recording::ImageInfo;
use crate::x86::Bitness;

/// A guest image, ready to be copied into memory.
#[derive(Debug, Clone)]
pub(crate) struct Image {
    pub path: PathBuf,
    pub protocol: Protocol,
    /// Physical, unless [`Protocol::has_virtual_entry`].
    pub entry: u64,
    pub segments: Vec<Segment>,
    /// In hex.
    pub build_id: Option<String>,
    /// How far the image was moved from where it was linked.
    pub shift: u64,
    /// A bzImage's setup header, which belongs at [`SETUP_HEADER`] in the zero page. Empty for any other image.
    pub setup_header: Vec<u8>,
    /// The image's own ELF file, for the protocols that show it to the kernel.
    pub file: Vec<u8>,
    /// The graphics that its Multiboot header asks for.
    pub video_mode: Option<VideoMode>,
    /// Set for firmware.
    pub startup: Option<Startup>,
}

/// What goes with a firmware's ROM.
#[derive(Debug, Clone)]
pub(crate) struct Startup {
    pub target: Target,
    pub vga_bios: Option<Vec<u8>>,
    /// It is the distribution's, and not what the user is working on.
    pub is_stock: bool,
}

/// What firmware is to boot.
#[derive(Debug, Clone)]
pub(crate) enum Target {
    /// Whatever it finds. If that is nothing, it stays at its prompt.
    Anything,
    /// The first of the guest's CDs that has something to boot, or else of its disks.
    FirstDrive,
    Cdrom(PathBuf),
    Disk(PathBuf),
    /// An EFI application.
    Application(Vec<u8>),
    /// A file in Linux's boot format, which starts at its real-mode setup code.
    Setup(Vec<u8>),
}

/// The size of a frame buffer of 32-bit pixels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct VideoMode {
    pub width: u16,
    pub height: u16,
}

impl VideoMode {
    pub const DEFAULT: Self = Self { width: 1024, height: 768 };

    /// That size, if there is one and the display can show it.
    pub(super) fn near(width: u32, height: u32) -> Self {
        let fits = (8..=2560).contains(&width) && (8..=1600).contains(&height);
        if fits { Self { width: width as u16, height: height as u16 } } else { Self::DEFAULT }
    }
}

/// How an image expects to be started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    Elf64,
    /// From the reset vector.
    Firmware,
    Flat(CpuMode),
    Limine,
    /// The 64-bit boot protocol, entered at the unpacked kernel's `startup_64`.
    Linux,
    /// Linux's 32-bit boot protocol, for a program that is not Linux.
    LinuxFormat,
    Multiboot,
    Multiboot2,
    Pvh,
}

impl Protocol {
    /// The bitness of the first instruction.
    pub fn bitness(self) -> Bitness {
        match self {
            Self::Flat(CpuMode::Real) | Self::Firmware => Bitness::Bits16,
            Self::Flat(CpuMode::Long) | Self::Elf64 | Self::Limine | Self::Linux => Bitness::Bits64,
            _ => Bitness::Bits32,
        }
    }

    pub fn has_virtual_entry(self) -> bool {
        matches!(self, Self::Elf64 | Self::Limine)
    }
}

impl Image {
    pub fn new(protocol: Protocol, entry: u64, segments: Vec<Segment>) -> Self {
        let (path, build_id, shift, setup_header, file, video_mode, startup) = Default::default();
        Self { path, protocol, entry, segments, build_id, shift, setup_header, file, video_mode, startup }
    }

    /// The machine that `guest` asks for, or else the smallest that can run it with this image.
    pub fn machine(&self, guest: &Guest) -> Result<Machine> {
        let needs_pc = matches!(self.protocol, Protocol::Limine | Protocol::LinuxFormat | Protocol::Multiboot2);
        let firmware = (self.protocol == Protocol::Firmware).then_some("firmware");
        match (guest.machine, firmware.or(guest.pc_feature())) {
            (Some(Machine::Micro), Some(feature)) => bail!("the machine `micro` has no {feature}; use --machine pc"),
            (Some(machine), _) => Ok(machine),
            (None, feature) => Ok(if needs_pc || feature.is_some() { Machine::Pc } else { Machine::Micro }),
        }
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
    pub writable: bool,
    /// Where an ELF file holds `bytes`.
    pub file_offset: u64,
}

impl Segment {
    /// Code and data together, at the same virtual and physical address.
    pub(super) fn flat(addr: u64, bytes: &[u8], size: u64) -> Result<Self> {
        Self {
            virt: VirtAddr(addr),
            phys: PhysAddr(addr),
            bytes: bytes.into(),
            size,
            executable: true,
            writable: true,
            file_offset: 0,
        }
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
