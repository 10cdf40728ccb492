//! A Parquet file: the run, the fixed columns, then a typed column for each name that a record captured.

mod column;

use std::collections::BTreeMap;
use std::io::{self, Write};

use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use rustc_hash::{FxHashMap, FxHashSet};

use self::column::Column;
use self::column::Kind::{self, *};
use super::jsonl;
use crate::error::{Result, bail};
use crate::recording::{Cursor, Record, Recording};
use crate::report::Filter;
use crate::report::filter::Matcher;
use crate::report::render::table;
use crate::value::Value;

/// About how much memory a row group takes while it is gathered.
const GROUP_BYTES: usize = 32 << 20;
/// What even a null takes until then.
const LEVEL_BYTES: usize = 4;
const MAX_CAPTURED: usize = 2000;

type Cell = fn(&Record) -> Option<Value>;

const FIELDS: &[(&str, Kind, Cell)] = &[
    ("seq", Signed, |record| Some(record.seq().into())),
    ("time_ns", Signed, |record| Some(record.time_ns().into())),
    ("vcpu", Signed, |record| number(record.vcpu())),
    ("pid", Signed, |record| number(record.task()?.pid)),
    ("tid", Signed, |record| number(record.task()?.tid)),
    ("comm", Text, |record| Some(record.task()?.comm.as_str().into())),
    ("module", Text, |record| Some(record.module().into())),
    ("probe", Text, |record| Some(record.probe().into())),
    ("phase", Text, |record| Some(record.phase().name().into())),
    ("addr", Unsigned, |record| Some(record.addr().0.into())),
    ("symbol", Text, |record| Some(record.symbol()?.into())),
    ("function", Text, |record| Some(record.function()?.into())),
    ("file", Text, |record| Some(record.file()?.into())),
    ("line", Signed, |record| number(record.line()?)),
    ("id", Signed, |record| Some(record.id()?.into())),
    ("parent", Signed, |record| Some(record.parent()?.into())),
    ("depth", Signed, |record| number(record.depth()?)),
    ("caller", Text, |record| Some(table::symbol(record.caller()?).into())),
    ("duration_ns", Signed, |record| Some(record.duration_ns()?.into())),
    ("overhead_ns", Signed, |record| Some(record.overhead_ns()?.into())),
    ("never_returned", Flag, |record| number(record.never_returned().into())),
    ("range", Text, |record| Some(record.range()?.into())),
    ("correlation", Unsigned, |record| Some(record.correlation()?.into())),
    ("error", Text, |record| Some(record.error()?.into())),
    ("tracing_stopped", Flag, |record| number(record.tracing_stopped().into())),
    ("stack_cut", Flag, |record| number(record.stack_is_cut().into())),
];

fn number(number: u32) -> Option<Value> {
    Some(Value::Unsigned(number.into()))
}

