//! A vCPU's registers.

use iced_x86::Register;

use crate::addr::{PhysAddr, VirtAddr};

/// Bits of RFLAGS.
pub(crate) mod flags {
    pub const CF: u64 = 1;
    pub const FIXED: u64 = 1 << 1;
    pub const PF: u64 = 1 << 2;
    pub const AF: u64 = 1 << 4;
    pub const ZF: u64 = 1 << 6;
    pub const SF: u64 = 1 << 7;
    pub const TF: u64 = 1 << 8;
    pub const IF: u64 = 1 << 9;
    pub const DF: u64 = 1 << 10;
    pub const OF: u64 = 1 << 11;
    pub const IOPL: u64 = 3 << 12;
    pub const RF: u64 = 1 << 16;
    pub const VM: u64 = 1 << 17;
    pub const AC: u64 = 1 << 18;
    pub const ARITHMETIC: u64 = CF | PF | AF | ZF | SF | OF;
}

/// Bits of CR0.
pub(crate) mod cr0 {
    pub const PE: u64 = 1;
    pub const MP: u64 = 1 << 1;
    pub const ET: u64 = 1 << 4;
    pub const NE: u64 = 1 << 5;
    pub const WP: u64 = 1 << 16;
    pub const PG: u64 = 1 << 31;
}

/// Bits of CR4.
pub(crate) mod cr4 {
    pub const PSE: u64 = 1 << 4;
    pub const PAE: u64 = 1 << 5;
    pub const OSFXSR: u64 = 1 << 9;
    pub const OSXMMEXCPT: u64 = 1 << 10;
    pub const LA57: u64 = 1 << 12;
    pub const OSXSAVE: u64 = 1 << 18;
    pub const SMEP: u64 = 1 << 20;
    pub const SMAP: u64 = 1 << 21;
    pub const PKE: u64 = 1 << 22;
    pub const CET: u64 = 1 << 23;
    pub const PKS: u64 = 1 << 24;
}

/// Bits of the EFER register.
pub(crate) mod efer {
    pub const LME: u64 = 1 << 8;
    pub const LMA: u64 = 1 << 10;
    pub const NXE: u64 = 1 << 11;
}

/// The default operand and address size of a piece of code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Bitness {
    Bits16 = 16,
    Bits32 = 32,
    Bits64 = 64,
}

impl Bitness {
    /// The size of a return address, in bytes.
    pub fn word(self) -> usize {
        self as usize / 8
    }

    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self as u32)
    }
}

/// A segment register with its cached descriptor.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Segment {
    pub selector: u16,
    pub base: u64,
    pub limit: u32,
    /// Bits 40 to 55 of the descriptor: type, S, DPL, P, and from bit 12 AVL, L, D/B, G.
    pub attributes: u16,
}

impl Segment {
    pub fn from_descriptor(selector: u16, descriptor: u64) -> Self {
        let attributes = (descriptor >> 40) as u16 & 0xf0ff;
        let limit = (descriptor & 0xffff | descriptor >> 32 & 0xf_0000) as u32;
        Self {
            selector,
            base: descriptor >> 16 & 0xff_ffff | descriptor >> 32 & 0xff00_0000,
            limit: if attributes >> 15 == 1 { limit << 12 | 0xfff } else { limit },
            attributes,
        }
    }

    /// The descriptor's privilege level.
    pub fn ring(self) -> u8 {
        (self.attributes >> 5 & 3) as u8
    }

    pub fn is_present(self) -> bool {
        self.attributes & 0x80 != 0
    }

    pub fn is_code(self) -> bool {
        self.attributes & 0x18 == 0x18
    }

    pub fn is_readable(self) -> bool {
        self.attributes & 0x18 == 0x10 || self.attributes & 0x1a == 0x1a
    }

    pub fn is_writable(self) -> bool {
        self.attributes & 0x1a == 0x12
    }

    /// Whether the `size` bytes at `offset` lie within its limit.
    pub fn contains(self, offset: u64, size: usize) -> bool {
        let (end, expands_down) = (offset.saturating_add(size as u64), self.attributes & 0x1c == 0x14);
        match expands_down {
            true => offset > self.limit.into() && end <= self.legacy_bitness().mask() + 1,
            false => end <= u64::from(self.limit) + 1,
        }
    }

    /// Whether protected mode lets an instruction read those bytes, or `write` them.
    pub fn allows(self, offset: u64, size: usize, write: bool) -> bool {
        self.is_present() && self.contains(offset, size) && if write { self.is_writable() } else { self.is_readable() }
    }

    pub fn is_long(self) -> bool {
        self.attributes >> 13 & 1 == 1
    }

    pub fn legacy_bitness(self) -> Bitness {
        if self.attributes >> 14 & 1 == 1 { Bitness::Bits32 } else { Bitness::Bits16 }
    }
}

