//! `guestflow run`.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use super::setup::Setup;
use super::terminal::{self, RawInput};
use super::{FAILURE, print};
use crate::config::Config;
use crate::error::Result;
use crate::recording::Recording;
use crate::tracer::Tracer;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Where to write the recording
    #[arg(short, long, value_name = "OUT", default_value = "trace.gflow")]
    output: PathBuf,
    #[command(flatten)]
    setup: Setup,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        Ok(close(&record(&self.setup.into_config()?, &self.output, true)?))
    }
}

/// Runs the guest until it ends or a signal arrives, with standard input on its serial port if `interactive`.
pub(super) fn record(config: &Config, output: &Path, interactive: bool) -> Result<Recording> {
    // With a handler, a file-size limit fails the write instead of killing the process.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    let tracer = Arc::new(Tracer::builder(config).output(output).serial(terminal::GuestOutput::new()).build()?);
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    let interrupted = tracer.clone();
    std::thread::spawn(move || signals.forever().for_each(|signal| interrupted.interrupt(signal as u8)));
    let _raw_input = (interactive && terminal::may_read_input()).then(|| {
        let receiver = tracer.clone();
        std::thread::spawn(move || forward_input(&receiver));
        RawInput::begin()
    });
    let recording = tracer.run();
    terminal::reset_colours();
    recording
}

fn forward_input(tracer: &Tracer) {
    let mut bytes = [0; 64];
    while let Ok(count @ 1..) = io::stdin().read(&mut bytes)
        && tracer.send_serial(&bytes[..count])
    {}
}

/// Prints any crash report and the account of each probe, and gives the exit status, whether or not anyone reads them.
pub(super) fn close(recording: &Recording) -> u8 {
    let mut out = io::BufWriter::new(io::stderr().lock());
    let _ = (print::crash_report(recording, &mut out), print::summary(recording, &mut out), out.flush());
    recording.end().map_or(FAILURE, |end| end.code)
}
