//! The PC's two ways to reset.

use std::ops::Range;

use crate::vm::Ending;
use crate::vm::bus::{Device, Response};

pub(in crate::vm) const CHIPSET_PORT: u16 = 0xcf9;
pub(in crate::vm) const RESET_BIT: u8 = 4;
pub(super) const KEYBOARD_PORTS: Range<u16> = 0x64..0x65;

pub(super) struct Chipset;

impl Device for Chipset {
    fn write(&self, _: u64, bytes: &[u8]) -> Response {
        reset_if(matches!(bytes, [value] if value & RESET_BIT != 0))
    }
}

/// It knows only the command that pulses the reset line.
pub(super) struct KeyboardController;

impl Device for KeyboardController {
    fn write(&self, _: u64, bytes: &[u8]) -> Response {
        reset_if(bytes == [0xfe])
    }
}

fn reset_if(is_reset: bool) -> Response {
    if is_reset { Response::End(Ending::Reset) } else { Response::Unanswered }
}
