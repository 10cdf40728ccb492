//! What a virtio device's registers do, wherever its transport puts them.

use std::sync::Mutex;

use super::queue::{self, Chain, Queue};
use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::sync::lock;
use crate::vm::bus::{Dma, Irq, Response};

const FEATURE_VERSION_1: u64 = 1 << 32;
const STATUS_DRIVER_OK: u32 = 4;
const STATUS_NEEDS_RESET: u32 = 64;
const INTERRUPT_USED: u32 = 1;
const INTERRUPT_CONFIGURATION: u32 = 2;

/// What a device says about itself.
pub(in crate::vm) struct Description {
    pub id: u16,
    pub features: u64,
    pub queues: usize,
    pub configuration: Vec<u8>,
}

/// What stands behind the queues.
pub(in crate::vm) trait Backend: Send + Sync {
    fn description(&self) -> Description;

    /// Carries out a request, and returns how many bytes it stored.
    fn answer(&self, chain: &Chain, dma: &Dma<'_>) -> u32;
}

#[derive(Clone, Copy)]
pub(super) enum Register {
    Constant(u32),
    /// So many bytes into the device's own configuration.
    Configuration(u64),
    FeaturesSelect,
    Features,
    Status,
    QueueCount,
    QueueSelect,
    QueueMaxSize,
    QueueSize,
    QueueReady,
    /// The low and high halves of the address of each of the queue's parts.
    QueuePart(u64),
    /// The legacy interface has all parts together, from this page on.
    QueuePage,
    Notify,
    Interrupts,
    Acknowledge,
    /// Reading the interrupts acknowledges them.
    TakeInterrupts,
}

pub(super) struct Virtio {
    backend: Box<dyn Backend>,
    description: Description,
    state: Mutex<State>,
    irq: Irq,
    is_level_triggered: bool,
}

/// All that a reset clears.
#[derive(Default)]
struct State {
    status: u32,
    interrupts: u32,
    selected_features: u32,
    selected_queue: u32,
    queues: Vec<Queue>,
}

impl State {
    fn new(queues: usize) -> Self {
        Self { queues: (0..queues).map(|_| Queue::new()).collect(), ..Self::default() }
    }

    /// A queue that was found broken is left alone until the guest resets the device.
    fn with_queue<T>(
        &mut self,
        index: usize,
        action: impl FnOnce(&mut Queue) -> Result<T, queue::Broken>,
    ) -> Option<T> {
        let is_running = self.status & (STATUS_DRIVER_OK | STATUS_NEEDS_RESET) == STATUS_DRIVER_OK;
        let outcome = action(self.queues.get_mut(index).filter(|queue| is_running && queue.is_ready)?);
        if outcome.is_err() {
            tracing::info!("a virtio queue of the guest's is damaged, so its device waits for a reset");
            self.status |= STATUS_NEEDS_RESET;
            self.interrupts |= INTERRUPT_CONFIGURATION;
        }
        outcome.ok()
    }
}

impl Virtio {
    pub fn new(backend: Box<dyn Backend>, irq: Irq, is_level_triggered: bool) -> Self {
        let description = backend.description();
        Self { state: State::new(description.queues).into(), description, backend, irq, is_level_triggered }
    }

    pub fn id(&self) -> u16 {
        self.description.id
    }

    pub fn name(&self) -> &'static str {
        const BLOCK: u16 = 2;
        if self.id() == BLOCK { "virtio-blk" } else { "virtio-fs" }
    }

    fn update_level(&self, state: &State) {
        if self.is_level_triggered {
            self.irq.set(state.interrupts != 0);
        }
    }

    pub fn read(&self, register: Register, bytes: &mut [u8]) -> Response {
        let (device, state) = (&self.description, &mut *lock(&self.state));
        let value = match (register, state.queues.get(state.selected_queue as usize)) {
            (Register::Constant(value), _) => value,
            (Register::Configuration(offset), _) => {
                let rest = device.configuration.iter().skip(offset as usize).chain(std::iter::repeat(&0));
                bytes.iter_mut().zip(rest).for_each(|(byte, value)| *byte = *value);
                return Response::Done;
            }
            (Register::FeaturesSelect, _) => state.selected_features,
            (Register::Features, _) if state.selected_features < 2 => {
                ((device.features | FEATURE_VERSION_1) >> (32 * state.selected_features)) as u32
            }
            (Register::Status, _) => state.status,
            (Register::QueueCount, _) => device.queues as u32,
            (Register::QueueSelect, _) => state.selected_queue,
            (Register::QueueMaxSize, Some(_)) => queue::MAX_SIZE.into(),
            (Register::QueueSize, Some(queue)) => queue.size,
            (Register::QueueReady, Some(queue)) => queue.is_ready.into(),
            (Register::QueuePart(half), Some(queue)) => (queue.parts[half as usize / 2].0 >> (half % 2 * 32)) as u32,
            (Register::QueuePage, Some(queue)) => (queue.parts[0].0 / PAGE_SIZE) as u32,
            (Register::Interrupts, _) => state.interrupts,
            (Register::TakeInterrupts, _) => {
                self.irq.set(false);
                std::mem::take(&mut state.interrupts)
            }
            _ => 0,
        };
        Response::with(bytes, value)
    }

    pub fn write(&self, register: Register, value: u32) -> Response {
        let state = &mut *lock(&self.state);
        match (register, state.queues.get_mut(state.selected_queue as usize)) {
            (Register::Notify, _) => return Response::StartDma,
            (Register::FeaturesSelect, _) => state.selected_features = value,
            (Register::QueueSelect, _) => state.selected_queue = value,
            (Register::Acknowledge, _) => state.interrupts &= !value,
            (Register::Status, _) if value == 0 => {
                *state = State::new(self.description.queues);
                self.update_level(state);
            }
            (Register::Status, _) => state.status |= value,
            (Register::QueueSize, Some(queue)) => queue.size = value,
            (Register::QueueReady, Some(queue)) => queue.is_ready = value != 0,
            (Register::QueuePart(half), Some(queue)) => {
                let (addr, shift) = (&mut queue.parts[half as usize / 2].0, half % 2 * 32);
                *addr = *addr & !(0xffff_ffff << shift) | u64::from(value) << shift;
            }
            (Register::QueuePage, Some(queue)) => *queue = Queue::legacy(PhysAddr(u64::from(value) * PAGE_SIZE)),
            _ => {}
        }
        Response::Done
    }

    /// Serves the waiting requests.
    pub fn serve(&self, dma: &Dma<'_>) {
        for index in 0..self.description.queues {
            // Whoever adds more meanwhile will notify again.
            for _ in 0..queue::MAX_SIZE {
                let Some(Some(chain)) = lock(&self.state).with_queue(index, |queue| queue.take(dma)) else { break };
                let (written, state) = (self.backend.answer(&chain, dma), &mut *lock(&self.state));
                if state.with_queue(index, |queue| queue.give_back(&chain, written, dma)).is_some() {
                    state.interrupts |= INTERRUPT_USED;
                }
            }
        }
        let state = lock(&self.state);
        self.update_level(&state);
        if state.interrupts != 0 && !self.is_level_triggered {
            self.irq.pulse();
        }
    }
}
