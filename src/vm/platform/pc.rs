//! The machine `pc`: an i440FX with a PIIX, as far as firmware and small kernels touch them.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::acpi::{self, PCI_IRQS};
use super::{Devices, Wiring, firmware};
use crate::addr::PhysAddr;
use crate::config::{DiskBus, Guest};
use crate::error::{Result, bail};
use crate::image::{Image, Target};
use crate::sync::lock;
use crate::vm::bus::{Address, Bus, Device, Irq, Shifted};
use crate::vm::devices::debug_console::{self, DebugConsole};
use crate::vm::devices::display::{self, Display};
use crate::vm::devices::ide::{self, Channel};
use crate::vm::devices::keyboard::{self, Keyboard};
use crate::vm::devices::pci::{self, Function, Pci, Space};
use crate::vm::devices::storage::{Storage, Writes};
use crate::vm::devices::virtio::{self, Backend, Block, SharedFolder};
use crate::vm::devices::{cmos, delay, power};
use crate::vm::layout::{FRAME_BUFFER, Layout};
use crate::vm::video_memory::{self, VideoMemory};

const BRIDGE_SLOT: u32 = 1;
const DISPLAY_SLOT: u32 = 2;
const VIRTIO_SLOTS: Range<u32> = 3..32;
/// The first port of each IDE channel's two ranges, and its interrupt.
const IDE_CHANNELS: [(u16, u16, u32); 2] = [(0x1f0, 0x3f6, 14), (0x170, 0x376, 15)];
/// Without firmware, PCI's ports go below this. ACPI's registers then lie at 0xb000 too, as old kernels expect.
const PCI_PORTS_END: u32 = 0xb080;

/// Where stock firmware resets or looks for what this machine lacks: DMA and floppy controllers, further serial and parallel ports,
/// system management, a TPM, and the hot-plugging of CPUs. Naming these accesses would hide the guest's own.
const TRIED_BY_FIRMWARE: [Range<u16>; 13] = [
    0x2ff..0x300,
    0x3f2..0x3f3,
    0x0d..0x0e,
    0xd4..0xdb,
    0xb2..0xb4,
    0x2f9..0x2fb,
    0x3e9..0x3eb,
    0x2e9..0x2eb,
    0x378..0x379,
    0x37a..0x37b,
    0x278..0x279,
    0x27a..0x27b,
    0xaf00..0xaf0c,
];
const TPM: PhysAddr = PhysAddr(0xfed4_0000);

/// The name by which the guest mounts the shared folder at `index`, the writable ones last.
pub(crate) fn share_tag(index: usize) -> String {
    format!("share{index}")
}

pub(super) fn build(guest: &Guest, image: &Image, layout: &Layout, wiring: Wiring) -> Result<Devices> {
    let (mut devices, pci) = (Devices::common(&wiring), Arc::new(Pci::default()));
    let startup = image.startup.as_ref();
    let drives = Drives::new(guest, startup.map(|startup| &startup.target))?;
    let fw_cfg = firmware::configuration(guest, layout, startup, drives.boot_order())?;
    let keyboard = Arc::new(Keyboard::new(keyboard::IRQS.map(|number| wiring.irq(number))));
    let firmware_log = startup.is_none_or(|startup| !startup.is_stock).then(|| wiring.console.clone());

    let bus = &mut devices.bus;
    bus.add_ports(pci::PORTS, pci.clone());
    bus.add_ports(fw_cfg.ports(), Arc::new(fw_cfg));
    bus.add_ports(cmos::PORTS, Arc::new(firmware::cmos(layout, wiring.irq(cmos::IRQ))));
    bus.add_ports(port(keyboard::DATA_PORT), keyboard.clone());
    bus.add_ports(port(keyboard::COMMAND_PORT), Arc::new(Shifted(4, keyboard.clone())));
    bus.add_ports(debug_console::PORTS, Arc::new(DebugConsole(Some(wiring.console.clone()))));
    bus.add_ports(debug_console::FIRMWARE_PORTS, Arc::new(DebugConsole(firmware_log)));
    if startup.is_some() {
        TRIED_BY_FIRMWARE.into_iter().for_each(|ports| bus.add_ports(ports, Arc::new(delay::Delay)));
        bus.add_memory(TPM..TPM + 0x1000, Arc::new(delay::Delay));
    }
    add_chipset(&pci, bus);
    drives.attach(guest, &pci, &mut devices, &wiring)?;
    devices.display = Some(add_display(&pci, &mut devices.bus, wiring)?);
    if startup.is_none() {
        pci.configure(PCI_PORTS_END, (FRAME_BUFFER.0 + video_memory::SIZE) as u32);
    }
    Ok(Devices { keyboard: Some(keyboard), ..devices })
}

