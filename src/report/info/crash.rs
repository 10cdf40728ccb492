//! The report of a crashed guest.

use std::collections::VecDeque;
use std::io::Write;

use crate::addr::VirtAddr;
use crate::error::Result;
use crate::pt::{BranchTrace, Event, Kind, Seek};
use crate::recording::{Crash, Record, Recording};
use crate::report::Filter;
use crate::report::render::table;
use crate::text::{printable, printable_lines};

const LAST_RECORDS: usize = 10;
const LAST_BRANCHES: usize = 16;
/// How many items of the branch trace are searched for them.
const MAX_LOOK_BACK: usize = 100_000;

/// Writes nothing unless the guest crashed.
pub(crate) fn write(recording: &Recording, width: Option<usize>, out: &mut dyn Write) -> Result<()> {
    let Some(crash) = recording.end().and_then(|end| end.crash.as_ref()) else { return Ok(()) };
    writeln!(out, "The guest crashed: {}", printable_lines(&crash.cause))?;
    let symbol = crash.symbol.as_ref().map(|symbol| format!(" in {symbol}")).unwrap_or_default();
    let location = crash.location.as_ref().map(|location| format!(" ({location})")).unwrap_or_default();
    let addr = crash.known_addr().map(|addr| format!(" at {addr}")).unwrap_or_default();
    writeln!(out, "  on vCPU {}{addr}{}", crash.vcpu, printable(&(symbol + &location)))?;
    if let Some(advice) = &crash.advice {
        writeln!(out, "  {}", printable_lines(advice))?;
    }
    let register = |(name, value): &(String, u64)| format!("{name:>6} {value:016x}");
    let registers = crash.registers.chunks(3).map(|line| Vec::from_iter(line.iter().map(register)).join("  "));
    let branches = recording.branch_trace().map(|trace| last_branches(&trace, crash)).unwrap_or_default();
    for (title, lines) in [
        ("Registers", &registers.collect()),
        ("Code", &crash.disassembly),
        ("Stack", &crash.stack),
        ("Last branches", &branches),
    ] {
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

/// The last branches that the crashed vCPU took, and its last interrupts and errors, oldest first.
fn last_branches(trace: &BranchTrace<'_>, crash: &Crash) -> Vec<String> {
    let Some(mut cursor) = trace.stream(crash.vcpu).map(|stream| stream.cursor()) else { return Vec::new() };
    cursor.seek(Seek::End(0));
    let name = |addr: VirtAddr, symbol: Option<String>| symbol.unwrap_or_else(|| addr.to_string());
    // Where the item before leads, if that is known.
    let mut later = None;
    let lines = std::iter::from_fn(|| cursor.previous()).take(MAX_LOOK_BACK).filter_map(|item| match item.kind {
        Kind::Instruction(instruction) => {
            let here = name(item.addr, trace.symbol(&instruction));
            let (to, target) = later.replace((Some(item.addr), here.clone())).unwrap_or((None, "(not traced)".into()));
            let is_taken = instruction.is_branch() && to != Some(item.addr + instruction.bytes().len() as u64);
            is_taken.then(|| format!("{here:<24} -> {target:<24} {instruction}"))
        }
        Kind::Event(event @ (Event::Disabled | Event::Suspended | Event::Interrupt(_))) => {
            later = (event != Event::Disabled).then(|| (Some(item.addr), item.addr.to_string()));
            matches!(event, Event::Interrupt(_)).then(|| format!("{:<24} [{event}]", item.addr))
        }
        Kind::Event(_) => None,
        Kind::Error(problem) => {
            later = None;
            Some(format!("[error: {problem}]"))
        }
    });
    let mut lines = Vec::from_iter(lines.take(LAST_BRANCHES));
    lines.reverse();
    lines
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
