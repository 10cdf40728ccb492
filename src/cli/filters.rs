//! The arguments of every command that reads records.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::print;
use crate::error::{Error, Result, bail};
use crate::recording::{Phase, Recording};
use crate::report::Filter;
use crate::units;

#[derive(clap::Args)]
pub(super) struct Input {
    /// The recording
    #[arg(value_name = "REC")]
    pub recording: PathBuf,
    #[command(flatten)]
    pub filters: Filters,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub(super) struct Filters {
    /// Record numbers: N, or an inclusive range A..B from which an end may be left out
    #[arg(long, value_name = "RANGE", value_parser = numbers)]
    seq: Vec<RangeInclusive<u64>>,
    /// Time since the guest started, such as 1.5ms..2s; a bare number is in nanoseconds
    #[arg(long, value_name = "RANGE", value_parser = times)]
    time: Vec<RangeInclusive<u64>>,
    /// Code: a function, a glob, symbol+offset, file:line, an address, or a range A..B of those
    #[arg(long, value_name = "RANGE")]
    addr: Vec<String>,
    /// vCPU numbers
    #[arg(long, value_name = "RANGE", value_parser = numbers)]
    vcpu: Vec<RangeInclusive<u64>>,
    /// Probe names, with * and ?
    #[arg(long, value_name = "GLOB")]
    probe: Vec<String>,
    /// before, after, enter, return, write, read, event, block, marker or sample
    #[arg(long)]
    phase: Vec<Phase>,
    /// A task of a Linux guest: its pid, its tid, or its name with * and ?
    #[arg(long, value_name = "TASK")]
    task: Vec<String>,
    /// An expression over fields, captured values and symbols, such as 'rdi > 4096 && vcpu == 1'
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    condition: Vec<String>,
    /// One matching filter is enough
    #[arg(long)]
    any: bool,
    /// Negate the combined result
    #[arg(long)]
    invert: bool,
}

impl From<Filters> for Filter {
    fn from(options: Filters) -> Self {
        let narrow = |vcpu: &u64| u32::try_from(*vcpu).unwrap_or(u32::MAX);
        let mut filter = options.seq.into_iter().fold(Self::new(), Self::seq);
        filter = options.time.into_iter().fold(filter, Self::time_ns);
        filter = options.addr.into_iter().fold(filter, Self::at);
        filter = options.vcpu.iter().map(|range| narrow(range.start())..=narrow(range.end())).fold(filter, Self::vcpu);
        filter = options.probe.into_iter().fold(filter, Self::probe);
        filter = options.phase.into_iter().fold(filter, Self::phase);
        filter = options.task.into_iter().fold(filter, Self::task);
        filter = options.condition.into_iter().fold(filter, Self::condition);
        filter = if options.any { filter.any() } else { filter };
        if options.invert { filter.invert() } else { filter }
    }
}

/// After a command has found little or nothing: says why if no record passes `filter`, and whether that is so.
pub(super) fn explain_if_unmatched(recording: &Recording, filter: &Filter) -> Result<bool> {
    let is_unmatched = !filter.is_empty() && recording.count(filter)? == 0;
    if is_unmatched {
        print::no_match(&recording.explain_no_match(filter)?);
    }
    Ok(is_unmatched)
}

fn range(text: &str, parse: impl Fn(&str) -> Result<u64>) -> Result<RangeInclusive<u64>> {
    let Some((first, last)) = text.split_once("..") else { return parse(text).map(|only| only..=only) };
    let end = |text: &str, open| if text.trim().is_empty() { Ok(open) } else { parse(text) };
    let range = end(first, 0)?..=end(last, u64::MAX)?;
    if range.is_empty() {
        bail!("the range is empty; put the lower end first");
    }
    Ok(range)
}

fn numbers(text: &str) -> Result<RangeInclusive<u64>> {
    let refusal = |end: &str| Error::new(format!("`{end}` is not a number; write 7, 7..9, 7.. or ..9"));
    range(text, |end| units::parse_number(end).ok_or_else(|| refusal(end)))
}

fn times(text: &str) -> Result<RangeInclusive<u64>> {
    range(text, |end| Ok(units::parse_duration(end, Duration::from_nanos(1))?.as_nanos() as u64))
}
