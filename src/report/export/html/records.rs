//! The page's records, in parts. Each part has a pool of what its rows share.

use rustc_hash::FxHashMap;
use serde_json::{Value as Json, json};

use super::parts::{Parts, exact};
use super::sources::SourceFiles;
use super::values;
use super::vocabulary::Vocabulary;
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::fields::Decoded;
use crate::recording::{
    Catalog, Cursor, Entry, FieldId, Phase, PlaceId, ProbeId, Record, Recording, Site, SiteId, StackId, Task,
};
use crate::report::filter::Matcher;
use crate::report::render::table;
use crate::value::Value;

/// What a browser holds in about a gigabyte.
const MAX_RECORDS: usize = 1_000_000;
const MAX_BYTES: usize = 192 << 20;
/// The first part fills a screen, and is quick to reach.
const FIRST_ROWS: usize = 200;
const PART_ROWS: usize = 20_000;
const PART_BYTES: usize = 1 << 20;

#[derive(PartialEq, Eq, Hash)]
enum Shared {
    Site(SiteId, VirtAddr, Option<PlaceId>),
    Context(Box<Context>),
    Stack(StackId, bool),
    Value(String),
}

/// What many rows have in common beside their site.
#[derive(PartialEq, Eq, Hash)]
struct Context {
    task: Option<(u32, u32, String)>,
    texts: [Option<String>; 2],
    correlation: Option<u64>,
    depth: Option<u32>,
    caller: Option<(VirtAddr, Option<PlaceId>)>,
    stack: Option<usize>,
    flags: [bool; 3],
}

struct Writer<'a> {
    catalog: &'a Catalog,
    vocabulary: &'a Vocabulary<'a>,
    sources: SourceFiles,
    /// A number for each probe, by which the page pairs records.
    probes: FxHashMap<ProbeId, usize>,
    pool: Vec<Json>,
    known: FxHashMap<Shared, usize>,
    rows: Vec<Vec<Json>>,
    bytes: usize,
}

/// Returns the seq of each record that the page holds.
pub(super) fn write(
    recording: &Recording,
    matcher: &Matcher<'_>,
    vocabulary: &Vocabulary<'_>,
    parts: &mut Parts<'_>,
) -> Result<Vec<u64>> {
    let (catalog, sources, (pool, known, rows)) =
        (&recording.catalog, SourceFiles::new(&recording.header), Default::default());
    let probes = recording.accounts().iter().map(|account| account.probe).zip(0..).collect();
    let mut writer = Writer { catalog, vocabulary, sources, probes, pool, known, rows, bytes: 0 };
    let (mut cursor, mut held, mut written) = (Cursor::new(recording), Vec::new(), 0);
    while held.len() < MAX_RECORDS
        && written < MAX_BYTES
        && let Some((entry, site)) = cursor.next(matcher)?
    {
        writer.add(entry, site);
        held.push(entry.seq);
        if held.len() == FIRST_ROWS || writer.rows.len() == PART_ROWS || writer.bytes > PART_BYTES {
            written += writer.flush(parts)?;
        }
    }
    writer.flush(parts).map(|_| held)
}

