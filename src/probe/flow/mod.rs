//! The branch trace while the guest runs: a [`Source`] makes the packets, and a [`Stream`] on each vCPU drives it.

mod code;
mod hardware;
mod software;
mod source;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use iced_x86::Instruction;

use self::code::Code;
pub(crate) use self::code::Target;
use self::source::Collector;
pub(crate) use self::source::Source;
use super::jump::Passage;
use super::plan::FlowPlan;
use crate::error::{Result, bail};
use crate::recording::Chunker;
use crate::recording::branches::{Fact, StreamInfo};
use crate::symbols::Program;
use crate::vm::Vcpu;
use crate::x86::Cpu;

/// How long packets may wait before they are in the file.
const FLUSH_INTERVAL: Duration = Duration::from_millis(200);

/// Every source, the best first.
pub(crate) fn sources() -> [Box<dyn Source>; 2] {
    [Box::new(hardware::Hardware::default()), Box::new(software::Software::default())]
}

/// A plan with a source that can carry it out.
pub(crate) struct Prepared(FlowPlan, Box<dyn Source>);

impl Prepared {
    pub fn new(mut plan: FlowPlan, program: &Program) -> Result<Self> {
        let (mut source, settings) = source::choose(&plan.spec, sources().into())?;
        plan.ranges = source.prepare(plan.ranges, &settings, program)?;
        Ok(Self(plan, source))
    }

    pub fn start(self, target: Target) -> Result<BranchTrace> {
        let Self(FlowPlan { spec, ranges, vcpus }, source) = self;
        let trace = BranchTrace { source, code: Code::new(target, ranges), vcpus, keep: spec.keep, wanted: 0.into() };
        trace.switch(None, spec.enabled).map(|()| trace)
    }
}

/// What all vCPUs share.
pub(crate) struct BranchTrace {
    source: Box<dyn Source>,
    code: Code,
    /// A bit for each vCPU that has a stream.
    vcpus: u64,
    keep: Option<u64>,
    /// A bit for each that is to be traced now. It changes under a hold, which orders it before any vCPU's next read.
    wanted: AtomicU64,
}

impl BranchTrace {
    pub fn has_stream(&self, vcpu: u32) -> bool {
        self.vcpus.checked_shr(vcpu).is_some_and(|bits| bits & 1 == 1)
    }

    pub fn is_on(&self, vcpu: u32) -> bool {
        self.has_stream(vcpu) && self.wanted.load(Relaxed) >> vcpu & 1 == 1
    }

    /// Starts or stops the branch trace of one vCPU, or of all that have one.
    pub fn switch(&self, vcpu: Option<u32>, is_on: bool) -> Result<()> {
        let vcpus = match vcpu {
            Some(vcpu) if !self.has_stream(vcpu) => bail!("vCPU {vcpu} has no branch trace; see `vcpus` under [flow]"),
            Some(vcpu) => 1 << vcpu,
            None => self.vcpus,
        };
        let switched = |wanted: u64| if is_on { wanted | vcpus } else { wanted & !vcpus };
        if switched(self.wanted.load(Relaxed)) == self.wanted.load(Relaxed) {
            return Ok(());
        }
        let hold = self.code.target.pause.hold();
        let before = self.wanted.swap(switched(self.wanted.load(Relaxed)), Relaxed);
        // No vCPU may run a stub before its stream has heard of the switch.
        self.code.target.patches.touch(&hold);
        if (before == 0) != (switched(before) == 0) { self.source.arm(&self.code, &hold, is_on) } else { Ok(()) }
    }
}

/// One vCPU's stream.
pub(crate) struct Stream<'e> {
    flow: &'e BranchTrace,
    bit: u64,
    collector: Box<dyn Collector + 'e>,
    chunker: Chunker<'e>,
    is_on: bool,
    drained_at: Instant,
}

impl<'e> Stream<'e> {
    /// A vCPU that is not to be traced has a stream too, which stays switched off.
    pub fn new(flow: &'e BranchTrace, vcpu: &Vcpu<'_>) -> Result<Self> {
        let ((info, collector), recorder) = (flow.source.collector(&flow.code, vcpu)?, &flow.code.target.recorder);
        if flow.has_stream(vcpu.index) {
            let info = StreamInfo { vcpu: vcpu.index, source: flow.source.name().into(), keep: flow.keep, ..info };
            recorder.add_fact(Fact::Stream(vcpu.index, info));
        }
        let chunker = Chunker::new(vcpu.index, |head, bytes| {
            recorder.add_chunk(head, bytes);
            Ok(())
        });
        let mut stream =
            Self { flow, bit: 1 << vcpu.index, collector, chunker, is_on: false, drained_at: Instant::now() };
        stream.apply_switch().map(|_| stream)
    }

    /// Whether the trace has just been started.
    fn apply_switch(&mut self) -> Result<bool> {
        let is_wanted = self.flow.wanted.load(Relaxed) & self.bit != 0;
        let has_changed = std::mem::replace(&mut self.is_on, is_wanted) != is_wanted;
        if has_changed {
            self.collector.switch(is_wanted)?;
        }
        Ok(has_changed && is_wanted)
    }

    /// The vCPU has stopped at `instruction`, and the probes there have yet to fire.
    pub fn before(&mut self, cpu: &Cpu, instruction: &Instruction) -> Result<()> {
        self.apply_switch()?;
        self.collector.before(cpu, instruction)
    }

    /// They have fired, and may have started the trace right here.
    pub fn resume(&mut self, cpu: &Cpu, instruction: &Instruction) -> Result<()> {
        if self.apply_switch()? { self.collector.before(cpu, instruction) } else { Ok(()) }
    }

    /// `instruction` has completed, leaving the registers `cpu`, and the probes after it have fired.
    pub fn after(&mut self, cpu: &Cpu, instruction: &Instruction) -> Result<()> {
        if self.flow.wanted.load(Relaxed) & self.bit != 0 {
            self.apply_switch()?;
        }
        self.collector.after(cpu, instruction)?;
        self.apply_switch()?;
        self.collector.drain(&mut self.chunker, false)
    }

    /// A stub has logged one side of a stop. The trace is switched only between two readings of a log.
    pub fn logged(&mut self, passage: &Passage<'_>) {
        self.collector.logged(passage);
    }

    /// The vCPU is about to enter the guest, with sites that have changed. True if following that took a hold.
    pub fn follow_sites(&mut self) -> Result<bool> {
        self.apply_switch()?;
        self.flow.source.follow_rewrites(&self.flow.code)
    }

    pub fn tick(&mut self) -> Result<()> {
        self.apply_switch()?;
        let is_due = self.drained_at.elapsed() >= FLUSH_INTERVAL;
        if is_due {
            self.drained_at = Instant::now();
        }
        self.collector.drain(&mut self.chunker, is_due)
    }

    /// Writes out all that has led to `cpu`, where the vCPU waits for a debugger.
    pub fn suspend(&mut self, cpu: &Cpu) -> Result<()> {
        self.collector.suspend(cpu)?;
        self.collector.drain(&mut self.chunker, true)
    }

    /// The vCPU goes on from `cpu` after waiting for a debugger, which may have moved it or started the trace.
    pub fn go_on(&mut self, cpu: &Cpu) -> Result<()> {
        self.apply_switch()?;
        self.collector.go_on(cpu)
    }

    pub fn finish(mut self, cpu: &Cpu) -> Result<()> {
        self.apply_switch()?;
        self.collector.finish(cpu)?;
        self.collector.drain(&mut self.chunker, true)
    }
}
