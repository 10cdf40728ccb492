//! One run: all parts of probe/ put together, and each vCPU's loop over them. Nothing else in probe/ imports it.

mod patching;
mod searching;
mod shared;
mod stopping;
mod strategy;
mod vcpu_loop;
mod watching;

pub(crate) use self::shared::Session;
pub(crate) use self::stopping::CrashHandler;
pub(crate) use self::strategy::TrapStrategy;
pub(crate) use self::vcpu_loop::run_vcpu;
