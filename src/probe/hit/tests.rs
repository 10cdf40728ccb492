use std::sync::Arc;
use std::time::Duration;

use super::open_calls::Call;
use super::*;
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{Mechanism, Module, Probe, When};
use crate::expr::{Compiled, Expr};
use crate::probe::fixture::{Fixture, at};
use crate::probe::hook::Hook;
use crate::probe::notify::{Event, Kind, Subscribers, Subscription};
use crate::probe::patch::{SiteCache, View};
use crate::probe::plan::{Captures, Input, ProbePlan, Role};
use crate::recording::{Record, Recording, Task};
use crate::report::Filter;
use crate::value::{FaultKind, Value};
use crate::x86::{Cpu, Register};

const EXIT_COST: Duration = Duration::from_micros(100);

struct Machine;

/// r15 has the id of the task, if any.
impl Tasks for Machine {
    fn running(&self, _: u32, cpu: &Cpu) -> Running {
        let id = cpu.general[15] as u32;
        Running {
            task: (id != 0).then(|| Task { pid: id, tid: id, comm: "t".into() }),
            identity: id.into(),
            ..Running::default()
        }
    }
}

impl FloatRegisters for Machine {
    fn xmm(&self, index: usize) -> Option<u128> {
        Some(index as u128 + 100)
    }

    fn st0(&self) -> Option<u128> {
        None
    }
}

/// Runs each of `cpus` in the emulator until its function returns, or until an instruction at which it `stops` faults.
fn run(guest: &Fixture, subscribers: &Subscribers, cpus: Vec<Cpu>, stops: impl Fn(&Cpu) -> bool) -> Recording {
    let (calls, counts, hold) = (OpenCalls::new(guest.recorder.clone()), HitCounts::default(), guest.pause.hold());
    let access = &GuestAccess { vcpu: 0, memory: View(&guest.patches), layout: &guest.layout, tasks: &Machine };
    let rows = RowBuilder::new(&guest.recorder, &guest.places, &guest.warnings, subscribers.list());
    let (admission, tracker) =
        (Admission::new(0, &guest.recorder, &counts), CallTracker::new(&calls, &guest.places, false));
    let mut hits = HitHandler::new(access, admission, tracker, rows, Overhead::new(EXIT_COST, false));
    let (mut sites, mut hit) = (SiteCache::new(&guest.patches), Unfinished::default());
    for mut cpu in cpus {
        while guest.program.is_in_image(cpu.pc()) {
            let hooks = &sites.site(&cpu, cpu.rip).unwrap().hooks;
            hits.overhead.leave_guest(guest.recorder.now(), true);
            hits.observe(&cpu, hooks);
            hits.before(&mut hit, hooks, HitContext::new(access, &Machine, &cpu));
            if stops(&cpu) {
                hits.faulted(&hit, hooks, HitContext::new(access, &Machine, &cpu));
                break;
            }
            guest.emulate(&mut cpu);
            hits.after(&mut hit, HitContext::new(access, &Machine, &cpu));
            hits.overhead.enter_guest(guest.recorder.now());
            for follow_up in hits.admission.follow_ups.drain(..) {
                match follow_up {
                    FollowUp::Retire(hook, phys) => guest.arming.retire(&hold, &hook, phys).unwrap(),
                    FollowUp::Disable(module) => guest.arming.disable(&hold, &module).unwrap(),
                    FollowUp::FollowJump(hook, from, to) => {
                        assert!(guest.arming.follow_jump(&hold, &hook, &from, to, &cpu).unwrap())
                    }
                }
            }
        }
    }
    drop(hits);
    calls.abandon_all();
    let recording = guest.recorder.snapshot().unwrap();
    recording.accounts().iter().for_each(|account| assert_eq!(account.hits, counts.of(account.probe)));
    recording
}

fn records(recording: &Recording) -> Vec<Record> {
    recording.records(&Filter::new()).unwrap().map(Result::unwrap).collect()
}

/// Each record as `phase symbol #id<parent values`.
fn describe(recording: &Recording) -> String {
    let one = |record: &Record| {
        let mut text = format!("{} {}", record.phase().name(), record.symbol().unwrap());
        text.extend(record.id().map(|id| format!(" #{id}")));
        text.extend(record.parent().map(|id| format!("<{id}")));
        text.extend(record.arguments().map(|argument| format!(" {}", argument.text())));
        text.extend(record.why_no_return().filter(|_| record.id().is_some()).map(|why| format!(" ({why})")));
        text
    };
    Vec::from_iter(records(recording).iter().map(one)).join(", ")
}

fn probe(sites: &str, when: When) -> Probe {
    Probe::at_each(sites.split(' ')).when(when).mechanism(Mechanism::Trap)
}

fn module(probes: impl IntoIterator<Item = Probe>) -> Module {
    probes.into_iter().fold(Module::new("m"), Module::probe)
}

