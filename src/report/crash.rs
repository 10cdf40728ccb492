//! The report of a crashed guest.

use std::collections::VecDeque;
use std::io::Write;

use super::{Filter, table};
use crate::error::Result;
use crate::recording::{Record, Recording};
use crate::text::{printable, printable_lines};

const LAST_RECORDS: usize = 10;

/// Writes nothing unless the guest crashed.
pub(crate) fn write(recording: &Recording, width: Option<usize>, out: &mut dyn Write) -> Result<()> {
    let Some(crash) = recording.end().and_then(|end| end.crash.as_ref()) else { return Ok(()) };
    writeln!(out, "The guest crashed: {}", printable_lines(&crash.cause))?;
    let symbol = crash.symbol.as_ref().map(|symbol| format!(" in {symbol}")).unwrap_or_default();
    let location = crash.location.as_ref().map(|location| format!(" ({location})")).unwrap_or_default();
    writeln!(out, "  on vCPU {} at {}{}", crash.vcpu, crash.addr, printable(&(symbol + &location)))?;
    if let Some(advice) = &crash.advice {
        writeln!(out, "  {}", printable_lines(advice))?;
    }
    let registers = crash
        .registers
        .chunks(3)
        .map(|line| line.iter().map(|(name, value)| format!("{name:>6} {value:016x}")).collect::<Vec<_>>().join("  "));
    for (title, lines) in [("Registers", &registers.collect()), ("Code", &crash.disassembly), ("Stack", &crash.stack)] {
        if !lines.is_empty() {
            writeln!(out, "\n{title}:")?;
            lines.iter().try_for_each(|line| writeln!(out, "  {}", printable(line)))?;
        }
    }
    let last = last_records(recording)?;
    if !last.is_empty() {
        writeln!(out, "\nLast records:")?;
        table::write(last.into_iter().map(Ok), width, out)?;
    }
    Ok(writeln!(out)?)
}

/// Looks ever further back, since eviction and exports leave gaps in seq.
fn last_records(recording: &Recording) -> Result<VecDeque<Record>> {
    let mut reach = LAST_RECORDS as u64;
    loop {
        let mut last = VecDeque::new();
        for record in recording.records(&Filter::new().seq(recording.last_seq.saturating_sub(reach)..))? {
            if last.len() == LAST_RECORDS {
                last.pop_front();
            }
            last.push_back(record?);
        }
        if last.len() == LAST_RECORDS || reach >= recording.last_seq {
            return Ok(last);
        }
        reach = reach.saturating_mul(16);
    }
}
