//! The patches in guest memory, and the watch on the pages that hold them.
//!
//! A probed page starts *hidden*: unpatched, and closed to the guest, so that every access exits. Code can thus be copied,
//! unpacked or checksummed there without meeting a patch. The first fetch makes the page *live*: patched, and closed to
//! writes alone. A write that changes the first byte of a site hides the page again.
//!
//! Everything changes under a [`Hold`], so a vCPU never sees the table change while it handles an exit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::error::Result;
use crate::probe::live::Hook;
use crate::sync::lock;
use crate::vm::{self, Access, Hold, Ram};
use crate::x86::{MAX_INSTRUCTION, Memory};

/// After this many exits, a hidden page whose code has not changed is taken to hold busy data too, and goes live.
const MAX_HIDDEN_EXITS: u32 = 20_000;

/// The byte that takes the place of an instruction's first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patch {
    Int3,
    /// `out imm8, eax`, whose port is whatever byte follows. It exits from ring 0 without any help from the guest's IDT.
    Out,
}

impl Patch {
    pub fn opcode(self) -> u8 {
        match self {
            Self::Int3 => 0xcc,
            Self::Out => 0xe7,
        }
    }

    pub fn length(self) -> usize {
        if self == Self::Int3 { 1 } else { 2 }
    }

    /// Whether `byte`, at `addr` right after a patch, names a port that KVM would answer without an exit.
    fn collides(self, addr: PhysAddr, byte: u8) -> bool {
        let may_be_16_bit = addr.0 < 1 << 20;
        self == Self::Out && (vm::is_kernel_port(byte, 4) || may_be_16_bit && vm::is_kernel_port(byte, 2))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Location {
    Memory(PhysAddr),
    DebugRegister(VirtAddr),
}

/// A reason to stop at a location.
#[derive(Clone)]
pub(crate) enum Tenant {
    Hook(Arc<Hook>),
    /// The #GP handler of this vCPU.
    Gate(u32),
    /// An `lidt`, after which the #GP handler may be another.
    IdtLoad,
}

impl Tenant {
    pub fn into_hook(self) -> Option<Arc<Hook>> {
        if let Self::Hook(hook) = self { Some(hook) } else { None }
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Hook(one), Self::Hook(other)) => Arc::ptr_eq(one, other),
            (Self::Gate(one), Self::Gate(other)) => one == other,
            _ => false,
        }
    }
}

pub(crate) struct Sites {
    pub patch: Patch,
    table: Mutex<Table>,
    // These are written under a hold, whose lock orders them before any vCPU's next read.
    generation: AtomicU64,
    ever_had_patches: AtomicBool,
    ever_had_breakpoints: AtomicBool,
    /// A bit per page that may concern the table, so that other memory is reached without its lock.
    watched: Vec<AtomicU64>,
}

#[derive(Default)]
struct Table {
    tenants: BTreeMap<Location, Vec<Tenant>>,
    pages: FxHashMap<PhysAddr, Page>,
    /// The guest's own byte under each patch.
    originals: BTreeMap<PhysAddr, u8>,
    step: Step,
}

#[derive(Default)]
struct Page {
    is_live: bool,
    /// The code is not, or no longer, what the image put there.
    is_foreign: bool,
    hidden_exits: u32,
    /// The page stays live and writable, and writes to its code go unseen.
    is_unguarded: bool,
    /// While the page is open for a step: what the first bytes of its sites were.
    opened: Option<Vec<u8>>,
}

/// What is different while one instruction runs in place.
#[derive(Default)]
struct Step {
    bare: Vec<PhysAddr>,
    traps: BTreeSet<PhysAddr>,
    opened: Vec<PhysAddr>,
}

impl Table {
    fn sites(&self, range: Range<PhysAddr>) -> impl Iterator<Item = PhysAddr> {
        self.tenants.range(Location::Memory(range.start)..Location::Memory(range.end)).filter_map(|(location, _)| {
            match location {
                Location::Memory(addr) => Some(*addr),
                Location::DebugRegister(_) => None,
            }
        })
    }

