//! What a watchpoint watches.

use super::scope::Input;
use crate::addr::VirtAddr;
use crate::expr::{Expr, Space};
use crate::symbols::Program;
use crate::text;

pub(crate) struct Watch {
    pub space: Space,
    /// In bytes, and never 0.
    pub size: u64,
    /// Its address as each site of `arm_at` computes that, or else the only one.
    pub(super) addresses: Vec<(VirtAddr, Expr<Input>)>,
}

impl Watch {
    /// Where expressions find the watched bytes as they were and as they are. No guest can map these addresses.
    pub const OLD_AND_NEW: [u64; 2] = [0x9e37_79b9_0000_0000, 0x9e37_79ba_0000_0000];

    /// Whether a record has all its bytes, and not just those that were accessed.
    pub fn is_shown_whole(&self) -> bool {
        self.size <= 256
    }

    /// Its address at the site `trigger` of `arm_at`, if it has one.
    pub fn address(&self, trigger: Option<VirtAddr>) -> &Expr<Input> {
        &self.addresses.iter().find(|(site, _)| Some(*site) == trigger).unwrap_or(&self.addresses[0]).1
    }

    pub fn fixed_address(&self) -> Option<u64> {
        self.address(None).constant()?.as_u64()
    }

    pub fn describe(&self, program: &Program) -> String {
        let size = text::count(self.size, "byte");
        match (self.fixed_address().map(VirtAddr), self.space) {
            (Some(addr), Space::Physical) => format!("{size} at physical {addr}"),
            (Some(addr), _) => {
                format!("{size} at {addr}  {}", program.label(addr).unwrap_or_default()).trim_end().into()
            }
            (None, _) => format!("{size}, at an address that is computed when it is armed"),
        }
    }
}