#[test]
fn hits_become_records_or_are_counted() {
    use When::*;
    let call = |sites| probe(sites, Call).capture(["rdi"]).capture_return(["rax", "arg0"]);
    // The probes, the function that is called with 2 and 5, the records, and the first probe's hits and counted hits.
    #[rustfmt::skip]
    let table: [(Module, &str, &str, [u64; 2]); _] = [
        (module([probe("leaf", Before).capture(["rax", "xmm1 & 0xff"])]), "leaf", "before leaf 0x0 0x65", [1, 0]),
        (module([probe("leaf", After).capture(["rax", "rip - leaf"])]), "leaf", "after leaf 0x7 0x4", [1, 0]),
        (module([probe("count_down", Both).capture(["rdi"])]), "count_down",
            "before count_down #1 0x2, after count_down #1 0x1, before count_down #2 0x1, after count_down #2 0x0", [4, 0]),
        (module([probe("count_down", Both).condition("rdi == 1")]), "count_down", "before count_down #1, after count_down #1", [4, 0]),
        (module([probe("count_down", Both).count_only()]), "count_down", "", [4, 4]),
        (module([probe("count_down", Before).once()]), "count_down", "before count_down", [1, 0]),
        (module([probe("count_down", After).once()]), "count_down", "after count_down", [1, 0]),
        (module([probe("count_down", Both)]).max_hits(3), "count_down", "before count_down #1, after count_down #1, before count_down #2", [3, 0]),
        (module([probe("leaf", Before).condition("u8[0] == 0")]), "leaf", "", [1, 0]),
        (module([call("outer leaf")]), "outer",
            "enter outer #1 0x2, enter leaf #2<1 0x2, return leaf #2<1 0x7 0x2, return outer #1 0x8 0x2", [4, 0]),
        (module([call("tail leaf")]), "tail",
            "enter tail #1 0x2, enter leaf #2<1 0x3, return leaf #2<1 0x8 0x3, return tail #1 0x8 0x2", [4, 0]),
        (module([call("tail"), call("leaf")]), "tail",
            "enter tail #1 0x2, enter leaf #2<1 0x3, return leaf #2<1 0x8 0x3, return tail #1 0x8 0x2", [2, 0]),
        (module([call("leaf"), call("leaf")]), "leaf",
            "enter leaf #1 0x2, enter leaf #1 0x2, return leaf #1 0x7 0x2, return leaf #1 0x7 0x2", [2, 0]),
        (module([call("count_down")]), "count_down", "enter count_down #1 0x2, return count_down #1 0x0 0x2", [2, 0]),
        (module([call("dispatch")]), "dispatch", "enter dispatch #1 0x2, return dispatch #1 0x7 0x2", [2, 0]),
        (module([call("tail leaf").condition("rdi == 3")]), "tail", "enter leaf #1 0x3, return leaf #1 0x8 0x3", [4, 0]),
        (module([call("count_down").count_only()]), "count_down", "", [1, 1]),
        (module([call("outer leaf")]).max_hits(2), "outer",
            "enter outer #1 0x2 (tracing stopped), enter leaf #2<1 0x2 (tracing stopped)", [2, 0]),
        (module([probe("count_down", Blocks).capture_return(["arg0"])]), "count_down",
            "enter count_down #1, block count_down, block count_down+0x5, return count_down+0x5 #1 0x2", [4, 0]),
        (module([probe("leaf", Blocks).condition("rsi == 0")]), "leaf_end", "", [1, 0]),
        (module([probe("tail", Blocks)]), "tail", "enter tail #1, return tail+0x3 #1", [2, 0]),
        (module([probe("count_down", Blocks).once()]), "count_down", "enter count_down, block count_down+0x5", [2, 0]),
        (module([probe("leaf", Blocks).capture_return(["rsi", "arg0"])]), "leaf_end", "return leaf+0x4 0x5 <unavailable>", [1, 0]),
        (module([probe("leaf", Blocks).condition("rax == 0")]), "leaf", "enter leaf #1 (never returned)", [2, 0]),
    ];
    for (row, (module, function, expected, counts)) in table.into_iter().enumerate() {
        let guest = Fixture::new();
        guest.enable(module);
        let recording =
            run(&guest, &Subscribers::default(), vec![guest.cpu(function, &[2, 5, at("far").0])], |_| false);
        let account = &recording.accounts()[0];
        assert_eq!(account.reached_max_hits, !guest.arming.modules()[0].is_enabled(), "row {row}");
        assert_eq!(account.reached_max_hits, guest.arming.modules()[0].max_hits.is_some(), "row {row}");
        assert_eq!((&*describe(&recording), [account.hits, account.counted]), (expected, counts), "row {row}");
    }
}

