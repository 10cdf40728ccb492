//! Stretches that hold nothing but instructions.

use std::ops::Range;

use super::code::absorb;
use super::{Program, Want};
use crate::addr::VirtAddr;
use crate::config::Text;
use crate::error::{Result, bail};
use crate::units;
use crate::x86::Bitness;

/// Whole instructions, one after the other, within one function.
#[derive(Debug, Clone)]
pub(crate) struct Span {
    pub range: Range<VirtAddr>,
    pub bitness: Bitness,
}

impl Span {
    /// `spans` in order, with those that overlap joined.
    pub fn merge(mut spans: Vec<Self>) -> Vec<Self> {
        spans.sort_by_key(|span| span.range.start);
        spans.dedup_by(|next, kept| absorb(&mut kept.range, &next.range));
        spans
    }
}

impl Program {
    /// The code of the functions that `at` names, or that in a range `A..B` of addresses, both ends included.
    pub fn spans(&self, at: &Text) -> Result<Vec<Span>> {
        let ends = at.text.split_once("..").and_then(|(a, b)| units::parse_number(a).zip(units::parse_number(b)));
        let spans = match ends {
            Some((first, last)) => {
                self.spans_between(VirtAddr(first), VirtAddr(last)).map_err(|error| at.error(error))?
            }
            None => {
                let entries = self.sites(at, Want { functions: true, anywhere: false })?;
                entries.into_iter().flat_map(|entry| self.spans_of(entry)).collect()
            }
        };
        if spans.is_empty() {
            return Err(
                at.error(format_args!("the code of `{}` is not known; give its ELF file with --symbols", at.text))
            );
        }
        Ok(spans)
    }

    fn spans_of(&self, entry: VirtAddr) -> Vec<Span> {
        let Some(extent) = self.extent(entry) else { return Vec::new() };
        let mut ranges = extent.ranges;
        if self.sized_function(entry).is_none() {
            // Nothing says where it ends, and a probe on data would change the guest.
            let blocks = self.graph(entry, &Default::default()).into_iter().flat_map(|graph| graph.blocks);
            ranges = blocks.map(|(start, block)| start..VirtAddr(block.last().next_ip())).collect();
            ranges.dedup_by(|next, kept| {
                let touches = next.start <= kept.end;
                kept.end = if touches { kept.end.max(next.end) } else { kept.end };
                touches
            });
        }
        ranges.iter().filter_map(|range| self.valid_part(range, extent.bitness)).collect()
    }

    fn spans_between(&self, first: VirtAddr, last: VirtAddr) -> Result<Vec<Span>> {
        if first > last {
            bail!("the range is empty; put the lower end first");
        }
        let mut spans = Vec::new();
        for text in self.text.iter().filter(|text| text.start <= last && first < text.end) {
            let mut addr = text.start.max(first);
            self.sites(&Text::new(addr.to_string()), Want::default())?;
            while let Some(stretch) =
                self.stretch(addr).filter(|it| addr <= last && it.contains(&addr) && text.contains(&addr))
            {
                let found = match self.sized_function(addr) {
                    Some(_) => Vec::from_iter(self.valid_part(&(addr..stretch.end), self.bitness_of(&stretch))),
                    None => self.spans_of(addr),
                };
                let within = |span: Span| {
                    let ends = self.listing(&span.range, span.bitness).take_while(|found| found.ip() <= last.0);
                    Some(Span {
                        range: span.range.start..span.range.start + ends.map(|it| it.len() as u64).sum(),
                        ..span
                    })
                    .filter(|span| !span.range.is_empty())
                };
                spans.extend(found.into_iter().filter_map(within));
                addr = stretch.end;
            }
        }
        Ok(spans)
    }

    fn valid_part(&self, range: &Range<VirtAddr>, bitness: Bitness) -> Option<Span> {
        let size =
            self.listing(range, bitness).take_while(|found| !found.is_invalid()).map(|found| found.len() as u64).sum();
        (size > 0).then(|| Span { range: range.start..range.start + size, bitness })
    }
}
