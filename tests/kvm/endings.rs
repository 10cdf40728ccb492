//! Each way for a guest to end gives its exit code, an explanation and a complete recording.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Process, Run, Trial, assert_contains, guestflow, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        the_exit_port_gives_the_exit_code[0, 42, 255],
        returning_halts[Ring0, Ring3],
        halting_with_interrupts_off_ends_the_run,
        a_busy_guest_times_out[Ring0, Ring3],
        an_invalid_opcode_gives_a_crash_report[Ring0, Ring3],
        a_page_fault_names_its_address[Ring0, Ring3],
        a_division_by_zero_is_named[Ring0, Ring3],
        a_crash_at_a_probed_site_shows_the_guests_instruction[Ring0, Ring3],
        a_triple_fault_is_named,
        an_instruction_that_the_host_cannot_run_is_named,
        a_report_into_a_closed_pipe_ends_quietly,
        a_run_into_a_closed_pipe_keeps_its_recording,
        output_that_cannot_be_written_fails_the_command,
    ]
}

fn ending(ring: Ring, choice: &str) -> Guest {
    Guest::plain("ends", ring).input(choice).probe("at = 'bump', capture = ['rsi']")
}

#[track_caller]
fn assert_ends(guest: Guest, reason: &str, code: i32) -> Run {
    let run = guest.run();
    run.assert_end(reason, code);
    assert_eq!(run.stdout, "ready\n", "standard output is the guest's alone");
    assert_eq!(run.ints("bump", "rsi"), [1, 2, 3]);
    assert_contains(&run.stderr, &["bump"]);
    run
}

/// The crash report, in lower case.
#[track_caller]
fn crash_report(guest: Guest) -> String {
    assert_ends(guest, "crash", 134).stderr.to_lowercase()
}

fn the_exit_port_gives_the_exit_code(code: u8) {
    assert_ends(ending(Ring3, "x").input([code]), "exit", code.into());
}

fn returning_halts(ring: Ring) {
    assert_ends(ending(ring, "r"), "halted", 0);
}

fn halting_with_interrupts_off_ends_the_run() {
    assert_ends(ending(Ring0, "h"), "halted", 0);
}

fn a_busy_guest_times_out(ring: Ring) {
    assert_ends(ending(ring, "j").timeout("2s"), "timeout", 124);
}

fn an_invalid_opcode_gives_a_crash_report(ring: Ring) {
    let rip = format!("{:x}", symbol("ends", "invalid_opcode") + 5);
    let parts = ["invalid opcode", "invalid_opcode+0x5", &rip, "ud2", "rbx", "1234abcd", "rsi=0x3"];
    assert_contains(&crash_report(ending(ring, "u")), &parts);
}

fn a_page_fault_names_its_address(ring: Ring) {
    assert_contains(&crash_report(ending(ring, "p")), &["page fault", "wild_load", "7654321000"]);
}

fn a_division_by_zero_is_named(ring: Ring) {
    assert_contains(&crash_report(ending(ring, "d")), &["#de", "divide_by_zero+0x2", "div ecx"]);
}

fn a_crash_at_a_probed_site_shows_the_guests_instruction(ring: Ring) {
    let run = assert_ends(ending(ring, "u").around(&["invalid_opcode+5"], &[]), "crash", 134);
    assert_contains(&run.stderr, &["invalid_opcode+0x5", "ud2"]);
    assert_eq!(run.phases("invalid_opcode+5"), ["before"]);
}

fn a_triple_fault_is_named() {
    assert_contains(&crash_report(ending(Ring0, "t")), &["triple fault"]);
}

fn an_instruction_that_the_host_cannot_run_is_named() {
    assert_contains(&crash_report(ending(Ring0, "c")), &["cannot run", "popcnt", "count_device_bits+0x5"]);
}

/// Does what `| head -1` does.
fn read_one_line(process: &mut Process) -> String {
    BufReader::new(process.child.stdout.take().unwrap()).lines().next().unwrap().unwrap()
}

fn a_report_into_a_closed_pipe_ends_quietly() {
    // Wide records, so that at any scale the report is more than a pipe holds.
    let run = Guest::plain("shared_site", Ring3).probe("at = 'bump', capture = ['bytes(bump, 1024)']").passes();
    let mut report = guestflow();
    report.current_dir(&run.folder).args(["report", "trace.gflow", "--format", "jsonl"]);
    let mut process = Process::start_with(&mut report, |command| _ = command.stdout(Stdio::piped()));
    assert_contains(&read_one_line(&mut process), &[r#""seq":1,"#]);
    let output = process.finish();
    assert_eq!((output.code, output.stderr.as_str()), (0, ""));
}

fn a_run_into_a_closed_pipe_keeps_its_recording() {
    let (mut process, folder) =
        ending(Ring3, "f").timeout("3s").start_with(|command| _ = command.stdout(Stdio::piped()));
    assert_eq!(read_one_line(&mut process), "ready");
    let run = Run::finish(process, folder);
    assert_eq!(run.info["complete"], true);
    assert_ne!(run.info["end"]["reason"], "error", "{}", run.stderr);
    assert_eq!(run.ints("bump", "rsi")[..3], [1, 2, 3]);
}

fn output_that_cannot_be_written_fails_the_command() {
    let full = std::fs::File::create("/dev/full").unwrap();
    let (process, folder) = ending(Ring3, "r").start_with(|command| _ = command.stdout(full));
    let run = Run::finish(process, folder);
    assert_eq!((run.code, &run.info["complete"]), (125, &true.into()));
    assert_contains(&run.stderr, &["cannot write standard output: No space left"]);
    assert_eq!(run.ints("bump", "rsi"), [1, 2, 3]);
}
