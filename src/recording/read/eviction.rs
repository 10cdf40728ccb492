//! Which rows `max_records` and `clear` have evicted.
//!
//! The reader works this out from the rows that it finds, so the answer is right wherever the file ends.

use rustc_hash::FxHashMap;

use crate::recording::format::catalog::Catalog;
use crate::recording::format::model::{ModuleId, ProbeId};
use crate::recording::format::summary::Summary;

/// A probe's readable rows in the file.
#[derive(Clone, Copy, Default)]
pub(super) struct Present {
    pub kept: u64,
    pub evicted: u64,
}

/// Counts rows from the newest back.
pub(super) struct RowCounts<'a> {
    catalog: &'a Catalog,
    pub probes: FxHashMap<ProbeId, Present>,
    /// The seq of each module's last evicted row.
    pub last_evicted: FxHashMap<ModuleId, u64>,
    /// How many more rows each module may keep.
    room: FxHashMap<ModuleId, u64>,
}

impl<'a> RowCounts<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        let room = catalog.modules.iter().filter_map(|(id, module)| Some((*id, module.max_records?))).collect();
        Self { catalog, probes: FxHashMap::default(), last_evicted: catalog.cleared.clone(), room }
    }

    /// Whether the segment may hold both kept and evicted rows of one module.
    pub fn splits(&self, summary: &Summary) -> bool {
        let mut modules = FxHashMap::<ModuleId, u64>::default();
        for (probe, rows) in &summary.probes {
            if let Some(probe) = self.catalog.probes.get(probe) {
                *modules.entry(probe.module_id).or_default() += u64::from(*rows);
            }
        }
        modules.into_iter().any(|(module, rows)| {
            self.last_evicted.get(&module).is_some_and(|last| (summary.seq.least..summary.seq.greatest).contains(last))
                || self.room.get(&module).is_some_and(|room| (1..rows).contains(room))
        })
    }

    /// Counts `rows` that share one fate, and of which none is newer than `seq`.
    pub fn count(&mut self, probe: ProbeId, rows: u64, seq: u64) {
        let Some(module) = self.catalog.probes.get(&probe).map(|probe| probe.module_id) else { return };
        let present = self.probes.entry(probe).or_default();
        let room = self.room.get_mut(&module);
        if self.last_evicted.get(&module).is_some_and(|last| seq <= *last) {
            present.evicted += rows;
        } else if room.as_deref() == Some(&0) {
            self.last_evicted.insert(module, seq);
            present.evicted += rows;
        } else {
            present.kept += rows;
            if let Some(room) = room {
                *room = room.saturating_sub(rows);
            }
        }
    }
}
