//! A difference as text and as JSON.

use std::io::Write;

use serde_json::{Value, json};

use super::comparison::Diff;
use super::parting::{Parting, Scene};
use super::side::Track;
use super::tally::CountDifference;
use crate::error::Result;
use crate::recording::{Phase, Record};
use crate::report::export::jsonl::Line;
use crate::report::owner::Owner;
use crate::report::render::columns::Align::*;
use crate::report::render::{columns, json, table};
use crate::text::{self, printable};

const SIDES: [&str; 2] = ["A", "B"];
const MAX_EXAMPLES: usize = 3;

impl Parting {
    fn name(&self) -> String {
        let records = self.sides.iter().rev().flat_map(|side| side.record.iter().chain(side.before.last()));
        match (&self.track, records.map(Owner::name).next()) {
            (Track::Vcpu(vcpu), _) => format!("vCPU {vcpu}"),
            (Track::Task(name, _), latest) => latest.unwrap_or(name.clone()),
        }
    }

    /// The side whose calls to show. They differ only by what is not compared, or after one side has left a call.
    fn fuller(&self) -> &Scene {
        let [a, b] = &self.sides;
        if a.calls.len() > b.calls.len() || b.record.is_none() && a.calls.len() == b.calls.len() { a } else { b }
    }

    fn write(&self, width: Option<usize>, out: &mut dyn Write) -> Result<()> {
        let mut line = |indent: usize, text: &str| {
            columns::wrap(&format!("{:indent$}{}", "", printable(text)), width, indent + 6, out)
        };
        let (equal, scene) = (text::count(self.equal, "equal record"), self.fuller());
        line(
            0,
            &format!("{} parts after {equal}{}", self.name(), if scene.calls.is_empty() { ":" } else { ", within:" }),
        )?;
        for (depth, call) in scene.calls.iter().enumerate() {
            line(
                4 + 2 * depth.min(16),
                &format!("{}({})", table::function(call), Vec::from_iter(table::values(call)).join(", ")),
            )?;
        }
        scene.before.iter().try_for_each(|record| line(2, &format!("= {}", describe(record))))?;
        for (side, Scene { record, .. }) in SIDES.iter().zip(&self.sides) {
            line(2, &format!("{side} {}", record.as_ref().map_or("has no more".into(), describe)))?;
            record
                .iter()
                .flat_map(Record::stack)
                .try_for_each(|frame| line(8, &format!("at {}", table::frame(frame))))?;
        }
        let names = Vec::from_iter(self.values().iter().map(|name| format!("`{name}`")));
        if names.is_empty() { Ok(()) } else { line(2, &format!("They differ in {}.", names.join(", "))) }
    }

    fn to_json(&self) -> Value {
        let all = |records: &[Record]| Value::from_iter(records.iter().map(|it| json!(Line(it))));
        let [a, b] = self.sides.each_ref().map(|side| side.record.as_ref().map(Line));
        let scene = self.fuller();
        json!({
            "track": self.name(), "equal_records": self.equal, "calls": all(&scene.calls), "before": all(&scene.before),
            "a": a, "b": b, "values": self.values(),
        })
    }
}

fn describe(record: &Record) -> String {
    let is_call = matches!(record.phase(), Phase::Enter | Phase::Return);
    let values = String::from_iter(table::values(record).map(|value| format!(" {value}")));
    let source = match record.caller().filter(|_| is_call) {
        Some(caller) => {
            caller.file.zip(caller.line).map(|(file, line)| format!("from {}:{line}, ", text::file_name(file)))
        }
        None => record.file().zip(record.line()).map(|(file, line)| format!("{}:{line}, ", text::file_name(file))),
    };
    let position = if is_call { table::function(record) } else { table::position(record) };
    format!("{} {position}{values}  ({}seq {})", record.phase(), source.unwrap_or_default(), record.seq())
}

fn examples(values: &[String]) -> String {
    values[..values.len().min(MAX_EXAMPLES)].join(", ") + if values.len() > MAX_EXAMPLES { ", …" } else { "" }
}

