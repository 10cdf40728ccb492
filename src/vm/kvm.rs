//! Opening KVM, and making an empty VM.

use std::path::Path;
use std::sync::OnceLock;

use kvm_bindings::*;
use kvm_ioctls::{Cap, Kvm, VmFd};

use super::layout::KVM_PAGES;
use crate::addr::PAGE_SIZE;
use crate::error::{Context, Error, Result, bail};

/// The name of the kernel module behind /dev/kvm.
pub(super) fn module() -> &'static str {
    static NAME: OnceLock<&str> = OnceLock::new();
    let is_loaded = |module: &&str| Path::new("/sys/module").join(module).exists();
    NAME.get_or_init(|| ["kvm_pvm", "kvm_intel", "kvm_amd"].into_iter().find(is_loaded).unwrap_or("unknown"))
}

pub(super) fn open() -> Result<Kvm> {
    let kvm = Kvm::new().map_err(|error| {
        let fix = match error.errno() {
            libc::EMFILE | libc::ENFILE => "allow more open files (ulimit -n)",
            libc::EACCES | libc::EPERM => "join the kvm group (sudo usermod -aG kvm $USER) and log in again",
            _ => "turn on virtualization in the firmware, or nested virtualization for a cloud machine, and load kvm_intel or kvm_amd",
        };
        Error::new(format!("cannot open /dev/kvm: {error}. To fix it, {fix}; or run inside scripts/rigs/on-kvm-amd, which needs no KVM"))
    })?;
    let debug_features = kvm.check_extension_raw(KVM_CAP_SET_GUEST_DEBUG2.into()) as u32;
    if !kvm.check_extension(Cap::SyncRegs) || debug_features & KVM_GUESTDBG_BLOCKIRQ == 0 {
        bail!("this host's KVM is too old to hold back interrupts during a step; use Linux 5.15 or later");
    }
    Ok(kvm)
}

pub(super) fn create_vm() -> Result<VmFd> {
    let vm = open()?.create_vm().context("KVM cannot create a VM")?;
    vm.set_identity_map_address(KVM_PAGES.start.0).context("KVM_SET_IDENTITY_MAP_ADDR failed")?;
    vm.set_tss_address((KVM_PAGES.start + PAGE_SIZE).0 as usize).context("KVM_SET_TSS_ADDR failed")?;
    // Without the first, KVM turns its own shortcomings in ring 3 into #UD; the second makes every `out` exit alike.
    let caps = [(KVM_CAP_EXIT_ON_EMULATION_FAILURE, 1), (KVM_CAP_DISABLE_QUIRKS, KVM_X86_QUIRK_OUT_7E_INC_RIP)];
    for (cap, argument) in caps {
        let request = kvm_enable_cap { cap, args: [argument.into(), 0, 0, 0], ..Default::default() };
        vm.enable_cap(&request).context(format_args!("KVM lacks capability {cap}"))?;
    }
    Ok(vm)
}