#[test]
fn a_site_on_an_edge_fires_only_if_the_branch_leads_there() {
    for (role, is_on_edge, expected) in [
        (Role::Instruction, true, "before branch+0x8 0x0"),
        (Role::Copy, true, "enter branch+0x8 0x0"),
        (Role::Copy, false, "enter branch+0x8 0x1, enter branch+0x8 0x0"),
    ] {
        let guest = Fixture::new();
        guest.probe_changed(probe("branch_end", When::Before).capture(["rdi"]), |plan| {
            let point = &mut plan.points[0];
            (point.stop, point.is_on_edge, point.role) = (VirtAddr(at("branch_jump").0), is_on_edge, role);
        });
        let cpus = [1, 0].map(|rdi| guest.cpu("branch", &[rdi]));
        assert_eq!(describe(&run(&guest, &Subscribers::default(), cpus.into(), |_| false)), expected);
    }
}

#[test]
fn a_return_shows_an_argument_on_the_stack_as_the_call_began_with_it() {
    for (stack, expected) in [(0, 0), (16, 9)] {
        let guest = Fixture::new();
        let probe = probe("spoils", When::Call).capture_return(["top=u64[rsp]"]);
        guest.probe_changed(probe, |plan| plan.points[0].kept.stack = stack);
        let recording = run(&guest, &Subscribers::default(), vec![guest.cpu("passes", &[])], |_| false);
        assert_eq!(records(&recording)[1].value("top").unwrap().as_u64(), Some(expected));
    }
}

#[test]
fn in_a_program_each_thread_has_its_own_calls_and_the_retry_of_a_fault_is_none() {
    let (guest, page, faults) = (Fixture::new(), at("leaf").page(), std::cell::Cell::new(2));
    guest.probe_in_program(probe("leaf", When::Call));
    guest.arming.arm_page(&guest.pause.hold(), "tool", VirtAddr(page.0), page).unwrap();
    let in_thread = |thread| {
        let mut cpu = guest.cpu("leaf", &[]);
        cpu.general[15] = thread;
        cpu
    };
    let recording = run(&guest, &Subscribers::default(), [1, 2, 1, 2].map(in_thread).into(), |_| {
        faults.replace(faults.get() - 1) > 0
    });
    assert_eq!(describe(&recording), "enter leaf #1, enter leaf #2, return leaf #1, return leaf #2");
}

#[test]
fn expressions_see_the_entry_and_a_site_before_its_prologue() {
    let (guest, leaf) = (Fixture::new(), VirtAddr(at("leaf").0));
    let shows = |plan: &mut ProbePlan, input| {
        let compiled = Compiled { expr: Expr::Input(input), type_name: None, layout: None };
        let mut captures = Captures::default();
        captures.add("v".into(), compiled);
        plan.points[0].captures = captures.into();
    };
    for (when, input, expected) in [
        (When::Before, Input::AtEntry(Register::General(iced_x86::Register::RSI)), Value::Unsigned(5)),
        (When::After, Input::AtEntry(Register::General(iced_x86::Register::RAX)), Value::Unsigned(0)),
        (When::Before, Input::AtEntry(Register::Xmm(0)), Value::Vector(100)),
        (When::After, Input::AtEntry(Register::Xmm(0)), Value::Fault(FaultKind::Unavailable.into())),
    ] {
        let guest = Fixture::new();
        guest.probe_changed(probe("leaf", when), |plan| shows(plan, input));
        let recording = run(&guest, &Subscribers::default(), vec![guest.cpu("leaf", &[2, 5])], |_| false);
        assert_eq!(records(&recording)[0].value("v"), Some(&expected), "{input:?}");
    }
    guest.probe_changed(probe("leaf", When::Before).capture(["rip - leaf"]), |plan| plan.points[0].stop = leaf + 4);
    assert_eq!(
        describe(&run(&guest, &Subscribers::default(), vec![guest.cpu("leaf", &[])], |_| false)),
        "before leaf 0x0"
    );
}

#[test]
fn a_module_and_a_task_give_up_only_their_own_calls() {
    let guest = Fixture::new();
    let modules = ["leaf", "outer"].map(|name| guest.enable(Module::new(name).probe(probe(name, When::Call))));
    let entries = Vec::from_iter(guest.arming.hooks().into_iter().filter(|hook| hook.before.is_some()));
    let (calls, slot) = (OpenCalls::new(guest.recorder.clone()), |hook: &Hook, task| (hook.probe.id, PhysAddr(task)));
    let all = Vec::from_iter(entries.iter().flat_map(|hook| [(hook, 1), (hook, 2)]));
    for &(entry, task) in &all {
        let call = Call {
            entry: entry.clone(),
            caller: VirtAddr(0),
            task,
            registers: [0; 16],
            arguments: None,
            recorded: None,
        };
        assert!(calls.enter(slot(entry, task), call));
    }
    calls.abandon_module(&modules[0]);
    calls.abandon_task(1);
    assert_eq!(Vec::from_iter(all.iter().map(|&(hook, task)| calls.leave(slot(hook, task)).len())), [0, 0, 0, 1]);
}

