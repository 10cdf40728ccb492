//! The guest and the machine that it runs on.

use std::path::PathBuf;
use std::time::Duration;

use crate::addr::PhysAddr;
use crate::error::{Result, bail};
use crate::units;

/// What to boot, and on what. Set the fields that differ from the defaults.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Guest {
    /// An ELF, Linux, Multiboot or PVH image, or a flat binary.
    pub image: PathBuf,
    /// How many vCPUs, from 1 (the default) to 64.
    pub cpus: u32,
    /// RAM in bytes; 256 MiB by default.
    pub memory: u64,
    /// Where a plain ELF64 image starts.
    pub ring: Ring,
    /// The command line of a Linux, Multiboot or PVH guest.
    pub cmdline: String,
    /// Linux's initrd, or the modules of a Multiboot or PVH guest, each a path that arguments may follow after a space.
    pub initrd: Vec<PathBuf>,
    /// The `.ko` files, or folders of them, for sites written `module:function` in a Linux guest.
    pub kernel_modules: Vec<PathBuf>,
    /// The ELF files for sites written `program:function`, each with the file name that it has in the Linux guest.
    pub programs: Vec<PathBuf>,
    /// A raw disk image, which the guest finds as a virtio block device.
    pub disk: Option<PathBuf>,
    /// Lets the guest change `disk`.
    pub disk_writable: bool,
    /// More symbols: an ELF file, or the text of `nm` or `System.map`.
    pub symbols: Option<PathBuf>,
    /// Added to each address in `symbols`, wrapping around.
    pub symbols_offset: u64,
    /// Makes the image a flat binary that starts in this mode.
    pub flat: Option<CpuMode>,
    /// Where a flat binary is loaded and entered: by default 0x7c00 in real mode, else 0x100000.
    pub load_address: Option<PhysAddr>,
    /// Ends the run after this long.
    pub timeout: Option<Duration>,
}

/// A privilege level.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Ring {
    /// Ring 0.
    #[default]
    Kernel,
    /// Ring 3, with every port and all memory open to it.
    User,
}

impl Ring {
    pub(crate) const NAMES: &[(&str, Self)] = &[("0", Self::Kernel), ("3", Self::User)];
}

/// A mode of the CPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CpuMode {
    /// 16-bit real mode.
    Real,
    /// 32-bit protected mode with flat segments and no paging.
    Protected,
    /// 64-bit mode.
    Long,
}

impl CpuMode {
    pub(crate) const NAMES: &[(&str, Self)] =
        &[("real", Self::Real), ("protected", Self::Protected), ("long", Self::Long)];
}

impl Default for Guest {
    fn default() -> Self {
        Self::new("")
    }
}

impl Guest {
    /// `image`, on the default machine.
    pub fn new(image: impl Into<PathBuf>) -> Self {
        Self {
            image: image.into(),
            cpus: 1,
            memory: 256 << 20,
            ring: Ring::Kernel,
            cmdline: String::new(),
            initrd: Vec::new(),
            kernel_modules: Vec::new(),
            programs: Vec::new(),
            disk: None,
            disk_writable: false,
            symbols: None,
            symbols_offset: 0,
            flat: None,
            load_address: None,
            timeout: None,
        }
    }

    /// Refuses a machine that is past a limit.
    pub(crate) fn check_limits(&self) -> Result<()> {
        if !(1..=64).contains(&self.cpus) {
            bail!("a guest has 1 to 64 vCPUs, not {}", self.cpus);
        } else if !(2 << 20..=256 << 30).contains(&self.memory) || !self.memory.is_multiple_of(4096) {
            let size = units::size(self.memory);
            bail!("a guest has 2M to 256G of memory in whole 4K pages, not {size}; write a size like 256M");
        } else if self.cmdline.len() > 4096 {
            bail!("a guest's command line may have at most 4096 bytes");
        } else if self.initrd.len() > 64 {
            bail!("a guest may have at most 64 initrd modules");
        }
        Ok(())
    }
}

/// A bare number is in seconds.
pub(crate) fn parse_timeout(text: &str) -> Result<Duration> {
    units::parse_duration(text, Duration::from_secs(1))
}
