//! The arguments that say what to boot and probe, which several commands share.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::addr::PhysAddr;
use crate::config::{self, Config, CpuMode, DEFAULT_MODULE, DiskBus, Firmware, Flow, Guest, Machine, Mechanism};
use crate::config::{Module, ProbeFlags, Ring, Subject};
use crate::error::{Result, bail};
use crate::symbols::Program;
use crate::units;

#[derive(clap::Args)]
pub(super) struct Setup {
    /// An ISO, a disk, an ELF, a Multiboot kernel, Linux or an EFI file, if the probe file names none
    guest: Option<PathBuf>,
    /// The probe file; flags override it
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    probe_flags: ProbeFlags,
    /// How every probe on code gets control: auto, trap, jump or hardware
    #[arg(long, value_parser = |name: &str| config::choose("mechanism", name, Mechanism::NAMES))]
    mechanism: Option<Mechanism>,
    /// Record a branch trace of these functions, or of the addresses A..B; may be repeated
    #[arg(long, value_name = "GLOB")]
    flow: Vec<String>,
    /// Take rip and the stack of each vCPU this many times a second
    #[arg(long, value_name = "RATE")]
    sample: Option<u32>,
    #[command(flatten, next_help_heading = "Guest")]
    flags: GuestFlags,
}

#[derive(clap::Args)]
struct GuestFlags {
    /// The set of devices (default: the smallest that can run the guest)
    #[arg(long, value_name = "micro|pc", value_parser = |name: &str| config::choose("machine", name, Machine::NAMES))]
    machine: Option<Machine>,
    /// What runs from the reset vector (default: what suits the image)
    #[arg(long, value_name = "bios|uefi|FILE")]
    firmware: Option<String>,
    /// How many vCPUs, from 1 to 64 (default 1)
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// How much RAM (default 256M)
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    memory: Option<u64>,
    /// Where a plain ELF64 image starts (default 0)
    #[arg(long, value_name = "0|3", value_parser = |name: &str| config::choose("ring", name, Ring::NAMES))]
    ring: Option<Ring>,
    /// The command line of a kernel or an EFI application
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    cmdline: Option<String>,
    /// Linux's initrd, or another kernel's module with any arguments after a space; may be repeated
    #[arg(long, value_name = "FILE")]
    initrd: Vec<PathBuf>,
    /// A .ko file, or a folder of them, for probes at module:function; may be repeated
    #[arg(long, value_name = "PATH")]
    kernel_modules: Vec<PathBuf>,
    /// A program or library of the guest's, for probes at program:function; may be repeated
    #[arg(long, value_name = "FILE")]
    program: Vec<PathBuf>,
    /// A raw disk image; may be repeated
    #[arg(long, value_name = "FILE")]
    disk: Vec<PathBuf>,
    /// Let the guest change the files of its disks
    #[arg(long)]
    disk_writable: bool,
    /// Where a PC has its disks (default ide)
    #[arg(long, value_name = "ide|virtio", value_parser = |name: &str| config::choose("bus", name, DiskBus::NAMES))]
    disk_bus: Option<DiskBus>,
    /// A CD image; may be repeated
    #[arg(long, value_name = "FILE")]
    cdrom: Vec<PathBuf>,
    /// A host folder that a Linux guest can read, at the same path; may be repeated
    #[arg(long, value_name = "DIR")]
    share: Vec<PathBuf>,
    /// A host folder that it can also change; may be repeated
    #[arg(long, value_name = "DIR")]
    share_writable: Vec<PathBuf>,
    #[command(flatten)]
    layout: Layout,
    /// End the run after this long, such as 10s
    #[arg(long, value_name = "TIME", value_parser = config::parse_timeout)]
    timeout: Option<Duration>,
    /// Make the local APIC's timer N times slower, for a guest that its own probed ticks starve
    #[arg(long, value_name = "N")]
    timer_slowdown: Option<u32>,
    /// End the run, with status 0, when the console or the text screen shows this
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    until: Option<String>,
    /// Save the last screen, as .txt or .png
    #[arg(long, value_name = "FILE")]
    screen: Option<PathBuf>,
    /// A host program and its arguments, to run under Linux; the run ends with its exit status
    #[arg(last = true)]
    command: Vec<String>,
}

