//! Statistics as tables and as JSON.

use std::cmp::Reverse;
use std::io::Write;

use rustc_hash::FxHashMap;
use serde_json::json;

use super::histogram::integer;
use super::{CallStats, Histogram, Stats};
use crate::error::Result;
use crate::report::render::columns;
use crate::report::render::columns::Align::{self, *};
use crate::report::render::json::{self, Shown};
use crate::report::render::table;
use crate::report::times::{DOUBT, is_in_doubt, show_net};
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

    fn calls(&mut self, title: &str, calls: Vec<(String, &CallStats)>, is_gross: bool) -> Result<()> {
        let rows = calls.into_iter().map(|(name, it)| {
            let gross = [it.total_ns, it.self_ns, it.min_ns, it.p50_ns, it.p90_ns, it.p99_ns, it.max_ns];
            let net = [
                it.net_total_ns,
                it.net_self_ns,
                it.net_min_ns,
                it.net_p50_ns,
                it.net_p90_ns,
                it.net_p99_ns,
                it.net_max_ns,
            ];
            let mut times = if is_gross { gross } else { net }.map(units::duration);
            if it.returned == 0 {
                times.fill("-".into());
            } else if !is_gross {
                (times[0], times[1]) = (show_net(net[0], it.margin_ns), show_net(net[1], it.self_margin_ns));
            }
            let [total, own, min, p50, p90, p99, max] = times;
            [name, it.count.to_string(), total, own, min, p50, p90, p99, max, share(it.overhead_ns, it.total_ns)]
        });
        let total = if is_gross { "TOTAL" } else { "NET" };
        let mut headings =
            [title, "CALLS", total, "SELF", "MIN", "P50", "P90", "P99", "MAX", "TRACER"].map(|name| (name, Right));
        headings[0].1 = Left;
        self.write(headings, rows)
    }
}

fn share(part: u64, whole: u64) -> String {
    if whole == 0 { "-".into() } else { format!("{:.0}%", part as f64 * 100.0 / whole as f64) }
}

impl Stats {
    pub(crate) fn is_empty(&self) -> bool {
        self.functions.is_empty() && self.sites.is_empty() && self.samples.is_empty()
    }

