//! What a callback sees of a stopped vCPU.

use std::fmt;
use std::sync::Arc;

use crate::addr::{PhysAddr, VirtAddr};
use crate::expr::{self, Space};
use crate::value::{Fault, Value};
use crate::x86::Register;

/// What a probe's callback returns. An error ends the record's capture and is noted in it.
pub type CallbackResult = Result<(), Box<dyn std::error::Error + Send + Sync>>;

#[derive(Clone)]
pub(crate) struct Callback(pub Arc<dyn Fn(&mut Hit<'_>) -> CallbackResult + Send + Sync>);

impl fmt::Debug for Callback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Callback")
    }
}

/// The registers and memory behind a [`Hit`].
pub(crate) trait Inspect {
    fn register(&self, register: Register) -> Value;
    fn read(&self, space: Space, addr: u64, bytes: &mut [u8]) -> Result<(), Fault>;
}

/// A vCPU that is stopped at a probe. Memory reads never show the probes' patches and never reach a device.
pub struct Hit<'a> {
    pub(crate) stopped: &'a dyn Inspect,
    pub(crate) vcpu: u32,
    pub(crate) addr: VirtAddr,
    pub(crate) added: Vec<(String, Value)>,
}

impl Hit<'_> {
    /// The vCPU's number.
    pub fn vcpu(&self) -> u32 {
        self.vcpu
    }

    /// The address of the probe's site.
    pub fn addr(&self) -> VirtAddr {
        self.addr
    }

    /// A register by any name that expressions know, such as `rax`, `r8d`, `cr3` or `xmm0`.
    pub fn register(&self, name: &str) -> Option<Value> {
        Register::named(name).map(|register| self.stopped.register(register))
    }

    /// Fills `bytes` from virtual memory.
    pub fn read(&self, addr: VirtAddr, bytes: &mut [u8]) -> Result<(), Fault> {
        self.stopped.read(Space::Virtual, addr.0, bytes)
    }

    /// Fills `bytes` from physical memory.
    pub fn read_physical(&self, addr: PhysAddr, bytes: &mut [u8]) -> Result<(), Fault> {
        self.stopped.read(Space::Physical, addr.0, bytes)
    }

    /// The C string at `addr`, up to 4096 bytes of it.
    pub fn read_string(&self, addr: VirtAddr) -> Result<String, Fault> {
        expr::read_string(|addr, bytes| self.read(VirtAddr(addr), bytes), addr.0, expr::DEFAULT_STRING)
    }

    /// Adds a value to the record.
    pub fn add(&mut self, name: impl Into<String>, value: impl Into<Value>) {
        self.added.push((name.into(), value.into()));
    }
}
