//! What guestflow knows about the guest's operating system. All of it stands behind [`Os`].

mod interface;
mod linux;

pub(crate) use self::interface::{BareMetal, Os, TaskChange};
pub(crate) use self::linux::{AwaitedLinux, Linux, Parts};
