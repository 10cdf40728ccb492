//! The same jobs without the command line.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use guestflow::{
    Config, EndReason, Event, Filter, Guest, Kind, Mechanism, Module, ModuleHandle, Phase, Probe, Record, Recording,
    Subscription, Tracer, Value, VirtAddr, When,
};

use crate::harness::Ring::{Ring0, Ring3};
use crate::harness::{Ring, Trial, built, scaled, symbol, wait_until};

pub fn tests() -> Vec<Trial> {
    tests![
        switching_a_module_a_thousand_times_never_disturbs_the_guest[Ring0, Ring3],
        switching_jumps_never_disturbs_the_guest["spin", "own_interrupts"],
        one_of_two_modules_on_an_address_can_be_disabled,
        a_module_that_fails_to_enable_leaves_nothing_armed,
        a_module_is_added_cleared_and_read_while_the_guest_runs,
        a_callback_adds_values_and_its_error_is_noted,
        a_callback_can_disable_its_module,
        subscribers_get_pairs_with_their_own_data_and_batches,
        a_subscriber_takes_jumps_only_from_the_calls_that_it_hears_of,
        a_pause_within_a_trap_loses_no_count_of_a_jump,
        a_failure_on_the_only_vcpu_is_no_halt,
        markers_and_images_are_events,
        a_module_covers_a_flow_graph,
    ]
}

#[derive(Clone, Default)]
struct Console(Arc<Mutex<Vec<u8>>>);

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Console {
    fn text(&self) -> String {
        String::from_utf8(self.0.lock().unwrap().clone()).unwrap()
    }

    /// The sum of the counts that the guest printed.
    fn total(&self) -> u64 {
        self.text()
            .lines()
            .filter_map(|line| line.split_once("=0x"))
            .map(|(_, count)| u64::from_str_radix(count, 16).unwrap())
            .sum()
    }
}

fn tracer(image: &str, ring: Ring, cpus: u32, modules: impl IntoIterator<Item = Module>) -> (Tracer, Console) {
    let (mut config, console) = (Config::new(Guest::new(built(image))), Console::default());
    config.guest.cpus = cpus;
    config.guest.ring = if ring == Ring3 { guestflow::Ring::User } else { guestflow::Ring::Kernel };
    // Against a hang alone: each switch waits for every vCPU to be scheduled, which is slow on a busy machine.
    config.guest.timeout = Some(Duration::from_secs(900));
    config.modules.extend(modules);
    (Tracer::builder(&config).serial(console.clone()).build().unwrap(), console)
}

/// Runs a guest that checks itself.
fn passes(tracer: &Tracer) -> Recording {
    let recording = tracer.run().unwrap();
    let end = recording.end().unwrap();
    assert_eq!((end.reason, end.code), (EndReason::Exit, 0), "{:?}", end.crash);
    recording
}

/// Does `work` while the guest `spin` runs.
fn while_spinning(tracer: &Tracer, console: &Console, work: impl FnOnce() + Send) -> Recording {
    std::thread::scope(|scope| {
        let run = scope.spawn(|| passes(tracer));
        wait_until("the guest spins", || console.text().contains("spinning"));
        let outcome = scope.spawn(work).join();
        tracer.send_serial(b"q");
        outcome.and(run.join()).unwrap()
    })
}

fn records(recording: &Recording, filter: Filter) -> Vec<Record> {
    recording.records(&filter).unwrap().map(Result::unwrap).collect()
}

fn int(record: &Record, name: &str) -> u64 {
    record.value(name).and_then(Value::as_u64).unwrap()
}

fn on_bump(name: &str) -> Module {
    Module::new(name).probe(Probe::at("bump").name(name).capture(["rsi"]))
}

