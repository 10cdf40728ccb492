use std::collections::BTreeSet;

use super::page::MAX_DATA_EXITS;
use super::*;
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::Probe;
use crate::probe::fixture::{Fixture, at};
use crate::vm::{Access, PatchSet, TrapInstruction};
use crate::x86::Memory;

const NONE: [&str; 0] = [];
const STUB: VirtAddr = VirtAddr(0x9000);

type Step = fn(&Fixture);

fn stop(name: &str, number: u64) -> [(Location, StopReason); 1] {
    [(Location::Memory(at(name)), StopReason::Os(number))]
}

/// With traps at `leaf` and `outer`, whose page has run.
fn patched() -> Fixture {
    let guest = Fixture::new();
    guest.patches.add(&guest.pause.hold(), [stop("leaf", 0), stop("outer", 0)].concat()).unwrap();
    guest.fetch("leaf");
    guest
}

fn access(guest: &Fixture) -> Access {
    guest.patches.ram.allowed(at("leaf"))
}

#[test]
fn a_page_follows_what_happens_to_it() {
    fn page() -> PhysAddr {
        at("leaf").page()
    }
    let run: Step = |it| it.fetch("leaf");
    let keep: Step = |it| it.patches.keep_unpatched(&it.pause.hold(), &[page()], true).unwrap();
    let release: Step = |it| it.patches.keep_unpatched(&it.pause.hold(), &[page()], false).unwrap();
    let rewrite: Step = |it| it.patches.write_code(&it.pause.hold(), at("outer"), &[0x90]).unwrap();
    let rewrite_operand: Step = |it| it.patches.write_code(&it.pause.hold(), at("leaf") + 3, &[0x3f]).unwrap();
    let bulk: Step = |it| it.patches.set_bulk_rewrite(&it.pause.hold(), Some([at("leaf")].into())).unwrap();
    let end_bulk: Step = |it| it.patches.set_bulk_rewrite(&it.pause.hold(), None).unwrap();
    let displace: Step = |it| it.patches.set_displaced(&it.pause.hold(), at("leaf"), true);
    let put_back: Step = |it| it.patches.set_displaced(&it.pause.hold(), at("leaf"), false);
    let unprotect: Step = |it| drop(it.patches.unprotect(&it.pause.hold(), page()).unwrap());
    let load: Step = |it| assert!(it.patches.ram.write(at("leaf"), &[0x48]));
    let patch_again: Step = |it| it.patches.patch_again(&it.pause.hold(), page()).unwrap();
    let open: Step = |it| assert!(it.patches.open(&it.pause.hold(), None).unwrap());
    let end_step: Step = |it| it.patches.end_step(&it.pause.hold()).unwrap();
    let share: Step = |it| it.patches.add(&it.pause.hold(), stop("leaf", 1)).unwrap();
    let remove: Step = |it| it.patches.remove(&it.pause.hold(), stop("leaf", 0)).unwrap();
    let remove_all: Step = |it| it.patches.remove_within(&it.pause.hold(), at("leaf")..at("tail")).unwrap();
    let table: [(&[Step], &[&str], Access); _] = [
        (&[], &["leaf", "outer"], Access::Read),
        (&[keep, run], &[], Access::None),
        (&[keep, keep, release, run], &[], Access::None),
        (&[keep, release], &[], Access::None),
        (&[keep, release, run], &["leaf", "outer"], Access::Read),
        (&[rewrite], &["outer"], Access::None),
        (&[rewrite, run], &["leaf", "outer"], Access::Read),
        (&[rewrite_operand], &["leaf", "leaf+0x3", "outer"], Access::Read),
        (&[bulk], &["outer"], Access::All),
        (&[bulk, end_bulk], &["leaf", "outer"], Access::Read),
        (&[keep, bulk], &[], Access::None),
        (&[keep, release, bulk], &["outer"], Access::All),
        (&[keep, release, end_bulk], &[], Access::None),
        (&[displace], &["outer"], Access::Read),
        (&[displace, put_back], &["leaf", "outer"], Access::Read),
        (&[displace, remove, share], &["outer"], Access::Read),
        (&[displace, remove_all, share, run], &["leaf"], Access::Read),
        (&[unprotect, rewrite], &["leaf", "outer"], Access::All),
        (&[unprotect, load], &["outer"], Access::All),
        (&[unprotect, load, patch_again], &["leaf", "outer"], Access::All),
        (&[open], &[], Access::All),
        (&[open, end_step], &["leaf", "outer"], Access::Read),
        (&[remove], &["outer"], Access::Read),
        (&[share, remove], &["leaf", "outer"], Access::Read),
        (&[remove_all], &[], Access::All),
        (&[remove_all, share], &[], Access::None),
    ];
    for (row, (steps, changed, allowed)) in table.into_iter().enumerate() {
        let guest = patched();
        let generation = guest.patches.generation();
        steps.iter().for_each(|step| step(&guest));
        assert_eq!(
            (guest.changed(), access(&guest)),
            (Vec::from_iter(changed.iter().map(|it| it.to_string())), allowed),
            "row {row}"
        );
        assert!(guest.patches.generation() > generation || steps.len() <= 1, "row {row}");
    }
}

