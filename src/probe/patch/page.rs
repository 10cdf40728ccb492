//! The state of a page that holds sites, and so what the guest may do with it.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::vm::Access;

/// After this many exits for data, an unpatched page whose code has not changed is taken to hold busy data too.
pub(super) const MAX_DATA_EXITS: u32 = 20_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PageState {
    /// Every access exits. So code can be copied, unpacked or checksummed there without meeting a patch.
    Unpatched { data_exits: u32 },
    /// Writes exit.
    Patched,
    /// It is patched and nothing exits, so writes to its code go unseen.
    Unprotected,
}

impl PageState {
    pub const UNPATCHED: Self = Self::Unpatched { data_exits: 0 };
}

pub(super) struct Page {
    pub state: PageState,
    /// The code is not, or no longer, what the image put there.
    pub is_rewritten: bool,
    /// While it is open for one instruction, with no patches and no protection: what the first bytes of its sites were.
    pub opened: Option<Vec<u8>>,
}

impl Page {
    pub const NEW: Self = Self { state: PageState::UNPATCHED, is_rewritten: false, opened: None };

    pub fn is_unpatched(&self) -> bool {
        matches!(self.state, PageState::Unpatched { .. })
    }

    pub fn has_patches(&self) -> bool {
        !self.is_unpatched() && self.opened.is_none()
    }

    /// `is_in_bulk_rewrite` says that the guest's kernel is rewriting many places, and may do so unseen.
    pub fn access(&self, is_in_bulk_rewrite: bool) -> Access {
        match self.state {
            _ if self.opened.is_some() => Access::All,
            PageState::Unpatched { .. } => Access::None,
            PageState::Patched if !is_in_bulk_rewrite => Access::Read,
            PageState::Patched | PageState::Unprotected => Access::All,
        }
    }
}

/// A set of pages that only grows, and that is read without a lock.
pub(super) struct PageSet {
    bits: Vec<AtomicU64>,
    /// The start of the lowest page, and the end of the highest.
    extent: [AtomicU64; 2],
}

impl PageSet {
    pub fn below(end: PhysAddr) -> Self {
        let bits = (0..end.0.div_ceil(64 * PAGE_SIZE)).map(|_| AtomicU64::new(0)).collect();
        Self { bits, extent: [u64::MAX, 0].map(AtomicU64::new) }
    }

    pub fn extent(&self) -> Range<PhysAddr> {
        PhysAddr(self.extent[0].load(Relaxed))..PhysAddr(self.extent[1].load(Relaxed))
    }

    fn bit(&self, addr: PhysAddr) -> Option<(&AtomicU64, u64)> {
        let page = addr.0 / PAGE_SIZE;
        self.bits.get((page / 64) as usize).map(|word| (word, 1 << (page % 64)))
    }

    pub fn insert(&self, addr: PhysAddr) {
        self.bit(addr).map(|(word, bit)| word.fetch_or(bit, Relaxed));
        self.extent[0].fetch_min(addr.page().0, Relaxed);
        self.extent[1].fetch_max(addr.page().0.saturating_add(PAGE_SIZE), Relaxed);
    }

    pub fn contains(&self, addr: PhysAddr) -> bool {
        self.bit(addr).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
    }
}
