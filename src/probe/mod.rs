//! Probes: matched to the guest's code in `plan`, given control by `trap` or `jump`, and turned into records in `live`.

#[cfg(feature = "kvm")]
pub(crate) mod flow;
#[cfg(feature = "kvm")]
pub(crate) mod jump;
#[cfg(feature = "kvm")]
pub(crate) mod live;
#[cfg(feature = "kvm")]
pub(crate) mod os;
pub(crate) mod plan;
pub(crate) mod starter;
#[cfg(feature = "kvm")]
pub(crate) mod trap;
