//! What a recording says about its branch trace. The order of fields and variants is the file format.

use bincode::{Decode, Encode};

use crate::addr::{PhysAddr, VirtAddr};

/// One statement about the branch trace.
#[derive(Debug, Clone, Encode, Decode)]
pub(crate) enum Fact {
    Stream(u32, StreamInfo),
    /// More of a section, whose bytes go on from this offset.
    Section(CodeId, u64, Section),
    Sideband(SidebandRecord),
}

/// How one stream of packets was made.
#[derive(Debug, Clone, Default, Encode, Decode)]
pub(crate) struct StreamInfo {
    pub vcpu: u32,
    pub source: String,
    /// The process and thread that it follows, unless it follows a CPU.
    pub thread: Option<(u32, u32)>,
    pub processor: Processor,
    pub timing: Timing,
    /// It was made from the host's side, and only what ran in the guest is wanted.
    pub has_host: bool,
    /// The first and last address of each of the CPU's address filters.
    pub filters: Vec<(u64, u64)>,
    /// Only this many of its newest bytes count.
    pub keep: Option<u64>,
}

/// An Intel CPU, or all zeros.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Processor {
    pub family: u16,
    pub model: u8,
    pub stepping: u8,
}

/// How timing packets become nanoseconds: `zero + (tsc * mult >> shift)`, wrapping around.
#[derive(Debug, Clone, Copy, Encode, Decode)]
pub(crate) struct Timing {
    pub mult: u32,
    pub shift: u16,
    pub zero: u64,
    /// A value of the TSC near the trace, for the top byte that packets leave out.
    pub reference: u64,
    /// What the CPU adds to the TSC while it is in the guest.
    pub guest_offset: u64,
    /// Ticks of the TSC per tick of the crystal, as a fraction.
    pub crystal_ratio: (u32, u32),
    /// An MTC packet comes every `1 << mtc_shift` ticks of the crystal.
    pub mtc_shift: u8,
    /// The TSC's frequency in bus clocks, or 0.
    pub nominal_ratio: u8,
}

impl Timing {
    /// A tick of the TSC passes for a nanosecond.
    pub const TICKS: Self = Self {
        mult: 1,
        shift: 0,
        zero: 0,
        reference: 0,
        guest_offset: 0,
        crystal_ratio: (0, 0),
        mtc_shift: 0,
        nominal_ratio: 0,
    };

    pub fn nanoseconds(&self, tsc: u64) -> u64 {
        self.zero.wrapping_add(((u128::from(tsc) * u128::from(self.mult)) >> self.shift.min(127)) as u64)
    }
}

impl Default for Timing {
    fn default() -> Self {
        Self::TICKS
    }
}

/// Code, with names for offsets into it. Both lists are in order.
#[derive(Debug, Clone, Default, Encode, Decode)]
pub(crate) struct Section {
    pub name: String,
    pub bytes: Vec<u8>,
    pub functions: Vec<Function>,
    pub lines: Vec<Line>,
}

#[derive(Debug, Clone, Encode, Decode)]
pub(crate) struct Function {
    pub offset: u64,
    pub size: u64,
    pub name: String,
}

/// Where the code from `offset` up to the next line comes from.
#[derive(Debug, Clone, Encode, Decode)]
pub(crate) struct Line {
    pub offset: u64,
    pub position: Option<(String, u32)>,
    pub source: Option<String>,
}

/// Code that was added to a [`SidebandLog`](crate::pt::SidebandLog), and that any number of records may map.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct CodeId(pub(crate) u32);

/// Where a mapping holds. An address is looked up in the process, then under CR3, then in the shared image.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
#[non_exhaustive]
pub enum Space {
    /// Everywhere, as a kernel is.
    Shared,
    /// While CR3 points at this page.
    Paging(PhysAddr),
    /// While a thread of this process runs.
    Process(u32),
}

/// Something that decoding must know and that the packets do not say.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub enum SidebandEvent {
    /// Code has come into memory, over whatever was there.
    Map {
        /// For whom.
        space: Space,
        /// Its first address.
        start: VirtAddr,
        /// How many addresses it covers. Those past the end of `code` have none.
        size: u64,
        /// Its bytes.
        code: CodeId,
        /// How far into those it starts.
        offset: u64,
    },
    /// A process has begun with its parent's mappings.
    Fork {
        /// The new process.
        pid: u32,
        /// Its parent.
        parent: u32,
    },
    /// A process has dropped its mappings to run another program.
    Exec {
        /// The process.
        pid: u32,
        /// The program.
        name: String,
    },
    /// A CPU runs another thread.
    Switch {
        /// The CPU.
        vcpu: u32,
        /// The thread's process.
        pid: u32,
        /// The thread.
        tid: u32,
    },
    /// Records are missing.
    Lost,
    /// The VMM carries out the branch at this address, so a CPU's trace leaves before it and resumes after it.
    Probed(VirtAddr),
}

#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub(crate) struct SidebandRecord {
    pub time_ns: u64,
    pub event: SidebandEvent,
}

/// The summary of a frame that holds some of a stream.
#[derive(Debug, Clone, Copy, Encode, Decode)]
pub(crate) struct ChunkHead {
    pub stream: u32,
    /// How many bytes of the stream came before.
    pub offset: u64,
    /// Packets were lost just before it.
    pub follows_gap: bool,
}
