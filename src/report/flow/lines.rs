//! Rows as lines of a table, or of JSON.

use std::io::Write;

use serde_json::{Value, json};

use super::interleave::Row;
use crate::error::Result;
use crate::pt::tasks::Names;
use crate::pt::{BranchTrace, Item, Kind};
use crate::recording::{Record, Task};
use crate::report::jsonl;
use crate::report::render::json::{self, Shown};
use crate::report::render::table;
use crate::text::{self, printable};
use crate::units;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    Table,
    Jsonl,
}

pub(super) struct Printer<'a> {
    trace: &'a BranchTrace<'a>,
    names: &'a Names<'a>,
    style: Style,
    out: &'a mut dyn Write,
    /// The vCPU, file and line of the last instruction.
    position: Option<(u32, &'a str, u32)>,
    /// The vCPU and the task of the last item.
    task: Option<(u32, Task)>,
}

impl<'a> Printer<'a> {
    pub fn new(trace: &'a BranchTrace<'a>, names: &'a Names<'a>, style: Style, out: &'a mut dyn Write) -> Result<Self> {
        let mut printer = Self { trace, names, style, out, position: None, task: None };
        if style == Style::Table {
            let headings = format!("{:<18}  {:<24}  INSTRUCTION", "ADDR", "WHERE");
            printer.line(["ID", "TIME", "VCPU"].map(Into::into), &headings)?;
        }
        Ok(printer)
    }

    fn line(&mut self, [id, time, vcpu]: [String; 3], rest: &str) -> Result<()> {
        Ok(writeln!(self.out, "{id:>8}  {time:>11}  {vcpu:>4}  {}", printable(rest).trim_end())?)
    }

    pub fn print(&mut self, row: &Row) -> Result<()> {
        match (self.style, row) {
            (Style::Table, Row::Item(item)) => self.item_line(item),
            (Style::Table, Row::Record(record)) => {
                let values = String::from_iter(table::values(record).map(|value| format!(" {value}")));
                let text = format!("* record {}: {} {}{values}", record.seq(), record.probe(), record.phase());
                self.line([String::new(), units::seconds(record.time_ns(), 9), record.vcpu().to_string()], &text)
            }
            (Style::Jsonl, Row::Item(item)) => {
                json::write_line(self.out, &item_json(self.trace, item, self.names.task_of(item)))
            }
            (Style::Jsonl, Row::Record(record)) => json::write_line(self.out, &record_json(record)),
        }
    }

    fn item_line(&mut self, item: &Item) -> Result<()> {
        let task = self.names.task_of(item).map(|task| (item.vcpu, task));
        if let Some((_, new)) = task.as_ref().filter(|_| task != self.task) {
            self.line(Default::default(), &format!("; task {new}"))?;
        }
        self.task = task;
        let text = match &item.kind {
            Kind::Instruction(instruction) => {
                let source = self.trace.source(instruction);
                let position = source.map(|(file, line, _)| (item.vcpu, file, line));
                if std::mem::replace(&mut self.position, position) != position
                    && let Some((file, line, text)) = source
                {
                    let (file, text) = (text::file_name(file), text.unwrap_or_default().replace('\t', " "));
                    self.line(Default::default(), &format!("; {file}:{line}  {}", text.trim()))?;
                }
                let undone = if instruction.is_speculative() { "  (in a transaction)" } else { "" };
                let symbol = self.trace.symbol(instruction).unwrap_or_default();
                format!("{:<18}  {symbol:<24}  {instruction}{undone}", item.addr)
            }
            Kind::Event(event) => format!("{:<18}  [{event}]", item.addr),
            Kind::Error(problem) => format!("{:<18}  [error: {problem}]", item.addr),
        };
        self.line([item.id.to_string(), units::seconds(item.time_ns, 9), item.vcpu.to_string()], &text)
    }
}

fn item_json(trace: &BranchTrace<'_>, item: &Item, task: Option<Task>) -> Value {
    let mut row =
        json!({"kind": null, "id": item.id, "time_ns": item.time_ns, "vcpu": item.vcpu, "addr": Shown(item.addr)});
    match &item.kind {
        Kind::Instruction(instruction) => {
            row["kind"] = "instruction".into();
            row["symbol"] = trace.symbol(instruction).into();
            row["bytes"] = text::hex(instruction.bytes()).into();
            row["text"] = instruction.to_string().into();
            if let Some((file, line, _)) = trace.source(instruction) {
                (row["file"], row["line"]) = (file.into(), line.into());
            }
            if instruction.is_speculative() {
                row["speculative"] = true.into();
            }
        }
        Kind::Event(event) => (row["kind"], row["event"]) = ("event".into(), event.to_string().into()),
        Kind::Error(problem) => (row["kind"], row["error"]) = ("error".into(), problem.to_string().into()),
    }
    if let Some(task) = task {
        (row["pid"], row["tid"], row["comm"]) = (task.pid.into(), task.tid.into(), task.comm.into());
    }
    row
}

fn record_json(record: &Record) -> Value {
    let (time_ns, vcpu, addr, whole) = (record.time_ns(), record.vcpu(), Shown(record.addr()), jsonl::Line(record));
    json!({"kind": "event", "time_ns": time_ns, "vcpu": vcpu, "addr": addr, "event": "record", "record": whole})
}
