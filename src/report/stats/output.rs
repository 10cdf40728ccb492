//! Statistics as tables and as JSON.

use std::io::Write;

use serde_json::json;

use super::histogram::integer;
use super::{CallStats, Histogram, Stats};
use crate::error::Result;
use crate::report::render::columns;
use crate::report::render::columns::Align::{self, *};
use crate::report::render::json::{self, Shown};
use crate::report::render::table;
use crate::{text, units};

const BAR_WIDTH: usize = 30;

/// Writes tables one below the other.
struct Tables<'a> {
    out: &'a mut dyn Write,
    limit: usize,
    width: Option<usize>,
    is_first: bool,
}

impl Tables<'_> {
    fn write<const N: usize>(
        &mut self,
        headings: [(&str, Align); N],
        rows: impl ExactSizeIterator<Item = [String; N]>,
    ) -> Result<()> {
        let count = rows.len();
        if count == 0 {
            return Ok(());
        } else if !std::mem::take(&mut self.is_first) {
            writeln!(self.out)?;
        }
        columns::write(headings, rows.take(self.limit), self.width, self.out)?;
        if count > self.limit {
            writeln!(self.out, "and {} more; --limit shows them", count - self.limit)?;
        }
        Ok(())
    }

    fn calls<'a>(&mut self, title: &str, calls: impl ExactSizeIterator<Item = (String, &'a CallStats)>) -> Result<()> {
        let rows = calls.map(|(name, it)| {
            let times = [it.total_ns, it.self_ns, it.min_ns, it.p50_ns, it.p90_ns, it.p99_ns, it.max_ns];
            let [total, own, min, p50, p90, p99, max] =
                times.map(|ns| if it.returned > 0 { units::duration(ns) } else { "-".into() });
            [name, it.count.to_string(), total, own, min, p50, p90, p99, max, share(it.overhead_ns, it.total_ns)]
        });
        let mut headings =
            [title, "CALLS", "TOTAL", "SELF", "MIN", "P50", "P90", "P99", "MAX", "TRACER"].map(|name| (name, Right));
        headings[0].1 = Left;
        self.write(headings, rows)
    }
}

fn share(part: u64, whole: u64) -> String {
    if whole == 0 { "-".into() } else { format!("{:.0}%", part as f64 * 100.0 / whole as f64) }
}

impl Stats {
    /// Writes at most `limit` rows of each table.
    pub(crate) fn write_tables(&self, limit: usize, width: Option<usize>, out: &mut dyn Write) -> Result<()> {
        let mut tables = Tables { out, limit, width, is_first: true };
        tables.calls("FUNCTION", self.functions.iter().map(|(name, calls)| (name.clone(), calls)))?;
        let edges = self.edges.iter().map(|(from, to, calls)| (format!("{from} > {to}"), calls));
        tables.calls("CALLER > CALLEE", edges)?;
        if !self.functions.is_empty() {
            writeln!(tables.out, "\nTRACER is the share of TOTAL that guestflow itself took.")?;
        }
        for (name, calls) in self.functions.iter().take(limit) {
            let causes = [(calls.entry_only, "inlined, or probed once"), (calls.tracing_stopped, "tracing stopped")];
            for (count, why) in causes.into_iter().filter(|(count, _)| *count > 0) {
                let (name, all) = (text::printable(name), text::count(calls.count, "call"));
                writeln!(tables.out, "{name} has no duration for {count} of {all}: {why}.")?;
            }
        }
        let sites = self.sites.iter().map(|(probe, site)| {
            let place = site.symbol.clone().unwrap_or_else(|| table::unnamed(site.phase, site.addr));
            [place, probe.clone(), site.phase.to_string(), site.hits.to_string()]
        });
        tables.write([("SITE", Left), ("PROBE", Left), ("PHASE", Left), ("HITS", Right)], sites)?;
        let all = self.samples.iter().map(|(_, count)| count).sum();
        let samples = self.samples.iter().map(|(name, count)| [name.clone(), count.to_string(), share(*count, all)]);
        tables.write([("FUNCTION", Left), ("SAMPLES", Right), ("SHARE", Right)], samples)?;
        if tables.is_first {
            writeln!(tables.out, "There are no calls, hits or samples.")?;
        }
        Ok(())
    }

