//! Which accesses to MSRs exit to the VMM.

use std::sync::{Arc, Mutex};

use kvm_bindings::{KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER, kvm_enable_cap};
use kvm_ioctls::{MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VmFd};

use crate::error::{Context, Result};
use crate::sync::lock;
use crate::x86::msr;

/// KVM never lets those of the x2APIC exit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum FilteredMsrs {
    #[default]
    None,
    SystemCallEntry,
    All,
}

pub(crate) struct MsrFilter {
    vm: Arc<VmFd>,
    filtered: Mutex<FilteredMsrs>,
}

impl MsrFilter {
    pub(super) fn new(vm: Arc<VmFd>) -> Self {
        Self { vm, filtered: Mutex::default() }
    }

    pub fn set(&self, wanted: FilteredMsrs) -> Result<()> {
        let mut filtered = lock(&self.filtered);
        if std::mem::replace(&mut *filtered, wanted) == wanted {
            return Ok(());
        }
        let args = [KVM_MSR_EXIT_REASON_FILTER.into(), 0, 0, 0];
        let request = kvm_enable_cap { cap: KVM_CAP_X86_USER_SPACE_MSR, args, ..Default::default() };
        self.vm.enable_cap(&request).context("KVM cannot report accesses to MSRs")?;
        self.apply(wanted)
    }

    /// Lets all accesses through, or goes back to what was set. Only one vCPU may run meanwhile.
    pub(super) fn lift(&self, is_lifted: bool) -> Result<()> {
        self.apply(if is_lifted { FilteredMsrs::None } else { *lock(&self.filtered) })
    }

    fn apply(&self, filtered: FilteredMsrs) -> Result<()> {
        // KVM reads a bitmap in whole words.
        let allowed = [u8::from(filtered == FilteredMsrs::None), 0, 0, 0, 0, 0, 0, 0];
        let range =
            MsrFilterRange { flags: MsrFilterRangeFlags::WRITE, base: msr::LSTAR, msr_count: 1, bitmap: &allowed[..1] };
        let others =
            if filtered == FilteredMsrs::All { MsrFilterDefaultAction::DENY } else { MsrFilterDefaultAction::ALLOW };
        self.vm.set_msr_filter(others, &[range]).context("KVM_X86_SET_MSR_FILTER failed")
    }
}