fn switching_a_module_a_thousand_times_never_disturbs_the_guest(ring: Ring) {
    let hits = Arc::new(AtomicU64::new(0));
    let counter = hits.clone();
    let probe = Probe::at("bump")
        .when(When::Both)
        .capture(["rdi", "rsi", "rax"])
        .callback(move |_| Ok(_ = counter.fetch_add(1, SeqCst)));
    let (tracer, console) = tracer("spin", ring, 4, [Module::new("m").probe(probe)]);
    let module = tracer.module("m").unwrap();
    let recording = while_spinning(&tracer, &console, || {
        for round in 0..scaled(1000) {
            module.disable().unwrap();
            module.enable().unwrap();
            let seen = hits.load(SeqCst);
            // Most rounds race with the first hit; these make sure that some are disabled in full flight.
            wait_until("a hit", || round % 4 != 0 || hits.load(SeqCst) != seen);
        }
    });
    let afters = records(&recording, Filter::new().phase(Phase::After));
    assert_eq!([2 * afters.len() as u64, recording.record_count()], [hits.load(SeqCst); 2]);
    assert!(afters.iter().all(|after| int(after, "rax") == int(after, "rdi").wrapping_add(int(after, "rsi"))));
}

/// The second guest may sit interrupted in a stub, or among the instructions that a jump is about to replace.
fn switching_jumps_never_disturbs_the_guest(guest: &str) {
    let (ring, sites) = if guest == "spin" {
        (Ring3, &["juggle+*", "juggle+5", "bump"][..])
    } else {
        (Ring0, &["work", "work_add", "work_long"][..])
    };
    // Where the host emulates ring 0, a jump there has to be asked for.
    let mechanism = |site: &str| if site.starts_with("work_") { Mechanism::Jump } else { Mechanism::Auto };
    let module = |site: &&str| Module::new(*site).probe(Probe::at(*site).count_only().mechanism(mechanism(site)));
    let (tracer, console) = tracer(guest, ring, 4, sites.iter().map(module));
    let recording = while_spinning(&tracer, &console, || {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..scaled(1000) {
            let module = tracer.module(sites[rng.usize(..sites.len())]).unwrap();
            module.disable().unwrap();
            std::thread::sleep(Duration::from_micros(rng.u64(..200)));
            module.enable().unwrap();
            std::thread::sleep(Duration::from_micros(rng.u64(..1000)));
        }
    });
    let last = recording.account(sites[sites.len() - 1]).unwrap();
    assert_eq!(last.mechanism, "jump");
    assert!((1..=console.total()).contains(&last.hits), "{last:?}");
}

fn one_of_two_modules_on_an_address_can_be_disabled() {
    let (tracer, console) = tracer("spin", Ring3, 2, [on_bump("kept"), on_bump("disabled")]);
    let mut at_disable = 0;
    let recording = while_spinning(&tracer, &console, || {
        let module = tracer.module("disabled").unwrap();
        wait_until("a record", || module.snapshot().unwrap().record_count() > 0);
        module.disable().unwrap();
        at_disable = module.snapshot().unwrap().record_count();
        wait_until("more records", || tracer.snapshot().unwrap().record_count() > 2 * at_disable + 10);
    });
    assert_eq!(["kept", "disabled"].map(|probe| recording.account(probe).unwrap().hits), [console.total(), at_disable]);
    assert_eq!(["kept", "disabled"].map(|probe| recording.account(probe).unwrap().was_disabled), [false, true]);
}

fn a_module_that_fails_to_enable_leaves_nothing_armed() {
    let too_many = Probe::at("entry+*").name("hardware").mechanism(Mechanism::Hardware);
    let (tracer, console) =
        tracer("shared_site", Ring0, 1, [on_bump("kept"), on_bump("failed").probe(too_many).disabled()]);
    let module = tracer.module("failed").unwrap();
    assert!(module.enable().unwrap_err().to_string().contains("debug registers"));
    assert!(!module.is_enabled());
    let recording = passes(&tracer);
    let accounts = ["kept", "failed", "hardware"]
        .map(|probe| recording.account(probe).map(|account| [account.armed, account.hits]).unwrap());
    assert_eq!(accounts, [[1, console.total()], [0, 0], [0, 0]]);
}

