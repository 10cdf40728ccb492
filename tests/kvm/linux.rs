//! Distribution kernels, from their first instruction to power-off.

pub mod debugger;
pub mod events;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::harness::{Guest, Process, Run, Trial, assert_contains, gdb, guestflow, host, number, rig, skip_unless};

/// The kernel is told that its TSC is several times as fast as it is. Its timer then leaves time for work in a rig.
pub const OPTIONS: &str = "quiet cryptomgr.notests no-kvmclock tsc=reliable tsc_early_khz=20000000";
const WORKERS: u64 = 4;
const ENOENT: i64 = -2;

pub fn tests() -> Vec<Trial> {
    tests![
        is_traced_from_boot_to_power_off["cloud", "generic", "newest"],
        gives_exact_counts_in_a_short_run,
        runs_a_host_command_on_shared_folders["cloud", "generic"],
        a_vmlinux_that_panics_ends_with_a_crash,
        is_refused_where_ring_0_is_emulated,
    ]
}

/// What guest-tests/linux/build has made.
pub fn built(path: impl AsRef<Path>) -> PathBuf {
    let folder = std::env::var_os("GUESTFLOW_LINUX");
    skip_unless(folder.is_some(), "GUESTFLOW_LINUX names no guests; scripts/test builds them");
    Path::new(&folder.unwrap()).join(path)
}

fn machine(image: impl AsRef<Path>) -> Guest {
    skip_unless(
        rig().is_some() || !host().emulates_ring0,
        "this host emulates ring 0, so Linux runs in the rigs alone",
    );
    Guest::image(built(image)).timeout("900s").flag("--cmdline", OPTIONS)
}

/// Emulated VT-x is slow enough for one short boot only.
fn is_slow() -> bool {
    std::env::var("GUESTFLOW_PLACE").is_ok_and(|place| place == "intel")
}

/// Boots, and has `commands` typed into its shell, then `health` and `last`.
fn linux(kernel: &str, commands: &str, last: &str) -> Guest {
    skip_unless(kernel != "newest" || built(kernel).exists(), "`scripts/test kernels` fetches this kernel");
    machine(Path::new(kernel).join("vmlinuz"))
        .input(format!("{commands}; health; stty onlcr; {last}\n"))
        .flag("--initrd", built(kernel).join("initrd"))
        .flag("--kernel-modules", built(kernel).join("modules"))
        .flag("--program", built("workload"))
        .flag("--program", built("workload-pie"))
        .probe("at = 'start_kernel'")
        .probe(
            "name = 'open', at = 'do_sys_openat2', when = 'call', if = 'comm == \"workload\"', \
             capture = ['path=str(filename)', 'how->flags'], capture_return = ['retval'], stack = 8",
        )
}

fn lines(run: &Run, args: &[&str]) -> Vec<Value> {
    run.ask(args).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn of<'a>(run: &'a Run, probe: &str) -> Vec<&'a Value> {
    run.whole_records().iter().filter(|record| record["probe"] == probe).collect()
}

/// All but those on aliases, such as `init_module` and the system calls without arguments.
fn notes(run: &Run) -> Vec<&str> {
    let all = run.info["notes"].as_array().unwrap().iter().map(|note| note.as_str().unwrap());
    all.filter(|note| !note.contains("shares its code with")).collect()
}

pub fn assert_healthy(run: &Run, note_count: usize) {
    assert_contains(&run.stdout, &["tainted=0"]);
    for complaint in ["WARNING:", "BUG:", "Oops", "Call Trace", "ftrace failed", "FAILED"] {
        assert!(!run.stdout.contains(complaint), "{}", **run);
    }
    assert_eq!(notes(run).len(), note_count, "{}", run.info["notes"]);
    assert_eq!(run.account("start_kernel", ["hits"]), [1]);
}

