//! Sharing out the four debug registers among hardware probes.

use std::collections::BTreeSet;

use super::ModulePlan;
use crate::addr::VirtAddr;
use crate::error::{Result, bail};

const AVAILABLE: usize = 4;

pub(crate) struct DebugRegisters {
    taken: BTreeSet<VirtAddr>,
    /// Whether they fire on this host, for this guest.
    work: bool,
}

impl DebugRegisters {
    pub fn new(taken: impl IntoIterator<Item = VirtAddr>, work: bool) -> Self {
        Self { taken: taken.into_iter().collect(), work }
    }

    pub fn claim(&mut self, addrs: impl IntoIterator<Item = VirtAddr>) -> Result<()> {
        self.taken.extend(addrs);
        match self.taken.len() {
            needed if needed > AVAILABLE => bail!(
                "hardware probes need {needed} debug registers, and there are {AVAILABLE}; use mechanism = \"trap\" for the rest"
            ),
            1.. if !self.work => {
                bail!("hardware breakpoints do not fire on this host for this guest; use mechanism = \"trap\"")
            }
            _ => Ok(()),
        }
    }

    /// Claims those of the modules that start enabled. An error points at the first probe that has to go without.
    pub fn claim_for(mut self, plans: &[ModulePlan]) -> Result<()> {
        let enabled = plans.iter().filter(|plan| plan.spec.enabled).flat_map(|plan| &plan.probes);
        enabled.filter(|probe| probe.is_hardware()).try_for_each(|probe| {
            self.claim(probe.points.iter().map(|point| point.addr)).map_err(|error| probe.error(&error.to_string()))
        })
    }
}
