//! Which rows `max_records` and `clear` have evicted.
//!
//! The reader works this out from the rows that it finds, so the answer is right wherever the file ends.

use rustc_hash::FxHashMap;

use super::Recording;
use crate::error::Result;
use crate::recording::format::frame::Frame;
use crate::recording::format::model::{ModuleId, ProbeId};
use crate::recording::format::row::Entry;
use crate::recording::format::segment::{Decoder, Summary};

/// A probe's readable rows in the file.
#[derive(Clone, Copy, Default)]
pub(super) struct Present {
    pub kept: u64,
    pub evicted: u64,
}

pub(super) struct Census {
    pub probes: FxHashMap<ProbeId, Present>,
    /// Each module's rows up to this seq are evicted.
    pub floors: FxHashMap<ModuleId, u64>,
    /// How many more rows each module may keep.
    room: FxHashMap<ModuleId, u64>,
}

/// Counts from the newest row back, decoding only the segments in which a module's floor lies.
pub(super) fn census(recording: &Recording) -> Result<Census> {
    let catalog = &recording.catalog;
    let room = catalog.modules.iter().filter_map(|(id, module)| Some((*id, module.max_records?))).collect();
    let mut census = Census { probes: FxHashMap::default(), floors: catalog.cleared.clone(), room };
    for frame in recording.segments.iter().rev() {
        let summary = recording.summary(frame)?;
        if recording.has_holes || census.splits(recording, &summary) {
            for (seq, probe) in readable_rows(recording, frame)?.into_iter().rev() {
                census.count(recording, probe, 1, seq);
            }
        } else {
            for (probe, rows) in summary.probes {
                census.count(recording, probe, rows.into(), summary.seq.1);
            }
        }
    }
    Ok(census)
}

impl Census {
    /// Whether the segment may hold both kept and evicted rows of one module.
    fn splits(&self, recording: &Recording, summary: &Summary) -> bool {
        let mut modules = FxHashMap::<ModuleId, u64>::default();
        for (probe, rows) in &summary.probes {
            if let Some(probe) = recording.catalog.probes.get(probe) {
                *modules.entry(probe.module_id).or_default() += u64::from(*rows);
            }
        }
        modules.into_iter().any(|(module, rows)| {
            self.floors.get(&module).is_some_and(|floor| (summary.seq.0..summary.seq.1).contains(floor))
                || self.room.get(&module).is_some_and(|room| (1..rows).contains(room))
        })
    }

    /// Counts `rows` that share one fate, and of which none is newer than `seq`.
    fn count(&mut self, recording: &Recording, probe: ProbeId, rows: u64, seq: u64) {
        let Some(module) = recording.catalog.probes.get(&probe).map(|probe| probe.module_id) else { return };
        let present = self.probes.entry(probe).or_default();
        let room = self.room.get_mut(&module);
        if self.floors.get(&module).is_some_and(|floor| seq <= *floor) {
            present.evicted += rows;
        } else if room.as_deref() == Some(&0) {
            self.floors.insert(module, seq);
            present.evicted += rows;
        } else {
            present.kept += rows;
            if let Some(room) = room {
                *room = room.saturating_sub(rows);
            }
        }
    }
}

fn readable_rows(recording: &Recording, frame: &Frame) -> Result<Vec<(u64, ProbeId)>> {
    let (mut decoder, mut entry, mut rows) = (Decoder::new(recording.body(frame)?), Entry::default(), Vec::new());
    while let Some(site) = decoder.next(&recording.catalog, &mut entry).map_err(|_| recording.unreadable(frame))? {
        if recording.catalog.explains(&entry.row) {
            rows.push((entry.seq, site.probe));
        }
    }
    Ok(rows)
}
