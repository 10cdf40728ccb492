//! Other people's decoders: libipt, perf and LLDB. Each gives the addresses of the instructions that it finds.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The standard output of `command`, which must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

pub fn is_installed(program: &str) -> bool {
    Command::new(program).arg("--version").output().is_ok_and(|output| output.status.success())
}

/// The program in libipt.c, if libipt is there to build it with.
pub static LIBIPT: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    Path::new("/usr/include/intel-pt.h").exists().then(|| {
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(concat!("libipt-", env!("CARGO_CRATE_NAME")));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/branch_traces/libipt.c");
        output(Command::new("gcc").args(["-O2", "-Wall", source, "-lipt", "-o"]).arg(&program));
        program
    })
});

pub fn libipt() -> Command {
    Command::new(LIBIPT.as_ref().expect("libipt-dev is not installed"))
}

pub fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
}

/// libipt's lines for the packets in `trace`, with the code of an ELF file.
pub fn libipt_with_elf(trace: &Path, elf: &Path) -> String {
    let mut command = libipt();
    command.arg("flow").arg(trace).arg("0");
    for line in output(Command::new("readelf").arg("-lW").arg(elf)).lines() {
        if let ["LOAD", offset, addr, _, size, ..] = Vec::from_iter(line.split_whitespace())[..]
            && hex(size) != Some(0)
        {
            command.arg(elf).args([offset, size, addr]);
        }
    }
    output(&mut command)
}

/// What `perf script` finds in each thread, in the order of their ids. It must find no error but an overflow.
pub fn perf_script(data: &Path) -> Vec<Vec<u64>> {
    let mut threads = std::collections::BTreeMap::<u64, Vec<u64>>::new();
    for line in output(Command::new("perf").args(["script", "--itrace=i1ie", "-F", "tid,ip", "-i"]).arg(data)).lines() {
        if line.contains("Overflow packet") {
            continue;
        }
        let parsed = line.trim().split_once(' ').and_then(|(tid, ip)| tid.parse().ok().zip(hex(ip)));
        let (tid, ip) = parsed.unwrap_or_else(|| panic!("perf says: {line}"));
        threads.entry(tid).or_default().push(ip);
    }
    threads.into_values().collect()
}

/// What LLDB finds in the thread with this number, from 1, of a bundle's last process.
pub fn lldb(bundle: &Path, thread: usize) -> Vec<u64> {
    let load = format!("trace load {}", bundle.join("trace.json").display());
    let dump = format!("thread trace dump instructions {thread} --forwards --raw --all");
    let text = output(Command::new("lldb-22").args(["-b", "-o", &load, "-o", &dump]));
    assert_eq!(text.lines().find(|line| line.contains("(error)") && !line.ends_with("overflow")), None);
    text.lines()
        .filter_map(|line| line.split_once(": ").filter(|(id, _)| id.trim().parse::<u64>().is_ok()))
        .filter_map(|(_, addr)| hex(addr))
        .collect()
}

/// Asserts that two long sequences are equal, and shows only where they part.
#[track_caller]
pub fn assert_same<T: PartialEq + std::fmt::Debug>(found: &[T], expected: &[T], what: &str) {
    let same = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
    let around = |all: &[T]| format!("{:x?} of {}", &all[same.saturating_sub(6)..all.len().min(same + 4)], all.len());
    assert!(found == expected, "{what} differs at {same}:\n   found {}\nexpected {}", around(found), around(expected));
}