fn port(number: u16) -> Range<u16> {
    number..number + 1
}

fn add_chipset(pci: &Pci, bus: &mut Bus) {
    const HAS_SEVERAL_FUNCTIONS: u8 = 0x80;
    // The memory that the host bridge's PAM registers switch between ROM and RAM is always RAM, and starts as the ROM.
    pci.add(0, 0, Function::new(0x8086, 0x1237, 0x0600_0002));
    let isa = Function::new(0x8086, 0x7000, 0x0601_0000).with(0x0e, &[HAS_SEVERAL_FUNCTIONS]);
    pci.add(BRIDGE_SLOT, 0, isa.with(0x60, &PCI_IRQS.map(|irq| irq as u8)));

    // With APMC_EN set already, SeaBIOS does not try to set up system management mode.
    let power_management = Function::new(0x8086, 0x7113, 0x0680_0003).with(0x5b, &[2]);
    let registers = bus.add_window(64, Arc::new(power::Power::new()));
    pci.add(BRIDGE_SLOT, 3, power_management.with_bar(0x40, Space::Ports, 64, Box::new(move |it| registers.place(it))));
}

fn add_display(pci: &Pci, bus: &mut Bus, wiring: Wiring) -> Result<Arc<Display>> {
    let memory = Arc::new(VideoMemory::new()?);
    let display = Arc::new(Display::new(memory.clone()));
    for ports in display::PORTS {
        bus.add_ports(ports.clone(), Arc::new(Shifted(ports.start.into(), display.clone())));
    }
    let start = |address| if let Some(Address::Memory(addr)) = address { Some(addr) } else { None::<PhysAddr> };
    let place = Box::new(move |address| (wiring.place_video)(&memory, start(address)));
    let function = Function::new(0x1234, 0x1111, 0x0300_0000);
    pci.add(DISPLAY_SLOT, 0, function.with_bar(0x10, Space::Prefetchable, video_memory::SIZE as u32, place));
    Ok(display)
}

/// Where each disk and CD goes.
struct Drives {
    /// The master and the slave of the first channel, then of the second.
    ide: [Option<(ide::Kind, PathBuf)>; 4],
    virtio: Vec<PathBuf>,
    boots_from_cd: bool,
}

impl Drives {
    fn new(guest: &Guest, target: Option<&Target>) -> Result<Self> {
        let (mut disks, mut cds) = (Vec::from_iter(guest.disks().cloned()), guest.cdroms.clone());
        match target {
            Some(Target::Disk(path)) => disks.insert(0, path.clone()),
            Some(Target::Cdrom(path)) => cds.insert(0, path.clone()),
            _ => {}
        }
        let virtio = if guest.disk_bus == Some(DiskBus::Virtio) { std::mem::take(&mut disks) } else { Vec::new() };
        if disks.len() + cds.len() > 4 {
            bail!("IDE has room for four disks and CDs together; use --disk-bus virtio, or fewer CDs");
        } else if virtio.len() + guest.share.len() + guest.share_writable.len() > VIRTIO_SLOTS.len() {
            bail!("PCI has room for {} virtio disks and shared folders together; use fewer", VIRTIO_SLOTS.len());
        }
        // Guests look for the first CD at the second channel's master.
        let (mut ide, mut disks) = (<[_; 4]>::default(), disks.into_iter().map(|path| (ide::Kind::Disk, path)));
        [2, 3, 1, 0].into_iter().zip(cds).for_each(|(place, path)| ide[place] = Some((ide::Kind::Cd, path)));
        ide.iter_mut().filter(|place: &&mut Option<_>| place.is_none()).for_each(|place| *place = disks.next());
        Ok(Self { ide, virtio, boots_from_cd: !matches!(target, Some(Target::Disk(_))) })
    }

