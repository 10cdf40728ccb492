//! Stock GDB and LLDB, driven by scripts.

use serde_json::Value;

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Debuggee, Guest, Run, Trial, assert_contains, built, installed, instructions, number, symbol};

pub const GUEST: &str = "is_debugged";

pub fn tests() -> Vec<Trial> {
    tests![
        gdb_stops_steps_and_changes_a_probed_guest[Ring0, Ring3],
        lldb_stops_steps_and_changes_a_probed_guest,
        no_hit_is_lost_when_vcpus_meet_at_a_breakpoint["gdb", "lldb"],
        gdb_follows_a_boot_sector_from_real_to_long_mode,
        lldb_steps_a_boot_sector,
        gdb_reads_and_writes_every_kind_of_register,
        gdb_breaks_in_a_32_bit_kernel_and_in_a_higher_half_before_paging,
        gdb_interrupts_detaches_and_attaches_again,
        conditions_are_evaluated_without_gdb[Ring0, Ring3],
        gdb_steps_back_from_a_crash["pt", "bts"],
        lldb_dumps_the_instructions_of_a_live_guest,
    ]
}

/// With a probe on each call of `square`, and one around the first instruction of `bump`.
pub fn probed(ring: Ring) -> Guest {
    Guest::plain(GUEST, ring).probe("at = 'square', when = 'call', capture = ['side']").around(&["bump"], &[])
}

/// Asserts that the probes have seen what the guest has counted, and `extra` more calls of `square`.
#[track_caller]
pub fn assert_exact(run: &Run, cpus: u64, extra: u64) {
    run.assert_end("exit", 0);
    let calls = (0..cpus).map(|cpu| run.said(&format!("calls.{cpu}"))).sum::<u64>();
    assert_eq!(run.account("square", ["hits", "recorded"]), [2 * (calls + extra); 2]);
    assert_eq!(run.pairs("bump").len() as u64, calls);
}

/// The numbers after `label` at the starts of lines.
fn printed(output: &str, label: &str) -> Vec<u64> {
    output.lines().filter_map(|line| line.strip_prefix(label)).map(|text| number(&text.trim().into())).collect()
}

/// The address of the instruction after the first of `function`.
fn second_instruction(function: &str) -> u64 {
    instructions(GUEST).into_iter().map(|(addr, _)| addr).find(|addr| *addr > symbol(GUEST, function)).unwrap()
}

fn gdb_stops_steps_and_changes_a_probed_guest(ring: Ring) {
    let debuggee = Debuggee::start(probed(ring).cpus(2));
    let script = "break square thread 2
        continue
        backtrace
        info threads
        compare-sections .text
        set scheduler-locking on
        stepi
        printf \"stepped %#lx\\n\", $pc
        delete
        finish
        print square(12)
        watch sums[1]
        continue
        continue
        delete
        set var bonus = 0x100
        monitor status
        set scheduler-locking off
        continue";
    let output = debuggee.gdb(Some(&built(GUEST)), script);
    let frames = ["Thread 2 hit Breakpoint 1, square", "in add_square (cpu=cpu@entry=1", "in entry (cpu=1, cpus=2)"];
    assert_contains(&output, &frames);
    assert_contains(&output, &["(vCPU 0", ": matched.", "Value returned is $1 = 1", "$2 = 144", "exited normally"]);
    assert_contains(
        &output,
        &["Old value = 0\nNew value = 1", "Old value = 1\nNew value = 5", "stopped for a debugger"],
    );
    assert_eq!(printed(&output, "stepped"), [second_instruction("square")]);
    let run = debuggee.finish();
    assert_exact(&run, 2, 1);
    assert_eq!([run.said("sum.0"), run.said("sum.1")], [0x100 + 55; 2]);
    assert_eq!(run.info["notes"], serde_json::json!(["a debugger changed the guest's registers or memory"]));
}

