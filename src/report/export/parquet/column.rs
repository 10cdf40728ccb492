//! One column of a Parquet file: its type, and the cells of the row group that is being gathered.

use std::sync::Arc;

use parquet::basic::{LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::errors::Result;
use parquet::file::writer::SerializedColumnWriter;
use parquet::schema::types::Type;

use crate::value::Value;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Flag,
    Signed,
    Unsigned,
    /// Signed in some records and unsigned in others: a decimal that holds both.
    Integer,
    /// Microseconds since 1970.
    Time,
    Float,
    Bytes,
    Text,
    /// A list of texts.
    Texts,
}

impl Kind {
    /// `None` for a fault, which is a null in any column.
    pub fn of(value: &Value) -> Option<Self> {
        Some(match value {
            Value::Unsigned(_) => Self::Unsigned,
            Value::Signed(_) => Self::Signed,
            Value::Float(_) => Self::Float,
            Value::Bytes(_) | Value::Vector(_) => Self::Bytes,
            Value::Text(_) | Value::Enum(..) => Self::Text,
            Value::Fault(_) => return None,
        })
    }

    /// The narrowest kind that holds the values of both.
    pub fn join(self, other: Self) -> Self {
        let is_integer = |kind| matches!(kind, Self::Signed | Self::Unsigned | Self::Integer);
        match self {
            _ if self == other => self,
            _ if is_integer(self) && is_integer(other) => Self::Integer,
            _ => Self::Text,
        }
    }
}

pub(super) struct Column {
    name: String,
    kind: Kind,
    rows: usize,
    /// Parquet's definition and repetition levels: 0 and 0 for a null.
    defined: Vec<i16>,
    repeated: Vec<i16>,
    /// The cells that are not null: integers, flags and the bits of floats in the first, all else in the second.
    words: Vec<i64>,
    blobs: Vec<ByteArray>,
}

/// What a cell takes in memory beside its bytes.
const CELL_COST: usize = size_of::<ByteArray>();

impl Column {
    pub fn new(name: String, kind: Kind) -> Self {
        Self { name, kind, rows: 0, defined: Vec::new(), repeated: Vec::new(), words: Vec::new(), blobs: Vec::new() }
    }

    pub fn schema(&self) -> Result<Arc<Type>> {
        let leaf = |name, physical, logical| Type::primitive_type_builder(name, physical).with_logical_type(logical);
        let own = |physical, logical| leaf(&self.name, physical, logical);
        let builder = match self.kind {
            Kind::Flag => own(Physical::BOOLEAN, None),
            Kind::Signed => own(Physical::INT64, None),
            Kind::Unsigned => own(Physical::INT64, Some(LogicalType::integer(64, false))),
            Kind::Integer => {
                own(Physical::BYTE_ARRAY, Some(LogicalType::decimal(0, 20))).with_precision(20).with_scale(0)
            }
            Kind::Time => own(Physical::INT64, Some(LogicalType::timestamp(true, TimeUnit::MICROS))),
            Kind::Float => own(Physical::DOUBLE, None),
            Kind::Bytes => own(Physical::BYTE_ARRAY, None),
            Kind::Text => own(Physical::BYTE_ARRAY, Some(LogicalType::String)),
            Kind::Texts => {
                let element = leaf("element", Physical::BYTE_ARRAY, Some(LogicalType::String));
                let elements = vec![element.with_repetition(Repetition::REQUIRED).build()?.into()];
                let list = Type::group_type_builder("list").with_repetition(Repetition::REPEATED).with_fields(elements);
                let outer = Type::group_type_builder(&self.name).with_logical_type(Some(LogicalType::List));
                let outer = outer.with_repetition(Repetition::OPTIONAL).with_fields(vec![list.build()?.into()]);
                return outer.build().map(Arc::new);
            }
        };
        builder.with_repetition(Repetition::OPTIONAL).build().map(Arc::new)
    }

    /// Fills the rows before `row` that have no cell with nulls.
    fn skip_to(&mut self, row: usize) {
        let length = self.defined.len() + row.saturating_sub(self.rows);
        self.defined.resize(length, 0);
        self.repeated.resize(length, 0);
        self.rows = self.rows.max(row);
    }

    /// Sets the cell of `row`, or appends to its list, and returns about how many bytes that took.
    pub fn put(&mut self, row: usize, value: &Value) -> usize {
        self.skip_to(row);
        let (is_list, is_set) = (self.kind == Kind::Texts, self.rows > row);
        if is_set && !is_list {
            return 0;
        }
        self.rows = row + 1;
        self.defined.push(1 + i16::from(is_list));
        self.repeated.push(is_set.into());
        let blob = match (self.kind, value) {
            (Kind::Text | Kind::Texts, _) => value.to_string().into_bytes(),
            (Kind::Bytes, _) => value.to_bytes(),
            (Kind::Integer, Value::Signed(number)) => i128::from(*number).to_be_bytes().into(),
            (Kind::Integer, _) => i128::from(value.as_u64().unwrap_or(0)).to_be_bytes().into(),
            (_, Value::Float(number)) => return self.word(number.to_bits()),
            _ => return self.word(value.as_u64().unwrap_or(0)),
        };
        let cost = CELL_COST + blob.len();
        self.blobs.push(blob.into());
        cost
    }

    fn word(&mut self, bits: u64) -> usize {
        self.words.push(bits as i64);
        size_of::<i64>()
    }

    /// Writes `rows` rows, and starts afresh.
    pub fn flush(&mut self, rows: usize, mut writer: SerializedColumnWriter<'_>) -> Result<()> {
        self.skip_to(rows);
        let (defined, words) = (Some(&self.defined[..]), self.words.iter());
        match self.kind {
            Kind::Flag => {
                writer.typed::<BoolType>().write_batch(&Vec::from_iter(words.map(|word| *word != 0)), defined, None)
            }
            Kind::Float => {
                let floats = Vec::from_iter(words.map(|word| f64::from_bits(*word as u64)));
                writer.typed::<DoubleType>().write_batch(&floats, defined, None)
            }
            Kind::Signed | Kind::Unsigned | Kind::Time => {
                writer.typed::<Int64Type>().write_batch(&self.words, defined, None)
            }
            Kind::Integer | Kind::Bytes | Kind::Text | Kind::Texts => {
                let repeated = (self.kind == Kind::Texts).then_some(&self.repeated[..]);
                writer.typed::<ByteArrayType>().write_batch(&self.blobs, defined, repeated)
            }
        }?;
        *self = Self::new(std::mem::take(&mut self.name), self.kind);
        writer.close()
    }
}
