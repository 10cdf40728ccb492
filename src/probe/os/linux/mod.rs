//! Following a Linux kernel, by stopping at a few of its own functions.

mod awaited;
mod guards;
mod kernel;
mod modules;
mod oops;
mod patchers;
mod programs;
mod stopped;
mod tasks;

pub(crate) use self::awaited::AwaitedLinux;
pub(crate) use self::kernel::{Linux, Parts};
