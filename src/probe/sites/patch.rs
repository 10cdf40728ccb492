//! The two kinds of patch.

use crate::addr::PhysAddr;
use crate::vm;

/// The byte that takes the place of an instruction's first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patch {
    Int3,
    /// `out imm8, eax`, whose port is whatever byte follows. It exits from ring 0 without any help from the guest's IDT.
    Out,
}

impl Patch {
    pub fn opcode(self) -> u8 {
        match self {
            Self::Int3 => 0xcc,
            Self::Out => 0xe7,
        }
    }

    /// The trap as an instruction by itself.
    pub fn alone(self) -> &'static [u8] {
        const UNUSED_PORT: u8 = 0xe0;
        if self == Self::Int3 { &[0xcc] } else { &[0xe7, UNUSED_PORT] }
    }

    pub fn length(self) -> usize {
        if self == Self::Int3 { 1 } else { 2 }
    }

    /// Whether `byte`, at `addr` right after a patch, names a port that KVM would answer without an exit.
    pub(super) fn collides(self, addr: PhysAddr, byte: u8) -> bool {
        let may_be_16_bit = addr.0 < 1 << 20;
        self == Self::Out && (vm::is_kernel_port(byte, 4) || may_be_16_bit && vm::is_kernel_port(byte, 2))
    }
}
