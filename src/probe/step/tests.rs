use std::collections::VecDeque;

use iced_x86::Register::{RAX, RSP};

use super::*;
use crate::config::{Mechanism, Probe};
use crate::probe::fixture::{Fixture, at};
use crate::probe::patch::SiteCache;
use crate::vm::{Blocked, Store};

const TICK: Event = Event::Tick { number: 1, is_idle: false };
/// Memory that is on no probed page.
const DATA: u64 = 0x20_0000;

/// Changes the registers or memory before the step.
type Setup = fn(&mut Cpu, &Fixture);
/// What the CPU does in one run.
type Run = fn(&mut Cpu, &Fixture) -> Event;

/// A vCPU that does what a script says, and writes down what it is asked.
struct Scripted<'a> {
    guest: &'a Fixture,
    cpu: Cpu,
    script: VecDeque<Run>,
    log: std::cell::RefCell<Vec<String>>,
}

impl Scripted<'_> {
    fn note(&self, what: impl Into<String>) -> Result<()> {
        self.log.borrow_mut().push(what.into());
        Ok(())
    }
}

impl Processor for Scripted<'_> {
    fn cpu(&mut self) -> &mut Cpu {
        &mut self.cpu
    }

    fn run_within_step(&mut self, patches: &mut impl PatchSet) -> Result<Event> {
        let is_copy = self.cpu.rip >= self.guest.layout.scratch(0).0;
        self.note(if is_copy { "copy".into() } else { format!("run with {}", self.guest.changed().join(" ")) })?;
        let event = self.script.pop_front().expect("no run is left in the script")(&mut self.cpu, self.guest);
        assert_eq!(patches.is_patched(&self.cpu, self.cpu.rip), event == Event::Trap, "{event:?}");
        Ok(event)
    }

    fn forward(&mut self, event: &Event, _: &impl Memory, store: Store<'_>) -> Result<Option<&'static str>> {
        match event {
            Event::RamWrite { addr, bytes } => store(*addr, bytes)?,
            Event::Tick { .. } | Event::Marker(_) => {}
            _ => self.note("forward")?,
        }
        Ok(None)
    }

    fn halt(&self) -> Result<()> {
        self.note("halt")
    }

    fn has_stopped(&self) -> bool {
        false
    }

    fn msr(&self, _: u32) -> Option<u64> {
        None
    }

    fn mark_own_fault(&mut self) {
        self.note("own fault").unwrap();
    }

    fn end_msr(&mut self) -> Result<()> {
        Ok(())
    }

    fn block_interrupts(&mut self, block: bool) -> Result<()> {
        self.note(if block { "cli" } else { "sti" })
    }

    fn set_breakpoints(&mut self, addrs: Vec<VirtAddr>) -> Result<()> {
        assert!(addrs.is_empty());
        Ok(())
    }
}

struct Stepped {
    outcome: Outcome,
    cpu: Cpu,
    log: String,
    deferred: Vec<(Event, Cpu)>,
}

/// Steps the instruction at the label `site`, which has a trap, with rdi pointing at `data`.
fn step(guest: &Fixture, site: &str, data: u64, adjust: Setup, script: &[Run]) -> Stepped {
    guest.probe(Probe::at(site).mechanism(Mechanism::Trap));
    guest.fetch(site);
    let mut cpu = guest.cpu(site, &[data]);
    adjust(&mut cpu, guest);
    let decoded = SiteCache::new(&guest.patches).site(&cpu, cpu.rip).unwrap();
    let (is_debugging, scratch) = (cpu.flag(flags::AC), Some(guest.layout.scratch(0)));
    let mut vcpu = Scripted { guest, cpu, script: script.iter().copied().collect(), log: Default::default() };
    let defers = &|event: &Event| matches!(event, Event::Tick { .. } | Event::Marker(_));
    let mut stepper =
        Stepper::new(&guest.patches, &guest.pause, &guest.layout, &guest.warnings, guest.observer(), scratch, defers);
    let outcome = stepper.step(&mut vcpu, &decoded, is_debugging).unwrap();
    let log = vcpu.log.take().join(", ");
    assert!(vcpu.script.is_empty(), "{log}");
    assert_eq!([stepper.has_run_in_place(), stepper.has_run_in_place()], [log.contains("run with"), false]);
    let has_deferred = stepper.has_deferred();
    let deferred = stepper.take_deferred();
    assert_eq!(has_deferred, !deferred.is_empty());
    Stepped { outcome, cpu: vcpu.cpu, log, deferred }
}

fn as_is(_: &mut Cpu, _: &Fixture) {}

/// These tests take AC to mean that the guest has breakpoints of its own.
fn debugging(cpu: &mut Cpu, _: &Fixture) {
    cpu.rflags |= flags::AC;
}

