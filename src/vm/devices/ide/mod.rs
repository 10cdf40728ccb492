//! One IDE channel, with two drives and a bus master. Every command is done at once, so no drive is ever busy.

mod ata;
mod atapi;
mod channel;
mod drive;

pub(in crate::vm) use self::channel::{BUS_MASTER, CONTROL, Channel};
pub(in crate::vm) use self::drive::Kind;
