//! Each vCPU's branch trace, as a debugger starts, stops and reads it.

use std::collections::BTreeMap;

use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::probe::debug::Order;
use crate::pt::exchange::export::Recent;
use crate::tracer::Tracer;

const MAX_BLOCKS: u64 = 1 << 20;

pub(super) struct History<'a> {
    tracer: &'a Tracer,
    traced: BTreeMap<u32, Traced>,
}

struct Traced {
    /// How many of the newest blocks the debugger gets.
    blocks: u64,
    /// The trace was off before, and so ends with the debugger's interest.
    is_own: bool,
    /// Kept until the guest runs again.
    copy: Option<Recent>,
}

impl<'a> History<'a> {
    pub fn new(tracer: &'a Tracer) -> Self {
        Self { tracer, traced: BTreeMap::new() }
    }

    pub fn vcpus(&self) -> u32 {
        self.tracer.session().vm.layout.vcpus
    }

    /// Those of the vCPUs that the run can trace.
    pub fn can_trace(&self, vcpu: u32) -> bool {
        vcpu < self.vcpus() && self.tracer.session().flow.get().is_none_or(|flow| flow.has_stream(vcpu))
    }

    pub fn traced(&self) -> Vec<u32> {
        self.traced.keys().copied().collect()
    }

    /// What the run has traced before is part of it too.
    pub fn start(&mut self, vcpu: u32, blocks: u64) -> Result<()> {
        if self.traced.contains_key(&vcpu) {
            bail!("vCPU {vcpu} is traced already");
        }
        self.tracer.provide_flow()?;
        let is_own = !self.tracer.session().flow.get().is_some_and(|flow| flow.is_on(vcpu));
        self.tracer.switch_flow(Some(vcpu), true)?;
        self.traced.insert(vcpu, Traced { blocks: blocks.min(MAX_BLOCKS), is_own, copy: None });
        Ok(())
    }

    pub fn stop(&mut self, vcpu: u32) -> Result<()> {
        match self.traced.remove(&vcpu) {
            Some(Traced { is_own: true, .. }) => {
                self.flush(vcpu).and_then(|()| self.tracer.switch_flow(Some(vcpu), false))
            }
            Some(_) => Ok(()),
            None => bail!("vCPU {vcpu} is not traced"),
        }
    }

    pub fn stop_all(&mut self) -> Result<()> {
        self.traced().into_iter().try_for_each(|vcpu| self.stop(vcpu))
    }

    /// The guest is about to run.
    pub fn forget_copies(&mut self) {
        self.traced.values_mut().for_each(|traced| traced.copy = None);
    }

    /// Whether the trace has been read since the guest last ran.
    pub fn is_known(&self, vcpu: u32) -> bool {
        self.traced.get(&vcpu).is_some_and(|traced| traced.copy.is_some())
    }

    pub fn pc(&self, vcpu: u32) -> Option<VirtAddr> {
        Some(self.tracer.session().stops.registers(vcpu)?.cpu.pc())
    }

    fn flush(&self, vcpu: u32) -> Result<()> {
        let stops = &self.tracer.session().stops;
        if stops.has_ended(vcpu) || self.tracer.has_ended() { Ok(()) } else { stops.order(vcpu, Order::FlushTrace) }
    }

    /// The newest of what `vcpu` has run, up to where it stands.
    pub fn read(&mut self, vcpu: u32) -> Result<&Recent> {
        let recording =
            (!self.is_known(vcpu)).then(|| self.flush(vcpu).and_then(|()| self.tracer.snapshot())).transpose()?;
        let Some(traced) = self.traced.get_mut(&vcpu) else { bail!("vCPU {vcpu} is not traced") };
        if let Some(recording) = recording.filter(|recording| recording.has_branch_trace()) {
            traced.copy =
                recording.branch_trace()?.stream(vcpu).map(|stream| Recent::of(stream, traced.blocks as usize));
        }
        Ok(traced.copy.get_or_insert_default())
    }
}
