//! guestflow boots an x86-64 guest under KVM and records what it does at the places you name.

#![cfg_attr(not(feature = "kvm"), allow(dead_code, unused_imports))]

mod addr;
mod config;
mod error;
mod expr;
mod files;
mod hit;
mod image;
mod symbols;
mod sync;
mod text;
mod units;
mod value;
mod x86;

pub use addr::{PhysAddr, VirtAddr};
pub use config::{Config, CpuMode, Guest, Mechanism, Module, Probe, Ring, When};
pub use error::{Error, Result};
pub use hit::{CallbackResult, Hit};
pub use value::{Fault, FaultKind, Value};
