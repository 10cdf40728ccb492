//! Core files, as GDB reads them.

use std::os::unix::fs::MetadataExt;

use crate::debugger::{GUEST, probed};
use crate::harness::Ring::Ring3;
use crate::harness::{Debuggee, Guest, Process, Trial, assert_contains, built, gdb, guestflow, installed, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        a_crash_leaves_a_core_with_the_guests_own_bytes,
        a_core_has_the_virtual_addresses_of_its_kernel["multiboot_info", "high_half"],
        ctl_takes_a_core_of_a_running_or_paused_guest,
    ]
}

fn a_crash_leaves_a_core_with_the_guests_own_bytes() {
    installed(&["gdb"]);
    let guest = Guest::plain("ends", Ring3).input("u").probe("at = '*'").flag("--memory", "8G");
    let run = guest.flag("--core", "core").run();
    run.assert_end("crash", 134);
    let file = run.folder.path().join("core").metadata().unwrap();
    assert!(file.len() > 8 << 30 && file.blocks() * 512 < 1 << 20, "{file:?}");
    assert!(run.peak_memory < 1 << 30);
    // GDB would fall back on the image for code that the core lacks, so that is read before the image is known.
    let dump = |name| format!("dump memory {name} {:#x} {:#x}", symbol("ends", "bump"), symbol("ends", "bump") + 5);
    let script = format!(
        "{}\nfile\ncore-file core\n{}\nfile {}\ncore-file core\nbacktrace\nprint/x $rbx",
        dump("of-image"),
        dump("of-core"),
        built("ends").display()
    );
    let output = gdb(&run, &built("ends"), &script);
    assert_contains(&output, &["signal SIGILL", "in invalid_opcode ()", "in entry () at", "$1 = 0x1234abcd"]);
    let [of_image, of_core] = ["of-image", "of-core"].map(|name| std::fs::read(run.folder.path().join(name)).unwrap());
    assert_eq!(of_core, of_image);

    let run = Guest::plain("ends", Ring3).input("r").flag("--core", "core").run();
    assert!(run.code == 0 && !run.folder.path().join("core").exists());
}

fn a_core_has_the_virtual_addresses_of_its_kernel(kernel: &str) {
    let debuggee = Debuggee::start(Guest::new(kernel));
    let script = "break *report\ncontinue\nbacktrace\nmonitor core core\ndelete\ncontinue";
    let live = debuggee.gdb(Some(&built(kernel)), script);
    let dead = gdb(&debuggee.finish(), &built(kernel), "core-file core\necho --\\n\nbacktrace");
    let frames = |text: &str| Vec::from_iter(text.lines().filter(|line| line.starts_with('#')).map(String::from));
    assert_contains(&live, &["#0  report (name=", "\n#1  0x"]);
    assert_eq!(frames(dead.split_once("--").unwrap().1), frames(&live));
}

fn ctl_takes_a_core_of_a_running_or_paused_guest() {
    installed(&["gdb"]);
    let debuggee = Debuggee::start(probed(Ring3).cpus(2).flag("--control", "ctl.sock"));
    let ctl = |words: &[&str]| {
        let answer =
            Process::start(guestflow().current_dir(&debuggee.folder).args(["ctl", "ctl.sock"]).args(words)).finish();
        (answer.code, answer.stdout + &answer.stderr)
    };
    let mut remote = debuggee.remote();
    remote.set_word(symbol(GUEST, "rounds"), u64::MAX);
    remote.tell(format!("Z2,{:x},8", symbol(GUEST, "calls")));
    remote.ask("c");
    remote.monitor("disable trace");
    drop(remote);
    for words in [&["core", "running"][..], &["pause"], &["core", "paused"]] {
        assert_eq!(ctl(words).0, 0);
    }
    assert_contains(&ctl(&["status"]).1, &["is paused"]);
    assert_contains(&ctl(&["core", "trace.gflow"]).1, &["another run"]);
    assert_contains(&ctl(&["core", built(GUEST).to_str().unwrap()]).1, &["would overwrite the input"]);
    ctl(&["stop"]);
    let run = debuggee.finish();
    for core in ["running", "paused"] {
        let output =
            gdb(&run, &built(GUEST), &format!("core-file {core}\nthread apply all backtrace\nprint calls[0] > 0"));
        assert_contains(&output, &["entry (cpu=0, cpus=2)", "entry (cpu=1, cpus=2)", "$1 = 1"]);
    }
}
