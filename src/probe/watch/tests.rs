use std::sync::Arc;

use super::*;
use crate::addr::PhysAddr;
use crate::config::{On, Probe};
use crate::probe::fixture::Fixture;
use crate::probe::patch::View;
use crate::vm::{Access, Address};
use crate::x86::{self, Memory};

const ADDRESS: u64 = 0x20_0ffe;
/// Its four bytes lie in two frames that are far apart.
const PIECES: [(PhysAddr, u64); 2] = [(PhysAddr(0x20_0ffe), 2), (PhysAddr(0x30_0000), 2)];

fn watching(on: On) -> Fixture {
    let guest = Fixture::new();
    guest.probe(Probe::watch(format!("bytes({ADDRESS:#x}, 4)")).on(on));
    let hook = guest.patches.hooks_anywhere().remove(0);
    guest.watches.locate(
        &hook,
        Ok(Watched { owner: super::Owner::Probe(Arc::clone(&hook)), address: ADDRESS, pieces: PIECES.into() }),
    );
    guest.watches.arm(&guest.pause.hold(), vec![hook]).unwrap();
    guest
}

fn seen(observer: &Observer<'_>) -> Vec<String> {
    let mut all = Vec::new();
    observer.take_hits(|hit| all.push(format!("{} {:?} {:?}", hit.is_write, hit.bytes, hit.old_and_new)));
    all
}

#[test]
fn pages_are_protected_for_as_long_as_they_are_watched() {
    for (on, access) in [(On::Write, Access::Read), (On::Access, Access::None)] {
        let guest = watching(on);
        let allowed = || PIECES.map(|(addr, _)| guest.patches.ram.allowed(addr));
        assert_eq!(allowed(), [access; 2]);
        guest.watches.refuse(&guest.pause.hold(), PIECES[1].0, "no").unwrap();
        assert_eq!((allowed(), guest.watches.is_active()), ([Access::All; 2], false));
    }
}

#[test]
fn only_an_emulated_store_to_the_watched_bytes_is_a_hit() {
    let guest = watching(On::Write);
    let (observer, memory) = (guest.observer(), View(&guest.patches));
    for addr in [0x20_0ffd, 0x30_0001, 0x30_0002, 0x20_1000] {
        let mut cpu = guest.cpu("stores", &[addr]);
        cpu.set(iced_x86::Register::AL, 7);
        let (instruction, _) = x86::fetch(&cpu, &memory);
        observer.observe_emulation(&instruction, &mut cpu, |cpu| x86::emulate(&instruction, cpu, &memory)).unwrap();
    }
    assert_eq!(seen(&observer), ["true 3..4 [[0, 0, 0, 0], [0, 0, 0, 7]]"]);
}

#[test]
fn a_change_that_no_operand_explains_is_one_write_of_the_step() {
    let guest = watching(On::Write);
    let (mut observer, cpu) = (guest.observer(), guest.cpu("privileged", &[]));
    observer.keep(PIECES.map(|(addr, _)| addr.page()));
    guest.patches.ram.write(PhysAddr(0x20_0ffd), &[1, 0, 2]);
    guest.patches.ram.write(PhysAddr(0x30_0000), &[3, 0, 4]);
    observer.end_step(None, cpu.clone(), &cpu);
    assert_eq!(seen(&observer), ["true 1..3 [[0, 0, 0, 0], [0, 2, 3, 0]]"]);
}

#[test]
fn a_devices_reads_count_only_on_request() {
    let (read, written) = ("false 0..1 [[0, 0, 0, 0], [0, 0, 0, 0]]", "true 0..2 [[0, 0, 0, 0], [9, 9, 0, 0]]");
    for (on, expected) in [(On::Write, &[written][..]), (On::Access, &[read, written])] {
        let guest = watching(on);
        let observer = guest.observer();
        let memory = observer.memory_for(Some(Address::Port(1)));
        assert!(memory.read(PhysAddr(0x20_0ff0), &mut [0; 15]) && memory.write(PhysAddr(0x20_0ff0), &[9; 16]));
        assert_eq!(seen(&observer), expected);
    }
}