/// One boot serves all checks, since a boot in a rig takes long.
fn is_traced_from_boot_to_power_off(kernel: &str) {
    skip_unless(!is_slow(), "this rig is too slow for the long run");
    let commands = format!(
        "open-paths 250 5; dd if=/proc/kallsyms of=/dev/vda bs=1M iflag=fullblock conv=fsync; \
         {MODULE_COMMANDS}; bystander call 3; workload call 5; workload-pie call 7; \
         cat /bin/workload-pie | md5sum; md5sum /bin/workload-pie; workload-pie call 2; workload fault 9 </bin; cat /proc/self/stack; \
         insmod /modules/x_tables.ko; grep -w xt_recseq /proc/kallsyms | sed 's/^/per_cpu=0x/; s/ .*//'; \
         workload crash; dmesg | grep Code:"
    );
    let disk = tempfile::NamedTempFile::new().unwrap();
    disk.as_file().set_len(16 << 20).unwrap();
    let run = with_module_probes(linux(kernel, &commands, "exit"))
        .flag("--disk", disk.path())
        .config("[guest]\ndisk_writable = true\n")
        .cpus(2)
        .probe("at = 'filldir64', when = 'blocks', capture_return = ['al'], if = 'comm == \"workload\"'")
        .probe("at = 'proc_pid_stack+*', count_only = true")
        .probe("name = 'jumped', at = '__x64_sys_sched_setaffinity', mechanism = 'jump', capture = ['rdi']")
        .probe("name = 'all', at = ['vfs_*', '__x64_sys_*'], when = 'call'")
        .probe(
            "name = 'fixed', at = 'workload:triple', when = 'call', capture = ['number'], capture_return = ['retval']",
        )
        .probe(
            "name = 'moved', at = 'workload-pie:triple', when = 'call', stack = 2, \
             capture = ['number', 'so_far=i64[calls_so_far]'], capture_return = ['retval']",
        )
        .probe("at = 'x_tables:xt_init', capture = ['offset=xt_recseq', 'value=u32[gs_base+xt_recseq]']")
        .probe(format!("name = 'unarmed', at = 'x_tables:xt_init', capture = ['{}']", dropped_symbol(kernel)))
        .probe("at = 'workload:load'")
        .probe(format!("name = 'typed', at = 'do_sys_openat2', if = 'comm == \"workload\"', capture = {TYPED:?}"))
        .run();
    run.assert_end("power-off", 0);
    assert_healthy(&run, 2);
    check_per_cpu(&run);
    check_typed_names(&run);
    check_code_line(&run);
    check_opens(&run, 250, 2);
    check_symbols(&run, kernel, disk.path());
    check_pairs(&run);
    check_module(&run);
    check_programs(&run);
    check_jumps(&run);
}

fn gives_exact_counts_in_a_short_run() {
    skip_unless(is_slow(), "the long run covers it here");
    let run = with_module_probes(linux(
        "cloud",
        &format!("open-paths 10 5; {MODULE_COMMANDS}; workload-pie call 3"),
        "reboot -f",
    ))
    .probe("at = 'workload-pie:triple', when = 'call'")
    .run();
    run.assert_end("reset", 0);
    assert_healthy(&run, 0);
    check_opens(&run, 10, 1);
    check_module(&run);
    assert_eq!(run.account("workload-pie:triple", ["hits"]), [2 * 3 * WORKERS]);
}

