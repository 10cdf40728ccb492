//! PCI, the clock, fw_cfg, the debug console and the ways to reset.

use super::*;
use crate::bytes::pack;

#[test]
fn pci_has_the_functions_of_an_i440fx_machine() {
    let pc = Pc::new(&guest());
    let all = (0..32).flat_map(|slot| (0..8).map(move |function| (slot, function)));
    let found = all.map(|at| (at, pc.config(at, 0, 4), pc.config(at, 8, 4) >> 8)).filter(|it| it.1 != 0xffff_ffff);
    let expected = [
        ((0, 0), 0x1237_8086, 0x06_0000),
        ((1, 0), 0x7000_8086, 0x06_0100),
        ((1, 1), 0x7010_8086, 0x01_0180),
        ((1, 3), 0x7113_8086, 0x06_8000),
        ((2, 0), 0x1111_1234, 0x03_0000),
    ];
    assert_eq!(Vec::from_iter(found), expected);
    pc.configure((0, 0), 0, 4, 0);
    assert_eq!([pc.config((0, 0), 2, 2), pc.config((1, 0), 0x0e, 1)], [0x1237, 0x80]);
    // Another bus, and an address without its enable bit.
    for address in [0x8001_0000, 0] {
        pc.output(0xcf8, 4, address);
        assert_eq!([pc.input(0xcf8, 4), pc.input(0xcfc, 4)], [address, 0xffff_ffff]);
    }
}

#[test]
fn a_base_address_tells_its_size_and_counts_only_while_enabled() {
    let (pc, display) = (Pc::build(&guest(), Some(Target::Anything)).unwrap(), (2, 0));
    let size = |function, register| {
        pc.configure(function, register, 4, 0xffff_ffff);
        pc.config(function, register, 4)
    };
    assert_eq!([size(display, 0x10), size(display, 0x14), size((1, 1), 0x20)], [0xff00_0008, 0, 0xffff_fff1]);
    pc.configure(display, 0x10, 4, 0xe000_0000);
    for (command, place) in [(1, None), (2, Some(PhysAddr(0xe000_0000))), (0, None)] {
        pc.configure(display, 4, 2, command);
        assert_eq!(lock(&pc.wires).video, place);
    }
}

fn cmos(pc: &Pc, register: u8) -> u8 {
    pc.outb(0x70, &[0x80 | register]);
    pc.inb(0x71)
}

fn set_cmos(pc: &Pc, register: u8, value: u8) {
    pc.outb(0x70, &[register]);
    pc.outb(0x71, &[value]);
}

#[test]
fn the_clock_agrees_with_date_in_each_format() {
    let (pc, shop) = (Pc::new(&guest()), Workshop::new());
    assert_eq!([cmos(&pc, 0xa) & 0x7f, cmos(&pc, 0xb), cmos(&pc, 0xd)], [0x26, 2, 0x80]);
    for (mode, radix, hour) in [(2, 16, "%H"), (6, 10, "%H"), (0, 16, "%I")] {
        set_cmos(&pc, 0xb, mode);
        let date = || shop.run(&format!("date -u '+%C %y %m %d %w {hour} %M %H'"));
        let attempts = std::iter::repeat_with(|| (date(), [0x32, 9, 8, 7, 6, 4, 2].map(|it| cmos(&pc, it)), date()));
        let (text, found, _) = { attempts }.find(|(before, _, after)| before == after).unwrap();
        let mut fields = Vec::from_iter(text.split_whitespace().map(|it| u8::from_str_radix(it, radix).unwrap()));
        fields[4] += 1;
        fields[5] |= if mode == 0 && fields[7] >= 0x12 { 0x80 } else { 0 };
        assert_eq!(found, fields[..7]);
    }
}

#[test]
fn the_clock_interrupts_again_once_its_events_are_read() {
    let pc = Pc::new(&guest());
    set_cmos(&pc, 0xb, 0x42);
    for _ in 0..2 {
        while lock(&pc.wires).risen.is_empty() {
            std::thread::yield_now();
        }
        assert_eq!((pc.interrupts(), cmos(&pc, 0xc) & 0xc0), (vec![8], 0xc0));
    }
}

#[test]
fn cmos_has_the_sizes_of_memory_and_keeps_what_is_written() {
    let word = |pc: &Pc, first| u16::from_le_bytes([cmos(pc, first), cmos(pc, first + 1)]);
    for (memory, sizes) in [(32 << 20, [640, 0x7c00, 0x100, 0]), (5 << 30, [640, 0xffff, 0xbf00, 0x8000])] {
        let pc = Pc::new(&Guest { memory, cpus: 3, ..guest() });
        set_cmos(&pc, 0xf, 0xa);
        assert_eq!([0x15, 0x30, 0x34, 0x5b].map(|first| word(&pc, first)), sizes);
        assert_eq!([cmos(&pc, 0x5f), cmos(&pc, 0xf)], [2, 0xa]);
    }
}

