//! Disks and CDs, by a driver written from ATA/ATAPI-6, MMC and the bus master's specification.

use super::*;
use crate::bytes::pack;
use crate::config::DiskBus;

const DISK: u16 = 0x1f0;
const CD: u16 = 0x170;
const DISK_SIZE: usize = 2100 * 512;
const CD_SIZE: usize = 40 * 2048;
const READY: u8 = 0x50;
const HAS_DATA: u8 = 0x58;
const FAILED: u8 = 0x51;

/// The disk has the noise of seed 1, and the CD that of seed 2.
fn machine(shop: &Workshop, disk_writable: bool) -> Pc {
    let (disk, cdroms) = (Some(medium(shop, 1, DISK_SIZE)), vec![medium(shop, 2, CD_SIZE)]);
    Pc::new(&Guest { disk, cdroms, disk_writable, ..guest() })
}

/// Writes the registers from the features to the command.
pub(super) fn issue(pc: &Pc, channel: u16, registers: [u8; 7]) {
    (channel + 1..).zip(registers).for_each(|(port, value)| pc.outb(port, &[value]));
}

fn command(pc: &Pc, command: u8, sector: u32, count: u8) {
    let [low, middle, high, top] = sector.to_le_bytes();
    issue(pc, DISK, [0, count, low, middle, high, 0xe0 | top, command]);
}

pub(super) fn packet(pc: &Pc, channel: u16, uses_dma: bool, limit: u16, bytes: &[u8]) {
    issue(pc, channel, [uses_dma.into(), 0, 0, limit as u8, (limit >> 8) as u8, 0xa0, 0xa0]);
    pc.outsw(channel, &[bytes, &[0; 12]].concat()[..12]);
}

/// The blocks that the CD drive sends, or its sense key.
fn ask_cd(pc: &Pc, limit: u16, bytes: &[u8]) -> Result<Vec<Vec<u8>>, u8> {
    packet(pc, CD, false, limit, bytes);
    let mut blocks = Vec::new();
    while pc.inb(CD + 7) == HAS_DATA {
        assert_eq!((pc.inb(CD + 2), pc.interrupts()), (2, vec![15]));
        blocks.push(pc.ins(CD, 2, usize::from(u16::from_le_bytes([pc.inb(CD + 4), pc.inb(CD + 5)]))));
    }
    assert_eq!((pc.inb(CD + 2), pc.interrupts()), (3, vec![15]));
    if pc.inb(CD + 7) == READY { Ok(blocks) } else { Err(pc.inb(CD + 1) >> 4) }
}

/// Starts the bus master of `channel` on `regions`, and gives its status once that is acknowledged.
pub(super) fn run_dma(pc: &Pc, channel: u16, is_read: bool, regions: &[(u64, u64)]) -> u8 {
    let ports = (pc.bar((1, 1), 4) as u16) + if channel == DISK { 0 } else { 8 };
    let mut table = Vec::from_iter(regions.iter().flat_map(|(start, size)| pack(&[(*start, 4), (*size, 2), (0, 2)])));
    *table.last_mut().unwrap() = 0x80;
    pc.put(0x500, &table);
    pc.output(ports + 4, 4, 0x500);
    pc.outb(ports, &[u8::from(is_read) << 3 | 1]);
    let status = pc.inb(ports + 2);
    pc.outb(ports, &[0]);
    pc.outb(ports + 2, &[6]);
    status ^ pc.inb(ports + 2)
}

#[test]
fn drives_show_their_kind_by_their_signature_and_identify_themselves() {
    let pc = machine(&Workshop::new(), false);
    for (channel, signature) in [(DISK, [1, 1, 1, 0, 0]), (CD, [1, 1, 1, 0x14, 0xeb])] {
        issue(&pc, channel, [9, 9, 9, 9, 9, 0xb0, 0xec]);
        assert_eq!(pc.inb(channel + 7), 0, "there is no slave");
        pc.outb(channel + 0x206, &[4, 0]);
        assert_eq!([1, 2, 3, 4, 5].map(|offset| pc.inb(channel + offset)), signature);
    }
    command(&pc, 0xec, 0, 0);
    let identity = pc.ins(DISK, 2, 512);
    let words = |first: usize, count: usize| little_endian(&identity[2 * first..][..2 * count]);
    assert_eq!([words(1, 1), words(3, 1), words(6, 1), words(60, 2), words(100, 4)], [2, 16, 63, 2100, 2100]);
    assert_eq!((words(49, 1) & 0x300, words(83, 1) & 0xc400, &identity[54..58]), (0x300, 0x4400, &b"UGSE"[..]));
    issue(&pc, CD, [0, 0, 0, 0, 0, 0xa0, 0xec]);
    assert_eq!([7, 1, 4, 5].map(|offset| pc.inb(CD + offset)), [FAILED, 4, 0x14, 0xeb]);
    pc.outb(CD + 7, &[0xa1]);
    assert_eq!(pc.ins(CD, 2, 512)[..2], [0xc0, 0x85]);
}

