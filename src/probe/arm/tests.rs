use std::sync::atomic::Ordering::Relaxed;

use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{Mechanism, Module, Probe, When};
use crate::probe::fixture::{Fixture, at};
use crate::probe::plan::Role;
use crate::symbols::tests::assert_refused;

const NONE: [&str; 0] = [];

fn trap(site: &str) -> Probe {
    Probe::at(site).name("p").mechanism(Mechanism::Trap)
}

fn hardware(sites: &[&str]) -> Module {
    Module::new("m").probe(Probe::at_each(sites.iter().copied()).mechanism(Mechanism::Hardware))
}

#[test]
fn a_probe_gets_the_patches_and_sites_of_its_kind() {
    let table: [(Probe, &[&str], &str, &str); _] = [
        (trap("leaf"), &["leaf"], "before", "trap"),
        (trap("leaf").when(When::After), &["leaf"], "after", "trap"),
        (trap("leaf").when(When::Both), &["leaf"], "before after", "trap"),
        (trap("tail").when(When::Call), &["leaf_end", "tail", "tail+0x3"], "enter return", "trap"),
        (trap("tail").when(When::Call).count_only(), &["tail"], "enter", "trap"),
        (trap("leaf").when(When::Blocks), &["leaf", "leaf_end"], "enter block return", "trap"),
        (
            trap("count_down").when(When::Blocks).count_only(),
            &["count_down", "count_down+0x3", "count_down+0x5"],
            "enter block block",
            "trap",
        ),
        (trap("leaf").arm_at("outer"), &["outer"], "before", "trap"),
        (trap("sum").mechanism(Mechanism::Auto), &["sum", "sum+0x4"], "before", "jump"),
        (trap("sum").mechanism(Mechanism::Auto).arm_at("outer"), &["outer"], "before", "jump"),
        (trap("leaf").mechanism(Mechanism::Hardware), &[], "before", "hardware"),
        (trap("leaf").mechanism(Mechanism::Hardware).arm_at("outer"), &["outer"], "before", "hardware"),
    ];
    for (row, (probe, patches, phases, mechanism)) in table.into_iter().enumerate() {
        let (guest, waits) = (Fixture::new(), probe.arm_at.is_some());
        let module = guest.probe(probe);
        let account = guest.recorder.snapshot().unwrap().accounts()[0].clone();
        guest.fetch("leaf");
        assert_eq!(guest.changed(), patches, "row {row}");
        let mut found = Vec::from_iter(account.site_hits.iter().map(|site| site.phase.name()));
        let mut expected = Vec::from_iter(phases.split(' '));
        [&mut found, &mut expected].into_iter().for_each(|phases| phases.sort_unstable());
        assert_eq!((found, &*account.mechanism, account.armed == 0), (expected, mechanism, waits), "row {row}");
        guest.arming.disable(&guest.pause.hold(), &module).unwrap();
        assert!(guest.changed().is_empty() && guest.patches.breakpoints().is_empty(), "row {row}");
    }
}

#[test]
fn a_trigger_arms_its_own_probe_alone() {
    let guest = Fixture::new();
    guest.enable(
        Module::new("m").probe(trap("leaf").arm_at("outer")).probe(trap("tail").arm_at("branch")).probe(trap("outer")),
    );
    guest.fetch("leaf");
    let trigger = guest.arming.hooks().into_iter().find(|hook| hook.is_trigger()).unwrap();
    guest.arming.pull_trigger(&guest.pause.hold(), &trigger, &guest.cpu("outer", &[])).unwrap();
    assert_eq!(guest.changed(), ["leaf", "outer", "branch"]);
    assert_eq!(guest.patches.reasons(at("outer"), VirtAddr(0)).len(), 1);
}

#[test]
fn enabling_again_restores_the_limit_but_not_a_spent_site() {
    let guest = Fixture::new();
    let module = guest.enable(Module::new("m").max_hits(1).probe(trap("leaf").once()).probe(trap("outer")));
    guest.arming.start();
    guest.fetch("leaf");
    let (hold, hooks) = (guest.pause.hold(), guest.arming.hooks());
    hooks[0].is_spent.store(true, Relaxed);
    guest.arming.retire(&hold, &hooks[0], at("leaf")).unwrap();
    assert_eq!(guest.changed(), ["outer"]);
    assert!(module.claim_record() && !module.claim_record() && hooks[1].is_armed_from_start.load(Relaxed));
    let was_disabled = || {
        guest.arming.disable(&hold, &module).unwrap();
        guest.arming.enable(&hold, &module).unwrap();
        guest.recorder.snapshot().unwrap().accounts()[0].was_disabled
    };
    assert_eq!([was_disabled(), was_disabled()], [false, true], "the first time, `max_hits` has stopped it");
    assert!(!module.is_exhausted() && !hooks[1].is_armed_from_start.load(Relaxed));
    assert_eq!(guest.patches.sites(at("_start")..at("far")), [at("outer")]);
}