    /// The drives by their Open Firmware paths.
    fn boot_order(&self) -> Vec<String> {
        let on_ide = |places: [usize; 4], kind: ide::Kind| {
            let places = places.into_iter().filter(|place| self.ide[*place].as_ref().is_some_and(|it| it.0 == kind));
            Vec::from_iter(places.map(|it| format!("/pci@i0cf8/ide@{BRIDGE_SLOT},1/drive@{}/disk@{}", it / 2, it % 2)))
        };
        let on_virtio = VIRTIO_SLOTS.take(self.virtio.len()).map(|slot| format!("/pci@i0cf8/scsi@{slot:x}/disk@0,0"));
        let disks = [on_ide([0, 1, 2, 3], ide::Kind::Disk), on_virtio.collect()].concat();
        let cds = on_ide([2, 3, 1, 0], ide::Kind::Cd);
        if self.boots_from_cd { [cds, disks].concat() } else { [disks, cds].concat() }
    }

    fn attach(self, guest: &Guest, pci: &Pci, devices: &mut Devices, wiring: &Wiring) -> Result<()> {
        let (bus, activity) = (&mut devices.bus, &devices.drives);
        let writes = if guest.disk_writable { Writes::Kept } else { Writes::ThrownAway };
        let open = |(kind, path): (ide::Kind, PathBuf)| {
            let writes = if kind == ide::Kind::Cd { Writes::Refused } else { writes };
            Storage::open(&path, writes, activity.clone()).map(|storage| (kind, storage))
        };
        let (mut drives, mut bus_masters) = (self.ide.into_iter().map(|drive| drive.map(open).transpose()), Vec::new());
        for (command, control, irq) in IDE_CHANNELS {
            let mut next = || drives.next().unwrap_or(Ok(None));
            let channel: Arc<dyn Device> = Arc::new(Channel::new([next()?, next()?], wiring.irq(irq)));
            bus.add_ports(command..command + 8, channel.clone());
            bus.add_ports(port(control), Arc::new(Shifted(ide::CONTROL, channel.clone())));
            bus_masters.push(bus.add_window(8, Arc::new(Shifted(ide::BUS_MASTER, channel))));
        }
        let place = move |start: Option<Address>| {
            let shifted =
                |by: u16| if let Some(Address::Port(port)) = start { Some(Address::Port(port + by)) } else { None };
            bus_masters.iter().zip([0, 8]).for_each(|(window, by)| window.place(shifted(by)));
        };
        // Both channels are switched on.
        let controller = Function::new(0x8086, 0x7010, 0x0101_8000).with(0x40, &[0, 0x80, 0, 0x80]);
        pci.add(BRIDGE_SLOT, 1, controller.with_bar(0x20, Space::Ports, 16, Box::new(place)));

        let mut backends = Vec::<Box<dyn Backend>>::new();
        for path in &self.virtio {
            backends.push(Box::new(Block(Storage::open(path, writes, activity.clone())?)));
        }
        for (index, path) in guest.share.iter().chain(&guest.share_writable).enumerate() {
            let is_writable = index >= guest.share.len();
            backends.push(Box::new(SharedFolder::open(path, is_writable, share_tag(index), activity.clone())?));
        }
        let raised = Arc::default();
        for (slot, backend) in VIRTIO_SLOTS.zip(backends) {
            let function = virtio::attach_to_pci(backend, shared_irq(slot, &raised, wiring), bus);
            pci.add(slot, 0, function.with_interrupt(acpi::pci_irq(slot)));
        }
        Ok(())
    }
}

/// A slot's line is raised while any slot on it raises it. `raised` has a bit for each that does.
fn shared_irq(slot: u32, raised: &Arc<Mutex<u32>>, wiring: &Wiring) -> Irq {
    let (raised, line) = (raised.clone(), wiring.irq(acpi::pci_irq(slot)));
    let on_line =
        VIRTIO_SLOTS.filter(|other| acpi::pci_irq(*other) == acpi::pci_irq(slot)).fold(0, |all, it| all | 1 << it);
    Irq(Box::new(move |is_raised| {
        let mut raised = lock(&raised);
        *raised = *raised & !(1 << slot) | u32::from(is_raised) << slot;
        line.set(*raised & on_line != 0);
    }))
}
