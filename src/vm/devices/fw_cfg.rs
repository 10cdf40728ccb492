//! QEMU's firmware configuration device: numbered items and named files, read through a port or by DMA.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::config::Guest;
use crate::error::Result;
use crate::sync::lock;
use crate::vm::bus::{Device, Dma, Response};

const FIRST_PORT: u16 = 0x510;
const SELECT: u64 = 0;
const DATA: u64 = 1;
const DMA_HIGH: u64 = 4;
const DMA_LOW: u64 = 8;

const SIGNATURE: u16 = 0;
const INTERFACES: u16 = 1;
const RAM_SIZE: u16 = 3;
const CPU_COUNT: u16 = 5;
const MAX_CPUS: u16 = 0xf;
const DIRECTORY: u16 = 0x19;
const FIRST_FILE: u16 = 0x20;
const NAME_SIZE: usize = 56;

/// The keys of an item's size and of its bytes.
#[derive(Clone, Copy)]
pub(in crate::vm) struct Blob(pub u16, pub u16);

pub(in crate::vm) const KERNEL: Blob = Blob(0x08, 0x11);
pub(in crate::vm) const INITRD: Blob = Blob(0x0b, 0x12);
pub(in crate::vm) const CMDLINE: Blob = Blob(0x14, 0x15);
pub(in crate::vm) const SETUP: Blob = Blob(0x17, 0x18);

/// Bits of a DMA request's control word, whose upper half is the key to select.
pub(in crate::vm) mod control {
    pub const ERROR: u32 = 1;
    pub const READ: u32 = 2;
    pub const SELECT: u32 = 8;
    pub const WRITE: u32 = 16;
}

pub(in crate::vm) struct FwCfg {
    items: BTreeMap<u16, Vec<u8>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    key: u16,
    position: usize,
    /// Where the DMA request lies.
    request: u64,
}

impl FwCfg {
    /// With the few items that bare-metal test suites read, and no DMA.
    pub fn new(guest: &Guest) -> Self {
        let cpus = (guest.cpus as u16).to_le_bytes();
        let items: [(u16, &[u8]); _] = [
            (SIGNATURE, b"QEMU"),
            (INTERFACES, &[1]),
            (RAM_SIZE, &guest.memory.to_le_bytes()),
            (CPU_COUNT, &cpus),
            (MAX_CPUS, &cpus),
        ];
        Self { items: items.into_iter().map(|(key, bytes)| (key, bytes.into())).collect(), state: Mutex::default() }
    }

    /// Adds files and their directory, and DMA.
    pub fn with_files(mut self, files: BTreeMap<&str, Vec<u8>>) -> Self {
        let mut directory = Vec::from((files.len() as u32).to_be_bytes());
        for (key, (name, bytes)) in (FIRST_FILE..).zip(files) {
            directory.extend([(bytes.len() as u32).to_be_bytes(), (u32::from(key) << 16).to_be_bytes()].as_flattened());
            directory.extend(name.bytes().chain(std::iter::repeat(0)).take(NAME_SIZE));
            self.items.insert(key, bytes);
        }
        self.items.extend([(DIRECTORY, directory), (INTERFACES, vec![3])]);
        self
    }

    pub fn add_item(&mut self, key: u16, bytes: Vec<u8>) {
        self.items.insert(key, bytes);
    }

    pub fn add_blob(&mut self, Blob(size_key, key): Blob, bytes: Vec<u8>) {
        self.items.extend([(size_key, (bytes.len() as u32).to_le_bytes().into()), (key, bytes)]);
    }

    pub fn ports(&self) -> Range<u16> {
        FIRST_PORT..FIRST_PORT + if self.items.contains_key(&DIRECTORY) { 12 } else { 2 }
    }

    /// Passes over the next `length` bytes of the selected item, and gives those that it has.
    fn advance(&self, state: &mut State, length: usize) -> &[u8] {
        let rest = self.items.get(&state.key).and_then(|item| item.get(state.position..)).unwrap_or_default();
        let bytes = &rest[..length.min(rest.len())];
        state.position += bytes.len();
        bytes
    }
}

impl Device for FwCfg {
    fn name(&self) -> &'static str {
        "fw_cfg"
    }

    /// Past the end of an item, and for unknown keys, there are zeros.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Response {
        let found = match offset {
            DATA => self.advance(&mut lock(&self.state), bytes.len()),
            DMA_HIGH.. => b"QEMU CFG".get((offset - DMA_HIGH) as usize..).unwrap_or_default(),
            _ => return Response::Unanswered,
        };
        bytes.iter_mut().zip(found.iter().chain(std::iter::repeat(&0))).for_each(|(byte, value)| *byte = *value);
        Response::Done
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        let state = &mut *lock(&self.state);
        match (offset, bytes) {
            (SELECT, &[low, high]) => (state.key, state.position) = (u16::from_le_bytes([low, high]), 0),
            (DMA_HIGH, &[a, b, c, d]) => state.request = u64::from(u32::from_be_bytes([a, b, c, d])) << 32,
            (DMA_LOW, &[a, b, c, d]) => {
                state.request |= u64::from(u32::from_be_bytes([a, b, c, d]));
                return Response::StartDma;
            }
            _ => return Response::Unanswered,
        }
        Response::Done
    }

    fn transfer(&self, dma: &Dma<'_>) -> Result<()> {
        let (mut state, mut request) = (lock(&self.state), [0; 16]);
        let at = PhysAddr(std::mem::take(&mut state.request));
        if !dma.fetch(at, &mut request) {
            return Ok(());
        }
        let request = u128::from_be_bytes(request);
        let (control, length, target) = ((request >> 96) as u32, (request >> 64) as u32, PhysAddr(request as u64));
        if control & control::SELECT != 0 {
            (state.key, state.position) = ((control >> 16) as u16, 0);
        }
        let bytes = self.advance(&mut state, length as usize);
        drop(state);
        let mut rest = (bytes.len() as u64..length.into()).step_by(PAGE_SIZE as usize);
        let clear = |done: u64| dma.deliver(target + done, &vec![0; PAGE_SIZE.min(u64::from(length) - done) as usize]);
        let succeeds = match control & control::READ {
            0 => control & control::WRITE == 0,
            _ => dma.deliver(target, bytes) && rest.all(clear),
        };
        dma.deliver(at, &if succeeds { 0 } else { control::ERROR }.to_be_bytes());
        Ok(())
    }
}