#[test]
fn a_module_that_lacks_debug_registers_gets_none() {
    let guest = Fixture::new();
    guest.enable(hardware(&["leaf", "outer", "tail"]));
    let second = guest.arming.add_module(guest.plan(&hardware(&["branch", "far"])));
    assert_refused(guest.arming.enable(&guest.pause.hold(), &second), &["5 debug registers"]);
    assert_eq!((guest.patches.breakpoints().len(), second.is_enabled()), (3, false));
}

#[test]
fn freed_code_loses_its_sites_for_good() {
    let guest = Fixture::new();
    let module = guest.enable(Module::new("m").probe(trap("leaf")).probe(trap("outer")));
    let (hold, freed) = (guest.pause.hold(), at("leaf")..at("outer"));
    guest.patches.mark_freed(freed.clone());
    guest.arming.forget(&hold, freed).unwrap();
    guest.arming.disable(&hold, &module).and_then(|()| guest.arming.enable(&hold, &module)).unwrap();
    drop(hold);
    guest.probe(trap("leaf"));
    assert_eq!(guest.patches.sites(at("_start")..at("far")), [at("outer")]);
    assert!(!guest.patches.can_patch(guest.layout.area().start));
}

#[test]
fn a_site_outside_the_image_counts_as_armed_once_its_page_runs() {
    let (guest, addr) = (Fixture::new(), VirtAddr(0x20_0000));
    guest.probe_changed(trap("leaf"), |plan| (plan.points[0].addr, plan.points[0].stop) = (addr, addr));
    let (armed, page) = (|| guest.recorder.snapshot().unwrap().accounts()[0].armed, [PhysAddr(addr.0)]);
    assert_eq!(armed(), 0);
    assert!((0..30_000).all(|_| guest.patches.pages_due(&[], &page).is_empty()), "the code is being unpacked");
    guest.arming.mark_armed(&guest.patches.patch_pages(&guest.pause.hold(), &page).unwrap());
    assert_eq!(armed(), 1);
}

#[test]
fn a_program_gets_its_hooks_in_each_frame_that_holds_their_page() {
    let (guest, frames) = (Fixture::new(), [PhysAddr(0x20_0000), PhysAddr(0x30_0000)]);
    guest.probe_in_program(trap("dispatch").when(When::Call));
    let (hold, page) = (guest.pause.hold(), VirtAddr(at("leaf").page().0));
    assert_eq!(Vec::from_iter(guest.arming.probed_pages("tool")), [page]);
    assert!(guest.arming.probed_pages("other").is_empty());
    assert_eq!(
        [("tool", false), ("tool", true), ("other", false)]
            .map(|(name, is_module)| guest.arming.object(name, is_module).is_some()),
        [true, false, false]
    );
    guest.arming.arm_page(&hold, "tool", page + 4096, PhysAddr(0x10_0000)).unwrap();
    frames.into_iter().for_each(|frame| guest.arming.arm_page(&hold, "tool", page, frame).unwrap());

    let jump = guest.arming.hooks().into_iter().find(|hook| matches!(hook.point.role, Role::Exit(..))).unwrap();
    let Role::Exit(_, from) = &jump.point.role else { unreachable!() };
    let follow =
        |name| guest.arming.follow_jump(&hold, &jump, from, VirtAddr(at(name).0), &guest.cpu(name, &[])).unwrap();
    assert_eq!([follow("leaf"), follow("far")], [true, false], "no frame is known for the second's page");
    let sites = frames.map(|frame| ["leaf_end", "dispatch"].map(|name| frame + at(name).page_offset()));
    assert_eq!(guest.patches.sites(PhysAddr(0)..at("far") + 4096), sites.concat());
    assert_eq!(guest.changed(), NONE);
}
