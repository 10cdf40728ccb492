//! One JSON object per record.

use std::io::Write;
use std::ops::Not;

use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::addr::VirtAddr;
use crate::error::Result;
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
        let mut map = serializer.serialize_map(None)?;
        for argument in self.0.arguments() {
            match argument.value {
                Value::Fault(fault) => {
                    let addr = fault.addr.map(|addr| Shown(VirtAddr(addr)));
                    map.serialize_entry(argument.name, &Faulted { fault: fault.kind.to_string(), addr })?;
                }
                value => map.serialize_entry(argument.name, &Shown(value))?,
            }
        }
        map.end()
    }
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
