//! The arguments that say what to boot and probe, which several commands share.

use std::path::PathBuf;
use std::time::Duration;

use crate::addr::PhysAddr;
use crate::config::{self, Config, CpuMode, DEFAULT_MODULE, Flow, Guest, Mechanism, Module, Probe, Ring, When};
use crate::error::{Result, bail};
use crate::symbols::Program;
use crate::units;

#[derive(clap::Args)]
pub(super) struct Setup {
    /// The image to boot, if the probe file names none
    guest: Option<PathBuf>,
    /// The probe file; flags override it
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Add a probe at a symbol, symbol+offset, address, file:line or glob
    #[arg(short, long, value_name = "AT")]
    probe: Vec<String>,
    /// When the probes of -p fire: before, after, both, call (with args and retval) or blocks
    #[arg(long, requires = "probe", value_parser = |name: &str| config::choose("`when`", name, When::NAMES))]
    when: Option<When>,
    /// Add a capture to the probes of -p
    #[arg(long, requires = "probe", value_name = "EXPR")]
    capture: Vec<String>,
    /// Record only those hits of the probes of -p for which this holds
    #[arg(long = "if", requires = "probe", value_name = "EXPR", allow_hyphen_values = true)]
    condition: Option<String>,
    /// How every probe gets control: auto, trap, jump or hardware
    #[arg(long, value_parser = |name: &str| config::choose("mechanism", name, Mechanism::NAMES))]
    mechanism: Option<Mechanism>,
    /// Record a branch trace of these functions, or of the addresses A..B; may be repeated
    #[arg(long, value_name = "GLOB")]
    flow: Vec<String>,
    /// Take rip and the stack of each vCPU this many times a second
    #[arg(long, value_name = "RATE")]
    sample: Option<u32>,
    #[command(flatten, next_help_heading = "Guest")]
    machine: Machine,
}

#[derive(clap::Args)]
struct Machine {
    /// How many vCPUs, from 1 to 64 (default 1)
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// How much RAM (default 256M)
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    memory: Option<u64>,
    /// Where a plain ELF64 image starts (default 0)
    #[arg(long, value_name = "0|3", value_parser = |name: &str| config::choose("ring", name, Ring::NAMES))]
    ring: Option<Ring>,
    /// The command line of a Linux, Multiboot or PVH guest
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    cmdline: Option<String>,
    /// Linux's initrd, or a Multiboot or PVH module with any arguments after a space; may be repeated
    #[arg(long, value_name = "FILE")]
    initrd: Vec<PathBuf>,
    /// A .ko file, or a folder of them, for probes at module:function; may be repeated
    #[arg(long, value_name = "PATH")]
    kernel_modules: Vec<PathBuf>,
    /// A program or library of the guest's, for probes at program:function; may be repeated
    #[arg(long, value_name = "FILE")]
    program: Vec<PathBuf>,
    /// A raw disk image for the guest, as a read-only virtio block device
    #[arg(long, value_name = "FILE")]
    disk: Option<PathBuf>,
    /// Let the guest change the disk
    #[arg(long)]
    disk_writable: bool,
    #[command(flatten)]
    layout: Layout,
    /// End the run after this long, such as 10s
    #[arg(long, value_name = "TIME", value_parser = config::parse_timeout)]
    timeout: Option<Duration>,
}

/// Where an image's code lies, and what it is called.
#[derive(clap::Args)]
struct Layout {
    /// More symbols: an ELF file, or the text of nm or System.map
    #[arg(long, value_name = "FILE")]
    symbols: Option<PathBuf>,
    /// Add this to each address of --symbols
    #[arg(long, value_name = "OFFSET", allow_hyphen_values = true, value_parser = units::parse_offset)]
    symbols_offset: Option<u64>,
    /// Boot the image as a flat binary in real, protected or long mode
    #[arg(long, value_name = "MODE", value_parser = |name: &str| config::choose("mode", name, CpuMode::NAMES))]
    flat: Option<CpuMode>,
    /// Where a flat binary is loaded and entered (default 0x7c00 in real mode, else 0x100000)
    #[arg(long, value_name = "ADDR", value_parser = units::parse_offset)]
    load_address: Option<u64>,
}

