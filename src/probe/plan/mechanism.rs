//! Which points can be jumps. A point is one only if nothing here finds an [`Obstacle`].

use std::cell::OnceCell;
use std::sync::Arc;

use iced_x86::Register;

use super::captures::Captures;
use super::jumps::{Jump, JumpAnalysis, Needs, Obstacle, Timing, first_obstacle};
use super::point::{Point, Role};
use crate::config::{Mechanism, Module, Probe, When};
use crate::symbols::Program;
use crate::x86::Bitness;
use crate::x86::graph::Departure;

/// What a probe with so many sites of each kind is said to use.
pub(crate) fn name(jumps: usize, traps: usize) -> &'static str {
    match (jumps, traps) {
        (0, _) => "trap",
        (_, 0) => "jump",
        _ => "jump+trap",
    }
}

/// Whether entries are paired with exits. Counting and coverage do without, and save those exits.
pub(crate) fn pairs_calls(spec: &Probe) -> bool {
    !spec.count_only && (spec.when == When::Call || !spec.once || !spec.capture_return.is_empty())
}

/// Plans the jumps of one probe.
#[derive(Clone)]
pub(super) struct JumpPlanner {
    /// Of the guest's image, and of the program that the points lie in.
    image: Arc<JumpAnalysis>,
    analysis: Arc<JumpAnalysis>,
    /// An error rules out jumps for all its points.
    allowed: Result<(), Obstacle>,
    stack: usize,
    when: When,
    pairs_calls: bool,
    stops: bool,
    needs_at_return: OnceCell<Result<Needs, Obstacle>>,
}

impl JumpPlanner {
    pub fn new(spec: &Probe, module: &Module, analysis: &Arc<JumpAnalysis>) -> Self {
        let allowed = first_obstacle([
            (matches!(spec.mechanism, Mechanism::Trap | Mechanism::Hardware), "the probe asks for it"),
            (spec.callback.is_some(), "a callback needs a stopped vCPU"),
            (spec.stop && (spec.condition.is_none() || spec.when != When::Before), "it stops in the debugger"),
            (spec.once, "the site fires only once"),
            (module.max_hits.is_some() && analysis.vcpus > 1, "several vCPUs share one `max_hits`"),
            (
                spec.mechanism == Mechanism::Auto && analysis.are_slow,
                "this host emulates ring 0, where a jump is slower",
            ),
        ]);
        Self {
            image: analysis.clone(),
            analysis: analysis.clone(),
            allowed,
            stack: spec.stack as usize,
            when: spec.when,
            pairs_calls: pairs_calls(spec),
            stops: spec.stop,
            needs_at_return: OnceCell::new(),
        }
    }

    /// The same for points in `program`.
    pub fn within(self, program: &Arc<Program>) -> Self {
        Self { analysis: self.image.within(program), needs_at_return: OnceCell::new(), ..self }
    }

    /// Why no exit can be a jump at which a call with these `captures` may return.
    pub fn obstacle_at_return(&self, captures: &Captures) -> Option<Obstacle> {
        self.allowed.ok().and_then(|()| Needs::default().add(captures, Timing::Return, &self.analysis.guest).err())
    }

    /// `is_reentered` says that the function of an entry may jump back to it. `at_return` is all that an exit may capture.
    pub fn plan<'a>(
        &self,
        point: &Point,
        is_reentered: bool,
        at_return: impl Iterator<Item = &'a Arc<Captures>>,
    ) -> Result<Jump, Obstacle> {
        let analysis = &self.analysis;
        self.allowed.and(analysis.allows_probes())?;
        first_obstacle([
            (point.is_on_edge, "only some of the ways to it count"),
            (point.kept.vectors, "its return shows arguments from vector registers"),
        ])?;
        let (guest, mut needs) = (&analysis.guest, Needs::default());
        let is_before = match point.role {
            // The stub itself tests whether to stop in the debugger.
            _ if self.stops => false,
            Role::Instruction => self.when == When::Before,
            _ => !matches!(point.role, Role::Exit(..)),
        };
        needs.add(&point.captures, if is_before { Timing::Before } else { Timing::Other }, guest)?;
        if point.kept.stack > 0 {
            needs.add_stack_arguments(point.kept.stack, guest)?;
        }
        if self.stack > 0 && (self.when != When::Call || !matches!(point.role, Role::Exit(..))) {
            first_obstacle([(!is_before, "it has a `stack` after its instruction, or stops in the debugger")])?;
            analysis.add_stack(&mut needs, point.addr, self.stack)?;
        }
        let is_independent = match &point.role {
            Role::Instruction => self.when == When::Before,
            Role::Block | Role::Copy => true,
            Role::Entry(later) => {
                if self.when == When::Blocks {
                    needs.add(later, Timing::Before, guest)?;
                }
                later.exprs().for_each(|expr| needs.add_entry_registers(expr));
                !self.pairs_calls && !is_reentered
            }
            Role::Exit(Some(Departure::Unknown), _) => return Err("only running it shows where this jump leads"),
            Role::Exit(..) => {
                let at_return = self.needs_at_return.get_or_init(|| {
                    let mut all = Needs::default();
                    let mut loggable = at_return.filter(|captures| self.obstacle_at_return(captures).is_none());
                    loggable.try_for_each(|captures| all.add(captures, Timing::Return, guest)).map(|()| all)
                });
                needs.merge(at_return.as_ref().map_err(|obstacle| *obstacle)?);
                false
            }
            Role::Trigger | Role::Watch(_) | Role::Event(..) | Role::Tracepoint(_) => return point.jump.clone(),
        };
        let span = analysis.span(point.stop)?;
        if matches!(point.role, Role::Entry(_) | Role::Exit(..)) {
            if span.switches_stacks {
                return Err("its function switches stacks");
            } else if !is_independent && analysis.vcpus > 1 && guest.program.switches_stacks() {
                return Err("the guest switches stacks, so a call may move to another vCPU");
            }
            needs.top_of_stack = matches!(point.role, Role::Entry(_));
            // A call in another address space is no parent, and such a guest changes its own without an exit.
            needs.space = needs.top_of_stack && self.pairs_calls && guest.has_own_tables();
        }
        if self.when == When::Call && matches!(point.role, Role::Entry(_) | Role::Exit(..)) {
            needs.registers |= 1 << Register::RSP.number();
        } else if !is_independent || matches!(point.role, Role::Entry(_)) {
            needs.registers |= if guest.program.bitness() == Bitness::Bits64 { u16::MAX } else { 0xff };
        }
        Ok(Jump { span, needs: needs.into(), is_independent })
    }
}
