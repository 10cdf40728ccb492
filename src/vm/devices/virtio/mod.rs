//! Virtio: a disk and a shared folder, each on either transport.

mod block;
mod device;
mod fs;
mod mmio;
mod pci;
mod queue;
#[cfg(test)]
mod tests;

pub(in crate::vm) use self::block::Block;
pub(in crate::vm) use self::device::Backend;
pub(in crate::vm) use self::fs::SharedFolder;
pub(in crate::vm) use self::mmio::{IRQ, Mmio, REGISTERS};
pub(in crate::vm) use self::pci::attach as attach_to_pci;
