//! A flow graph as a picture.

use std::io::Write;

use unicode_width::UnicodeWidthStr;

use super::layout::{self, Layout, Link};
use super::{Block, FlowGraph, LineKind};
use crate::error::{Result, bail};
use crate::report::render::markup::escape;
use crate::text;

const MAX_BLOCKS: usize = 5000;
/// Converters to PNG refuse a larger picture, so it asks to be shown smaller.
const MAX_PIXELS: f64 = 32_000.0;
/// Monospace glyphs are 0.6 of the 12-pixel font wide, or a little more.
const GLYPH_WIDTH: f64 = 7.3;
const LINE_HEIGHT: f64 = 15.0;
const PADDING: f64 = 7.0;
const MARGIN: f64 = 36.0;
/// A graph of more blocks than this lists its hottest.
const FEW_BLOCKS: usize = 12;
const HOTTEST: usize = 5;
const LEGEND: [&str; 2] =
    ["redder: more hits; white: never ran; heavy border: exit", "dashed: branch not taken; blue: leads back up"];

const STYLE: &str = "text{font:12px 'DejaVu Sans Mono',Menlo,Consolas,monospace;fill:#1a1a1a;white-space:pre}\
    .title{font-weight:bold}.source{fill:#14589c;font-style:italic}.idle text,.legend,.remark{fill:#777}\
    g rect{stroke:#444}.idle rect{stroke:#aaa}.exit rect{stroke-width:3}\
    .edge{fill:none;stroke:#333;stroke-width:1.4}.back{stroke:#1f6fd0}.falls{stroke-dasharray:5 3}.unused{opacity:.3}";

fn width(block: &Block) -> f64 {
    let heading = block.title.width() + 2 + block.hits_label().len();
    let columns = block.lines.iter().map(|line| line.text.width()).fold(heading, usize::max);
    columns as f64 * GLYPH_WIDTH + 2.0 * PADDING
}

fn height(block: &Block) -> f64 {
    (block.lines.len() + 1) as f64 * LINE_HEIGHT + 2.0 * PADDING
}

/// Those of the CSS classes that apply, joined.
fn classes(candidates: &[(bool, &str)]) -> String {
    candidates.iter().filter_map(|(applies, class)| applies.then_some(*class)).collect()
}

struct Picture<'a> {
    graph: &'a FlowGraph,
    layout: Layout,
    legend: Vec<String>,
    /// The top and bottom of each row.
    bands: Vec<(f64, f64)>,
    /// Where each link meets its upper and its lower node.
    ports: Vec<[f64; 2]>,
}

impl FlowGraph {
    /// Lays the graph out and writes it as SVG. A very large one is refused.
    pub fn write_svg(&self, out: &mut dyn Write) -> Result<()> {
        let widths: Vec<_> = self.blocks.iter().map(width).collect();
        let successors: Vec<_> = self.blocks.iter().map(|block| &block.successors[..]).collect();
        let count = self.blocks.len();
        let Some(layout) = (count <= MAX_BLOCKS).then(|| layout::arrange(&widths, &successors)).flatten() else {
            bail!("the {count} blocks of `{}` are too many or too tangled to draw; use --format dot", self.name);
        };
        let mut picture = Picture { graph: self, layout, legend: self.legend(), bands: Vec::new(), ports: Vec::new() };
        picture.spread_ports();
        picture.stack_rows();
        picture.write(out)
    }

    fn legend(&self) -> Vec<String> {
        let mut lines = Vec::from(LEGEND.map(String::from));
        lines.extend(
            (self.folded > 0).then(|| format!("left out: {} that never ran", text::count(self.folded as u64, "block"))),
        );
        let hottest = self.hottest_blocks(if self.blocks.len() > FEW_BLOCKS { HOTTEST } else { 0 }).into_iter();
        lines.extend(hottest.map(|(index, count, source)| {
            format!("hot: {} at {}, {source}", text::count(count, "hit"), self.blocks[index].start)
        }));
        lines
    }
}

