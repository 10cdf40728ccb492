//! A record as its readers see it.

use std::sync::Arc;

use crate::addr::VirtAddr;
use crate::fields::{Decoded, TypeLayout};
use crate::recording::format::catalog::{Catalog, Field, Probe, Site, Stack};
use crate::recording::format::labels::Labels;
use crate::recording::format::model::{Phase, Place};
use crate::recording::format::row::{Entry, Row};
use crate::recording::format::timeline::Task;
use crate::value::Value;

/// One firing of a probe or a watchpoint, one marker or one sample. It does not borrow from its recording.
#[derive(Debug, Clone)]
pub struct Record {
    seq: u64,
    time_ns: u64,
    phase: Phase,
    probe: Arc<Probe>,
    place: Option<Arc<Place>>,
    values: Vec<(Arc<Field>, Value, Option<Arc<TypeLayout>>)>,
    /// Set if a value has a layout.
    labels: Option<Arc<Labels>>,
    caller: Option<Arc<Place>>,
    stack: Option<Stack>,
    never_returned: bool,
    tracing_stopped: bool,
    is_unpaired_call: bool,
    /// Without its values.
    row: Row,
}

/// A captured value with its name and type.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Argument<'a> {
    /// What stands before the `=` of its capture, else the capture's text.
    pub name: &'a str,
    /// The type in the guest's source where that is known, else one such as `u64` or `bytes`.
    pub type_name: &'a str,
    /// The value.
    pub value: &'a Value,
}

impl Argument<'_> {
    /// The value as exports write it.
    pub fn text(&self) -> String {
        self.value.to_string()
    }

    /// The value as [`Value::to_bytes`] gives it.
    pub fn bytes(&self) -> Vec<u8> {
        self.value.to_bytes()
    }
}

/// A position in the guest's code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct StackFrame<'a> {
    /// The address, which inlined frames share with the function around them.
    pub addr: VirtAddr,
    /// Symbol and offset, or the name of an inlined function.
    pub symbol: Option<&'a str>,
    /// The function's name alone.
    pub function: Option<&'a str>,
    /// The source file.
    pub file: Option<&'a str>,
    /// The line in that file.
    pub line: Option<u32>,
    /// Whether the compiler inlined this function into the next frame's.
    pub inlined: bool,
}

impl<'a> StackFrame<'a> {
    fn new(addr: VirtAddr, place: Option<&'a Place>) -> Self {
        Self {
            addr,
            symbol: place.map(|place| &*place.symbol),
            function: place.map(|place| &*place.function),
            file: place.and_then(|place| place.file.as_deref()),
            line: place.and_then(|place| place.line),
            inlined: false,
        }
    }

    /// The frames at one address, innermost first.
    fn expand(addr: VirtAddr, place: Option<&'a Place>) -> impl Iterator<Item = Self> {
        let inlined = place.into_iter().flat_map(|place| &place.inlined).map(move |inner| {
            let name = Some(&*inner.function);
            Self { addr, symbol: name, function: name, file: inner.file.as_deref(), line: inner.line, inlined: true }
        });
        inlined.chain([Self::new(addr, place)])
    }
}

impl Record {
    pub(crate) fn new(entry: &Entry, site: &Site, catalog: &Catalog) -> Self {
        let row = &entry.row;
        let values = Vec::from_iter(row.values.iter().filter_map(|(id, value)| {
            Some((catalog.fields.get(id)?.clone(), value.clone(), catalog.layouts.get(id).cloned()))
        }));
        Self {
            seq: entry.seq,
            time_ns: entry.time_ns,
            phase: site.phase,
            probe: catalog.probe_of(site).clone(),
            place: catalog.place(row.place).cloned(),
            labels: values.iter().any(|(.., layout)| layout.is_some()).then(|| catalog.labels().clone()),
            values,
            caller: row.caller().and_then(|(_, place)| catalog.place(place)).cloned(),
            stack: row.stack().and_then(|id| catalog.stacks.get(&id)).cloned(),
            never_returned: catalog.never_returned(row, site),
            tracing_stopped: catalog.tracing_stopped(row, site),
            is_unpaired_call: catalog.is_unpaired_call(row, site),
            row: Row { values: Vec::new(), details: row.details.clone(), ..*row },
        }
    }

    /// Its number among all records of the run, from 1 and in order of time.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// Nanoseconds since the guest started.
    pub fn time_ns(&self) -> u64 {
        self.time_ns
    }

    /// The vCPU that it comes from.
    pub fn vcpu(&self) -> u32 {
        self.row.vcpu
    }

    /// The name of its probe's module.
    pub fn module(&self) -> &str {
        &self.probe.module
    }

    /// The name of its probe.
    pub fn probe(&self) -> &str {
        &self.probe.name
    }

    /// The moment that it describes.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The address of the probed instruction or function.
    pub fn addr(&self) -> VirtAddr {
        self.row.addr
    }

