//! A jump over a span of instructions, and the ways into its stub.
//!
//! A span that has a stub has the jump whenever it could have traps. At other times, as while its page is unpatched, the
//! VMM moves the vCPU to the stub, so that it never gets into the midst of bytes that may be a jump again later.

use crate::addr::{PhysAddr, VirtAddr};

pub(crate) struct JumpPatch {
    /// The guest's bytes, from which the stub was built.
    pub original: Vec<u8>,
    pub jump: [u8; 5],
    /// The address of each instruction, and where the stub takes it up.
    pub entries: Vec<(VirtAddr, VirtAddr)>,
    pub fallbacks: Box<[(PhysAddr, Fallback)]>,
}

/// A trap within a stub, which stands in for one at a site.
#[derive(Clone, Copy)]
pub(crate) struct Fallback {
    pub site: VirtAddr,
    /// The span's next instruction, and where the stub takes it up.
    pub next: Option<(VirtAddr, VirtAddr)>,
}

/// How a vCPU goes on from an instruction of a span.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SpanEntry {
    NoStubYet,
    Stub(VirtAddr),
    /// As from any trap.
    Trap,
}
