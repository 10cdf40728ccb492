//! A run that waits for a debugger, and three of them: GDB, LLDB, and packets written by hand.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use super::{Guest, Process, Run, rig, skip_unless};

/// The first of these programs that this machine has.
pub fn installed<'a>(names: &[&'a str]) -> &'a str {
    let folders = Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH").unwrap()));
    let found = names.iter().find(|name| folders.iter().any(|folder| folder.join(name).exists()));
    skip_unless(found.is_some(), &format!("{} is not installed here", names[0]));
    found.unwrap()
}

fn start(command: &mut Command) -> Process {
    Process::start(command.stdin(Stdio::null()))
}

/// GDB, with the symbols of `file` if there is one. `script` has a command on each line, and ends at the first error.
fn start_gdb(file: Option<&Path>, script: &str, folder: &Path) -> Process {
    std::fs::write(folder.join("script.gdb"), format!("set remotetimeout 600\nset confirm off\n{script}\n")).unwrap();
    start(Command::new(installed(&["gdb"])).current_dir(folder).args(["-nx", "-batch", "-x", "script.gdb"]).args(file))
}

#[track_caller]
fn output_of(debugger: Process) -> String {
    let output = debugger.finish();
    assert_eq!(output.code, 0, "{}{}", output.stdout, output.stderr);
    output.stdout + &output.stderr
}

/// What GDB prints for `script`, in the folder of a finished `run`.
#[track_caller]
pub fn gdb(run: &Run, file: &Path, script: &str) -> String {
    output_of(start_gdb(Some(file), script, run.folder.path()))
}

pub struct Debuggee {
    pub process: Process,
    pub folder: TempDir,
}

impl Debuggee {
    pub fn start(guest: Guest) -> Self {
        let guest = guest.flag("--gdb", if rig().is_some() { "1234" } else { "gdb.sock" });
        let log = "warn,guestflow::hits=debug,guestflow::breakpoints=debug";
        let (mut process, folder) =
            guest.start_with(|command| _ = command.env("RIG_GDB", "gdb.sock").env("RUST_LOG", log));
        process.wait_for("waiting for a debugger");
        Self { process, folder }
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("gdb.sock")
    }

    pub fn start_gdb(&self, file: Option<&Path>, script: &str) -> Process {
        start_gdb(file, &format!("target remote gdb.sock\n{script}"), self.folder.path())
    }

    #[track_caller]
    pub fn gdb(&self, file: Option<&Path>, script: &str) -> String {
        output_of(self.start_gdb(file, script))
    }

    #[track_caller]
    pub fn lldb(&self, program: &str, file: Option<&Path>, script: &str) -> String {
        let connect = format!("process connect unix-connect://{}", self.socket().display());
        let first = ["settings set plugin.process.gdb-remote.packet-timeout 600", &connect];
        let commands = first.into_iter().chain(script.lines()).flat_map(|line| ["-o", line.trim()]);
        output_of(start(Command::new(program).args(["--no-lldbinit", "--batch"]).args(file).args(commands)))
    }

    /// Attaches with packets alone.
    pub fn remote(&self) -> Remote {
        let socket = UnixStream::connect(self.socket()).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(600))).unwrap();
        let mut remote = Remote { socket: BufReader::new(socket), console: String::new() };
        assert_eq!(remote.ask("QStartNoAckMode"), "OK");
        assert!(remote.ask("?").starts_with("T05"));
        remote
    }

    #[track_caller]
    pub fn finish(self) -> Run {
        Run::finish(self.process, self.folder)
    }
}

/// A debugger that knows the remote protocol from GDB's manual, for a 64-bit guest.
pub struct Remote {
    socket: BufReader<UnixStream>,
    /// What the stub has printed.
    pub console: String,
}

fn from_hex(digits: &str) -> Vec<u8> {
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).expect(digits)).collect()
}

impl Remote {
    pub fn send_raw(&mut self, bytes: &[u8]) {
        self.socket.get_mut().write_all(bytes).unwrap();
    }

    pub fn send(&mut self, packet: impl AsRef<[u8]>) {
        let sum = packet.as_ref().iter().fold(0_u8, |sum, byte| sum.wrapping_add(*byte));
        self.send_raw(&[b"$", packet.as_ref(), format!("#{sum:02x}").as_bytes()].concat());
    }

    /// The next packet that is no text for the console.
    #[track_caller]
    pub fn receive_bytes(&mut self) -> Vec<u8> {
        let (mut sent, mut body) = (Vec::new(), Vec::new());
        self.socket.skip_until(b'$').unwrap();
        self.socket.read_until(b'#', &mut sent).unwrap();
        self.socket.read_exact(&mut [0; 2]).expect("the stub has closed the connection");
        let mut sent = sent[..sent.len() - 1].iter().copied();
        while let Some(byte) = sent.next() {
            match byte {
                b'*' => body.extend(vec![body[body.len() - 1]; usize::from(sent.next().unwrap() - 29)]),
                b'}' => body.push(sent.next().unwrap() ^ 0x20),
                _ => body.push(byte),
            }
        }
        let Some(text) = body.strip_prefix(b"O").filter(|text| *text != b"K") else { return body };
        self.console += &String::from_utf8_lossy(&from_hex(str::from_utf8(text).unwrap()));
        self.receive_bytes()
    }

    #[track_caller]
    pub fn receive(&mut self) -> String {
        String::from_utf8_lossy(&self.receive_bytes()).into()
    }

    #[track_caller]
    pub fn ask(&mut self, packet: impl AsRef<[u8]>) -> String {
        self.send(packet);
        self.receive()
    }

    /// Sends a packet whose answer must be `OK`.
    #[track_caller]
    pub fn tell(&mut self, packet: impl AsRef<str>) {
        assert_eq!(self.ask(packet.as_ref()), "OK", "{}", packet.as_ref());
    }

    #[track_caller]
    pub fn monitor(&mut self, command: &str) {
        self.tell(format!("qRcmd,{}", super::hex(command.as_bytes())));
    }

    #[track_caller]
    pub fn read(&mut self, addr: u64, size: usize) -> Vec<u8> {
        from_hex(&self.ask(format!("m{addr:x},{size:x}")))
    }

    #[track_caller]
    pub fn word(&mut self, addr: u64) -> u64 {
        u64::from_le_bytes(self.read(addr, 8).try_into().unwrap())
    }

    #[track_caller]
    pub fn set_word(&mut self, addr: u64, value: u64) {
        self.tell(format!("M{addr:x},8:{:016x}", value.swap_bytes()));
    }

    /// One of rax, rbx, rcx, rdx, rsi, rdi, rbp, rsp, r8 to r15 and rip, by its place among them.
    #[track_caller]
    pub fn register(&mut self, number: usize) -> u64 {
        u64::from_le_bytes(from_hex(&self.ask(format!("p{number:x}"))).try_into().unwrap())
    }

    #[track_caller]
    pub fn pc(&mut self) -> u64 {
        self.register(16)
    }
}
