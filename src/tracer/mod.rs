//! A guest with its probes and its recording: the library's way to run one.

mod background_writer;
mod builder;
mod core_file;
mod debugging;
mod ending;
mod host_command;
mod input;
mod module;
mod screen;
mod steering;
mod watch;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub(crate) use self::background_writer::{BackgroundWriter, Shutdown};
pub use self::builder::TracerBuilder;
pub use self::module::ModuleHandle;
use self::watch::Watch;
use crate::config::{Guest, Machine};
use crate::error::{Error, Result, bail};
use crate::probe::notify::{Event, Kind, Subscription};
use crate::probe::session::{CrashHandler, Session, run_vcpu};
use crate::recording::{ImageInfo, Record, Recording};
use crate::sync::lock;
use crate::vm::{self, Booted, Ending, Vcpu};

/// A loaded guest, ready to [`run`](Self::run).
///
/// Other threads may use the tracer and its [`ModuleHandle`]s while the guest runs. Its vCPU threads are interrupted
/// with the signal `SIGRTMIN`, which the program must leave to it.
pub struct Tracer {
    session: Arc<Session>,
    booted: Mutex<Option<Booted>>,
    image: ImageInfo,
    tick: Duration,
    guest: Guest,
    shutdown: Arc<Shutdown>,
    /// Where to write a core, until a crash has.
    core: Mutex<Option<PathBuf>>,
    /// The way to standard output, if the guest prints there.
    stdout: Option<BackgroundWriter>,
    watch: Arc<Watch>,
    /// If the guest runs a host command whose input and output are pipes: how many bytes it has been sent.
    piped: Option<Mutex<usize>>,
    /// Whether a person types the input, and sees the output.
    has_terminal: bool,
    /// How many requests the guest's drives had had when input last looked, and since when.
    last_request: Mutex<Option<(u64, Instant)>>,
}

impl Tracer {
    /// Calls `callback` for each matching event, on the thread of the vCPU that caused it.
    ///
    /// Its second argument starts as `T::default()` and lasts from an `enter` to its `return`, or a `before` to its `after`.
    pub fn subscribe<T: Default + Send + 'static>(
        &mut self,
        subscription: Subscription,
        callback: impl Fn(&Event<'_>, &mut T) + Send + Sync + 'static,
    ) {
        self.session.images.subscribers.add(subscription, callback);
    }

    /// Calls `callback` with every record, in order and in batches, on a thread that no vCPU runs on.
    ///
    /// A slow callback slows the guest. It may [`stop`](Self::stop) the run, but must not otherwise use the tracer.
    pub fn subscribe_buffered(&mut self, callback: impl FnMut(&[Record]) + Send + 'static) {
        self.session.recorder.subscribe(Box::new(callback));
    }

    /// The operations that events of `kind` can have: for probes, the functions that are probed.
    pub fn operations(&self, kind: Kind) -> Vec<String> {
        self.session.operations(kind)
    }

    /// Starts or stops the branch trace of one vCPU, or with `None` of all that have one.
    ///
    /// Any thread may call it at any time. It is an error if the [`Config`](crate::Config) has no `flow`, or none for that vCPU.
    pub fn switch_flow(&self, vcpu: Option<u32>, is_on: bool) -> Result<()> {
        self.session.switch_flow(vcpu, is_on)
    }

    /// Adds a marker record with this text.
    pub fn marker(&self, text: &str) {
        self.session.add_marker(text);
    }

    /// The recording so far.
    pub fn snapshot(&self) -> Result<Recording> {
        self.session.collect_logs();
        self.session.recorder.snapshot()
    }

    /// Runs the guest to its end, and returns the finished recording. A crash of the guest is not an error.
    pub fn run(&self) -> Result<Recording> {
        let session = &*self.session;
        let Some(booted) = lock(&self.booted).take() else { bail!("a tracer runs its guest once; build another") };
        session.images.loaded(0, &self.image);
        session.recorder.start_clock();
        session.arming.start();
        // A short run ends before its first tick, and its output must not wait for ever either.
        self.guest.timeout.inspect(|timeout| self.shutdown.start_after(*timeout));
        let (started, stopped_before) = (Instant::now(), session.stops.time_stopped());
        let time_out = || {
            let ran = started.elapsed().saturating_sub(session.stops.time_stopped() - stopped_before);
            let left = self.guest.timeout?.saturating_sub(ran);
            self.shutdown.start_after(left);
            left.is_zero().then_some(Ending::Timeout)
        };
        let watch = || self.watch.has_phrases().then(|| self.watch.ending(self.screen_text().as_deref()))?;
        let write_core: CrashHandler<'_> = &|inspection, crash| self.write_core_of_crash(inspection, crash);
        let on_crash = lock(&self.core).is_some().then_some(write_core);
        let drive = |vcpu: Vcpu<'_>| run_vcpu(session, vcpu, on_crash);
        let mut ending = vm::run(&session.vm, booted, self.tick, || watch().or_else(time_out), drive);
        session.vm.devices.console.flush_line();
        // The guest may have ended in some other way before the next tick.
        let has_shown_text = matches!(watch(), Some(Ending::Stopped));
        if has_shown_text && !matches!(ending, Ending::Failed(_)) {
            ending = Ending::Stopped;
        }
        session.finish();
        session.images.unloaded(0, &self.image);
        self.note_unanswered_accesses();
        if let Some(Err(error)) = self.guest.screen.as_ref().map(|path| self.save_screen(path)) {
            session.recorder.note(format!("the screen was not saved: {error}"));
        }
        if let Some(text) = self.guest.until.as_ref().filter(|_| !matches!(ending, Ending::Stopped)) {
            let cause = format!("the run ended before the guest showed `{text}`");
            match ending {
                Ending::Exit(0) | Ending::PowerOff | Ending::Reset | Ending::Halted => {
                    ending = Ending::Failed(Error::new(cause))
                }
                _ => session.recorder.note(cause),
            }
        }
        let end = ending::describe(session, &ending);
        let code = end.code;
        let recording = session.recorder.finish(end).inspect(|it| session.log_hits(it));
        session.stops.finish(code);
        if let Some(Err(error)) = self.stdout.as_ref().map(BackgroundWriter::finish) {
            tracing::warn!("{error}");
        }
        if let (Ok(_), Ending::Failed(error)) = (&recording, ending) { Err(error) } else { recording }
    }

    fn note_unanswered_accesses(&self) {
        let Session { vm, recorder, .. } = &*self.session;
        let unanswered = vm.devices.bus.unanswered();
        // Linux looks for many a device that it can do without.
        if !unanswered.is_empty() && !self.session.runs_linux() {
            let places = unanswered.join(", ");
            let is_pc_device = |place: &String| {
                ["(PS/2)", "(CMOS", "(debug", "(IDE)", "(VGA)", "(PCI)"].iter().any(|it| place.contains(it))
            };
            let would_help = vm.layout.machine == Machine::Micro && unanswered.iter().any(is_pc_device);
            let hint = if would_help { "; --machine pc has more" } else { "" };
            recorder.note(format!("the guest touched {places}, where this machine has no device{hint}"));
        }
    }
}
