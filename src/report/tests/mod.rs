mod calls;
mod filters;
mod graph;
mod text;

use std::io::Write;

use crate::error::Result;

/// What `write` writes.
fn written<T>(write: impl FnOnce(&mut dyn Write) -> Result<T>) -> String {
    let mut bytes = Vec::new();
    write(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}
