//! `guestflow ctl`.

use std::io::Write;
use std::path::{PathBuf, absolute};

use super::print;
use crate::config::{ProbeFile, ProbeFlags};
use crate::control::{self, Actions, Reply, Request, Status};
use crate::error::{Context, Result, bail};
use crate::report::render::columns::Align::*;
use crate::report::render::{columns, json};
use crate::text;

const EXAMPLES: &str = "Examples:
  guestflow ctl guest.sock status
  guestflow ctl guest.sock add heap.toml
  guestflow ctl guest.sock replace --module heap -p heap_alloc --when call --stack 8
  guestflow ctl guest.sock disable heap
  guestflow ctl guest.sock flow start
  guestflow ctl guest.sock snapshot so-far.html";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// What `guestflow run --control` was given
    socket: PathBuf,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show whether the guest runs, and each probe's account so far
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Stop every vCPU
    Pause,
    /// Let a paused guest go on
    Resume,
    /// Add the probes of a probe file or of flags, all or none
    Add(Probes),
    /// The same in place of the module that has their name, with no hit lost in between
    Replace(Probes),
    /// Disarm a module for good and free its name; its records stay
    Remove {
        /// Its name
        module: String,
    },
    /// Arm a module's probes
    Enable {
        /// Its name
        module: String,
    },
    /// Disarm a module's probes
    Disable {
        /// Its name
        module: String,
    },
    /// Evict a module's records so far
    Clear {
        /// Its name
        module: String,
    },
    /// Start or stop the branch trace of a run that has one
    Flow {
        /// Which of the two
        #[arg(ignore_case = true)]
        switch: Switch,
        /// Only that of this vCPU
        #[arg(long, value_name = "N")]
        vcpu: Option<u32>,
    },
    /// Add a marker record
    Marker {
        /// What it says
        #[arg(allow_hyphen_values = true)]
        text: String,
    },
    /// Save the records so far
    Snapshot {
        /// The file to write, in the format that its extension names
        #[arg(value_name = "OUT")]
        output: PathBuf,
    },
    /// Write an ELF core of the guest as it is now
    Core {
        /// The file to write
        #[arg(value_name = "OUT")]
        output: PathBuf,
    },
    /// End the run, with a complete recording
    Stop,
}

#[derive(clap::Args)]
struct Probes {
    /// The probe file; its guest and flow tables are ignored
    #[arg(required_unless_present = "probes", conflicts_with = "probes")]
    file: Option<PathBuf>,
    /// The module of the probes that name none [default: FILE's name without its extension, or the first probe's text]
    #[arg(long, value_name = "NAME")]
    module: Option<String>,
    #[command(flatten)]
    flags: ProbeFlags,
}

impl Probes {
    fn into_request(self, replace: bool) -> Result<Request> {
        let Some(file) = self.file else {
            let module = self.module.or(self.flags.first().cloned()).unwrap_or_default();
            return Ok(Request::Probe { flags: self.flags, module, replace });
        };
        Ok(Request::Add {
            text: ProbeFile::read(&file)?.text.clone(),
            module: self.module.unwrap_or_else(|| file.file_stem().unwrap_or_default().to_string_lossy().into()),
            path: absolute(&file).context(file.display())?,
            replace,
        })
    }
}

#[derive(Clone, PartialEq, clap::ValueEnum)]
enum Switch {
    Start,
    Stop,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let as_json = matches!(self.action, Action::Status { json: true });
        match control::ask(&self.socket, &self.action.into_request()?)? {
            Reply::Refused(reason) => bail!("{reason}"),
            Reply::Status(status) if as_json => print::to_stdout(|out| json::write_line(out, &status)),
            Reply::Status(status) => print::to_stdout(|out| write_status(&status, print::width(), out)),
            Reply::Done(outcome) => {
                print::say(&outcome);
                Ok(0)
            }
        }
    }
}

/// Steer the run, as `guestflow ctl` does
#[derive(clap::Parser)]
#[command(name = "monitor", no_binary_name = true)]
struct Monitor {
    #[command(subcommand)]
    action: Action,
}

/// Carries out a debugger's `monitor` command, and gives what to show.
pub(super) fn monitor(actions: &Actions, line: &str) -> Result<String> {
    let Some(words) = shlex::split(line) else { bail!("a quote is not closed") };
    let action = match <Monitor as clap::Parser>::try_parse_from(words) {
        Ok(monitor) => monitor.action,
        Err(help) => return Ok(help.to_string()),
    };
    let (as_json, mut out) = (matches!(action, Action::Status { json: true }), Vec::new());
    match actions.carry_out(action.into_request()?)? {
        Reply::Status(status) if as_json => json::write_line(&mut out, &status)?,
        Reply::Status(status) => write_status(&status, None, &mut out)?,
        Reply::Done(text) | Reply::Refused(text) => writeln!(out, "{text}")?,
    }
    Ok(String::from_utf8_lossy(&out).into())
}

impl Action {
    fn into_request(self) -> Result<Request> {
        Ok(match self {
            Self::Status { .. } => Request::Status,
            Self::Pause => Request::Pause,
            Self::Resume => Request::Resume,
            Self::Add(probes) => probes.into_request(false)?,
            Self::Replace(probes) => probes.into_request(true)?,
            Self::Remove { module } => Request::Remove { module },
            Self::Enable { module } => Request::Enable { module },
            Self::Disable { module } => Request::Disable { module },
            Self::Clear { module } => Request::Clear { module },
            Self::Flow { switch, vcpu } => Request::Flow { on: switch == Switch::Start, vcpu },
            Self::Marker { text } => Request::Marker { text },
            Self::Snapshot { output } if output.as_os_str() == "-" => bail!("a snapshot goes to a file; name one"),
            Self::Snapshot { output } => Request::Snapshot { path: absolute(&output).context(output.display())? },
            Self::Core { output } => Request::Core { path: absolute(&output).context(output.display())? },
            Self::Stop => Request::Stop,
        })
    }
}

fn write_status(status: &Status, width: Option<usize>, out: &mut dyn Write) -> Result<()> {
    let state = match (status.paused, status.stopped) {
        (true, _) => "paused",
        (false, true) => "stopped for a debugger",
        (false, false) => "running",
    };
    writeln!(out, "The guest is {state}; {}.", text::count(status.records, "record"))?;
    let probes = status.modules.iter().flat_map(|module| module.probes.iter().map(move |probe| (module, probe)));
    let rows = Vec::from_iter(probes.map(|(module, probe)| {
        let [hits, recorded, filtered, evicted] =
            [probe.hits, probe.recorded, probe.filtered, probe.evicted].map(|count| count.to_string());
        let state = if module.enabled { "enabled" } else { "disabled" };
        let armed = format!("{}/{}", probe.armed, probe.sites);
        [probe.name.clone(), module.name.clone(), state.into(), armed, hits, recorded, filtered, evicted]
    }));
    let mut headings =
        ["PROBE", "MODULE", "STATE", "ARMED", "HITS", "RECORDED", "FILTERED", "EVICTED"].map(|name| (name, Right));
    headings[..3].iter_mut().for_each(|(_, align)| *align = Left);
    if rows.is_empty() { Ok(()) } else { columns::write(headings, rows, width, out) }
}
