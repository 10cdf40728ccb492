//! A flow graph in Graphviz's language.

use std::io::Write;

use super::{FlowGraph, LineKind};
use crate::error::Result;

/// Graphviz reads both backslash escapes and HTML entities in a quoted label.
fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}

impl FlowGraph {
    /// Writes the graph for Graphviz.
    pub fn write_dot(&self, out: &mut dyn Write) -> Result<()> {
        writeln!(out, "digraph \"{}\" {{", escape(&self.name))?;
        writeln!(out, "  node [shape=box, style=filled, fontname=monospace, fontsize=10];")?;
        for block in &self.blocks {
            let label_line = |text: &str| escape(text.trim_end()) + "\\l";
            let mut label = label_line(&format!("{}  {}", block.title, block.hits_label()));
            for line in &block.lines {
                let prefix = if line.kind == LineKind::Code { "" } else { "; " };
                label += &label_line(&format!("{prefix}{}", line.text));
            }
            let border = if block.exits { ", peripheries=2" } else { "" };
            writeln!(out, "  \"{}\" [label=\"{label}\", fillcolor=\"{}\"{border}];", block.start, self.fill(block))?;
            for successor in &block.successors {
                let style = if block.falls_to == Some(*successor) { " [style=dashed]" } else { "" };
                writeln!(out, "  \"{}\" -> \"{}\"{style};", block.start, self.blocks[*successor].start)?;
            }
        }
        Ok(writeln!(out, "}}")?)
    }
}
