//! The code that a branch trace follows.

use crate::config::{Config, Flow, Module};
use crate::error::{Result, bail};
use crate::symbols::{CodeRange, Program};
use crate::units;

/// With less, a stream might keep no point at which decoding can start.
const MIN_KEEP: u64 = 8 << 10;
const MAX_RANGES: usize = 1_000_000;

pub(crate) struct FlowPlan {
    pub spec: Flow,
    /// In order and disjoint.
    pub ranges: Vec<CodeRange>,
    /// A bit per vCPU.
    pub vcpus: u64,
}

impl FlowPlan {
    /// For a run without a branch trace.
    pub fn refuse_switches(modules: &[Module]) -> Result<()> {
        let mut probes = modules.iter().flat_map(|module| &module.probes);
        let switch = probes.find(|probe| probe.flow.is_some()).and_then(|probe| probe.at.first());
        let mistake = "this probe switches the branch trace, and there is none; add --flow GLOB or a [flow] table";
        switch.map_or(Ok(()), |at| Err(at.error(mistake)))
    }

    /// `None` if `config` asks for no branch trace.
    pub fn new(config: &Config, program: &Program) -> Result<Option<Self>> {
        let Some(spec) = config.flow.clone() else { return Self::refuse_switches(&config.modules).map(|()| None) };
        if spec.ranges.is_empty() {
            bail!("the branch trace has no ranges; add --flow GLOB, or `ranges` under [flow]");
        } else if spec.keep.is_some_and(|keep| keep < MIN_KEEP) {
            bail!("the branch trace must keep at least {}; raise `keep`", units::size(MIN_KEEP));
        }
        let mut ranges = Vec::new();
        for at in &spec.ranges {
            ranges.extend(program.code_ranges(at)?);
            if ranges.len() > MAX_RANGES {
                return Err(at.error(format_args!("the ranges name more than the limit of {MAX_RANGES} functions")));
            }
        }
        let cpus = config.guest.cpus;
        let vcpus = super::vcpu_mask(spec.vcpus.as_deref(), cpus, "[flow]")?.unwrap_or(u64::MAX >> (64 - cpus));
        Ok(Some(Self { spec, ranges: CodeRange::merge(ranges), vcpus }))
    }
}