#[test]
fn sectors_are_read_by_each_kind_of_address_with_an_interrupt_before_each_block() {
    let (pc, disk) = (machine(&Workshop::new(), false), noise(1, DISK_SIZE));
    let expect = |first: usize, blocks: &[usize]| {
        let mut rest = &disk[512 * first..];
        for sectors in blocks {
            assert_eq!((pc.inb(0x3f6), pc.interrupts()), (HAS_DATA, vec![14]));
            assert_eq!(pc.ins(DISK, 4, 512 * sectors), rest.split_off(..512 * sectors).unwrap());
        }
        assert_eq!((pc.inb(DISK + 7), pc.interrupts()), (READY, vec![]));
    };
    command(&pc, 0x20, 0x123, 0);
    expect(0x123, &[1; 256]);
    issue(&pc, DISK, [0, 2, 5, 1, 0, 0xa3, 0x20]);
    expect((16 + 3) * 63 + 4, &[1, 1]);
    command(&pc, 0xc6, 0, 4);
    pc.interrupts();
    command(&pc, 0xc4, 2094, 6);
    expect(2094, &[4, 2]);
    // The high bytes of the count and of the address come first.
    (2..6).zip([1, 0, 0, 0]).for_each(|(offset, value)| pc.outb(DISK + offset, &[value]));
    command(&pc, 0x29, 7, 1);
    expect(7, &[&[4; 64][..], &[1]].concat());
}

#[test]
fn a_bad_command_fails_alone_and_interrupts_can_be_masked() {
    let pc = machine(&Workshop::new(), false);
    for (code, sector, outcome) in [(0x20, 2099, [FAILED, 0x10]), (0xa1, 0, [FAILED, 4]), (0xe7, 0, [READY, 0])] {
        command(&pc, code, sector, 2);
        assert_eq!(([pc.inb(DISK + 7), pc.inb(DISK + 1)], pc.interrupts()), (outcome, vec![14]));
    }
    pc.outb(0x3f6, &[2]);
    command(&pc, 0x20, 0, 1);
    assert_eq!((pc.inb(DISK + 7), pc.interrupts()), (HAS_DATA, vec![]));
}

#[test]
fn writes_are_read_back_and_reach_the_file_only_if_it_is_writable() {
    for is_writable in [false, true] {
        let (shop, old, new) = (Workshop::new(), noise(1, DISK_SIZE), noise(3, 2048));
        let pc = machine(&shop, is_writable);
        command(&pc, 0x30, 7, 2);
        for (sector, interrupts) in new[..1024].chunks(512).zip([vec![], vec![14]]) {
            assert_eq!((pc.inb(DISK + 7), pc.interrupts()), (HAS_DATA, interrupts));
            pc.outsw(DISK, sector);
        }
        assert_eq!((pc.inb(DISK + 7), pc.interrupts()), (READY, vec![14]));
        pc.put(0x1f00, &new[1024..]);
        command(&pc, 0xca, 9, 2);
        assert_eq!(run_dma(&pc, DISK, false, &[(0x1f00, 0x180), (0x2080, 0x280)]), 4);

        let changed = [&old[..7 * 512], &new, &old[11 * 512..]].concat();
        command(&pc, 0xc8, 0, 129);
        assert_eq!(run_dma(&pc, DISK, true, &[(0x2_0000, 0), (0x3000, 512)]), 4);
        assert!([pc.get(0x2_0000, 0x1_0000), pc.get(0x3000, 512)].concat() == changed[..129 * 512]);
        assert_eq!((pc.inb(DISK + 7), pc.interrupts()), (READY, vec![14, 14]));
        assert!(shop.read("1") == if is_writable { changed } else { old });
    }
}