pub fn check_opens(run: &Run, each: u64, vcpus: usize) {
    let all = of(run, "open");
    let returns = all.iter().filter(|record| record["phase"] == "return");
    let results: HashMap<_, _> = returns.map(|record| (number(&record["id"]), record)).collect();
    let is_known =
        |record: &&Value| record["values"]["path"].as_str().is_some_and(|path| path.starts_with("/tmp/known-"));
    let describe = |enter: &Value| {
        let (path, exit) = (enter["values"]["path"].as_str().unwrap(), results[&number(&enter["id"])]);
        assert_eq!([&exit["pid"], &exit["tid"], &enter["tid"]], [&enter["pid"]; 3]);
        let mut stack = enter["stack"].as_array().unwrap().iter().filter_map(|frame| frame["symbol"].as_str());
        assert!(stack.any(|symbol| symbol.starts_with("do_syscall_64")), "{enter}");
        let result: i64 = exit["values"]["retval"].as_str().unwrap().parse().unwrap();
        (path.to_owned(), number(&enter["pid"]), result)
    };
    let mut seen = Vec::from_iter(all.iter().copied().filter(is_known).map(describe));
    let mut expected = Vec::new();
    for worker in 0..WORKERS {
        let (pid, first) = (run.said(&format!("pid.{worker}")), run.said(&format!("first_fd.{worker}")));
        let result = |index: u64| if index % 2 == 1 { ENOENT } else { (first + index / 2) as i64 };
        expected.extend((0..each).map(|index| (format!("/tmp/known-{worker}-{index}"), pid, result(index))));
    }
    seen.sort();
    expected.sort();
    assert_eq!(seen, expected);
    let filter = format!("pid == {} && phase == \"enter\"", run.said("pid.1"));
    assert_eq!(run.json(&["--probe", "open", "--where", &filter]).len() as u64, each);
    assert_eq!([run.said("kprobe.entry"), run.said("kprobe.inside")], [seen.len() as u64; 2]);
    assert!(run.said("ftrace") >= seen.len() as u64);

    // Each record's task is the one that the timeline has on its vCPU.
    let timeline = lines(run, &["info", "trace.gflow", "--timeline", "--json"]);
    let switches = timeline.iter().filter(|entry| entry["change"] == "switch");
    let tasks = BTreeMap::from_iter(switches.map(|entry| ([&entry["vcpu"], &entry["time_ns"]].map(number), entry)));
    for &record in &all {
        let (_, running) = tasks.range(..=[&record["vcpu"], &record["time_ns"]].map(number)).next_back().unwrap();
        assert_eq!([&running["vcpu"], &running["tid"]], [&record["vcpu"], &record["tid"]]);
    }
    assert_eq!(BTreeSet::from_iter(all.iter().map(|record| number(&record["vcpu"]))).len(), vcpus);
}

/// The guest has copied its /proc/kallsyms to `disk`.
fn check_symbols(run: &Run, kernel: &str, disk: &Path) {
    let listing = run.ask(&["symbols", built(kernel).join("vmlinuz").to_str().unwrap()]);
    let mut ours = HashMap::<_, Vec<_>>::new();
    for (addr, rest) in listing.lines().filter_map(|line| line.strip_prefix("0x")?.split_once(' ')) {
        ours.entry(addr).or_default().push(rest);
    }
    let kallsyms = std::fs::read_to_string(disk).unwrap();
    // Modules have a tag, and per-CPU offsets are no addresses.
    let core = kallsyms.lines().filter(|line| line.starts_with('f') && !line.contains('['));
    let theirs = BTreeSet::from_iter(core.map(|line| (&line[..16], &line[19..])));
    for (addr, name) in &theirs {
        // A function's name stands in its declaration. Rust's are shown demangled.
        let has_name = |row: &&str| {
            row.split([' ', '*', '(']).any(|word| word == *name) || name.starts_with("_R") && row.contains("::")
        };
        assert!(ours.get(addr).is_some_and(|rows| rows.iter().any(has_name)), "{addr} {name}: {:?}", ours.get(addr));
    }
    assert!(theirs.len() > 50_000);
    assert_eq!(ours.values().map(Vec::len).sum::<usize>(), theirs.len());
}

fn check_pairs(run: &Run) {
    let (mut open, mut migrations) = (HashMap::new(), 0);
    let all = of(run, "all");
    for &record in &all {
        if record["phase"] == "enter" {
            if let Some(parent) = open.get(&record["parent"].as_u64()) {
                let parent: &&Value = parent;
                assert_eq!(parent["tid"], record["tid"], "{record} nests in another task's {parent}");
            }
            open.insert(record["id"].as_u64(), record);
        } else {
            let enter = open.remove(&record["id"].as_u64()).unwrap_or_else(|| panic!("{record} has no entry"));
            assert_eq!([&enter["tid"], &enter["symbol"]], [&record["tid"], &record["symbol"]]);
            migrations += u64::from(enter["vcpu"] != record["vcpu"]);
        }
    }
    assert!(all.len() > 2000 && migrations > 0, "{} records, {migrations} migrations", all.len());
    for enter in open.values() {
        assert_eq!(enter["never_returned"], true, "{enter}");
        // These end their task or the machine, or were waiting when that ended.
        let name = enter["symbol"].as_str().unwrap();
        assert!(["exit", "exit_group", "reboot", "wait4"].contains(&name.trim_start_matches("__x64_sys_")), "{enter}");
    }
}

