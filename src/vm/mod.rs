//! The virtual machine: KVM, memory, devices and the vCPU threads.
//!
//! It knows nothing of probes. A [`Vcpu`] serves the devices itself and hands every other [`Exit`] to its caller.

#![allow(unsafe_code)]

mod boot;
mod clock;
mod cpuid;
mod crew;
mod devices;
mod exit;
pub(crate) mod host;
mod memory;
mod registers;
mod vcpu;

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvm_bindings::{
    KVM_CAP_DISABLE_QUIRKS, KVM_CAP_EXIT_ON_EMULATION_FAILURE, KVM_X86_QUIRK_OUT_7E_INC_RIP, kvm_enable_cap,
};
use kvm_ioctls::{VcpuFd, VmFd};

pub(crate) use self::boot::{LARGE_PAGE, Layout, OWN_LOG, Traits};
pub(crate) use self::clock::Reading;
pub(crate) use self::crew::{Crew, Hold};
pub(crate) use self::devices::{Devices, MARKER_PORT, is_kernel_port};
pub(crate) use self::exit::{Crash, Ending, Exit};
pub(crate) use self::memory::{Access, Ram};
pub(crate) use self::vcpu::Vcpu;
use crate::config::Guest;
use crate::error::{Context, Error, Result};
use crate::image::{Image, Protocol};

pub(crate) struct Vm {
    pub devices: Devices,
    fd: Arc<VmFd>,
    pub ram: Ram,
    pub crew: Crew,
    pub clock: clock::Clock,
    pub layout: Layout,
}

/// The vCPUs of a [`Vm`], set to their first instruction.
pub(crate) struct Booted(Vec<VcpuFd>);

impl Vm {
    /// Loads `image` into a new machine whose serial port writes to `serial`.
    pub fn new(guest: &Guest, image: &Image, traits: Traits, serial: Box<dyn Write + Send>) -> Result<(Self, Booted)> {
        let vm = Self::without_vcpus(guest, Layout::new(guest, image, traits), serial)?;
        devices::create_interrupt_controllers(&vm.fd)?;
        let booted = vm.boot(guest, image)?;
        devices::inhibit_apic_virtualization(&vm.fd, guest.cpus)?;
        Ok((vm, booted))
    }

    fn without_vcpus(guest: &Guest, layout: Layout, serial: Box<dyn Write + Send>) -> Result<Self> {
        let fd = Arc::new(host::open()?.create_vm().context("KVM cannot create a VM")?);
        fd.set_tss_address(boot::KVM_TSS).context("KVM_SET_TSS_ADDR failed")?;
        // Without the first, KVM turns its own shortcomings in ring 3 into #UD; the second makes every `out` exit alike.
        for (cap, argument) in
            [(KVM_CAP_EXIT_ON_EMULATION_FAILURE, 1), (KVM_CAP_DISABLE_QUIRKS, KVM_X86_QUIRK_OUT_7E_INC_RIP)]
        {
            let request = kvm_enable_cap { cap, args: [argument.into(), 0, 0, 0], ..Default::default() };
            fd.enable_cap(&request).context(format_args!("KVM lacks capability {cap}"))?;
        }
        let ram = Ram::new(&fd, &layout.regions(), layout.sealed())?;
        Ok(Self {
            devices: Devices::new(fd.clone(), guest, serial)?,
            fd,
            ram,
            crew: Crew::new(guest.cpus)?,
            clock: clock::Clock::new(),
            layout,
        })
    }

    fn boot(&self, guest: &Guest, image: &Image) -> Result<Booted> {
        let mut features = cpuid::Features::of_host()?;
        if image.protocol == Protocol::Linux {
            features.hide_protection_keys();
        }
        let start = boot::load(guest, image, &self.layout, &self.ram, features.has_xsave())?;
        let create = |index: u32| {
            let fd = self.fd.create_vcpu(index.into()).context(format_args!("KVM cannot create vCPU {index}"))?;
            features.apply(&fd, index, guest.cpus)?;
            if self.layout.traits.has_jumps {
                self.clock.share(&fd);
            }
            if image.protocol == Protocol::Linux {
                registers::set_like_firmware(&fd, &features)?;
            }
            if let Some(cpu) = start.get(index as usize) {
                registers::start(&fd, cpu, self.layout.task_state(index), features.vector_state())?;
            }
            Ok(fd)
        };
        (0..guest.cpus).map(create).collect::<Result<_>>().map(Booted)
    }

    /// Runs `drive` on a thread per vCPU until the guest ends. Each vCPU gets an [`Exit::Tick`] every `tick`.
    pub fn run(
        &self,
        booted: Booted,
        tick: Duration,
        timeout: Option<Duration>,
        drive: impl Fn(Vcpu<'_>) -> Result<()> + Sync,
    ) -> Ending {
        let started = Instant::now();
        let first = std::thread::scope(|scope| {
            for (index, fd) in (0..).zip(booted.0) {
                let drive = &drive;
                let work = move || {
                    let outcome = catch_unwind(AssertUnwindSafe(|| drive(Vcpu::new(self, fd, index)?)));
                    if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::new("its thread panicked"))) {
                        self.crew.end(Ending::Failed(Error::new(format!("vCPU {index}: {error}"))));
                    }
                };
                if let Err(error) = std::thread::Builder::new().name(format!("vcpu{index}")).spawn_scoped(scope, work) {
                    self.crew
                        .end(Ending::Failed(Error::new(format!("cannot start the thread of vCPU {index}: {error}"))));
                }
            }
            let mut next_tick = started;
            loop {
                // A fixed schedule keeps the rate exact; after a stall it starts afresh instead of catching up.
                next_tick = (next_tick + tick).max(Instant::now() + tick / 2);
                if let Some(ending) = self.crew.wait_for_end(next_tick) {
                    return ending;
                } else if timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
                    self.crew.end(Ending::Timeout);
                }
                self.crew.tick();
            }
        });
        // Only now has every thread told of its error.
        self.crew.wait_for_end(started).unwrap_or(first)
    }
}
