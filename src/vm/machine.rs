//! Putting a machine together, with the guest loaded.

use std::sync::Arc;

use kvm_ioctls::{VcpuFd, VmFd};

use super::bus::{Bus, Irq};
use super::control::VcpuControl;
use super::devices::serial::{self, Console, Serial};
use super::{Clock, GuestTraits, Layout, Pause, Ram, TrapInstruction};
use super::{boot, cpuid, devices, interrupts, kvm, registers};
use crate::config::Guest;
use crate::error::{Context, Result};
use crate::image::{Image, Protocol};

pub(crate) struct Vm {
    pub bus: Bus,
    pub serial: Arc<Serial>,
    pub(super) fd: Arc<VmFd>,
    pub ram: Arc<Ram>,
    pub layout: Arc<Layout>,
    pub pause: Arc<Pause>,
    pub control: VcpuControl,
    pub clock: Clock,
    pub options: Options,
}

/// How the machine is to be traced.
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    pub trap: TrapInstruction,
    /// KVM runs the guest's ring 0 in its instruction emulator.
    pub is_emulated: bool,
}

/// The vCPUs of a [`Vm`], set to their first instruction.
pub(crate) struct Booted(pub(super) Vec<VcpuFd>);

impl Vm {
    /// Loads `image` into a new machine whose serial port writes to `console`.
    pub fn new(
        guest: &Guest,
        image: &Image,
        traits: GuestTraits,
        options: Options,
        console: Console,
    ) -> Result<(Self, Booted)> {
        let vm = Self::without_vcpus(guest, Layout::new(guest, image, traits), options, console)?;
        interrupts::create_interrupt_controllers(&vm.fd)?;
        let booted = vm.boot(guest, image)?;
        interrupts::inhibit_apic_virtualization(&vm.fd, guest.cpus)?;
        Ok((vm, booted))
    }

    pub(super) fn without_vcpus(guest: &Guest, layout: Layout, options: Options, console: Console) -> Result<Self> {
        let fd = Arc::new(kvm::create_vm()?);
        let ram = Arc::new(Ram::new(&layout.regions(), layout.write_protected())?);
        ram.attach(&fd)?;
        let irq = |number| {
            let fd = fd.clone();
            Irq(Box::new(move || interrupts::pulse(&fd, number)))
        };
        let (serial, pause) = (Arc::new(Serial::new(irq(serial::IRQ), console)), Arc::new(Pause::default()));
        let bus = devices::attach(guest, serial.clone(), irq)?;
        let control = VcpuControl::new(pause.clone(), guest.cpus);
        Ok(Self { bus, serial, fd, ram, layout: layout.into(), pause, control, clock: Clock::new(), options })
    }

    pub(super) fn boot(&self, guest: &Guest, image: &Image) -> Result<Booted> {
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
}
