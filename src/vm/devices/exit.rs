//! The port to which the guest writes its exit status.

use std::ops::Range;

use crate::vm::Ending;
use crate::vm::bus::{Device, Response};

pub(super) const PORTS: Range<u16> = 0xf4..0xf5;

pub(super) struct Exit;

impl Device for Exit {
    fn name(&self) -> &'static str {
        "exit"
    }

    fn write(&self, _: u64, bytes: &[u8]) -> Response {
        Response::End(Ending::Exit(bytes[0]))
    }
}