/// The module sets up as many devices as it is asked to, from its init function.
const MODULE_COMMANDS: &str =
    "insmod /modules/dummy.ko numdummies=3; rmmod dummy; insmod /modules/dummy.ko numdummies=2; rmmod dummy";

fn with_module_probes(guest: Guest) -> Guest {
    let guest =
        guest.probe("at = 'dummy:dummy_init_module', when = 'call'").probe("at = 'dummy:dummy_setup', stack = 4");
    guest.probe("name = 'wanted', at = 'dummy:dummy_init_module', capture = ['devices=i32[numdummies]']")
}

fn check_module(run: &Run) {
    let phases = Vec::from_iter(of(run, "dummy:dummy_init_module").into_iter().map(|record| &record["phase"]));
    assert_eq!(phases, ["enter", "return"].repeat(2));
    assert_eq!(run.account("dummy:dummy_setup", ["hits"]), [3 + 2]);
    for record in of(run, "dummy:dummy_setup") {
        assert_eq!([&record["symbol"], &record["comm"]], ["dummy_setup", "insmod"]);
        assert_contains(&record["stack"].to_string(), &["alloc_netdev_mqs"]);
    }
    assert_eq!(run.probe("wanted")["mechanism"], "jump");
    let seen = of(run, "wanted").into_iter().map(|it| [&it["values"]["devices"], &it["comm"]]);
    assert_eq!(Vec::from_iter(seen), ["3", "2"].map(|devices| [devices, "insmod"]));
    let timeline = lines(run, &["info", "trace.gflow", "--timeline", "--json"]);
    let changes = timeline.iter().filter(|entry| entry["name"] == "dummy").map(|entry| &entry["change"]);
    assert_eq!(Vec::from_iter(changes), ["load", "unload"].repeat(2));
}

fn objdump(option: &str, file: &Path) -> String {
    String::from_utf8(std::process::Command::new("objdump").arg(option).arg(file).output().unwrap().stdout).unwrap()
}

/// A symbol of `x_tables` in a section that the kernel does not keep.
fn dropped_symbol(kernel: &str) -> String {
    let table = objdump("--syms", &built(kernel).join("modules/x_tables.ko"));
    let mut names = table.lines().filter(|line| line.contains("O .modinfo")).filter_map(|line| line.rsplit(' ').next());
    names.find(|name| table.matches(name).count() == 1).unwrap().into()
}

fn check_per_cpu(run: &Run) {
    let record = run.only("x_tables:xt_init");
    assert_eq!([record.int("offset"), record.int("value")], [run.said("per_cpu"), 0]);
    assert_contains(notes(run)[0], &["`unarmed` was not armed", "unknown name"]);
}

const TYPED: [&str; 8] = [
    "tid=curtask->pid",
    "comm=curtask->comm",
    "scheduled=this_cpu(runqueues).curr->pid",
    "cpu=this_cpu(runqueues).cpu",
    "second=per_cpu(runqueues, 1).cpu",
    "absent=per_cpu(runqueues, 100000).cpu",
    "again=container_of(&curtask->se, struct task_struct, se)->pid",
    "*how",
];

fn check_typed_names(run: &Run) {
    let all = of(run, "typed");
    for record in &all {
        let (tid, values) = (record["tid"].to_string(), &record["values"]);
        assert_eq!([&values["tid"], &values["scheduled"], &values["again"]], [tid.as_str(); 3], "{record}");
        assert_eq!(
            [&values["comm"], &values["cpu"], &values["second"]],
            ["workload", &record["vcpu"].to_string(), "1"]
        );
        assert_eq!(values["absent"]["fault"], "unavailable");
    }
    let by_hand = of(run, "open").into_iter().filter(|record| record["phase"] == "enter");
    let mut flags = [
        Vec::from_iter(by_hand.map(|record| number(&record["values"]["how->flags"]))),
        Vec::from_iter(all.iter().map(|record| number(&record["fields"]["*how"]["flags"]))),
    ];
    flags.iter_mut().for_each(|flags| flags.sort());
    assert!(!all.is_empty() && flags[0] == flags[1]);
}

