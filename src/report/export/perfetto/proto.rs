//! As much of the protobuf wire format as a trace needs.

use crate::recording::put_number;

const VARINT: u64 = 0;
const FIXED64: u64 = 1;
const SIZED: u64 = 2;

/// An encoded message. Each method appends the field with that number.
#[derive(Default)]
#[must_use]
pub(super) struct Message(pub Vec<u8>);

impl Message {
    fn varint(mut self, number: u64) -> Self {
        put_number(&mut self.0, number);
        self
    }

    pub fn number(self, field: u64, number: u64) -> Self {
        self.varint(field << 3 | VARINT).varint(number)
    }

    pub fn double(self, field: u64, number: f64) -> Self {
        self.varint(field << 3 | FIXED64).append(&number.to_le_bytes())
    }

    pub fn text(self, field: u64, text: &str) -> Self {
        self.varint(field << 3 | SIZED).varint(text.len() as u64).append(text.as_bytes())
    }

    pub fn message(self, field: u64, Self(bytes): Self) -> Self {
        self.varint(field << 3 | SIZED).varint(bytes.len() as u64).append(&bytes)
    }

    fn append(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}
