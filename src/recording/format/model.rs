//! What a recording says about its run. The order of fields and variants is the file format: only append to it.

use std::fmt::{self, Display};
use std::str::FromStr;

use bincode::{Decode, Encode};

use crate::addr::VirtAddr;
use crate::error::{Error, Result};
use crate::text;

macro_rules! ids {
    ($($name:ident),*) => {$(
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
        pub(crate) struct $name(pub(in crate::recording) u32);
    )*};
}
ids!(ModuleId, ProbeId, SiteId, FieldId, PlaceId, StackId);

/// How the recording was made.
#[derive(Debug, Clone, Default, Encode, Decode)]
pub(crate) struct Header {
    pub command_line: Vec<String>,
    /// Path and text.
    pub probe_file: Option<(String, String)>,
    pub started_unix_ns: u64,
    pub cpus: u32,
    pub memory: u64,
    pub properties: Vec<(String, String)>,
    pub images: Vec<ImageInfo>,
    /// What one exit to the VMM costs on the host.
    pub exit_cost_ns: u64,
}

impl Header {
    /// The property that names the file of an imported trace.
    pub const IMPORTED: &str = "imported";

    /// A header that names this process's command line, and nothing else yet.
    pub fn of_this_process() -> Self {
        let command_line = std::env::args_os().map(|argument| argument.to_string_lossy().into()).collect();
        Self { command_line, ..Self::default() }
    }
}

/// A piece of code that the guest had in memory.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct ImageInfo {
    /// Its file, or the name that the guest gave it.
    pub name: String,
    /// Its GNU build id, in hex.
    pub build_id: Option<String>,
    /// Its lowest address.
    pub base: VirtAddr,
    /// Its extent in bytes.
    pub size: u64,
}

#[derive(Debug, Clone, Encode, Decode)]
pub(crate) struct ProbeInfo {
    pub module: ModuleId,
    pub name: String,
    pub when: String,
    pub mechanism: String,
}

/// Why a module that was enabled stopped tracing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) enum StopCause {
    MaxHits,
    Disabled,
}

/// What the symbols say about an address.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) struct Place {
    pub addr: VirtAddr,
    /// `f` or `f+0x12`.
    pub symbol: String,
    pub function: String,
    /// The position within `function`.
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Innermost first.
    pub inlined: Vec<Inlined>,
}

impl Place {
    /// The file and line of the instruction itself: those of the innermost function.
    pub fn position(&self) -> (Option<&str>, Option<u32>) {
        self.inlined.first().map_or((self.file.as_deref(), self.line), |inner| (inner.file.as_deref(), inner.line))
    }
}

/// A function that was inlined at a [`Place`], and the position within it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) struct Inlined {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

#[derive(Debug, Clone, Encode, Decode)]
pub(crate) struct FunctionGraph {
    pub name: String,
    pub entry: VirtAddr,
    pub blocks: Vec<GraphBlock>,
}

#[derive(Debug, Clone, Encode, Decode)]
pub(crate) struct GraphBlock {
    pub start: VirtAddr,
    pub successors: Vec<VirtAddr>,
    pub exits: bool,
    pub instructions: Vec<GraphInstruction>,
}

#[derive(Debug, Clone, Encode, Decode)]
pub(crate) struct GraphInstruction {
    pub addr: VirtAddr,
    pub text: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The text of that line.
    pub source: Option<String>,
}

/// The lines of one file that lie in a function's blocks.
#[derive(Debug, Clone, Encode, Decode)]
pub(crate) struct FileLines {
    pub file: String,
    pub lines: Vec<BlockLine>,
}

/// One copy of a line. It has not run unless `block` has, and it has run if `witness` has too.
#[derive(Debug, Clone, Copy, Encode, Decode)]
pub(crate) struct BlockLine {
    pub line: u32,
    pub block: VirtAddr,
    pub witness: Option<VirtAddr>,
}

/// The moment that a record describes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[non_exhaustive]
pub enum Phase {
    /// Execution reached an instruction.
    Before,
    /// An instruction completed.
    After,
    /// A function was entered.
    Enter,
    /// A function returned.
    Return,
    /// Execution reached a basic block.
    Block,
    /// The guest or the library left a marker.
    Marker,
    /// The sampler looked at a vCPU.
    Sample,
    /// Watched memory was written.
    Write,
    /// Watched memory was read.
    Read,
    /// An event of the machine or of its kernel took place.
    Event,
}

impl Phase {
    /// Every kind of record.
    pub const ALL: &[Self] = &[
        Self::Before,
        Self::After,
        Self::Enter,
        Self::Return,
        Self::Block,
        Self::Marker,
        Self::Sample,
        Self::Write,
        Self::Read,
        Self::Event,
    ];

    /// The name that reports show and filters take.
    pub fn name(self) -> &'static str {
        match self {
            Self::Before => "before",
            Self::After => "after",
            Self::Enter => "enter",
            Self::Return => "return",
            Self::Block => "block",
            Self::Marker => "marker",
            Self::Sample => "sample",
            Self::Write => "write",
            Self::Read => "read",
            Self::Event => "event",
        }
    }
}

impl Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Phase {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|phase| phase.name().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            let nearest = text::suggestion(name, Self::ALL.iter().map(|phase| phase.name()));
            Error::new(format!("unknown phase `{name}`{nearest}"))
        })
    }
}

/// How the guest ended.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct End {
    /// What ended it.
    pub reason: EndReason,
    /// The exit status of `guestflow run`.
    pub code: u8,
    /// The details of a crash.
    pub crash: Option<Crash>,
}

/// What ended a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub enum EndReason {
    /// The guest wrote to the exit port.
    Exit,
    /// The guest switched the machine off.
    PowerOff,
    /// The guest reset the machine.
    Reset,
    /// Every vCPU halted for good.
    Halted,
    /// The time limit passed.
    Timeout,
    /// A signal arrived.
    Interrupted,
    /// The library's user asked for it.
    Stopped,
    /// The guest crashed.
    Crash,
    /// guestflow could not go on.
    Error,
}

impl Display for EndReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Exit => "exit",
            Self::PowerOff => "power-off",
            Self::Reset => "reset",
            Self::Halted => "halted",
            Self::Timeout => "timeout",
            Self::Interrupted => "interrupted",
            Self::Stopped => "stopped",
            Self::Crash => "crash",
            Self::Error => "error",
        })
    }
}

/// The state of the vCPU that crashed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct Crash {
    /// What went wrong.
    pub cause: String,
    /// On which vCPU.
    pub vcpu: u32,
    /// At which instruction, or 0 if the host has discarded the registers.
    pub addr: VirtAddr,
    /// That address as symbol and offset.
    pub symbol: Option<String>,
    /// That address as file and line.
    pub location: Option<String>,
    /// Names and values.
    pub registers: Vec<(String, u64)>,
    /// The code around the instruction, a line each.
    pub disassembly: Vec<String>,
    /// The calls that led there, innermost first.
    pub stack: Vec<String>,
    /// How it came about, and what to do about it.
    pub advice: Option<String>,
}

impl Crash {
    pub(crate) fn known_addr(&self) -> Option<VirtAddr> {
        Some(self.addr).filter(|addr| addr.0 != 0 || !self.registers.is_empty())
    }
}
