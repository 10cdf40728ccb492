//! Records as a table for people to read.

use std::io::Write;

use unicode_width::UnicodeWidthStr;

use super::columns::{self, Align, GAP};
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::fields::Decoded;
use crate::recording::{Phase, Record, StackFrame};
use crate::value::Value;
use crate::{text, units};

const HEADINGS: [&str; 6] = ["SEQ", "TIME", "VCPU", "PROBE", "PHASE", "WHERE"];
const ALIGNS: [Align; 6] = [Align::Right, Align::Right, Align::Right, Align::Left, Align::Left, Align::Left];
/// The columns are measured on this many records at a time, or on this many bytes of them, and never get narrower.
const PAGE_RECORDS: usize = 1000;
const PAGE_BYTES: usize = 4 << 20;
/// The columns that are kept free for values.
const VALUES_ROOM: usize = 18;
/// The indent of what does not fit beside its record.
const OVERFLOW_INDENT: usize = 8;

/// What stands for the outer frames that a cut stack lacks.
pub(in crate::report) const STACK_CUT: &str = "(stack cut)";

struct Line {
    cells: [String; 6],
    values: Vec<String>,
    stack: Vec<String>,
}

/// A table that may be written in instalments. Values wrap and are never cut; long names are.
pub(crate) struct Table {
    width: Option<usize>,
    /// What each column has needed so far.
    needed: [usize; 6],
    /// The headings, until they have been written.
    page: Vec<Line>,
}

/// Writes `records` as one table within `width` columns.
pub(crate) fn write(
    records: impl Iterator<Item = Result<Record>>,
    width: Option<usize>,
    out: &mut dyn Write,
) -> Result<()> {
    let mut table = Table::new(width);
    table.write(records, out)?;
    table.finish(out)
}

impl Table {
    pub fn new(width: Option<usize>) -> Self {
        let headings = Line { cells: HEADINGS.map(Into::into), values: vec!["VALUES".into()], stack: Vec::new() };
        Self { width, needed: [0; 6], page: vec![headings] }
    }

    pub fn write(&mut self, records: impl Iterator<Item = Result<Record>>, out: &mut dyn Write) -> Result<()> {
        let (mut records, mut bytes) = (records.peekable(), 0);
        while let Some(record) = records.next() {
            let line = Line::new(&record?);
            bytes += line.cells.iter().chain(&line.values).chain(&line.stack).map(String::len).sum::<usize>();
            self.page.push(line);
            if records.peek().is_none() || self.page.len() > PAGE_RECORDS || bytes > PAGE_BYTES {
                self.finish(out)?;
                bytes = 0;
            }
        }
        Ok(())
    }

    /// Writes the lines that wait, which are the headings if there was no record.
    pub fn finish(&mut self, out: &mut dyn Write) -> Result<()> {
        for (column, needed) in self.needed.iter_mut().enumerate() {
            let cells = self.page.iter().map(|line| line.cells[column].width().min(columns::WIDEST));
            *needed = cells.fold(*needed, usize::max);
        }
        let mut widths = self.needed;
        if let Some(width) = self.width {
            columns::fit(&mut widths, &ALIGNS, width.saturating_sub(VALUES_ROOM.max(width / 4) + GAP.len()));
        }
        self.page.drain(..).try_for_each(|line| line.write(widths, self.width, out))
    }
}

/// `name=value` for each captured value, safe for a terminal.
pub(in crate::report) fn values(record: &Record) -> impl Iterator<Item = String> {
    record.decoded_arguments().map(|(it, decoded)| format!("{}={}", text::printable(it.name), shown(it.value, decoded)))
}

/// A value by its fields, or with its symbol, if it has those.
pub(in crate::report) fn shown(value: &Value, decoded: Option<Decoded>) -> String {
    decoded.map_or_else(|| value.quoted(), |decoded| decoded.to_string())
}

/// The symbol, or the address where there is none.
pub(in crate::report) fn position(record: &Record) -> String {
    match record.symbol() {
        Some(symbol) => text::printable(symbol).into(),
        None => unnamed(record.phase(), record.addr()),
    }
}

/// The function, or the address where there is none.
pub(in crate::report) fn function(record: &Record) -> String {
    record.function().map_or_else(|| record.addr().to_string(), Into::into)
}

/// `heap.c:42`, with the whole path.
pub(in crate::report) fn source(record: &Record) -> Option<String> {
    Some(format!("{}:{}", record.file()?, record.line()?))
}

/// What stands for a place without a symbol. A marker from outside the guest has no address either.
pub(in crate::report) fn unnamed(phase: Phase, addr: VirtAddr) -> String {
    if phase == Phase::Marker && addr.0 == 0 { "(host)".into() } else { addr.to_string() }
}

/// A frame's symbol, or its address where there is none.
pub(in crate::report) fn symbol(frame: StackFrame) -> String {
    frame.symbol.map_or_else(|| frame.addr.to_string(), Into::into)
}

/// That with its source position.
pub(in crate::report) fn frame(frame: StackFrame) -> String {
    let source = frame.file.zip(frame.line).map(|(file, line)| format!(" {file}:{line}")).unwrap_or_default();
    text::printable(&format!("{}{source}{}", symbol(frame), if frame.inlined { " (inlined)" } else { "" })).into()
}

impl Line {
    fn new(record: &Record) -> Self {
        let task = record.task().map(|task| format!("[{}]", text::printable(&task.to_string())));
        let remarks = [
            record.duration_ns().map(|ns| format!("({})", units::duration(ns))),
            record.why_no_return().map(|why| format!("({why})")),
            record.range().map(|name| format!("(range {name:?})")),
            record.correlation().map(|id| format!("(correlation {id:#x})")),
            record.error().map(|message| format!("(error {message:?})")),
        ];
        let frames = record.stack().map(|it| format!("at {}", frame(it)));
        Self {
            cells: [
                record.seq().to_string(),
                units::seconds(record.time_ns(), 6),
                record.vcpu().to_string(),
                text::printable(record.probe()).into(),
                record.phase().to_string(),
                position(record),
            ],
            values: task.into_iter().chain(values(record)).chain(remarks.into_iter().flatten()).collect(),
            stack: frames.chain(record.stack_is_cut().then(|| STACK_CUT.into())).collect(),
        }
    }

    fn write(&self, widths: [usize; 6], width: Option<usize>, out: &mut dyn Write) -> Result<()> {
        let cells = self.cells.iter().zip(widths).zip(ALIGNS);
        let mut line: String =
            cells.map(|((text, room), align)| columns::cell(text, room, align, width.is_some()) + GAP).collect();
        let (width, start) = (width.unwrap_or(usize::MAX).max(2 * OVERFLOW_INDENT), line.width());
        let fits_beside = self.values.iter().all(|value| start + value.width() <= width);
        let indent = if fits_beside { start } else { OVERFLOW_INDENT };
        let mut used = start;
        for value in &self.values {
            let mut rest = value.as_str();
            if used + value.width() > width {
                // Only a value that no line can hold is split.
                loop {
                    writeln!(out, "{}", line.trim_end())?;
                    let (piece, more) = columns::split_at_width(rest, width - indent);
                    (line, used) = (" ".repeat(indent), indent);
                    if more.is_empty() {
                        break;
                    }
                    line += piece;
                    rest = more;
                }
            }
            line.extend([rest, " "]);
            used += rest.width() + 1;
        }
        writeln!(out, "{}", line.trim_end())?;
        for frame in &self.stack {
            writeln!(out, "{:OVERFLOW_INDENT$}{}", "", columns::shorten(frame, width - OVERFLOW_INDENT))?;
        }
        Ok(())
    }
}
