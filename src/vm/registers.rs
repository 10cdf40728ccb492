//! Between KVM's register structures and [`Cpu`].

use kvm_bindings::*;
use kvm_ioctls::VcpuFd;

use crate::addr::VirtAddr;
use crate::error::{Context, Result};
use crate::x86::{Cpu, Segment, Table, cr4};

pub(super) fn read(synced: &kvm_sync_regs) -> Cpu {
    let kvm_regs { rax, rbx, rcx, rdx, rsi, rdi, rsp, rbp, r8, r9, r10, r11, r12, r13, r14, r15, .. } = synced.regs;
    let s = &synced.sregs;
    Cpu {
        general: [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15],
        rip: synced.regs.rip,
        rflags: synced.regs.rflags,
        segments: [&s.es, &s.cs, &s.ss, &s.ds, &s.fs, &s.gs].map(segment),
        cr0: s.cr0,
        cr2: s.cr2,
        cr3: s.cr3,
        cr4: s.cr4,
        cr8: s.cr8,
        efer: s.efer,
        gdt: Table { base: VirtAddr(s.gdt.base), limit: s.gdt.limit.into() },
        ldt: Table { base: VirtAddr(s.ldt.base), limit: s.ldt.limit },
        idt: Table { base: VirtAddr(s.idt.base), limit: s.idt.limit.into() },
        task: Table { base: VirtAddr(s.tr.base), limit: s.tr.limit },
        interrupt_shadow: synced.events.interrupt.shadow != 0,
    }
}

pub(super) fn general(cpu: &Cpu) -> kvm_regs {
    let [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15] = cpu.general;
    let Cpu { rip, rflags, .. } = *cpu;
    kvm_regs { rax, rbx, rcx, rdx, rsi, rdi, rsp, rbp, r8, r9, r10, r11, r12, r13, r14, r15, rip, rflags }
}

/// Gives `sregs`, which are those of a vCPU that has run, the segments of `cpu`.
pub(super) fn change_segments(cpu: &Cpu, sregs: &mut kvm_sregs) {
    write_segments(cpu, sregs);
    // KVM only ever sets these bits, and would deliver an interrupt of some earlier exit again.
    sregs.interrupt_bitmap = [0; 4];
    // On AMD, KVM makes up the task's busy bit. With it, an emulated CPU lets ring 3 have no port.
    if super::kvm::module() == "kvm_amd" {
        const BUSY: u8 = 2;
        sregs.tr.type_ &= !BUSY;
    }
}

fn write_segments(cpu: &Cpu, sregs: &mut kvm_sregs) {
    let registers = [&mut sregs.es, &mut sregs.cs, &mut sregs.ss, &mut sregs.ds, &mut sregs.fs, &mut sregs.gs];
    for (register, new) in registers.into_iter().zip(cpu.segments).filter(|(old, new)| segment(old) != *new) {
        *register = kvm_segment(new);
    }
}

fn segment(from: &kvm_segment) -> Segment {
    let fields = [
        (from.type_, 0),
        (from.s, 4),
        (from.dpl, 5),
        (from.present, 7),
        (from.avl, 12),
        (from.l, 13),
        (from.db, 14),
        (from.g, 15),
    ];
    let attributes = fields.iter().fold(0, |bits, (field, shift)| bits | u16::from(*field) << shift);
    Segment { selector: from.selector, base: from.base, limit: from.limit, attributes }
}

fn kvm_segment(from: Segment) -> kvm_segment {
    let field = |shift: u16, mask: u16| (from.attributes >> shift & mask) as u8;
    kvm_segment {
        base: from.base,
        limit: from.limit,
        selector: from.selector,
        type_: field(0, 15),
        s: field(4, 1),
        dpl: field(5, 3),
        present: field(7, 1),
        avl: field(12, 1),
        l: field(13, 1),
        db: field(14, 1),
        g: field(15, 1),
        unusable: 1 - field(7, 1),
        padding: 0,
    }
}

/// Makes a new vCPU start as `cpu`.
pub(super) fn start(fd: &VcpuFd, cpu: &Cpu, task_state: Segment, vector_state: u64) -> Result<()> {
    let table = |table: Table| kvm_dtable { base: table.base.0, limit: table.limit as u16, ..Default::default() };
    let mut sregs = fd.get_sregs().context("KVM_GET_SREGS failed")?;
    write_segments(cpu, &mut sregs);
    (sregs.cr0, sregs.cr3, sregs.cr4, sregs.efer) = (cpu.cr0, cpu.cr3, cpu.cr4, cpu.efer);
    (sregs.gdt, sregs.idt, sregs.tr) = (table(cpu.gdt), table(cpu.idt), kvm_segment(task_state));
    fd.set_sregs(&sregs).context("KVM_SET_SREGS failed")?;
    fd.set_regs(&general(cpu)).context("KVM_SET_REGS failed")?;
    if cpu.cr4 & cr4::OSXSAVE != 0 {
        set_xcr0(fd, vector_state)?;
    }
    fd.set_mp_state(kvm_mp_state { mp_state: KVM_MP_STATE_RUNNABLE }).context("KVM_SET_MP_STATE failed")
}

/// Sets the MSRs that a kernel expects firmware to have set. One that the host lacks is left out.
pub(super) fn set_like_firmware(fd: &VcpuFd, features: &super::cpuid::Features) -> Result<()> {
    const MTRRS_ON_WITH_WRITE_BACK: (u32, u64) = (0x2ff, 1 << 11 | 6);
    const FAST_STRINGS: (u32, u64) = (0x1a0, 1);
    const TSC_AT_FULL_SPEED: (u32, u64) = (0xc001_0015, 1 << 24);
    // Under an emulator that does not report `xsetbv`, KVM would go on describing a state with nothing in it.
    if features.has_xsave() {
        set_xcr0(fd, features.vector_state())?;
    }
    let entries = [MTRRS_ON_WITH_WRITE_BACK, FAST_STRINGS, TSC_AT_FULL_SPEED].map(|(index, data)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    });
    let msrs = Msrs::from_entries(&entries).context("too many MSRs")?;
    fd.set_msrs(&msrs).map(drop).context("KVM_SET_MSRS failed")
}

/// What the first vCPU has in TSC_AUX, if stubs need that to find their log. No guest would choose this number itself.
pub(crate) const FIRST_VCPU_ID: u32 = 0x6766_0000;

pub(super) fn set_vcpu_id(fd: &VcpuFd, index: u32) -> Result<()> {
    const TSC_AUX: u32 = 0xc000_0103;
    let entry = kvm_msr_entry { index: TSC_AUX, data: (FIRST_VCPU_ID + index).into(), ..Default::default() };
    fd.set_msrs(&Msrs::from_entries(&[entry]).context("too many MSRs")?).map(drop).context("KVM_SET_MSRS failed")
}

fn set_xcr0(fd: &VcpuFd, value: u64) -> Result<()> {
    let mut xcrs = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
    xcrs.xcrs[0].value = value;
    fd.set_xcrs(&xcrs).context("KVM_SET_XCRS failed")
}
