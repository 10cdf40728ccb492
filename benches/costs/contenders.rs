//! One run of each contender. Each is checked to have seen every hit, and gives its seconds.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use guestflow::Recording;

use crate::measure::{lines_with, run};
use crate::shop::{Guest, SOURCES, Shop};

pub const TWO_REGISTERS: &str = "capture = ['rdi', 'rsi']";
const NEVER: &str = "$rdi == 0 && $rsi > 4096";

/// A run of guestflow, with at most one probe: on `work`, unless its keys start with `watch` or `event`.
#[derive(Clone, Copy)]
pub struct Trace<'a> {
    pub shop: &'a Shop,
    pub guest: &'a Guest,
    pub ring: &'a str,
    pub cpus: u64,
    /// Further ones, which make no calls.
    pub idle_cpus: u64,
}

fn has_site(keys: &str) -> bool {
    !keys.starts_with("watch") && !keys.starts_with("event")
}

impl<'a> Trace<'a> {
    pub fn new(shop: &'a Shop, guest: &'a Guest, ring: &'a str) -> Self {
        Self { shop, guest, ring, cpus: 1, idle_cpus: 0 }
    }

    pub fn command(self, keys: Option<&str>) -> Command {
        let site = |keys| if has_site(keys) { "at = 'work*'," } else { "" };
        let probes = keys.map(|keys| format!("probe = [{{ {} {keys} }}]", site(keys))).unwrap_or_default();
        fs::write(self.shop.path("probes.toml"), probes).unwrap();
        // Freeing the last run's file is not this run's cost.
        let _ = fs::remove_file(self.shop.path("trace.gflow"));
        let cpus = (self.cpus + self.idle_cpus).to_string();
        let mut command = self.shop.guestflow(&["run", "-c", "probes.toml", "--ring", self.ring, "--cpus", &cpus]);
        command.arg(&self.guest.elf);
        command
    }

    pub fn unprobed(self) -> f64 {
        run(&mut self.command(None)).seconds
    }

    /// `hits` is how many each call makes.
    pub fn probed(self, keys: &str, hits: u64) -> f64 {
        let seconds = run(&mut self.command(Some(keys))).seconds;
        let recording = Recording::open(self.shop.path("trace.gflow")).unwrap();
        let account = &recording.accounts()[0];
        // The guest ends with an `out`.
        let expected = hits * self.cpus * self.guest.calls + u64::from(keys.contains("'io'"));
        assert_eq!([account.hits, account.dropped, account.evicted], [expected, 0, 0]);
        assert!(
            !has_site(keys) || keys.contains(&format!("'{}'", account.mechanism)),
            "{keys} got a {}",
            account.mechanism
        );
        seconds
    }

    /// The seconds until it prints a record.
    pub fn first_record(self, keys: &str) -> f64 {
        let mut command = self.command(Some(keys));
        command.arg("--live");
        let (records, first) = lines_with(command, "rdi=", Instant::now());
        assert_eq!(records, self.guest.calls);
        first.unwrap()
    }

    /// The seconds that the probe adds to each call.
    pub fn cost(self, keys: &str, hits: u64) -> f64 {
        (self.probed(keys, hits) - self.unprobed()) / (self.cpus * self.guest.calls) as f64
    }
}

/// Runs `command`, a VMM, and counts its exits from outside.
pub fn exits(shop: &Shop, command: &mut Command) -> f64 {
    let stdout = run(command.env("LD_PRELOAD", shop.path("count_exits.so"))).stdout;
    stdout.lines().last().unwrap().parse().unwrap()
}

/// The seconds of `uftrace record`, and how many calls it has recorded.
pub fn uftrace(shop: &Shop, arguments: &str) -> (f64, u64) {
    let _ = fs::remove_dir_all(shop.path("uftrace.data"));
    let seconds = run(shop.command("uftrace", &["record", "--no-event"]).args(arguments.split_whitespace())).seconds;
    let report = shop.run("uftrace", &["report", "-f", "call"]);
    (seconds, report.lines().filter_map(|line| line.split_whitespace().next()?.parse::<u64>().ok()).sum())
}

/// The seconds in which DuckDB answers `query`, without those of its start, and the last number of its answer.
pub fn duckdb(shop: &Shop, query: &str) -> (f64, u64) {
    let answer = shop.run("python3", &[&format!("{SOURCES}/query.py"), query]);
    let (seconds, number) = answer.trim().split_once(' ').unwrap();
    (seconds.parse().unwrap(), number.parse().unwrap())
}

