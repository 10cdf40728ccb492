//! guestflow boots an x86-64 guest under KVM and records what it does at the places you name.

#![cfg_attr(not(feature = "kvm"), allow(dead_code, unused_imports))]

mod addr;
#[doc(hidden)]
pub mod cli;
mod config;
mod error;
mod expr;
mod files;
mod hit;
mod image;
mod probe;
mod recording;
mod report;
mod symbols;
mod sync;
mod text;
#[cfg(feature = "kvm")]
mod tracer;
mod units;
mod value;
#[cfg(feature = "kvm")]
mod vm;
mod x86;

pub use addr::{PhysAddr, VirtAddr};
pub use config::{Config, CpuMode, Guest, Mechanism, Module, Probe, Ring, When};
pub use error::{Error, Result};
pub use hit::{CallbackResult, Hit};
#[cfg(feature = "kvm")]
pub use probe::live::{Event, Kind, Subscription};
pub use recording::{
    Account, Argument, Crash, End, EndReason, ImageInfo, Phase, Record, Recording, SiteHits, StackFrame,
};
pub use report::{CallStats, CallTree, Filter, FlowGraph, Format, Histogram, Records, Stats};
#[cfg(feature = "kvm")]
pub use tracer::{ModuleHandle, Tracer, TracerBuilder};
pub use value::{Fault, FaultKind, Value};
