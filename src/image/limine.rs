//! Kernels for the Limine boot protocol, which leave requests for the loader among their data.

use super::{Elf, Image, Protocol, Segment, relocate};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::{Result, bail};

/// The first two words of every request, and of the tag that asks for a revision of the protocol.
pub(crate) const REQUEST: [u64; 2] = [0xc7b1_dd30_df4c_8b88, 0x0a82_e883_a194_f07b];
pub(crate) const BASE_REVISION: [u64; 2] = [0xf956_2b2d_5c95_a6c8, 0x6a7b_3849_4453_6bdc];
/// A kernel may put these around them.
const START_MARKER: [u64; 2] = [0xf6b8_f4b3_9de7_d1ae, 0xfab9_1a69_40fc_b9cf];
const END_MARKER: [u64; 2] = [0xadc0_e053_1bb1_0d03, 0x9572_709f_3176_4c62];
const HIGHER_HALF: u64 = 0xffff_ffff_8000_0000;
const LOAD_ADDRESS: u64 = 0x20_0000;

/// Where `magic` stands in `segments`, aligned.
fn occurrences(segments: &[Segment], magic: [u64; 2]) -> Vec<PhysAddr> {
    let finder = memchr::memmem::Finder::new(magic.map(u64::to_le_bytes).as_flattened()).into_owned();
    let in_segment = |it: &Segment| Vec::from_iter(finder.find_iter(&it.bytes).map(|offset| it.phys + offset as u64));
    segments.iter().flat_map(in_segment).filter(|addr| addr.0.is_multiple_of(8)).collect()
}

/// Where `magic` stands between the markers, as far as there are any.
pub(crate) fn tags(segments: &[Segment], magic: [u64; 2]) -> Vec<PhysAddr> {
    let start = occurrences(segments, START_MARKER).into_iter().max().unwrap_or_default();
    let end = occurrences(segments, END_MARKER).into_iter().min().unwrap_or(PhysAddr(u64::MAX));
    occurrences(segments, magic).into_iter().filter(|addr| (start..end).contains(addr)).collect()
}

pub(super) fn is_kernel(elf: &Elf) -> bool {
    elf.is_64 && [REQUEST, BASE_REVISION].into_iter().any(|magic| !occurrences(&elf.segments, magic).is_empty())
}

/// The kernel in one piece of physical memory, whatever physical addresses its file states.
pub(super) fn load(mut elf: Elf) -> Result<Image> {
    let lowest = |elf: &Elf| elf.segments.iter().map(|segment| segment.virt.page()).min().unwrap_or_default();
    elf.segments.iter_mut().for_each(|segment| segment.phys = PhysAddr(0));
    if elf.is_position_independent {
        elf.move_by(HIGHER_HALF.saturating_sub(lowest(&elf).0))?;
        relocate::apply(&mut elf)?;
    }
    let base = lowest(&elf);
    if base < VirtAddr(HIGHER_HALF) {
        bail!(
            "a Limine kernel lies at or above {HIGHER_HALF:#x}, and this starts at {base}; link it there, or as a PIE"
        );
    }
    elf.segments.iter_mut().for_each(|segment| segment.phys = PhysAddr(LOAD_ADDRESS) + (segment.virt - base));
    Image::from_elf(Protocol::Limine, elf.entry, elf)
}
