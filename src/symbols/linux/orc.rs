//! ORC, the kernel's own table for walking its stacks.

use iced_x86::Register;

use super::{Section, relative};
use crate::addr::VirtAddr;
use crate::image::KERNEL_MAP;
use crate::symbols::stack::{End, Stack, StackFrame};
use crate::x86::{Cpu, Memory, paging};

/// What a row's addresses count from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Base {
    Undefined,
    CallerSp,
    Sp,
    Bp,
    BehindSp,
    BehindBp,
    Scratch(Register),
}

/// The registers that only a function's first instructions count from, with their offsets in `struct pt_regs`.
const SCRATCH: [(Register, u64); 5] =
    [(Register::RAX, 80), (Register::RDX, 96), (Register::RDI, 112), (Register::R10, 56), (Register::R13, 16)];
/// In bytes.
const ROW: usize = 6;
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

/// How the numbers in a row are meant, named for the first version of Linux that means them so.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    V4_14,
    /// The links have new numbers.
    V6_4,
    /// The bases have new numbers too.
    V7_1,
}

impl Format {
    /// `.orc_header` is a hash of the format's definition.
    const HEADERS: [(&[u8], Self); 2] = [
        (b"\xfe\x5d\x32\xbf\x58\x1b\xd6\x3b\x2c\xa9\xa5\xc6\x5b\xa5\xa6\x25\xea\xb3\xfe\x24", Self::V6_4),
        (b"\x13\x7c\x36\xad\x76\x27\xc4\xdd\x55\x93\x21\x76\xbb\x0e\xcd\xbd\x50\x41\xfc\x82", Self::V7_1),
    ];

    /// The format of a kernel's table, if it is a known one.
    pub fn recognise<'s>(section: impl Fn(&str) -> Section<'s>) -> Option<Self> {
        let (header, rows) = (section(".orc_header").1, section(".orc_unwind").1);
        if !header.is_empty() {
            return Self::HEADERS.iter().find(|(known, _)| *known == header).map(|(_, format)| *format);
        }
        // A distribution may have brought the new links to an old kernel. Read right, most rows are of calls.
        let links = rows.as_chunks::<ROW>().0.iter().map(|&[.., bases, flags]| Self::V4_14.link(bases, flags));
        let calls = links.clone().filter(|link| *link == Link::Call).count();
        (calls > links.filter(|link| *link > Link::Call).count()).then_some(Self::V4_14)
    }

    fn base(self, number: u8) -> Base {
        match (self == Self::V7_1, number) {
            (false, 1) | (true, 8) => Base::CallerSp,
            (false, 5) | (true, 3) => Base::Sp,
            (_, 4) => Base::Bp,
            (_, 9) => Base::BehindSp,
            (false, 8) | (true, 10) => Base::BehindBp,
            (true, 1) => Base::Scratch(Register::RAX),
            (_, 2) => Base::Scratch(Register::RDX),
            (false, 3) | (true, 5) => Base::Scratch(Register::RDI),
            (_, 6) => Base::Scratch(Register::R10),
            (_, 7) => Base::Scratch(Register::R13),
            _ => Base::Undefined,
        }
    }

    fn link(self, bases: u8, flags: u8) -> Link {
        match (self != Self::V4_14, flags & 7) {
            (true, 1) | (false, 4) if bases & 0xf == 0 => Link::End,
            _ if bases & 0xf == 0 => Link::Undefined,
            (true, 2) | (false, 0 | 4) => Link::Call,
            (true, 3) | (false, 1 | 5) => Link::Registers,
            (true, 4) | (false, 2 | 6) => Link::Interrupt,
            _ => Link::End,
        }
    }
}

/// Holds from its address up to the next row's.
#[derive(Debug, Clone, Copy)]
struct Row {
    addr: VirtAddr,
    sp_offset: i16,
    bp_offset: i16,
    sp_base: Base,
    bp_base: Base,
    link: Link,
}

#[derive(Default)]
pub(in crate::symbols) struct Orc {
    /// Without one there are no rows.
    pub(super) format: Option<Format>,
    rows: Vec<Row>,
}

