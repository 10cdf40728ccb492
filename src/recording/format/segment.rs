//! Rows as bytes. Each segment decodes by itself, and its summary lets a filter pass it by.

use bincode::{Decode, Encode};

use super::catalog::{Catalog, Site};
use super::codec::{
    self, Undecodable, decode_step, encode_step, put_number, put_number_at, put_sized, take_number, take_sized,
};
use super::model::{FieldId, PlaceId, ProbeId, SiteId, StackId};
use super::row::{Detail, Entry, Row};
use super::slim::Slim;
use super::timeline::Task;
use crate::addr::VirtAddr;
use crate::value::Value;

/// The only kind of row so far.
const HIT: u64 = 0;

// A part of a row has the key `tag << 3 | class`. An odd class is followed by sized bytes, an even one by a number.
const UNSIGNED: u64 = 0;
const OTHER_VALUE: u64 = 1;
const SIGNED: u64 = 2;
const TEXT_DETAIL: u64 = 3;
const NUMBER_DETAIL: u64 = 4;

// The tags of details. The tag of a value is its field.
const ADDR: u64 = 0;
const PLACE: u64 = 1;
const ID: u64 = 2;
const PARENT: u64 = 3;
const DEPTH: u64 = 4;
const CALLER: u64 = 5;
const CALLER_PLACE: u64 = 6;
const DURATION: u64 = 7;
const OVERHEAD: u64 = 8;
const STACK: u64 = 9;
const CORRELATION: u64 = 10;
const RANGE: u64 = 11;
const ERROR: u64 = 12;
const TASK: u64 = 13;
const COMM: u64 = 14;
const STACK_CUT: u64 = 15;

/// What a segment holds. The pairs are least and greatest.
#[derive(Debug, Clone, Encode, Decode)]
pub(crate) struct Summary {
    pub seq: (u64, u64),
    pub time_ns: (u64, u64),
    pub addr: (u64, u64),
    /// Bit `min(vcpu, 63)`.
    pub vcpus: u64,
    /// Bit `phase as u32`.
    pub phases: u64,
    /// How many rows each probe has.
    pub probes: Vec<(ProbeId, u32)>,
}

impl Default for Summary {
    fn default() -> Self {
        let none = (u64::MAX, 0);
        Self { seq: none, time_ns: none, addr: none, vcpus: 0, phases: 0, probes: Vec::new() }
    }
}

/// The last of each number that is stored as a step from the one before.
struct Previous {
    seq: u64,
    time_ns: u64,
    id: u64,
    parent: u64,
    values: Box<[u64; 4096]>,
}

impl Default for Previous {
    fn default() -> Self {
        Self { seq: 0, time_ns: 0, id: 0, parent: 0, values: Box::new([0; 4096]) }
    }
}

impl Previous {
    /// Fields that share a slot only compress less well.
    #[inline]
    fn value(&mut self, vcpu: u32, field: FieldId) -> &mut u64 {
        &mut self.values[(field.0.wrapping_add(vcpu << 6) % 4096) as usize]
    }
}

#[derive(Default)]
pub(crate) struct Encoder {
    body: Vec<u8>,
    row: Vec<u8>,
    previous: Previous,
    summary: Summary,
}

impl Encoder {
    pub fn size(&self) -> usize {
        self.body.len()
    }

    pub fn push(&mut self, entry: &Entry, site: &Site) {
        let Entry { seq, time_ns, ref row } = *entry;
        self.encode_row(row, site);
        for number in self.begin((seq, time_ns), row.vcpu, row.addr, site) {
            put_number(&mut self.body, number);
        }
        put_sized(&mut self.body, &self.row);
    }

    /// The same bytes as [`Self::push`] gives, written in one pass.
    #[inline]
    pub fn push_slim(&mut self, stamp: (u64, u64), vcpu: u32, slim: &Slim, site: &Site) {
        /// So little that the row's size is a number of one byte.
        const ROOM: usize = 128;
        let (head, start) = (self.begin(stamp, vcpu, site.addr, site), self.body.len());
        self.body.extend_from_slice(&[0; ROOM]);
        let Some(out) = self.body.last_chunk_mut::<ROOM>() else { return };
        let size_at = head.into_iter().fold(0, |at, number| put_number_at(out, at, number));
        let mut end = put_number_at(out, size_at + 1, vcpu.into());
        end = put_number_at(out, end, slim.site.0.into());
        for (field, bits, is_signed) in slim.values() {
            end = put_number_at(out, end, u64::from(field.0) << 3 | if is_signed { SIGNED } else { UNSIGNED });
            end = put_number_at(out, end, encode_step(self.previous.value(vcpu, field), bits));
        }
        out[size_at] = (end - size_at - 1) as u8;
        self.body.truncate(start + end);
    }