#[test]
fn dma_fails_past_the_end_of_ram_or_of_its_table() {
    let pc = machine(&Workshop::new(), false);
    for region in [(RAM as u64 - 512, 1024), (0x1000, 512)] {
        command(&pc, 0xc8, 0, 2);
        assert_eq!((run_dma(&pc, DISK, true, &[region]), pc.inb(DISK + 7)), (6, FAILED));
    }
}

#[test]
fn a_cd_is_read_in_blocks_within_the_limit_or_by_dma() {
    let (pc, cd) = (machine(&Workshop::new(), true), noise(2, CD_SIZE));
    let blocks = ask_cd(&pc, 3000, &[0x28, 0, 0, 0, 0, 16, 0, 0, 2]).unwrap();
    assert_eq!(blocks, Vec::from_iter(cd[16 * 2048..18 * 2048].chunks(3000)));
    packet(&pc, CD, true, 0, &[0xa8, 0, 0, 0, 0, 39, 0, 0, 0, 1]);
    assert_eq!((run_dma(&pc, CD, true, &[(0x1000, 2048)]), pc.inb(CD + 7), pc.inb(CD + 2)), (4, READY, 3));
    assert_eq!(pc.get(0x1000, 2048), cd[39 * 2048..]);
}

#[test]
fn a_cd_describes_itself_and_its_last_failure() {
    let pc = machine(&Workshop::new(), true);
    let ask = |bytes: &[u8]| ask_cd(&pc, 512, bytes).map(|blocks| blocks.concat());
    assert_eq!([ask(&[0]), ask(&[0x12, 0, 0, 0, 2])], [Ok(vec![]), Ok(vec![5, 0x80])]);
    assert_eq!(ask(&[0x25]).unwrap(), [0, 0, 0, 39, 0, 0, 8, 0]);
    let tracks = [0, 18, 1, 1, 0, 0x14, 1, 0, 0, 0, 0, 0, 0, 0x14, 0xaa, 0, 0, 0, 0, 40];
    assert_eq!(ask(&[0x43, 0, 0, 0, 0, 0, 0, 0, 99]).unwrap(), tracks);
    // A read past the end, and a write.
    for (opcode, code) in [(0x28, 0x21), (0x2a, 0x20)] {
        assert_eq!(ask(&[opcode, 0, 0, 0, 0, 39, 0, 0, 2]), Err(5));
        let sense = ask(&[3, 0, 0, 0, 18]).unwrap();
        assert_eq!((sense.len(), sense[2], sense[12]), (18, 5, code));
    }
}

#[test]
fn drives_go_where_qemu_puts_them_and_the_image_boots_first() {
    let shop = Workshop::new();
    let [one, two, three, cd] = [1, 2, 3, 4].map(|seed| medium(&shop, seed, 2048));
    let three_drives = Guest { disk: Some(two), more_disks: vec![three], cdroms: vec![cd.clone()], ..guest() };
    let pc = Pc::build(&three_drives, Some(Target::Disk(one))).unwrap();
    for (channel, select, seed) in [(DISK, 0xe0, 1), (DISK, 0xf0, 2), (CD, 0xf0, 3)] {
        issue(&pc, channel, [0, 1, 0, 0, 0, select, 0x20]);
        assert_eq!(pc.ins(channel, 2, 512), noise(seed, 512));
    }
    pc.interrupts();
    assert_eq!(ask_cd(&pc, 2048, &[0x28, 0, 0, 0, 0, 0, 0, 0, 1]).unwrap(), [noise(4, 2048)]);
    let order = |pc: &Pc| String::from_utf8(chipset::file(pc, "bootorder")).unwrap().replace("/pci@i0cf8/", "");
    assert!(order(&pc).starts_with("ide@1,1/drive@0/disk@0\n") && order(&pc).ends_with("drive@1/disk@0\0"));

    assert_refused(Pc::build(&Guest { cdroms: vec![cd.clone(); 3], ..three_drives.clone() }, None), &["--disk-bus"]);
    let on_virtio = Guest { disk_bus: Some(DiskBus::Virtio), cdroms: Vec::new(), ..three_drives };
    let pc = Pc::build(&on_virtio, Some(Target::Cdrom(cd))).unwrap();
    assert_eq!(order(&pc), "ide@1,1/drive@1/disk@0\nscsi@3/disk@0,0\nscsi@4/disk@0,0\0");
}
