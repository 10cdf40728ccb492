//! Making traces with libipt's encoder, and reading them through the command line and the library.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use guestflow::pt::{Import, Item, Kind};
use guestflow::{Recording, VirtAddr};
use serde_json::Value;
use tempfile::TempDir;

use crate::machine::BASE;
use crate::readers::{libipt, output};

pub fn guestflow(folder: impl AsRef<Path>, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_guestflow"));
    command.current_dir(folder).args(args);
    command
}

pub fn json_lines(command: &mut Command) -> Vec<Value> {
    output(command).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The message with which `command` refuses.
#[track_caller]
pub fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(125), "{message}");
    message
}

/// A folder with the packets `trace.pt`, and the flat `code.bin` that starts at [`BASE`].
pub struct Raw(pub TempDir);

impl Raw {
    /// `script` has a packet a line, or one between semicolons, whose missing numbers are 0.
    pub fn new(script: &str, code: &[u8]) -> Self {
        let raw = Self(TempDir::new().unwrap());
        fs::write(raw.path("code.bin"), code).unwrap();
        raw.encode(script, "trace.pt");
        raw
    }

    pub fn encode(&self, script: &str, name: &str) -> Vec<u8> {
        let packets = script.split([';', '\n']).filter(|packet| !packet.trim().is_empty());
        let line = |packet: &str| Vec::from_iter(packet.split_whitespace().chain(["0"; 2]).take(3)).join(" ") + "\n";
        fs::write(self.path("script"), String::from_iter(packets.map(line))).unwrap();
        output(
            libipt()
                .arg("encode")
                .stdin(File::open(self.path("script")).unwrap())
                .stdout(File::create(self.path(name)).unwrap()),
        );
        fs::read(self.path(name)).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn import(&self, model: u8) -> Recording {
        let import = Import::new(self.path("trace.pt")).image(self.path("code.bin")).load_address(VirtAddr(BASE));
        import.cpu(6, model, 0).write(self.path("trace.gflow")).unwrap()
    }

    /// Runs libipt's `flow` or `blocks`.
    pub fn libipt(&self, decoder: &str, model: u8) -> String {
        let size = fs::metadata(self.path("code.bin")).unwrap().len();
        let mut command = libipt();
        command.arg(decoder).arg(self.path("trace.pt")).arg(model.to_string()).arg(self.path("code.bin"));
        output(command.args([0, size, BASE].map(|number| number.to_string())))
    }

    pub fn guestflow(&self, args: &[&str]) -> Command {
        guestflow(&self.0, args)
    }
}

pub fn items(recording: &Recording, vcpu: u32) -> Vec<Item> {
    recording.branch_trace().unwrap().stream(vcpu).unwrap().cursor().collect()
}

pub fn addresses(items: &[Item]) -> Vec<u64> {
    items.iter().filter(|item| matches!(item.kind, Kind::Instruction(_))).map(|item| item.addr.0).collect()
}

/// An item as libipt.c words it.
pub fn line(item: &Item) -> String {
    match item.kind {
        Kind::Instruction(instruction) => {
            format!("{}{}", item.addr, if instruction.is_speculative() { "?" } else { "" })
        }
        Kind::Event(event) => event.to_string(),
        Kind::Error(problem) => problem.to_string(),
        _ => unreachable!(),
    }
}

pub fn lines(recording: &Recording, vcpu: u32) -> String {
    Vec::from_iter(items(recording, vcpu).iter().map(line)).join(", ")
}