    /// Adds a row to the summary, and gives the numbers that come before its size.
    #[inline(always)]
    fn begin(&mut self, (seq, time_ns): (u64, u64), vcpu: u32, addr: VirtAddr, site: &Site) -> [u64; 3] {
        let summary = &mut self.summary;
        for (range, number) in [(&mut summary.seq, seq), (&mut summary.time_ns, time_ns), (&mut summary.addr, addr.0)] {
            *range = (range.0.min(number), range.1.max(number));
        }
        summary.vcpus |= 1 << vcpu.min(63);
        summary.phases |= 1 << site.phase as u32;
        match summary.probes.last_mut() {
            Some((probe, rows)) if *probe == site.probe => *rows += 1,
            _ => summary.probes.push((site.probe, 1)),
        }
        let since = |previous: &mut u64, number: u64| number.wrapping_sub(std::mem::replace(previous, number));
        [HIT, since(&mut self.previous.seq, seq), since(&mut self.previous.time_ns, time_ns)]
    }

    fn encode_row(&mut self, row: &Row, site: &Site) {
        fn number(out: &mut Vec<u8>, class: u64, tag: u64, number: u64) {
            put_number(out, tag << 3 | class);
            put_number(out, number);
        }
        fn sized(out: &mut Vec<u8>, class: u64, tag: u64, bytes: &[u8]) {
            put_number(out, tag << 3 | class);
            put_sized(out, bytes);
        }
        let (out, previous) = (&mut self.row, &mut self.previous);
        out.clear();
        put_number(out, row.vcpu.into());
        put_number(out, row.site.0.into());
        if row.addr != site.addr {
            number(out, NUMBER_DETAIL, ADDR, row.addr.0);
        }
        if row.place != site.place {
            number(out, NUMBER_DETAIL, PLACE, row.place.map_or(0, |place| u64::from(place.0) + 1));
        }
        for (field, value) in &row.values {
            let (tag, last) = (field.0.into(), previous.value(row.vcpu, *field));
            match *value {
                Value::Unsigned(bits) => number(out, UNSIGNED, tag, encode_step(last, bits)),
                Value::Signed(bits) => number(out, SIGNED, tag, encode_step(last, bits as u64)),
                _ => sized(out, OTHER_VALUE, tag, &codec::encode(value)),
            }
        }
        for detail in &row.details {
            match *detail {
                Detail::Id(id) => number(out, NUMBER_DETAIL, ID, encode_step(&mut previous.id, id)),
                Detail::Parent(id) => number(out, NUMBER_DETAIL, PARENT, encode_step(&mut previous.parent, id)),
                Detail::Depth(depth) => number(out, NUMBER_DETAIL, DEPTH, depth.into()),
                Detail::Caller(addr, place) => {
                    number(out, NUMBER_DETAIL, CALLER, addr.0);
                    if let Some(place) = place {
                        number(out, NUMBER_DETAIL, CALLER_PLACE, place.0.into());
                    }
                }
                Detail::Duration(ns) => number(out, NUMBER_DETAIL, DURATION, ns),
                Detail::Overhead(ns) => number(out, NUMBER_DETAIL, OVERHEAD, ns),
                Detail::Stack(stack) => number(out, NUMBER_DETAIL, STACK, stack.0.into()),
                Detail::StackCut => number(out, NUMBER_DETAIL, STACK_CUT, 0),
                Detail::Correlation(id) => number(out, NUMBER_DETAIL, CORRELATION, id),
                Detail::Task(ref task) => {
                    number(out, NUMBER_DETAIL, TASK, u64::from(task.pid) << 32 | u64::from(task.tid));
                    sized(out, TEXT_DETAIL, COMM, task.comm.as_bytes());
                }
                Detail::Range(ref name) => sized(out, TEXT_DETAIL, RANGE, name.as_bytes()),
                Detail::Error(ref message) => sized(out, TEXT_DETAIL, ERROR, message.as_bytes()),
            }
        }
    }

    pub fn finish(mut self) -> (Summary, Vec<u8>) {
        self.summary.probes.sort_unstable();
        let runs = self.summary.probes.chunk_by(|a, b| a.0 == b.0);
        self.summary.probes = runs.map(|runs| (runs[0].0, runs.iter().map(|(_, rows)| rows).sum())).collect();
        (self.summary, self.body)
    }
}

/// More than the recorder ever writes, and little enough to decode without much memory.
const MAX_ROW_SIZE: usize = 2 << 20;

#[derive(Default)]
pub(crate) struct Decoder {
    body: Vec<u8>,
    position: usize,
    previous: Previous,
}

impl Decoder {
    pub fn new(body: Vec<u8>) -> Self {
        Self { body, ..Self::default() }
    }

