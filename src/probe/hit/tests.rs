use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::addr::VirtAddr;
use crate::config::{Mechanism, Module, Probe, When};
use crate::probe::fixture::{Fixture, at};
use crate::probe::notify::{Event, Kind, Subscribers, Subscription};
use crate::probe::patch::{SiteCache, View};
use crate::recording::{Record, Recording, Task};
use crate::report::Filter;
use crate::x86::Cpu;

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

/// Runs each of `cpus` in the emulator until its function returns, or `stops` says so before the instruction completes.
fn run(guest: &Fixture, subscribers: &Subscribers, cpus: Vec<Cpu>, stops: impl Fn(&Cpu) -> bool) -> Recording {
    let (calls, counts, hold) = (OpenCalls::new(guest.recorder.clone()), HitCounts::default(), guest.pause.hold());
    let access = &GuestAccess { vcpu: 0, memory: View(&guest.patches), layout: &guest.layout, tasks: &Machine };
    let rows = RowBuilder::new(&guest.recorder, &guest.places, &guest.warnings, subscribers.list());
    let (admission, tracker) = (Admission::new(0, &guest.recorder, &counts), CallTracker::new(&calls, &guest.program));
    let mut hits = HitHandler::new(access, admission, tracker, rows, Overhead::new(EXIT_COST));
    let (mut sites, mut hit) = (SiteCache::new(&guest.patches), Unfinished::default());
    for mut cpu in cpus {
        while guest.program.is_in_image(cpu.pc()) {
            let hooks = &sites.site(&cpu, cpu.rip).unwrap().hooks;
            hits.overhead.leave_guest();
            hits.observe(&cpu, hooks);
            hits.before(&mut hit, hooks, HitContext::new(access, &Machine, &cpu));
            if stops(&cpu) {
                break;
            }
            guest.emulate(&mut cpu);
            hits.after(&mut hit, HitContext::new(access, &Machine, &cpu));
            hits.overhead.enter_guest();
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
        assert_eq!((&*describe(&recording), [account.hits, account.counted]), (expected, counts), "row {row}");
    }
}

#[test]
fn a_site_on_an_edge_fires_only_if_the_branch_leads_there() {
    let guest = Fixture::new();
    let mut plan = guest.plan(&module([probe("branch_end", When::Before).capture(["rdi"])]));
    let point = &mut plan.probes[0].points[0];
    (point.stop, point.is_on_edge) = (VirtAddr(at("branch_jump").0), true);
    guest.arming.enable(&guest.pause.hold(), &guest.arming.add_module(plan)).unwrap();
    let recording =
        run(&guest, &Subscribers::default(), [1, 0, 2].map(|rdi| guest.cpu("branch", &[rdi])).into(), |_| false);
    assert_eq!(describe(&recording), "before branch+0x8 0x0");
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
    let cpus = vec![cpu("outer", 1, 0), cpu("leaf", 2, 0x100), cpu("leaf", 1, 0x200), cpu("leaf", 1, 0)];
    let recording = run(&guest, &Subscribers::default(), cpus, |cpu| cpu.rip == at("outer").0);
    let expected = "enter outer #1 (never returned), enter leaf #2, return leaf #2, enter leaf #3<1, return leaf #3<1, \
        enter leaf #4, return leaf #4";
    assert_eq!(describe(&recording), expected);
    assert_eq!(Vec::from_iter(records(&recording).iter().map(|it| it.task().unwrap().tid)), [1, 2, 2, 1, 1, 1, 1]);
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
    let sink = heard.clone();
    subscribers.add(Subscription::to(&[Kind::Call]), move |event: &Event<'_>, seen: &mut u32| {
        *seen += 1;
        sink.lock().unwrap().push((event.operation.to_owned(), event.id, event.arguments.len(), *seen));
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
    assert!((1..=leave.duration_ns().unwrap()).contains(&leave.overhead_ns().unwrap()));
}