fn item(pc: &Pc, key: u64, length: usize) -> Vec<u8> {
    pc.output(0x510, 2, key);
    pc.ins(0x511, 1, length)
}

/// A file of fw_cfg, found through its directory.
pub(super) fn file(pc: &Pc, name: &str) -> Vec<u8> {
    let big_endian = |bytes: &[u8]| bytes.iter().fold(0, |all, byte| all << 8 | u64::from(*byte));
    let entries = pc.ins(0x511, 1, 64 * big_endian(&item(pc, 0x19, 4)) as usize);
    let entry = entries.chunks(64).find(|entry| entry[8..].starts_with(format!("{name}\0").as_bytes())).unwrap();
    item(pc, big_endian(&entry[4..6]), big_endian(&entry[..4]) as usize)
}

/// Gives the control word that the device leaves.
pub(super) fn fw_cfg_dma(pc: &Pc, control: u32, length: u32, target: u64) -> Vec<u8> {
    pc.put(0x800, &[&control.to_be_bytes()[..], &length.to_be_bytes(), &target.to_be_bytes()].concat());
    pc.output(0x514, 4, 0);
    pc.output(0x518, 4, 0x800u32.swap_bytes().into());
    pc.get(0x800, 4)
}

#[test]
fn fw_cfg_gives_items_and_files_through_its_port() {
    let pc = Pc::build(&Guest { cpus: 3, memory: 4 << 30, ..guest() }, Some(Target::Anything)).unwrap();
    assert_eq!([0, 1, 5, 0x1234].map(|key| item(&pc, key, 5)), [b"QEMU\0", b"\x03\0\0\0\0", b"\x03\0\0\0\0", &[0; 5]]);
    assert_eq!([pc.ins(0x514, 4, 4), pc.ins(0x518, 4, 4)].concat(), b"QEMU CFG");
    let ram = pack(&[(0, 8), (3 << 30, 8), (1, 4), (4 << 30, 8), (1 << 30, 8), (1, 4)]);
    assert_eq!(file(&pc, "etc/e820")[..40], ram);
}

#[test]
fn fw_cfg_selects_skips_and_reads_by_dma() {
    let (application, [read, skip, select, write]) = (noise(1, 10_000), [2, 4, 8, 16]);
    let pc = Pc::build(&guest(), Some(Target::Application(application.clone()))).unwrap();
    pc.put(0x1f00, &[0xff; 20_001]);
    assert_eq!(fw_cfg_dma(&pc, 0x11 << 16 | select | skip, 100, 0), [0; 4]);
    assert_eq!(fw_cfg_dma(&pc, read, 20_000, 0x1f00), [0; 4]);
    assert_eq!(pc.get(0x1f00, 20_001), [&application[100..], &[0; 10_100], &[0xff]].concat());
    assert_eq!(fw_cfg_dma(&pc, select | read, 4, RAM as u64 - 2), [0, 0, 0, 1]);
    assert_eq!(fw_cfg_dma(&pc, select | write, 4, 0x1000), [0, 0, 0, 1]);
}

#[test]
fn only_stock_firmware_is_kept_off_the_console() {
    for (target, text, presence) in [(None, "ab\n", 0xe9), (Some(Target::Anything), "a\n", 0xff)] {
        let pc = Pc::build(&guest(), target).unwrap();
        [(0xe9, b'a'), (0x402, b'b'), (0xe9, b'\n')].into_iter().for_each(|(port, byte)| pc.outb(port, &[byte]));
        assert_eq!((&lock(&pc.wires).console[..], pc.inb(0xe9), pc.inb(0x402)), (text.as_bytes(), 0xe9, presence));
    }
}

#[test]
fn each_way_to_reset_or_power_off_ends_the_run_and_opening_a20_does_not() {
    let pc = Pc::new(&guest());
    assert!(pc.resets(0xcf9, 6) && pc.resets(0x64, 0xfe) && pc.resets(0x92, 1));
    assert!(!pc.resets(0xcf9, 2) && !pc.resets(0x64, 0xff) && !pc.resets(0x92, 2) && pc.inb(0x92) == 2);
    assert!(!pc.resets(0x64, 0xd1) && !pc.resets(0x60, 0xdf) && !pc.resets(0x64, 0xd1) && pc.resets(0x60, 0xde));
    for port in [0x604, 0xb004] {
        assert!(matches!(pc.write(Address::Port(port), 2, 0x2000), Response::End(Ending::PowerOff)));
    }
}