    /// Puts the next row of a known kind and site into `entry`, and returns that site.
    pub fn next<'a>(&mut self, catalog: &'a Catalog, entry: &mut Entry) -> Result<Option<&'a Site>, Undecodable> {
        while self.position < self.body.len() {
            if let Some(site) = self.decode(catalog, entry).ok_or(Undecodable::Malformed)? {
                return Ok(Some(site));
            }
        }
        Ok(None)
    }

    /// `None` if the row is malformed, and `Some(None)` if its kind or site is unknown.
    fn decode<'a>(&mut self, catalog: &'a Catalog, entry: &mut Entry) -> Option<Option<&'a Site>> {
        let (mut rest, previous) = (&self.body[self.position..], &mut self.previous);
        let kind = take_number(&mut rest)?;
        previous.seq = previous.seq.wrapping_add(take_number(&mut rest)?);
        previous.time_ns = previous.time_ns.wrapping_add(take_number(&mut rest)?);
        let mut input = take_sized(&mut rest)?;
        self.position = self.body.len() - rest.len();
        if kind != HIT {
            return Some(None);
        } else if input.len() > MAX_ROW_SIZE {
            return None;
        }

        (entry.seq, entry.time_ns) = (previous.seq, previous.time_ns);
        let row = &mut entry.row;
        row.vcpu = take_number(&mut input)?.try_into().ok()?;
        row.site = SiteId(take_number(&mut input)?.try_into().ok()?);
        let site = catalog.sites.get(&row.site);
        (row.addr, row.place) = site.map_or_else(Default::default, |site| (site.addr, site.place));
        row.values.clear();
        row.details.clear();
        while !input.is_empty() {
            decode_part(&mut input, previous, row)?;
        }
        Some(site)
    }
}

#[inline]
fn decode_part(input: &mut &[u8], previous: &mut Previous, row: &mut Row) -> Option<()> {
    let key = take_number(input)?;
    let (tag, class) = (key >> 3, key & 7);
    let (number, bytes) = if class % 2 == 0 { (take_number(input)?, &[][..]) } else { (0, take_sized(input)?) };
    let field = FieldId(tag.try_into().ok()?);
    let small = || u32::try_from(number).ok();
    let text = || String::from_utf8(bytes.into()).ok();
    match (class, tag) {
        (UNSIGNED | SIGNED, _) => {
            let bits = decode_step(previous.value(row.vcpu, field), number);
            row.values.push((field, if class == SIGNED { Value::Signed(bits as i64) } else { Value::Unsigned(bits) }));
        }
        (OTHER_VALUE, _) => row.values.push(match codec::decode(bytes) {
            Ok(value) => (field, value),
            Err(Undecodable::UnknownVariant(_)) => (field, Value::unavailable()),
            Err(Undecodable::Malformed) => return None,
        }),
        (NUMBER_DETAIL, ADDR) => row.addr = VirtAddr(number),
        (NUMBER_DETAIL, PLACE) => row.place = small()?.checked_sub(1).map(PlaceId),
        (NUMBER_DETAIL, ID) => row.details.push(Detail::Id(decode_step(&mut previous.id, number))),
        (NUMBER_DETAIL, PARENT) => row.details.push(Detail::Parent(decode_step(&mut previous.parent, number))),
        (NUMBER_DETAIL, DEPTH) => row.details.push(Detail::Depth(small()?)),
        (NUMBER_DETAIL, CALLER) => row.details.push(Detail::Caller(VirtAddr(number), None)),
        (NUMBER_DETAIL, CALLER_PLACE) => match row.details.last_mut() {
            Some(Detail::Caller(_, place)) => *place = Some(PlaceId(small()?)),
            _ => return None,
        },
        (NUMBER_DETAIL, DURATION) => row.details.push(Detail::Duration(number)),
        (NUMBER_DETAIL, OVERHEAD) => row.details.push(Detail::Overhead(number)),
        (NUMBER_DETAIL, STACK) => row.details.push(Detail::Stack(StackId(small()?))),
        (NUMBER_DETAIL, STACK_CUT) => row.details.push(Detail::StackCut),
        (NUMBER_DETAIL, CORRELATION) => row.details.push(Detail::Correlation(number)),
        (NUMBER_DETAIL, TASK) => {
            row.details.push(Detail::Task(Task { pid: (number >> 32) as u32, tid: number as u32, comm: String::new() }))
        }
        (TEXT_DETAIL, COMM) => match row.details.last_mut() {
            Some(Detail::Task(task)) => task.comm = text()?,
            _ => return None,
        },
        (TEXT_DETAIL, RANGE) => row.details.push(Detail::Range(text()?)),
        (TEXT_DETAIL, ERROR) => row.details.push(Detail::Error(text()?)),
        _ => {}
    }
    Some(())
}