pub fn floor(shop: &Shop, guest: &Guest, ring: &str, exits: u64) -> f64 {
    shop.run("objcopy", &["-O", "binary", guest.elf.to_str().unwrap(), "flat"]);
    let finished = run(&mut shop.command("./floor", &["flat", &guest.entry.to_string(), ring]));
    assert_eq!(finished.stdout.trim(), exits.to_string());
    finished.seconds
}

/// The seconds from QEMU's start.
pub struct Debugged {
    pub first_record: Option<f64>,
    pub end: f64,
}

/// `accelerator` is `kvm` or `tcg`.
pub fn qemu_and_gdb(shop: &Shop, guest: &Guest, accelerator: &str, is_probed: bool) -> Debugged {
    let stop = if accelerator == "kvm" { "hbreak *work" } else { "break *work" };
    debug(shop, guest, accelerator, is_probed.then_some((stop, guest.calls)))
}

/// Under TCG, since debug registers do not watch on every KVM. GDB passes over the first store, which changes nothing.
pub fn qemu_and_gdb_watch(shop: &Shop, guest: &Guest, is_probed: bool) -> f64 {
    debug(shop, guest, "tcg", is_probed.then_some(("watch *(long *)&watched", guest.calls - 1))).end
}

/// The seconds of a run with a breakpoint whose condition is never true, or with none.
pub fn qemu_and_gdb_condition(shop: &Shop, guest: &Guest, accelerator: &str, is_probed: bool) -> f64 {
    let stop = format!("{}break *work if {NEVER}", if accelerator == "kvm" { "h" } else { "" });
    debug(shop, guest, accelerator, is_probed.then_some((&stop, 0))).end
}

/// The same under guestflow's own stub.
pub fn stub_and_gdb(trace: Trace<'_>, is_probed: bool) -> f64 {
    let Trace { shop, guest, .. } = trace;
    let stop = format!("break *work if {NEVER}");
    write_script(shop, is_probed.then_some(&stop));
    let mut vmm = trace.command(None);
    let (status, debugged) = attach(shop, guest, vmm.args(["--gdb", "socket"]).stdin(Stdio::null()), 0);
    assert_eq!(status, Some(0));
    debugged.end
}

/// `stop` is GDB's command, and how often it is to fire.
fn debug(shop: &Shop, guest: &Guest, accelerator: &str, stop: Option<(&str, u64)>) -> Debugged {
    let elf = guest.elf.to_str().unwrap();
    shop.run("gcc", &["-c", &format!("-DENTRY={}", guest.entry), &format!("{SOURCES}/firmware.S")]);
    shop.run("objcopy", &["-O", "binary", "-j", ".text", "firmware.o", "firmware"]);
    write_script(shop, stop.map(|(stop, _)| stop));
    let options = format!(
        "-nodefaults -display none -M microvm -m 16 -accel {accelerator} -cpu max -bios firmware -S \
         -device isa-debug-exit,iobase=0xf4 -gdb unix:socket,server,nowait -device"
    );
    let mut qemu = shop.command("qemu-system-x86_64", &Vec::from_iter(options.split_whitespace()));
    let (status, debugged) =
        attach(shop, guest, qemu.arg(format!("loader,file={elf}")), stop.map_or(0, |(_, hits)| hits));
    assert_eq!(status, Some(1));
    debugged
}

fn write_script(shop: &Shop, stop: Option<&str>) {
    let probe =
        stop.map(|stop| format!("{stop}\ncommands\nsilent\nprintf \"hit %lx %lx\\n\", $rdi, $rsi\ncontinue\nend\n"));
    let tuning = "set pagination off\nset breakpoint always-inserted on\nset trust-readonly-sections on\n";
    let script = format!("{tuning}target remote socket\n{}continue\n", probe.unwrap_or_default());
    fs::write(shop.path("script"), script).unwrap();
}

/// Starts `vmm`, and runs GDB's script against it, which is to stop `hits` times. Gives the VMM's exit status too.
fn attach(shop: &Shop, guest: &Guest, vmm: &mut Command, hits: u64) -> (Option<i32>, Debugged) {
    let _ = fs::remove_file(shop.path("socket"));
    let started = Instant::now();
    let mut vmm = vmm.stderr(Stdio::null()).spawn().unwrap();
    while !shop.path("socket").exists() && vmm.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
    // GDB takes the end of QEMU's guest for a lost connection, and fails.
    let gdb = shop.command("gdb", &["-nx", "-batch", "-x", "script", guest.elf.to_str().unwrap()]);
    let (stops, first_record) = lines_with(gdb, "hit ", started);
    let (status, end) = (vmm.wait().unwrap(), started.elapsed().as_secs_f64());
    assert_eq!(stops, hits);
    (status.code(), Debugged { first_record, end })
}
