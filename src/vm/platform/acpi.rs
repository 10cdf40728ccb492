//! ACPI tables that list the CPUs, the interrupt controllers and the PCI bus, and say how to power off and reset.

use std::ops::Range;

use acpi_tables::sdt::Sdt;
use acpi_tables::{Aml, aml};

use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::bytes::{checksum, little_endian, pack};
use crate::config::{Guest, Machine};
use crate::vm::devices::{cmos, power, reset, virtio};
use crate::vm::interrupts::TIMER_PIN;
use crate::vm::layout::{IO_APIC, LOCAL_APIC, Layout};

/// The interrupts of PCI's four lines, as firmware routes them.
pub(super) const PCI_IRQS: [u32; 4] = [10, 10, 11, 11];

const OEM: [u8; 6] = *b"GSTFLW";
const HEADER_SIZE: u32 = 36;
/// The root pointer comes first, and the tables follow at this alignment.
const SLOT: usize = 64;
/// The root pointer's two addresses by offset and size, and its two checksums by offset and extent.
const ROOT_POINTERS: [(usize, usize); 2] = [(16, 4), (24, 8)];
const ROOT_CHECKSUMS: [(usize, Range<usize>); 2] = [(8, 0..20), (32, 0..36)];

/// The interrupt of the first pin in `slot`.
pub(super) fn pci_irq(slot: u32) -> u32 {
    PCI_IRQS[(slot as usize + 3) % 4]
}

/// The tables as if they lay at address 0, and what must be done to them anywhere else.
struct Tables {
    bytes: Vec<u8>,
    /// Where the tables point to each other, and with how many bytes.
    pointers: Vec<(usize, usize)>,
    /// Where each checksum goes, and what it covers. It is 0 so far.
    checksums: Vec<(usize, Range<usize>)>,
}

impl Tables {
    fn new(guest: &Guest, layout: &Layout) -> Self {
        let mut tables = Self { bytes: vec![0; SLOT], pointers: Vec::new(), checksums: Vec::new() };
        let facs = tables.bytes.len() as u32;
        tables.bytes.extend(b"FACS".iter().chain(&[64]).chain(&[0; 59]));
        let dsdt = tables.add(&dsdt(guest, layout), &[]);
        let fadt = tables.add(&fadt(facs, dsdt, layout.machine), &[(36, 4), (40, 4)]);
        let listed = [fadt, tables.add(&madt(guest.cpus, layout.machine), &[])];
        let (mut rsdt, mut xsdt) = (table(b"RSDT", HEADER_SIZE, 1), table(b"XSDT", HEADER_SIZE, 1));
        for addr in listed {
            rsdt.append(addr);
            xsdt.append(u64::from(addr));
        }
        // Small kernels follow the 32-bit pointer alone, so both are there.
        let (rsdt, xsdt) = (tables.add(&rsdt, &[(36, 4), (40, 4)]), tables.add(&xsdt, &[(36, 8), (44, 8)]));
        let root = [&b"RSD PTR \0"[..], &OEM, &[2], &pack(&[(rsdt.into(), 4), (36, 4), (xsdt.into(), 8)])].concat();
        tables.bytes[..root.len()].copy_from_slice(&root);
        tables
    }

    fn add(&mut self, table: &Sdt, pointers: &[(usize, usize)]) -> u32 {
        const CHECKSUM: usize = 9;
        let start = self.bytes.len();
        self.bytes.extend(table.as_slice());
        self.bytes[start + CHECKSUM] = 0;
        self.checksums.push((start + CHECKSUM, start..self.bytes.len()));
        self.pointers.extend(pointers.iter().map(|(offset, size)| (start + offset, *size)));
        self.bytes.resize(self.bytes.len().next_multiple_of(SLOT), 0);
        start as u32
    }
}

/// Everything, to be loaded at `start`.
pub(in crate::vm) fn tables(guest: &Guest, layout: &Layout, start: PhysAddr) -> Vec<u8> {
    let Tables { mut bytes, pointers, checksums } = Tables::new(guest, layout);
    for (offset, size) in pointers.into_iter().chain(ROOT_POINTERS) {
        let pointer = &mut bytes[offset..offset + size];
        pointer.copy_from_slice(&pack(&[(start.0 + little_endian(pointer), size)]));
    }
    for (offset, covered) in checksums.into_iter().chain(ROOT_CHECKSUMS) {
        bytes[offset] = checksum(&bytes[covered]);
    }
    bytes
}

