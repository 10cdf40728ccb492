//! What decoding gives.

use std::fmt::{self, Display};

use crate::addr::{PhysAddr, VirtAddr};
use crate::x86::{self, Bitness, MAX_INSTRUCTION};

/// One step of a vCPU's history.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Item {
    /// Its number within its stream, from 0.
    pub id: u64,
    /// The vCPU, or for an imported trace the CPU or the number of the thread's stream.
    pub vcpu: u32,
    /// The time, on the records' clock, of the packet that proved it; 0 until the stream has told one.
    pub time_ns: u64,
    /// The instruction's address, or for the other kinds where execution was last known to stand.
    pub addr: VirtAddr,
    /// What happened.
    pub kind: Kind,
    /// The process and the thread that ran, if those are known.
    pub thread: Option<(u32, u32)>,
}

/// The kinds of [`Item`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// An instruction completed. One with a `rep` prefix counts once.
    Instruction(Instruction),
    /// Something happened between two instructions.
    Event(Event),
    /// Some of the flow is unknown. Decoding goes on as soon as the trace allows.
    Error(Problem),
}

/// An instruction that ran. It displays in Intel's syntax.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Instruction {
    pub(super) addr: VirtAddr,
    pub(super) bytes: [u8; MAX_INSTRUCTION],
    pub(super) size: u8,
    pub(super) bitness: Bitness,
    pub(super) is_branch: bool,
    pub(super) is_speculative: bool,
    /// The sideband record that put it in memory.
    pub(super) mapping: u32,
}

impl Instruction {
    /// Its bytes, which never show a probe's patch.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.size.into()]
    }

    /// Whether it is a jump, call or return of any kind, taken or not.
    pub fn is_branch(&self) -> bool {
        self.is_branch
    }

    /// Whether it ran within a transaction, which may have been undone.
    pub fn is_speculative(&self) -> bool {
        self.is_speculative
    }
}

impl Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&x86::disassemble(&x86::decode(self.bytes(), self.addr.0, self.bitness)))
    }
}

/// Something that happened between two instructions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Execution entered the traced code, or tracing started.
    Enabled,
    /// The last instruction led out of the traced code.
    Disabled,
    /// The trace ends before the instruction at the item's address: at an interrupt, an exit or a stop.
    Suspended,
    /// An interrupt, a fault or an aborted transaction diverted execution to this address.
    Interrupt(VirtAddr),
    /// The code has this many bits from now on.
    Mode(u8),
    /// CR3 has this value from now on.
    Paging(PhysAddr),
    /// The CPU left the guest.
    VmExit,
    /// The CPU entered the guest.
    VmEntry,
    /// A transaction began.
    Begin,
    /// It was committed.
    Commit,
    /// It was aborted.
    Abort,
    /// `ptwrite` wrote this value.
    PtWrite(u64),
    /// The CPU runs another thread from now on.
    #[non_exhaustive]
    Switch {
        /// Its process.
        pid: u32,
        /// Its own id.
        tid: u32,
    },
    /// A packet that leaves the flow as it is, such as one about power or frequency: its name and its main field.
    Status(&'static str, u64),
}

impl Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Enabled => f.write_str("enabled"),
            Self::Disabled => f.write_str("disabled"),
            Self::Suspended => f.write_str("suspended"),
            Self::Interrupt(to) => write!(f, "interrupt to {to}"),
            Self::Mode(bits) => write!(f, "mode {bits}"),
            Self::Paging(cr3) => write!(f, "cr3 {cr3}"),
            Self::VmExit => f.write_str("vm exit"),
            Self::VmEntry => f.write_str("vm entry"),
            Self::Begin => f.write_str("transaction begins"),
            Self::Commit => f.write_str("transaction commits"),
            Self::Abort => f.write_str("transaction aborts"),
            Self::PtWrite(value) => write!(f, "ptwrite {value:#x}"),
            Self::Switch { pid, tid } => write!(f, "switch to {pid}/{tid}"),
            Self::Status(packet, value) => write!(f, "{packet} {value:#x}"),
        }
    }
}

/// Why some of the flow is unknown.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// Bytes of the stream are missing: a buffer was full, or the file is damaged.
    LostTrace,
    /// The source itself lost track, as a CPU does when its packets outrun memory.
    Overflow,
    /// Sideband records are missing, so the code that follows may be wrong.
    LostSideband,
    /// The recording has no code at the item's address. Further such addresses go unsaid until some code is found.
    MissingCode,
    /// The bytes at the item's address are no instruction.
    BadInstruction,
    /// The bytes at this offset of the stream are no packet.
    BadPacket(u64),
    /// The packet before this offset of the stream does not fit the code.
    Mismatch(u64),
    /// The code loops without a branch that the trace could tell of.
    EndlessLoop,
}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LostTrace => f.write_str("lost trace"),
            Self::Overflow => f.write_str("overflow"),
            Self::LostSideband => f.write_str("lost sideband"),
            Self::MissingCode => f.write_str("missing code"),
            Self::BadInstruction => f.write_str("bad instruction"),
            Self::BadPacket(offset) => write!(f, "bad packet at offset {offset:#x}"),
            Self::Mismatch(offset) => write!(f, "the trace before offset {offset:#x} does not fit the code"),
            Self::EndlessLoop => f.write_str("endless loop"),
        }
    }
}

/// Instructions that ran one after the other, with no branch but perhaps the last.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// The address of the first.
    pub start: VirtAddr,
    /// The address of the last.
    pub last: VirtAddr,
    /// How many they are.
    pub instructions: u32,
}
