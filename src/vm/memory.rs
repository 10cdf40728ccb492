//! Guest RAM, and the protection of its pages.
//!
//! It is mapped twice: once for the VMM and once for KVM. Taking rights away from KVM's mapping stops the guest before it
//! touches a page, whatever the instruction, while the VMM's own view stays open.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::error::{Context, Error, Result};
use crate::sync::lock;
use crate::x86::Memory;

const MAPPING_FAILED: &str = "cannot map the guest's memory";

/// What the guest may do with a page without an exit, the least first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    None,
    Read,
    All,
}

/// Why access to a page of the guest's is restricted. The page gets the least that any of its reasons allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
    ProbedCode,
    /// It holds a copy of the start of a program that the guest is expected to run.
    AwaitedCode,
    Watched,
    /// It holds an IDT whose handlers have traps.
    Gates,
}

pub(crate) struct Ram {
    memory: GuestMemoryMmap,
    aliases: Vec<Alias>,
    /// Where the region at address 0 is mapped, and its size.
    low: (usize, u64),
    /// The VMM's own memory, which the guest can never write. In order.
    read_only: Vec<Range<PhysAddr>>,
    restrictions: Mutex<BTreeMap<PhysAddr, Restrictions>>,
    /// Nothing is ordered by it: a write that is noted after the log has stopped does no harm.
    logs_writes: AtomicBool,
    /// The pages that the VMM has written, which KVM's log leaves out.
    own_writes: Mutex<BTreeSet<PhysAddr>>,
}

#[derive(Default)]
struct Restrictions {
    by_reason: BTreeMap<Reason, Access>,
    /// None of them applies for the moment.
    are_lifted: bool,
}

impl Restrictions {
    fn least(&self) -> Access {
        self.by_reason.values().copied().filter(|_| !self.are_lifted).fold(Access::All, Access::min)
    }
}

/// KVM's mapping of one region.
struct Alias {
    range: Range<PhysAddr>,
    host_address: usize,
}

impl Alias {
    fn of(region: &MmapRegion, range: Range<PhysAddr>) -> io::Result<Self> {
        // SAFETY: with an old size of 0, mremap leaves the shared mapping as it is and maps its pages again elsewhere.
        let address = unsafe { libc::mremap(region.as_ptr().cast(), 0, region.size(), libc::MREMAP_MAYMOVE) };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { range, host_address: address as usize })
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `of` made, and no reference points into it.
        unsafe { libc::munmap(self.host_address as *mut _, (self.range.end - self.range.start) as usize) };
    }
}

impl Ram {
    pub fn new(ranges: &[Range<PhysAddr>], read_only: Vec<Range<PhysAddr>>) -> Result<Self> {
        let (mut regions, mut aliases) = (Vec::new(), Vec::new());
        for range in ranges {
            let (size, rights) = ((range.end - range.start) as usize, libc::PROT_READ | libc::PROT_WRITE);
            let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let mapping = MmapRegion::build(None, size, rights, flags).context(MAPPING_FAILED)?;
            aliases.push(Alias::of(&mapping, range.clone()).context(MAPPING_FAILED)?);
            let region = GuestRegionMmap::new(mapping, GuestAddress(range.start.0));
            regions.push(region.ok_or_else(|| Error::new(MAPPING_FAILED))?);
        }
        let low = regions.first().map_or((0, 0), |region| (region.as_ptr() as usize, region.size() as u64));
        let memory = GuestMemoryMmap::from_regions(regions).context(MAPPING_FAILED)?;
        let (restrictions, logs_writes, own_writes) = Default::default();
        let ram = Self { low, memory, aliases, read_only, restrictions, logs_writes, own_writes };
        ram.read_only.iter().try_for_each(|range| ram.protect(range, Access::Read)).context(MAPPING_FAILED)?;
        Ok(ram)
    }

