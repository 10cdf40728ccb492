//! The MultiProcessor Specification's list of CPUs and interrupts, for a PC that starts without firmware.

use crate::addr::PhysAddr;
use crate::bytes::{checksum, pack};
use crate::vm::interrupts::TIMER_PIN;
use crate::vm::layout::{IO_APIC, LOCAL_APIC};

const REVISION: u8 = 4;
const POINTER_SIZE: u64 = 16;

/// The floating pointer and its table, to be loaded at `start`.
pub(in crate::vm) fn table(start: PhysAddr, cpus: u32) -> Vec<u8> {
    const FAMILY_6_WITH_FPU_AND_APIC: [(u64, usize); 3] = [(0x600, 4), (0x201, 4), (0, 8)];
    let processor =
        |id: u8| [vec![0, id, 0x14, if id == 0 { 3 } else { 1 }], pack(&FAMILY_6_WITH_FPU_AND_APIC)].concat();
    let isa_interrupt = |irq: u8| vec![3, 0, 0, 0, 0, irq, 0, if irq == 0 { TIMER_PIN as u8 } else { irq }];
    let mut entries = Vec::from_iter((0..cpus as u8).map(processor));
    entries.extend([b"\x01\x00ISA   ".to_vec(), [[2, 0, 0x11, 1], IO_APIC.to_le_bytes()].concat()]);
    entries.extend((0..16).filter(|irq| u32::from(*irq) != TIMER_PIN).map(isa_interrupt));

    let size = 44 + entries.iter().map(Vec::len).sum::<usize>() as u64;
    let counts = pack(&[(0, 6), (entries.len() as u64, 2), (LOCAL_APIC.into(), 4), (0, 4)]);
    let head = [b"PCMP", &pack(&[(size, 2), (REVISION.into(), 2)])[..], b"GUESTFLWPC          ", &counts].concat();
    let mut table = [head, entries.concat()].concat();
    table[7] = checksum(&table);
    let mut pointer = [&b"_MP_"[..], &pack(&[(start.0 + POINTER_SIZE, 4)]), &[1, REVISION], &[0; 6]].concat();
    pointer[10] = checksum(&pointer);
    [pointer, table].concat()
}
