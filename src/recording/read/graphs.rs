//! The flow graphs of a recording. They are most of its items, and few readers want them, so they stay in the file until then.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{Recording, scan};
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::recording::format::catalog::Item;
use crate::recording::format::model::{FileLines, FunctionGraph};

/// Both by the entry of the function.
#[derive(Default)]
pub(crate) struct Graphs {
    pub functions: BTreeMap<VirtAddr, FunctionGraph>,
    pub lines: FxHashMap<VirtAddr, Vec<FileLines>>,
}

impl Recording {
    pub(crate) fn graphs(&self) -> Result<Graphs> {
        let mut graphs = Graphs::default();
        for frame in &self.item_frames {
            for item in scan::items(&self.body(frame)?).flatten() {
                match item {
                    Item::Graph(graph) => _ = graphs.functions.insert(graph.entry, graph),
                    Item::Lines(entry, lines) => _ = graphs.lines.insert(entry, lines),
                    _ => {}
                }
            }
        }
        Ok(graphs)
    }
}