#[test]
fn only_an_unpatched_page_that_is_not_kept_so_gets_patches() {
    let (guest, page, far) = (patched(), [at("leaf").page()], at("far").page());
    guest.probe(Probe::at("tail"));
    let (patches, hold) = (&guest.patches, guest.pause.hold());
    assert_eq!([patches.has_hooks(at("tail")), patches.has_hooks(at("leaf"))], [true, false]);
    assert_eq!([page[0], far, page[0] + 64 * 4096].map(|page| patches.may_have_sites(page)), [true, false, false]);
    patches.keep_unpatched(&hold, &page, true).unwrap();
    assert!(patches.pages_due(&page, &[]).is_empty() && patches.patch_pages(&hold, &page).unwrap().is_empty());
    patches.keep_unpatched(&hold, &page, false).unwrap();
    assert_eq!([patches.is_protected(page[0]), patches.is_protected(far)], [true, false]);
    assert_eq!(patches.unprotect(&hold, page[0]).unwrap().len(), 1);
    assert!(patches.patch_pages(&hold, &page).unwrap().is_empty() && !patches.is_protected(page[0]));
}

#[test]
fn a_site_at_the_end_of_a_page_has_its_port_hidden_and_is_not_cached() {
    let (guest, site) = (Fixture::with(TrapInstruction::Out, &[]), at("far").back(1));
    guest.patches.ram.load(site, &[0x24, 0x40]).unwrap();
    guest.patches.add(&guest.pause.hold(), [(Location::Memory(site), StopReason::Branch)]).unwrap();
    guest.fetch("leaf");
    assert_eq!([guest.byte(site), guest.byte(site + 1)], [[0xe7, 0x24], [0xe7, 0x40]]);
    let mut cache = SiteCache::new(&guest.patches);
    let [first, second] = [(); 2].map(|()| cache.site(&guest.cpu("leaf", &[]), site.0).unwrap());
    assert!(first.bytes.starts_with(&[0x24, 0x40]) && !std::rc::Rc::ptr_eq(&first, &second));
}

#[test]
fn busy_data_gets_a_page_its_patches_unless_its_code_was_rewritten() {
    for is_rewritten in [false, true] {
        let (guest, page) = (Fixture::new(), [at("leaf").page()]);
        guest.patches.add(&guest.pause.hold(), stop("leaf", 0)).unwrap();
        if is_rewritten {
            guest.patches.write_code(&guest.pause.hold(), at("leaf"), &[0x90]).unwrap();
        }
        let first_due = (1..=MAX_DATA_EXITS + 1).find(|_| guest.patches.pages_due(&[], &page) == page);
        assert_eq!(first_due, (!is_rewritten).then_some(20_000));
    }
}