    /// Makes it the memory of `vm`.
    pub(super) fn attach(&self, vm: &VmFd, logs_writes: bool) -> Result<()> {
        self.logs_writes.store(logs_writes, Relaxed);
        (0..).zip(&self.aliases).try_for_each(|(slot, Alias { range, host_address })| {
            let region = kvm_userspace_memory_region {
                slot,
                flags: if logs_writes { KVM_MEM_LOG_DIRTY_PAGES } else { 0 },
                guest_phys_addr: range.start.0,
                memory_size: range.end - range.start,
                userspace_addr: *host_address as u64,
            };
            // SAFETY: the alias is this large, and lasts as long as the `Vm` that every running vCPU borrows.
            unsafe { vm.set_user_memory_region(region) }.context(MAPPING_FAILED)
        })
    }

    /// In the order of their slots in KVM.
    pub(super) fn ranges(&self) -> impl Iterator<Item = &Range<PhysAddr>> {
        self.aliases.iter().map(|alias| &alias.range)
    }

    pub fn logs_writes(&self) -> bool {
        self.logs_writes.load(Relaxed)
    }

    pub(super) fn take_own_writes(&self) -> BTreeSet<PhysAddr> {
        std::mem::take(&mut lock(&self.own_writes))
    }

    fn note_write(&self, addr: PhysAddr, length: usize) {
        if self.logs_writes() {
            let pages = (addr.page().0..addr.0 + length as u64).step_by(PAGE_SIZE as usize);
            lock(&self.own_writes).extend(pages.map(PhysAddr));
        }
    }

    /// Whether a write to `addr` must not be made on the guest's behalf.
    pub fn is_read_only(&self, addr: PhysAddr) -> bool {
        let next = self.read_only.get(self.read_only.partition_point(|range| range.end <= addr));
        next.is_some_and(|range| range.start <= addr)
    }

    pub fn contains(&self, addr: PhysAddr) -> bool {
        self.memory.address_in_range(GuestAddress(addr.0))
    }

    /// One past the highest address.
    pub fn end(&self) -> PhysAddr {
        PhysAddr(self.memory.last_addr().0 + 1)
    }

    /// Writes any number of bytes.
    pub fn load(&self, addr: PhysAddr, bytes: &[u8]) -> Result<()> {
        let written = self.memory.write_slice(bytes, GuestAddress(addr.0));
        written
            .context(format_args!("cannot write guest memory at {addr}"))
            .map(|()| self.note_write(addr, bytes.len()))
    }

    /// Calls `visit` for each page of `range` that is not all zeros, without giving the others memory. No vCPU may run.
    pub fn each_used_page(&self, range: Range<PhysAddr>, mut visit: impl FnMut(PhysAddr) -> Result<()>) -> Result<()> {
        const PAGE: usize = PAGE_SIZE as usize;
        let start = self.memory.get_host_address(GuestAddress(range.start.0)).context(MAPPING_FAILED)?;
        let mut resident = vec![0; (range.end - range.start) as usize / PAGE];
        // SAFETY: the call only reads the state of these pages, and writes one byte of `resident` for each.
        if unsafe { libc::mincore(start.cast(), resident.len() * PAGE, resident.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error().into());
        }
        // A page that is not resident has never been touched, unless it may lie in swap.
        let (host, mut bytes) = (rustix::system::sysinfo(), [0; PAGE]);
        let pages = resident.into_iter().map(|state| state & 1 == 1).enumerate();
        for (index, is_resident) in pages.filter(|(_, is_resident)| *is_resident || host.freeswap != host.totalswap) {
            let page = range.start + (index * PAGE) as u64;
            if self.read(page, &mut bytes) && bytes != [0; PAGE] {
                visit(page)?;
            } else if !is_resident {
                // SAFETY: the page is within the mapping and all zeros, as it will read again.
                unsafe { libc::madvise(start.add(index * PAGE).cast(), PAGE, libc::MADV_REMOVE) };
            }
        }
        Ok(())
    }