/// Returns how many records it wrote.
pub(super) fn write(recording: &Recording, filter: &Filter, out: &mut dyn Write) -> Result<u64> {
    let started = Value::Unsigned(recording.header.started_unix_ns / 1000);
    let run = [("run_id", Text, recording.run_id().into()), ("run_started", Time, started)];
    let fixed = run.iter().map(|(name, kind, _)| (*name, *kind)).chain(FIELDS.iter().map(|it| (it.0, it.1)));
    let fixed = Vec::from_iter(fixed.chain([("stack", Texts), ("faults", Texts)]));
    let (stack, faults) = (fixed.len() - 2, fixed.len() - 1);
    let mut columns = Vec::from_iter(fixed.iter().map(|(name, kind)| Column::new((*name).into(), *kind)));

    // Query engines ignore the case of names.
    let mut taken = FxHashSet::from_iter(fixed.iter().map(|(name, _)| (*name).to_owned()));
    let mut captured = FxHashMap::default();
    for (name, kind) in captured_kinds(recording, filter)? {
        let mut heading = name.to_owned();
        while heading.is_empty() || !taken.insert(heading.to_lowercase()) {
            heading.insert_str(0, "values.");
        }
        captured.insert(name, columns.len());
        columns.push(Column::new(heading, kind));
    }
    let fields = recording.catalog.has_fields().then(|| {
        columns.push(Column::new(if taken.contains("fields") { "record.fields" } else { "fields" }.into(), Text));
        columns.len() - 1
    });

    let mut table = Table::new(columns)?;
    let (mut count, mut bytes) = (0, 0);
    for record in recording.records(filter)? {
        let (record, row) = (record?, table.rows);
        let mut put = |column: usize, value: &Value| bytes += table.columns[column].put(row, value);
        run.iter().enumerate().for_each(|(column, (.., value))| put(column, value));
        for (column, (.., cell)) in (run.len()..).zip(FIELDS) {
            cell(&record).inspect(|value| put(column, value));
        }
        record.stack().for_each(|frame| put(stack, &table::symbol(frame).into()));
        if let Some((column, text)) = fields.and_then(|column| Some((column, jsonl::fields_text(&record)?))) {
            put(column, &text.into());
        }
        for argument in record.arguments() {
            match (argument.value, captured.get(argument.name)) {
                (Value::Fault(fault), _) => put(faults, &format!("{}: {fault}", argument.name).into()),
                (value, column) => _ = column.inspect(|column| put(**column, value)),
            }
        }
        (table.rows, count, bytes) = (row + 1, count + 1, bytes + LEVEL_BYTES * table.columns.len());
        if bytes > GROUP_BYTES {
            table.end_group()?;
            out.write_all(&std::mem::take(table.file.inner_mut()))?;
            bytes = 0;
        }
    }
    table.end_group()?;
    out.write_all(&table.file.into_inner().map_err(io::Error::from)?)?;
    Ok(count)
}

/// Each name that has a value in a record that passes, with the kind that holds all its values, in order of capture.
fn captured_kinds<'a>(recording: &'a Recording, filter: &Filter) -> Result<Vec<(&'a str, Kind)>> {
    let (matcher, mut cursor, mut kinds) = (Matcher::new(recording, filter)?, Cursor::new(recording), BTreeMap::new());
    while let Some((entry, _)) = cursor.next(&matcher)? {
        for (field, kind) in entry.row.values.iter().filter_map(|(field, value)| Some((*field, Kind::of(value)?))) {
            kinds.entry(field).and_modify(|known: &mut Kind| *known = known.join(kind)).or_insert(kind);
        }
    }
    let (mut named, mut index) = (Vec::<(&str, Kind)>::new(), FxHashMap::default());
    for (field, kind) in kinds.into_iter().filter_map(|(id, kind)| Some((recording.catalog.fields.get(&id)?, kind))) {
        let at = *index.entry(&field.name).or_insert(named.len());
        match named.get_mut(at) {
            Some((_, known)) => *known = known.join(kind),
            None => named.push((&field.name, kind)),
        }
    }
    let count = named.len();
    if count > MAX_CAPTURED {
        bail!("{count} captured names are past Parquet's limit of {MAX_CAPTURED} here; choose some with --probe");
    }
    Ok(named)
}

/// The writer wants a sink that it can send to another thread, so each row group passes through memory.
struct Table {
    file: SerializedFileWriter<Vec<u8>>,
    columns: Vec<Column>,
    rows: usize,
}

impl Table {
    fn new(columns: Vec<Column>) -> io::Result<Self> {
        let fields = columns.iter().map(Column::schema).collect::<Result<_, _>>()?;
        let schema = Type::group_type_builder("record").with_fields(fields).build()?;
        // An index of pages would stay in memory until the end.
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true);
        let file = SerializedFileWriter::new(Vec::new(), schema.into(), properties.build().into())?;
        Ok(Self { file, columns, rows: 0 })
    }

    fn end_group(&mut self) -> io::Result<()> {
        let rows @ 1.. = std::mem::take(&mut self.rows) else { return Ok(()) };
        let mut group = self.file.next_row_group()?;
        for column in &mut self.columns {
            group.next_column()?.map_or(Ok(()), |writer| column.flush(rows, writer))?;
        }
        Ok(group.close().map(drop)?)
    }
}
