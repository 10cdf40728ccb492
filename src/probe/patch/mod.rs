//! The sites at which vCPUs stop, and their patches in guest memory. docs/architecture.md shows a probed page's states.
//!
//! Everything changes under a [`Hold`](crate::vm::Hold). So while a vCPU handles an exit, the table changes only where
//! that vCPU asks for a hold itself, since other holds may be granted first.

mod cache;
mod copies;
mod jump;
mod page;
mod patches;
mod site;
mod table;
#[cfg(test)]
mod tests;
mod view;

pub(crate) use self::cache::{DecodedSite, SiteCache};
pub(crate) use self::copies::CopiedTrap;
pub(crate) use self::jump::{Fallback, JumpPatch, SpanEntry};
pub(crate) use self::patches::Patches;
pub(crate) use self::site::{Location, StopReason};
pub(crate) use self::view::View;
