//! Guest RAM.
//!
//! It is mapped twice: once for the VMM and once for KVM. Taking rights away from KVM's mapping stops the guest before it
//! touches a page, whatever the instruction, while the VMM's own view stays open.

use std::io;
use std::ops::Range;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::error::{Context, Error, Result};
use crate::x86::Memory;

/// What the guest may do with a page without an exit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    None,
    Read,
    All,
}

pub(crate) struct Ram {
    memory: GuestMemoryMmap,
    aliases: Vec<Alias>,
    /// Where the region at address 0 is mapped, and its size.
    low: (usize, u64),
    /// What the guest can never write, in order.
    sealed: Vec<Range<PhysAddr>>,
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
            Err(io::Error::last_os_error())
        } else {
            Ok(Self { range, host_address: address as usize })
        }
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `of` made, and no reference points into it.
        unsafe { libc::munmap(self.host_address as *mut _, (self.range.end - self.range.start) as usize) };
    }
}

impl Ram {
    pub(super) fn new(vm: &VmFd, ranges: &[Range<PhysAddr>], sealed: Vec<Range<PhysAddr>>) -> Result<Self> {
        const ATTEMPT: &str = "cannot map the guest's memory";
        let (mut regions, mut aliases) = (Vec::new(), Vec::new());
        for (slot, range) in (0..).zip(ranges) {
            let size = range.end - range.start;
            let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let mapping =
                MmapRegion::build(None, size as usize, libc::PROT_READ | libc::PROT_WRITE, flags).context(ATTEMPT)?;
            let alias = Alias::of(&mapping, range.clone()).context(ATTEMPT)?;
            let userspace_addr = alias.host_address as u64;
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: range.start.0,
                memory_size: size,
                userspace_addr,
            };
            // SAFETY: the alias is this large, and lasts as long as the `Vm` that every running vCPU borrows.
            unsafe { vm.set_user_memory_region(region) }.context(ATTEMPT)?;
            regions
                .push(GuestRegionMmap::new(mapping, GuestAddress(range.start.0)).ok_or_else(|| Error::new(ATTEMPT))?);
            aliases.push(alias);
        }
        let low = regions.first().map_or((0, 0), |region| (region.as_ptr() as usize, region.size() as u64));
        let ram = Self { low, memory: GuestMemoryMmap::from_regions(regions).context(ATTEMPT)?, aliases, sealed };
        ram.sealed.iter().try_for_each(|range| ram.set_access(range, Access::Read)).context(ATTEMPT)?;
        Ok(ram)
    }

    /// Whether a write to `addr` must not be made on the guest's behalf.
    pub fn is_sealed(&self, addr: PhysAddr) -> bool {
        self.sealed.get(self.sealed.partition_point(|range| range.end <= addr)).is_some_and(|range| range.start <= addr)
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
        self.memory
            .write_slice(bytes, GuestAddress(addr.0))
            .context(format_args!("cannot write guest memory at {addr}"))
    }

    /// Sets what the guest may do with the page at `addr`. A sealed page stays read-only.
    pub fn protect(&self, addr: PhysAddr, access: Access) -> Result<()> {
        let access = if access == Access::All && self.is_sealed(addr) { Access::Read } else { access };
        self.set_access(&(addr.page()..addr.page() + PAGE_SIZE), access)
            .context("cannot protect a probed page; probe fewer pages or raise vm.max_map_count")
    }

    fn set_access(&self, pages: &Range<PhysAddr>, access: Access) -> io::Result<()> {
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
        self.memory.get_slice(GuestAddress(addr.0), bytes.len()).is_ok_and(|slice| slice.write_slice(bytes, 0).is_ok())
    }
}