impl Layout {
    fn apply(self, guest: &mut Guest) {
        override_with(&mut guest.symbols, self.symbols.map(Some));
        override_with(&mut guest.symbols_offset, self.symbols_offset);
        override_with(&mut guest.flat, self.flat.map(Some));
        override_with(&mut guest.load_address, self.load_address.map(|addr| Some(PhysAddr(addr))));
    }
}

/// A guest that is inspected and not booted.
#[derive(clap::Args)]
pub(super) struct Image {
    /// The guest's image
    guest: PathBuf,
    #[command(flatten)]
    layout: Layout,
}

impl Image {
    pub fn into_guest(self) -> Guest {
        let mut guest = Guest::new(self.guest);
        self.layout.apply(&mut guest);
        guest
    }
}

/// A guest or a kernel module that is inspected and not booted.
#[derive(clap::Args)]
pub(super) struct Code {
    #[command(flatten)]
    image: Image,
    /// If the image is a .ko file: the kernel that it is for, whose types its BTF builds on
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
}

impl Code {
    pub fn load(self) -> Result<Program> {
        let mut guest = self.image.into_guest();
        let name = guest.image.file_name().unwrap_or_default().to_string_lossy();
        let is_module = name.ends_with(".ko") || name.contains(".ko.");
        match self.kernel {
            Some(kernel) => {
                let module = Program::load_module(&std::mem::replace(&mut guest.image, kernel))?;
                module.place_anywhere(&Program::load(&guest)?.into())
            }
            None if is_module && guest.symbols.is_some() => {
                bail!("--symbols is for a module's kernel; add --kernel FILE")
            }
            None if is_module && guest.flat.is_none() => Program::load_module(&guest.image)?.imagine_alone(),
            None => Program::load(&guest),
        }
    }
}

impl Setup {
    pub fn into_config(self) -> Result<Config> {
        if let Some(path) = self.guest.as_ref().filter(|path| path.extension().is_some_and(|it| it == "toml")) {
            bail!("{0} is a probe file, not a guest; give it as -c {0}", path.display());
        }
        let mut config = match &self.config {
            Some(path) => Config::load(path)?,
            None => Config { modules: vec![Module::new(DEFAULT_MODULE)], ..Config::default() },
        };
        let (guest, flags) = (&mut config.guest, self.machine);
        override_with(&mut guest.image, self.guest);
        override_with(&mut guest.cpus, flags.cpus);
        override_with(&mut guest.memory, flags.memory);
        override_with(&mut guest.ring, flags.ring);
        override_with(&mut guest.cmdline, flags.cmdline);
        override_with(&mut guest.initrd, Some(flags.initrd).filter(|modules| !modules.is_empty()));
        override_with(&mut guest.kernel_modules, Some(flags.kernel_modules).filter(|paths| !paths.is_empty()));
        override_with(&mut guest.programs, Some(flags.program).filter(|paths| !paths.is_empty()));
        override_with(&mut guest.disk, flags.disk.map(Some));
        guest.disk_writable |= flags.disk_writable;
        flags.layout.apply(guest);
        override_with(&mut guest.timeout, flags.timeout.map(Some));
        config.sample_rate = self.sample;
        if !self.flow.is_empty() {
            let flags = Flow::ranges(self.flow);
            config.flow = Some(Flow { ranges: flags.ranges.clone(), ..config.flow.unwrap_or(flags) });
        }
        for at in self.probe {
            let mut probe = Probe::at(at).when(self.when.unwrap_or_default());
            if probe.when == When::Call {
                probe = probe.capture(["args"]).capture_return(["retval"]);
            }
            probe = self.condition.iter().fold(probe, Probe::condition);
            config.modules[0].probes.push(probe.capture(&self.capture));
        }
        for probe in config.modules.iter_mut().flat_map(|module| &mut module.probes) {
            override_with(&mut probe.mechanism, self.mechanism);
        }
        Ok(config)
    }
}

fn override_with<T>(setting: &mut T, flag: Option<T>) {
    if let Some(value) = flag {
        *setting = value;
    }
}
