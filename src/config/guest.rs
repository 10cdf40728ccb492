//! The guest and the machine that it runs on.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{DiskBus, Firmware, Machine};
use crate::addr::PhysAddr;
use crate::error::{Result, bail};
use crate::units;

/// What to boot, and on what. Set the fields that differ from the defaults.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Guest {
    /// A kernel, an ISO, a raw disk, an EFI application, firmware, or a flat binary.
    pub image: PathBuf,
    /// By default the smallest that can run the guest.
    pub machine: Option<Machine>,
    /// By default none for a kernel, and else the one that suits the image.
    pub firmware: Option<Firmware>,
    /// How many vCPUs, from 1 (the default) to 64.
    pub cpus: u32,
    /// RAM in bytes; 256 MiB by default.
    pub memory: u64,
    /// Where a plain ELF64 image starts.
    pub ring: Ring,
    /// The command line of a kernel or an EFI application.
    pub cmdline: String,
    /// Linux's initrd, or the modules of another kernel, each a path that arguments may follow after a space.
    pub initrd: Vec<PathBuf>,
    /// The `.ko` files, or folders of them, for sites written `module:function` in a Linux guest.
    pub kernel_modules: Vec<PathBuf>,
    /// The ELF files for sites written `program:function`, each with the file name that it has in the Linux guest.
    pub programs: Vec<PathBuf>,
    /// A raw disk image.
    pub disk: Option<PathBuf>,
    /// The disks after that one.
    pub more_disks: Vec<PathBuf>,
    /// Lets the guest change the files of its disks.
    pub disk_writable: bool,
    /// Where a PC has its disks; IDE by default.
    pub disk_bus: Option<DiskBus>,
    /// CD images.
    pub cdroms: Vec<PathBuf>,
    /// Host folders that a Linux guest can read, at the same paths.
    pub share: Vec<PathBuf>,
    /// Host folders that it can also change.
    pub share_writable: Vec<PathBuf>,
    /// A host program and its arguments, to run under Linux. The run ends with its exit status.
    pub command: Vec<String>,
    /// More symbols: an ELF or PE file, a bzImage, or the text of `nm` or `System.map`.
    pub symbols: Option<PathBuf>,
    /// The symbol files after that one.
    pub more_symbols: Vec<PathBuf>,
    /// Added to each address in `symbols`, wrapping around.
    pub symbols_offset: u64,
    /// Makes the image a flat binary that starts in this mode.
    pub flat: Option<CpuMode>,
    /// Where a flat binary is loaded and entered: by default 0x7c00 in real mode, else 0x100000.
    pub load_address: Option<PhysAddr>,
    /// Makes the local APICs' timers this many times slower, from 1 (the default) to 10,000.
    pub timer_slowdown: u32,
    /// Ends the run after this long.
    pub timeout: Option<Duration>,
    /// Ends the run, with status 0, when the console or the text screen shows this.
    pub until: Option<String>,
    /// Where to save the last screen, as `.txt` or `.png`.
    pub screen: Option<PathBuf>,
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
            machine: None,
            firmware: None,
            cpus: 1,
            memory: 256 << 20,
            ring: Ring::Kernel,
            cmdline: String::new(),
            initrd: Vec::new(),
            kernel_modules: Vec::new(),
            programs: Vec::new(),
            disk: None,
            more_disks: Vec::new(),
            disk_writable: false,
            disk_bus: None,
            cdroms: Vec::new(),
            share: Vec::new(),
            share_writable: Vec::new(),
            command: Vec::new(),
            symbols: None,
            more_symbols: Vec::new(),
            symbols_offset: 0,
            flat: None,
            load_address: None,
            timer_slowdown: 1,
            timeout: None,
            until: None,
            screen: None,
        }
    }

    pub(crate) fn disks(&self) -> impl Iterator<Item = &PathBuf> {
        self.disk.iter().chain(&self.more_disks)
    }

    pub(crate) fn set_disks(&mut self, mut paths: Vec<PathBuf>) {
        self.more_disks = paths.split_off(paths.len().min(1));
        self.disk = paths.pop();
    }

    pub(crate) fn symbol_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.symbols.iter().chain(&self.more_symbols)
    }

    pub(crate) fn set_symbol_files(&mut self, mut paths: Vec<PathBuf>) {
        self.more_symbols = paths.split_off(paths.len().min(1));
        self.symbols = paths.pop();
    }

    /// Whether it runs on the host's files, and not on an initrd of its own.
    pub(crate) fn uses_host_files(&self) -> bool {
        !(self.share.is_empty() && self.share_writable.is_empty() && self.command.is_empty())
    }

    /// Something that it asks for and that only a PC has.
    pub(crate) fn pc_feature(&self) -> Option<&'static str> {
        let features = [
            (!self.cdroms.is_empty(), "CD drive"),
            (self.disks().count() > 1, "second disk"),
            (self.disk_bus.is_some(), "choice of `disk_bus`"),
            (self.screen.is_some(), "screen"),
            (self.uses_host_files(), "shared folders"),
        ];
        features.into_iter().find_map(|(is_wanted, feature)| is_wanted.then_some(feature))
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
        } else if !(1..=10_000).contains(&self.timer_slowdown) {
            bail!("`timer_slowdown` is from 1 to 10000");
        } else if self.symbol_files().count() > 256 {
            bail!("a guest may have at most 256 symbol files");
        } else if self.until.as_ref().is_some_and(|text| !(1..=1024).contains(&text.len())) {
            bail!("`until` takes a text of 1 to 1024 bytes");
        } else if let Some(path) = self.screen.as_ref().filter(|path| ScreenFormat::of(path).is_none()) {
            bail!("a screen is saved as .txt or .png, and {} is neither", path.display());
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ScreenFormat {
    Text,
    Png,
}

impl ScreenFormat {
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "txt" => Some(Self::Text),
            "png" => Some(Self::Png),
            _ => None,
        }
    }
}

/// A bare number is in seconds.
pub(crate) fn parse_timeout(text: &str) -> Result<Duration> {
    units::parse_duration(text, Duration::from_secs(1))
}