impl GuestFlags {
    fn apply(self, guest: &mut Guest) {
        override_with(&mut guest.machine, self.machine.map(Some));
        override_with(&mut guest.firmware, self.firmware.map(|text| Some(Firmware::parse(&text, Path::new("")))));
        override_with(&mut guest.cpus, self.cpus);
        override_with(&mut guest.memory, self.memory);
        override_with(&mut guest.ring, self.ring);
        override_with(&mut guest.cmdline, self.cmdline);
        override_with(&mut guest.initrd, given(self.initrd));
        override_with(&mut guest.kernel_modules, given(self.kernel_modules));
        override_with(&mut guest.programs, given(self.program));
        given(self.disk).into_iter().for_each(|paths| guest.set_disks(paths));
        guest.disk_writable |= self.disk_writable;
        override_with(&mut guest.disk_bus, self.disk_bus.map(Some));
        override_with(&mut guest.cdroms, given(self.cdrom));
        override_with(&mut guest.share, given(self.share));
        override_with(&mut guest.share_writable, given(self.share_writable));
        self.layout.apply(guest);
        override_with(&mut guest.timeout, self.timeout.map(Some));
        override_with(&mut guest.timer_slowdown, self.timer_slowdown);
        override_with(&mut guest.until, self.until.map(Some));
        override_with(&mut guest.screen, self.screen.map(Some));
        override_with(&mut guest.command, given(self.command));
    }
}

/// Where an image's code lies, and what it is called.
#[derive(clap::Args)]
struct Layout {
    /// More symbols: an ELF or PE file, a bzImage, or the text of nm or System.map; may be repeated
    #[arg(long, value_name = "FILE")]
    symbols: Vec<PathBuf>,
    /// Add this to each address of the first --symbols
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
        given(self.symbols).into_iter().for_each(|paths| guest.set_symbol_files(paths));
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
    pub fn load(self) -> Result<Arc<Program>> {
        let mut guest = self.image.into_guest();
        let name = guest.image.file_name().unwrap_or_default().to_string_lossy();
        let is_module = name.ends_with(".ko") || name.contains(".ko.");
        match self.kernel {
            Some(kernel) => {
                let module = Program::load_module(&std::mem::replace(&mut guest.image, kernel))?;
                module.place_anywhere(&Program::load(&guest)?.into()).map(Arc::new)
            }
            None if is_module && guest.symbols.is_some() => {
                bail!("--symbols is for a module's kernel; add --kernel FILE")
            }
            None if is_module && guest.flat.is_none() => {
                Program::load_module(&guest.image)?.imagine_alone().map(Arc::new)
            }
            None => Ok(Arc::new(Program::load(&guest)?).principal().clone()),
        }
    }
}

impl Setup {
    pub fn into_config(mut self) -> Result<Config> {
        // A lone word after `--`, with no guest before it, is the guest.
        if let (None, [image], []) = (&self.guest, &self.flags.command[..], &self.flags.share[..])
            && (self.config.is_none() || Path::new(image).is_file())
        {
            self.guest = self.flags.command.pop().map(PathBuf::from);
        }
        if let Some(path) = self.guest.as_ref().filter(|path| path.extension().is_some_and(|it| it == "toml")) {
            bail!("{0} is a probe file, not a guest; give it as -c {0}", path.display());
        }
        let mut config = match &self.config {
            Some(path) => Config::load(path)?,
            None => Config { modules: vec![Module::new(DEFAULT_MODULE)], ..Config::default() },
        };
        override_with(&mut config.guest.image, self.guest);
        self.flags.apply(&mut config.guest);
        config.sample_rate = self.sample;
        if !self.flow.is_empty() {
            let flags = Flow::ranges(self.flow);
            config.flow = Some(Flow { ranges: flags.ranges.clone(), ..config.flow.unwrap_or(flags) });
        }
        config.modules[0].probes.extend(self.probe_flags.into_probes()?);
        let all = config.modules.iter_mut().flat_map(|module| &mut module.probes);
        for probe in all.filter(|probe| probe.subject == Subject::Code) {
            override_with(&mut probe.mechanism, self.mechanism);
        }
        Ok(config)
    }
}

/// The values of a flag that may be repeated, if it was given at all.
fn given<T>(values: Vec<T>) -> Option<Vec<T>> {
    (!values.is_empty()).then_some(values)
}

fn override_with<T>(setting: &mut T, flag: Option<T>) {
    if let Some(value) = flag {
        *setting = value;
    }
}
