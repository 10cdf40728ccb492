//! From a configuration to a loaded guest. Everything that can be refused is, before the output file is touched.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::host_command::{self, HostCommand};
use super::watch::{Watch, Watched};
use super::{BackgroundWriter, Shutdown, Tracer, core_file};
use crate::config::{Config, Ring};
use crate::error::{Result, bail};
use crate::files;
use crate::probe::session::{Session, TrapStrategy};
use crate::probe::{flow, plan};
use crate::recording::{Header, ImageInfo, Recorder};
use crate::symbols::Program;
use crate::vm::{Console, Ending, Vm, host};

/// Chooses where a [`Tracer`]'s output goes.
#[must_use]
pub struct TracerBuilder<'a> {
    config: &'a Config,
    output: Option<PathBuf>,
    core: Option<PathBuf>,
    /// `None` is standard output.
    serial: Option<Box<dyn Write + Send>>,
    pub(crate) shutdown: Arc<Shutdown>,
    /// A host command gets the serial port as its terminal.
    pub(crate) has_terminal: bool,
}

impl Tracer {
    /// A tracer whose recording is a temporary file and whose guest prints to standard output.
    pub fn new(config: &Config) -> Result<Self> {
        Self::builder(config).build()
    }

    /// As [`new`](Self::new), with a choice of where the output goes.
    pub fn builder(config: &Config) -> TracerBuilder<'_> {
        TracerBuilder { config, output: None, core: None, serial: None, shutdown: Arc::default(), has_terminal: false }
    }
}

impl TracerBuilder<'_> {
    /// Records to this file.
    pub fn output(self, path: impl Into<PathBuf>) -> Self {
        Self { output: Some(path.into()), ..self }
    }

    /// Writes an ELF core to this file if the guest crashes.
    pub fn core(self, path: impl Into<PathBuf>) -> Self {
        Self { core: Some(path.into()), ..self }
    }

    /// Sends what the guest writes to its serial port here. While `output` blocks, so do the guest and its end.
    pub fn serial(self, output: impl Write + Send + 'static) -> Self {
        Self { serial: Some(Box::new(output)), ..self }
    }

    /// Checks the probes against the image, loads the guest and arms the probes.
    pub fn build(self) -> Result<Tracer> {
        let Self { config, output, core, serial, shutdown, has_terminal } = self;
        let guest = &config.guest;
        let program = Arc::new(Program::load(guest)?);
        let is_linux = program.is_linux();
        let is_stock_uefi = program.image.startup.as_ref().is_some_and(|it| it.is_stock && it.vga_bios.is_none());
        let too_much = if program.linux_kernel().is_some() { Some("Linux") } else { is_stock_uefi.then_some("OVMF") };
        if let Some(name) = too_much
            && host::behaviour(Ring::Kernel)?.emulates_guest()
        {
            bail!(
                "this host's KVM emulates ring 0, and cannot run {name}; use a host with VT-x or AMD-V, or put `scripts/rigs/on-kvm-amd` before this command"
            );
        }
        let command = HostCommand::prepare(guest, &program, has_terminal)?;
        let analysis = Arc::new(plan::JumpAnalysis::on_this_host(config, &program));
        let plans = plan::plan(config, &analysis)?;
        let flow_plan = plan::FlowPlan::new(config, &program)?;
        let flow = flow_plan.map(|plan| flow::Prepared::new(plan, &program)).transpose()?;
        if let Some(output) = &output {
            host_command::check_recording(guest, output)?;
            config.inputs().try_for_each(|input| files::keep_input(input, output))?;
        }
        for written in guest.screen.iter().chain(&core) {
            config.inputs().try_for_each(|input| files::keep_input(input, written))?;
        }
        if core.is_some() && core == output {
            bail!("the core and the recording would be one file; choose another name for --core");
        }
        core.as_deref().map(core_file::check).transpose()?;
        let strategy = TrapStrategy::choose(guest, &program, host::behaviour(guest.ring)?);
        plan::DebugRegisters::new([], strategy.host.has_hardware_breakpoints).claim_for(&plans)?;
        tracing::info!(protocol = ?program.image.protocol, route = strategy.route(), "loading {}", guest.image.display());
        let (serial, stdout): (Box<dyn Write + Send>, _) = match serial {
            Some(serial) => (serial, None),
            None => {
                let stdout = BackgroundWriter::new(std::io::stdout(), files::STDOUT, shutdown.clone())?;
                (Box::new(stdout.clone()), Some(stdout))
            }
        };
        let (traits, options) = strategy.machine(&analysis);
        let watch = Arc::new(Watch::new(guest, &program.image));
        let to_boot = command.as_ref().map_or(guest, |command| &command.guest);
        let (vm, booted) =
            Vm::new(to_boot, &program.image, traits, options, Console::new(Watched(serial, watch.clone())))?;
        let (vm, image) = (Arc::new(vm), program.image.describe());

        let (vm_to_stop, shutdown_to_start) = (vm.clone(), shutdown.clone());
        let stop = Box::new(move || {
            vm_to_stop.control.end(Ending::Stopped);
            shutdown_to_start.start();
        });
        let recorder = Recorder::create(output.as_deref(), header(config, &strategy, &image), stop)?;
        // Linux needs ticks for little but flushing its console.
        let slowest = if is_linux { 20 } else { 100 };
        let (tick, ticks_per_sample) = tick_schedule(config.sample_rate, slowest);
        let sample_every = config.sample_rate.map(|_| ticks_per_sample);
        let session = Arc::new(Session::new(vm, analysis, recorder.into(), strategy, flow, sample_every)?);
        let booted = Some(booted).into();
        let tracer = Tracer {
            session,
            booted,
            image,
            tick,
            guest: guest.clone(),
            shutdown,
            core: core.into(),
            stdout,
            watch,
            piped: (command.is_some() && !has_terminal).then(Default::default),
            has_terminal,
            last_request: Default::default(),
        };
        for plan in plans {
            tracer.install(plan)?;
        }
        Ok(tracer)
    }
}

fn header(config: &Config, strategy: &TrapStrategy, image: &ImageInfo) -> Header {
    let own = [("version", env!("CARGO_PKG_VERSION")), ("route", &strategy.route()), ("clock", "CLOCK_MONOTONIC")];
    Header {
        probe_file: config.source.as_ref().map(|source| (source.path.display().to_string(), source.text.clone())),
        started_unix_ns: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        cpus: config.guest.cpus,
        memory: config.guest.memory,
        properties: host::describe().into_iter().chain(own.map(|(key, value)| (key.into(), value.into()))).collect(),
        images: vec![image.clone()],
        exit_cost_ns: strategy.host.exit_cost.as_nanos() as u64,
        ..Header::of_this_process()
    }
}

/// How often to interrupt the vCPUs, at least `slowest` times a second, and how many of those ticks make one sample.
fn tick_schedule(sample_rate: Option<u32>, slowest: u32) -> (Duration, u32) {
    let rate = sample_rate.unwrap_or(slowest);
    let ticks_per_sample = slowest.div_ceil(rate);
    (Duration::from_secs(1) / (rate * ticks_per_sample), ticks_per_sample)
}
