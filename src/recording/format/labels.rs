//! Names for the addresses that captured pointers hold.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::timeline::{Change, Transition};
use crate::addr::VirtAddr;
use crate::text;

/// Each lookup goes through all lists. A kernel takes about 200.
const MAX_LISTS: usize = 2048;
/// How far back to look for the symbol that holds the labels and aliases before an address.
const MAX_NESTED: usize = 16;

/// Name, address and size.
type Symbol = (String, VirtAddr, u64);

/// When each list of a catalog's symbols applies, since a module's memory may go to another once it is unloaded.
#[derive(Default)]
pub(super) struct Lifetimes {
    /// Indices into the symbols, and times.
    lists: Vec<(Range<usize>, Range<u64>)>,
    /// The time of the latest transition.
    now_ns: u64,
    labels: OnceLock<Arc<Labels>>,
}

/// Lists of symbols by address, each with the time in which it applies.
#[derive(Debug)]
pub(crate) struct Labels(Vec<(Vec<Symbol>, Range<u64>)>);

impl Lifetimes {
    pub fn begin(&mut self, indices: Range<usize>) {
        if !indices.is_empty() && self.lists.len() < MAX_LISTS {
            self.lists.push((indices, self.now_ns..u64::MAX));
            self.labels.take();
        }
    }

    pub fn follow(&mut self, transition: &Transition, symbols: &[Symbol]) {
        self.now_ns = transition.time_ns;
        let Change::Unload(image) = &transition.change else { return };
        for (indices, time) in self.lists.iter_mut().filter(|(_, time)| time.end == u64::MAX) {
            let (first, last) = (symbols[indices.start].1, symbols[indices.end - 1].1);
            if first.0 < image.base.0.saturating_add(image.size) && image.base <= last {
                time.end = transition.time_ns;
                self.labels.take();
            }
        }
    }

    pub fn labels(&self, symbols: &[Symbol]) -> &Arc<Labels> {
        let list = |(indices, time): &(Range<usize>, Range<u64>)| (symbols[indices.clone()].into(), time.clone());
        self.labels.get_or_init(|| Labels(self.lists.iter().map(list).collect()).into())
    }
}

impl Labels {
    /// `name` or `name+0x12`, unless no symbol has `addr` at that time, or several programs disagree.
    pub fn at(&self, addr: u64, time_ns: u64) -> Option<String> {
        let lists = self.0.iter().filter(|(_, time)| addr != 0 && time.contains(&time_ns));
        let mut found = lists.filter_map(|(symbols, _)| {
            let holds = |(_, start, size): &&Symbol| addr.wrapping_sub(start.0) < *size;
            let after = symbols.partition_point(|(_, start, _)| start.0 <= addr);
            symbols[after.saturating_sub(MAX_NESTED)..after].iter().find(holds)
        });
        let (name, start, _) = found.next().filter(|first| found.all(|other| other == *first))?;
        Some(text::label(name, addr.wrapping_sub(start.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::format::model::ImageInfo;

    #[test]
    fn an_address_is_named_by_what_was_loaded_at_the_time() {
        let symbols = [("old", 0x1000), ("new", 0x1000), ("rival", 0x1008)];
        let symbols = symbols.map(|(name, addr)| (name.to_owned(), VirtAddr(addr), 16));
        let image = ImageInfo { name: "module".into(), build_id: None, base: VirtAddr(0x1000), size: 0x100 };
        let mut lifetimes = Lifetimes::default();
        lifetimes.begin(0..1);
        lifetimes.follow(&Transition { time_ns: 10, vcpu: 0, change: Change::Unload(image) }, &symbols);
        assert_eq!(lifetimes.labels(&symbols).at(0x1004, 20), None);
        lifetimes.begin(1..2);
        lifetimes.begin(2..3);
        let found = [(0x1004, 5), (0x1004, 20), (0x100c, 20), (0x1018, 20)];
        let found = found.map(|(addr, time_ns)| lifetimes.labels(&symbols).at(addr, time_ns));
        assert_eq!(found, [Some("old+0x4".into()), Some("new+0x4".into()), None, None]);
    }
}
