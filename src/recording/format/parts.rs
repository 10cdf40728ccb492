//! A row as a list of parts, each a key with a number or with bytes.

use super::codec::{self, Undecodable};
use super::model::{FieldId, PlaceId, StackId};
use super::row::{Detail, Row};
use super::timeline::Task;
use crate::addr::VirtAddr;
use crate::value::Value;

// The classes of parts. An odd one has bytes, and an even one a number.
const UNSIGNED: u64 = 0;
const OTHER_VALUE: u64 = 1;
const SIGNED: u64 = 2;
const TEXT_DETAIL: u64 = 3;
const NUMBER_DETAIL: u64 = 4;
const TEXT: u64 = 5;
const FLOAT: u64 = 6;
const BYTES: u64 = 7;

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
const MARGIN: u64 = 16;

/// More than the recorder ever writes, and little enough to decode without much memory.
pub(super) const MAX_ROW_SIZE: usize = 2 << 20;

/// `tag << 3 | class`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(pub u64);

pub(super) enum Part<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

impl Key {
    pub const ADDR: Self = Self::new(NUMBER_DETAIL, ADDR);
    pub const ID: Self = Self::new(NUMBER_DETAIL, ID);
    pub const PARENT: Self = Self::new(NUMBER_DETAIL, PARENT);

    const fn new(class: u64, tag: u64) -> Self {
        Self(tag << 3 | class)
    }

    fn class(self) -> u64 {
        self.0 & 7
    }

    pub fn has_bytes(self) -> bool {
        self.class() % 2 == 1
    }

    /// The field of a value.
    pub fn field(self) -> Option<FieldId> {
        let field = (self.0 >> 3).try_into().ok().map(FieldId);
        field.filter(|_| !matches!(self.class(), NUMBER_DETAIL | TEXT_DETAIL))
    }

    /// For an integer value, whether it is signed.
    pub fn sign(self) -> Option<bool> {
        matches!(self.class(), UNSIGNED | SIGNED).then(|| self.class() == SIGNED)
    }
}

/// Gives each part of `row` to `take`: its address unless that `is_at_site`, its values, and its details.
#[inline]
pub(super) fn split(row: &Row, is_at_site: bool, mut take: impl FnMut(Key, Part<'_>)) {
    if !is_at_site {
        take(Key::ADDR, Part::Number(row.addr.0));
        take(Key::new(NUMBER_DETAIL, PLACE), Part::Number(row.place.map_or(0, |place| u64::from(place.0) + 1)));
    }
    for (field, value) in &row.values {
        let key = |class| Key::new(class, field.0.into());
        match value {
            Value::Unsigned(bits) => take(key(UNSIGNED), Part::Number(*bits)),
            Value::Signed(number) => take(key(SIGNED), Part::Number(*number as u64)),
            Value::Float(number) => take(key(FLOAT), Part::Number(number.to_bits())),
            Value::Text(text) => take(key(TEXT), Part::Bytes(text.as_bytes())),
            Value::Bytes(bytes) => take(key(BYTES), Part::Bytes(bytes)),
            _ => take(key(OTHER_VALUE), Part::Bytes(&codec::encode(value))),
        }
    }
    row.details.iter().for_each(|detail| split_detail(detail, &mut take));
}

#[inline(always)]
pub(super) fn split_detail(detail: &Detail, mut take: impl FnMut(Key, Part<'_>)) {
    let mut number = |tag, number| take(Key::new(NUMBER_DETAIL, tag), Part::Number(number));
    match *detail {
        Detail::Id(id) => number(ID, id),
        Detail::Parent(id) => number(PARENT, id),
        Detail::Depth(depth) => number(DEPTH, depth.into()),
        Detail::Caller(addr, place) => {
            number(CALLER, addr.0);
            place.into_iter().for_each(|place| number(CALLER_PLACE, place.0.into()));
        }
        Detail::Duration(ns) => number(DURATION, ns),
        Detail::Overhead(ns) => number(OVERHEAD, ns),
        Detail::Margin(ns) => number(MARGIN, ns),
        Detail::Stack(stack) => number(STACK, stack.0.into()),
        Detail::StackCut => number(STACK_CUT, 0),
        Detail::Correlation(id) => number(CORRELATION, id),
        Detail::Task(ref task) => {
            number(TASK, u64::from(task.pid) << 32 | u64::from(task.tid));
            take(Key::new(TEXT_DETAIL, COMM), Part::Bytes(task.comm.as_bytes()));
        }
        Detail::Range(ref name) => take(Key::new(TEXT_DETAIL, RANGE), Part::Bytes(name.as_bytes())),
        Detail::Error(ref message) => take(Key::new(TEXT_DETAIL, ERROR), Part::Bytes(message.as_bytes())),
    }
}

/// Adds a part to `row`, with the `number` or the `bytes` that its key calls for. `None` if it is malformed.
#[inline]
pub(super) fn add(row: &mut Row, key: Key, number: u64, bytes: &[u8]) -> Option<()> {
    let tag = key.0 >> 3;
    let field = FieldId(tag.try_into().ok()?);
    let small = || u32::try_from(number).ok();
    let text = || String::from_utf8(bytes.into()).ok();
    match (key.class(), tag) {
        (UNSIGNED, _) => row.values.push((field, Value::Unsigned(number))),
        (SIGNED, _) => row.values.push((field, Value::Signed(number as i64))),
        (FLOAT, _) => row.values.push((field, Value::Float(f64::from_bits(number)))),
        (TEXT, _) => row.values.push((field, Value::Text(text()?))),
        (BYTES, _) => row.values.push((field, Value::Bytes(bytes.into()))),
        (OTHER_VALUE, _) => row.values.push(match codec::decode(bytes) {
            Ok(value) => (field, value),
            Err(Undecodable::UnknownVariant(_)) => (field, Value::unavailable()),
            Err(Undecodable::Malformed) => return None,
        }),
        (NUMBER_DETAIL, ADDR) => row.addr = VirtAddr(number),
        (NUMBER_DETAIL, PLACE) => row.place = small()?.checked_sub(1).map(PlaceId),
        (NUMBER_DETAIL, ID) => row.details.push(Detail::Id(number)),
        (NUMBER_DETAIL, PARENT) => row.details.push(Detail::Parent(number)),
        (NUMBER_DETAIL, DEPTH) => row.details.push(Detail::Depth(small()?)),
        (NUMBER_DETAIL, CALLER) => row.details.push(Detail::Caller(VirtAddr(number), None)),
        (NUMBER_DETAIL, CALLER_PLACE) => match row.details.last_mut() {
            Some(Detail::Caller(_, place)) => *place = Some(PlaceId(small()?)),
            _ => return None,
        },
        (NUMBER_DETAIL, DURATION) => row.details.push(Detail::Duration(number)),
        (NUMBER_DETAIL, OVERHEAD) => row.details.push(Detail::Overhead(number)),
        (NUMBER_DETAIL, MARGIN) => row.details.push(Detail::Margin(number)),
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
