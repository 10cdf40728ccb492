//! guestflow boots an x86-64 guest under KVM and records what it does at the places you name.
//!
//! A [`Config`] describes the guest and its probes, a `Tracer` runs it, and a [`Recording`] answers questions:
//!
//! ```no_run
//! # #[cfg(feature = "kvm")] {
//! use guestflow::{Config, Filter, Format, Guest, Module, Probe, Tracer, When};
//!
//! let tracer = Tracer::new(&Config::new(Guest::new("kernel.elf")))?;
//! let alloc = Probe::at("heap_alloc").when(When::Call).capture(["args"]).capture_return(["retval"]);
//! tracer.add_module(&Module::new("heap").probe(alloc))?;
//!
//! let recording = tracer.run()?;
//! for record in recording.records(&Filter::new().condition("retval == 0"))? {
//!     println!("out of memory at {} ns", record?.time_ns());
//! }
//! recording.export(&Filter::new(), Format::Html, "trace.html")?;
//! # }
//! # Ok::<(), guestflow::Error>(())
//! ```
//!
//! Without the default feature `kvm`, the crate still reads, filters and exports recordings.

#![cfg_attr(not(feature = "kvm"), allow(dead_code, unused_imports))]

mod addr;
mod bytes;
#[doc(hidden)]
pub mod cli;
mod config;
#[cfg(feature = "kvm")]
mod control;
#[cfg(feature = "kvm")]
mod debugger;
mod draft;
mod error;
mod expr;
mod fields;
mod files;
#[cfg(test)]
mod fixture;
mod image;
mod probe;
pub mod pt;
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
pub use config::{
    CallbackResult, Config, CpuMode, DiskBus, Firmware, Flow, Guest, Hit, Machine, Mechanism, Module, On, Probe, Ring,
    When,
};
#[cfg(feature = "kvm")]
pub use debugger::GdbServer;
pub use error::{Error, Result};
pub use fields::Decoded;
#[cfg(feature = "kvm")]
pub use probe::notify::{Event, Kind, Subscription};
pub use recording::{
    Account, Argument, Change, Crash, End, EndReason, ImageInfo, Phase, Record, Recording, SiteHits, StackFrame, Task,
    Transition,
};
pub use report::{
    CallStats, CallTree, Filter, FlowGraph, Format, Histogram, LineSamples, Profile, Records, Stats, Weight,
};
#[cfg(feature = "kvm")]
pub use tracer::{ModuleHandle, Tracer, TracerBuilder};
pub use value::{Fault, FaultKind, Value};
