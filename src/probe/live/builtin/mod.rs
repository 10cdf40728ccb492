//! Records that no probe makes.

pub(super) mod markers;
mod samples;

use std::sync::OnceLock;

use super::Engine;
use crate::addr::VirtAddr;
use crate::recording::{ModuleId, Phase, ProbeInfo, SiteId};

/// The pseudo-probes that markers and samples are accounted to. Each appears in the recording when first used.
#[derive(Default)]
pub(super) struct Builtins {
    module: OnceLock<ModuleId>,
    marker: OnceLock<SiteId>,
    sample: OnceLock<SiteId>,
}

impl Engine {
    fn builtin(&self, phase: Phase) -> SiteId {
        let (site, name) =
            if phase == Phase::Marker { (&self.builtins.marker, "marker") } else { (&self.builtins.sample, "sample") };
        *site.get_or_init(|| {
            let module = *self.builtins.module.get_or_init(|| self.recorder.add_module("guestflow", None));
            let mechanism = if phase == Phase::Marker { "port" } else { "timer" };
            let probe = self.recorder.add_probe(ProbeInfo {
                module,
                name: name.into(),
                when: name.into(),
                mechanism: mechanism.into(),
            });
            let site = self.recorder.add_site(probe, VirtAddr(0), None, phase);
            self.recorder.site_armed(site);
            site
        })
    }
}