    pub(crate) fn write_json(&self, histogram: &Histogram, limit: usize, out: &mut dyn Write) -> Result<()> {
        let functions = self.functions.iter().map(|(name, calls)| with_calls(json!({"name": name}), calls));
        let edges = self.edges.iter().map(|(from, to, calls)| with_calls(json!({"caller": from, "callee": to}), calls));
        let sites = self.sites.iter().map(|(probe, site)| {
            json!({"probe": probe, "addr": Shown(site.addr), "symbol": site.symbol, "phase": site.phase.name(), "count": site.hits})
        });
        let samples = self.samples.iter().map(|(name, count)| json!({"function": name, "count": count}));
        let values = histogram.counts.iter().map(|(value, count)| json!({"value": Shown(value), "count": count}));
        let object = json!({
            "functions": functions.take(limit).collect::<Vec<_>>(),
            "edges": edges.take(limit).collect::<Vec<_>>(),
            "sites": sites.take(limit).collect::<Vec<_>>(),
            "samples": samples.take(limit).collect::<Vec<_>>(),
            "histogram": values.take(limit).collect::<Vec<_>>(),
            "histogram_other": histogram.other,
        });
        json::write_line(out, &object)
    }
}

fn with_calls(names: serde_json::Value, calls: &CallStats) -> serde_json::Value {
    let numbers = json!({
        "count": calls.count,
        "returned": calls.returned,
        "entry_only": calls.entry_only,
        "tracing_stopped": calls.tracing_stopped,
        "total_ns": calls.total_ns,
        "self_ns": calls.self_ns,
        "overhead_ns": calls.overhead_ns,
        "min_ns": calls.min_ns,
        "max_ns": calls.max_ns,
        "p50_ns": calls.p50_ns,
        "p90_ns": calls.p90_ns,
        "p99_ns": calls.p99_ns,
    });
    json::joined(names, numbers)
}

impl Histogram {
    /// Integers are in order, and in ranges if more than `limit` are different. Other values are by frequency.
    pub(crate) fn write_table(
        &self,
        title: &str,
        limit: usize,
        width: Option<usize>,
        out: &mut dyn Write,
    ) -> Result<()> {
        if self.counts.is_empty() {
            return Ok(writeln!(out, "No record has a value for `{}`.", text::printable(title))?);
        }
        let (mut integers, others): (Vec<_>, Vec<_>) =
            self.counts.iter().partition(|(value, _)| integer(value).is_some());
        integers.sort_by_key(|(value, _)| integer(value));
        let mut bars = Vec::new();
        if integers.len() > limit {
            bars.extend(self.magnitudes.iter().map(|(bits, count)| (magnitude(*bits), *count)));
            integers.clear();
        }
        let limit = limit.saturating_add(bars.len());
        bars.extend(integers.into_iter().chain(others).map(|(value, count)| (value.quoted(), *count)));
        let all = self.counts.iter().map(|(_, count)| count).sum::<u64>() + self.other;
        let unlisted = all.saturating_sub(bars.iter().map(|(_, count)| count).sum());
        bars.extend((unlisted > 0).then(|| ("(others)".into(), unlisted)));

        let longest = bars.iter().map(|(_, count)| *count).max().unwrap_or(1);
        let room = width.map_or(BAR_WIDTH, |width| BAR_WIDTH.min(width / 4)) as u128;
        let rows = bars.into_iter().map(|(label, count)| {
            let bar = "#".repeat((u128::from(count) * room).div_ceil(longest.into()) as usize);
            [label, count.to_string(), share(count, all), bar]
        });
        Tables { out, limit, width, is_first: true }
            .write([(title, Left), ("COUNT", Right), ("SHARE", Right), ("", Left)], rows)
    }
}

/// The integers with this signed number of bits.
fn magnitude(bits: i32) -> String {
    let (least, greatest) = (1u128 << bits.unsigned_abs() >> 1, (1u128 << bits.unsigned_abs()) - 1);
    match bits {
        -1..=1 => bits.to_string(),
        ..-1 => format!("-{greatest}..-{least}"),
        2..=32 => format!("{least}..{greatest}"),
        _ => format!("{least:#x}..{greatest:#x}"),
    }
}
