//! A port that does nothing: that of POST codes, which guests access only to wait a moment, or one that firmware tries.

use std::ops::Range;

use crate::vm::bus::{Device, Response};

pub(super) const PORTS: Range<u16> = 0x80..0x81;

pub(in crate::vm) struct Delay;

impl Device for Delay {
    fn name(&self) -> &'static str {
        "unused"
    }

    fn read(&self, _: u64, _: &mut [u8]) -> Response {
        Response::Done
    }

    fn write(&self, _: u64, _: &[u8]) -> Response {
        Response::Done
    }
}
