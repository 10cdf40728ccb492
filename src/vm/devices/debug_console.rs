//! Ports whose every byte is text: Bochs's for kernels, and QEMU's for firmware.

use std::ops::Range;

use crate::vm::bus::{Device, Response};
use crate::vm::console::Console;

pub(in crate::vm) const PORTS: Range<u16> = 0xe9..0xea;
pub(in crate::vm) const FIRMWARE_PORTS: Range<u16> = 0x402..0x403;
/// What a guest reads to learn that the port is there.
const PRESENT: u8 = 0xe9;

/// Without a console, it drops the text.
pub(in crate::vm) struct DebugConsole(pub Option<Console>);

impl Device for DebugConsole {
    fn name(&self) -> &'static str {
        "debug-console"
    }

    fn read(&self, _: u64, bytes: &mut [u8]) -> Response {
        Response::with(bytes, if self.0.is_some() { PRESENT } else { 0xff })
    }

    fn write(&self, _: u64, bytes: &[u8]) -> Response {
        let Some(console) = &self.0 else { return Response::Done };
        console.put(&bytes[..1]);
        Response::Printed
    }
}