fn a_module_is_added_cleared_and_read_while_the_guest_runs() {
    let (tracer, console) = tracer("spin", Ring3, 1, []);
    let mut last_cleared = 0;
    let recording = while_spinning(&tracer, &console, || {
        let module = tracer.add_module(&on_bump("late")).unwrap();
        assert!(tracer.add_module(&on_bump("late")).is_err());
        wait_until("a record", || module.snapshot().unwrap().record_count() > 0);
        module.disable().unwrap();
        let before = records(&module.snapshot().unwrap(), Filter::new());
        last_cleared = before.len() as u64;
        module.clear();
        assert_eq!(module.snapshot().unwrap().record_count(), 0);
        module.enable().unwrap();
        wait_until("a new record", || module.snapshot().unwrap().record_count() > 0);
    });
    let steps = Vec::from_iter(records(&recording, Filter::new()).iter().map(|record| int(record, "rsi")));
    assert_eq!(steps, Vec::from_iter(steps[0]..=console.total()));
    assert_eq!(recording.account("late").unwrap().evicted, last_cleared);
}

fn a_callback_adds_values_and_its_error_is_noted() {
    let counts = VirtAddr(symbol("shared_site", "counts"));
    let probe = Probe::at("bump").capture(["rsi"]).callback(move |hit| {
        let step = hit.register("RSI").and_then(|value| value.as_u64()).ok_or("no rsi")?;
        hit.add("doubled", 2 * step);
        let mut count = [0; 8];
        hit.read(if step == 2 { VirtAddr(1 << 40) } else { counts }, &mut count)?;
        hit.add("count", u64::from_le_bytes(count));
        Ok(())
    });
    let recording = passes(&tracer("shared_site", Ring3, 1, [Module::new("m").probe(probe).max_hits(3)]).0);
    let shown = |record: &Record| {
        (Vec::from_iter(record.arguments().map(|argument| argument.text())).join(" "), record.error().map(String::from))
    };
    let expected = [("0x1 0x2 0x1", None), ("0x2 0x4", Some("not mapped: 0x10000000000")), ("0x3 0x6 0x3", None)];
    assert_eq!(
        Vec::from_iter(records(&recording, Filter::new()).iter().map(shown)),
        expected.map(|(values, error)| (values.into(), error.map(String::from)))
    );
}

fn a_callback_can_disable_its_module() {
    let handle = Arc::new(OnceLock::<ModuleHandle>::new());
    let own = handle.clone();
    let probe =
        Probe::at("bump").condition("vcpu == 1 && rsi == 7").callback(move |_| Ok(own.get().unwrap().disable()?));
    let (tracer, _) = tracer("shared_site", Ring3, 2, [Module::new("m").probe(probe)]);
    let module = handle.get_or_init(|| tracer.module("m").unwrap());
    assert_eq!(passes(&tracer).record_count(), 1);
    assert!(!module.is_enabled());
}

fn subscribers_get_pairs_with_their_own_data_and_batches() {
    let probe = Probe::at_each(["scale", "on_stack", "outer", "fill"])
        .when(When::Call)
        .capture(["args"])
        .capture_return(["retval"]);
    let (mut tracer, _) = tracer("typed_arguments-O2", Ring3, 1, [Module::new("m").probe(probe)]);
    assert_eq!(tracer.operations(Kind::Call), ["fill", "on_stack", "outer", "scale"]);
    let (seen, batched) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(Vec::new())));
    let (sink, batch_sink) = (seen.clone(), batched.clone());
    tracer.subscribe(
        Subscription::to(&[Kind::Call]).operation("o*").operation("fill"),
        move |event: &Event<'_>, at_entry: &mut String| {
            assert_eq!(std::thread::current().name(), Some("vcpu0"));
            match (event.phase, event.arguments.last()) {
                (Some(Phase::Enter), Some(last)) => {
                    *at_entry = format!("{} {} {}", event.operation, last.type_name, last.name)
                }
                (_, result) => {
                    sink.lock().unwrap().push(format!("{at_entry}: {:?}", result.map(|result| result.bytes()[0] as i8)))
                }
            }
        },
    );
    tracer.subscribe_buffered(move |batch| {
        assert_ne!(std::thread::current().name(), Some("vcpu0"));
        batch_sink.lock().unwrap().extend(batch.iter().map(Record::seq));
    });
    passes(&tracer);
    assert_eq!(
        *seen.lock().unwrap(),
        ["on_stack short int seventh: Some(-49)", "fill u32 * out: None", "outer u32 * out: None"]
    );
    assert_eq!(*batched.lock().unwrap(), Vec::from_iter(1..=8));
}

