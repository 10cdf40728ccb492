//! A Perfetto trace: a track for each vCPU or task, with spans as slices.
//!
//! The modules of constants have the field numbers of the messages in Perfetto's `perfetto_trace.proto`.

mod proto;

use std::io::Write;

use rustc_hash::FxHashMap;

use self::proto::Message;
use crate::error::Result;
use crate::fields::Decoded;
use crate::recording::{Argument, Phase, Record, Recording};
use crate::report::Filter;
use crate::report::owner::Owner;
use crate::report::render::table;
use crate::report::spans::{self, Piece};
use crate::report::times::is_in_doubt;
use crate::value::Value;

const TRACE_PACKET: u64 = 1;

mod packet {
    pub const TIMESTAMP: u64 = 8;
    pub const SEQUENCE_ID: u64 = 10;
    pub const TRACK_EVENT: u64 = 11;
    pub const TRACK_DESCRIPTOR: u64 = 60;
}

mod track {
    pub const UUID: u64 = 1;
    pub const NAME: u64 = 2;
    pub const PROCESS: u64 = 3;
    pub const THREAD: u64 = 4;
}

mod process {
    pub const PID: u64 = 1;
    pub const NAME: u64 = 6;
}

mod thread {
    pub const PID: u64 = 1;
    pub const TID: u64 = 2;
    pub const NAME: u64 = 5;
}

mod event {
    pub const ANNOTATION: u64 = 4;
    pub const TYPE: u64 = 9;
    pub const TRACK_UUID: u64 = 11;
    pub const CATEGORY: u64 = 22;
    pub const NAME: u64 = 23;
}

mod annotation {
    pub const BOOL: u64 = 2;
    pub const UINT: u64 = 3;
    pub const INT: u64 = 4;
    pub const DOUBLE: u64 = 5;
    pub const STRING: u64 = 6;
    pub const POINTER: u64 = 7;
    pub const NAME: u64 = 10;
    pub const ENTRY: u64 = 11;
    pub const ITEM: u64 = 12;
}

#[derive(Clone, Copy)]
enum EventType {
    Begin = 1,
    End = 2,
    Instant = 3,
}

/// Returns how many records passed `filter`.
pub(super) fn write(recording: &Recording, filter: &Filter, out: &mut dyn Write) -> Result<u64> {
    let mut trace = Trace { out, tracks: FxHashMap::default() };
    // A file without a packet is not recognised as a trace.
    trace.packet(Message::default().number(packet::TIMESTAMP, 0))?;
    spans::walk(recording, filter, |piece| trace.piece(&piece))
}

struct Trace<'a> {
    out: &'a mut dyn Write,
    /// The uuid of each lane, and its name when it was last described.
    tracks: FxHashMap<(Owner, u32), (u64, String)>,
}

impl Trace<'_> {
    fn packet(&mut self, body: Message) -> Result<()> {
        Ok(self.out.write_all(&Message::default().message(TRACE_PACKET, body.number(packet::SEQUENCE_ID, 1)).0)?)
    }

    /// Describes the piece's track if that is new, or its task has a new name.
    fn track(&mut self, piece: &Piece<'_>) -> Result<u64> {
        let (owner, name, next) = (Owner::of(piece.first), piece.track_name(), self.tracks.len() as u64 + 1);
        let (uuid, known) = self.tracks.entry((owner, piece.lane)).or_insert((next, String::new()));
        let uuid = *uuid;
        if *known == name {
            return Ok(uuid);
        }
        known.clone_from(&name);
        let descriptor = Message::default().number(track::UUID, uuid);
        let descriptor = match (owner, piece.first.task()) {
            (Owner::Task { pid, tid }, Some(task)) if piece.lane == 0 => {
                if pid == tid {
                    self.process(pid, &task.comm)?;
                }
                let ids = Message::default().number(thread::PID, pid.into()).number(thread::TID, tid.into());
                descriptor.message(track::THREAD, ids.text(thread::NAME, &task.comm))
            }
            _ => descriptor.text(track::NAME, &name),
        };
        self.packet(Message::default().message(packet::TRACK_DESCRIPTOR, descriptor)).map(|()| uuid)
    }

    /// A process goes by the name of its first thread.
    fn process(&mut self, pid: u32, name: &str) -> Result<()> {
        let process = Message::default().number(process::PID, pid.into()).text(process::NAME, name);
        let track = Message::default().number(track::UUID, 1 << 62 | u64::from(pid)).message(track::PROCESS, process);
        self.packet(Message::default().message(packet::TRACK_DESCRIPTOR, track))
    }

    fn piece(&mut self, piece: &Piece<'_>) -> Result<()> {
        let uuid = self.track(piece)?;
        let category = match piece.first.phase() {
            phase if piece.end_ns.is_none() => phase.name(),
            Phase::Marker => "range",
            _ => "call",
        };
        let start = Message::default().text(event::NAME, &piece.name()).text(event::CATEGORY, category);
        let start = annotations(piece).fold(start, |start, it| start.message(event::ANNOTATION, it));
        let Some(end_ns) = piece.end_ns else { return self.event(start, EventType::Instant, uuid, piece.start_ns) };
        self.event(start, EventType::Begin, uuid, piece.start_ns)?;
        self.event(Message::default(), EventType::End, uuid, end_ns)
    }

    fn event(&mut self, body: Message, kind: EventType, uuid: u64, time_ns: u64) -> Result<()> {
        let body = body.number(event::TYPE, kind as u64).number(event::TRACK_UUID, uuid);
        self.packet(Message::default().number(packet::TIMESTAMP, time_ns).message(packet::TRACK_EVENT, body))
    }
}

