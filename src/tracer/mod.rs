//! A guest with its probes and its recording: the library's way to run one.

mod background_writer;
mod builder;
mod ending;
mod module;
mod steering;

use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use self::background_writer::{BackgroundWriter, Shutdown};
pub use self::builder::TracerBuilder;
pub use self::module::ModuleHandle;
use crate::config::Guest;
use crate::error::{Result, bail};
use crate::image::Protocol;
use crate::probe::notify::{Event, Kind, Subscription};
use crate::probe::session::{Session, run_vcpu};
use crate::recording::{ImageInfo, Record, Recording};
use crate::sync::lock;
use crate::vm::{self, Booted, Ending};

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
    /// The way to standard output, if the guest prints there.
    stdout: Option<BackgroundWriter>,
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

    /// Sends `input` to the guest's serial port, waiting while its FIFO is full. False if the run ended first.
    pub fn send_serial(&self, mut input: &[u8]) -> bool {
        const BRIEF: Duration = Duration::from_millis(1);
        const LONGEST: Duration = Duration::from_millis(200);
        let (vm, mut pause) = (&self.session.vm, BRIEF);
        loop {
            let is_ready = self.session.program.image.protocol != Protocol::Linux || vm.serial.is_open();
            let taken = if is_ready { vm.serial.receive(input) } else { 0 };
            input = &input[taken..];
            if input.is_empty() || vm.pause.has_ended() {
                return input.is_empty();
            }
            // Waking often would slow a guest that shares its CPU with this thread.
            pause = if taken > 0 { BRIEF } else { LONGEST.min(pause + pause / 2) };
            std::thread::sleep(pause);
        }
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
        self.guest.timeout.inspect(|timeout| self.shutdown.start_after(*timeout));
        let ending = vm::run(&session.vm, booted, self.tick, self.guest.timeout, |vcpu| run_vcpu(session, vcpu));
        session.vm.serial.flush();
        session.finish();
        session.images.unloaded(0, &self.image);
        let unanswered = session.vm.bus.unanswered();
        // Linux looks for many a device that it can do without.
        if !unanswered.is_empty() && session.program.image.protocol != Protocol::Linux {
            let places = unanswered.join(", ");
            session.recorder.note(format!("the guest touched {places}, where this machine has no device"));
        }
        let recording = session.recorder.finish(ending::describe(session, &ending)).inspect(|it| session.log_hits(it));
        if let Some(Err(error)) = self.stdout.as_ref().map(BackgroundWriter::finish) {
            tracing::warn!("{error}");
        }
        if let (Ok(_), Ending::Failed(error)) = (&recording, ending) { Err(error) } else { recording }
    }
}