fn markers_and_images_are_events() {
    let (mut tracer, _) = tracer("leaves_markers", Ring3, 1, []);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let sink = seen.clone();
    tracer.subscribe(Subscription::to(Kind::ALL).operation("*load").operation("text"), move |event, (): &mut ()| {
        let subject = event
            .image
            .map_or_else(|| event.arguments[1].text(), |image| image.name.rsplit('/').next().unwrap().into());
        sink.lock().unwrap().push(format!("{} {subject}", event.operation));
    });
    tracer.marker("from the host");
    let recording = passes(&tracer);
    let expected = [
        "text from the host",
        "load leaves_markers.elf",
        "text hello",
        "load generated",
        "unload generated",
        "unload leaves_markers.elf",
    ];
    assert_eq!(*seen.lock().unwrap(), expected);
    assert_eq!(records(&recording, Filter::new().condition("text == 'from the host'"))[0].seq(), 1);
}

fn a_module_covers_a_flow_graph() {
    let (tracer, _) = tracer(
        "awkward_calls",
        Ring3,
        1,
        [Module::from_flow_graph("count_down", &["start=rdi"], &["left=rdi"], &["rax"])],
    );
    tracer.send_serial(b"t");
    let shown = |record: &Record| {
        record.arguments().map(|argument| format!("{}={}", argument.name, argument.text())).collect::<String>()
    };
    let values = Vec::from_iter(records(&passes(&tracer), Filter::new()).iter().map(shown));
    assert_eq!(values, ["start=0x5", "left=0x4", "left=0x3", "left=0x2", "left=0x1", "left=0x0", "rax=0x7"]);
}

fn a_subscriber_takes_jumps_only_from_the_calls_that_it_hears_of() {
    let probes = ["bump", "juggle"].map(|function| Probe::at(function).when(When::Call));
    let (mut tracer, console) = tracer("spin", Ring3, 1, [probes.into_iter().fold(Module::new("m"), Module::probe)]);
    let heard = Arc::new(AtomicU64::new(0));
    let counter = heard.clone();
    tracer.subscribe(Subscription::to(&[Kind::Call]).operation("ju*"), move |_, (): &mut ()| {
        _ = counter.fetch_add(1, SeqCst)
    });
    let recording = while_spinning(&tracer, &console, || {});
    assert_eq!(["bump", "juggle"].map(|name| &*recording.account(name).unwrap().mechanism), ["jump", "trap"]);
    assert_eq!(heard.load(SeqCst), 2 * console.total());
}

/// The guest calls the two functions in turn, and the trap's callback keeps it there until the pause has been asked for.
fn a_pause_within_a_trap_loses_no_count_of_a_jump() {
    let (shared, traps) = (Arc::new(OnceLock::<std::sync::Weak<Tracer>>::new()), Arc::new(AtomicU64::new(0)));
    let (own, counter) = (shared.clone(), traps.clone());
    let trap = Probe::at("juggle").callback(move |_| {
        if counter.fetch_add(1, SeqCst) + 1 == 10 {
            wait_until("the pause", || own.get().and_then(|it| it.upgrade()).is_some_and(|it| it.is_paused()));
        }
        Ok(())
    });
    let (tracer, console) =
        tracer("spin", Ring3, 1, [Module::new("m").probe(Probe::at("bump").count_only()).probe(trap)]);
    let tracer = Arc::new(tracer);
    shared.set(Arc::downgrade(&tracer)).unwrap();
    let mut at_pause = None;
    while_spinning(&tracer, &console, || {
        wait_until("the tenth trap", || traps.load(SeqCst) == 10);
        tracer.pause();
        at_pause = tracer.snapshot().unwrap().account("bump").map(|it| (it.mechanism.clone(), it.hits));
        tracer.resume();
    });
    assert_eq!(at_pause, Some(("jump".into(), 10)));
}

fn a_failure_on_the_only_vcpu_is_no_halt() {
    let (mut tracer, _) = tracer("shared_site", Ring0, 1, [Module::new("m").probe(Probe::at("bump"))]);
    tracer.subscribe(Subscription::to(&[Kind::Instruction]), |_, _: &mut ()| std::panic::resume_unwind(Box::new(())));
    assert!(tracer.run().err().unwrap().to_string().contains("vCPU 0: its thread panicked"));
}
