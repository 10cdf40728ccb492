//! The code of one exported process.

use std::collections::{BTreeMap, BTreeSet};

use crate::addr::{PAGE_SIZE, VirtAddr};
use crate::pt::decoder::Run;
use crate::pt::sideband::{Spaces, View};
use crate::x86::Bitness;

/// `int3` stands where nothing is known.
const FILLER: u8 = 0xcc;

type Page = Box<[Option<u8>; PAGE_SIZE as usize]>;

#[derive(Clone, Default)]
pub(super) struct Memory {
    pages: BTreeMap<VirtAddr, Page>,
    /// The mappings that the code came from.
    mappings: BTreeSet<u32>,
    pub bitness: Option<Bitness>,
}

impl Memory {
    fn byte(&self, addr: VirtAddr) -> Option<u8> {
        self.pages.get(&addr.page())?[addr.page_offset() as usize]
    }

    fn fill(&mut self, addr: VirtAddr, byte: u8) {
        let page = self.pages.entry(addr.page()).or_insert_with(|| Box::new([None; PAGE_SIZE as usize]));
        page[addr.page_offset() as usize].get_or_insert(byte);
    }

    /// Adds the code of `run`. Returns false, and adds none, if different code is already at its addresses.
    pub fn add(&mut self, spaces: &Spaces, view: &View, run: &Run) -> bool {
        let addrs = (0..run.branch.end.wrapping_sub(run.start)).map(|offset| VirtAddr(run.start) + offset);
        let code = Vec::from_iter(addrs.filter_map(|addr| {
            let mapping = spaces.find(view, addr)?;
            Some((addr, *mapping.bytes(addr).first()?, mapping.id))
        }));
        self.bitness = Some(view.bitness());
        let fits = code.iter().all(|(addr, byte, _)| self.byte(*addr).is_none_or(|known| known == *byte));
        for (addr, byte, mapping) in code.into_iter().filter(|_| fits) {
            self.fill(addr, byte);
            self.mappings.insert(mapping);
        }
        fits
    }

    /// Gives its upper half to `kernel`, which keeps any bytes that it has there.
    pub fn move_upper_half(&mut self, kernel: &mut Self, spaces: &Spaces) {
        const MIDDLE: VirtAddr = VirtAddr(1 << 63);
        for (start, page) in self.pages.split_off(&MIDDLE) {
            let known = (0..).zip(*page).filter_map(|(offset, byte)| Some((start + offset, byte?)));
            known.for_each(|(addr, byte)| kernel.fill(addr, byte));
        }
        let is_upper = |id: &u32| spaces.mapping(*id).is_some_and(|mapping| mapping.start >= MIDDLE);
        kernel.mappings.extend(self.mappings.extract_if(.., is_upper));
    }

    /// A copy that also has the code of each mapping that did not run.
    pub fn completed(&self, spaces: &Spaces) -> Self {
        let mut whole = self.clone();
        for mapping in self.mappings.iter().rev().filter_map(|id| spaces.mapping(*id)) {
            for (offset, byte) in (0..).zip(mapping.bytes(mapping.start)) {
                whole.fill(mapping.start + offset, *byte);
            }
        }
        whole
    }

    /// Whole pages, joined where they touch.
    pub fn segments(&self) -> Vec<(VirtAddr, Vec<u8>)> {
        let mut segments = Vec::<(VirtAddr, Vec<u8>)>::new();
        for (addr, page) in &self.pages {
            let bytes = page.iter().map(|byte| byte.unwrap_or(FILLER));
            match segments.last_mut().filter(|(start, earlier)| *start + earlier.len() as u64 == *addr) {
                Some((_, earlier)) => earlier.extend(bytes),
                None => segments.push((*addr, bytes.collect())),
            }
        }
        segments
    }

    /// The name and size of each function whose first byte it has. As in ELF, a name ends at any NUL.
    pub fn functions<'s>(&self, spaces: &'s Spaces) -> BTreeMap<VirtAddr, (&'s str, u64)> {
        let all = self.mappings.iter().filter_map(|id| spaces.mapping(*id)).flat_map(|mapping| mapping.functions());
        all.filter(|(addr, _)| self.byte(*addr).is_some())
            .map(|(addr, it)| (addr, (it.name.split('\0').next().unwrap_or_default(), it.size)))
            .collect()
    }
}