#[test]
fn the_view_hides_patches_and_declines_writes_to_probed_instructions() {
    let guest = patched();
    assert_eq!(guest.byte(at("leaf")), [0xcc, 0x48]);
    let read_only = guest.layout.area().start;
    // An instruction may be 15 bytes long.
    for (addr, is_written) in
        [(at("leaf").back(1), true), (at("outer") + 14, false), (at("outer") + 15, true), (read_only, false)]
    {
        assert_eq!(View(&guest.patches).write(addr, &[1]), is_written, "{addr}");
    }
    guest.patches.keep_unpatched(&guest.pause.hold(), &[at("leaf").page()], true).unwrap();
    assert!(!View(&guest.patches).write(at("leaf"), &[1]));
    guest.patches.open(&guest.pause.hold(), None).unwrap();
    assert!(View(&guest.patches).write(at("leaf"), &[1]));
}

#[test]
fn a_step_unpatches_its_instruction_and_keeps_what_that_writes_over_a_trap() {
    let guest = patched();
    let hold = guest.pause.hold();
    guest.patches.begin_step(&hold, vec![at("leaf")], BTreeSet::from([at("leaf_end"), at("far")]));
    assert_eq!(guest.changed(), ["leaf_end", "outer", "far"]);
    guest.patches.write_code(&hold, at("leaf_end"), &[0x90]).unwrap();
    assert_eq!(guest.byte(at("leaf_end")), [0xcc, 0x90], "the step goes on");
    guest.patches.ram.write(at("far"), &[0x90]);
    guest.patches.end_step(&hold).unwrap();
    assert_eq!(
        [guest.byte(at("leaf_end")), guest.byte(at("far")), guest.byte(at("leaf"))],
        [[0x90; 2], [0x90; 2], [0xcc, 0x48]]
    );
}

#[test]
fn an_out_covers_a_port_that_would_not_exit_and_brings_the_idt_loads() {
    let guest = Fixture::with(TrapInstruction::Out, &["tail"]);
    assert!(!guest.patches.ever_had_traps());
    guest.patches.add(&guest.pause.hold(), stop("names_pit", 0)).unwrap();
    guest.fetch("leaf");
    assert_eq!(guest.changed(), ["tail", "names_pit", "names_pit+0x1"]);
    assert_eq!(guest.byte(at("names_pit") + 1), [0xe7, 0x40]);
    assert!(SiteCache::new(&guest.patches).site(&guest.cpu("tail", &[]), at("tail").0).unwrap().loads_idt);
    guest.patches.remove(&guest.pause.hold(), stop("names_pit", 0)).unwrap();
    assert_eq!(guest.changed(), ["tail"]);
}

/// With a jump over all of `sum`.
fn jumping() -> Fixture {
    let guest = Fixture::new();
    guest.probe(Probe::at("sum"));
    guest.fetch("sum");
    let (start, site) = (at("sum"), VirtAddr(at("sum").0));
    let span = SiteCache::new(&guest.patches).site(&guest.cpu("sum", &[]), start.0).unwrap().span.clone().unwrap();
    assert!(guest.patches.allows_jump(start, &span) && !guest.patches.has_jump(start));
    let fallbacks = vec![(PhysAddr(STUB.0), Fallback { site, next: None })];
    let jump = JumpPatch {
        original: span.bytes.clone(),
        jump: [0xe9, 1, 2, 3, 4],
        entries: vec![(site, STUB)],
        fallbacks: fallbacks.into(),
    };
    guest.patches.add_jump(&guest.pause.hold(), start, jump);
    guest
}

