//! Putting a machine together, with the guest loaded.

use std::sync::Arc;

use kvm_ioctls::{VcpuFd, VmFd};

use super::control::VcpuControl;
use super::platform::{self, Devices, Wiring};
use super::{Clock, Console, GuestTraits, Layout, MsrFilter, Pause, Ram, TrapInstruction, WriteLog};
use super::{boot, cpuid, interrupts, kvm, registers};
use crate::config::{Guest, Machine};
use crate::error::{Context, Result};
use crate::image::{Image, Protocol};

pub(crate) struct Vm {
    pub devices: Devices,
    pub(super) fd: Arc<VmFd>,
    pub ram: Arc<Ram>,
    pub layout: Arc<Layout>,
    pub pause: Arc<Pause>,
    pub control: VcpuControl,
    pub clock: Clock,
    pub options: Options,
    pub msr_filter: MsrFilter,
}

/// How the machine is to be traced.
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    pub trap: TrapInstruction,
    /// KVM runs the guest's ring 0 in its instruction emulator.
    pub is_emulated: bool,
    /// Its [`WriteLog`] starts out on.
    pub logs_writes: bool,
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
        let vm = Self::without_vcpus(guest, image, traits, options, console)?;
        interrupts::create_interrupt_controllers(&vm.fd)?;
        if guest.timer_slowdown > 1 {
            interrupts::slow_down_timers(&vm.fd, guest.timer_slowdown)?;
        }
        if image.protocol == Protocol::Limine {
            interrupts::mask_pics(&vm.fd)?;
        }
        let booted = vm.boot(guest, image)?;
        interrupts::inhibit_apic_virtualization(&vm.fd, guest.cpus)?;
        Ok((vm, booted))
    }

    pub fn write_log(&self) -> WriteLog {
        WriteLog { vm: self.fd.clone(), ram: self.ram.clone() }
    }

    pub(super) fn without_vcpus(
        guest: &Guest,
        image: &Image,
        traits: GuestTraits,
        options: Options,
        console: Console,
    ) -> Result<Self> {
        let (layout, fd) = (Layout::new(guest, image, traits)?, Arc::new(kvm::create_vm()?));
        let ram = Arc::new(Ram::new(&layout.regions(), layout.write_protected())?);
        ram.attach(&fd, options.logs_writes)?;
        let (for_irqs, for_video) = (fd.clone(), fd.clone());
        let wiring = Wiring {
            console,
            // It fails only for a VM without interrupt controllers.
            set_irq: Arc::new(move |number, is_raised| _ = for_irqs.set_irq_line(number, is_raised)),
            // SAFETY: the memory is the display's, which lasts as long as the `Vm` that every running vCPU borrows.
            place_video: Box::new(move |memory, start| unsafe { memory.place(&for_video, start) }),
        };
        let (devices, pause) = (platform::build(guest, image, &layout, wiring)?, Arc::new(Pause::default()));
        let control = VcpuControl::new(pause.clone(), guest.cpus);
        let msr_filter = MsrFilter::new(fd.clone());
        Ok(Self { msr_filter, devices, fd, ram, layout: layout.into(), pause, control, clock: Clock::new(), options })
    }

    pub(super) fn boot(&self, guest: &Guest, image: &Image) -> Result<Booted> {
        let mut features = cpuid::Features::of_host()?;
        if matches!(image.protocol, Protocol::Linux | Protocol::Firmware) {
            features.hide_protection_keys();
        }
        let start = boot::load(guest, image, &self.layout, &self.ram, features.has_xsave())?;
        self.devices.display.iter().zip(start.video_mode).for_each(|(display, mode)| display.set_mode(mode));
        // SeaBIOS lists only the first core of each package in the MP table.
        let cores = if self.layout.machine == Machine::Pc { 1 } else { guest.cpus };
        let create = |index: u32| {
            let fd = self.fd.create_vcpu(index.into()).context(format_args!("KVM cannot create vCPU {index}"))?;
            features.apply(&fd, index, cores)?;
            let GuestTraits { has_jumps, has_jump_space, .. } = self.layout.traits;
            if has_jumps || has_jump_space {
                self.clock.share(&fd);
            }
            if has_jump_space && guest.cpus > 1 {
                registers::set_vcpu_id(&fd, index)?;
            }
            if image.protocol == Protocol::Linux {
                registers::set_like_firmware(&fd, &features)?;
            } else if image.protocol == Protocol::Limine {
                interrupts::enable_local_apic(&fd)?;
            }
            if let Some(cpu) = start.cpus.get(index as usize) {
                registers::start(&fd, cpu, self.layout.task_state(index), features.vector_state())?;
            }
            Ok(fd)
        };
        (0..guest.cpus).map(create).collect::<Result<_>>().map(Booted)
    }
}
