//! KVM's own PICs, I/O APIC, local APICs and PIT.

use kvm_bindings::*;
use kvm_ioctls::{VcpuFd, VmFd};

use crate::error::{Context, Result};

/// The I/O APIC pin of IRQ 0, as on a PC.
pub(super) const TIMER_PIN: u32 = 2;

pub(super) fn create_interrupt_controllers(vm: &VmFd) -> Result<()> {
    vm.create_irq_chip().context("KVM_CREATE_IRQCHIP failed")?;
    vm.create_pit2(kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() })
        .context("KVM_CREATE_PIT2 failed")?;
    let route = |gsi, irqchip, pin| kvm_irq_routing_entry {
        gsi,
        type_: KVM_IRQ_ROUTING_IRQCHIP,
        u: kvm_irq_routing_entry__bindgen_ty_1 { irqchip: kvm_irq_routing_irqchip { irqchip, pin } },
        ..Default::default()
    };
    let lines = |count| (0..count).filter(|line| *line != TIMER_PIN);
    let to_pic = lines(16).map(|line| route(line, KVM_IRQCHIP_PIC_MASTER + line / 8, line % 8));
    let to_ioapic = lines(24).map(|line| route(line, KVM_IRQCHIP_IOAPIC, if line == 0 { TIMER_PIN } else { line }));
    let routes =
        KvmIrqRouting::from_entries(&Vec::from_iter(to_pic.chain(to_ioapic))).context("too many interrupt routes")?;
    vm.set_gsi_routing(&routes).context("KVM_SET_GSI_ROUTING failed")
}

/// Gives each count of the local APICs' timers this many `nanoseconds` in place of one. No vCPU may exist yet.
pub(super) fn slow_down_timers(vm: &VmFd, nanoseconds: u32) -> Result<()> {
    let args = [nanoseconds.into(), 0, 0, 0];
    let request = kvm_enable_cap { cap: KVM_CAP_X86_APIC_BUS_CYCLES_NS, args, ..Default::default() };
    vm.enable_cap(&request).context("`timer_slowdown` needs Linux 6.11 or later on the host")
}

/// Keeps APICv and AVIC off for the whole run, by a vCPU `spare` that blocks interrupts and never runs.
///
/// KVM turns them off while any vCPU blocks interrupts, as one does for a step. Before Linux 6.19 it turns APICv on again
/// with the vector that was in service before, so an interrupt that began or ended meanwhile masks others for good.
pub(super) fn inhibit_apic_virtualization(vm: &VmFd, spare: u32) -> Result<()> {
    let blocking = kvm_guest_debug { control: KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_BLOCKIRQ, ..Default::default() };
    // A vCPU lasts as long as its VM, with or without its descriptor.
    let blocked = vm.create_vcpu(spare.into()).and_then(|vcpu| vcpu.set_guest_debug(&blocking));
    blocked.context("KVM cannot create a spare vCPU")
}

/// Masks every line of both PICs, as a loader may have to.
pub(super) fn mask_pics(vm: &VmFd) -> Result<()> {
    [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE].into_iter().try_for_each(|chip_id| {
        let mut chip = kvm_irqchip { chip_id, ..Default::default() };
        vm.get_irqchip(&mut chip).context("KVM_GET_IRQCHIP failed")?;
        chip.chip.pic.imr = 0xff;
        vm.set_irqchip(&chip).context("KVM_SET_IRQCHIP failed")
    })
}

/// Sets the bit that lets a local APIC take interrupts, as a loader may have to.
pub(super) fn enable_local_apic(vcpu: &VcpuFd) -> Result<()> {
    const SPURIOUS_VECTOR: usize = 0xf0;
    let mut apic = vcpu.get_lapic().context("KVM_GET_LAPIC failed")?;
    apic.regs[SPURIOUS_VECTOR + 1] |= 1;
    vcpu.set_lapic(&apic).context("KVM_SET_LAPIC failed")
}

/// The vectors that the PICs and the local APIC of `vcpu` have delivered, and whose handlers have yet to say so.
pub(super) fn in_service(vm: &VmFd, vcpu: &VcpuFd) -> Vec<u8> {
    const APIC_IN_SERVICE: usize = 0x100;
    let apic = vcpu.get_lapic().unwrap_or_default();
    let is_in_apic =
        |vector: &usize| apic.regs[APIC_IN_SERVICE + vector / 32 * 16 + vector % 32 / 8] >> (vector % 8) & 1 == 1;
    let mut vectors = Vec::from_iter((0..256).rfind(is_in_apic).map(|vector| vector as u8));
    for (chip_id, cascade) in [(KVM_IRQCHIP_PIC_MASTER, 1 << 2), (KVM_IRQCHIP_PIC_SLAVE, 0)] {
        let mut chip = kvm_irqchip { chip_id, ..Default::default() };
        // SAFETY: all bits are valid for a PIC's state, which is all integers.
        let Ok(pic) = vm.get_irqchip(&mut chip).map(|()| unsafe { chip.chip.pic }) else { continue };
        // One that ends its interrupts by itself may have delivered any that is not masked.
        let lines = if pic.auto_eoi == 0 { pic.isr } else { !pic.imr } & !cascade;
        vectors.extend((0..8).filter(|line| lines >> line & 1 == 1).map(|line| pic.irq_base | line));
    }
    vectors
}

/// Whether KVM answers an access of `size` bytes at `port` itself, which it does if one of its devices spans it all.
pub(super) fn is_kernel_port(port: u8, size: u8) -> bool {
    const DEVICES: [(u8, u8); 4] = [(0x20, 2), (0xa0, 2), (0x40, 4), (0x61, 4)];
    DEVICES.iter().any(|&(first, length)| size <= length && (first..=first + length - size).contains(&port))
}