#[test]
fn a_jump_gives_way_to_traps_for_a_while_or_for_good() {
    const JUMP: u8 = 0xe9;
    fn breakpoint() -> [(Location, StopReason); 1] {
        [(Location::DebugRegister(VirtAddr(at("sum").0 + 4)), StopReason::Branch)]
    }
    // The change, then the span's first byte, how a vCPU goes on from there, and whether a jump is allowed.
    let table: [(Step, u8, SpanEntry, bool); _] = [
        (|_| {}, JUMP, SpanEntry::Stub(STUB), true),
        (|it| it.patches.add(&it.pause.hold(), stop("outer", 0)).unwrap(), JUMP, SpanEntry::Stub(STUB), true),
        (
            |it| it.patches.begin_step(&it.pause.hold(), vec![], [at("sum") + 4].into()),
            0xcc,
            SpanEntry::Stub(STUB),
            true,
        ),
        (|it| it.patches.begin_step(&it.pause.hold(), vec![at("sum")], [].into()), 0x48, SpanEntry::Stub(STUB), true),
        (
            |it| it.patches.keep_unpatched(&it.pause.hold(), &[at("sum").page()], true).unwrap(),
            0x48,
            SpanEntry::Stub(STUB),
            true,
        ),
        (|it| it.patches.set_bulk_rewrite(&it.pause.hold(), Some([].into())).unwrap(), 0xcc, SpanEntry::Trap, true),
        (|it| it.patches.remove_jumps(&it.pause.hold()), 0xcc, SpanEntry::NoStubYet, true),
        (
            |it| it.patches.write_code(&it.pause.hold(), at("sum") + 3, &[0x3f]).unwrap(),
            0xcc,
            SpanEntry::NoStubYet,
            true,
        ),
        (|it| it.patches.add(&it.pause.hold(), breakpoint()).unwrap(), 0xcc, SpanEntry::NoStubYet, false),
        (
            |it| it.patches.add(&it.pause.hold(), [(Location::Memory(at("sum") + 1), StopReason::Branch)]).unwrap(),
            0xcc,
            SpanEntry::NoStubYet,
            false,
        ),
        (|it| it.patches.set_displaced(&it.pause.hold(), at("sum") + 4, true), 0xcc, SpanEntry::NoStubYet, false),
        (|it| drop(it.patches.unprotect(&it.pause.hold(), at("sum").page())), 0xcc, SpanEntry::NoStubYet, false),
    ];
    for (row, (change, byte, entry, is_allowed)) in table.into_iter().enumerate() {
        let (guest, start) = (jumping(), at("sum"));
        let span = guest.arming.hooks()[0].point.jump.clone().unwrap().span;
        change(&guest);
        let found = (
            guest.byte(start),
            guest.patches.span_entry(start, VirtAddr(start.0)),
            guest.patches.allows_jump(start, &span),
        );
        assert_eq!(found, ([byte, 0x48], entry, is_allowed), "row {row}");
        assert_eq!(guest.patches.has_jump(start), entry != SpanEntry::NoStubYet, "row {row}");
    }
}

#[test]
fn the_cache_follows_the_table() {
    let guest = jumping();
    let (mut cache, cpu) = (SiteCache::new(&guest.patches), guest.cpu("sum", &[]));
    let first = cache.site(&cpu, cpu.rip).unwrap();
    assert_eq!((first.instruction.len(), first.hooks.len(), first.concerns_os), (4, 1, false));
    assert!(std::rc::Rc::ptr_eq(&first, &cache.site(&cpu, cpu.rip).unwrap()));
    assert_eq!(cache.site(&cpu, STUB.0).unwrap().fallback.unwrap().site, cpu.pc());
    assert_eq!([cpu.rip, STUB.0, at("outer").0].map(|ip| cache.is_patched(&cpu, ip)), [true, true, false]);

    let generation = cache.generation().unwrap();
    guest.arming.disable(&guest.pause.hold(), &guest.arming.modules()[0]).unwrap();
    assert!(!cache.is_patched(&cpu, cpu.rip) && cache.generation().unwrap() > generation);
    assert_eq!(guest.changed(), NONE);
    // Nothing tells the cache of a write to code without a patch.
    guest.patches.ram.write(at("sum"), &[0x90]);
    assert_eq!(cache.site(&cpu, cpu.rip).unwrap().instruction.len(), 1);
}
