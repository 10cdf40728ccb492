//! The watchpoints by page.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::addr::PhysAddr;
use crate::config::On;
use crate::error::Result;
use crate::probe::breakpoint::Watchpoint;
use crate::probe::hook::Hook;
use crate::recording::{Recorder, SiteId};
use crate::sync::lock;
use crate::vm::{Access, Hold, Ram, Reason};

/// A watchpoint that has found its memory.
pub(crate) struct Watched {
    pub owner: Owner,
    /// As the user knows it: virtual, unless it was given by `phys`.
    pub address: u64,
    pub pieces: Pieces,
}

/// Bytes in order, each piece within one page: where it starts, and its size.
pub(crate) type Pieces = Vec<(PhysAddr, u64)>;

pub(crate) enum Owner {
    Probe(Arc<Hook>),
    Debugger(Watchpoint),
}

impl Watched {
    pub(super) fn hook(&self) -> Option<&Arc<Hook>> {
        if let Owner::Probe(hook) = &self.owner { Some(hook) } else { None }
    }

    /// What tells it from the others, and puts them in order.
    pub(super) fn key(&self) -> (Option<SiteId>, Option<Watchpoint>) {
        match &self.owner {
            Owner::Probe(hook) => (hook.before, None),
            Owner::Debugger(watchpoint) => (None, Some(*watchpoint)),
        }
    }

    pub(super) fn sees_reads(&self) -> bool {
        match &self.owner {
            Owner::Probe(hook) => hook.probe.spec.on == Some(On::Access),
            Owner::Debugger(watchpoint) => watchpoint.sees_reads,
        }
    }
}

/// What one watchpoint has of one page.
pub(super) struct Piece {
    pub watched: Arc<Watched>,
    pub start: PhysAddr,
    pub size: u64,
    /// How many of its bytes come before these.
    pub offset: u64,
}

pub(super) type Pages = BTreeMap<PhysAddr, Vec<Piece>>;

/// It changes under a hold.
pub(crate) struct Watches {
    ram: Arc<Ram>,
    recorder: Arc<Recorder>,
    /// Whoever writes to a watched page without a hold has this lock meanwhile, which puts all writes in one order.
    pub(super) pages: Mutex<Pages>,
    /// By its site, each watchpoint that has looked for its memory; `None` if it was refused.
    located: Mutex<FxHashMap<Option<SiteId>, Option<Arc<Watched>>>>,
    armed: Mutex<Vec<Arc<Hook>>>,
    of_debugger: Mutex<BTreeMap<Watchpoint, Arc<Watched>>>,
    /// Why one of those was removed, until the debugger has been told.
    refusal: Mutex<Option<String>>,
    is_active: AtomicBool,
}

impl Watches {
    pub fn new(ram: Arc<Ram>, recorder: Arc<Recorder>) -> Self {
        let (pages, located, armed, of_debugger, refusal, is_active) = Default::default();
        Self { ram, recorder, pages, located, armed, of_debugger, refusal, is_active }
    }

    /// Whether any page is watched. It takes no lock.
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    pub fn has_page(&self, page: PhysAddr) -> bool {
        self.is_active() && lock(&self.pages).contains_key(&page)
    }

    pub fn watches_reads(&self, page: PhysAddr) -> bool {
        lock(&self.pages).get(&page).is_some_and(|pieces| access(pieces) == Access::None)
    }

    pub fn is_located(&self, hook: &Hook) -> bool {
        lock(&self.located).contains_key(&hook.before)
    }

    /// Keeps where `hook` has found its memory, or notes why it has not.
    pub fn locate(&self, hook: &Hook, found: std::result::Result<Watched, String>) {
        if let Err(why) = &found {
            self.recorder.note(format!("the watchpoint `{}` was not armed: {why}", hook.probe.name));
        }
        lock(&self.located).insert(hook.before, found.ok().map(Arc::new));
    }

    pub fn has_armed(&self, hooks: &[Arc<Hook>]) -> bool {
        *lock(&self.armed) == hooks
    }

    /// Watches the memory of those of `hooks` that have found theirs, the debugger's, and no other.
    pub fn arm(&self, _: &Hold<'_>, hooks: Vec<Arc<Hook>>) -> Result<()> {
        let (located, mut wanted) = (lock(&self.located), Pages::new());
        let of_probes = hooks.iter().filter_map(|hook| located.get(&hook.before)?.as_ref());
        for watched in of_probes.chain(lock(&self.of_debugger).values()) {
            let mut offset = 0;
            for &(start, size) in &watched.pieces {
                wanted.entry(start.page()).or_default().push(Piece { watched: watched.clone(), start, size, offset });
                offset += size;
            }
            watched.hook().iter().flat_map(|hook| hook.sites()).for_each(|site| self.recorder.site_armed(site));
        }
        *lock(&self.armed) = hooks;
        self.is_active.store(!wanted.is_empty(), Relaxed);
        let mut pages = lock(&self.pages);
        let before = std::mem::replace(&mut *pages, wanted);
        let allowed = |page| pages.get(page).map_or(Access::All, |pieces| access(pieces));
        before.keys().chain(pages.keys()).try_for_each(|page| self.ram.restrict(*page, Reason::Watched, allowed(page)))
    }

    /// Ends the watchpoints on `page` for good.
    pub fn refuse(&self, hold: &Hold<'_>, page: PhysAddr, why: &str) -> Result<()> {
        let pages = lock(&self.pages);
        let refused = Vec::from_iter(pages.get(&page).into_iter().flatten().map(|piece| piece.watched.clone()));
        drop(pages);
        for watched in refused {
            match &watched.owner {
                Owner::Probe(hook) => {
                    self.recorder.note(format!("the watchpoint `{}` was removed: {why}", hook.probe.name));
                    lock(&self.located).insert(hook.before, None);
                }
                Owner::Debugger(watchpoint) => {
                    *lock(&self.refusal) = Some(format!("{} cannot be watched: {why}", watchpoint.addr));
                    lock(&self.of_debugger).remove(watchpoint);
                }
            }
        }
        self.arm_again(hold)
    }

    fn arm_again(&self, hold: &Hold<'_>) -> Result<()> {
        let armed = lock(&self.armed).clone();
        self.arm(hold, armed)
    }

    /// Gives a debugger's watchpoint its `pieces`, or removes it.
    pub fn set_for_debugger(&self, hold: &Hold<'_>, watchpoint: Watchpoint, pieces: Option<Pieces>) -> Result<()> {
        let watched = |pieces| Watched { owner: Owner::Debugger(watchpoint), address: watchpoint.addr.0, pieces };
        match pieces {
            Some(pieces) => lock(&self.of_debugger).insert(watchpoint, watched(pieces).into()),
            None => lock(&self.of_debugger).remove(&watchpoint),
        };
        self.arm_again(hold)
    }

    pub fn take_refusal(&self) -> Option<String> {
        lock(&self.refusal).take()
    }
}

/// What the guest may do with a page that has these `pieces`.
fn access(pieces: &[Piece]) -> Access {
    if pieces.iter().any(|piece| piece.watched.sees_reads()) { Access::None } else { Access::Read }
}
