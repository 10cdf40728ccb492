//! Jumps in place of the traps at the stops.
//!
//! A trap lets the collector check the code up to the next stop before it runs, and a stub does not. So the jumps all go for good once
//! the guest rewrites any traced code.

use std::sync::Mutex;

use crate::addr::{PAGE_SIZE, VirtAddr};
use crate::error::Result;
use crate::probe::flow::code::Code;
use crate::probe::patch::{Location, StopReason};
use crate::sync::lock;
use crate::vm::Hold;

/// A guest that has busy data beside its code is not worth a comparison at each access.
const MAX_OPENINGS: u64 = 100;

/// Its lock is never kept while waiting for a hold.
#[derive(Default)]
pub(super) struct Jumps(Mutex<State>);

#[derive(Default)]
struct State {
    /// The traps on the spans of the stops, which are among the sites and turn into jumps as they fire.
    sites: Vec<(Location, StopReason)>,
    /// The count of [openings](crate::probe::patch::Patches::openings) as of which the code is known to be unchanged.
    checked: u64,
}

impl Jumps {
    /// For the `stops` of each region, which have just got their traps.
    pub fn arm<S: AsRef<[VirtAddr]>>(&self, code: &Code, hold: &Hold<'_>, stops: &[S]) -> Result<()> {
        let (target, state) = (&code.target, &mut *lock(&self.0));
        // A write to a page without a site would go unseen.
        let skips_page = |stops: &S| stops.as_ref().windows(2).any(|pair| pair[1] - pair[0] >= PAGE_SIZE);
        if !target.analysis.allows_branches() || stops.iter().any(skips_page) || !code.is_as_in_image() {
            return Ok(());
        }
        let mut spans =
            Vec::from_iter(stops.iter().flat_map(S::as_ref).filter_map(|it| target.analysis.span(*it).ok()));
        spans.dedup_by_key(|span| span.range());
        let sites = spans.iter().flat_map(|span| {
            let addrs = span.addrs().filter_map(|addr| target.program.physical(addr));
            addrs.map(|addr| (Location::Memory(addr), StopReason::InBranchSpan(span.clone())))
        });
        *state = State { sites: sites.collect(), checked: target.patches.openings() };
        target.patches.open_for_all_writes(hold, true);
        target.patches.add(hold, state.sites.iter().cloned())
    }

    pub fn disarm(&self, code: &Code, hold: &Hold<'_>) -> Result<()> {
        code.target.patches.open_for_all_writes(hold, false);
        code.target.patches.remove(hold, std::mem::take(&mut lock(&self.0).sites))
    }

    /// Takes them away if the code has changed. True if that took a hold.
    pub fn follow_rewrites(&self, code: &Code) -> Result<bool> {
        {
            let (state, openings) = (&mut *lock(&self.0), code.target.patches.openings());
            if state.sites.is_empty() || state.checked == openings || openings <= MAX_OPENINGS && code.is_as_in_image()
            {
                state.checked = openings;
                return Ok(false);
            }
        }
        self.disarm(code, &code.target.pause.hold()).map(|()| true)
    }
}
