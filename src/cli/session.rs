//! Running a guest with the terminal as its console, signal handlers, a control socket and a debugger.

use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::thread;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use terminal_size::terminal_size_of;

use super::screen::ScreenView;
use super::terminal::{self, GuestOutput, RawInput};
use super::{ctl, print, stderr};
use crate::config::{Config, CpuMode};
use crate::control::{Actions, Server, Socket};
use crate::debugger::GdbServer;
use crate::error::{Context, Result};
use crate::files;
use crate::recording::Recording;
use crate::report::info;
use crate::report::render::table::Table;
use crate::tracer::{BackgroundWriter, Tracer, TracerBuilder};

/// How many probes the summary of a run lists.
const SUMMARY_PROBES: usize = 30;
const NO_SIGNALS: &str = "cannot handle signals";

type Epilogue = fn(&Recording, &mut dyn Write) -> Result<()>;

#[derive(Default)]
pub(super) struct Session<'a> {
    /// Puts standard input on the guest's serial port or keyboard.
    pub interactive: bool,
    pub live: bool,
    pub control: Option<&'a Path>,
    pub paused: bool,
    pub gdb: Option<&'a str>,
    pub gdb_mode: Option<CpuMode>,
    pub core: Option<&'a Path>,
    /// What to print on standard output after the summary.
    pub epilogue: Option<Epilogue>,
}

impl Session<'_> {
    /// Runs the guest to its end, prints any crash report and each probe's account, and gives the exit status.
    pub fn run(&self, config: &Config, output: &Path) -> Result<u8> {
        // With a handler, a file-size limit fails the write instead of killing the process.
        signal_hook::flag::register(SIGXFSZ, Arc::default()).context(NO_SIGNALS)?;
        let stopping = config.modules.iter().flat_map(|module| &module.probes).find(|probe| probe.stop);
        if let Some(at) = stopping.and_then(|probe| probe.at.first()).filter(|_| self.gdb.is_none()) {
            return Err(at.error("this probe stops in a debugger, and there is none; add --gdb SOCKET or --gdb PORT"));
        }
        let socket = self.control.map(|path| Socket::bind(path, "--control")).transpose()?;
        let mut debugger = self.gdb.map(GdbServer::bind).transpose()?;
        let mut builder = self.core.into_iter().fold(Tracer::builder(config).output(output), TracerBuilder::core);
        let reads_input = self.interactive && terminal::may_read_input();
        builder.has_terminal = reads_input && io::stdin().is_terminal() && io::stdout().is_terminal();
        let mut stdout = BackgroundWriter::new(io::stdout(), files::STDOUT, builder.shutdown.clone())?;
        let stderr = BackgroundWriter::new(io::stderr(), "standard error", builder.shutdown.clone())?;

        let mut screen = ScreenView::new(stdout.clone());
        let mut tracer = builder.serial(GuestOutput::new(screen.clone())).build()?;
        if self.live {
            let (mut table, mut out) = (Table::new(print::width_of(io::stderr())), BufWriter::new(stderr.clone()));
            tracer.subscribe_buffered(move |records| {
                let _ = (table.write(records.iter().cloned().map(Ok), &mut out), out.flush());
            });
        }
        if self.paused {
            tracer.pause();
        }
        let tracer = Arc::new(tracer);
        end_on_signals(&tracer).context(NO_SIGNALS)?;
        stderr::divert(stderr.clone());
        let actions = Arc::new(Actions::new(tracer.clone(), config.inputs().cloned().collect()));
        let server = socket.map(|socket| Server::start(socket, actions.clone())).transpose()?;
        if let Some(debugger) = &mut debugger {
            debugger.serve_with(tracer.clone(), self.gdb_mode, Box::new(move |line| ctl::monitor(&actions, line)))?;
            print::say(&format!("waiting for a debugger; in GDB, type: target remote {}", debugger.address()));
        }
        let raw_input = forward_input(&tracer, reads_input)?;
        if let Some((_, rows)) = terminal_size_of(io::stdout()).filter(|_| !self.live && tracer.screen_text().is_some())
        {
            screen.follow(tracer.clone(), rows.0.into()).context("cannot start a thread for the screen")?;
        }
        let recording = tracer.run();
        drop((server, debugger, raw_input));
        screen.finish(&tracer.screen_text().unwrap_or_default());

        terminal::reset_colours(&mut stdout);
        if let Ok(unread @ 1..) = stdout.finish() {
            print::say(&format!("the last {unread} bytes of the guest's output were not read in time"));
        }
        let (recording, mut out) = (recording?, BufWriter::new(stderr.clone()));
        let _ = info::crash::write(&recording, print::width(), &mut out);
        let _ = (info::summary::write(&recording, SUMMARY_PROBES, print::width(), &mut out), out.flush());
        // Only with --live does standard error carry results.
        stderr.finish().or_else(|error| if self.live { Err(error) } else { Ok(0) })?;
        self.epilogue.map_or(Ok(()), |epilogue| epilogue(&recording, &mut stdout))?;
        stdout.finish()?;
        Ok(recording.end().map_or(print::FAILURE, |end| end.code))
    }
}

fn end_on_signals(tracer: &Arc<Tracer>) -> io::Result<()> {
    let (mut signals, tracer) = (Signals::new([SIGINT, SIGTERM, SIGHUP])?, tracer.clone());
    thread::Builder::new().spawn(move || signals.forever().for_each(|signal| tracer.interrupt(signal as u8))).map(drop)
}

fn forward_input(tracer: &Arc<Tracer>, reads_input: bool) -> Result<Option<RawInput>> {
    // What is typed for a pipe is edited, shown and ended by the host's terminal.
    let is_raw = reads_input && !tracer.has_pipes();
    let tracer = tracer.clone();
    let forward = move || {
        let mut bytes = [0; 64];
        while reads_input
            && let Ok(count @ 1..) = io::stdin().read(&mut bytes)
            && tracer.send_input(&bytes[..count])
        {}
        tracer.end_input();
    };
    thread::Builder::new().spawn(forward).context("cannot start a thread for standard input")?;
    Ok(is_raw.then(RawInput::begin).flatten())
}