fn named(name: &str) -> Message {
    Message::default().text(annotation::NAME, name)
}

/// The captured values, and beside them `return` for those of a return and `record` for the first record's fields.
fn annotations<'a>(piece: &'a Piece<'_>) -> impl Iterator<Item = Message> + 'a {
    const GROUPS: [&str; 2] = ["record", "return"];
    let own = values(piece.first, &GROUPS).into_iter();
    let returned = piece.last.filter(|last| last.phase() == Phase::Return && last.arguments().len() > 0).map(|last| {
        values(last, &[]).into_iter().fold(named("return"), |group, it| group.message(annotation::ENTRY, it))
    });
    let fields = fields(piece.first, piece.is_unfinished()).chain(times(piece.last.unwrap_or(piece.first)));
    own.chain(returned).chain([fields.fold(named("record"), |group, it| group.message(annotation::ENTRY, it))])
}

/// Each captured value, followed by its fields if it has any. A name that is `taken` gets a prefix.
fn values(record: &Record, taken: &[&str]) -> Vec<Message> {
    let mut values = Vec::new();
    for (Argument { name, value: whole, .. }, decoded) in record.decoded_arguments() {
        let name = if taken.contains(&name) { &format!("values.{name}") } else { name };
        values.push(value(name, whole));
        if let Some(decoded) = decoded.filter(Decoded::has_parts) {
            decoded.leaves(name, &mut |path, part, _| values.push(value(path, &part)));
        }
    }
    values
}

fn value(name: &str, value: &Value) -> Message {
    match *value {
        // Perfetto shows a pointer in hex, and would show a large integer as negative.
        Value::Unsigned(number) if number > u32::MAX.into() => named(name).number(annotation::POINTER, number),
        Value::Unsigned(number) => named(name).number(annotation::UINT, number),
        Value::Signed(number) => named(name).number(annotation::INT, number as u64),
        Value::Float(number) => named(name).double(annotation::DOUBLE, number),
        _ => named(name).text(annotation::STRING, &value.to_string()),
    }
}

/// What a return says of the tracer's part in its call.
fn times(record: &Record) -> impl Iterator<Item = Message> {
    let times = [("net_ns", record.net_ns()), ("overhead_ns", record.overhead_ns()), ("margin_ns", record.margin_ns())];
    let doubt = record.net_ns().zip(record.margin_ns()).filter(|&(net_ns, margin_ns)| is_in_doubt(net_ns, margin_ns));
    let doubt = doubt.map(|_| named("net_in_doubt").number(annotation::BOOL, 1));
    times.into_iter().filter_map(|(name, ns)| Some(named(name).number(annotation::UINT, ns?))).chain(doubt)
}

fn fields(record: &Record, is_unfinished: bool) -> impl Iterator<Item = Message> {
    let text = |name, text: &str| named(name).text(annotation::STRING, text);
    let frames = record.stack().map(|frame| Message::default().text(annotation::STRING, &table::frame(frame)));
    let fields = [
        Some(named("seq").number(annotation::UINT, record.seq())),
        Some(named("vcpu").number(annotation::UINT, record.vcpu().into())),
        Some(text("probe", record.probe())),
        Some(text("at", &table::position(record))),
        table::source(record).map(|source| text("source", &source)),
        record.range().map(|range| text("range", range)),
        record.correlation().map(|id| named("correlation").number(annotation::POINTER, id)),
        record.error().map(|error| text("error", error)),
        is_unfinished.then(|| named("unfinished").number(annotation::BOOL, 1)),
        record.tracing_stopped().then(|| named("tracing_stopped").number(annotation::BOOL, 1)),
        record.stack_is_cut().then(|| named("stack_cut").number(annotation::BOOL, 1)),
        record.stack().next().map(|_| frames.fold(named("stack"), |list, it| list.message(annotation::ITEM, it))),
    ];
    fields.into_iter().flatten()
}
