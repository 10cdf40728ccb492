//! A flame graph as SVG, without a script.

use std::io::Write;

use unicode_width::UnicodeWidthStr;

use crate::error::Result;
use crate::report::profile::{Frame, Profile, ROOT, Weight};
use crate::report::render::{columns, markup};
use crate::{text, units};

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const HEADING: f64 = 34.0;
const ROW: f64 = 18.0;
/// Of the 12-pixel monospace font.
const GLYPH_WIDTH: f64 = 7.3;
/// A frame with a smaller share of the whole is not drawn.
const LEAST_SHARE: f64 = 1e-4;
const LONGEST_NAME: usize = 300;

impl Weight {
    /// What the width of a frame stands for.
    pub(crate) fn meaning(self) -> &'static str {
        match self {
            Self::Samples => "samples",
            Self::Stacks => "records with a stack",
            Self::Calls => "time in traced calls, with guestflow's own",
            Self::Net => "net time in traced calls",
            Self::Hits => "records",
        }
    }

    fn show(self, amount: u64) -> String {
        match self {
            Self::Calls | Self::Net => units::duration(amount),
            Self::Samples => text::count(amount, "sample"),
            Self::Stacks | Self::Hits => text::count(amount, "record"),
        }
    }
}

impl Profile {
    /// The frames that are wide enough to see, each after its parent, and the weight to the left of each.
    fn visible(&self) -> Vec<(&Frame, u64)> {
        let (least, mut visible) = (self.frames[ROOT].total as f64 * LEAST_SHARE, Vec::new());
        let mut pending = vec![(ROOT, 0u64)];
        while let Some((index, mut left)) = pending.pop() {
            visible.push((&self.frames[index], left));
            for &child in &self.frames[index].children {
                let total = self.frames[child].total;
                pending.extend((total as f64 >= least).then_some((child, left)));
                left = left.saturating_add(total);
            }
        }
        visible
    }

    /// Draws the flame graph, with callers below their callees.
    pub fn write_svg(&self, out: &mut dyn Write) -> Result<()> {
        let (visible, all, weight) = (self.visible(), self.frames[ROOT].total, self.weight());
        let rows = visible.iter().map(|(frame, _)| frame.depth + 1).max().unwrap_or(1);
        let (height, scale) = (HEADING + f64::from(rows) * ROW + MARGIN, (WIDTH - 2.0 * MARGIN) / all.max(1) as f64);
        let is_whole = visible.len() == 1 + self.frames[1..].iter().filter(|frame| frame.total > 0).count();
        let narrow = if is_whole { "" } else { " Frames under 0.01% are not drawn." };
        let advice = if self.is_in_doubt {
            "guestflow's own cost is too large for that to mean anything."
        } else {
            "Point at a frame for its share."
        };
        writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">
<style>text{{font:12px 'DejaVu Sans Mono',Menlo,Consolas,monospace;fill:#1a1a1a}}g:hover rect{{stroke:#000}}</style>
<rect width="{WIDTH}" height="{height}" fill="white"/>
<text x="{MARGIN}" y="20">Width is {}: {} in all. {advice}{narrow}</text>"#,
            weight.meaning(),
            weight.show(all)
        )?;
        for (frame, left) in visible.into_iter().filter(|_| all > 0) {
            let name = columns::shorten(&text::printable(&self.names[frame.name]), LONGEST_NAME);
            let (x, width) = (MARGIN + left as f64 * scale, frame.total as f64 * scale);
            let y = HEADING + f64::from(rows - 1 - frame.depth) * ROW;
            let (amount, share) = (weight.show(frame.total), frame.total as f64 * 100.0 / all as f64);
            write!(out, "<g><title>{} ({amount}, {share:.1}%)</title>", markup::escape(&name))?;
            let fill = colour(&name);
            write!(out, r#"<rect x="{x:.2}" y="{y}" width="{width:.2}" height="17" rx="2" fill="{fill}"/>"#)?;
            let room = ((width - 6.0) / GLYPH_WIDTH) as usize;
            if room >= name.width().min(3) {
                let label = markup::escape(&columns::shorten(&name, room));
                write!(out, r#"<text x="{:.2}" y="{}">{label}</text>"#, x + 3.0, y + 13.0)?;
            }
            writeln!(out, "</g>")?;
        }
        Ok(writeln!(out, "</svg>")?)
    }
}

/// A warm colour that a function keeps from graph to graph.
fn colour(name: &str) -> String {
    let [red, green, blue, _] = crc32fast::hash(name.as_bytes()).to_le_bytes();
    format!("#{:02x}{:02x}{:02x}", 240 + red % 16, 140 + green % 80, 70 + blue % 50)
}
