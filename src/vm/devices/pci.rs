//! One PCI bus: the configuration ports, and each function's registers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crate::addr::PhysAddr;
use crate::bytes::little_endian;
use crate::sync::lock;
use crate::vm::bus::{Address, Device, Response, Window};

pub(in crate::vm) const PORTS: Range<u16> = 0xcf8..0xd00;
const DATA: u64 = 4;

const COMMAND: usize = 4;
const FIRST_BAR: usize = 0x10;
const INTERRUPT_LINE: usize = 0x3c;
/// From here on, the registers are the device's own.
const HEADER_END: usize = 0x40;
const DECODES_PORTS: u8 = 1;
const DECODES_MEMORY: u8 = 2;
/// Firmware takes this subsystem to mean that fw_cfg is there.
const VIRTUAL_MACHINE: [u16; 2] = [0x1af4, 0x1100];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::vm) enum Space {
    Ports = 1,
    Memory = 0,
    Prefetchable = 8,
}

/// Tells a device where the guest has put one of its ranges.
pub(in crate::vm) type Placer = Box<dyn Fn(Option<Address>) + Send>;

/// A base address register.
struct Bar {
    register: usize,
    space: Space,
    size: u32,
    place: Placer,
    placed_at: Option<Address>,
}

pub(in crate::vm) struct Function {
    registers: [u8; 256],
    /// The bits that the guest can change.
    writable: [u8; 256],
    bars: Vec<Bar>,
}

impl Function {
    /// `class` is followed by the subclass, the interface and the revision.
    pub fn new(vendor: u16, device: u16, class: u32) -> Self {
        let mut writable = [0; 256];
        writable[HEADER_END..].fill(0xff);
        (writable[COMMAND], writable[INTERRUPT_LINE]) = (7, 0xff);
        let function = Self { registers: [0; 256], writable, bars: Vec::new() };
        let words = |words: [u16; 2]| words.map(u16::to_le_bytes).concat();
        function.with(0, &words([vendor, device])).with(8, &class.to_le_bytes()).with(0x2c, &words(VIRTUAL_MACHINE))
    }

    /// Sets what registers hold at first.
    pub fn with(mut self, register: usize, bytes: &[u8]) -> Self {
        self.registers[register..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Gives it the pin INTA, which leads to `irq`.
    pub fn with_interrupt(self, irq: u32) -> Self {
        self.with(INTERRUPT_LINE, &[irq as u8, 1])
    }

    /// `body` follows the id and the link of each.
    pub fn with_capabilities(mut self, id: u8, bodies: &[Vec<u8>]) -> Self {
        let (mut link, mut next) = (0x34, HEADER_END);
        for body in bodies {
            self = self.with(link, &[next as u8]).with(next, &[id, 0]).with(next + 2, body);
            (link, next) = (next + 1, (next + 2 + body.len()).next_multiple_of(4));
        }
        self.writable[HEADER_END..next].fill(0);
        self.with(6, &[0x10])
    }

    /// Adds a range that `register` places. One in the header counts only while the command register says so.
    pub fn with_bar(mut self, register: usize, space: Space, size: u32, place: Placer) -> Self {
        self.writable[register..][..4].copy_from_slice(&size.wrapping_neg().to_le_bytes());
        self.bars.push(Bar { register, space, size, place, placed_at: None });
        self.with(register, &[space as u8])
    }

    pub fn with_window(self, index: usize, space: Space, size: u32, window: Window) -> Self {
        self.with_bar(FIRST_BAR + 4 * index, space, size, Box::new(move |start| window.place(start)))
    }

    fn write(&mut self, register: usize, bytes: &[u8]) {
        for ((old, writable), new) in self.registers[register..].iter_mut().zip(&self.writable[register..]).zip(bytes) {
            *old = *old & !writable | new & writable;
        }
        for bar in &mut self.bars {
            let start = little_endian(&self.registers[bar.register..][..4]) as u32 & bar.size.wrapping_neg();
            let (enable, address) = match bar.space {
                Space::Ports => (DECODES_PORTS, start.try_into().ok().map(Address::Port)),
                _ => (DECODES_MEMORY, Some(Address::Memory(PhysAddr(start.into())))),
            };
            let is_decoded = start != 0 && (bar.register >= HEADER_END || self.registers[COMMAND] & enable != 0);
            let address = address.filter(|_| is_decoded);
            if std::mem::replace(&mut bar.placed_at, address) != address {
                (bar.place)(address);
            }
        }
    }
}

#[derive(Default)]
pub(in crate::vm) struct Pci(Mutex<State>);

#[derive(Default)]
struct State {
    address: u32,
    /// By slot and number, as an address has them.
    functions: BTreeMap<u32, Function>,
}

impl Pci {
    pub fn add(&self, slot: u32, number: u32, function: Function) {
        lock(&self.0).functions.insert(slot << 3 | number, function);
    }

    /// Does the firmware's job: places each range downwards from these ends, in the order of the slots, and turns it on.
    pub fn configure(&self, mut ports_end: u32, mut memory_end: u32) {
        for function in lock(&self.0).functions.values_mut() {
            for (register, space, size) in
                Vec::from_iter(function.bars.iter().map(|it| (it.register, it.space, it.size)))
            {
                let end = if space == Space::Ports { &mut ports_end } else { &mut memory_end };
                *end = (*end - size) & size.wrapping_neg();
                function.write(register, &end.to_le_bytes());
            }
            function.write(COMMAND, &[0xff]);
        }
    }
}

impl State {
    /// The function and the register that `offset` among the data ports stands for.
    fn selected(&mut self, offset: u64) -> Option<(&mut Function, usize)> {
        const ENABLED: u32 = 1 << 31;
        let function = self.functions.get_mut(&(self.address >> 8 & 0xffff)).filter(|_| self.address & ENABLED != 0)?;
        Some((function, (self.address & 0xfc) as usize + (offset - DATA) as usize))
    }
}

impl Device for Pci {
    fn name(&self) -> &'static str {
        "pci"
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Response {
        let state = &mut *lock(&self.0);
        if offset < DATA {
            return Response::with(bytes, state.address >> (8 * offset));
        } else if let Some((function, register)) = state.selected(offset) {
            bytes.iter_mut().zip(&function.registers[register..]).for_each(|(byte, value)| *byte = *value);
        }
        Response::Done
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        let state = &mut *lock(&self.0);
        match (offset, bytes.try_into()) {
            (0, Ok(address)) => state.address = u32::from_le_bytes(address),
            (DATA.., _) if let Some((function, register)) = state.selected(offset) => function.write(register, bytes),
            _ => {}
        }
        Response::Done
    }
}
