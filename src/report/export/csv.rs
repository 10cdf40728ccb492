//! One row per record: the fixed columns, then one for each name that the recording's probes capture.

use std::collections::BTreeMap;
use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::jsonl;
use crate::error::{Error, Result};
use crate::recording::{Record, Recording};
use crate::report::render::table;
use crate::text;
use crate::value::Value;

type Cell = fn(&Record) -> Option<String>;

const COLUMNS: &[(&str, Cell)] = &[
    ("seq", |record| Some(record.seq().to_string())),
    ("time_ns", |record| Some(record.time_ns().to_string())),
    ("vcpu", |record| Some(record.vcpu().to_string())),
    ("module", |record| Some(escape(record.module()))),
    ("probe", |record| Some(escape(record.probe()))),
    ("phase", |record| Some(record.phase().name().into())),
    ("addr", |record| Some(record.addr().to_string())),
    ("symbol", |record| record.symbol().map(escape)),
    ("id", |record| Some(record.id()?.to_string())),
    ("parent", |record| Some(record.parent()?.to_string())),
    ("depth", |record| Some(record.depth()?.to_string())),
    ("caller", |record| Some(escape(&table::symbol(record.caller()?)))),
    ("duration_ns", |record| Some(record.duration_ns()?.to_string())),
    ("overhead_ns", |record| Some(record.overhead_ns()?.to_string())),
    ("never_returned", |record| record.never_returned().then(|| "true".into())),
    ("stack", |record| Some(escape(&record.stack().map(table::symbol).collect::<Vec<_>>().join(";")))),
    ("range", |record| record.range().map(escape)),
    ("correlation", |record| Some(format!("{:#x}", record.correlation()?))),
    ("error", |record| record.error().map(escape)),
    ("file", |record| record.file().map(escape)),
    ("line", |record| Some(record.line()?.to_string())),
];

/// They follow the captured values, since scripts may count columns up to those.
const LAST_COLUMNS: &[(&str, Cell)] = &[
    ("tracing_stopped", |record| record.tracing_stopped().then(|| "true".into())),
    ("stack_cut", |record| record.stack_is_cut().then(|| "true".into())),
];

/// They follow the others in a recording that has tasks.
const TASK_COLUMNS: &[(&str, Cell)] = &[
    ("pid", |record| Some(record.task()?.pid.to_string())),
    ("tid", |record| Some(record.task()?.tid.to_string())),
    ("comm", |record| Some(escape(&record.task()?.comm))),
];

/// Text that neither steers a terminal nor runs as a formula in a spreadsheet.
fn escape(text: &str) -> String {
    let text = text::printable_lines(text);
    let is_formula = text.starts_with('\t') || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text.into() }
}

/// Keeps a broken pipe recognisable.
fn cause(error: csv::Error) -> Error {
    match error.kind() {
        csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error).into(),
        _ => io::Error::from(error).into(),
    }
}

/// Returns how many records it wrote.
pub(crate) fn write(
    recording: &Recording,
    records: impl Iterator<Item = Result<Record>>,
    out: &mut dyn Write,
) -> Result<u64> {
    let columns = [COLUMNS, if recording.has_tasks() { TASK_COLUMNS } else { &[] }].concat();
    let mut cells: Vec<String> = columns.iter().map(|(name, _)| (*name).into()).collect();
    let mut captured = FxHashMap::default();
    for field in recording.catalog.fields.iter().collect::<BTreeMap<_, _>>().into_values() {
        captured.entry(field.name.as_str()).or_insert_with(|| {
            let is_taken = columns.iter().chain(LAST_COLUMNS).any(|(name, _)| *name == field.name);
            cells.push(if is_taken { format!("values.{}", field.name) } else { escape(&field.name) });
            cells.len() - 1
        });
    }
    let mut last = LAST_COLUMNS.to_vec();
    if recording.catalog.has_fields() {
        last.push((if captured.contains_key("fields") { "record.fields" } else { "fields" }, jsonl::fields_text));
    }
    let fixed = Vec::from_iter((0..).zip(&columns).chain((cells.len()..).zip(&last)));
    cells.extend(last.iter().map(|(name, _)| (*name).into()));
    let (mut writer, mut count) = (csv::Writer::from_writer(out), 0);
    writer.write_record(&cells).map_err(cause)?;
    for record in records {
        let record = record?;
        cells.fill(String::new());
        for (index, (_, get)) in &fixed {
            cells[*index] = get(&record).unwrap_or_default();
        }
        for argument in record.arguments() {
            cells[captured[argument.name]] = match argument.value {
                Value::Text(text) | Value::Enum(_, text) => escape(text),
                number => number.to_string(),
            };
        }
        writer.write_record(&cells).map_err(cause)?;
        count += 1;
    }
    writer.flush()?;
    Ok(count)
}
