//! As much of the protobuf wire format as a trace needs.

use crate::recording::{put_number, put_sized};

const VARINT: u64 = 0;
const FIXED64: u64 = 1;
const SIZED: u64 = 2;

/// An encoded message. Each method appends the field with that number.
#[derive(Default)]
#[must_use]
pub(super) struct Message(pub Vec<u8>);

impl Message {
    fn field(mut self, field: u64, wire_type: u64, put_value: impl FnOnce(&mut Vec<u8>)) -> Self {
        put_number(&mut self.0, field << 3 | wire_type);
        put_value(&mut self.0);
        self
    }

    pub fn number(self, field: u64, number: u64) -> Self {
        self.field(field, VARINT, |out| put_number(out, number))
    }

    pub fn double(self, field: u64, number: f64) -> Self {
        self.field(field, FIXED64, |out| out.extend(number.to_le_bytes()))
    }

    pub fn text(self, field: u64, text: &str) -> Self {
        self.field(field, SIZED, |out| put_sized(out, text.as_bytes()))
    }

    pub fn message(self, field: u64, Self(bytes): Self) -> Self {
        self.field(field, SIZED, |out| put_sized(out, &bytes))
    }
}
