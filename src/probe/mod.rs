//! Probes, from their description to their records. Each part here uses only those before it:
//!
//! 1. `plan` matches them to the guest's code, and `starter` writes a first probe file by it.
//! 2. `hook` is a planned stop as the vCPUs share it.
//! 3. `sites` has the hooks by address, and their patches in guest memory.
//! 4. `live` has the engine, which arms hooks and fires them. `jump`, `os` and `flow` are parts of it, and use it in turn.
//! 5. `trap` is each vCPU's loop, which drives all that.

#[cfg(feature = "kvm")]
pub(crate) mod flow;
#[cfg(feature = "kvm")]
pub(crate) mod hook;
#[cfg(feature = "kvm")]
mod jump;
#[cfg(feature = "kvm")]
pub(crate) mod live;
#[cfg(feature = "kvm")]
pub(crate) mod os;
pub(crate) mod plan;
#[cfg(feature = "kvm")]
mod sites;
pub(crate) mod starter;
#[cfg(feature = "kvm")]
pub(crate) mod trap;
