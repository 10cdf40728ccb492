//! The registers of a virtio device with one queue, as in section 4.2.2 of the virtio specification.

use super::queue::{self, Chain, Queue};
use crate::x86::Memory;

mod register {
    pub const MAGIC: u64 = 0x00;
    pub const VERSION: u64 = 0x04;
    pub const DEVICE_ID: u64 = 0x08;
    pub const DEVICE_FEATURES: u64 = 0x10;
    pub const DEVICE_FEATURES_SELECT: u64 = 0x14;
    pub const QUEUE_SELECT: u64 = 0x30;
    pub const QUEUE_MAX_SIZE: u64 = 0x34;
    pub const QUEUE_SIZE: u64 = 0x38;
    pub const QUEUE_READY: u64 = 0x44;
    pub const QUEUE_NOTIFY: u64 = 0x50;
    pub const INTERRUPT_STATUS: u64 = 0x60;
    pub const INTERRUPT_ACKNOWLEDGE: u64 = 0x64;
    pub const STATUS: u64 = 0x70;
    /// The low and high halves of the address of each of the queue's parts.
    pub const QUEUE_PARTS: [u64; 6] = [0x80, 0x84, 0x90, 0x94, 0xa0, 0xa4];
    pub const CONFIGURATION: u64 = 0x100;
}

const FEATURE_VERSION_1: u64 = 1 << 32;
const STATUS_DRIVER_OK: u32 = 4;
const STATUS_NEEDS_RESET: u32 = 64;
const INTERRUPT_USED: u32 = 1;
const INTERRUPT_CONFIGURATION: u32 = 2;

/// What a device says about itself.
pub(super) struct Description {
    pub id: u32,
    pub features: u64,
    pub configuration: Vec<u8>,
}

pub(super) struct Transport {
    device: Description,
    state: State,
}

/// All that a reset clears.
#[derive(Default)]
struct State {
    status: u32,
    interrupts: u32,
    selected_features: u32,
    selected_queue: u32,
    is_ready: bool,
    queue: Queue,
}

impl Transport {
    pub fn new(device: Description) -> Self {
        Self { device, state: State::default() }
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) {
        let (device, state) = (&self.device, &self.state);
        let word = match offset {
            register::MAGIC => u32::from_le_bytes(*b"virt"),
            register::VERSION => 2,
            register::DEVICE_ID => device.id,
            register::DEVICE_FEATURES if state.selected_features < 2 => {
                ((device.features | FEATURE_VERSION_1) >> (32 * state.selected_features)) as u32
            }
            register::QUEUE_MAX_SIZE if state.selected_queue == 0 => queue::MAX_SIZE.into(),
            register::QUEUE_READY if state.selected_queue == 0 => state.is_ready.into(),
            register::INTERRUPT_STATUS => state.interrupts,
            register::STATUS => state.status,
            _ => 0,
        };
        let source = match offset.checked_sub(register::CONFIGURATION) {
            Some(offset) => device.configuration.get(offset as usize..).unwrap_or_default(),
            None => &word.to_le_bytes(),
        };
        bytes.fill(0);
        bytes.iter_mut().zip(source).for_each(|(byte, value)| *byte = *value);
    }

    /// Returns whether this announces requests.
    pub fn write(&mut self, offset: u64, value: u32) -> bool {
        let state = &mut self.state;
        match offset {
            register::DEVICE_FEATURES_SELECT => state.selected_features = value,
            register::QUEUE_SELECT => state.selected_queue = value,
            register::INTERRUPT_ACKNOWLEDGE => state.interrupts &= !value,
            register::STATUS if value == 0 => *state = State::default(),
            register::STATUS => state.status |= value,
            _ if state.selected_queue != 0 => {}
            register::QUEUE_SIZE => state.queue.size = value,
            register::QUEUE_READY => state.is_ready = value != 0,
            _ => {
                if let Some(half) = register::QUEUE_PARTS.iter().position(|known| *known == offset) {
                    let (addr, shift) = (&mut state.queue.parts[half / 2].0, half % 2 * 32);
                    *addr = *addr & !(0xffff_ffff << shift) | u64::from(value) << shift;
                }
            }
        }
        offset == register::QUEUE_NOTIFY
    }

    pub fn take(&mut self, memory: &impl Memory) -> Option<Chain> {
        self.with_queue(|queue| queue.take(memory))?
    }

    pub fn give_back(&mut self, chain: &Chain, written: u32, memory: &impl Memory) {
        if self.with_queue(|queue| queue.give_back(chain, written, memory)).is_some() {
            self.state.interrupts |= INTERRUPT_USED;
        }
    }

    pub fn has_pending_interrupt(&self) -> bool {
        self.state.interrupts != 0
    }

    /// A queue that was found broken is left alone until the guest resets the device.
    fn with_queue<T>(&mut self, action: impl FnOnce(&mut Queue) -> Result<T, queue::Broken>) -> Option<T> {
        let state = &mut self.state;
        let is_running = state.is_ready && state.status & (STATUS_DRIVER_OK | STATUS_NEEDS_RESET) == STATUS_DRIVER_OK;
        let outcome = is_running.then(|| action(&mut state.queue))?;
        if outcome.is_err() {
            tracing::info!("the guest's disk queue is damaged, so the disk waits for a reset");
            state.status |= STATUS_NEEDS_RESET;
            state.interrupts |= INTERRUPT_CONFIGURATION;
        }
        outcome.ok()
    }
}
