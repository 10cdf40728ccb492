//! Putting JSON in the page.

use std::io::Write;

use serde::Serialize;

use crate::error::Result;
use crate::report::render::json;

pub(super) struct Parts<'a>(pub &'a mut dyn Write);

impl Parts<'_> {
    /// Adds a part, for the function of `model.js` that is called `kind`. Returns its size.
    pub fn write(&mut self, kind: &str, part: &impl Serialize) -> Result<usize> {
        let bytes = json::to_bytes(part)?;
        self.0.write_all(br#"<script type="application/json">"#)?;
        // Only a `<` could end the element, and it occurs only within strings.
        for (index, piece) in bytes.split(|byte| *byte == b'<').enumerate() {
            self.0.write_all(if index > 0 { br"\u003c" } else { b"" })?;
            self.0.write_all(piece)?;
        }
        writeln!(self.0, "</script><script>receive('{kind}')</script>")?;
        Ok(bytes.len())
    }
}

/// A number that JavaScript would round goes as text.
pub(super) fn exact(number: u64) -> serde_json::Value {
    if number < 1 << 53 { number.into() } else { number.to_string().into() }
}
