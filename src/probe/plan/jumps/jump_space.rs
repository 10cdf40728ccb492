//! The memory that a kernel with its own page tables sets aside in its image, by `GUESTFLOW_JUMP_SPACE`.
//!
//! By that it promises what guestflow cannot check for all time: that its image stays mapped where it was linked, that its compiled
//! code runs only there, and that no two of its stacks have the same address.

use std::ops::Range;

use super::obstacle::{Obstacle, first_obstacle};
use crate::addr::VirtAddr;
use crate::image::Segment;
use crate::symbols::Program;
use crate::x86::Bitness;

const STUBS: &str = "guestflow_stubs";
const LOGS: &str = "guestflow_logs";
/// For the stubs, and for each vCPU's log.
const SIZES: Range<u64> = 32 << 10..4 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct JumpSpace {
    pub stubs: VirtAddr,
    pub stubs_size: u64,
    /// The first vCPU's log, and the size of each, which is a power of two.
    pub logs: VirtAddr,
    pub log_size: u64,
    pub vcpus: u32,
    /// A stub cannot keep interrupts off in ring 3. That does no harm only if it cannot be moved to another vCPU meanwhile.
    pub allows_ring3: bool,
}

impl JumpSpace {
    pub fn is_in(program: &Program) -> bool {
        program.address(STUBS).is_some()
    }

    /// `is_image` is false for a program that the guest loads, which in ring 3 would come and go.
    pub(super) fn of(program: &Program, vcpus: u32, is_image: bool) -> Result<Self, Obstacle> {
        let area = |name| Some(program.named(name).first()?.range());
        let (stubs, logs) = area(STUBS).zip(area(LOGS)).ok_or("its jump space lacks `guestflow_logs`")?;
        let stubs_size = (stubs.end - stubs.start).min(SIZES.end);
        let log_size = 1 << ((logs.end - logs.start) / u64::from(vcpus.max(1))).clamp(1, SIZES.end).ilog2();
        let is_in_file = |area: &Range<VirtAddr>| program.bytes_in(area).len() as u64 == area.end - area.start;
        let has_own_pages = |area: &Range<VirtAddr>| area.start.page_offset() == 0 && area.end.page_offset() == 0;
        first_obstacle([
            (program.bitness() == Bitness::Bits16, "the code is 16-bit"),
            (stubs_size.min(log_size) < SIZES.start, "its jump space lacks 32 KiB for stubs, or for each vCPU's log"),
            (!has_own_pages(&stubs) || !has_own_pages(&logs), "its jump space is not aligned to pages"),
            (!is_in_file(&stubs) || !is_in_file(&logs), "its jump space lies in .bss, which the guest may clear"),
        ])?;
        let allows_ring3 = is_image && vcpus == 1;
        Ok(Self { stubs: stubs.start, stubs_size, logs: logs.start, log_size, vcpus, allows_ring3 })
    }

    /// The segments that are mapped along with the stubs. Those of a kernel's start are linked low, and may be unmapped later.
    pub(super) fn mapped(&self, program: &Program) -> Vec<Range<VirtAddr>> {
        let (segments, shift) = (&program.image.segments, |it: &Segment| it.virt.0.wrapping_sub(it.phys.0));
        let own = segments.iter().find(|segment| segment.offset_of(self.stubs).is_some()).map(shift);
        segments.iter().filter(|it| Some(shift(it)) == own).map(|it| it.virt..it.virt + it.size).collect()
    }
}
