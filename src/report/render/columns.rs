//! Aligned columns of untrusted text.

use std::io::Write;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::error::Result;
use crate::text;

pub(in crate::report) const GAP: &str = "  ";
/// No name is cut shorter than this.
const NARROWEST: usize = 8;
/// A longer cell pushes its own line out instead of widening every line.
pub(in crate::report) const WIDEST: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Align {
    /// Text, which is cut short where there is no room.
    Left,
    /// Numbers, which never are.
    Right,
}

/// `text` in at most `width` columns, ending in `…` if it was longer.
pub(crate) fn shorten(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    format!("{}…", split_at_width(text, width.saturating_sub(1)).0)
}

/// The start of `text` that fits in `width` columns, and the rest.
pub(in crate::report) fn split_at_width(text: &str, width: usize) -> (&str, &str) {
    let mut used = 0;
    let overflow = text.char_indices().find(|(_, c)| {
        used += c.width().unwrap_or(0);
        used > width
    });
    text.split_at(overflow.map_or(text.len(), |(position, _)| position))
}

/// Writes `text` in lines of at most `width` columns, broken at spaces where it can be. Later lines get `indent`.
pub(crate) fn wrap(text: &str, width: Option<usize>, indent: usize, out: &mut dyn Write) -> Result<()> {
    let width = width.unwrap_or(usize::MAX).max(2 * NARROWEST);
    let (mut rest, mut margin) = (text, 0);
    loop {
        let (fitting, overflow) = split_at_width(rest, width - margin);
        let space = fitting.rfind(' ').filter(|space| !overflow.is_empty() && *space > fitting.len() / 2);
        let (line, more) = rest.split_at(space.unwrap_or(fitting.len()));
        writeln!(out, "{:margin$}{}", "", line.trim_end())?;
        (rest, margin) = (more.trim_start(), indent.min(width / 3 * 2));
        if rest.is_empty() {
            return Ok(());
        }
    }
}

/// `text` padded to `width` columns. Longer text is shortened only if it `must_fit`.
pub(in crate::report) fn cell(text: &str, width: usize, align: Align, must_fit: bool) -> String {
    let text = if must_fit { shorten(text, width) } else { text.into() };
    let padding = " ".repeat(width.saturating_sub(text.width()));
    if align == Align::Left { format!("{text}{padding}") } else { format!("{padding}{text}") }
}

/// Narrows the widest text columns until all of them fit in `room`, as far as that can be done.
pub(in crate::report) fn fit(widths: &mut [usize], aligns: &[Align], room: usize) {
    while widths.iter().map(|width| width + GAP.len()).sum::<usize>() > room.saturating_add(GAP.len()) {
        let texts =
            widths.iter_mut().zip(aligns).filter(|(width, align)| **align == Align::Left && **width > NARROWEST);
        let Some(widest) = texts.map(|(width, _)| width).max() else { break };
        *widest -= 1;
    }
}

/// Writes `rows` under their headings. An empty column is left out, and a first cell with no room gets its own line.
pub(crate) fn write<const N: usize>(
    columns: [(&str, Align); N],
    rows: impl IntoIterator<Item = [String; N]>,
    width: Option<usize>,
    out: &mut dyn Write,
) -> Result<()> {
    let lines = [columns.map(|(heading, _)| heading.to_owned())].into_iter().chain(rows);
    let mut lines: Vec<_> = lines.map(|line| line.map(|cell| text::printable(&cell).into_owned())).collect();
    let used: Vec<_> = (0..N).filter(|column| lines[1..].iter().any(|line| !line[*column].is_empty())).collect();
    let aligns: Vec<_> = used.iter().map(|column| columns[*column].1).collect();
    let widest = |column: &usize| lines.iter().map(|line| line[*column].width().min(WIDEST)).max().unwrap_or(0);
    let mut widths: Vec<_> = used.iter().map(widest).collect();
    fit(&mut widths, &aligns, width.unwrap_or(usize::MAX));
    for line in &mut lines {
        if width.is_some() && widths.first().is_some_and(|room| line[0].width() > *room) {
            wrap(&std::mem::take(&mut line[0]), width, GAP.len(), out)?;
        }
        let cells = used.iter().zip(&widths);
        let cells = cells.map(|(column, room)| cell(&line[*column], *room, columns[*column].1, width.is_some()));
        writeln!(out, "{}", cells.collect::<Vec<_>>().join(GAP).trim_end())?;
    }
    Ok(())
}
