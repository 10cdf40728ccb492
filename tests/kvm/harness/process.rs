//! A process that cannot hang a test or outlive it.

use std::env;
use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// Far longer than anything takes, in any rig.
const PATIENCE: Duration = Duration::from_secs(1200);

/// The program under test, with a pipe for its input.
pub fn guestflow() -> Command {
    let mut command = Command::new(env::var_os("GUESTFLOW_BIN").unwrap_or(env!("CARGO_BIN_EXE_guestflow").into()));
    // So that jumps in ring 0 are tested also on a host that emulates it.
    command.stdin(Stdio::piped()).env_remove("RUST_LOG").env("GUESTFLOW_SLOW_JUMPS", "1");
    command
}

/// Polls until `ready` holds.
#[track_caller]
pub fn wait_until(what: &str, mut ready: impl FnMut() -> bool) {
    let start = Instant::now();
    while !ready() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}

pub struct Process {
    pub child: Child,
    streams: TempDir,
}

/// What a finished process left.
pub struct Output {
    /// The exit code, or the negated number of the signal that killed it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    /// The most resident memory seen while waiting for it, in bytes.
    pub peak_memory: u64,
    /// The same without mapped files, the program itself and the guest's RAM among them.
    pub peak_heap: u64,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self::start_with(command, |_| {})
    }

    /// Starts `command` after `adjust` has had the last word on it.
    pub fn start_with(command: &mut Command, adjust: impl FnOnce(&mut Command)) -> Self {
        let streams = TempDir::new().unwrap();
        let stream = |name| File::create(streams.path().join(name)).unwrap();
        adjust(command.stdout(stream("stdout")).stderr(stream("stderr")));
        Self { child: command.spawn().unwrap(), streams }
    }

    /// Sends serial input. A process that has already ended is left for `finish` to explain.
    pub fn send(&mut self, input: &[u8]) {
        if let Some(stdin) = &mut self.child.stdin {
            stdin.write_all(input).ok();
        }
    }

    pub fn signal(&self, signal: i32) {
        #[expect(unsafe_code)]
        // SAFETY: `kill` takes no pointers, and the child has not been reaped, so the id is still its own.
        let result = unsafe { libc::kill(self.child.id() as i32, signal) };
        assert_eq!(result, 0);
    }

    /// Waits until it has printed `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        let has_printed =
            |process: &Self| ["stdout", "stderr"].iter().any(|stream| process.read(stream).contains(text));
        wait_until(text, || self.child.try_wait().unwrap().is_some() || has_printed(self));
        assert!(self.child.try_wait().unwrap().is_none(), "it ended early:\n{}", self.read("stderr"));
    }

    #[track_caller]
    pub fn finish(mut self) -> Output {
        let (mut peak_memory, mut peak_heap) = (0, 0);
        wait_until("guestflow ends", || {
            peak_memory = peak_memory.max(self.memory("VmHWM:").unwrap_or(0));
            peak_heap = peak_heap.max(self.memory("RssAnon:").unwrap_or(0));
            self.child.try_wait().unwrap().is_some()
        });
        let status = self.child.wait().unwrap();
        let code = status.code().unwrap_or_else(|| -status.signal().unwrap());
        let output = Output { code, stdout: self.read("stdout"), stderr: self.read("stderr"), peak_memory, peak_heap };
        assert!(!output.stderr.contains("panicked"), "{output}");
        output
    }

    fn read(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.streams.path().join(stream)).unwrap()).into()
    }

    // Not `wait4`: its figure includes this process's own memory from before the `exec`.
    fn memory(&self, key: &str) -> Option<u64> {
        // `spawn` can return while the child still has this process's address space.
        fs::read_link(format!("/proc/{}/exe", self.child.id())).ok().filter(|it| *it != env::current_exe().unwrap())?;
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).ok()?;
        Some(status.split_once(key)?.1.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit code {}\n--- stdout\n{:.2000}\n--- stderr\n{:.6000}", self.code, self.stdout, self.stderr)
    }
}