/// Gives the guest an IDT of its own, in which #DB and #GP lead to `handler`.
fn with_idt(cpu: &mut Cpu, guest: &Fixture) {
    let handler = u128::from(at("handler").0);
    let gate = handler & 0xffff | 8 << 16 | 0x8e << 40 | handler >> 16 << 48;
    cpu.idt.base = VirtAddr(0x30_0000);
    [1, 13]
        .into_iter()
        .for_each(|vector| _ = guest.patches.ram.write(PhysAddr(0x30_0000 + 16 * vector), &gate.to_le_bytes()));
}

/// Runs the instruction at rip as far as rip is concerned.
fn completes(cpu: &mut Cpu, guest: &Fixture) -> Event {
    cpu.rip = x86::fetch(cpu, &View(&guest.patches)).0.next_ip();
    Event::Trap
}

/// Pushes `error_code` on an interrupt's frame, with RF set as after a fault.
fn enter_handler(cpu: &mut Cpu, guest: &Fixture, error_code: &[u64]) -> Event {
    let frame = [error_code, &[cpu.rip, 8, cpu.rflags | flags::RF, cpu.get(RSP), 0x10]].concat();
    cpu.set(RSP, DATA + 0x1000 - 8 * frame.len() as u64);
    guest.patches.ram.write(PhysAddr(cpu.get(RSP)), &Vec::from_iter(frame.iter().flat_map(|word| word.to_le_bytes())));
    cpu.rip = at("handler").0;
    Event::Trap
}

fn blocked(_: &mut Cpu, _: &Fixture) -> Event {
    Event::Blocked(Blocked::default())
}

#[test]
fn an_instruction_is_carried_out_the_cheapest_exact_way() {
    let faults: Run = |_, _| Event::Exception { vector: 14, error_code: Some(0) };
    let faults_in_place: Run = |cpu, guest| enter_handler(cpu, guest, &[0]);
    let code = at("leaf").0;
    let (completed, faulted) = (true, false);
    // The site, where rdi points, the setup and the script; then what the vCPU is asked, the outcome, and where rip is.
    type Row<'a> = (&'a str, u64, Setup, &'a [Run], &'a str, bool, &'a str);
    #[rustfmt::skip]
    let table: [Row<'_>; _] = [
        ("leaf", DATA, as_is, &[], "", completed, "leaf_end"),
        ("halts", DATA, as_is, &[], "halt", completed, "names_pit"),
        ("leaf", DATA, debugging, &[completes], "cli, run with leaf_end, sti", completed, "leaf_end"),
        ("copied", DATA, as_is, &[completes], "copy", completed, "privileged"),
        ("spins", DATA, debugging, &[|_, _| TICK], "cli, run with , sti", completed, "spins"),
        ("copied", DATA, as_is, &[faults], "copy, forward", faulted, "copied"),
        ("copied", DATA, as_is, &[|_, _| Event::Breakpoint, completes], "copy, forward, copy", completed, "privileged"),
        ("copied", DATA, as_is, &[blocked, completes], "copy, cli, run with privileged, sti", completed, "privileged"),
        ("copied", code, as_is, &[completes], "cli, run with privileged, sti", completed, "privileged"),
        ("copied", DATA, |cpu, _| cpu.rflags |= flags::TF, &[completes], "cli, run with privileged, sti", completed, "privileged"),
        ("copied", DATA, with_idt, &[completes], "cli, run with privileged handler, sti", completed, "privileged"),
        ("privileged", DATA, as_is, &[blocked, completes], "cli, run with stores, run with stores, sti", completed, "stores"),
        ("privileged", DATA, as_is, &[blocked, blocked, completes], "cli, run with stores, run with stores, forward, run with stores, sti", completed, "stores"),
        ("privileged", DATA, with_idt, &[faults_in_place], "cli, run with stores handler, sti, own fault", faulted, "handler"),
    ];
    for (row, (site, data, adjust, script, log, has_completed, end)) in table.into_iter().enumerate() {
        let guest = Fixture::new();
        let stepped = step(&guest, site, data, adjust, script);
        let outcome = if has_completed { Outcome::Completed } else { Outcome::Faulted };
        assert_eq!((&*stepped.log, stepped.outcome, stepped.cpu.rip), (log, outcome, at(end).0), "row {row}");
        assert_eq!(
            (guest.changed(), stepped.cpu.flag(flags::RF)),
            (vec![site.into()], stepped.cpu.flag(flags::AC)),
            "row {row}"
        );
    }
}

#[test]
fn a_vector_is_delivered_with_its_stack_open_and_a_trap_on_its_handler() {
    let guest = Fixture::new();
    guest.probe(Probe::at("far").mechanism(Mechanism::Trap));
    guest.fetch("far");
    let mut cpu = guest.cpu("leaf", &[]);
    with_idt(&mut cpu, &guest);
    cpu.set(RSP, at("far").0 + 4096);
    let script = [(|cpu, guest| enter_handler(cpu, guest, &[])) as Run].into();
    let mut vcpu = Scripted { guest: &guest, cpu, script, log: Default::default() };
    let mut stepper =
        Stepper::new(&guest.patches, &guest.pause, &guest.layout, &guest.warnings, guest.observer(), None, &|_| false);
    stepper.deliver(&mut vcpu, 13).unwrap();
    assert_eq!(
        (vcpu.log.take().join(", "), guest.changed()),
        ("cli, run with handler, sti".into(), vec!["far".into()])
    );
}

