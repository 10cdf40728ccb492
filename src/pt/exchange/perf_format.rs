//! The numbers of perf's file format and of the kernel's records in it.

pub(super) const MAGIC: &[u8; 8] = b"PERFILE2";
pub(super) const FILE_HEADER_SIZE: u64 = 104;
pub(super) const PIPE_HEADER_SIZE: u64 = 16;
/// -1 in place of a CPU or a process.
pub(super) const ANY: u32 = u32::MAX;

/// Types of record.
pub(super) mod record {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const FORK: u32 = 7;
    pub const MMAP2: u32 = 10;
    pub const AUX: u32 = 11;
    pub const ITRACE_START: u32 = 12;
    pub const SWITCH: u32 = 14;
    pub const SWITCH_CPU_WIDE: u32 = 15;
    pub const HEADER_ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const AUXTRACE_INFO: u32 = 70;
    pub const AUXTRACE: u32 = 71;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
}

/// The `misc` field of a record.
pub(super) mod misc {
    pub const MODE_MASK: u16 = 7;
    pub const KERNEL: u16 = 1;
    pub const USER: u16 = 2;
    /// One bit that means MMAP_DATA, COMM_EXEC or SWITCH_OUT, by the type of the record.
    pub const VARIANT: u16 = 1 << 13;
    pub const HAS_BUILD_ID: u16 = 1 << 14;
}

/// Bits of an event's `sample_type`. All but the first put a word at the end of each record, in this order.
pub(super) mod sample {
    pub const IP: u64 = 1;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ID: u64 = 1 << 6;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const CPU: u64 = 1 << 7;
    pub const IDENTIFIER: u64 = 1 << 16;
}

/// The flag of `perf_event_attr` without which records lack those words.
pub(super) const SAMPLE_ID_ALL: u64 = 1 << 18;

/// The words of an AUXTRACE_INFO record, after its type.
pub(super) mod info {
    pub const INTEL_PT: u64 = 1;
    pub const PMU_TYPE: usize = 0;
    pub const TIME_SHIFT: usize = 1;
    pub const TIME_MULT: usize = 2;
    pub const TIME_ZERO: usize = 3;
    pub const HAS_TIME_ZERO: usize = 4;
    pub const TSC_BIT: usize = 5;
    pub const NORETCOMP_BIT: usize = 6;
    pub const MTC_BIT: usize = 10;
    pub const MTC_FREQ_BITS: usize = 11;
    pub const CRYSTAL_NUMERATOR: usize = 12;
    pub const CRYSTAL_DENOMINATOR: usize = 13;
    pub const CYC_BIT: usize = 14;
    pub const NOMINAL_RATIO: usize = 15;
    pub const WORDS: usize = 17;
}