/// Where a descriptor table is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Table {
    pub base: VirtAddr,
    pub limit: u32,
}

/// The registers that come with every exit.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Cpu {
    /// In encoding order: rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8 to r15.
    pub general: [u64; 16],
    pub rip: u64,
    pub rflags: u64,
    /// In encoding order: es, cs, ss, ds, fs, gs.
    pub segments: [Segment; 6],
    pub cr0: u64,
    pub cr2: u64,
    pub cr3: u64,
    pub cr4: u64,
    pub cr8: u64,
    pub efer: u64,
    pub gdt: Table,
    pub ldt: Table,
    pub idt: Table,
    /// The TSS.
    pub task: Table,
    /// Interrupts wait for one more instruction, as after `sti` or `mov ss`.
    pub interrupt_shadow: bool,
}

impl Cpu {
    /// Which full register `register` is part of, and its shift and mask there.
    fn locate(register: Register) -> (usize, u32, u64) {
        let is_high_byte = (Register::AH..=Register::BH).contains(&register);
        (register.full_register().number(), if is_high_byte { 8 } else { 0 }, u64::MAX >> (64 - 8 * register.size()))
    }

    /// A general register of any width.
    pub fn get(&self, register: Register) -> u64 {
        let (index, shift, mask) = Self::locate(register);
        self.general[index] >> shift & mask
    }

    /// Writes a general register as an instruction does: a 32-bit write clears the upper half.
    pub fn set(&mut self, register: Register, value: u64) {
        let (index, shift, mask) = Self::locate(register);
        let kept = if register.size() >= 4 { 0 } else { self.general[index] & !(mask << shift) };
        self.general[index] = kept | (value & mask) << shift;
    }

    pub fn segment(&self, register: Register) -> Segment {
        self.segments[register.number()]
    }

    pub fn set_segment(&mut self, register: Register, segment: Segment) {
        self.segments[register.number()] = segment;
    }

    pub fn flag(&self, flag: u64) -> bool {
        self.rflags & flag != 0
    }

    pub fn is_protected(&self) -> bool {
        self.cr0 & cr0::PE != 0
    }

    pub fn is_long_mode(&self) -> bool {
        self.efer & efer::LMA != 0
    }

    pub fn page_table_root(&self) -> PhysAddr {
        PhysAddr(self.cr3 & 0x000f_ffff_ffff_ffff)
    }

    /// The current privilege level, which is always that of the stack segment.
    pub fn ring(&self) -> u8 {
        if self.is_protected() { self.segment(Register::SS).ring() } else { 0 }
    }

    pub fn bitness(&self) -> Bitness {
        let code = self.segment(Register::CS);
        if self.is_long_mode() && code.is_long() { Bitness::Bits64 } else { code.legacy_bitness() }
    }

    /// The base that the CPU adds for `segment`: 64-bit code has none but for fs and gs.
    fn base(&self, segment: Register) -> u64 {
        let is_flat = self.bitness() == Bitness::Bits64 && !matches!(segment, Register::FS | Register::GS);
        if is_flat { 0 } else { self.segment(segment).base }
    }

    /// What iced-x86 asks for when it computes an operand's address.
    pub fn address_part(&self, register: Register) -> Option<u64> {
        if register.is_segment_register() {
            Some(self.base(register))
        } else {
            register.is_gpr().then(|| self.get(register))
        }
    }

    /// The same for its offset within its segment.
    pub fn offset_part(&self, register: Register) -> Option<u64> {
        if register.is_segment_register() { Some(0) } else { self.address_part(register) }
    }

    /// Outside 64-bit code, linear addresses have 32 bits.
    pub fn wrap(&self, linear: u64) -> VirtAddr {
        VirtAddr(if self.bitness() == Bitness::Bits64 { linear } else { linear & 0xffff_ffff })
    }

    /// The linear address of `offset` in `segment`.
    pub fn linear(&self, segment: Register, offset: u64) -> VirtAddr {
        self.wrap(self.base(segment).wrapping_add(offset))
    }

    /// The linear address of offset `ip` in the code segment.
    pub fn code_address(&self, ip: u64) -> VirtAddr {
        self.linear(Register::CS, ip)
    }

    /// The linear address of the next instruction.
    pub fn pc(&self) -> VirtAddr {
        self.code_address(self.rip)
    }

    /// The part of rsp that pushes and pops use.
    pub fn stack_pointer(&self) -> Register {
        match (self.bitness(), self.segment(Register::SS).legacy_bitness()) {
            (Bitness::Bits64, _) => Register::RSP,
            (_, Bitness::Bits32) => Register::ESP,
            _ => Register::SP,
        }
    }

    /// The linear address of the top of the stack.
    pub fn stack_top(&self) -> VirtAddr {
        self.linear(Register::SS, self.get(self.stack_pointer()))
    }
}
