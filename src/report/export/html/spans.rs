//! The calls and ranges of the page's timeline. The page makes an instant of each other record.

use serde_json::json;

use super::parts::Parts;
use crate::error::Result;
use crate::recording::{Record, Recording};
use crate::report::{Filter, spans};

const PART_SPANS: usize = 20_000;

/// Writes those that have a record among the `held`, and returns how many records pass `filter`.
///
/// A span is its lane, start and length, the seq of its first record and how far on its last is, and why it has no duration.
/// If its first record is not held, it has its name too.
pub(super) fn write(recording: &Recording, filter: &Filter, held: &[u64], parts: &mut Parts<'_>) -> Result<u64> {
    let (mut pending, is_held) = (Vec::new(), |record: &Record| held.binary_search(&record.seq()).is_ok());
    let passing = spans::walk(recording, filter, |piece| {
        let (first, remark) = (piece.first.seq(), piece.remark());
        if (piece.end_ns.is_some() || remark.is_some()) && (is_held(piece.first) || piece.last.is_some_and(is_held)) {
            let (length, last) =
                (piece.end_ns.map(|end| end - piece.start_ns), piece.last.map_or(0, |last| last.seq() - first));
            let mut span = vec![piece.lane.into(), piece.start_ns.into(), json!(length), first.into(), last.into()];
            let name = (!is_held(piece.first)).then(|| piece.name());
            span.extend(
                (remark.is_some() || name.is_some()).then(|| [json!(remark), json!(name)]).into_iter().flatten(),
            );
            pending.push(span);
        }
        if pending.len() == PART_SPANS {
            parts.write("spans", &std::mem::take(&mut pending))?;
        }
        Ok(())
    })?;
    parts.write("spans", &pending).map(|_| passing)
}
