use std::collections::{BTreeMap, BTreeSet};

use super::candidates::{Candidates, MAX_EXITS, Search};
use super::verify::{Comparison, Placement};
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::probe::fixture::{Fixture, at};
use crate::vm::Access;
use crate::x86::{Cpu, Memory};

const SLIDE: u64 = 0x10_0000;

/// Copies the guest's code to `start`.
fn copy_to(guest: &Fixture, start: PhysAddr) {
    guest.patches.ram.load(start, guest.program.code(VirtAddr(at("_start").0))).unwrap();
}

fn search_of(guest: &Fixture) -> Search {
    Search::new(vec![Candidates::new(&guest.program)])
}

fn update(search: &mut Search, guest: &Fixture, written: &[PhysAddr]) -> BTreeMap<PhysAddr, Access> {
    search.update(&*guest.patches.ram, &BTreeSet::from_iter(written.iter().map(|it| it.page())), &|_| false);
    search.pages()
}

#[test]
fn a_copy_closes_its_pages_for_as_long_as_it_is_there() {
    let (guest, page) = (Fixture::new(), PhysAddr(0x20_0000));
    let (mut search, fixed) = (search_of(&guest), (at("_start").page(), Access::Read));
    // It starts on one page, and the bytes by which it is known lie on the next.
    copy_to(&guest, page.back(1));
    assert_eq!(update(&mut search, &guest, &[]), [fixed].into());
    let closed = [(page.back(PAGE_SIZE), Access::None), (page, Access::None), fixed];
    assert_eq!(update(&mut search, &guest, &[page]), closed.into());
    guest.patches.ram.load(page, &[0; 512]).unwrap();
    assert_eq!(update(&mut search, &guest, &[]), [fixed].into());
    assert_eq!(update(&mut search, &guest, &[at("_start")]), [(fixed.0, Access::None)].into());
}

#[test]
fn copies_and_their_exits_are_bounded() {
    let (guest, pages) = (Fixture::new(), Vec::from_iter((0..200).map(|index| PhysAddr(0x10_0000 + index * 0x2000))));
    let mut search = search_of(&guest);
    pages.iter().for_each(|page| copy_to(&guest, *page));
    assert_eq!(update(&mut search, &guest, &pages).len(), 64 + 1);
    search.count_exits(pages[0], MAX_EXITS);
    assert_eq!([0, 1].map(|index| search.pages().contains_key(&pages[index])), [false, true]);
}

/// Compares a copy at [`SLIDE`] with the program, once `changes` are made to it.
fn place(changes: &[(&str, &[u8])], trap: Option<u8>) -> Result<Placement, VirtAddr> {
    let guest = Fixture::new();
    copy_to(&guest, at("_start") + SLIDE);
    changes.iter().for_each(|(name, bytes)| assert!(guest.patches.ram.write(at(name) + SLIDE, bytes)));
    let cpu = Cpu { rip: at("outer").0 + SLIDE, ..guest.cpu("outer", &[]) };
    Comparison { program: &guest.program, cpu: &cpu, memory: &*guest.patches.ram, trap }.place(VirtAddr(at("outer").0))
}

#[test]
fn only_the_same_code_is_taken_for_the_program() {
    let same = place(&[], None).unwrap();
    assert_eq!((same.slide, same.shift, same.pieces[0].start), (SLIDE, SLIDE, at("_start") + SLIDE));
    assert_eq!(place(&[("tail", &[0xcc])], None).err(), Some(VirtAddr(at("tail").0)));
    // `tail` starts with REX.W.
    assert_eq!(place(&[("tail", &[0xcc])], Some(0xcc)).unwrap().copied_traps, [(at("tail") + SLIDE, 0x48)]);
    // The operand of `mov $7, %eax`, as an address that has moved with the program, and as one that has not.
    let operand = |value: u64| [&[0xb8][..], &(value as u32).to_le_bytes()].concat();
    assert!(place(&[("far", &operand(7 + SLIDE))], None).is_ok());
    assert!(place(&[("far", &operand(7 + 2 * SLIDE))], None).is_err());
}

#[test]
fn code_that_has_yet_to_be_loaded_is_no_difference() {
    let placement = place(&[("dispatch", &[0; 64])], None).unwrap();
    assert_eq!(Vec::from_iter(placement.pieces.iter().map(|piece| piece.is_whole)), [false, true]);
}
