//! How recorded calls nest.

use crate::addr::{PhysAddr, VirtAddr};

const MAX_DEPTH: usize = 1 << 20;

/// A recorded call, as seen from those within it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Link {
    pub id: u64,
    pub depth: u32,
    pub slot: VirtAddr,
    /// The address space, in a guest whose tasks are not known.
    pub space: Option<PhysAddr>,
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

    pub fn innermost(&self) -> Option<&Link> {
        self.0.last()
    }

    /// `shares_slot` says that the innermost call at this slot is still open, as when it has tail-called this one.
    pub fn enter(&mut self, id: u64, slot: VirtAddr, space: Option<PhysAddr>, shares_slot: bool) -> Nesting {
        // A call whose slot is used afresh can never go on.
        let previous = self.0.last().copied().filter(|link| link.slot != slot || shares_slot);
        let is_in_other_process =
            |link: &Link| link.slot.page() != slot.page() && link.space.zip(space).is_some_and(|(its, own)| its != own);
        let is_no_parent =
            |link: &mut Link| link.slot < slot || link.slot == slot && !shares_slot || is_in_other_process(link);
        while self.0.pop_if(is_no_parent).is_some() {}
        let parent = self.0.last().copied();
        let own = Link { id, depth: parent.map_or(0, |parent| parent.depth.saturating_add(1)), slot, space };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_on_the_stack_of_another_address_space_is_no_parent() {
        let parent_of = |slot, space: Option<u64>| {
            let mut chain = Chain::default();
            chain.enter(1, VirtAddr(0x9800), Some(PhysAddr(0x1000)), false);
            chain.enter(2, VirtAddr(slot), space.map(PhysAddr), false).parent.map(|parent| parent.id)
        };
        // A deep frame, a function that has loaded cr3, a hit whose space is not known, and another process.
        let cases = [(0x8800, Some(0x1000)), (0x9700, Some(0x2000)), (0x8800, None), (0x8800, Some(0x2000))];
        assert_eq!(cases.map(|(slot, space)| parent_of(slot, space)), [Some(1), Some(1), Some(1), None]);
    }
}
