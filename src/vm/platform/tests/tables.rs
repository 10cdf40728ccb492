//! The ACPI and MP tables, read as a kernel and as firmware read them.

use std::collections::BTreeMap;

use super::*;
use crate::vm::platform::{acpi, mp_table};

fn sum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_add(*byte))
}

fn field(bytes: &[u8], offset: usize, size: usize) -> u64 {
    little_endian(&bytes[offset..][..size])
}

/// Follows the root pointer at `root` to the tables of a PC with three CPUs.
fn check_acpi(pc: &Pc, root: u64) {
    let table = |addr: u64, signature: &[u8; 4]| {
        let bytes = pc.get(addr, field(&pc.get(addr, 8), 4, 4) as usize);
        assert!(bytes.starts_with(signature) && (sum(&bytes) == 0 || signature == b"FACS" && addr.is_multiple_of(64)));
        bytes
    };
    let root = pc.get(root, 36);
    assert_eq!((&root[..8], sum(&root[..20]), sum(&root), root[15]), (&b"RSD PTR "[..], 0, 0, 2));
    let (rsdt, xsdt) = (table(field(&root, 16, 4), b"RSDT"), table(field(&root, 24, 8), b"XSDT"));
    assert!(rsdt[36..].chunks(4).map(little_endian).eq(xsdt[36..].chunks(8).map(little_endian)));

    let (fadt, madt) = (table(field(&rsdt, 36, 4), b"FACP"), table(field(&rsdt, 40, 4), b"APIC"));
    table(field(&fadt, 36, 4), b"FACS");
    let (dsdt, pnp0a03) = (table(field(&fadt, 40, 4), b"DSDT"), b"_HID\x0c\x41\xd0\x0a\x03");
    assert!(dsdt.windows(9).any(|bytes| bytes == pnp0a03));
    assert_eq!((fadt[108], fadt[109] & 2), (0x32, 2), "the century's register, and an 8042");
    assert!(pc.resets(field(&fadt, 120, 8) as u16, fadt[128]));
    assert_eq!(pc.input(field(&fadt, 76, 4) as u16, 4) >> 24, 0, "a timer of 24 bits");

    let rests = std::iter::successors(Some(&madt[44..]), |it| Some(&it[it[1].into()..]).filter(|it| !it.is_empty()));
    let expected: [&[u8]; _] = [
        &[0, 8, 0, 0, 1, 0, 0, 0],
        &[0, 8, 1, 1, 1, 0, 0, 0],
        &[0, 8, 2, 2, 1, 0, 0, 0],
        &[1, 12, 0, 0, 0, 0, 0xc0, 0xfe, 0, 0, 0, 0],
        &[2, 10, 0, 0, 2, 0, 0, 0, 0, 0],
        &[2, 10, 0, 10, 10, 0, 0, 0, 0xd, 0],
        &[2, 10, 0, 11, 11, 0, 0, 0, 0xd, 0],
    ];
    assert_eq!(Vec::from_iter(rests.map(|rest| &rest[..rest[1].into()])), expected);
}

#[test]
fn acpi_describes_the_machine_without_firmware() {
    let guest = Guest { cpus: 3, ..guest() };
    let layout = Layout::new(&guest, &Image::new(Protocol::Multiboot, 0, Vec::new()), GuestTraits::default()).unwrap();
    let pc = Pc::new(&guest);
    pc.put(0xe_0000, &acpi::tables(&guest, &layout, PhysAddr(0xe_0000)));
    check_acpi(&pc, 0xe_0000);
}

#[test]
fn acpi_describes_the_machine_once_firmware_has_run_the_loader_script() {
    let (pc, mut places) = (Pc::build(&Guest { cpus: 3, ..guest() }, Some(Target::Anything)).unwrap(), BTreeMap::new());
    for command in chipset::file(&pc, "etc/table-loader").chunks(128) {
        let name = |at: usize| String::from_utf8_lossy(&command[at..at + 56]).trim_end_matches('\0').to_owned();
        let start = *places.entry(name(4)).or_insert_with(|| 0x1_0000 * field(command, 64, 1));
        match field(command, 0, 4) {
            1 => pc.put(start, &chipset::file(&pc, &name(4))),
            2 => {
                let (at, size) = (start + field(command, 116, 4), command[120].into());
                pc.put(at, &(little_endian(&pc.get(at, size)) + places[&name(60)]).to_le_bytes()[..size]);
            }
            kind => {
                let covered = pc.get(start + field(command, 64, 4), field(command, 68, 4) as usize);
                assert_eq!(kind, 3);
                pc.put(start + field(command, 60, 4), &[sum(&covered).wrapping_neg()]);
            }
        }
    }
    check_acpi(&pc, places["etc/acpi/rsdp"]);
}

#[test]
fn the_mp_table_lists_the_cpus_and_where_each_interrupt_arrives() {
    let bytes = mp_table::table(PhysAddr(0xf_8000), 2);
    assert_eq!((&bytes[..4], bytes[8], sum(&bytes[..16])), (&b"_MP_"[..], 1, 0));
    let table = &bytes[field(&bytes, 4, 4) as usize - 0xf_8000..];
    assert_eq!((&table[..4], field(table, 4, 2), sum(table)), (&b"PCMP"[..], table.len() as u64, 0));
    let (cpus, rest) = table[44..].split_at(2 * 20);
    assert_eq!([field(table, 34, 2), field(table, 36, 4)], [2 + rest.len() as u64 / 8, 0xfee0_0000]);
    assert_eq!(Vec::from_iter(cpus.chunks(20).map(|cpu| [cpu[0], cpu[1], cpu[3]])), [[0, 0, 3], [0, 1, 1]]);
    assert_eq!((&rest[..8], rest[8], field(rest, 12, 4)), (&b"\x01\0ISA   "[..], 2, 0xfec0_0000));
    let pins = BTreeMap::from_iter(rest[16..].chunks(8).filter(|it| it[0] == 3).map(|it| (it[5], it[7])));
    assert_eq!([0, 1, 2, 14].map(|irq| pins.get(&irq).copied()), [Some(2), Some(1), None, Some(14)]);
}
