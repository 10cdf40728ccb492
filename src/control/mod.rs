//! Steering a running guest from another process, over a Unix socket.
//!
//! A connection carries one [`Request`] and then one [`Reply`], each a line of JSON.

mod actions;
mod server;
mod socket;

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::actions::Actions;
pub(crate) use self::server::Server;
pub(crate) use self::socket::Socket;
use crate::config::ProbeFlags;
use crate::error::{Context, Error, Result, bail};

/// Room for the largest probe file, or the status of the most probes.
const MAX_MESSAGE: u64 = 64 << 20;

/// Paths are absolute, since the two sides may be in different folders.
///
/// `Add` carries the text of the probe file `path`, whose default module becomes `module`. With `replace`, it and
/// `Probe` take the place of modules that have the same names.
/// `Flow` is for one vCPU, or for all that have a branch trace.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "do", rename_all = "lowercase", deny_unknown_fields)]
pub(crate) enum Request {
    Status,
    Pause,
    Resume,
    Add {
        path: PathBuf,
        text: String,
        module: String,
        #[serde(default)]
        replace: bool,
    },
    Probe {
        flags: ProbeFlags,
        module: String,
        replace: bool,
    },
    Remove {
        module: String,
    },
    Enable {
        module: String,
    },
    Disable {
        module: String,
    },
    Clear {
        module: String,
    },
    Flow {
        on: bool,
        vcpu: Option<u32>,
    },
    Marker {
        text: String,
    },
    Snapshot {
        path: PathBuf,
    },
    Core {
        path: PathBuf,
    },
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Reply {
    /// What was done, in words.
    Done(String),
    Status(Status),
    /// Why nothing was.
    Refused(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub paused: bool,
    /// In a debugger.
    #[serde(default)]
    pub stopped: bool,
    pub records: u64,
    pub modules: Vec<ModuleStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ModuleStatus {
    pub name: String,
    pub enabled: bool,
    pub probes: Vec<ProbeStatus>,
}

/// A probe's account so far.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ProbeStatus {
    pub name: String,
    pub sites: u64,
    pub armed: u64,
    pub hits: u64,
    pub recorded: u64,
    pub filtered: u64,
    pub evicted: u64,
    pub dropped: u64,
}

/// Has the run that listens at `socket` carry `request` out.
pub(crate) fn ask(socket: &Path, request: &Request) -> Result<Reply> {
    let name = socket.display();
    let stream = UnixStream::connect(socket).map_err(|cause| {
        Error::new(format!("cannot reach a run at {name}: {cause}; start one with `guestflow run --control {name}`"))
    })?;
    send(&stream, request).and_then(|()| receive(&stream)).context(format_args!("the run at {name} did not answer"))
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(message).map_err(std::io::Error::from)? + "\n";
    Ok(stream.write_all(line.as_bytes())?)
}

fn receive<T: DeserializeOwned>(stream: &UnixStream) -> Result<T> {
    let mut line = Vec::new();
    match BufReader::new(stream.take(MAX_MESSAGE)).read_until(b'\n', &mut line)? as u64 {
        0 => bail!("the connection ended"),
        MAX_MESSAGE => bail!("the message is longer than the limit of {}", crate::units::size(MAX_MESSAGE)),
        _ => serde_json::from_slice(&line).context("the message is not one of guestflow's"),
    }
}
