//! The `kvm_run` structure that a vCPU shares with KVM.
//!
//! Other threads write its `immediate_exit` byte at any time, so no reference may cover the whole of it. kvm-ioctls
//! makes such references, which is why this file runs the vCPU itself.

use std::io;
use std::marker::PhantomData;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use kvm_bindings::*;
use kvm_ioctls::VcpuFd;
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use crate::addr::PhysAddr;

/// An exit as KVM reports it.
pub(super) enum Exit<'a> {
    /// `data` holds one item of `size` bytes, or several for a string instruction.
    Port { port: u16, size: usize, is_write: bool, data: &'a mut [u8] },
    /// An access to a device's memory, or one to a protected page that KVM has emulated.
    Mmio { addr: PhysAddr, is_write: bool, data: &'a mut [u8] },
    /// An `rdmsr`, or a `wrmsr` of this value, that the filter has stopped.
    Msr { index: u32, written: Option<u64> },
    /// A #BP or a #DB.
    Debug(kvm_debug_exit_arch),
    /// Any other, by its reason.
    Other(u32),
}

struct Mapping {
    run: *mut kvm_run,
    size: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: a shared `Mapping` gives access to one atomic byte alone.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn immediate_exit(&self) -> &AtomicU8 {
        // SAFETY: the byte lives as long as `self`, and is only ever accessed through this function.
        unsafe { AtomicU8::from_ptr(&raw mut (*self.run).immediate_exit) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `RunPage::map` made, and no reference points into it.
        unsafe { libc::munmap(self.run.cast(), self.size) };
    }
}

pub(super) struct RunPage {
    mapping: Arc<Mapping>,
    /// Its kicker signals the thread that mapped it.
    not_send: PhantomData<*const ()>,
}

impl RunPage {
    /// Maps the `size` bytes of `vcpu`, and has KVM put the registers there at each exit.
    pub fn map(vcpu: &VcpuFd, size: usize) -> io::Result<Self> {
        extern "C" fn interrupt_only(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), interrupt_only)?;
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so nothing else is affected.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), size, rights, libc::MAP_SHARED, vcpu.as_raw_fd(), 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let run = start.cast::<kvm_run>();
        // SAFETY: the mapping starts with a `kvm_run`, which no other thread has yet.
        unsafe { (*run).kvm_valid_regs = (KVM_SYNC_X86_REGS | KVM_SYNC_X86_SREGS | KVM_SYNC_X86_EVENTS).into() };
        Ok(Self { mapping: Arc::new(Mapping { run, size }), not_send: PhantomData })
    }

    /// A function that makes this thread's current or next [`Self::run`] return.
    ///
    /// # Safety
    /// It must not be called once this thread has ended.
    pub unsafe fn kicker(&self) -> Box<dyn Fn() + Send> {
        // SAFETY: pthread_self has no preconditions.
        let (mapping, thread) = (self.mapping.clone(), unsafe { libc::pthread_self() });
        Box::new(move || {
            mapping.immediate_exit().store(1, SeqCst);
            // SAFETY: the caller of `kicker` vouches that the thread is alive.
            unsafe { libc::pthread_kill(thread, SIGRTMIN()) };
        })
    }

    /// While it is set, KVM only finishes an access that is half done, and fails with EINTR.
    pub fn set_immediate_exit(&self, is_set: bool) {
        self.mapping.immediate_exit().swap(is_set.into(), SeqCst);
    }

    /// The registers at the last exit.
    pub fn registers(&mut self) -> &mut kvm_sync_regs {
        // SAFETY: on x86 the union holds these, and KVM writes them only within `run`, which borrows `self` too.
        unsafe { &mut (*self.mapping.run).s.regs }
    }

    /// The same, of which KVM is to take over the `part` that a `KVM_SYNC_X86_*` bit names.
    pub fn change(&mut self, part: u32) -> &mut kvm_sync_regs {
        // SAFETY: KVM accesses the field only within `run`, which borrows `self` too.
        unsafe { (*self.mapping.run).kvm_dirty_regs |= u64::from(part) };
        self.registers()
    }

    /// Answers an [`Exit::Msr`] with the register's value, or with `None` for a #GP.
    pub fn answer_msr(&mut self, value: Option<u64>) {
        // SAFETY: any bits are valid for the union's fields, which KVM accesses only within `run`.
        let msr = unsafe { &mut (*self.mapping.run).__bindgen_anon_1.msr };
        (msr.data, msr.error) = (value.unwrap_or(0), value.is_none().into());
    }

    /// The answer to an [`Exit::Mmio`] that reads.
    pub fn mmio_answer(&mut self) -> &mut [u8; 8] {
        // SAFETY: as in `answer_msr`.
        unsafe { &mut (*self.mapping.run).__bindgen_anon_1.mmio.data }
    }

    /// Runs `vcpu`, whose page this is.
    pub fn run(&mut self, vcpu: &VcpuFd) -> io::Result<Exit<'_>> {
        vmm_sys_util::ioctl_io_nr!(KVM_RUN, KVMIO, 0x80);
        // SAFETY: the request takes no argument, and no reference points into the page that it writes.
        if unsafe { vmm_sys_util::ioctl::ioctl(vcpu, KVM_RUN()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        let run = self.mapping.run;
        // SAFETY: the reason says what the union holds. A port's data lies within the mapping, past `kvm_run`.
        Ok(unsafe {
            let detail = &mut (*run).__bindgen_anon_1;
            match (*run).exit_reason {
                KVM_EXIT_IO => {
                    let (io, size) = (detail.io, usize::from(detail.io.size));
                    let start = run.cast::<u8>().add(io.data_offset as usize);
                    let data = std::slice::from_raw_parts_mut(start, size * io.count as usize);
                    Exit::Port { port: io.port, size, is_write: u32::from(io.direction) == KVM_EXIT_IO_OUT, data }
                }
                KVM_EXIT_MMIO => {
                    let mmio = &mut detail.mmio;
                    let (addr, is_write) = (PhysAddr(mmio.phys_addr), mmio.is_write != 0);
                    Exit::Mmio { addr, is_write, data: &mut mmio.data[..mmio.len as usize] }
                }
                reason @ (KVM_EXIT_X86_RDMSR | KVM_EXIT_X86_WRMSR) => Exit::Msr {
                    index: detail.msr.index,
                    written: (reason == KVM_EXIT_X86_WRMSR).then_some(detail.msr.data),
                },
                KVM_EXIT_DEBUG => Exit::Debug(detail.debug.arch),
                reason => Exit::Other(reason),
            }
        })
    }
}