impl Picture<'_> {
    /// Spreads the links along the top and bottom of each box, in the order of their other ends.
    fn spread_ports(&mut self) {
        let (nodes, links) = (&self.layout.nodes, &self.layout.links);
        let mut ports = vec![[0.0; 2]; links.len()];
        for side in 0..2 {
            let end = |(index, link): (usize, &Link)| (link.ends[side], nodes[link.ends[1 - side]].x, index);
            let mut ends = Vec::from_iter(links.iter().enumerate().map(end));
            ends.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
            for shared in ends.chunk_by(|a, b| a.0 == b.0) {
                for (position, (node, _, link)) in shared.iter().enumerate() {
                    let fraction = (position + 1) as f64 / (shared.len() + 1) as f64 - 0.5;
                    ports[*link][side] = nodes[*node].x + nodes[*node].width * fraction;
                }
            }
        }
        self.ports = ports;
    }

    /// Leaves more room below a row whose links travel far sideways.
    fn stack_rows(&mut self) {
        let mut gaps = vec![34.0f64; self.layout.rows.len()];
        for (link, [upper, lower]) in self.layout.links.iter().zip(&self.ports) {
            let gap = &mut gaps[self.layout.nodes[link.ends[0]].row];
            *gap = gap.max((34.0 + (upper - lower).abs() / 14.0).min(260.0));
        }
        let mut top = 5.0 + self.legend.len().max(3) as f64 * LINE_HEIGHT;
        for (row, gap) in self.layout.rows.iter().zip(gaps) {
            let blocks = row.iter().filter_map(|node| self.graph.blocks.get(*node));
            let bottom = top + blocks.map(height).fold(0.0, f64::max);
            self.bands.push((top, bottom));
            top = bottom + gap;
        }
    }

    fn write(&self, out: &mut dyn Write) -> Result<()> {
        let legend = self.legend.iter().map(|line| line.width() as f64 * GLYPH_WIDTH);
        let right = self.layout.nodes.iter().map(|node| node.x + node.width / 2.0).chain(legend).fold(0.0, f64::max);
        let bottom = self.bands.last().map_or(0.0, |band| band.1);
        let [width, height] = [right, bottom].map(|extent| (extent + 2.0 * MARGIN).ceil());
        let scale = (MAX_PIXELS / width.max(height)).min(1.0);
        let size = format!(r#"width="{:.0}" height="{:.0}""#, (width * scale).ceil(), (height * scale).ceil());
        let view = format!("-{MARGIN} -{MARGIN} {width} {height}");
        writeln!(out, r#"<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="{view}">"#)?;
        writeln!(out, "<title>{}</title>\n<style>{STYLE}</style>", escape(&self.graph.name))?;
        for (id, colour) in [("down", "#333"), ("up", "#1f6fd0")] {
            let shape =
                r#"markerWidth="9" markerHeight="8" refX="8" refY="4" orient="auto" markerUnits="userSpaceOnUse""#;
            writeln!(out, r#"<marker id="{id}" {shape}><path d="M0 0L9 4L0 8z" fill="{colour}"/></marker>"#)?;
        }
        writeln!(out, r#"<rect x="-{MARGIN}" y="-{MARGIN}" width="{width}" height="{height}" fill="white"/>"#)?;
        for (index, line) in self.legend.iter().enumerate() {
            writeln!(out, r#"<text class="legend" y="{}">{}</text>"#, index as f64 * LINE_HEIGHT, escape(line))?;
        }
        for ((link, ports), is_used) in self.layout.links.iter().zip(&self.ports).zip(self.used_links()) {
            self.write_link(link, *ports, is_used, out)?;
        }
        (0..self.graph.blocks.len()).try_for_each(|index| self.write_block(index, out))?;
        Ok(writeln!(out, "</svg>")?)
    }

    /// Whether each link may have been taken: some block that ran leads through it to another that did.
    fn used_links(&self) -> Vec<bool> {
        let (blocks, links) = (&self.graph.blocks, &self.layout.links);
        let mut reached: Vec<_> =
            (0..self.layout.nodes.len()).map(|node| blocks.get(node).is_some_and(|it| it.count != Some(0))).collect();
        // The links that are farthest from their target come first.
        let mut feeding: Vec<_> = links.iter().filter(|link| link.to >= blocks.len()).collect();
        feeding.sort_by_key(|link| self.layout.nodes[link.to].row.abs_diff(self.layout.nodes[link.edge.1].row));
        for link in feeding.into_iter().rev() {
            reached[link.to] |= reached[link.from];
        }
        links.iter().map(|link| reached[link.from] && blocks[link.edge.1].count != Some(0)).collect()
    }

    fn write_link(&self, link: &Link, [x1, x2]: [f64; 2], is_used: bool, out: &mut dyn Write) -> Result<()> {
        let ([upper, lower], blocks) = (link.ends, &self.graph.blocks);
        let ((top, y1), (y2, _)) = (self.bands[self.layout.nodes[upper].row], self.bands[self.layout.nodes[lower].row]);
        // A link starts at the bottom of a box, or runs through the row of a dummy node, and bends only between rows.
        let (start, middle) = (top + blocks.get(upper).map_or(0.0, height), (y1 + y2) / 2.0);
        let is_back = link.from == lower;
        // The curve ends early, upwards or downwards, so that an arrowhead lies on a straight piece.
        let (up_end, down_end) = (y1 + 8.0, y2 - 8.0);
        let path = if is_back {
            format!("M{x2:.0} {y2:.0}C{x2:.0} {middle:.0} {x1:.0} {middle:.0} {x1:.0} {up_end:.0}V{start:.0}")
        } else {
            format!("M{x1:.0} {start:.0}V{y1:.0}C{x1:.0} {middle:.0} {x2:.0} {middle:.0} {x2:.0} {down_end:.0}V{y2:.0}")
        };
        let falls = blocks.get(link.from).is_some_and(|block| block.falls_to == Some(link.edge.1));
        let class = classes(&[(is_back, " back"), (falls, " falls"), (!is_used, " unused")]);
        let arrow = match (link.to < blocks.len(), is_back) {
            (false, _) => "",
            (true, false) => r#" marker-end="url(#down)""#,
            (true, true) => r#" marker-end="url(#up)""#,
        };
        Ok(writeln!(out, r#"<path class="edge{class}" d="{path}"{arrow}/>"#)?)
    }

    fn write_block(&self, index: usize, out: &mut dyn Write) -> Result<()> {
        let (block, node) = (&self.graph.blocks[index], &self.layout.nodes[index]);
        let (left, top, width, height) = (node.x - node.width / 2.0, self.bands[node.row].0, node.width, height(block));
        let class = classes(&[(block.count == Some(0), " idle"), (block.exits, " exit")]);
        writeln!(out, r#"<g class="block{class}" transform="translate({left:.0} {top:.0})">"#)?;
        if block.successors.contains(&index) {
            let path = format!("M{width:.0} {:.0}h14V8h-14", height - 8.0);
            writeln!(out, r#"<path class="edge back" d="{path}" marker-end="url(#up)"/>"#)?;
        }
        writeln!(out, r#"<rect width="{width:.0}" height="{height}" rx="4" fill="{}"/>"#, self.graph.fill(block))?;
        let (baseline, right) = (PADDING + LINE_HEIGHT - 4.0, width - PADDING);
        writeln!(out, r#"<text class="title" x="{PADDING}" y="{baseline}">{}</text>"#, escape(&block.title))?;
        let hits = block.hits_label();
        writeln!(out, r#"<text class="title" x="{right:.0}" y="{baseline}" text-anchor="end">{hits}</text>"#)?;
        for (number, line) in block.lines.iter().enumerate() {
            let y = baseline + (number + 1) as f64 * LINE_HEIGHT;
            let class = match line.kind {
                LineKind::Code => "",
                LineKind::Source => r#" class="source""#,
                LineKind::Remark => r#" class="remark""#,
            };
            writeln!(out, r#"<text{class} x="{PADDING}" y="{y}">{}</text>"#, escape(&line.text))?;
        }
        Ok(writeln!(out, "</g>")?)
    }
}