    fn first_bytes(&self, ram: &Ram, page: PhysAddr) -> Vec<u8> {
        self.sites(page..page + PAGE_SIZE).filter_map(|addr| self.own_byte(ram, addr)).collect()
    }

    fn own_byte(&self, ram: &Ram, addr: PhysAddr) -> Option<u8> {
        self.originals.get(&addr).copied().or_else(|| byte_at(ram, addr))
    }
}

fn byte_at(ram: &Ram, addr: PhysAddr) -> Option<u8> {
    let mut byte = [0];
    ram.read(addr, &mut byte).then_some(byte[0])
}

impl Sites {
    pub fn new(patch: Patch, ram: &Ram) -> Self {
        Self {
            patch,
            table: Mutex::default(),
            generation: AtomicU64::new(0),
            ever_had_patches: AtomicBool::new(false),
            ever_had_breakpoints: AtomicBool::new(false),
            watched: (0..ram.end().0.div_ceil(64 * PAGE_SIZE)).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    pub fn ever_had_patches(&self) -> bool {
        self.ever_had_patches.load(Relaxed)
    }

    pub fn ever_had_breakpoints(&self) -> bool {
        self.ever_had_breakpoints.load(Relaxed)
    }

    fn watch_bit(&self, addr: PhysAddr) -> Option<(&AtomicU64, u64)> {
        let page = addr.0 / PAGE_SIZE;
        self.watched.get((page / 64) as usize).map(|word| (word, 1 << (page % 64)))
    }

    fn watch(&self, addr: PhysAddr) {
        self.watch_bit(addr).map(|(word, bit)| word.fetch_or(bit, Relaxed));
    }

    pub fn is_watched(&self, addr: PhysAddr) -> bool {
        self.watch_bit(addr).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
    }

    pub fn is_patched(&self, addr: PhysAddr) -> bool {
        lock(&self.table).originals.contains_key(&addr)
    }

    /// Whether `phys` is patched, and the tenants of the instruction there, which runs at `virt`.
    pub fn at(&self, phys: PhysAddr, virt: VirtAddr) -> (bool, Vec<Tenant>) {
        let table = lock(&self.table);
        let tenants = [Location::Memory(phys), Location::DebugRegister(virt)]
            .into_iter()
            .filter_map(|location| table.tenants.get(&location));
        (table.originals.contains_key(&phys), tenants.flatten().cloned().collect())
    }

    pub fn breakpoints(&self) -> Vec<VirtAddr> {
        let address =
            |location: &Location| if let Location::DebugRegister(addr) = location { Some(*addr) } else { None };
        lock(&self.table)
            .tenants
            .range(Location::DebugRegister(VirtAddr(0))..)
            .filter_map(|(location, _)| address(location))
            .collect()
    }

    /// Puts the guest's own bytes in place of the patches in `bytes`, which were read from `addr`.
    pub fn unpatch(&self, addr: PhysAddr, bytes: &mut [u8]) {
        for (patched, original) in lock(&self.table).originals.range(addr..addr + bytes.len() as u64) {
            bytes[(*patched - addr) as usize] = *original;
        }
    }

    /// Whether a write to `range` may change a probed instruction, and must go through [`Self::write_code`].
    pub fn overlaps_code(&self, range: Range<PhysAddr>) -> bool {
        let table = lock(&self.table);
        let reach =
            PhysAddr(range.start.0.saturating_sub(MAX_INSTRUCTION as u64 - 1)).max(range.start.page())..range.end;
        let is_open = table.pages.get(&range.start.page()).is_some_and(|page| page.opened.is_some());
        table.originals.range(reach.clone()).next().is_some() || !is_open && table.sites(reach).next().is_some()
    }

    fn change<T>(&self, _: &Hold<'_>, change: impl FnOnce(&mut Table) -> T) -> T {
        self.generation.fetch_add(1, Relaxed);
        change(&mut lock(&self.table))
    }

    pub fn add(&self, hold: &Hold<'_>, ram: &Ram, tenants: impl IntoIterator<Item = (Location, Tenant)>) -> Result<()> {
        self.change(hold, |table| {
            for (location, tenant) in tenants {
                let is_foreign = matches!(&tenant, Tenant::Hook(hook) if hook.awaits_its_code);
                table.tenants.entry(location).or_default().push(tenant);
                let Location::Memory(addr) = location else {
                    self.ever_had_breakpoints.store(true, Relaxed);
                    continue;
                };
                if !table.pages.contains_key(&addr.page()) {
                    self.ever_had_patches.store(true, Relaxed);
                    self.watch(addr);
                    ram.protect(addr, Access::None)?;
                }
                table.pages.entry(addr.page()).or_default().is_foreign |= is_foreign;
                self.settle(table, ram, addr);
            }
            Ok(())
        })
    }

    pub fn remove(
        &self,
        hold: &Hold<'_>,
        ram: &Ram,
        tenants: impl IntoIterator<Item = (Location, Tenant)>,
    ) -> Result<()> {
        self.change(hold, |table| {
            for (location, tenant) in tenants {
                let Some(present) = table.tenants.get_mut(&location) else { continue };
                present.retain(|other| !other.is(&tenant));
                if present.is_empty() {
                    table.tenants.remove(&location);
                }
                let Location::Memory(addr) = location else { continue };
                self.settle(table, ram, addr);
                if table.sites(addr.page()..addr.page() + PAGE_SIZE).next().is_none() {
                    table.pages.remove(&addr.page());
                    ram.protect(addr, Access::All)?;
                }
            }
            Ok(())
        })
    }

    /// Brings the byte at `addr` in line with the table. Where the byte after a patch collides, it is patched too.
    fn settle(&self, table: &mut Table, ram: &Ram, mut addr: PhysAddr) {
        while let Some(own) = table.own_byte(ram, addr) {
            let is_live = table.pages.get(&addr.page()).is_some_and(|page| page.is_live && page.opened.is_none());
            let shields = self.patch.collides(addr, own) && table.originals.contains_key(&(addr + u64::MAX));
            let is_wanted = shields
                || table.step.traps.contains(&addr)
                || is_live && table.tenants.contains_key(&Location::Memory(addr));
            if is_wanted && !table.step.bare.contains(&addr) {
                if table.originals.insert(addr, own).is_none() {
                    ram.write(addr, &[self.patch.opcode()]);
                }
                if shields {
                    self.watch(addr);
                }
            } else if table.originals.remove(&addr).is_some() && byte_at(ram, addr) == Some(self.patch.opcode()) {
                // If it is not, a stepped instruction has written over a trap, and its byte stays.
                ram.write(addr, &[own]);
            }
            addr = addr + 1;
            if !table.own_byte(ram, addr).is_some_and(|next| self.patch.collides(addr, next)) {
                break;
            }
        }
    }

    fn settle_page(&self, table: &mut Table, ram: &Ram, page: PhysAddr) -> Result<()> {
        for addr in Vec::from_iter(table.sites(page..page + PAGE_SIZE)) {
            self.settle(table, ram, addr);
        }
        let state = &table.pages[&page];
        ram.protect(
            page,
            if state.opened.is_some() || state.is_unguarded {
                Access::All
            } else if state.is_live {
                Access::Read
            } else {
                Access::None
            },
        )
    }

    pub fn is_hidden(&self, pages: &[PhysAddr]) -> bool {
        let table = lock(&self.table);
        pages.iter().any(|page| table.pages.get(page).is_some_and(|page| !page.is_live))
    }

    /// Counts an exit for data on `pages`, and says whether one of them should now go live.
    pub fn has_worn_out(&self, pages: &[PhysAddr]) -> bool {
        let mut table = lock(&self.table);
        pages.iter().any(|page| {
            table.pages.get_mut(page).filter(|page| !page.is_live && !page.is_foreign).is_some_and(|page| {
                page.hidden_exits += 1;
                page.hidden_exits >= MAX_HIDDEN_EXITS
            })
        })
    }

    /// Makes the `code` pages live, and those of `data` that have worn out.
    pub fn reveal(&self, hold: &Hold<'_>, ram: &Ram, code: &[PhysAddr], data: &[PhysAddr]) -> Result<()> {
        self.change(hold, |table| {
            for &page in code.iter().chain(data) {
                let is_due = |state: &&mut Page| {
                    !state.is_live && (code.contains(&page) || state.hidden_exits >= MAX_HIDDEN_EXITS)
                };
                let Some(state) = table.pages.get_mut(&page).filter(is_due) else { continue };
                (state.is_live, state.hidden_exits) = (true, 0);
                self.settle_page(table, ram, page)?;
                for addr in table.sites(page..page + PAGE_SIZE) {
                    table.tenants[&Location::Memory(addr)]
                        .iter()
                        .filter_map(|tenant| tenant.clone().into_hook())
                        .for_each(|hook| hook.mark_armed());
                }
            }
            Ok(())
        })
    }

    pub fn is_guarded(&self, page: PhysAddr) -> bool {
        self.is_watched(page) && lock(&self.table).pages.get(&page).is_some_and(|page| !page.is_unguarded)
    }

    /// Gives up the watch on `page`, but not its patches.
    pub fn unguard(&self, hold: &Hold<'_>, ram: &Ram, page: PhysAddr) -> Result<()> {
        self.reveal(hold, ram, &[page], &[])?;
        let table = &mut *lock(&self.table);
        let Some(state) = table.pages.get_mut(&page) else { return Ok(()) };
        state.is_unguarded = true;
        self.settle_page(table, ram, page)
    }

    /// Makes a write of the guest's that overlaps probed code.
    pub fn write_code(&self, hold: &Hold<'_>, ram: &Ram, addr: PhysAddr, bytes: &[u8]) -> Result<()> {
        let within_step = !lock(&self.table).step.traps.is_empty();
        self.open(hold, ram, Some(&[addr.page()]))?;
        let mut table = lock(&self.table);
        for (addr, byte) in (0..).map(|offset| addr + offset).zip(bytes) {
            match table.originals.get_mut(&addr) {
                Some(original) => *original = *byte,
                None => _ = ram.write(addr, &[*byte]),
            }
        }
        drop(table);
        if within_step { Ok(()) } else { self.end_step(hold, ram) }
    }

    /// Until [`Self::end_step`], leaves the bytes `bare` unpatched and patches `traps`.
    pub fn begin_step(&self, _: &Hold<'_>, ram: &Ram, bare: Vec<PhysAddr>, traps: BTreeSet<PhysAddr>) {
        let table = &mut *lock(&self.table);
        let touched = Vec::from_iter(bare.iter().chain(&traps).copied());
        (table.step.bare, table.step.traps) = (bare, traps);
        touched.into_iter().for_each(|addr| self.settle(table, ram, addr));
    }

    /// Until [`Self::end_step`], unpatches these pages, or all, and lets the guest write them. False if none was closed.
    pub fn open(&self, _: &Hold<'_>, ram: &Ram, pages: Option<&[PhysAddr]>) -> Result<bool> {
        let table = &mut *lock(&self.table);
        let already = table.step.opened.len();
        for page in pages.map_or_else(|| table.pages.keys().copied().collect(), <[_]>::to_vec) {
            if table.pages.get(&page).is_some_and(|state| state.opened.is_none()) {
                table.pages.entry(page).or_default().opened = Some(table.first_bytes(ram, page));
                table.step.opened.push(page);
                self.settle_page(table, ram, page)?;
            }
        }
        Ok(table.step.opened.len() > already)
    }

    pub fn end_step(&self, _: &Hold<'_>, ram: &Ram) -> Result<()> {
        let table = &mut *lock(&self.table);
        let step = std::mem::take(&mut table.step);
        step.traps.iter().chain(&step.bare).for_each(|addr| self.settle(table, ram, *addr));
        for page in step.opened {
            self.generation.fetch_add(1, Relaxed);
            let first_bytes = table.first_bytes(ram, page);
            let state = table.pages.entry(page).or_default();
            if state.opened.take() != Some(first_bytes) && !state.is_unguarded {
                (state.is_live, state.is_foreign) = (false, true);
            }
            self.settle_page(table, ram, page)?;
        }
        Ok(())
    }
}
