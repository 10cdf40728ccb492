//! A `guestflow run` command, put together piece by piece.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::{MECHANISM, Process, Ring, Run, built, guestflow, rig, skip_unless};

/// The exit code of a guest that finds the CPU lacking.
const SKIPPED: i32 = 77;

#[derive(Clone)]
pub struct Guest {
    image: PathBuf,
    args: Vec<std::ffi::OsString>,
    command: Vec<String>,
    probes: Vec<String>,
    config: String,
    input: Vec<u8>,
    timeout: &'static str,
}

impl Guest {
    /// A built guest by name, or any image by its absolute path.
    pub fn new(name: &str) -> Self {
        Self {
            image: built(name),
            args: vec![],
            command: vec![],
            probes: vec![],
            config: String::new(),
            input: vec![],
            timeout: "60s",
        }
    }

    /// An image whose name has no extension.
    pub fn image(image: PathBuf) -> Self {
        Self { image, ..Self::new("") }
    }

    /// A guest of guest-tests/plain, which guestflow starts in `ring`.
    pub fn plain(name: &str, ring: Ring) -> Self {
        Self::new(name).flag("--ring", (ring as u8).to_string())
    }

    /// A guest of guest-tests/kernel, which takes its scenario to `ring` by itself.
    pub fn kernel(name: &str, ring: Ring) -> Self {
        Self::new(name).input([b'0' + ring as u8])
    }

    pub fn flag(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.args.extend([name.into(), value.as_ref().into()]);
        self
    }

    /// The host command for Linux to run.
    pub fn command(self, words: &[&str]) -> Self {
        Self { command: words.iter().map(|word| word.to_string()).collect(), ..self }
    }

    pub fn cpus(self, cpus: u64) -> Self {
        self.flag("--cpus", cpus.to_string())
    }

    pub fn timeout(self, timeout: &'static str) -> Self {
        Self { timeout, ..self }
    }

    /// Adds serial input.
    pub fn input(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.input.extend(bytes.as_ref());
        self
    }

    /// Adds a probe, given as the inside of an inline TOML table.
    pub fn probe(mut self, keys: impl Into<String>) -> Self {
        self.probes.push(keys.into());
        self
    }

    /// Adds a probe with `when = "both"` for each of `sites`, named after it.
    pub fn around(self, sites: &[&str], captures: &[&str]) -> Self {
        sites
            .iter()
            .fold(self, |guest, site| guest.probe(format!("at = '{site}', when = 'both', capture = {captures:?}")))
    }

    /// Adds text to the probe file.
    pub fn config(mut self, text: &str) -> Self {
        self.config += text;
        self
    }

    /// Starts the run in a folder of its own, after `adjust` has had the last word on the command.
    pub fn start_with(&self, adjust: impl FnOnce(&mut Command)) -> (Process, TempDir) {
        let folder = TempDir::new().unwrap();
        let tables = String::from_iter(self.probes.iter().map(|keys| format!("  {{ {keys} }},\n")));
        let probes = if tables.is_empty() { tables } else { format!("probe = [\n{tables}]\n") };
        fs::write(folder.path().join("probes.toml"), probes + &self.config).unwrap();

        let mut command = guestflow();
        if let Some(rig) = rig() {
            // A rig has no standard input.
            fs::write(folder.path().join("input"), &self.input).unwrap();
            let program = std::mem::replace(&mut command, Command::new(rig));
            command.args(["sh", "-c", "exec \"$@\" <input", "sh"]).arg(program.get_program());
        }
        command
            .env("RUST_LOG", "warn,guestflow::hits=debug")
            .current_dir(&folder)
            .arg("run")
            .arg(&self.image)
            .args(&self.args);
        if let Some(mechanism) = MECHANISM.get().filter(|_| !self.probes.iter().any(|keys| keys.contains("mechanism")))
        {
            command.args(["--mechanism", mechanism]);
        }
        command.args(["-c", "probes.toml", "--timeout", self.timeout]);
        if !self.command.is_empty() {
            command.arg("--").args(&self.command);
        }
        let mut process = Process::start_with(&mut command, adjust);
        process.send(&self.input);
        if !self.command.is_empty() {
            drop(process.child.stdin.take());
        }
        (process, folder)
    }

    pub fn start(&self) -> (Process, TempDir) {
        self.start_with(|_| {})
    }

    /// Runs to the end, whatever that is.
    #[track_caller]
    pub fn run(&self) -> Run {
        let (process, folder) = self.start();
        Run::finish(process, folder)
    }

    /// Runs a guest that checks itself and exits with 0.
    #[track_caller]
    pub fn passes(&self) -> Run {
        let run = self.run();
        skip_unless(run.code != SKIPPED, &run.stdout);
        run.assert_end("exit", 0);
        run
    }

    /// As `passes`, and the guest prints the same as it does without probes.
    #[track_caller]
    pub fn passes_unchanged(&self) -> Run {
        let unprobed = self.unprobed().passes();
        let run = self.passes();
        assert_eq!(run.stdout, unprobed.stdout, "the probes changed the guest's output");
        run
    }

    pub fn unprobed(&self) -> Self {
        Self { probes: vec![], config: String::new(), ..self.clone() }
    }
}