impl Diff<'_> {
    /// The differences in counts of blocks, or of all else.
    fn counts_of(&self, are_blocks: bool) -> Vec<&CountDifference> {
        self.counts.iter().filter(|it| (it.phase == Phase::Block) == are_blocks).collect()
    }

    /// Writes at most `limit` partings, and as many rows of each table.
    pub fn write_text(&self, limit: usize, width: Option<usize>, out: &mut dyn Write) -> Result<()> {
        if self.is_empty() {
            return Ok(writeln!(out, "No difference in {}.", text::count(self.records[0], "record"))?);
        }
        for (index, side) in SIDES.iter().enumerate() {
            let ending = self.endings.as_ref().map(|endings| format!(" {}.", endings[index])).unwrap_or_default();
            let records = text::count(self.records[index], "record");
            writeln!(
                out,
                "{side} is {}, with {records}.{}",
                printable(&self.recordings[index].name),
                printable(&ending)
            )?;
        }
        let more = |count: usize, out: &mut dyn Write| match count.saturating_sub(limit) {
            0 => Ok(()),
            more => writeln!(out, "and {more} more; --limit shows them"),
        };
        for parting in self.partings.iter().take(limit) {
            writeln!(out)?;
            parting.write(width, out)?;
        }
        more(self.partings.len(), out)?;
        if self.more_partings > 0 {
            writeln!(
                out,
                "{} that begin later differ too; --task chooses them",
                text::count(self.more_partings as u64, "task")
            )?;
        }
        for (title, counts) in [("HITS", self.counts_of(false)), ("BLOCK", self.counts_of(true))] {
            if !counts.is_empty() {
                let row = |it: &&CountDifference| {
                    let phase = if it.phase == Phase::Block { "" } else { it.phase.name() };
                    [it.label.clone(), phase.into(), it.counts[0].to_string(), it.counts[1].to_string()]
                };
                writeln!(out)?;
                columns::write(
                    [(title, Left), ("PHASE", Left), ("A", Right), ("B", Right)],
                    counts.iter().take(limit).map(row),
                    width,
                    out,
                )?;
                more(counts.len(), out)?;
            }
        }
        if !self.values.is_empty() {
            let rows = self.values.iter().take(limit);
            let rows = rows.map(|it| {
                [
                    it.label.clone(),
                    it.phase.to_string(),
                    it.name.clone(),
                    examples(&it.examples[0]),
                    examples(&it.examples[1]),
                ]
            });
            writeln!(out)?;
            columns::write(
                ["VALUES", "PHASE", "NAME", "MORE IN A", "MORE IN B"].map(|it| (it, Left)),
                rows,
                width,
                out,
            )?;
            more(self.values.len(), out)?;
        }
        Ok(())
    }

    pub fn write_json(&self, limit: usize, out: &mut dyn Write) -> Result<()> {
        let counts = |are_blocks| {
            let counts = self.counts_of(are_blocks).into_iter().take(limit);
            Value::from_iter(counts.map(|it| json!({"function": it.function, "at": it.label, "phase": it.phase.name(), "a": it.counts[0], "b": it.counts[1]})))
        };
        let values = self.values.iter().take(limit).map(|it| {
            json!({"function": it.function, "at": it.label, "phase": it.phase.name(), "name": it.name, "a": it.examples[0], "b": it.examples[1]})
        });
        let object = json!({
            "differ": !self.is_empty(),
            "records": {"a": self.records[0], "b": self.records[1]},
            "end": self.endings.as_ref().map(|[a, b]| json!({"a": a, "b": b})),
            "partings": Value::from_iter(self.partings.iter().take(limit).map(Parting::to_json)),
            "more_partings": self.more_partings + self.partings.len().saturating_sub(limit),
            "counts": counts(false),
            "blocks": counts(true),
            "values": Value::from_iter(values),
        });
        json::write_line(out, &object)
    }
}