    /// The address as `f` or `f+0x12`.
    pub fn symbol(&self) -> Option<&str> {
        Some(&self.place.as_ref()?.symbol)
    }

    /// The function that holds the address.
    pub fn function(&self) -> Option<&str> {
        Some(&self.place.as_ref()?.function)
    }

    /// The source file of the instruction: that of the innermost function, if some were inlined.
    pub fn file(&self) -> Option<&str> {
        self.place.as_ref()?.position().0
    }

    /// The line in [`file`](Self::file).
    pub fn line(&self) -> Option<u32> {
        self.place.as_ref()?.position().1
    }

    /// The number that the two records of a pair share.
    pub fn id(&self) -> Option<u64> {
        self.row.id()
    }

    /// The id of the traced call around this one.
    pub fn parent(&self) -> Option<u64> {
        self.row.parent()
    }

    /// How many traced calls are open around this one.
    pub fn depth(&self) -> Option<u32> {
        self.row.depth()
    }

    /// Where the call returns to.
    pub fn caller(&self) -> Option<StackFrame<'_>> {
        Some(StackFrame::new(self.row.caller()?.0, self.caller.as_deref()))
    }

    /// The time since the first record of the pair.
    pub fn duration_ns(&self) -> Option<u64> {
        self.row.duration_ns()
    }

    /// How much of the duration guestflow itself took.
    pub fn overhead_ns(&self) -> Option<u64> {
        self.row.overhead_ns()
    }

    /// The duration without that overhead.
    pub fn net_ns(&self) -> Option<u64> {
        self.row.net_ns()
    }

    /// By how much [`net_ns`](Self::net_ns) may be off, since some of the overhead is an estimate.
    pub fn margin_ns(&self) -> Option<u64> {
        self.row.margin_ns()
    }

    /// Whether this record opens a pair that never closed. A subscriber sees records before that is known.
    pub fn never_returned(&self) -> bool {
        self.never_returned
    }

    /// Whether this record opens a call that was still running when `max_hits` or a request disabled its module.
    pub fn tracing_stopped(&self) -> bool {
        self.tracing_stopped
    }

    /// What to say of a call that has this record and no return.
    pub(crate) fn why_no_return(&self) -> Option<&'static str> {
        match self {
            Self { tracing_stopped: true, .. } => Some("tracing stopped"),
            Self { never_returned: true, .. } => Some("never returned"),
            Self { is_unpaired_call: false, .. } => None,
            _ => Some(if self.symbol() == self.function() { "entry only" } else { "inlined" }),
        }
    }

    /// The captured value of this name.
    pub fn value(&self, name: &str) -> Option<&Value> {
        self.arguments().find(|argument| argument.name == name).map(|argument| argument.value)
    }

    /// The captured values, in the order of their captures.
    pub fn arguments(&self) -> impl ExactSizeIterator<Item = Argument<'_>> {
        self.values.iter().map(|(field, value, _)| Argument {
            name: &field.name,
            type_name: field.type_name.as_deref().unwrap_or(value.type_name()),
            value,
        })
    }

    /// The captured struct, array or pointer of this name, taken apart by its type.
    pub fn decoded(&self, name: &str) -> Option<Decoded> {
        self.decode(self.values.iter().position(|(field, ..)| field.name == name)?)
    }

    /// The captured values, each with what [`Self::decoded`] gives for it.
    pub(crate) fn decoded_arguments(&self) -> impl Iterator<Item = (Argument<'_>, Option<Decoded>)> {
        self.arguments().enumerate().map(|(index, argument)| (argument, self.decode(index)))
    }

    fn decode(&self, index: usize) -> Option<Decoded> {
        let ((_, value, layout), labels) = (&self.values[index], self.labels.as_ref()?);
        layout.as_ref()?.decode(value, &|addr| labels.at(addr, self.time_ns))
    }

    /// The stack, innermost frame first. It is empty unless the probe asked for one.
    pub fn stack(&self) -> impl Iterator<Item = StackFrame<'_>> {
        let frames = self.stack.iter().flat_map(|stack| stack.iter());
        frames.flat_map(|(addr, place)| StackFrame::expand(*addr, place.as_deref()))
    }

    /// Whether the [`stack`](Self::stack) lacks its outer frames, because unwinding could not go on.
    pub fn stack_is_cut(&self) -> bool {
        self.row.stack_is_cut()
    }

    /// The task that the vCPU ran, in a Linux guest.
    pub fn task(&self) -> Option<&Task> {
        self.row.task()
    }

    /// The named range that the guest had open on this vCPU.
    pub fn range(&self) -> Option<&str> {
        self.row.range()
    }

    /// The correlation id that the guest had set on this vCPU.
    pub fn correlation(&self) -> Option<u64> {
        self.row.correlation()
    }

    /// Why the capture ended early.
    pub fn error(&self) -> Option<&str> {
        self.row.error()
    }
}
