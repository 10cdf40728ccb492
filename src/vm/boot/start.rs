//! The starting state in each CPU mode. In all of them, every vector leads to a stub that exits to the VMM.

use iced_x86::Register;

use super::page_tables;
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{Guest, Ring};
use crate::error::Result;
use crate::image::{Image, Protocol};
use crate::vm::Ram;
use crate::vm::layout::{self, Layout, RETURN_STUB, STUB_PORT, STUB_SIZE, TSS_SIZE};
use crate::x86::{Cpu, Segment, Table, cr0, cr4, efer, flags, tables};

const KERNEL_CODE: u16 = 0x08;
const KERNEL_DATA: u16 = 0x10;
const USER_DATA: u16 = 0x1b;
const USER_CODE: u16 = 0x23;
const GDT_32: [u64; 3] = [0, 0x00cf_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
const GDT_64: [u64; 5] =
    [0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff, 0x00cf_f300_0000_ffff, 0x00af_fb00_0000_ffff];

/// `out STUB_PORT, al; jmp .` for each vector, and one more for the entry point to return to.
fn stubs() -> Vec<u8> {
    [0xe6, STUB_PORT as u8, 0xeb, 0xfe].repeat(RETURN_STUB as usize + 1)
}

fn table(addr: PhysAddr, size: usize) -> Table {
    Table { base: VirtAddr(addr.0), limit: size as u32 - 1 }
}

/// Loads the stubs and an IDT of interrupt gates to them, each `gate_size` bytes.
fn load_idt(layout: &Layout, ram: &Ram, gate_size: usize) -> Result<Table> {
    let gate = |vector: u8| {
        let stub = u128::from(layout.stubs().0 + u64::from(vector) * STUB_SIZE);
        let kind = if vector == tables::BREAKPOINT { 0xee } else { 0x8e };
        let exception_stack = u128::from(gate_size == 16);
        let bits =
            stub & 0xffff | u128::from(KERNEL_CODE) << 16 | exception_stack << 32 | kind << 40 | stub >> 16 << 48;
        bits.to_le_bytes().into_iter().take(gate_size)
    };
    let gates = Vec::from_iter((0..=255).flat_map(gate));
    ram.load(layout.stubs(), &stubs())?;
    ram.load(layout.idt(), &gates).map(|()| table(layout.idt(), gates.len()))
}

fn load_gdt(addr: PhysAddr, ram: &Ram, descriptors: &[u64]) -> Result<Table> {
    let bytes = Vec::from_iter(descriptors.iter().flat_map(|descriptor| descriptor.to_le_bytes()));
    ram.load(addr, &bytes).map(|()| table(addr, bytes.len()))
}

pub(super) fn flat_segments(gdt: &[u64], code: u16, data: u16) -> [Segment; 6] {
    [data, code, data, data, data, data]
        .map(|selector| Segment::from_descriptor(selector, gdt[usize::from(selector / 8)]))
}

pub(super) fn real_mode(entry: u64, firmware: impl Fn(PhysAddr, &[u8]) -> Result<()>) -> Result<Cpu> {
    const STACK_TOP: u64 = 0x7000;
    let vector = |index: u32| ((layout::REAL_MODE_STUBS.0 as u32) << 12 | (index * STUB_SIZE as u32)).to_le_bytes();
    firmware(PhysAddr(0), &Vec::from_iter((0..256).flat_map(vector)))?;
    firmware(layout::REAL_MODE_STUBS, &stubs())?;
    let segment = |base: u64, attributes| Segment { selector: (base >> 4) as u16, base, limit: 0xffff, attributes };
    let mut cpu = Cpu {
        rip: entry & 0xffff,
        rflags: flags::FIXED,
        segments: [segment(entry & 0xf_0000, 0x93); 6],
        cr0: cr0::ET,
        idt: table(PhysAddr(0), 1024),
        ..Cpu::default()
    };
    cpu.set_segment(Register::CS, segment(entry & 0xf_0000, 0x9b));
    cpu.set_segment(Register::SS, segment(0, 0x93));
    cpu.set(Register::RSP, STACK_TOP);
    Ok(cpu)
}

pub(super) fn protected_mode(entry: u64, layout: &Layout, ram: &Ram) -> Result<Cpu> {
    let mut cpu = Cpu {
        rip: entry,
        rflags: flags::FIXED,
        segments: flat_segments(&GDT_32, KERNEL_CODE, KERNEL_DATA),
        cr0: cr0::PE | cr0::ET,
        gdt: load_gdt(layout.gdt(0), ram, &GDT_32)?,
        idt: load_idt(layout, ram, 8)?,
        ..Cpu::default()
    };
    cpu.set(Register::RSP, layout.stack_top(0).0);
    Ok(cpu)
}

/// The same with the selectors that Linux's protocol names. The IDT's gates lead to the same code by the usual one.
pub(super) fn protected_mode_for_linux(entry: u64, layout: &Layout, ram: &Ram) -> Result<Cpu> {
    let (cpu, gdt) = (protected_mode(entry, layout, ram)?, [0, GDT_32[1], GDT_32[1], GDT_32[2]]);
    Ok(Cpu { segments: flat_segments(&gdt, 0x10, 0x18), gdt: load_gdt(layout.gdt(0), ram, &gdt)?, ..cpu })
}

/// Every vCPU, as if `entry(cpu, cpu_count)` had just been called on it.
pub(super) fn long_mode(guest: &Guest, image: &Image, layout: &Layout, ram: &Ram, has_xsave: bool) -> Result<Vec<Cpu>> {
    let in_user_mode = guest.ring == Ring::User;
    let (code, data) = if in_user_mode { (USER_CODE, USER_DATA) } else { (KERNEL_CODE, KERNEL_DATA) };
    let roots = page_tables::build(image, layout, ram, layout.traits.has_jumps && image.protocol != Protocol::Linux)?;
    let common = Cpu {
        rip: image.entry,
        rflags: flags::FIXED | if in_user_mode { flags::IOPL } else { 0 },
        segments: flat_segments(&GDT_64, code, data),
        cr0: cr0::PE | cr0::MP | cr0::ET | cr0::NE | cr0::WP | cr0::PG,
        cr4: cr4::PAE | cr4::OSFXSR | cr4::OSXMMEXCPT | if has_xsave { cr4::OSXSAVE } else { 0 },
        efer: efer::LME | efer::LMA | efer::NXE,
        idt: load_idt(layout, ram, 16)?,
        ..Cpu::default()
    };
    let start = |index: u32| {
        let mut cpu = Cpu { cr3: roots[index as usize].0, gdt: load_task_state(layout, ram, index)?, ..common.clone() };
        let return_slot = PhysAddr(layout.stack_top(index).0 - 8);
        ram.load(return_slot, &(layout.stubs().0 + RETURN_STUB * STUB_SIZE).to_le_bytes())?;
        cpu.set(Register::RSP, return_slot.0);
        cpu.set(Register::RDI, index.into());
        cpu.set(Register::RSI, guest.cpus.into());
        Ok(cpu)
    };
    (0..guest.cpus).map(start).collect()
}

/// Loads a vCPU's TSS, and the GDT that describes it.
fn load_task_state(layout: &Layout, ram: &Ram, vcpu: u32) -> Result<Table> {
    const RING_0_STACK: u64 = 4;
    const FIRST_INTERRUPT_STACK: u64 = 36;
    const PORT_BITMAP: u64 = 102;
    let tss = layout.task_state(vcpu);
    for field in [RING_0_STACK, FIRST_INTERRUPT_STACK] {
        ram.load(PhysAddr(tss.base + field), &layout.exception_stack_top(vcpu).0.to_le_bytes())?;
    }
    ram.load(PhysAddr(tss.base + PORT_BITMAP), &(TSS_SIZE as u16).to_le_bytes())?;
    let descriptor =
        u64::from(tss.limit) | (tss.base & 0xff_ffff) << 16 | u64::from(tss.attributes) << 40 | tss.base >> 24 << 56;
    load_gdt(layout.gdt(vcpu), ram, &[&GDT_64[..], &[descriptor, 0]].concat())
}
