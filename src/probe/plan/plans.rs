//! What planning makes of a module and of a probe.

use std::sync::Arc;

use super::{LoadedObject, Planner, Point, Source, mechanism};
use crate::addr::VirtAddr;
use crate::config::{Mechanism, Module, Probe, Subject};
use crate::error::Error;

pub(crate) struct ModulePlan {
    /// The module's settings; its probes are in `probes`.
    pub spec: Module,
    /// A bit per vCPU.
    pub vcpus: u64,
    pub probes: Vec<ProbePlan>,
}

pub(crate) struct ProbePlan {
    pub name: String,
    /// The module or program that the sites lie in.
    pub object: Option<Arc<LoadedObject>>,
    pub points: Vec<Point>,
    /// What a user must know to read its hits.
    pub notes: Vec<String>,
    /// Where execution must get before the points are armed, if anywhere.
    pub triggers: Vec<VirtAddr>,
    /// Finds more points when a jump leads somewhere new.
    pub planner: Planner,
}

impl ProbePlan {
    pub fn spec(&self) -> &Probe {
        &self.planner.spec
    }

    pub(super) fn is_hardware(&self) -> bool {
        self.spec().mechanism == Mechanism::Hardware
    }

    pub fn mechanism(&self) -> &'static str {
        let jumps = self.points.iter().filter(|point| point.jump.is_ok()).count();
        match self.spec().subject {
            Subject::Memory => "page",
            Subject::Event if Source::named(&self.spec().at[0].text).is_some_and(Source::has_own_exit) => "exit",
            _ if self.is_hardware() => "hardware",
            _ => mechanism::name(jumps, self.points.len() - jumps),
        }
    }

    /// An error that points at the probe's first site.
    pub(super) fn error(&self, message: &str) -> Error {
        self.spec().at[0].error(message)
    }
}
