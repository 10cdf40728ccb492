//! The records of perf and of the kernel, and the `sample_id` fields at the end of each.

use std::io::Read;

use rustc_hash::FxHashMap;

use crate::bytes::little_endian;
use crate::error::{Result, bail};
use crate::pt::exchange::perf_format::{SAMPLE_ID_ALL, sample};
use crate::text;

const HEADER_SIZE: usize = 8;

/// Bytes in which a field that is cut off reads as zero.
#[derive(Clone, Default)]
pub(super) struct Fields(pub Vec<u8>);

impl Fields {
    /// The next `size` bytes of `input`, or fewer at its end.
    pub fn read(input: &mut impl Read, size: u64) -> Result<Self> {
        let mut bytes = Vec::new();
        input.take(size).read_to_end(&mut bytes)?;
        Ok(Self(bytes))
    }

    pub fn from(&self, offset: usize) -> &[u8] {
        self.0.get(offset..).unwrap_or_default()
    }

    pub fn u64(&self, offset: usize) -> u64 {
        little_endian(self.from(offset))
    }

    pub fn u32(&self, offset: usize) -> u32 {
        self.u64(offset) as u32
    }

    pub fn text(&self, offset: usize) -> String {
        text::from_guest(self.from(offset).split(|byte| *byte == 0).next().unwrap_or_default())
    }
}

pub(super) struct Record {
    pub kind: u32,
    pub misc: u16,
    pub body: Fields,
}

impl Record {
    /// `None` at the end of `input`. It is an error if that comes within a record.
    pub fn read(input: &mut impl Read) -> Result<Option<Self>> {
        let header = Fields::read(input, HEADER_SIZE as u64)?;
        if header.0.is_empty() {
            return Ok(None);
        }
        let size = (header.u64(0) >> 48) as usize;
        let body = Fields::read(input, size.saturating_sub(HEADER_SIZE) as u64)?;
        if header.0.len() + body.0.len() != size {
            bail!("a record is damaged or cut off");
        }
        Ok(Some(Self { kind: header.u32(0), misc: header.u32(4) as u16, body }))
    }
}

/// One event's `perf_event_attr`, as far as it matters here.
#[derive(Clone, Copy, Default)]
pub(super) struct Attr {
    pub kind: u32,
    pub config: u64,
    /// Which fields end each of its records. It is zero without `sample_id_all`.
    pub sample_type: u64,
}

/// The thread, time and CPU of a record.
#[derive(Clone, Copy, Default)]
pub(super) struct SampleId {
    pub pid: u32,
    pub tid: u32,
    pub time_ns: u64,
    pub cpu: Option<u32>,
}

#[derive(Default)]
pub(super) struct Events {
    pub attrs: Vec<Attr>,
    by_id: FxHashMap<u64, usize>,
}

impl Events {
    pub fn with(attr: Attr) -> Self {
        Self { attrs: vec![attr], by_id: FxHashMap::default() }
    }

    pub fn add(&mut self, attr: &Fields, ids: &[u8]) {
        self.by_id.extend(ids.as_chunks().0.iter().map(|id| (u64::from_le_bytes(*id), self.attrs.len())));
        let sample_type = if attr.u64(40) & SAMPLE_ID_ALL == 0 { 0 } else { attr.u64(24) };
        self.attrs.push(Attr { kind: attr.u32(0), config: attr.u64(8), sample_type });
    }

    pub fn sample_id(&self, record: &Record) -> SampleId {
        let (body, mut sample_id) = (&record.body, SampleId::default());
        let mut end = body.0.len();
        let is_identified = self.attrs.first().is_some_and(|attr| attr.sample_type & sample::IDENTIFIER != 0);
        let index = self.by_id.get(&body.u64(end.saturating_sub(8))).filter(|_| is_identified);
        let sample_type = self.attrs.get(index.map_or(0, |index| *index)).map_or(0, |attr| attr.sample_type);
        let last_first = [sample::IDENTIFIER, sample::CPU, sample::STREAM_ID, sample::ID, sample::TIME, sample::TID];
        for field in last_first.into_iter().filter(|field| sample_type & field != 0) {
            end = end.saturating_sub(8);
            match field {
                sample::CPU => sample_id.cpu = Some(body.u32(end)),
                sample::TIME => sample_id.time_ns = body.u64(end),
                sample::TID => (sample_id.pid, sample_id.tid) = (body.u32(end), body.u32(end + 4)),
                _ => {}
            }
        }
        sample_id
    }
}
