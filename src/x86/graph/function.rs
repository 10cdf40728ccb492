//! What the recovery of a graph is told about a function and the program around it.

use std::ops::Range;

use iced_x86::Instruction;

use crate::addr::VirtAddr;
use crate::x86::Bitness;

/// The code that belongs to a function.
#[derive(Debug, Clone)]
pub(crate) struct Extent {
    pub entry: VirtAddr,
    /// The body, and any `.cold` part.
    pub ranges: Vec<Range<VirtAddr>>,
    pub bitness: Bitness,
}

impl Extent {
    pub fn contains(&self, addr: VirtAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&addr))
    }
}

/// The program around a function.
pub(crate) trait Code {
    /// The bytes from `addr` to the end of their segment.
    fn bytes(&self, addr: VirtAddr) -> &[u8];
    /// Whether a call to `function` may come back.
    fn may_return(&self, function: VirtAddr) -> bool;
    /// Corrects where `instruction` leads, for code that is patched while it runs.
    fn revise(&self, _instruction: &Instruction, _flow: &mut Flow) {}
}

/// Where an instruction may lead, within its function or outside.
pub(crate) struct Flow {
    pub targets: Vec<VirtAddr>,
    pub departure: Option<Departure>,
}

/// How the last instruction of a block may leave the function.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Departure {
    Return,
    /// A jump to another function, or running on into it.
    TailCall(VirtAddr),
    /// An indirect jump through no table: only running it shows where it leads.
    Unknown,
}
