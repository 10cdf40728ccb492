//! One vCPU: its loop, its registers, and what becomes of the events that no probe wants.

mod access_log;
mod accesses;
mod forward;
mod inspect;
mod msr;
mod run;
mod run_page;
mod state;
mod triple_fault;

pub(crate) use self::access_log::{DeviceAccess, Logged, Target};
pub(crate) use self::forward::Store;
pub(crate) use self::inspect::Registers;
pub(crate) use self::state::Vcpu;
