mod branches;
mod calls;
mod columns;
mod diff;
mod extremes;
mod fields;
mod filters;
mod follow;
mod gaps;
mod generated;
mod graph;
mod language;
mod names;
mod no_match;
mod page;
mod profiles;
mod readers;
mod returns;
mod spans;
mod text;
mod times;

use std::io::Write;

use crate::addr::VirtAddr;
use crate::error::Result;
use crate::recording::{GraphBlock, GraphInstruction, Recording};
use crate::report::render::table;
use crate::report::{CallTree, Filter};

/// What `write` writes.
fn written<T>(write: impl FnOnce(&mut dyn Write) -> Result<T>) -> String {
    let mut bytes = Vec::new();
    write(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

fn records_table(recording: &Recording, width: Option<usize>) -> String {
    written(|out| table::write(recording.records(&Filter::new())?, width, out))
}

fn tree_lines(recording: &Recording, tree: CallTree) -> Vec<String> {
    written(|out| tree.write(recording, out)).lines().map(Into::into).collect()
}

/// A block that leaves its function, with the instruction `text` once for each of `lines`.
fn block(start: VirtAddr, text: &str, file: Option<&str>, lines: &[Option<u32>]) -> GraphBlock {
    let (text, file) = (text.to_owned(), file.map(String::from));
    let instruction = GraphInstruction { addr: start, text, file, line: None, source: None };
    let instructions = lines.iter().map(|&line| GraphInstruction { line, ..instruction.clone() }).collect();
    GraphBlock { start, successors: Vec::new(), exits: true, instructions }
}