#[test]
fn ranges_nest_and_the_outermost_are_lost_past_the_limit() {
    let mut stamp = super::stamp::Stamp::default();
    assert_eq!(stamp.correlations.pop(), None);
    assert_eq!(Vec::from_iter((0..1026).filter_map(|id| stamp.correlations.push(id))), [0, 1]);
    assert_eq!(stamp.correlations.pop(), Some(1025));
}

#[test]
fn a_module_that_is_disabled_during_a_step_only_completes_its_pairs() {
    let guest = Fixture::new();
    let module =
        guest.enable(module([probe("leaf", When::After), probe("leaf", When::Both), probe("leaf_end", When::Before)]));
    let disables = |_: &Cpu| {
        module.is_enabled.store(false, std::sync::atomic::Ordering::Relaxed);
        false
    };
    assert_eq!(
        describe(&run(&guest, &Subscribers::default(), vec![guest.cpu("leaf", &[])], disables)),
        "before leaf #1, after leaf #1"
    );
}

#[test]
fn a_call_is_nested_within_its_own_task_and_abandoned_when_its_slot_is_used_again() {
    let guest = Fixture::new();
    guest.probe(probe("outer leaf", When::Call));
    let cpu = |function, task, below: u64| {
        let mut cpu = guest.cpu(function, &[]);
        (cpu.general[15], cpu.general[4]) = (task, cpu.general[4] - below);
        cpu
    };
    let cpus = vec![
        cpu("outer", 1, 0),
        cpu("leaf", 2, 0x100),
        cpu("leaf", 1, 0x200),
        cpu("leaf", 1, 0),
        cpu("leaf", 1, 0x300),
    ];
    let recording = run(&guest, &Subscribers::default(), cpus, |cpu| cpu.rip == at("outer").0);
    let expected = "enter outer #1 (never returned), enter leaf #2, return leaf #2, enter leaf #3<1, return leaf #3<1, \
        enter leaf #4, return leaf #4, enter leaf #5, return leaf #5";
    assert_eq!(describe(&recording), expected);
    assert_eq!(
        Vec::from_iter(records(&recording).iter().map(|it| it.task().unwrap().tid)),
        [1, 2, 2, 1, 1, 1, 1, 1, 1]
    );
    assert_eq!(recording.timeline().len(), 3);
}

#[test]
fn a_record_has_its_stack_its_overhead_and_what_callbacks_and_subscribers_make_of_it() {
    let (guest, subscribers, heard) =
        (Fixture::new(), Subscribers::default(), Arc::new(std::sync::Mutex::new(Vec::new())));
    let adds = probe("leaf", When::Call).stack(4).capture(["rdi"]).callback(|hit| {
        std::thread::sleep(4 * EXIT_COST);
        (0..2).for_each(|_| hit.add("large", vec![0; 300 << 10]));
        Err("refused".into())
    });
    guest.probe(adds);
    let times = Arc::new(std::sync::Mutex::new(Vec::new()));
    let (sink, timed) = (heard.clone(), times.clone());
    subscribers.add(Subscription::to(&[Kind::Call]), move |event: &Event<'_>, seen: &mut u32| {
        *seen += 1;
        assert_eq!(
            (event.probe, event.phase.is_some(), event.hit.map(|it| it.addr().0)),
            (Some("leaf"), true, Some(at("leaf").0))
        );
        sink.lock().unwrap().push((event.operation.to_owned(), event.id, event.arguments.len(), *seen));
        timed.lock().unwrap().push((event.time_ns, event.duration_ns, event.net_ns, event.depth));
    });
    let [enter, leave] = &records(&run(&guest, &subscribers, vec![guest.cpu("outer", &[])], |_| false))[..] else {
        panic!()
    };
    assert_eq!(*heard.lock().unwrap(), [("leaf".into(), Some(1), 3, 1), ("leaf".into(), Some(1), 2, 2)]);
    assert_eq!(Vec::from_iter(enter.stack().take(2).filter_map(|frame| frame.symbol)), ["leaf", "outer+0x5"]);
    assert_eq!(
        (leave.stack().count(), enter.caller().unwrap().symbol, enter.error()),
        (0, Some("outer+0x5"), Some("refused"))
    );
    assert_eq!(Vec::from_iter(enter.arguments().map(|it| it.value.payload_size() > 100)), [false, true, false]);
    assert_eq!(*times.lock().unwrap(), [enter, leave].map(|it| (it.time_ns(), it.duration_ns(), it.net_ns(), Some(0))));
    assert!((1..=leave.duration_ns().unwrap()).contains(&leave.overhead_ns().unwrap()));
}