/// The files of fw_cfg that have the tables, and the script by which firmware places them.
pub(super) fn for_firmware(guest: &Guest, layout: &Layout) -> [(&'static str, Vec<u8>); 3] {
    const ROOT: &str = "etc/acpi/rsdp";
    const REST: &str = "etc/acpi/tables";
    const IN_HIGH_MEMORY: u64 = 1;
    const BELOW_1_MIB: u64 = 2;
    let Tables { bytes, pointers, checksums } = Tables::new(guest, layout);
    let padded = |bytes: Vec<u8>, size: usize| bytes.into_iter().chain(std::iter::repeat(0)).take(size);
    let command = |kind: u32, files: &[&str], fields: &[(u64, usize)]| {
        let names = files.iter().flat_map(|name| padded(name.bytes().collect(), 56));
        padded(kind.to_le_bytes().into_iter().chain(names).chain(pack(fields)).collect(), 128)
    };
    let mut script = Vec::from_iter(command(1, &[ROOT], &[(16, 4), (BELOW_1_MIB, 1)]));
    script.extend(command(1, &[REST], &[(SLOT as u64, 4), (IN_HIGH_MEMORY, 1)]));
    for (file, pointers, checksums) in [(REST, &pointers[..], &checksums[..]), (ROOT, &ROOT_POINTERS, &ROOT_CHECKSUMS)]
    {
        for (offset, size) in pointers {
            script.extend(command(2, &[file, REST], &[(*offset as u64, 4), (*size as u64, 1)]));
        }
        for (offset, covered) in checksums {
            script.extend(command(3, &[file], &[*offset, covered.start, covered.len()].map(|it| (it as u64, 4))));
        }
    }
    [(ROOT, bytes[..36].into()), (REST, bytes), ("etc/table-loader", script)]
}

fn table(signature: &[u8; 4], size: u32, revision: u8) -> Sdt {
    Sdt::new(*signature, size, revision, OEM, *b"GUESTFLW", 1)
}

fn encode(object: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    object.to_aml_bytes(&mut bytes);
    bytes
}

fn dsdt(guest: &Guest, layout: &Layout) -> Sdt {
    let mut dsdt = table(b"DSDT", HEADER_SIZE, 2);
    dsdt.append_slice(&encode(&aml::Name::new("_S5_".into(), &aml::Package::new(vec![&aml::ZERO; 4]))));
    match layout.machine {
        Machine::Pc => dsdt.append_slice(&pci_bus(layout.area().end.0.next_multiple_of(1 << 20) as u32)),
        Machine::Micro if guest.disks().next().is_some() => dsdt.append_slice(&disk_device()),
        Machine::Micro => {}
    }
    dsdt
}

fn disk_device() -> Vec<u8> {
    const VIRTIO_MMIO: &str = "LNRO0005";
    let registers = aml::Memory32Fixed::new(true, virtio::REGISTERS.0 as u32, PAGE_SIZE as u32);
    let (is_consumer, is_edge_triggered, is_active_low, is_shared) = (true, true, false, false);
    let interrupt = aml::Interrupt::new(is_consumer, is_edge_triggered, is_active_low, is_shared, virtio::IRQ);
    let id = aml::Name::new("_HID".into(), &VIRTIO_MMIO);
    let resources = aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&registers, &interrupt]));
    encode(&aml::Device::new("_SB_.DISK".into(), vec![&id, &resources]))
}

/// Its devices may use the addresses from `memory_start` up to the I/O APIC.
fn pci_bus(memory_start: u32) -> Vec<u8> {
    use aml::AddressSpace;
    let memory = |first: u32, last: u32| {
        AddressSpace::new_memory(aml::AddressSpaceCacheable::NotCacheable, true, first, last, None)
    };
    let (buses, configuration) = (AddressSpace::new_bus_number(0u16, 0xff), aml::IO::new(0xcf8, 0xcf8, 1, 8));
    let ports = [AddressSpace::new_io(0u16, 0xcf7, None), AddressSpace::new_io(0xd00, 0xffff, None)];
    let (vga, rest) = (memory(0xa_0000, 0xb_ffff), memory(memory_start, IO_APIC - 1));
    let resources = aml::ResourceTemplate::new(vec![&buses, &configuration, &ports[0], &ports[1], &vga, &rest]);
    let mut routes = aml::PackageBuilder::new();
    for slot in 0..32u32 {
        routes.add_element(&aml::Package::new(vec![&(slot << 16 | 0xffff), &aml::ZERO, &aml::ZERO, &pci_irq(slot)]));
    }
    let names = [
        aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0A03")),
        aml::Name::new("_UID".into(), &aml::ZERO),
        aml::Name::new("_CRS".into(), &resources),
        aml::Name::new("_PRT".into(), &routes),
    ];
    encode(&aml::Device::new("_SB_.PCI0".into(), names.iter().map(|name| name as &dyn Aml).collect()))
}

fn fadt(facs: u32, dsdt: u32, machine: Machine) -> Sdt {
    const SCI_IRQ: u16 = 9;
    const LEGACY_DEVICES_WITHOUT_VGA_OR_CMOS: u16 = 1 | 1 << 2 | 1 << 5;
    const LEGACY_DEVICES_WITH_KEYBOARD: u16 = 3;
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
    let (century, devices) = match machine {
        Machine::Micro => (0, LEGACY_DEVICES_WITHOUT_VGA_OR_CMOS),
        Machine::Pc => (cmos::CENTURY, LEGACY_DEVICES_WITH_KEYBOARD),
    };
    fadt.write_u8(108, century);
    fadt.write_u16(109, devices);
    fadt.write_u32(112, WBINVD_NO_BUTTONS_AND_RESET);
    fadt.write(116, acpi_tables::sdt::GenericAddress::io_port_address::<u8>(reset::CHIPSET_PORT));
    fadt.write_u8(128, reset::RESET_BIT);
    fadt
}

fn madt(cpus: u32, machine: Machine) -> Sdt {
    const HAS_PICS: u32 = 1;
    const HIGH_LEVEL: u8 = 0xd;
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
    for irq in PCI_IRQS.into_iter().step_by(2).filter(|_| machine == Machine::Pc) {
        entry(2, [0, irq as u8], &[irq], &[HIGH_LEVEL, 0]);
    }
    madt
}
