//! The places at which a program may be about to start, and the pages that are closed for their sake.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::needle::{self, LONGEST, Needle};
use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::symbols::Program;
use crate::vm::Access;
use crate::x86::Memory;

/// After so many exits, a page is taken to hold other busy data too, and is no longer closed.
pub(super) const MAX_EXITS: u32 = 20_000;
/// A loader may keep its heap where a program is to go. So long after it has read its disk, a write there opens the page
/// until it reads again: whatever it has unpacked by then, the search at a tick has seen.
const TIME_TO_UNPACK: Duration = Duration::from_millis(20);
/// Of one program. A guest may fill its memory with copies.
const MAX_CANDIDATES: usize = 64;
/// Lower addresses belong to the firmware and the loader for most of a boot.
const FIRST_FREE: PhysAddr = PhysAddr(0x10_0000);

/// One program's.
pub(super) struct Candidates {
    needles: Vec<Needle>,
    /// Where the program starts as it was linked.
    start: PhysAddr,
    /// How far from there each copy lies, with the needle that showed it.
    copies: BTreeSet<(u64, usize)>,
    /// A loader may unpack it into its place and start it between two ticks, so writes there exit.
    has_fixed_place: bool,
}

impl Candidates {
    /// `None` if the program has too little code to be recognised.
    pub fn new(program: &Program) -> Option<Self> {
        let (needles, start) = (Needle::all_of(program), program.physical(needle::start(program)?)?);
        let has_fixed_place = start >= FIRST_FREE && !program.uses_microsoft_abi();
        (!needles.is_empty()).then(|| Self { needles, start, copies: BTreeSet::new(), has_fixed_place })
    }

    /// Notes the copies in `bytes`, which lie at `addr`, and gives the pages of the new ones.
    fn search(&mut self, addr: PhysAddr, bytes: &[u8], is_known: &dyn Fn(PhysAddr) -> bool) -> Vec<PhysAddr> {
        let mut pages = Vec::new();
        for (index, needle) in self.needles.iter().enumerate() {
            for found in needle.bytes.find_iter(bytes).map(|offset| addr + offset as u64).filter(|it| !is_known(*it)) {
                let shift = found - needle.linked;
                if self.copies.len() < MAX_CANDIDATES && self.copies.insert((shift, index)) {
                    tracing::debug!(%found, "a copy of a program's start");
                    pages.extend([found, self.start + shift].map(PhysAddr::page));
                }
            }
        }
        pages
    }

    fn pages(&self) -> impl Iterator<Item = (PhysAddr, Access)> {
        let places = |&(shift, index): &(u64, usize)| [self.needles[index].linked, self.start].map(|it| it + shift);
        let closed = self.copies.iter().flat_map(places).map(|addr| (addr.page(), Access::None));
        closed.chain(self.has_fixed_place.then(|| (self.needles[0].linked.page(), Access::Read)))
    }

    /// How far from where the program was linked each copy lies whose start is there by now.
    pub fn shifts(&self, memory: &impl Memory) -> BTreeSet<u64> {
        let shifts = self.copies.iter().map(|(shift, _)| *shift).chain(self.has_fixed_place.then_some(0));
        shifts.filter(|shift| self.needles[0].is_at(memory, self.needles[0].linked + *shift)).collect()
    }

    pub fn start(&self, shift: u64) -> PhysAddr {
        self.start + shift
    }

    pub fn remove(&mut self, shift: u64) {
        self.copies.retain(|(own, _)| *own != shift);
        self.has_fixed_place &= shift != 0;
    }
}

/// The candidates of all programs. One that is no longer looked for has none.
pub(super) struct Search {
    pub programs: Vec<Option<Candidates>>,
    /// How many each page that is wanted closed has caused.
    exits: BTreeMap<PhysAddr, u32>,
    last_load: Instant,
    /// The fixed places that are in other use.
    busy: BTreeSet<PhysAddr>,
}

impl Search {
    pub fn new(programs: Vec<Option<Candidates>>) -> Self {
        Self { programs, exits: BTreeMap::new(), last_load: Instant::now(), busy: BTreeSet::new() }
    }

    /// The guest has read from a drive.
    pub fn loaded(&mut self) {
        (self.last_load, self.busy) = (Instant::now(), BTreeSet::new());
    }

    /// The guest has written to these fixed places.
    pub fn written(&mut self, pages: &BTreeSet<PhysAddr>) {
        self.busy.extend(pages.iter().filter(|_| self.last_load.elapsed() > TIME_TO_UNPACK));
    }

    /// Drops the copies that are gone, and adds those on the `written` pages, unless they are known to be running.
    pub fn update(&mut self, memory: &impl Memory, written: &BTreeSet<PhysAddr>, is_known: &dyn Fn(PhysAddr) -> bool) {
        const MARGIN: usize = LONGEST - 1;
        for Candidates { copies, needles, .. } in self.programs.iter_mut().flatten() {
            copies.retain(|(shift, index)| needles[*index].is_at(memory, needles[*index].linked + *shift));
        }
        let mut bytes = [0; MARGIN + PAGE_SIZE as usize + MARGIN];
        for page in written {
            let (before, rest) = bytes.split_at_mut(MARGIN);
            let (own, after) = rest.split_at_mut(PAGE_SIZE as usize);
            for (addr, part) in [(page.back(MARGIN as u64), before), (*page, own), (*page + PAGE_SIZE, after)] {
                if !memory.read(addr, part) {
                    part.fill(0);
                }
            }
            for candidates in self.programs.iter_mut().flatten() {
                let new = candidates.search(page.back(MARGIN as u64), &bytes, is_known);
                self.exits.extend(new.into_iter().map(|page| (page, 0)));
            }
        }
    }

    pub fn count_exits(&mut self, page: PhysAddr, exits: u32) {
        let count = self.exits.entry(page).or_default();
        *count = count.saturating_add(exits);
    }

    /// The pages that should be protected now, and what is still allowed with each.
    pub fn pages(&mut self) -> BTreeMap<PhysAddr, Access> {
        let mut all = BTreeMap::new();
        for (page, access) in self.programs.iter().flatten().flat_map(Candidates::pages) {
            all.entry(page).and_modify(|least: &mut Access| *least = access.min(*least)).or_insert(access);
        }
        self.exits.retain(|page, _| all.contains_key(page));
        all.retain(|page, access| *access == Access::None || !self.busy.contains(page));
        all.retain(|page, _| self.exits.get(page).is_none_or(|exits| *exits < MAX_EXITS));
        all
    }
}