fn lldb_stops_steps_and_changes_a_probed_guest() {
    let lldb = installed(&["lldb-22", "lldb"]);
    let debuggee = Debuggee::start(probed(Ring3).cpus(2));
    let script = "breakpoint set --name square --thread-index 2
        continue
        bt
        thread list
        breakpoint delete --force
        stepi
        register read pc
        finish
        watchpoint set variable sums[1]
        continue
        watchpoint delete --force
        expression bonus = 0x100
        continue";
    let output = debuggee.lldb(lldb, Some(&built(GUEST)), script);
    assert_contains(
        &output,
        &["thread #2, stop reason = breakpoint 1.1", "`add_square(cpu=1", "`entry(cpu=1, cpus=2)"],
    );
    assert_contains(&output, &[&format!("rip = {:#018x}", second_instruction("square")), "thread #1: tid"]);
    assert_contains(&output, &["stop reason = step out", "old value: 0\nnew value: 1", "exited with status = 0"]);
    let run = debuggee.finish();
    assert_exact(&run, 2, 0);
    assert_eq!([run.said("sum.0"), run.said("sum.1")], [0x100 + 55; 2]);
}

/// A debugger steps a thread past a breakpoint that it takes to have been hit, so each must know which have.
fn no_hit_is_lost_when_vcpus_meet_at_a_breakpoint(debugger: &str) {
    let program = if debugger == "gdb" { installed(&["gdb"]) } else { installed(&["lldb-22", "lldb"]) };
    let (debuggee, file) = (Debuggee::start(probed(Ring3).cpus(4)), built(GUEST));
    let (output, label) = if debugger == "gdb" {
        let script = "break *square\nignore 1 1000\ncontinue\ninfo breakpoints";
        (debuggee.gdb(Some(&file), script), "already hit")
    } else {
        let script = "breakpoint set --name square --ignore-count 1000\ncontinue\nbreakpoint list";
        (debuggee.lldb(program, Some(&file), script), "hit count =")
    };
    let run = debuggee.finish();
    assert_exact(&run, 4, 0);
    let calls = (0..4).map(|cpu| run.said(&format!("calls.{cpu}"))).sum::<u64>();
    assert_contains(&output, &[&format!("{label} {calls} ")]);
}

fn boot_sector() -> Guest {
    Guest::new("switches_modes.bin").flag("--flat", "real")
}

