//! The table of sites, and their patches in guest memory.
//!
//! Everything changes under a [`Hold`], so a vCPU never sees the table change while it handles an exit.

mod cover;
mod detour;
mod patch;
mod view;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

pub(crate) use self::detour::{Detour, Fallback, Way};
pub(crate) use self::patch::Patch;
pub(crate) use self::view::View;
use super::hook::Hook;
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::error::Result;
use crate::sync::lock;
use crate::vm::{Access, Hold, Ram};
use crate::x86::{MAX_INSTRUCTION, Memory};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Location {
    Memory(PhysAddr),
    DebugRegister(VirtAddr),
}

/// A reason to stop at a location.
#[derive(Clone)]
pub(crate) enum Tenant {
    Hook(Arc<Hook>),
    /// An instruction in the span of a hook that can be a jump.
    Anchor(Arc<Hook>),
    /// The #GP handler of this vCPU.
    Gate(u32),
    /// An `lidt`, after which the #GP handler may be another.
    IdtLoad,
    /// A stop for the sake of the guest's [`Os`](crate::probe::os::Os), which tells its stops apart by the number.
    Os(u64),
    /// A stop of the branch trace, in the traced code or at the start of an interrupt handler.
    Branch,
    Handler,
}

impl Tenant {
    pub fn into_hook(self) -> Option<Arc<Hook>> {
        if let Self::Hook(hook) = self { Some(hook) } else { None }
    }

    pub fn as_anchor(&self) -> Option<&Arc<Hook>> {
        if let Self::Anchor(hook) = self { Some(hook) } else { None }
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Hook(one), Self::Hook(other)) | (Self::Anchor(one), Self::Anchor(other)) => Arc::ptr_eq(one, other),
            (Self::Gate(one), Self::Gate(other)) => one == other,
            (Self::Os(one), Self::Os(other)) => one == other,
            (Self::Branch, Self::Branch) | (Self::Handler, Self::Handler) => true,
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
    /// The guest's own byte under each patched one.
    originals: BTreeMap<PhysAddr, (u8, Patched)>,
    detours: BTreeMap<PhysAddr, Detour>,
    fallbacks: FxHashMap<PhysAddr, Fallback>,
    step: Step,
    cover: cover::Cover,
}

/// A byte that guestflow has written.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Patched {
    Trap(Patch),
    Jump(u8),
}

impl Patched {
    fn byte(self) -> u8 {
        match self {
            Self::Trap(patch) => patch.opcode(),
            Self::Jump(byte) => byte,
        }
    }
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
        self.originals.get(&addr).map(|(own, _)| *own).or_else(|| byte_at(ram, addr))
    }

    fn patched(&self, addr: PhysAddr) -> Option<Patched> {
        self.originals.get(&addr).map(|(_, patched)| *patched)
    }

    fn is_patchable(&self, addr: PhysAddr) -> bool {
        self.pages.get(&addr.page()).is_some_and(|page| page.is_live && page.opened.is_none())
    }

    /// Writes a patch at `addr`, or the guest's own byte.
    fn put(&mut self, ram: &Ram, addr: PhysAddr, wanted: Option<Patched>) {
        let (Some(own), present) = (self.own_byte(ram, addr), self.patched(addr)) else { return };
        match wanted {
            _ if wanted == present => {}
            Some(patched) => {
                self.originals.insert(addr, (own, patched));
                ram.write(addr, &[patched.byte()]);
            }
            None => {
                self.originals.remove(&addr);
                // If the patch is gone, a stepped instruction has written over it, and its byte stays.
                if byte_at(ram, addr) == present.map(Patched::byte) {
                    ram.write(addr, &[own]);
                }
            }
        }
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
        let table = lock(&self.table);
        table.originals.contains_key(&addr) || table.fallbacks.contains_key(&addr)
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
        for (patched, (original, _)) in lock(&self.table).originals.range(addr..addr + bytes.len() as u64) {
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
                    self.undo_detours(table, ram);
                    continue;
                };
                self.undo_detour(table, ram, addr);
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
                self.undo_detour(table, ram, addr);
                self.settle(table, ram, addr);
                if table.sites(addr.page()..addr.page() + PAGE_SIZE).next().is_none() {
                    table.pages.remove(&addr.page());
                    ram.protect(addr, Access::All)?;
                }
            }
            Ok(())
        })
    }

    /// Brings the byte at `addr` in line with the table's traps. Where the byte after one collides, it is patched too.
    fn settle_trap(&self, table: &mut Table, ram: &Ram, mut addr: PhysAddr) {
        let trap = Some(Patched::Trap(self.patch));
        while let Some(own) =
            table.own_byte(ram, addr).filter(|_| table.patched(addr).is_none_or(|it| Some(it) == trap))
        {
            let shields = self.patch.collides(addr, own) && table.patched(addr.back(1)) == trap;
            let is_site = table.tenants.contains_key(&Location::Memory(addr)) && !table.cover.bares(addr);
            let is_wanted = (shields || table.step.traps.contains(&addr) || is_site && table.is_patchable(addr))
                && !table.step.bare.contains(&addr);
            table.put(ram, addr, trap.filter(|_| is_wanted));
            if is_wanted && shields {
                self.watch(addr);
            }
            addr = addr + 1;
            if !table.own_byte(ram, addr).is_some_and(|next| self.patch.collides(addr, next)) {
                break;
            }
        }
    }
}
