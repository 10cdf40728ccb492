//! Debian's kernel under GDB, with the debug information that Debian has for it, and its core in drgn.

use std::path::PathBuf;
use std::process::Command;

use super::{assert_healthy, linux};
use crate::harness::{Debuggee, Trial, assert_contains, gdb, skip_unless};
use crate::readers;

const LIST_TASKS: &str = "from drgn.helpers.linux import for_each_task
for task in for_each_task(prog):
    print('task', task.pid.value_(), task.comm.string_().decode(), *(frame.name for frame in prog.stack_trace(task)))";

pub fn tests() -> Vec<Trial> {
    tests![gdb_breaks_in_a_system_call_and_drgn_lists_the_tasks_of_its_core]
}

fn gdb_breaks_in_a_system_call_and_drgn_lists_the_tasks_of_its_core() {
    let vmlinux = std::env::var_os("GUESTFLOW_VMLINUX").map(PathBuf::from);
    skip_unless(vmlinux.is_some(), "`scripts/test debuginfo` fetches the kernel's debug information");
    let vmlinux = vmlinux.unwrap();
    let debuggee =
        Debuggee::start(linux("cloud", "echo shell=$$; sleep 999 & sync; ls /nowhere", "poweroff -f").cpus(2));
    let script = "break start_kernel
        continue
        next
        next
        break __do_sys_sync
        continue
        backtrace
        stepi
        monitor core core
        finish
        delete
        break vfs_statx if filename->name[1] == 'n' && filename->name[2] == 'o'
        continue
        print filename->name
        delete
        watch jiffies_64
        continue
        delete
        continue";
    let output = debuggee.gdb(Some(&vmlinux), script);
    let frames = ["__do_sys_sync", "do_syscall_64", "entry_SYSCALL_64"];
    assert_contains(&output, &frames);
    assert_contains(&output, &["Breakpoint 1, start_kernel", "\"/nowhere\"", "New value = ", "exited normally"]);
    let run = debuggee.finish();
    assert_healthy(&run, 0);

    assert_contains(&gdb(&run, &vmlinux, "core-file core\nthread apply all backtrace"), &frames);
    let mut drgn = Command::new("drgn");
    drgn.current_dir(&run.folder).args(["-q", "-c", "core", "-s"]).arg(&vmlinux).args(["-e", LIST_TASKS]);
    let tasks = readers::output(&mut drgn);
    let shell = run.stdout.lines().filter_map(|line| line.trim().strip_prefix("shell=")).next_back().unwrap();
    assert_contains(&tasks, &["task 2 kthreadd", &format!("task {shell} "), "ksoftirqd/1"]);
    assert_eq!(tasks.lines().filter(|task| frames.iter().all(|frame| task.contains(frame))).count(), 1, "{tasks}");
}
