//! What a machine is built from, and what it comes to.

use std::sync::Arc;

use crate::addr::PhysAddr;
use crate::vm::bus::{Bus, Irq};
use crate::vm::console::Console;
use crate::vm::devices::display::Display;
use crate::vm::devices::keyboard::Keyboard;
use crate::vm::devices::serial::{self, Serial};
use crate::vm::devices::{self, storage::Activity};
use crate::vm::video_memory::VideoMemory;

pub(in crate::vm) type PlaceVideo = Box<dyn Fn(&VideoMemory, Option<PhysAddr>) + Send>;

/// How devices reach what KVM provides.
pub(in crate::vm) struct Wiring {
    pub console: Console,
    /// Sets the level of the interrupt line with this number.
    pub set_irq: Arc<dyn Fn(u32, bool) + Send + Sync>,
    pub place_video: PlaceVideo,
}

impl Wiring {
    pub fn irq(&self, number: u32) -> Irq {
        let set = self.set_irq.clone();
        Irq(Box::new(move |is_raised| set(number, is_raised)))
    }
}

/// The bus, and the devices that the host uses too.
pub(crate) struct Devices {
    pub bus: Bus,
    pub console: Console,
    pub serial: Arc<Serial>,
    pub drives: Activity,
    pub keyboard: Option<Arc<Keyboard>>,
    pub display: Option<Arc<Display>>,
}

impl Devices {
    /// Those that every machine has.
    pub(super) fn common(wiring: &Wiring) -> Self {
        let serial = Arc::new(Serial::new(wiring.irq(serial::IRQ), wiring.console.clone()));
        let (bus, console) = (devices::attach(serial.clone()), wiring.console.clone());
        Self { bus, console, serial, drives: Activity::default(), keyboard: None, display: None }
    }
}
