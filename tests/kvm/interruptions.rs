//! Runs that are cut short from outside keep their records.

#![expect(unsafe_code, reason = "terminals and resource limits have no safe interface in std")]

use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::ptr::{null, null_mut};
use std::time::Duration;

use rustix::termios::{LocalModes, tcgetattr};

use crate::harness::Ring::Ring3;
use crate::harness::{Guest, Process, Run, Trial, assert_contains, built, guestflow, scaled, wait_until};

pub fn tests() -> Vec<Trial> {
    tests![
        a_kill_keeps_all_that_is_older_than_a_second,
        a_kill_keeps_the_newest_under_max_records,
        a_kill_at_any_moment_leaves_a_gapless_recording,
        a_signal_completes_the_recording["SIGINT", "SIGTERM"],
        the_terminal_is_restored["SIGINT", "SIGTERM", "crash", "timeout"],
        a_full_disk_stops_the_run,
        a_runs_output_is_refused_to_others,
    ]
}

/// Calls `bump` with 1 to 100, prints "waiting", and counts on after a byte of input.
fn counter() -> Guest {
    Guest::plain("counts_up", Ring3).probe("at = 'bump', capture = ['rsi']")
}

/// Sends `signal` once `delay` has passed since the first hundred hits.
fn interrupt(guest: Guest, delay: Duration, signal: i32) -> Run {
    let (mut process, folder) = guest.start();
    process.wait_for("waiting");
    std::thread::sleep(delay);
    process.signal(signal);
    Run::finish(process, folder)
}

fn kill(guest: Guest, delay: Duration) -> Run {
    let run = interrupt(guest, delay, libc::SIGKILL);
    assert_eq!((run.code, &run.info["complete"]), (-libc::SIGKILL, &false.into()));
    run
}

/// The steps that were recorded, after asserting that there are some and that they count up from 1 without a gap.
#[track_caller]
fn gapless_steps(run: &Run) -> u64 {
    let steps = run.ints("bump", "rsi");
    assert!(!steps.is_empty(), "the recording is empty");
    assert!(steps.iter().copied().eq(1..=steps.len() as u64), "the records have a gap");
    steps.len() as u64
}

fn a_kill_keeps_all_that_is_older_than_a_second() {
    let run = kill(counter(), Duration::from_secs(1));
    assert_eq!(gapless_steps(&run), 100);
    assert_contains(&run.ask(&["info", "trace.gflow"]), &["no, the file is incomplete"]);
}

fn a_kill_keeps_the_newest_under_max_records() {
    let run = kill(counter().config("[trace]\nmax_records = 10"), Duration::from_secs(1));
    assert_eq!(run.ints("bump", "rsi"), Vec::from_iter(91..=100));
    assert_eq!(run.account("bump", ["hits", "evicted"]), [100, 90]);
}

fn a_kill_at_any_moment_leaves_a_gapless_recording() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1 + scaled(8) {
        let (mut process, folder) = counter().start();
        process.wait_for("waiting");
        let written =
            || guestflow::Recording::open(folder.path().join("trace.gflow")).map_or(0, |it| it.record_count());
        wait_until("the first records are in the file", || written() == 100);
        process.send(b"g");
        std::thread::sleep(Duration::from_millis(random.u64(..700)));
        let at_least = written();
        process.signal(libc::SIGKILL);
        assert!(gapless_steps(&Run::finish(process, folder)) >= at_least.max(100));
    }
}

fn signal_named(name: &str) -> i32 {
    if name == "SIGINT" { libc::SIGINT } else { libc::SIGTERM }
}

fn a_signal_completes_the_recording(name: &str) {
    let run = interrupt(counter().input("g"), Duration::from_millis(50), signal_named(name));
    run.assert_end("interrupted", 128 + signal_named(name));
    let steps = gapless_steps(&run);
    assert!(steps >= 100);
    assert_eq!(run.account("bump", ["hits"]), [steps]);
    assert_contains(&run.stderr, &["bump"]);
}

/// The keyboard's end and the program's end of a new terminal.
fn open_terminal() -> (OwnedFd, OwnedFd) {
    let (mut keyboard, mut terminal) = (0, 0);
    // SAFETY: both pointers are to live integers, and the other arguments may be null.
    assert_eq!(unsafe { libc::openpty(&mut keyboard, &mut terminal, null_mut(), null(), null()) }, 0);
    // SAFETY: `openpty` has just opened both, and nothing else owns them.
    unsafe { (OwnedFd::from_raw_fd(keyboard), OwnedFd::from_raw_fd(terminal)) }
}

fn the_terminal_is_restored(ending: &str) {
    let (keyboard, terminal) = open_terminal();
    let modes = || {
        let modes = tcgetattr(&terminal).unwrap();
        (modes.local_modes, modes.input_modes, modes.output_modes)
    };
    let original = modes();

    let guest = Guest::plain("ends", Ring3).timeout(if ending == "timeout" { "3s" } else { "60s" });
    let (mut process, folder) = guest.start_with(|command| {
        let own = terminal.try_clone().unwrap();
        let adopt_terminal = move || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(&own)?)
        };
        // SAFETY: the closure makes two system calls and allocates nothing.
        unsafe { command.stdin(terminal.try_clone().unwrap()).pre_exec(adopt_terminal) };
    });
    process.wait_for("ready");
    wait_until("keys go straight to the guest", || !modes().0.contains(LocalModes::ICANON));
    let code = match ending {
        "timeout" => 124,
        "crash" => rustix::io::write(&keyboard, b"u").map(|_| 134).unwrap(),
        signal => {
            process.signal(signal_named(signal));
            128 + signal_named(signal)
        }
    };
    assert_eq!(Run::finish(process, folder).code, code);
    assert_eq!(modes(), original);
}

fn a_full_disk_stops_the_run() {
    let room = Some((8 + scaled(500)) << 10);
    let limit = rustix::process::Rlimit { current: room, maximum: room };
    let (process, folder) = counter().input("g").timeout("300s").start_with(|command| {
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(move || Ok(rustix::process::setrlimit(rustix::process::Resource::Fsize, limit)?)) };
    });
    let run = Run::finish(process, folder);
    assert_eq!(run.code, 125, "{}", *run);
    assert_contains(&run.stderr, &["trace.gflow", "too large"]);
    assert_eq!(run.info["complete"], false);
    gapless_steps(&run);
}

fn a_runs_output_is_refused_to_others() {
    let (mut process, folder) = counter().start();
    process.wait_for("waiting");
    let (image, recording) = (built("counts_up"), folder.path().join("old.gflow"));
    std::fs::write(&recording, include_bytes!("../golden/v1.gflow")).unwrap();
    for (command, input) in [("run", image), ("export", recording)] {
        let mut other = guestflow();
        let other =
            Process::start(other.current_dir(&folder).arg(command).arg(input).args(["-o", "trace.gflow"])).finish();
        assert_eq!(other.code, 125, "{other}");
        assert_contains(&other.stderr, &["trace.gflow", "another run"]);
    }
    process.signal(libc::SIGINT);
    assert_eq!(gapless_steps(&Run::finish(process, folder)), 100);
}
