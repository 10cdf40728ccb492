//! One JSON object per record.

use std::io::Write;
use std::ops::Not;

use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::addr::VirtAddr;
use crate::error::Result;
use crate::fields::Decoded;
use crate::recording::{Record, StackFrame};
use crate::report::render::json::{self, Shown};
use crate::value::Value;

/// Returns how many records it wrote.
pub(crate) fn write(mut records: impl Iterator<Item = Result<Record>>, out: &mut dyn Write) -> Result<u64> {
    records.try_fold(0, |count, record| json::write_line(out, &Line(&record?)).map(|()| count + 1))
}

/// Serializes as the record's object.
pub(in crate::report) struct Line<'a>(pub &'a Record);

fn optional<M: SerializeMap>(map: &mut M, key: &str, value: Option<impl Serialize>) -> Result<(), M::Error> {
    value.map_or(Ok(()), |value| map.serialize_entry(key, &value))
}

impl Serialize for Line<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (record, mut map) = (self.0, serializer.serialize_map(None)?);
        map.serialize_entry("seq", &record.seq())?;
        map.serialize_entry("time_ns", &record.time_ns())?;
        map.serialize_entry("vcpu", &record.vcpu())?;
        if let Some(task) = record.task() {
            map.serialize_entry("pid", &task.pid)?;
            map.serialize_entry("tid", &task.tid)?;
            map.serialize_entry("comm", &task.comm)?;
        }
        map.serialize_entry("module", record.module())?;
        map.serialize_entry("probe", record.probe())?;
        map.serialize_entry("phase", record.phase().name())?;
        map.serialize_entry("addr", &Shown(record.addr()))?;
        map.serialize_entry("symbol", &record.symbol())?;
        map.serialize_entry("values", &Values(record))?;
        let decoded = decoded(record);
        optional(&mut map, "fields", fields(&decoded))?;
        optional(&mut map, "points_to", points_to(&decoded))?;
        optional(&mut map, "id", record.id())?;
        optional(&mut map, "parent", record.parent())?;
        optional(&mut map, "depth", record.depth())?;
        optional(&mut map, "caller", record.caller().map(|caller| Frame { file: None, line: None, ..caller.into() }))?;
        optional(&mut map, "duration_ns", record.duration_ns())?;
        optional(&mut map, "overhead_ns", record.overhead_ns())?;
        optional(&mut map, "never_returned", record.never_returned().then_some(true))?;
        optional(&mut map, "tracing_stopped", record.tracing_stopped().then_some(true))?;
        let stack: Vec<Frame> = record.stack().map(Into::into).collect();
        optional(&mut map, "stack", Some(stack).filter(|stack| !stack.is_empty()))?;
        optional(&mut map, "stack_cut", record.stack_is_cut().then_some(true))?;
        optional(&mut map, "range", record.range())?;
        optional(&mut map, "correlation", record.correlation().map(Value::Unsigned).map(Shown))?;
        optional(&mut map, "error", record.error())?;
        optional(&mut map, "file", record.file())?;
        optional(&mut map, "line", record.line())?;
        map.end()
    }
}

struct Values<'a>(&'a Record);

#[derive(serde::Serialize)]
struct Faulted {
    fault: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    addr: Option<Shown<VirtAddr>>,
}

impl Serialize for Values<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.arguments().map(|argument| (argument.name, Plain(argument.value))))
    }
}

struct Plain<'a>(&'a Value);

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Fault(fault) => {
                let addr = fault.addr.map(|addr| Shown(VirtAddr(addr)));
                Faulted { fault: fault.kind.to_string(), addr }.serialize(serializer)
            }
            value => Shown(value).serialize(serializer),
        }
    }
}

struct Nested<'a>(&'a Decoded);

impl Serialize for Nested<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Decoded::Value(value) => Plain(value).serialize(serializer),
            Decoded::Pointer(addr, _) => Plain(&Value::Unsigned(*addr)).serialize(serializer),
            Decoded::Struct(members) => serializer.collect_map(members.iter().map(|(name, it)| (name, Nested(it)))),
            Decoded::Array(elements) => serializer.collect_seq(elements.iter().map(Nested)),
        }
    }
}

/// Serializes as an object with these keys and values, in order.
struct Object<K, V>(Vec<(K, V)>);

impl<K: Serialize, V: Serialize> Serialize for Object<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<K, V> Object<K, V> {
    fn unless_empty(entries: Vec<(K, V)>) -> Option<Self> {
        (!entries.is_empty()).then_some(Self(entries))
    }
}

fn decoded(record: &Record) -> Vec<(&str, Decoded)> {
    record.decoded_arguments().filter_map(|(argument, decoded)| Some((argument.name, decoded?))).collect()
}

fn fields<'a>(decoded: &'a [(&str, Decoded)]) -> Option<Object<&'a str, Nested<'a>>> {
    Object::unless_empty(
        decoded.iter().filter(|(_, it)| it.has_parts()).map(|(name, it)| (*name, Nested(it))).collect(),
    )
}

fn points_to(decoded: &[(&str, Decoded)]) -> Option<Object<String, String>> {
    let mut symbols = Vec::new();
    for (name, value) in decoded {
        value.leaves(name, &mut |path, _, symbol| symbols.extend(symbol.map(|symbol| (path.into(), symbol.into()))));
    }
    Object::unless_empty(symbols)
}

/// The JSON that a record has under `fields`.
pub(super) fn fields_text(record: &Record) -> Option<String> {
    String::from_utf8(json::to_bytes(&fields(&decoded(record))?).ok()?).ok()
}

#[derive(serde::Serialize)]
struct Frame<'a> {
    addr: Shown<VirtAddr>,
    symbol: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
    #[serde(skip_serializing_if = "Not::not")]
    inlined: bool,
}

impl<'a> From<StackFrame<'a>> for Frame<'a> {
    fn from(StackFrame { addr, symbol, file, line, inlined, .. }: StackFrame<'a>) -> Self {
        Self { addr: Shown(addr), symbol, file, line, inlined }
    }
}
