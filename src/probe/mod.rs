//! Probes, from their description to their records. docs/architecture.md has a table of the parts.
//!
//! Only `plan` and `starter` are of use without KVM.

#[cfg(feature = "kvm")]
mod arm;
#[cfg(feature = "kvm")]
pub(crate) mod breakpoint;
#[cfg(feature = "kvm")]
pub(crate) mod debug;
#[cfg(feature = "kvm")]
mod events;
#[cfg(feature = "kvm")]
mod find;
#[cfg(all(test, feature = "kvm"))]
mod fixture;
#[cfg(feature = "kvm")]
pub(crate) mod flow;
#[cfg(feature = "kvm")]
mod hit;
#[cfg(feature = "kvm")]
pub(crate) mod hook;
#[cfg(feature = "kvm")]
mod jump;
#[cfg(feature = "kvm")]
pub(crate) mod notify;
#[cfg(feature = "kvm")]
mod os;
#[cfg(feature = "kvm")]
mod patch;
#[cfg(feature = "kvm")]
mod places;
pub(crate) mod plan;
#[cfg(feature = "kvm")]
pub(crate) mod session;
pub(crate) mod starter;
#[cfg(feature = "kvm")]
mod step;
#[cfg(feature = "kvm")]
mod watch;
