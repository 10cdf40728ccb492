//! Finding the intact frames of a file, and saying what is lost between them.

use std::ops::Range;

use super::{Recording, Wanted};
use crate::error::{Error, Result};
use crate::recording::format::catalog::Item;
use crate::recording::format::codec::{self, Undecodable};
use crate::recording::format::frame::{self, Body, Frame};
use crate::recording::format::index::Run;
use crate::recording::format::summary::Summary;
use crate::recording::format::writer::item_budget;

const MAX_DAMAGE_WARNINGS: usize = 20;

/// Unreadable bytes, and the last seq before them.
struct Damage {
    bytes: Range<u64>,
    after_seq: u64,
}

impl Recording {
    /// Takes in the frames that it has not seen yet. The last one of a file that `is_live` may be half written.
    ///
    /// It steps over the `unwanted` runs, which are in order.
    pub(super) fn scan(&mut self, length: u64, is_live: bool, wanted: Wanted<'_>, unwanted: &[Run]) -> Result<()> {
        frame::check_preamble(&self.file, length)?;
        let mut budget = item_budget(length);
        let (mut intact, mut next_items) = self.scanned;
        let (mut searched, is_first_scan) = (intact, intact == frame::PREAMBLE_SIZE);
        let mut damage = Vec::new();
        while let Some(frame) = Frame::find(&self.file, searched, length)?.filter(|frame| frame.end() <= length) {
            if let Ok(run) = unwanted.binary_search_by_key(&frame.offset, |run| run.start).map(|index| &unwanted[index])
                && frame.offset == intact
                && damage.is_empty()
            {
                (searched, intact, self.last_seq) = (run.end, run.end, self.last_seq.max(run.summary.seq.greatest));
                self.vcpus |= run.summary.vcpus;
                self.skipped.push(run.summary.clone());
                continue;
            }
            searched = frame.end();
            let Some(summary) = frame.summary(&self.file)? else { continue };
            let is_unwanted = frame.is_segment() && codec::decode(&summary).is_ok_and(|summary| !wanted(&summary));
            let Some(body) = (if is_unwanted { Some(Body::default()) } else { frame.body(&self.file)? }) else {
                continue;
            };
            if frame.offset > intact {
                damage.push(Damage { bytes: intact..frame.offset, after_seq: self.last_seq });
            }
            intact = frame.end();
            let malformed = |_| Error::new(format!("the frame at byte {} is malformed", frame.offset));
            match frame.kind {
                frame::ITEMS => {
                    let number: u64 = codec::decode(&summary).map_err(malformed)?;
                    if number >= next_items {
                        let remaining = budget.checked_sub(frame.raw_size.into());
                        budget =
                            remaining.ok_or_else(|| Error::new("its catalog is out of all proportion to its size"))?;
                        self.has_holes |= number > next_items;
                        next_items = number.saturating_add(1);
                        self.take_items(frame, body).map_err(malformed)?;
                    }
                }
                frame::ROWS | frame::COLUMNS => {
                    let summary: Summary = codec::decode(&summary).map_err(malformed)?;
                    if summary.seq.least <= self.last_seq || summary.seq.least > summary.seq.greatest {
                        return Err(malformed(Undecodable::Malformed));
                    }
                    self.report(&mut damage, Some(summary.seq.least - 1));
                    self.last_seq = summary.seq.greatest;
                    self.vcpus |= summary.vcpus;
                    self.segments.push(frame);
                }
                frame::BRANCHES => self.chunks.add(frame, &summary).ok_or(Undecodable::Malformed).map_err(malformed)?,
                frame::CLOSE => {
                    let last_seq = codec::decode(&summary).map_err(malformed)?;
                    self.report(&mut damage, Some(last_seq));
                    self.last_seq = self.last_seq.max(last_seq);
                    self.closed = true;
                }
                _ => {}
            }
        }
        self.scanned = (intact, next_items);
        if intact < length && (self.closed || !is_live) {
            damage.push(Damage { bytes: intact..length, after_seq: self.last_seq });
        }
        self.report(&mut damage, self.closed.then_some(self.last_seq));
        // A last frame of items may be lost without a later one to show the gap.
        self.has_holes |= self.closed && self.catalog.end.is_none();
        if is_first_scan {
            self.header = self.catalog.header.take().ok_or_else(|| Error::new("its header is damaged or cut off"))?;
        }
        Ok(())
    }

    fn take_items(&mut self, frame: Frame, body: Body) -> Result<(), Undecodable> {
        for item in items(&body.expand().ok_or(Undecodable::Malformed)?) {
            self.has_holes |= item.and_then(|item| self.catalog.apply(item)).is_none();
        }
        self.item_frames.push(frame);
        Ok(())
    }

    /// Warns of `damage`, now that the last seq that it could have held is known, or never will be.
    fn report(&mut self, damage: &mut Vec<Damage>, through_seq: Option<u64>) {
        for Damage { bytes, after_seq } in damage.drain(..) {
            let loss = match through_seq {
                Some(last) if last > after_seq => format!("any records with seq {}..{last} are lost", after_seq + 1),
                Some(_) => "they held no records".into(),
                None => format!("any records after seq {after_seq} are lost"),
            };
            if self.warnings.len() < MAX_DAMAGE_WARNINGS {
                self.warnings.push(format!("bytes {}..{} are damaged or cut off; {loss}", bytes.start, bytes.end - 1));
            } else if self.warnings.len() == MAX_DAMAGE_WARNINGS {
                self.warnings.push("there is more damage; each probe's account shows what it lost".into());
            }
        }
    }
}

/// The items in a frame's body, stepping over unknown kinds. `None` stands for one that cannot be read.
pub(super) fn items(mut body: &[u8]) -> impl Iterator<Item = Option<Item>> {
    let sized = std::iter::from_fn(move || {
        (!body.is_empty()).then(|| codec::take_sized(&mut body).unwrap_or_else(|| &std::mem::take(&mut body)[..0]))
    });
    sized.filter_map(|bytes| match codec::decode(bytes) {
        Err(Undecodable::UnknownVariant("Item")) => None,
        decoded => Some(decoded.ok()),
    })
}