impl Orc {
    pub(super) fn parse<'s>(format: Option<Format>, section: impl Fn(&str) -> Section<'s>) -> Self {
        let (places, rows) = (section(".orc_unwind_ip"), section(".orc_unwind").1);
        let row = |(index, &[sp_low, sp_high, bp_low, bp_high, bases, flags]): (usize, &[u8; ROW])| {
            let (format, addr) = format.zip(relative(places, index * 4))?;
            let [sp_offset, bp_offset] = [[sp_low, sp_high], [bp_low, bp_high]].map(i16::from_le_bytes);
            let [sp_base, bp_base] = [bases & 0xf, bases >> 4].map(|number| format.base(number));
            Some(Row { addr, sp_offset, bp_offset, sp_base, bp_base, link: format.link(bases, flags) })
        };
        let mut rows: Vec<_> = rows.as_chunks().0.iter().enumerate().map_while(row).collect();
        // The row that ends one section may share its address with the first of the next.
        rows.sort_by_key(|row| (row.addr, row.link));
        Self { format, rows }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    fn row(&self, addr: VirtAddr) -> Option<Row> {
        self.rows[..self.rows.partition_point(|row| row.addr <= addr)].last().copied()
    }

    /// Up to `frames` addresses, through interrupts and down to user mode. `table` gives the table that covers an
    /// address; the first address that has none is the last.
    pub fn unwind<'t>(
        table: impl Fn(VirtAddr) -> Option<&'t Self>,
        cpu: &Cpu,
        memory: &impl Memory,
        frames: usize,
    ) -> Stack {
        let innermost = Frame {
            pc: cpu.pc(),
            sp: cpu.get(Register::RSP),
            bp: cpu.get(Register::RBP),
            is_interrupted: true,
            scratch: SCRATCH.map(|(register, _)| Some(cpu.get(register))),
        };
        let shown = |frame: &Frame| StackFrame { addr: frame.pc, is_return_address: !frame.is_interrupted };
        let caller = |frame: &Frame| {
            let inside = shown(frame).inside();
            let row = table(inside).and_then(|table| table.row(inside)).ok_or(End::Cut)?;
            match frame.caller(row, |addr| paging::read_int(cpu, memory, VirtAddr(addr), 8)) {
                Some(caller) if caller.pc >= KERNEL_MAP => Ok(caller),
                // User mode, or the empty registers that a kernel thread starts with.
                Some(caller) if caller.is_interrupted && caller.pc.0.leading_zeros() > 0 => Err(End::Outermost),
                None if row.link == Link::End => Err(End::Outermost),
                _ => Err(End::Cut),
            }
        };
        Stack::walk(innermost, shown, caller, frames)
    }

    /// Whether the stack at `addr` is known to be other than a call leaves it.
    pub fn rules_out_a_call(&self, addr: VirtAddr) -> bool {
        self.row(addr).is_some_and(|row| match row.link {
            Link::Undefined => false,
            link => (link, row.sp_base, row.sp_offset) != (Link::Call, Base::Sp, 8),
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
    scratch: [Option<u64>; SCRATCH.len()],
}

impl Frame {
    fn caller(&self, row: Row, read: impl Fn(u64) -> Option<u64>) -> Option<Self> {
        let moved = |base: u64| base.wrapping_add_signed(row.sp_offset.into());
        let top = match row.sp_base {
            Base::Sp => moved(self.sp),
            Base::Bp => moved(self.bp),
            Base::BehindSp => moved(read(self.sp)?),
            Base::BehindBp => read(moved(self.bp))?,
            Base::Scratch(register) => self.scratch[SCRATCH.iter().position(|(known, _)| *known == register)?]?,
            Base::Undefined | Base::CallerSp => return None,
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
                Self { pc, sp: top, bp: self.bp, is_interrupted: false, scratch: [None; SCRATCH.len()] }
            }
            Link::Registers => {
                Self { bp: at(SAVED_BP)?, scratch: SCRATCH.map(|(_, slot)| at(slot)), ..interrupted(INTERRUPT_FRAME)? }
            }
            Link::Interrupt => interrupted(0)?,
        };
        match row.bp_base {
            Base::CallerSp => caller.bp = read(top.wrapping_add_signed(row.bp_offset.into()))?,
            Base::Bp => caller.bp = read(self.bp.wrapping_add_signed(row.bp_offset.into()))?,
            _ => {}
        }
        Some(caller).filter(|caller| (caller.pc, caller.sp) != (self.pc, self.sp))
    }
}
