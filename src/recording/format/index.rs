//! The index at the end of a finished recording, with which a reader of a narrow range steps over most frames unread.

use std::fs::File;
use std::io;
use std::ops::Range;

use bincode::{Decode, Encode};

use super::codec;
use super::frame::{self, Body, Frame};
use super::summary::Summary;

const MAX_SEGMENTS_IN_RUN: u32 = 64;
/// Later segments stay out of an index that lists so many runs and probes, which bounds its size.
const MAX_ENTRIES: usize = 1 << 17;
/// The closing frame starts within so many bytes of the end.
const CLOSE_SIZE: u64 = 128;

/// Segments with no other frame among them.
#[derive(Encode, Decode)]
pub(crate) struct Run {
    pub start: u64,
    pub end: u64,
    segments: u32,
    /// Of all of them together.
    pub summary: Summary,
}

#[derive(Default)]
pub(super) struct Index {
    runs: Vec<Run>,
    /// Of the runs that are complete.
    entries: usize,
}

impl Index {
    /// Adds the segment that has these `bytes` of the file.
    pub fn add(&mut self, bytes: Range<u64>, summary: Summary) {
        let last = self.runs.last_mut();
        if let Some(run) = last.filter(|run| run.end == bytes.start && run.segments < MAX_SEGMENTS_IN_RUN) {
            (run.end, run.segments) = (bytes.end, run.segments + 1);
            return run.summary.merge(summary);
        }
        if self.entries >= MAX_ENTRIES {
            return;
        } else if self.runs.pop_if(|run| run.segments == 1).is_none() {
            self.entries += self.runs.last().map_or(0, |run| 1 + run.summary.probes.len());
        }
        self.runs.push(Run { start: bytes.start, end: bytes.end, segments: 1, summary });
    }

    /// The body of its frame, unless it would spare a reader nothing.
    pub fn finish(mut self) -> Option<Vec<u8>> {
        self.runs.pop_if(|run| run.segments == 1);
        (!self.runs.is_empty()).then(|| self.runs.iter().flat_map(sized).collect())
    }
}

fn sized(run: &Run) -> Vec<u8> {
    let mut bytes = Vec::new();
    codec::put_sized(&mut bytes, &codec::encode(run));
    bytes
}

/// The runs of a file of this `length`, in order. None if it has no intact index.
pub(crate) fn read(file: &File, length: u64) -> io::Result<Vec<Run>> {
    let mut last = Frame::find(file, length.saturating_sub(CLOSE_SIZE), length)?;
    while let Some(earlier) = last.filter(|it| it.end() < length) {
        last = Frame::find(file, earlier.end(), length)?;
    }
    let Some(close) = last.filter(|it| it.kind == frame::CLOSE && it.end() == length) else { return Ok(Vec::new()) };
    let Some((_, offset)) = close.summary(file)?.and_then(|it| codec::decode::<(u64, u64)>(&it).ok()) else {
        return Ok(Vec::new());
    };
    let index = Frame::find(file, offset, length)?.filter(|it| it.kind == frame::INDEX && it.end() == close.offset);
    // A true index is far smaller than the segments that it lists.
    let index = index.filter(|it| u64::from(it.raw_size) < length);
    let body = index.map(|index| index.body(file)).transpose()?.flatten().and_then(Body::expand).unwrap_or_default();
    let mut rest = &body[..];
    let runs = std::iter::from_fn(|| codec::decode::<Run>(codec::take_sized(&mut rest)?).ok());
    Ok(runs.take(MAX_ENTRIES).filter(|run| run.start < run.end && run.end <= offset).collect())
}
