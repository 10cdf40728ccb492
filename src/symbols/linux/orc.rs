//! ORC, the kernel's own table for walking its stacks.

use iced_x86::Register;

use super::{Section, relative};
use crate::addr::VirtAddr;
use crate::image::KERNEL_MAP;
use crate::symbols::Program;
use crate::x86::{Cpu, Memory, paging};

/// What a row's addresses count from.
mod base {
    pub const CALLER_SP: u8 = 1;
    pub const DX: u8 = 2;
    pub const DI: u8 = 3;
    pub const BP: u8 = 4;
    pub const SP: u8 = 5;
    pub const R10: u8 = 6;
    pub const R13: u8 = 7;
    pub const BEHIND_BP: u8 = 8;
    pub const BEHIND_SP: u8 = 9;
}

/// The registers that only a function's first instructions count from, with their offsets in `struct pt_regs`.
const SCRATCH: [(u8, Register, u64); 4] = [
    (base::DX, Register::RDX, 96),
    (base::DI, Register::RDI, 112),
    (base::R10, Register::R10, 56),
    (base::R13, Register::R13, 16),
];
const SAVED_BP: u64 = 32;
/// Where in `struct pt_regs` the part starts that the CPU pushes: rip, cs, rflags, rsp and ss.
const INTERRUPT_FRAME: u64 = 128;

/// What lies at the address that a row leads to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Link {
    Undefined,
    /// Nothing: this is the outermost frame.
    End,
    /// The caller's stack, just above the return address.
    Call,
    /// A `struct pt_regs`.
    Registers,
    /// What the CPU pushed.
    Interrupt,
}

/// Holds from its address up to the next row's.
#[derive(Debug, Clone, Copy)]
struct Row {
    addr: VirtAddr,
    sp_offset: i16,
    bp_offset: i16,
    sp_base: u8,
    bp_base: u8,
    link: Link,
}

#[derive(Default)]
pub(super) struct Orc(Vec<Row>);

impl Orc {
    pub fn parse<'s>(section: impl Fn(&str) -> Section<'s>) -> Self {
        // Linux 6.4 numbered the links anew, and added the header.
        let has_header = !section(".orc_header").1.is_empty();
        let (places, rows) = (section(".orc_unwind_ip"), section(".orc_unwind").1);
        let row = |(index, &[sp_low, sp_high, bp_low, bp_high, bases, flags]): (usize, &[u8; 6])| {
            let link = match (has_header, flags & 7) {
                (true, 1) | (false, 4) if bases & 0xf == 0 => Link::End,
                _ if bases & 0xf == 0 => Link::Undefined,
                (true, 2) | (false, 0 | 4) => Link::Call,
                (true, 3) | (false, 1 | 5) => Link::Registers,
                (true, 4) | (false, 2 | 6) => Link::Interrupt,
                _ => Link::End,
            };
            let [sp_offset, bp_offset] = [[sp_low, sp_high], [bp_low, bp_high]].map(i16::from_le_bytes);
            let addr = relative(places, index * 4)?;
            Some(Row { addr, sp_offset, bp_offset, sp_base: bases & 0xf, bp_base: bases >> 4, link })
        };
        let mut rows: Vec<_> = rows.as_chunks().0.iter().enumerate().map_while(row).collect();
        // The row that ends one section may share its address with the first of the next.
        rows.sort_by_key(|row| (row.addr, row.link));
        Self(rows)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn row(&self, addr: VirtAddr) -> Option<Row> {
        self.0[..self.0.partition_point(|row| row.addr <= addr)].last().copied()
    }

    /// Whether the stack at `addr` is known to be other than a call leaves it.
    pub fn rules_out_a_call(&self, addr: VirtAddr) -> bool {
        self.row(addr).is_some_and(|row| match row.link {
            Link::Undefined => false,
            link => (link, row.sp_base, row.sp_offset) != (Link::Call, base::SP, 8),
        })
    }
}

#[derive(Clone, Copy)]
struct Frame {
    pc: VirtAddr,
    sp: u64,
    bp: u64,
    /// It stands at `pc` itself, and not in a call that ends there.
    is_interrupted: bool,
    scratch: [Option<u64>; 4],
}

impl Frame {
    fn caller(&self, row: Row, read: impl Fn(u64) -> Option<u64>) -> Option<Self> {
        let moved = |base: u64| base.wrapping_add_signed(row.sp_offset.into());
        let top = match row.sp_base {
            base::SP => moved(self.sp),
            base::BP => moved(self.bp),
            base::BEHIND_SP => moved(read(self.sp)?),
            base::BEHIND_BP => read(moved(self.bp))?,
            other => self.scratch[SCRATCH.iter().position(|(base, ..)| *base == other)?]?,
        };
        let at = |offset: u64| read(top.wrapping_add(offset));
        let interrupted = |frame: u64| {
            at(frame + 8).filter(|cs| cs & 3 == 0)?;
            Some(Self { pc: VirtAddr(at(frame)?), sp: at(frame + 24)?, is_interrupted: true, ..*self })
        };
        let mut caller = match row.link {
            Link::Undefined | Link::End => return None,
            Link::Call => {
                let pc = VirtAddr(read(top.wrapping_sub(8))?);
                Self { pc, sp: top, bp: self.bp, is_interrupted: false, scratch: [None; 4] }
            }
            Link::Registers => {
                Self { bp: at(SAVED_BP)?, scratch: SCRATCH.map(|(.., slot)| at(slot)), ..interrupted(INTERRUPT_FRAME)? }
            }
            Link::Interrupt => interrupted(0)?,
        };
        match row.bp_base {
            base::CALLER_SP => caller.bp = read(top.wrapping_add_signed(row.bp_offset.into()))?,
            base::BP => caller.bp = read(self.bp.wrapping_add_signed(row.bp_offset.into()))?,
            _ => {}
        }
        Some(caller).filter(|caller| caller.pc >= KERNEL_MAP && (caller.pc, caller.sp) != (self.pc, self.sp))
    }
}

impl Program {
    /// Up to `frames` addresses, through interrupts and down to user mode, if there is ORC. `modules` are those
    /// that the stack may pass through besides this program; the first address in any other is the last.
    pub(in crate::symbols) fn unwind_by_orc(
        &self,
        modules: &[&Self],
        cpu: &Cpu,
        memory: &impl Memory,
        frames: usize,
    ) -> Option<Vec<VirtAddr>> {
        self.linux.as_ref().filter(|linux| !linux.orc.is_empty())?;
        let innermost = Frame {
            pc: cpu.pc(),
            sp: cpu.get(Register::RSP),
            bp: cpu.get(Register::RBP),
            is_interrupted: true,
            scratch: SCRATCH.map(|(_, register, _)| Some(cpu.get(register))),
        };
        let caller = |frame: &Frame| {
            let inside = if frame.is_interrupted { frame.pc } else { frame.pc.back(1) };
            let mut programs = [self, self.kernel()].into_iter().chain(modules.iter().copied());
            let row = programs.find(|program| program.is_text(inside))?.linux.as_ref()?.orc.row(inside)?;
            frame.caller(row, |addr| paging::read_int(cpu, memory, VirtAddr(addr), 8))
        };
        Some(std::iter::successors(Some(innermost), caller).map(|frame| frame.pc).take(frames).collect())
    }
}
