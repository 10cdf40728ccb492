//! What a kind of event has to say and do.

use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;

use crate::addr::VirtAddr;
use crate::probe::hit::{HitContext, HitCounts, RowBuilder};
use crate::probe::notify::Kind;
use crate::recording::{ModuleId, Phase, ProbeId, ProbeInfo, Recorder, Row, SiteId};
use crate::sync::lock;
use crate::vm::Event;

pub(crate) trait EventKind: Send + Sync {
    /// The family that subscribers know it by, and its operations.
    fn operations(&self) -> (Kind, &'static [&'static str]);

    fn wants(&self, event: &Event) -> bool;

    /// Makes the record for an event that it wants. The vCPU has no hold.
    fn record(&self, event: &Event, now: HitContext<'_>, rows: &mut RowBuilder<'_>, probes: &PseudoProbes);
}

/// The probe that a kind's records are accounted to.
pub(crate) struct PseudoProbe {
    pub name: &'static str,
    pub mechanism: &'static str,
    pub phase: Phase,
}

/// Each appears in the recording when it is first used.
pub(crate) struct PseudoProbes {
    recorder: Arc<Recorder>,
    hits: Arc<HitCounts>,
    module: OnceLock<ModuleId>,
    sites: Mutex<FxHashMap<&'static str, (ProbeId, SiteId)>>,
}

impl PseudoProbes {
    pub fn new(recorder: Arc<Recorder>, hits: Arc<HitCounts>) -> Self {
        Self { recorder, hits, module: OnceLock::new(), sites: Mutex::default() }
    }

    /// Counts a hit of `probe`, and begins its row.
    pub fn hit(&self, probe: &PseudoProbe, vcpu: u32, addr: VirtAddr) -> Row {
        let (&PseudoProbe { name, mechanism, phase }, recorder) = (probe, &self.recorder);
        let (id, site) = *lock(&self.sites).entry(name).or_insert_with(|| {
            let module = *self.module.get_or_init(|| recorder.add_module("guestflow", None));
            let info = ProbeInfo { module, name: name.into(), when: name.into(), mechanism: mechanism.into() };
            let id = recorder.add_probe(info);
            let site = recorder.add_site(id, VirtAddr(0), None, phase);
            recorder.site_armed(site);
            (id, site)
        });
        self.hits.add(id, 1);
        Row::new(vcpu, site, addr, None)
    }
}
