//! JSON that is safe to show in a terminal.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{Formatter, Serializer};

use crate::error::Result;
use crate::text;

/// Also escapes the controls that JSON lets through: DEL, C1, and those that reorder text.
struct Escaping;

impl Formatter for Escaping {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        let mut written = 0;
        for (position, control) in fragment.char_indices().filter(|(_, c)| *c > '~' && text::steers_terminal(*c)) {
            write!(out, "{}\\u{:04x}", &fragment[written..position], u32::from(control))?;
            written = position + control.len_utf8();
        }
        out.write_all(&fragment.as_bytes()[written..])
    }
}

pub(in crate::report) fn to_bytes(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(512);
    value.serialize(&mut Serializer::with_formatter(&mut bytes, Escaping)).map_err(io::Error::from)?;
    Ok(bytes)
}

pub(crate) fn write_line(out: &mut dyn Write, value: &impl Serialize) -> Result<()> {
    let mut line = to_bytes(value)?;
    line.push(b'\n');
    Ok(out.write_all(&line)?)
}

/// An object with the keys of `first`, and then those of `second`.
pub(in crate::report) fn joined(first: Value, second: Value) -> Value {
    let (Value::Object(first), Value::Object(second)) = (first, second) else { return Value::Null };
    first.into_iter().chain(second).collect()
}

/// Serializes as the text that it displays.
pub(in crate::report) struct Shown<T>(pub T);

impl<T: std::fmt::Display> Serialize for Shown<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}