/// `load` has faulted at its first instruction, which the line marks.
fn check_code_line(run: &Run) {
    let line = run.stdout.lines().find(|line| line.contains("] Code: ")).unwrap();
    let shown = &line.split_once('<').unwrap().1[..2];
    let listing = objdump("--disassemble=load", &built("workload"));
    let own = &listing.split_once(":\t").unwrap().1[..2];
    assert_contains(notes(run)[1], &["`Code:`", &format!("{shown} in place of {own} at rip+0")]);
}

fn check_programs(run: &Run) {
    for (probe, comm, runs) in [("fixed", "workload", &[5][..]), ("moved", "workload-pie", &[7, 2])] {
        let mut numbers = HashMap::new();
        let all = of(run, probe);
        for &record in &all {
            assert_eq!([&record["comm"], &record["symbol"]], [comm, "triple"]);
            let value = |name: &str| record["values"][name].as_str().unwrap().parse::<i64>().unwrap();
            if record["phase"] == "return" {
                assert_eq!(value("retval"), 3 * numbers[&number(&record["id"])]);
                continue;
            } else if probe == "moved" {
                assert_eq!(value("so_far"), value("number"));
                assert_contains(&record["stack"][1].to_string(), &["call_triple"]);
            }
            numbers.insert(number(&record["id"]), value("number"));
        }
        let mut seen = Vec::from_iter(numbers.into_values());
        let mut expected = Vec::from_iter(runs.iter().flat_map(|count| 0..*count)).repeat(WORKERS as usize);
        seen.sort();
        expected.sort();
        assert_eq!((&seen, all.len()), (&expected, 2 * expected.len()));
    }
    let md5sum = std::process::Command::new("md5sum").arg(built("workload-pie")).output().unwrap();
    let sum = String::from_utf8(md5sum.stdout[..32].into()).unwrap();
    assert_eq!(run.stdout.matches(&sum).count(), 2, "the guest read a patch in its file: {}", **run);
}

fn check_jumps(run: &Run) {
    for probe in ["all", "filldir64", "proc_pid_stack+*", "jumped"] {
        assert_contains(run.probe(probe)["mechanism"].as_str().unwrap(), &["jump"]);
    }
    let returns = of(run, "filldir64").into_iter().filter(|record| record["phase"] == "return");
    assert_eq!(Vec::from_iter(returns.map(|record| &record["values"]["al"])), ["0x0"; 9]);
    // The kernel's own unwinder has come through a call that was moved.
    assert_contains(&run.stdout, &["] proc_pid_stack+", "] vfs_read+", "] do_syscall_64+"]);

    // A worker moves before every 25th open, and before each call.
    let mut moves = BTreeMap::new();
    for record in of(run, "jumped") {
        *moves.entry(record["comm"].as_str().unwrap()).or_insert(0) += 1;
    }
    let expected = [("bystander", 3), ("workload", 250 / 25 + 5), ("workload-pie", 7 + 2)];
    assert_eq!(moves, BTreeMap::from(expected.map(|(comm, each)| (comm, each * WORKERS))));
}