#[test]
fn the_end_of_the_run_ends_a_copy() {
    assert_eq!(step(&Fixture::new(), "copied", DATA, as_is, &[|_, _| Event::Stop]).outcome, Outcome::Faulted);
}

#[test]
fn a_store_over_probed_code_is_made_with_the_page_open() {
    let guest = Fixture::new();
    let stepped = step(&guest, "stores", at("stores").0 + 1, |cpu, _| cpu.set(RAX, 0x06), &[]);
    assert_eq!(
        (stepped.outcome, guest.byte(at("stores") + 1), guest.byte(at("stores"))),
        (Outcome::Completed, [6; 2], [0xcc, 0x88])
    );

    let writes: Run = |_, _| Event::RamWrite { addr: at("privileged") + 1, bytes: vec![0x32] };
    step(&guest, "privileged", DATA, as_is, &[writes, completes]);
    assert_eq!(guest.byte(at("privileged") + 1), [0x32; 2]);
}

#[test]
fn an_interrupt_shadow_survives_the_trap_after_its_instruction() {
    let enables: Run = |cpu, guest| {
        cpu.rflags |= flags::IF;
        completes(cpu, guest)
    };
    let enabled = |cpu: &mut Cpu, _: &Fixture| cpu.rflags |= flags::AC | flags::IF;
    let table: [(&str, Setup, Run, bool); _] = [
        ("enables", debugging, enables, true),
        ("enables", enabled, enables, false),
        ("loads_ss", as_is, completes, true),
        ("privileged", as_is, enables, false),
    ];
    for (site, adjust, run, has_shadow) in table {
        assert_eq!(step(&Fixture::new(), site, DATA, adjust, &[run]).cpu.interrupt_shadow, has_shadow, "{site}");
    }
}

#[test]
fn a_guest_that_steps_itself_has_completed_the_instruction_in_its_handler() {
    let traps: Run = |cpu, guest| {
        completes(cpu, guest);
        enter_handler(cpu, guest, &[])
    };
    let stepped = step(&Fixture::new(), "privileged", DATA, with_idt, &[traps]);
    assert!(matches!(stepped.outcome, Outcome::CompletedAndTrapped(cpu) if cpu.rip == at("stores").0));
}

#[test]
fn the_retry_of_a_fault_meets_a_hardware_breakpoint_again() {
    for has_breakpoint in [false, true] {
        let guest = Fixture::new();
        guest.probe(Probe::at(if has_breakpoint { "privileged" } else { "far" }).mechanism(Mechanism::Hardware));
        let cpu = step(&guest, "privileged", DATA, with_idt, &[|cpu, guest| enter_handler(cpu, guest, &[0])]).cpu;
        let saved_flags = paging::read_int(&cpu, &View(&guest.patches), cpu.stack_top() + 24, 8);
        assert_eq!(saved_flags, Some(flags::FIXED | if has_breakpoint { 0 } else { flags::RF }));
    }
}

#[test]
fn ticks_and_markers_within_a_step_are_kept_for_afterwards() {
    let in_copy = step(&Fixture::new(), "copied", DATA, as_is, &[|_, _| TICK, |_, _| TICK, completes]);
    let marks: Run = |cpu, _| {
        cpu.set(RAX, 5);
        Event::Marker(5)
    };
    let in_place = step(&Fixture::new(), "privileged", DATA, as_is, &[|_, _| TICK, marks, completes]);
    let kept = |it: Stepped| Vec::from_iter(it.deferred.into_iter().map(|(event, cpu)| (event, cpu.rip, cpu.get(RAX))));
    assert_eq!(kept(in_copy), vec![(TICK, at("copied").0, 0); 2]);
    assert_eq!(kept(in_place), [(TICK, at("privileged").0, 0), (Event::Marker(5), at("privileged").0, 5)]);
}

#[test]
fn a_tick_ends_a_step_that_has_missed_its_traps() {
    let past_trap: Run = |cpu, _| {
        cpu.rip = at("stores").0 + 1;
        TICK
    };
    let is_astray: Run = |cpu, _| {
        cpu.rip = at("far").0;
        TICK
    };
    let guest = Fixture::new();
    assert_eq!(step(&guest, "privileged", DATA, as_is, &[past_trap, is_astray]).outcome, Outcome::Faulted);
    assert!(
        guest.recorder.snapshot().unwrap().notes()[0].contains("unforeseen, so hits may be missing (first at odd+")
    );
}