    /// Sets what `reason` lets the guest do with the page at `addr`.
    pub fn restrict(&self, addr: PhysAddr, reason: Reason, access: Access) -> Result<()> {
        self.change_restrictions(addr.page(), |restrictions| match access {
            Access::All => _ = restrictions.by_reason.remove(&reason),
            _ => _ = restrictions.by_reason.insert(reason, access),
        })
    }

    /// Lifts all restrictions of `page`, or puts them back.
    pub fn lift(&self, page: PhysAddr, is_lifted: bool) -> Result<()> {
        self.change_restrictions(page, |restrictions| restrictions.are_lifted = is_lifted)
    }

    fn change_restrictions(&self, page: PhysAddr, change: impl FnOnce(&mut Restrictions)) -> Result<()> {
        let mut all = lock(&self.restrictions);
        let restrictions = all.entry(page).or_default();
        let before = restrictions.least();
        change(restrictions);
        let least = restrictions.least();
        if restrictions.by_reason.is_empty() && !restrictions.are_lifted {
            all.remove(&page);
        }
        let access = if self.is_read_only(page) { least.min(Access::Read) } else { least };
        let protected = if least == before { Ok(()) } else { self.protect(&(page..page + PAGE_SIZE), access) };
        protected.context("cannot protect a page; probe or watch fewer pages or raise vm.max_map_count")
    }

    /// What all reasons together let the guest do with the page at `addr`.
    pub fn allowed(&self, addr: PhysAddr) -> Access {
        lock(&self.restrictions).get(&addr.page()).map_or(Access::All, Restrictions::least)
    }

    /// Whether reads of the page at `addr` are watched, and may not be made on the guest's behalf unannounced.
    pub(super) fn has_watched_reads(&self, addr: PhysAddr) -> bool {
        let is_closed = |it: &Restrictions| !it.are_lifted && it.by_reason.get(&Reason::Watched) == Some(&Access::None);
        lock(&self.restrictions).get(&addr.page()).is_some_and(is_closed)
    }

    pub fn restricted_pages(&self) -> Vec<PhysAddr> {
        lock(&self.restrictions).keys().copied().collect()
    }

    fn protect(&self, pages: &Range<PhysAddr>, access: Access) -> io::Result<()> {
        let holds_them = |alias: &&Alias| alias.range.contains(&pages.start) && pages.end <= alias.range.end;
        let Some(alias) = self.aliases.iter().find(holds_them) else { return Ok(()) };
        let rights = match access {
            Access::None => libc::PROT_NONE,
            Access::Read => libc::PROT_READ,
            Access::All => libc::PROT_READ | libc::PROT_WRITE,
        };
        let start = alias.host_address + (pages.start - alias.range.start) as usize;
        // SAFETY: the pages lie within the alias, which only KVM accesses, and KVM reports the faults that it meets there.
        match unsafe { libc::mprotect(start as *mut _, (pages.end - pages.start) as usize, rights) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Memory for Ram {
    #[inline]
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool {
        // Page walks make most reads, and the general way costs them several times over.
        if let Ok(word) = <&mut [u8; 8]>::try_from(&mut *bytes)
            && addr.0 < self.low.1
            && addr.0.is_multiple_of(8)
        {
            // SAFETY: the word is aligned, and lies in a mapping of whole pages that lasts as long as `self.memory`.
            *word = unsafe { ((self.low.0 + addr.0 as usize) as *const u64).read_volatile() }.to_le_bytes();
            return true;
        }
        self.memory.get_slice(GuestAddress(addr.0), bytes.len()).is_ok_and(|slice| slice.read_slice(bytes, 0).is_ok())
    }

    fn write(&self, addr: PhysAddr, bytes: &[u8]) -> bool {
        let slice = self.memory.get_slice(GuestAddress(addr.0), bytes.len());
        slice
            .is_ok_and(|slice| slice.write_slice(bytes, 0).is_ok())
            .then(|| self.note_write(addr, bytes.len()))
            .is_some()
    }
}