/// The cloud kernel has the drivers as modules, and the generic one has them built in.
fn runs_a_host_command_on_shared_folders(kernel: &str) {
    const SCRIPT: &str = r#"
        printf '[%s]' "$@"; echo
        cat "$0/in/note" "$0/in/link" "$0/secret" "$0/in/../secret" /etc/passwd 2>/dev/null
        mount -o remount,rw "$0/in" 2>/dev/null
        for folder in in out in/nested; do (echo written >"$0/$folder/new") 2>/dev/null || echo "refused $folder"; done
        sleep 2; cat >"$0/out/input"; cat; cp "$0/in/large" "$0/out"
        for name in one two three; do mkdir "$0/out/$name"; done
        "$0/in/workload-pie" call 3 >/dev/null
        sleep 900 & printf 'no newline' >&2
        eval "$1""#;
    skip_unless(!is_slow(), "this rig is too slow for another boot");
    let (guest, top) = (machine(Path::new(kernel).join("vmlinuz")), tempfile::tempdir().unwrap());
    let path = |name: &str| top.path().join(name);
    ["in/nested", "out"].iter().for_each(|folder| fs::create_dir_all(path(folder)).unwrap());
    let mut rng = fastrand::Rng::with_seed(1);
    let [input, large] = [20_000, 1_000_001].map(|size| Vec::from_iter((0..size).map(|_| rng.u8(..))));
    for (name, bytes) in [("in/note", &b"shared\n"[..]), ("secret", b"secret\n"), ("in/large", &large)] {
        fs::write(path(name), bytes).unwrap();
    }
    std::os::unix::fs::symlink(path("secret"), path("in/link")).unwrap();
    fs::copy(built("workload-pie"), path("in/workload-pie")).unwrap();

    let (ending, status) = if kernel == "cloud" { ("exit 42", 42) } else { ("kill -TERM $$", 128 + libc::SIGTERM) };
    let run = guest
        .command(&["sh", "-c", SCRIPT, top.path().to_str().unwrap(), ending, "", "a  \"b\"\n$c"])
        .input(&input)
        .cpus(2)
        .flag("--share", path("in"))
        .flag("--share-writable", path("in/nested"))
        .flag("--share-writable", path("out"))
        .flag("--program", path("in/workload-pie"))
        .probe("at = 'vfs_mkdir', if = 'comm == \"mkdir\"', capture = ['name=str(dentry->d_name.name)']")
        .probe("at = 'workload-pie:triple', when = 'call'")
        .run();
    run.assert_end("exit", status);
    // In a rig, guestflow's own messages follow.
    let output = format!("[{ending}][][a  \"b\"\n$c]\nshared\nrefused in\nno newline");
    assert!(run.stdout == output || rig().is_some() && run.stdout.starts_with(&output), "{}", *run);
    assert!(!path("in/new").exists());
    for (name, bytes) in [("out/new", &b"written\n"[..]), ("in/nested/new", b"written\n"), ("out/input", &input)] {
        assert!(fs::read(path(name)).unwrap() == bytes, "{name} differs");
    }
    assert!(fs::read(path("out/large")).unwrap() == large);
    let made = Vec::from_iter(of(&run, "vfs_mkdir").into_iter().map(|record| &record["values"]["name"]));
    assert_eq!(made, ["one", "two", "three"]);
    assert_eq!(run.account("workload-pie:triple", ["hits"]), [2 * 3 * WORKERS]);
}

fn a_vmlinux_that_panics_ends_with_a_crash() {
    skip_unless(!is_slow(), "this rig is too slow for another boot");
    let run = machine("generic/vmlinux").flag("--core", "core").run();
    run.assert_end("crash", 134);
    assert_contains(&run.stdout, &["Unable to mount root fs"]);
    assert_contains(&run.info["end"]["crash"].to_string(), &["kernel panic", "prepare_namespace"]);
    // The first argument of `panic` is its message.
    let output =
        gdb(&run, &built("generic/vmlinux"), "core-file core\nx/s $rdi\nshell head -c 1000000 core | grep -a ^SYMBOL");
    assert_contains(&output, &["signal SIGABRT", "Unable to mount root fs", "SYMBOL(init_uts_ns)=ffffffff8"]);
}

fn is_refused_where_ring_0_is_emulated() {
    skip_unless(host().emulates_ring0, "this host can run Linux");
    let folder = tempfile::tempdir().unwrap();
    let output = Process::start(guestflow().current_dir(&folder).arg("run").arg(built("cloud/vmlinuz"))).finish();
    assert_eq!(output.code, 125);
    assert_contains(&output.stderr, &["cannot run Linux", "scripts/rigs/on-kvm-amd"]);
}
