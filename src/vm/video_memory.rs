//! The display's frame buffer: RAM of its own, which the guest can put anywhere.

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use vm_memory::{Bytes, MmapRegion, VolatileMemory};

use crate::addr::PhysAddr;
use crate::error::{Context, Result};

pub(super) const SIZE: u64 = 16 << 20;
/// Past those of the guest's RAM.
const SLOT: u32 = 8;

pub(super) struct VideoMemory(MmapRegion);

impl VideoMemory {
    pub fn new() -> Result<Self> {
        MmapRegion::new(SIZE as usize).map(Self).context("cannot map the video memory")
    }

    /// What lies past the end reads as zeros.
    pub fn read(&self, start: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let _ = self.0.as_volatile_slice().read(&mut bytes, start);
        bytes
    }

    pub fn write(&self, start: usize, bytes: &[u8]) {
        let _ = self.0.as_volatile_slice().write(bytes, start);
    }

    /// Shows it to the guest of `vm` at `start`. KVM refuses a place that is taken, and then it is nowhere.
    ///
    /// # Safety
    /// No vCPU of `vm` may run once `self` is dropped.
    pub unsafe fn place(&self, vm: &VmFd, start: Option<PhysAddr>) {
        let nowhere = kvm_userspace_memory_region { slot: SLOT, ..Default::default() };
        let userspace_addr = self.0.as_ptr() as u64;
        let at = |start: PhysAddr| kvm_userspace_memory_region {
            guest_phys_addr: start.0,
            memory_size: SIZE,
            userspace_addr,
            ..nowhere
        };
        for region in [nowhere].into_iter().chain(start.map(at)) {
            // SAFETY: the mapping is this large, and the caller vouches that it lasts.
            let _ = unsafe { vm.set_user_memory_region(region) };
        }
    }
}
