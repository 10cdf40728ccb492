//! How recorded calls nest.

use crate::addr::VirtAddr;

const MAX_DEPTH: usize = 1 << 20;

/// A recorded call, as seen from those within it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Link {
    pub id: u64,
    pub depth: u32,
    slot: VirtAddr,
}

/// Where a call stands among the others.
#[derive(Clone, Copy)]
pub(super) struct Nesting {
    pub own: Link,
    pub parent: Option<Link>,
    /// The vCPU's innermost call before this one, which differs from the parent if an interrupt switched stacks.
    previous: Option<Link>,
}

/// The calls that one task is inside of, outermost first.
#[derive(Default)]
pub(super) struct Chain(Vec<Link>);

impl Chain {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `shares_slot` says that the innermost call at this slot is still open, as when it has tail-called this one.
    pub fn enter(&mut self, id: u64, slot: VirtAddr, shares_slot: bool) -> Nesting {
        // A call whose slot is used afresh can never go on.
        let previous = self.0.last().copied().filter(|link| link.slot != slot || shares_slot);
        while self.0.pop_if(|link| link.slot < slot || link.slot == slot && !shares_slot).is_some() {}
        let parent = self.0.last().copied();
        let own = Link { id, depth: parent.map_or(0, |parent| parent.depth.saturating_add(1)), slot };
        if self.0.len() >= MAX_DEPTH {
            self.0.drain(..MAX_DEPTH / 2);
        }
        self.0.push(own);
        Nesting { own, parent, previous }
    }

    /// After a switch of stack or vCPU the call is not in this chain, which then starts again from the call's surroundings.
    pub fn leave(&mut self, nesting: &Nesting) {
        self.0.truncate(self.0.iter().rposition(|link| *link == nesting.own).unwrap_or(0));
        for link in [nesting.parent, nesting.previous].into_iter().flatten() {
            if self.0.last() != Some(&link) {
                self.0.push(link);
            }
        }
    }
}
