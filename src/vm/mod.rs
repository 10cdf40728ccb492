//! The virtual machine: KVM, memory, devices and the vCPU threads.
//!
//! It knows nothing of probes. A [`Vcpu`] serves the devices itself, undoes each host's quirks, and hands its caller plain
//! [`Event`]s.

#![allow(unsafe_code)]

mod boot;
mod bus;
mod clock;
mod console;
mod control;
mod cpuid;
mod devices;
mod ending;
mod event;
pub(crate) mod host;
mod interrupts;
mod kvm;
mod layout;
mod machine;
mod memory;
mod msr_filter;
mod pause;
mod platform;
mod registers;
mod screen;
mod threads;
mod trap;
mod vcpu;
mod video_memory;
mod write_log;

#[cfg(test)]
pub(crate) use self::boot::load;
pub(crate) use self::bus::Address;
pub(crate) use self::clock::{Clock, Reading};
pub(crate) use self::console::Console;
pub(crate) use self::cpuid::vcpu_id_reader;
pub(crate) use self::devices::Key;
pub(crate) use self::ending::{Crash, Ending, Signal};
pub(crate) use self::event::{Blocked, Event};
pub(crate) use self::layout::{GuestTraits, LARGE_PAGE, Layout, OWN_LOG};
pub(crate) use self::machine::{Booted, Options, Vm};
pub(crate) use self::memory::{Access, Ram, Reason};
pub(crate) use self::msr_filter::{FilteredMsrs, MsrFilter};
pub(crate) use self::pause::{Hold, Pause};
pub(crate) use self::platform::share_tag;
pub(crate) use self::registers::FIRST_VCPU_ID;
pub(crate) use self::threads::run;
pub(crate) use self::trap::{PatchSet, TrapInstruction};
pub(crate) use self::vcpu::{DeviceAccess, Logged, Registers, Store, Target, Vcpu};
pub(crate) use self::write_log::WriteLog;
