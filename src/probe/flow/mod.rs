//! The branch trace while the guest runs: a [`Source`] makes the packets, and a [`Follower`] on each vCPU drives it.

mod code;
mod hardware;
mod software;
mod source;
mod spool;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use iced_x86::Instruction;

use self::code::Code;
use self::source::Tap;
pub(crate) use self::source::{Source, sources};
use self::spool::Spool;
use super::live::Engine;
use super::plan::FlowPlan;
use crate::error::{Result, bail};
use crate::recording::branches::{Fact, StreamInfo};
use crate::symbols::Program;
use crate::vm::{Ending, Vcpu};
use crate::x86::Cpu;

/// How long packets may wait before they are in the file.
const FLUSH_INTERVAL: Duration = Duration::from_millis(200);

/// A plan with a source that can carry it out.
pub(crate) struct Prepared(FlowPlan, Box<dyn Source>);

impl Prepared {
    pub fn new(mut plan: FlowPlan, program: &Program) -> Result<Self> {
        let (mut source, settings) = source::choose(&plan.spec)?;
        plan.ranges = source.prepare(plan.ranges, &settings, program)?;
        Ok(Self(plan, source))
    }

    /// Makes it the engine's branch trace.
    pub fn install(self, engine: &Engine) -> Result<()> {
        let Self(FlowPlan { spec, ranges, vcpus }, source) = self;
        engine.flow.get_or_init(|| Flow {
            source,
            code: Code::new(engine, ranges),
            vcpus,
            keep: spec.keep,
            wanted: 0.into(),
        });
        engine.switch_flow(None, spec.enabled)
    }
}

/// What all vCPUs share.
pub(crate) struct Flow {
    source: Box<dyn Source>,
    code: Code,
    /// A bit for each vCPU that has a stream.
    vcpus: u64,
    keep: Option<u64>,
    /// A bit for each that is to be traced now. It changes under a hold, which orders it before any vCPU's next read.
    wanted: AtomicU64,
}

impl Flow {
    fn has_stream(&self, vcpu: u32) -> bool {
        self.vcpus.checked_shr(vcpu).is_some_and(|bits| bits & 1 == 1)
    }
}

impl Engine {
    /// Starts or stops the branch trace of one vCPU, or of all that have one.
    pub fn switch_flow(&self, vcpu: Option<u32>, is_on: bool) -> Result<()> {
        let Some(flow) = self.flow.get() else {
            bail!("this run has no branch trace; start it with --flow GLOB or a [flow] table");
        };
        let vcpus = match vcpu {
            Some(vcpu) if !flow.has_stream(vcpu) => bail!("vCPU {vcpu} has no branch trace; see `vcpus` under [flow]"),
            Some(vcpu) => 1 << vcpu,
            None => flow.vcpus,
        };
        let switched = |wanted: u64| if is_on { wanted | vcpus } else { wanted & !vcpus };
        if switched(flow.wanted.load(Relaxed)) == flow.wanted.load(Relaxed) {
            return Ok(());
        }
        let hold = self.vm.crew.hold();
        let before = flow.wanted.swap(switched(flow.wanted.load(Relaxed)), Relaxed);
        if (before == 0) != (switched(before) == 0) { flow.source.arm(self, &flow.code, &hold, is_on) } else { Ok(()) }
    }

    /// A probe may also fire on a vCPU without a stream, and does nothing there.
    pub fn switch_flow_from_probe(&self, vcpu: u32, is_on: bool) {
        if self.flow.get().is_some_and(|flow| flow.has_stream(vcpu))
            && let Err(error) = self.switch_flow(Some(vcpu), is_on)
        {
            self.vm.crew.end(Ending::Failed(error));
        }
    }
}

/// One vCPU's stream.
pub(crate) struct Follower<'e> {
    flow: &'e Flow,
    bit: u64,
    tap: Box<dyn Tap + 'e>,
    spool: Spool<'e>,
    is_on: bool,
    drained_at: Instant,
}

impl<'e> Follower<'e> {
    /// `None` in a run without a branch trace. A vCPU without a stream has a follower too, which stays switched off.
    pub fn new(engine: &'e Engine, vcpu: &Vcpu<'_>) -> Result<Option<Self>> {
        let Some(flow) = engine.flow.get() else { return Ok(None) };
        let (info, tap) = flow.source.tap(engine, &flow.code, vcpu)?;
        if flow.has_stream(vcpu.index) {
            let info = StreamInfo { vcpu: vcpu.index, source: flow.source.name().into(), keep: flow.keep, ..info };
            engine.recorder.add_fact(Fact::Stream(vcpu.index, info));
        }
        let spool = Spool::new(&engine.recorder, vcpu.index);
        let mut follower = Self { flow, bit: 1 << vcpu.index, tap, spool, is_on: false, drained_at: Instant::now() };
        follower.obey_switch()?;
        Ok(Some(follower))
    }

    /// Whether the trace has just been started.
    fn obey_switch(&mut self) -> Result<bool> {
        let is_wanted = self.flow.wanted.load(Relaxed) & self.bit != 0;
        let has_changed = std::mem::replace(&mut self.is_on, is_wanted) != is_wanted;
        if has_changed {
            self.tap.switch(is_wanted)?;
        }
        Ok(has_changed && is_wanted)
    }

    /// Runs `fire`, which fires the probes before `instruction` and so may start or stop the trace.
    pub fn before(&mut self, cpu: &Cpu, instruction: &Instruction, fire: impl FnOnce()) -> Result<()> {
        self.obey_switch()?;
        self.tap.before(cpu, instruction)?;
        fire();
        if self.obey_switch()? { self.tap.before(cpu, instruction) } else { Ok(()) }
    }

    /// `instruction` has completed, leaving the registers `cpu`, and the probes after it have fired.
    pub fn after(&mut self, cpu: &Cpu, instruction: &Instruction) -> Result<()> {
        if self.flow.wanted.load(Relaxed) & self.bit != 0 {
            self.obey_switch()?;
        }
        self.tap.after(cpu, instruction)?;
        self.obey_switch()?;
        self.tap.drain(&mut self.spool, false)
    }

    pub fn tick(&mut self) -> Result<()> {
        self.obey_switch()?;
        let is_due = self.drained_at.elapsed() >= FLUSH_INTERVAL;
        if is_due {
            self.drained_at = Instant::now();
        }
        self.tap.drain(&mut self.spool, is_due)
    }

    pub fn finish(mut self, cpu: &Cpu) -> Result<()> {
        self.obey_switch()?;
        self.tap.finish(cpu)?;
        self.tap.drain(&mut self.spool, true)
    }
}
