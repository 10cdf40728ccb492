//! No sequence of accesses makes a device panic, hang, hoard memory, or change a file that is not the guest's to write.

use super::*;
use crate::config::DiskBus;
use crate::fixture::peak_heap;
use crate::vm::Key;

const SEEDS: u64 = 24;
const STEPS: usize = 2500;
const SIZE: usize = 64 << 10;
/// Each device's first port, and how many it has. The last two are where PCI's ranges start out.
const PORTS: [(u16, u16); 19] = [
    (0x60, 1),
    (0x64, 1),
    (0x70, 2),
    (0x80, 0x13),
    (0xe9, 1),
    (0x170, 8),
    (0x1ce, 3),
    (0x1f0, 8),
    (0x376, 1),
    (0x3b0, 0x30),
    (0x3c0, 10),
    (0x3f6, 10),
    (0x402, 1),
    (0x510, 12),
    (0x600, 12),
    (0xcf8, 8),
    (0xcfc, 4),
    (0xafc0, 0x80),
    (0xb070, 16),
];

/// How often each kind of transfer has taken place.
#[derive(Default, Debug)]
struct Transfers {
    pio: u32,
    bus_master: u32,
    cd: u32,
    virtio: u32,
    fw_cfg: u32,
}

fn number(rng: &mut Rng) -> u64 {
    let choices =
        [0, 1, u64::MAX, 1 << rng.u8(..64), rng.u64(..16), rng.u64(..256), rng.u64(..RAM as u64), rng.u64(..)];
    rng.choice(choices).unwrap()
}

/// Mostly `usual`.
fn near(rng: &mut Rng, usual: u64) -> u64 {
    if rng.u8(..8) == 0 { number(rng) } else { usual }
}

fn access(pc: &Pc, rng: &mut Rng) {
    let (first, count) = rng.choice(PORTS).unwrap();
    let (address, size) = match rng.u8(..12) {
        0 => (Address::Memory(PhysAddr(0xfcff_f000 + rng.u64(..4) * 0x100 + rng.u64(..0x40))), rng.usize(1..=8)),
        _ => (Address::Port(first + rng.u16(..count)), 1 << rng.u8(..3)),
    };
    match rng.u8(..3) {
        0 => _ = pc.devices.bus.read(address, &mut vec![0; size * rng.usize(1..20)], size),
        _ => _ = pc.write(address, size, number(rng)),
    }
}

/// Random accesses alone would hardly ever complete a command, so this gives one much as a driver would.
fn drive(pc: &Pc, rng: &mut Rng, transfers: &mut Transfers) {
    let [sector, count, start, length, select] = [5, 1, 0x1_0000, 2048, 0xe0].map(|usual| near(rng, usual));
    let issue = |command: Option<u64>| {
        let registers = [0, count, sector, sector >> 8, sector >> 16, select, command.unwrap()];
        ide::issue(pc, 0x1f0, registers.map(|it| it as u8));
    };
    let requests = pc.devices.drives.requests();
    let has_moved_data = || u32::from(pc.devices.drives.requests() > requests);
    match rng.u8(..10) {
        0 => {
            issue(rng.choice([0x20, 0x24, 0x30, 0x34, 0xc4, 0xc5, 0xc6, 0xec, 0x90]));
            pc.outsw(0x1f0, &noise(start, rng.usize(..1024)));
            transfers.pio += has_moved_data();
        }
        1 => {
            issue(rng.choice([0xc8, 0xca, 0x25, 0x35]));
            ide::run_dma(pc, 0x1f0, rng.bool(), &[(start, length), (number(rng), number(rng))]);
            transfers.bus_master += has_moved_data();
        }
        2 => {
            let opcode = rng.choice([0x03, 0x12, 0x25, 0x28, 0x28, 0x2a, 0x43, 0xa8]).unwrap();
            let bytes = [opcode, 0, 0, 0, 0, sector, 0, 0, count, 0].map(|usual| near(rng, usual) as u8);
            ide::packet(pc, 0x170, rng.bool(), length as u16, &bytes);
            ide::run_dma(pc, 0x170, true, &[(start, length)]);
            transfers.cd += has_moved_data();
        }
        3 => {
            virtio::Driver::legacy(pc, 3).request(pc, rng.u64(..2), sector, length);
            transfers.virtio += has_moved_data();
        }
        4 => {
            let left = chipset::fw_cfg_dma(pc, rng.u32(..0x28) << 16 | rng.u32(1..32), length as u32, start);
            transfers.fw_cfg += u32::from(left == [0; 4]);
        }
        5 => _ = pc.select_register(rng.choice([(0, 0), (1, 1), (1, 3), (2, 0), (3, 0)]).unwrap(), rng.u64(..256)),
        6 => display::set_extension(pc, &[(rng.u64(..12), number(rng))]),
        7 => _ = pc.devices.keyboard.as_ref().unwrap().press(&Key::first(&noise(start, 4)).unwrap()),
        8 => pc.put(rng.choice([0x500, 0x800, 0x8000, 0x8800]).unwrap() + rng.u64(..48), &number(rng).to_le_bytes()),
        _ => _ = pc.ins(rng.choice([0x1f0, 0x170]).unwrap(), 2, 2 * rng.usize(..600)),
    }
}

#[test]
fn no_sequence_of_accesses_does_harm() {
    let (shop, mut transfers, mut changed) = (Workshop::new(), Transfers::default(), 0);
    for seed in 0..SEEDS {
        let (disk, cdroms) = (Some(medium(&shop, 1, SIZE)), vec![medium(&shop, 2, SIZE)]);
        let (disk_writable, disk_bus) = (seed % 4 == 3, (seed % 3 == 0).then_some(DiskBus::Virtio));
        let (pc, mut rng) =
            (Pc::new(&Guest { disk, cdroms, disk_writable, disk_bus, ..guest() }), Rng::with_seed(seed));
        let peak = peak_heap(|| {
            for _ in 0..STEPS {
                if rng.u8(..4) == 0 { drive(&pc, &mut rng, &mut transfers) } else { access(&pc, &mut rng) }
            }
            pc.devices.display.as_ref().unwrap().screen(&pc.ram);
        });
        assert!(peak < 32 << 20, "seed {seed} took {peak} bytes");
        let is_unchanged = shop.read("1") == noise(1, SIZE);
        assert!(is_unchanged || disk_writable && shop.read("1").len() == SIZE, "seed {seed} harmed the disk");
        assert!(shop.read("2") == noise(2, SIZE), "seed {seed} changed the CD");
        changed += u32::from(!is_unchanged);
    }
    let Transfers { pio, bus_master, cd, virtio, fw_cfg } = transfers;
    assert!(changed > 0 && [pio, bus_master, cd, virtio, fw_cfg].iter().all(|count| *count >= 50), "{transfers:?}");
}
