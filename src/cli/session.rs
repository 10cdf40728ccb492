//! A run as the command line holds it: with the terminal, signals and a control socket.

use std::io::{self, BufWriter, Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use super::relay::Relay;
use super::terminal::{self, GuestOutput, RawInput};
use super::{FAILURE, print};
use crate::config::Config;
use crate::control::{Server, Socket};
use crate::error::Result;
use crate::recording::Recording;
use crate::report::render::table::Table;
use crate::tracer::Tracer;

#[derive(Default)]
pub(super) struct Session<'a> {
    /// Puts standard input on the guest's serial port.
    pub interactive: bool,
    pub live: bool,
    pub control: Option<&'a Path>,
    pub paused: bool,
}

/// Whether the user has asked for the run to end, so that no reader of its output is worth waiting for.
#[derive(Default)]
struct Hurry {
    tracer: OnceLock<Weak<Tracer>>,
    deadline: OnceLock<Instant>,
    /// A flag alone: nothing else is ordered by it.
    is_interrupted: AtomicBool,
}

impl Hurry {
    fn is_on(&self) -> bool {
        self.is_interrupted.load(Relaxed)
            || self.deadline.get().is_some_and(|deadline| Instant::now() > *deadline)
            || self.tracer.get().and_then(Weak::upgrade).is_some_and(|tracer| tracer.was_stopped())
    }
}

impl Session<'_> {
    /// Runs the guest to its end, prints any crash report and each probe's account, and gives the exit status.
    pub fn run(&self, config: &Config, output: &Path) -> Result<(Recording, u8)> {
        // With a handler, a file-size limit fails the write instead of killing the process.
        signal_hook::flag::register(SIGXFSZ, Arc::default())?;
        let socket = self.control.map(Socket::bind).transpose()?;
        let hurry = Arc::new(Hurry::default());
        let [for_stdout, for_stderr] = [hurry.clone(), hurry.clone()].map(|hurry| move || hurry.is_on());
        let (mut stdout, stderr) = (Relay::new(io::stdout(), for_stdout)?, Relay::new(io::stderr(), for_stderr)?);

        let mut tracer = Tracer::builder(config).output(output).serial(GuestOutput::new(stdout.clone())).build()?;
        if self.live {
            let (mut table, mut out) = (Table::new(print::error_width()), BufWriter::new(stderr.clone()));
            tracer.subscribe_buffered(move |records| {
                let _ = (table.write(records.iter().cloned().map(Ok), &mut out), out.flush());
            });
        }
        if self.paused {
            tracer.pause();
        }
        let tracer = Arc::new(tracer);
        end_on_signals(&tracer, &hurry)?;
        let inputs = config.inputs().cloned().collect();
        let server = socket.map(|socket| Server::start(socket, tracer.clone(), inputs)).transpose()?;
        let raw_input = (self.interactive && terminal::may_read_input()).then(|| forward_input(&tracer));
        let _ = hurry.tracer.set(Arc::downgrade(&tracer));
        let _ = config.guest.timeout.map(|timeout| hurry.deadline.set(Instant::now() + timeout));
        let recording = tracer.run();
        drop((server, raw_input));

        terminal::reset_colours(&mut stdout);
        let (unread, mut out) = (stdout.finish(), BufWriter::new(stderr.clone()));
        if unread > 0 {
            let _ = writeln!(out, "guestflow: the last {unread} bytes of the guest's output were not read in time");
        }
        if let Ok(recording) = &recording {
            let _ = (print::crash_report(recording, &mut out), print::summary(recording, &mut out));
        }
        let _ = (out.flush(), stderr.finish());
        let status = recording.as_ref().ok().and_then(Recording::end).map_or(FAILURE, |end| end.code);
        Ok((recording?, status))
    }
}

fn end_on_signals(tracer: &Arc<Tracer>, hurry: &Arc<Hurry>) -> Result<()> {
    let (mut signals, tracer, hurry) = (Signals::new([SIGINT, SIGTERM, SIGHUP])?, tracer.clone(), hurry.clone());
    std::thread::spawn(move || {
        for signal in signals.forever() {
            tracer.interrupt(signal as u8);
            hurry.is_interrupted.store(true, Relaxed);
        }
    });
    Ok(())
}

fn forward_input(tracer: &Arc<Tracer>) -> Option<RawInput> {
    let tracer = tracer.clone();
    std::thread::spawn(move || {
        let mut bytes = [0; 64];
        while let Ok(count @ 1..) = io::stdin().read(&mut bytes)
            && tracer.send_serial(&bytes[..count])
        {}
    });
    RawInput::begin()
}