    /// Writes at most `limit` rows of each table. Times are net of the tracer unless they are to be gross.
    pub(crate) fn write_tables(
        &self,
        limit: usize,
        width: Option<usize>,
        is_gross: bool,
        out: &mut dyn Write,
    ) -> Result<()> {
        let mut tables = Tables { out, limit, width, is_first: true };
        let mut functions = Vec::from_iter(self.functions.iter().map(|(name, calls)| (name.clone(), calls)));
        let mut edges = Vec::from_iter(self.edges.iter().map(|(from, to, calls)| (format!("{from} > {to}"), calls)));
        if !is_gross {
            functions.sort_by_key(|(_, calls)| Reverse(calls.net_self_ns));
            edges.sort_by_key(|(_, calls)| Reverse(calls.net_total_ns));
        }
        let mut shown = functions.iter().take(limit).chain(edges.iter().take(limit));
        let has_doubt = shown.any(|(_, it)| {
            is_in_doubt(it.net_total_ns, it.margin_ns) || is_in_doubt(it.net_self_ns, it.self_margin_ns)
        });
        tables.calls("FUNCTION", functions, is_gross)?;
        tables.calls("CALLER > CALLEE", edges, is_gross)?;
        if is_gross && !self.functions.is_empty() {
            writeln!(tables.out, "\nTRACER is the share of TOTAL that guestflow itself took.")?;
        } else if !self.functions.is_empty() {
            writeln!(tables.out, "\nTRACER is guestflow's own share of the calls' time. Only --gross includes it.")?;
            if has_doubt {
                columns::wrap(&format!("Where a time has a `?`, {DOUBT}."), width, 0, tables.out)?;
            }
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
        self.write_samples(&mut tables)?;
        if tables.is_first {
            writeln!(tables.out, "There are no calls, hits or samples.")?;
        }
        Ok(())
    }

    fn write_samples(&self, tables: &mut Tables<'_>) -> Result<()> {
        let all = self.samples.iter().map(|(_, count)| count).sum();
        let own = FxHashMap::from_iter(self.samples.iter().map(|(name, count)| (name, *count)));
        let functions =
            self.inclusive_samples.iter().map(|(name, count)| (name, own.get(name).copied().unwrap_or(0), *count));
        let mut functions = Vec::from_iter(functions);
        functions.sort_by_key(|(_, own, _)| Reverse(*own));
        let functions = functions
            .into_iter()
            .map(|(name, own, inclusive)| [name.clone(), own.to_string(), share(own, all), share(inclusive, all)]);
        tables.write([("FUNCTION", Left), ("SAMPLES", Right), ("SHARE", Right), ("WITH CALLEES", Right)], functions)?;
        let edges = self
            .sampled_callers
            .iter()
            .map(|(from, to, count)| [format!("{from} > {to}"), count.to_string(), share(*count, all)]);
        tables.write([("CALLER > CALLEE", Left), ("SAMPLES", Right), ("SHARE", Right)], edges)?;
        let lines = self.sampled_lines.iter().map(|it| {
            [
                format!("{}:{}", text::file_name(&it.file), it.line),
                it.function.clone(),
                it.count.to_string(),
                share(it.count, all),
            ]
        });
        tables.write([("LINE", Left), ("FUNCTION", Left), ("SAMPLES", Right), ("SHARE", Right)], lines)
    }

    pub(crate) fn write_json(&self, histogram: &Histogram, limit: usize, out: &mut dyn Write) -> Result<()> {
        let functions = self.functions.iter().map(|(name, calls)| with_calls(json!({"name": name}), calls));
        let edges = self.edges.iter().map(|(from, to, calls)| with_calls(json!({"caller": from, "callee": to}), calls));
        let sites = self.sites.iter().map(|(probe, site)| {
            json!({"probe": probe, "addr": Shown(site.addr), "symbol": site.symbol, "phase": site.phase.name(), "count": site.hits})
        });
        let sampled = |(name, count): &(String, u64)| json!({"function": name, "count": count});
        let callers =
            self.sampled_callers.iter().map(|(from, to, count)| json!({"caller": from, "callee": to, "count": count}));
        let lines = self
            .sampled_lines
            .iter()
            .map(|it| json!({"file": it.file, "line": it.line, "function": it.function, "count": it.count}));
        let values = histogram.counts.iter().map(|(value, count)| json!({"value": Shown(value), "count": count}));
        let object = json!({
            "functions": functions.take(limit).collect::<Vec<_>>(),
            "edges": edges.take(limit).collect::<Vec<_>>(),
            "sites": sites.take(limit).collect::<Vec<_>>(),
            "samples": self.samples.iter().map(sampled).take(limit).collect::<Vec<_>>(),
            "histogram": values.take(limit).collect::<Vec<_>>(),
            "histogram_other": histogram.other,
            "inclusive_samples": self.inclusive_samples.iter().map(sampled).take(limit).collect::<Vec<_>>(),
            "sampled_callers": callers.take(limit).collect::<Vec<_>>(),
            "sampled_lines": lines.take(limit).collect::<Vec<_>>(),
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
        "net_total_ns": calls.net_total_ns,
        "net_self_ns": calls.net_self_ns,
        "margin_ns": calls.margin_ns,
        "self_margin_ns": calls.self_margin_ns,
        "net_min_ns": calls.net_min_ns,
        "net_max_ns": calls.net_max_ns,
        "net_p50_ns": calls.net_p50_ns,
        "net_p90_ns": calls.net_p90_ns,
        "net_p99_ns": calls.net_p99_ns,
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
