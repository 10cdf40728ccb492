mod calls;
mod extremes;
mod filters;
mod follow;
mod gaps;
mod graph;
mod names;
mod page;
mod profiles;
mod readers;
mod spans;
mod story;
mod text;

use std::io::Write;

use crate::error::Result;

/// What `write` writes.
fn written<T>(write: impl FnOnce(&mut dyn Write) -> Result<T>) -> String {
    let mut bytes = Vec::new();
    write(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}