fn gdb_follows_a_boot_sector_from_real_to_long_mode() {
    let at = |name| symbol("switches_modes", name);
    let debuggee = Debuggee::start(boot_sector().probe(format!("name = 'real', at = '{:#x}'", at("in_real_mode"))));
    // The same code by another segment, and back.
    let script = format!(
        "x/i $pc
        break *{:#x}
        continue
        set $cs = 0x7c0
        set $pc = {:#x}
        printf \"base %#x\\n\", $cs_base
        stepi
        printf \"bx %#x\\n\", $bx
        set $cs = 0
        set $pc = {:#x}
        set $bx = 0x10
        break *{:#x}
        break *{:#x}
        continue
        printf \"cr0 %#x\\n\", $cr0 & 0x80000001
        continue
        printf \"cr0 %#x\\n\", $cr0 & 0x80000001
        stepi
        continue",
        at("in_real_mode"),
        at("in_real_mode"),
        at("in_real_mode") + 3,
        at("in_protected_mode"),
        at("in_long_mode")
    );
    let output = debuggee.gdb(None, &script);
    assert_contains(&output, &["mov    $0x7000,%sp", "--gdb-mode"]);
    assert_eq!(
        ["base", "bx", "cr0"].map(|label| printed(&output, label)),
        [vec![0x7c00], vec![1], vec![1, 0x8000_0001]]
    );
    let run = debuggee.finish();
    run.assert_end("exit", 0x12);
    assert_eq!(run.of("real").len(), 1);
}

fn lldb_steps_a_boot_sector() {
    let (lldb, site) = (installed(&["lldb-22", "lldb"]), symbol("switches_modes", "in_real_mode"));
    let debuggee = Debuggee::start(boot_sector());
    let script = format!(
        "breakpoint set --address {site:#x}\ncontinue\nstepi\nregister read eip esp ebx\nregister write ebx 5\ncontinue"
    );
    let output = debuggee.lldb(lldb, None, &script);
    assert_contains(&output, &[&format!("eip = {:#010x}", site + 3), "esp = 0x00007000", "ebx = 0x00000001"]);
    debuggee.finish().assert_end("exit", 7);
}

fn gdb_reads_and_writes_every_kind_of_register() {
    // The probe reads each register back from KVM, and not through the stub.
    let captures = "capture = ['r15', 'xmm9', 'cr2', 'fs_base', 'es', 'eflags & 1']";
    let debuggee = Debuggee::start(Guest::plain(GUEST, Ring0).probe(format!("at = 'entry', {captures}")));
    let script = "set $r15 = 0x1122334455667788
        set $xmm9.v2_int64 = {0x2222, 0x1111}
        set $cr2 = 0xabc000
        set $fs_base = 0x5000
        set $es = 0
        set $eflags = $eflags | 1
        set $st0 = 1.5
        set $ftag = 0xfffc
        maintenance flush register-cache
        info float
        print $eflags
        printf \"efer %#lx\\n\", $efer & 0x500
        continue";
    let output = debuggee.gdb(Some(&built(GUEST)), script);
    assert_contains(&output, &["R0: Valid   0x3fffc000000000000000 +1.5", "R1: Empty", "[ CF ]", "efer 0x500"]);
    let run = debuggee.finish();
    let seen = ["r15", "cr2", "fs_base", "es", "eflags & 1"].map(|name| run.only("entry").int(name));
    assert_eq!(seen, [0x1122_3344_5566_7788, 0xab_c000, 0x5000, 0, 1]);
    assert_contains(&run.only("entry").values["xmm9"].to_string(), &["11110000000000002222"]);
}

fn gdb_breaks_in_a_32_bit_kernel_and_in_a_higher_half_before_paging() {
    for (kernel, register) in [("multiboot_info", "eip"), ("high_half", "rip")] {
        let debuggee = Debuggee::start(Guest::new(kernel));
        let script = "break *boot_main\ncompare-sections .text\ncontinue\ninfo registers\nprintf \"pc %#lx\\n\", $pc\ndelete\ncontinue";
        let output = debuggee.gdb(Some(&built(kernel)), script);
        assert_contains(&output, &[": matched.", "Breakpoint 1, boot_main", &format!("\n{register} ")]);
        assert_eq!(printed(&output, "pc"), [symbol(kernel, "boot_main")]);
        debuggee.finish().assert_end("exit", 0);
    }
}

fn gdb_interrupts_detaches_and_attaches_again() {
    let (mut debuggee, file) = (Debuggee::start(Guest::plain("ends", Ring3).input("j")), built("ends"));
    let gdb = debuggee.start_gdb(Some(&file), "continue\nbreak jump_to_self\ncontinue\nstepi\ndetach");
    debuggee.process.wait_for("ready");
    gdb.signal(libc::SIGINT);
    assert_contains(&gdb.finish().stdout, &["received signal SIGINT", "Breakpoint 1, ", "detached"]);
    assert_contains(&debuggee.gdb(Some(&file), "info symbol $pc\nkill"), &["jump_to_self in section"]);
    debuggee.finish().assert_end("stopped", 0);
}

fn conditions_are_evaluated_without_gdb(ring: Ring) {
    const STRETCH: i64 = 40;
    type Holds = fn(i64) -> bool;
    // The first four can be jumps. `calls[0]` is one less than `side`.
    let conditions: [(&str, Holds); 6] = [
        ("side % 16 == 3", |side| side % 16 == 3),
        ("(long)side - 70 < -25 || side > 78 && side != 80", |side| side - 70 < -25 || side > 78 && side != 80),
        ("(signed char)(side * 20) >> 4 == -8", |side| (side * 20) as i8 >> 4 == -8),
        (
            "calls[0] > 130 ? !(side & 15) : (int)$rdi == 125",
            |side| if side > 131 { side & 15 == 0 } else { side == 125 },
        ),
        ("*(long *)$rsp != 0 && side / 2 == 90", |side| side / 2 == 90),
        ("calls[side & 1] == 219", |side| side == 220),
    ];
    let mut script = format!("set var rounds = {}\n", STRETCH * conditions.len() as i64 + 1);
    for (end, (condition, _)) in (1..).map(|index| index * STRETCH + 1).zip(conditions) {
        script += &format!("break *square if {condition}\ncommands\nprintf \"side %#lx\\n\", side\ncontinue\nend\n");
        script += &format!("tbreak *add_square if side == {end}\ncontinue\ndelete\n");
    }
    let debuggee = Debuggee::start(Guest::plain(GUEST, ring));
    let output = debuggee.gdb(Some(&built(GUEST)), &format!("set debug remote 1\n{script}continue"));
    let sides = (0..).zip(conditions).map(|(index, (_, holds))| {
        Vec::from_iter((1..=STRETCH).map(|it| index * STRETCH + it).filter(|it| holds(*it)))
    });
    let sides = Vec::from_iter(sides);
    assert_eq!(printed(&output, "side"), Vec::from_iter(sides.concat().into_iter().map(|side| side as u64)));
    assert_eq!(output.matches("swbreak:").count(), sides.concat().len() + conditions.len(), "a false one was reported");

    let run = debuggee.finish();
    let at_square = format!(" exits at {:#x}", symbol(GUEST, "square"));
    let exits = run.stderr.lines().filter_map(|line| line.strip_suffix(&at_square)?.rsplit(' ').next()?.parse().ok());
    let has_jumps = ring == Ring3 || !crate::harness::host().emulates_ring0;
    // A step past the breakpoint counts too.
    let expected = sides
        .iter()
        .enumerate()
        .map(|(index, it)| it.len() + if has_jumps && index < 4 { it.len() } else { STRETCH as usize });
    assert_eq!(Vec::<usize>::from_iter(exits), Vec::from_iter(expected));
}

/// The instructions that `guestflow flow` lists.
pub fn flow(run: &Run) -> Vec<u64> {
    let items = run.ask(&["flow", "trace.gflow", "--format", "jsonl"]);
    let items = items.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    items.filter(|item| item["kind"] == "instruction").map(|item| number(&item["addr"])).collect()
}

fn gdb_steps_back_from_a_crash(format: &str) {
    const STEPS: usize = 150;
    let debuggee = Debuggee::start(Guest::plain(GUEST, Ring3).flag("--flow", "*"));
    let script = format!(
        "set var crashes = 1
        continue
        printf \"crash %#lx\\n\", $pc
        record btrace {format}
        info record
        record instruction-history -
        record function-call-history -
        set $left = {STEPS}
        while $left--
            reverse-stepi
            printf \"back %#lx\\n\", $pc
        end
        record stop
        continue"
    );
    let output = debuggee.gdb(Some(&built(GUEST)), &script);
    assert_contains(
        &output,
        &["page fault (#PF) reading 0x7654321000", "received signal SIGSEGV", "terminated with signal SIGSEGV"],
    );
    assert_eq!(printed(&output, "crash"), [symbol(GUEST, "follow")]);
    let run = debuggee.finish();
    run.assert_end("crash", 134);
    let listed = flow(&run);
    assert_eq!(printed(&output, "back"), Vec::from_iter(listed.iter().copied().rev().take(STEPS)));
    assert_contains(
        &output,
        &[&format!("Recorded {} instructions", listed.len()), "(0 gaps)", "<follow>\n", "\treport_nth\n"],
    );
}

fn lldb_dumps_the_instructions_of_a_live_guest() {
    const STEPS: usize = 30;
    let lldb = installed(&["lldb-22"]);
    // The first call is stepped, and the second, which takes the same way, runs freely.
    let debuggee = Debuggee::start(probed(Ring3));
    let steps = "register read pc\nstepi\n".repeat(STEPS);
    let script = format!(
        "expression rounds = 9\nbreakpoint set --address {:#x}\ncontinue\n{steps}continue\nthread trace start\ncontinue\ncontinue
        thread trace dump instructions --forwards --raw --all\nthread trace stop\nbreakpoint delete --force\ncontinue",
        symbol(GUEST, "add_square")
    );
    let output = debuggee.lldb(lldb, Some(&built(GUEST)), &script);
    let address = |text: &str| number(&text.split_whitespace().next().unwrap().into());
    let stepped = Vec::from_iter(output.lines().filter_map(|line| line.trim().strip_prefix("rip = ")).map(address));
    let dump =
        output.split_once("(lldb) thread trace dump").unwrap().1.lines().filter_map(|line| line.split_once(": "));
    let dumped = Vec::from_iter(dump.filter(|(id, _)| id.trim().parse::<u64>().is_ok()).map(|(_, text)| address(text)));
    let one_round = 1 + stepped[1..].iter().position(|addr| *addr == stepped[0]).unwrap();
    assert_eq!(dumped, stepped[..one_round].repeat(2));
    let run = debuggee.finish();
    assert_exact(&run, 1, 0);
    assert_eq!(flow(&run), dumped);
}
