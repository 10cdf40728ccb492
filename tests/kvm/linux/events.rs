//! Watchpoints and events in Linux, against its own ftrace.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{assert_healthy, is_slow, lines, linux, of};
use crate::harness::{Run, Trial, assert_contains, number, skip_unless};

pub fn tests() -> Vec<Trial> {
    tests![agree_with_ftrace["cloud", "generic", "newest"]]
}

/// A task's id, its vCPU, and the words after the event's name.
fn logged<'a>(ftrace: &'a str, event: &str) -> Vec<(u64, u64, Vec<&'a str>)> {
    let parse = |line: &'a str| {
        let (head, rest) = line.split_once(&format!(" {event}: "))?;
        let (task, cpu) = head.split_once(" [")?;
        Some((task.trim().rsplit('-').next()?.parse().ok()?, cpu[..3].parse().ok()?, rest.split(' ').collect()))
    };
    ftrace.lines().filter_map(parse).collect()
}

fn text<'a>(record: &'a Value, name: &str) -> &'a str {
    record["values"][name].as_str().unwrap_or_else(|| panic!("no `{name}` in {record}"))
}

fn agree_with_ftrace(kernel: &str) {
    skip_unless(!is_slow(), "this rig is too slow for another boot");
    let disk = tempfile::NamedTempFile::new().unwrap();
    disk.as_file().set_len(16 << 20).unwrap();
    let run = linux(kernel, "ftrace workload call 5; workload rename", "exit")
        .flag("--disk", disk.path())
        .config("[guest]\ndisk_writable = true\n")
        .cpus(2)
        .probe("name = 'switch', event = 'tracepoint:sched_switch', capture = ['from=prev->pid', 'to=next->pid']")
        .probe("name = 'renamed', event = 'tracepoint:task_renam?'")
        .probe("event = 'syscall', when = 'call', if = 'comm == \"workload\"', capture = ['arg0']")
        .probe("name = 'comm', watch = 'curtask->comm', arm_at = '__x64_sys_getpriority', on = 'change', stack = 8")
        .probe("event = 'exception', if = 'comm == \"workload\" && vector == 14', count_only = true")
        .probe("event = 'msr', if = 'name == \"LSTAR\" && write', arm_at = 'trap_init'")
        .probe("event = 'console'")
        .run();
    run.assert_end("power-off", 0);
    assert_healthy(&run, 0);
    let ftrace = std::fs::read_to_string(disk.path()).unwrap();
    check_switches(&run, &ftrace);
    check_system_calls(&run, &ftrace);

    // The watchpoint stays on that memory, which a later task gets.
    let mut changes = of(&run, "comm");
    let renamer = changes[0]["tid"].clone();
    changes.retain(|record| record["tid"] == renamer);
    assert_eq!([text(changes[0], "old"), text(changes[changes.len() - 1], "new")], ["workload", "renamed"]);
    changes.iter().for_each(|record| assert_contains(&record["stack"].to_string(), &["__set_task_comm", "prctl"]));
    let names = of(&run, "renamed").into_iter().filter(|record| record["tid"] == renamer).map(|it| text(it, "comm"));
    assert_eq!(Vec::from_iter(names), ["workload", "renamed"]);
    assert!(run.account("exception", ["hits"])[0] >= run.said("faults"));
    assert_eq!(BTreeSet::from_iter(run.of("msr").iter().map(|record| record.vcpu)).len(), 2);
    assert!(of(&run, "console").iter().any(|record| text(record, "line") == "tainted=0"));
}

fn check_switches(run: &Run, ftrace: &str) {
    let timeline = lines(run, &["info", "trace.gflow", "--timeline", "--json"]);
    for vcpu in 0..2 {
        let own = of(run, "switch").into_iter().filter(|record| record["vcpu"] == vcpu);
        let ours = Vec::from_iter(own.map(|record| ["from", "to"].map(|name| text(record, name))));
        let pid = |words: &[&str], name| words.iter().find_map(|word| word.strip_prefix(name)).unwrap().to_owned();
        let theirs = logged(ftrace, "sched_switch").into_iter().filter(|(_, cpu, _)| *cpu == vcpu);
        let theirs = Vec::from_iter(theirs.map(|(.., words)| ["prev_pid=", "next_pid="].map(|name| pid(&words, name))));
        assert!(
            theirs.len() > 10 && ours.windows(theirs.len()).any(|stretch| stretch == theirs),
            "{ours:?}\n{theirs:?}"
        );

        // For the rest of the run the tracepoint is off, and the timeline has the switches.
        let switches = timeline.iter().filter(|entry| entry["change"] == "switch" && entry["vcpu"] == vcpu);
        let mut tasks = Vec::from_iter(switches.filter_map(|entry| Some(entry["tid"].as_u64()?.to_string())));
        tasks.dedup();
        assert_eq!(Vec::from_iter(ours.iter().map(|[_, to]| *to)), tasks[1..]);
    }
}

fn check_system_calls(run: &Run, ftrace: &str) {
    let (mut ours, mut theirs) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for record in of(run, "syscall") {
        let last = text(record, if record["phase"] == "enter" { "arg0" } else { "retval" }).trim_start_matches("0x");
        ours.entry(number(&record["tid"])).or_default().push(format!("{} {last}", text(record, "number")));
    }
    for line in ftrace.lines() {
        for (tid, _, words) in [logged(line, "sys_enter"), logged(line, "sys_exit")].concat() {
            let last = if words[2] == "=" { words[3] } else { words[2].trim_matches(['(', ',']) };
            theirs.entry(tid).or_default().push(format!("{} {last}", words[1]));
        }
    }
    // The first event of each that ftrace has is the return of the call that made it `workload`.
    let shared = Vec::from_iter(ours.iter().filter_map(|(tid, calls)| Some((calls, theirs.get(tid)?))));
    assert_eq!(shared.len(), 5);
    for (ours, theirs) in shared {
        let start = theirs.iter().rposition(|call| call == "59 0").unwrap_or(0) + 1;
        assert_eq!(ours[..], theirs[start..]);
    }
    let names = BTreeSet::from_iter(of(run, "syscall").into_iter().map(|it| [text(it, "number"), text(it, "name")]));
    for (number, name) in [(libc::SYS_sched_setaffinity, "sched_setaffinity"), (libc::SYS_exit_group, "exit_group")] {
        assert!(names.contains(&[&number.to_string(), name]), "{names:?}");
    }
    assert_contains(&run.ask(&["calls", "trace.gflow", "--function", "wait4"]), &["wait4(", "= -10"]);
}