impl Writer<'_> {
    fn flush(&mut self, parts: &mut Parts<'_>) -> Result<usize> {
        self.known.clear();
        self.bytes = 0;
        parts.write("records", &(std::mem::take(&mut self.pool), std::mem::take(&mut self.rows)))
    }

    fn share(&mut self, key: Shared, describe: impl FnOnce(&Self) -> Json) -> usize {
        self.known.get(&key).copied().unwrap_or_else(|| {
            let json = describe(self);
            self.bytes += json.to_string().len();
            self.pool.push(json);
            *self.known.entry(key).or_insert(self.pool.len() - 1)
        })
    }

    /// A row is its seq, time, vCPU, site, context, id, parent, duration, overhead and margin, and then each capture and its value.
    fn add(&mut self, entry: &Entry, site: &Site) {
        let (catalog, row) = (self.catalog, &entry.row);
        let record = || Record::new(entry, site, catalog);
        let at = self.share(Shared::Site(row.site, row.addr, row.place), |writer| writer.site(&record(), site));
        let stack =
            row.stack().map(|id| self.share(Shared::Stack(id, row.stack_is_cut()), |writer| writer.stack(&record())));
        let context = Context {
            task: row.task().map(|Task { pid, tid, comm }| (*pid, *tid, comm.clone())),
            texts: [row.range(), row.error()].map(|text| text.map(String::from)),
            correlation: row.correlation(),
            depth: row.depth(),
            caller: row.caller(),
            stack,
            flags: [catalog.never_returned(row, site), catalog.tracing_stopped(row, site), row.stack_is_cut()],
        };
        let context = self.share(Shared::Context(context.into()), |writer| writer.context(&record(), stack));
        let mut cells = vec![exact(entry.seq), exact(entry.time_ns), row.vcpu.into(), at.into(), context.into()];
        let margin = row.margin_ns().filter(|_| site.phase == Phase::Return);
        cells.extend(
            [row.id(), row.parent(), row.duration_ns(), row.overhead_ns(), margin]
                .map(|it| it.map_or("".into(), exact)),
        );
        for (field, value) in &row.values {
            let Some(index) = self.vocabulary.indices.get(field).copied() else { continue };
            cells.extend([index.into(), self.value(*field, value, entry.time_ns)]);
        }
        self.rows.push(cells);
    }

    /// A plain unsigned number is itself. Any other value is below zero, and counts down through the pool.
    fn value(&mut self, field: FieldId, value: &Value, time_ns: u64) -> Json {
        let (catalog, layout) = (self.catalog, self.catalog.layouts.get(&field));
        let decoded = layout.and_then(|layout| layout.decode(value, &|addr| catalog.labels().at(addr, time_ns)));
        let key = match (value, &decoded) {
            (Value::Unsigned(number @ ..0x20_0000_0000_0000), None | Some(Decoded::Pointer(_, None))) => {
                return (*number).into();
            }
            _ => Shared::Value(format!("{:?} {value:?} {decoded:?}", layout.map(|_| field))),
        };
        (-1 - self.share(key, |_| values::to_json(value, layout.map(|it| &**it).zip(decoded))) as i64).into()
    }

    fn site(&self, record: &Record, site: &Site) -> Json {
        // A return has the place of its function's entry, whose line would pass for the one that returned.
        let source = self.source(record.file(), record.line()).filter(|_| site.phase != Phase::Return);
        json!({
            "probeNumber": self.probes.get(&site.probe), "probe": record.probe(), "module": record.module(), "phase": record.phase().name(),
            "addr": record.addr().to_string(), "symbol": record.symbol(), "function": record.function(), "where": table::position(record),
            "file": record.file(), "line": record.line(), "source": source,
        })
    }

    /// Each frame, and its line of source.
    fn stack(&self, record: &Record) -> Json {
        let frames = record.stack().map(|frame| json!([table::frame(frame), self.source(frame.file, frame.line)]));
        frames.chain(record.stack_is_cut().then(|| json!([table::STACK_CUT]))).collect()
    }

    fn source(&self, file: Option<&str>, line: Option<u32>) -> Option<String> {
        self.sources.line(file?, line?)
    }

    fn context(&self, record: &Record, stack: Option<usize>) -> Json {
        let (task, caller) = (record.task(), record.caller());
        let mut context = json!({
            "pid": task.map(|it| it.pid), "tid": task.map(|it| it.tid), "comm": task.map(|it| &it.comm), "task": task.map(ToString::to_string),
            "depth": record.depth(), "caller": caller.and_then(|it| it.function), "calledFrom": caller.map(table::frame),
            "source": caller.and_then(|it| self.source(it.file, it.line)),
            "range": record.range(), "correlation": record.correlation().map(|id| format!("{id:#x}")), "error": record.error(),
            "never_returned": record.never_returned(), "tracing_stopped": record.tracing_stopped(), "stack_cut": record.stack_is_cut(),
            "stack": stack,
        });
        context
            .as_object_mut()
            .into_iter()
            .for_each(|keys| keys.retain(|_, value| !value.is_null() && *value != false));
        context
    }
}
