//! The code that a branch trace follows: ranges that hold nothing but instructions.

use std::ops::Range;

use iced_x86::Instruction;

use super::code::merge_if_overlapping;
use super::{Program, Want};
use crate::addr::VirtAddr;
use crate::config::Text;
use crate::error::{Result, bail};
use crate::units;
use crate::x86::Bitness;

/// Whole instructions, one after the other, within one function.
#[derive(Debug, Clone)]
pub(crate) struct CodeRange {
    pub addrs: Range<VirtAddr>,
    pub bitness: Bitness,
}

impl CodeRange {
    /// `ranges` in order, with those that overlap joined.
    pub fn merge(mut ranges: Vec<Self>) -> Vec<Self> {
        ranges.sort_by_key(|range| range.addrs.start);
        ranges.dedup_by(|next, kept| merge_if_overlapping(&mut kept.addrs, &next.addrs));
        ranges
    }
}

impl Program {
    /// The code of the functions that `at` names, or that in a range `A..B` of addresses, both ends included.
    pub fn code_ranges(&self, at: &Text) -> Result<Vec<CodeRange>> {
        let ends = at.text.split_once("..").and_then(|(a, b)| units::parse_number(a).zip(units::parse_number(b)));
        let ranges = match ends {
            Some((first, last)) => {
                self.ranges_between(VirtAddr(first), VirtAddr(last)).map_err(|error| at.error(error))?
            }
            None => {
                let entries = self.sites(at, Want { functions: true, anywhere: false })?;
                entries.into_iter().flat_map(|entry| self.ranges_of(entry)).collect()
            }
        };
        if ranges.is_empty() {
            let name = &at.text;
            return Err(at.error(format_args!("the code of `{name}` is not known; give its ELF file with --symbols")));
        }
        Ok(ranges)
    }

    fn ranges_of(&self, entry: VirtAddr) -> Vec<CodeRange> {
        let Some(extent) = self.extent(entry) else { return Vec::new() };
        let mut parts = extent.ranges;
        if self.sized_function(entry).is_none() {
            // Nothing says where it ends, and a probe on data would change the guest.
            let blocks = self.blocks(entry);
            parts = blocks.iter().map(|it| VirtAddr(it.instructions[0].ip())..VirtAddr(it.last().next_ip())).collect();
            parts.dedup_by(|next, kept| {
                let touches = next.start <= kept.end;
                kept.end = if touches { kept.end.max(next.end) } else { kept.end };
                touches
            });
        }
        parts.into_iter().filter_map(|part| self.valid_part(part, extent.bitness)).collect()
    }

    fn ranges_between(&self, first: VirtAddr, last: VirtAddr) -> Result<Vec<CodeRange>> {
        if first > last {
            bail!("the range is empty; put the lower end first");
        }
        let mut ranges = Vec::new();
        for text in self.text.iter().filter(|text| text.start <= last && first < text.end) {
            let mut addr = text.start.max(first);
            self.sites(&Text::new(addr.to_string()), Want::default())?;
            while let Some(stretch) =
                self.stretch(addr).filter(|it| addr <= last && it.contains(&addr) && text.contains(&addr))
            {
                let found = match self.sized_function(addr) {
                    Some(_) => Vec::from_iter(self.valid_part(addr..stretch.end, self.bitness_of(&stretch))),
                    None => self.ranges_of(addr),
                };
                ranges.extend(found.iter().filter_map(|range| self.prefix(range, |it| it.ip() <= last.0)));
                addr = stretch.end;
            }
        }
        Ok(ranges)
    }

    fn valid_part(&self, addrs: Range<VirtAddr>, bitness: Bitness) -> Option<CodeRange> {
        self.prefix(&CodeRange { addrs, bitness }, |instruction| !instruction.is_invalid())
    }

    /// The start of `range`, as far as its instructions are `wanted`, unless that is empty.
    fn prefix(&self, range: &CodeRange, wanted: impl Fn(&Instruction) -> bool) -> Option<CodeRange> {
        let size = self.listing(&range.addrs, range.bitness).take_while(wanted).map(|it| it.len() as u64).sum();
        (size > 0).then(|| CodeRange { addrs: range.addrs.start..range.addrs.start + size, ..*range })
    }
}
