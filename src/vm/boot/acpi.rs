//! ACPI tables that list the CPUs and interrupt controllers, and say how to power off and reset.

use acpi_tables::sdt::Sdt;
use acpi_tables::{Aml, aml};

use crate::addr::PAGE_SIZE;
use crate::config::Guest;
use crate::vm::devices::{disk, power, reset};
use crate::vm::interrupts::TIMER_PIN;
use crate::vm::layout::{ACPI_TABLES, IO_APIC, LOCAL_APIC};

const OEM: [u8; 6] = *b"GSTFLW";
const HEADER_SIZE: u32 = 36;
/// The root pointer comes first, and the tables follow at this alignment.
const SLOT: usize = 64;

/// Everything, to be loaded at [`ACPI_TABLES`].
pub(super) fn tables(guest: &Guest) -> Vec<u8> {
    let mut all = vec![0; SLOT];
    let mut add = |table: &[u8]| {
        let addr = ACPI_TABLES.0 as u32 + all.len() as u32;
        all.extend(table);
        all.resize(all.len().next_multiple_of(SLOT), 0);
        addr
    };
    let (facs, dsdt) = (add(&[*b"FACS", 64u32.to_le_bytes()].concat()), add(dsdt(guest.disk.is_some()).as_slice()));
    let listed = [add(fadt(facs, dsdt).as_slice()), add(madt(guest.cpus).as_slice())];
    let (mut rsdt, mut xsdt) = (table(b"RSDT", HEADER_SIZE, 1), table(b"XSDT", HEADER_SIZE, 1));
    for addr in listed {
        rsdt.append(addr);
        xsdt.append(u64::from(addr));
    }
    let pointer = root_pointer(add(rsdt.as_slice()), add(xsdt.as_slice()));
    all[..pointer.len()].copy_from_slice(&pointer);
    all
}

fn table(signature: &[u8; 4], size: u32, revision: u8) -> Sdt {
    Sdt::new(*signature, size, revision, OEM, *b"GUESTFLW", 1)
}

/// Small kernels follow the 32-bit pointer alone, so both are there.
fn root_pointer(rsdt: u32, xsdt: u32) -> Vec<u8> {
    let checksum = |bytes: &[u8]| bytes.iter().fold(0u8, |sum, byte| sum.wrapping_sub(*byte));
    let first_version = [&b"RSD PTR \0"[..], &OEM, &[2], &rsdt.to_le_bytes()].concat();
    let mut bytes = [&first_version[..], &36u32.to_le_bytes(), &u64::from(xsdt).to_le_bytes(), &[0; 4]].concat();
    bytes[8] = checksum(&first_version);
    bytes[32] = checksum(&bytes);
    bytes
}

fn dsdt(has_disk: bool) -> Sdt {
    let mut soft_off = Vec::new();
    aml::Name::new("_S5_".into(), &aml::Package::new(vec![&aml::ZERO; 4])).to_aml_bytes(&mut soft_off);
    let mut dsdt = table(b"DSDT", HEADER_SIZE, 2);
    dsdt.append_slice(&soft_off);
    if has_disk {
        dsdt.append_slice(&disk_device());
    }
    dsdt
}

fn disk_device() -> Vec<u8> {
    const VIRTIO_MMIO: &str = "LNRO0005";
    let registers = aml::Memory32Fixed::new(true, disk::REGISTERS.0 as u32, PAGE_SIZE as u32);
    let (is_consumer, is_edge_triggered, is_active_low, is_shared) = (true, true, false, false);
    let interrupt = aml::Interrupt::new(is_consumer, is_edge_triggered, is_active_low, is_shared, disk::IRQ);
    let id = aml::Name::new("_HID".into(), &VIRTIO_MMIO);
    let resources = aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&registers, &interrupt]));
    let mut bytes = Vec::new();
    aml::Device::new("_SB_.DISK".into(), vec![&id, &resources]).to_aml_bytes(&mut bytes);
    bytes
}

fn fadt(facs: u32, dsdt: u32) -> Sdt {
    const SCI_IRQ: u16 = 9;
    const LEGACY_DEVICES_WITHOUT_VGA_OR_CMOS: u16 = 1 | 1 << 2 | 1 << 5;
    const WBINVD_NO_BUTTONS_AND_RESET: u32 = 1 | 1 << 4 | 1 << 5 | 1 << 10;
    let mut fadt = table(b"FACP", 244, 3);
    fadt.write_u32(36, facs);
    fadt.write_u32(40, dsdt);
    fadt.write_u16(46, SCI_IRQ);
    // Each block's port, and further on its length.
    let blocks = [(56, power::EVENT_PORT, 88, 4), (64, power::CONTROL_PORT, 89, 2), (76, power::TIMER_PORT, 91, 4)];
    for (port_at, port, length_at, length) in blocks {
        fadt.write_u32(port_at, port.into());
        fadt.write_u8(length_at, length);
    }
    fadt.write_u16(109, LEGACY_DEVICES_WITHOUT_VGA_OR_CMOS);
    fadt.write_u32(112, WBINVD_NO_BUTTONS_AND_RESET);
    fadt.write(116, acpi_tables::sdt::GenericAddress::io_port_address::<u8>(reset::CHIPSET_PORT));
    fadt.write_u8(128, reset::RESET_BIT);
    fadt
}

fn madt(cpus: u32) -> Sdt {
    const HAS_PICS: u32 = 1;
    let mut madt = table(b"APIC", HEADER_SIZE, 3);
    madt.append([LOCAL_APIC, HAS_PICS]);
    let mut entry = |kind: u8, ids: [u8; 2], words: &[u32], tail: &[u8]| {
        let body = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()).chain(tail.iter().copied()));
        madt.append_slice(&[&[kind, 4 + body.len() as u8], &ids, &body[..]].concat());
    };
    for cpu in 0..cpus as u8 {
        entry(0, [cpu, cpu], &[1], &[]); // an enabled processor
    }
    entry(1, [0, 0], &[IO_APIC, 0], &[]);
    entry(2, [0, 0], &[TIMER_PIN], &[0, 0]); // where IRQ 0 arrives
    madt
}
