//! Which pages of RAM have been written, by the guest or on its behalf.

use std::collections::BTreeSet;
use std::sync::Arc;

use kvm_ioctls::VmFd;

use super::Ram;
use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::error::{Context, Result};

/// While it is on, the guest's first write to a page since the last [`Self::take`] costs a fault within KVM.
#[derive(Clone)]
pub(crate) struct WriteLog {
    pub(super) vm: Arc<VmFd>,
    pub(super) ram: Arc<Ram>,
}

impl WriteLog {
    /// The pages that have been written since the last call.
    pub fn take(&self) -> Result<BTreeSet<PhysAddr>> {
        let mut pages = self.ram.take_own_writes();
        for (slot, range) in (0..).zip(self.ram.ranges()).filter(|_| self.ram.logs_writes()) {
            let words = self.vm.get_dirty_log(slot, (range.end - range.start) as usize);
            for (word, index) in words.context("KVM_GET_DIRTY_LOG failed")?.into_iter().zip(0..).filter(|it| it.0 != 0)
            {
                let bits = (0..64).filter(|bit| word >> bit & 1 == 1);
                pages.extend(bits.map(|bit| range.start + (index * 64 + bit) * PAGE_SIZE));
            }
        }
        Ok(pages)
    }

    /// For the rest of the run. No other thread may be in [`Self::take`].
    pub fn stop(&self) -> Result<()> {
        self.ram.attach(&self.vm, false)
    }
}
