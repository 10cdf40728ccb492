//! Which sites can be jumps. A site is one only if nothing here finds an [`Obstacle`].

mod needs;
mod spans;
mod terrain;

use std::sync::Arc;

use rustc_hash::FxHashSet;

pub(crate) use self::needs::{Load, Needs, constant};
pub(crate) use self::spans::{JUMP_LENGTH, Span};
pub(crate) use self::terrain::{Ground, Terrain};
use super::{Kept, ModulePlan, Planner, Point, Role};
use crate::config::{Mechanism, Module, Probe, When};
use crate::error::Result;
use crate::x86::graph::Departure;

/// Why a site needs a trap, in words that go on from "because".
pub(crate) type Obstacle = &'static str;

/// A site that a jump can serve.
#[derive(Clone)]
pub(crate) struct Jump {
    pub span: Arc<Span>,
    pub needs: Arc<Needs>,
    /// Each hit stands alone, so the generated code may settle it by itself.
    pub is_independent: bool,
}

/// What rules out jumps for all sites of a probe.
pub(super) fn probe_obstacle(spec: &Probe, module: &Module, terrain: &Terrain, is_in_part: bool) -> Option<Obstacle> {
    let obstacles = [
        (matches!(spec.mechanism, Mechanism::Trap | Mechanism::Hardware), "the probe asks for it"),
        (is_in_part, "the site is in a module or program"),
        (spec.callback.is_some(), "a callback needs a stopped vCPU"),
        (spec.stack > 0, "a stack is read from a stopped vCPU"),
        (spec.once, "the site fires only once"),
        (module.max_hits.is_some() && terrain.vcpus > 1, "several vCPUs share one `max_hits`"),
    ];
    obstacles.into_iter().find_map(|(applies, obstacle)| applies.then_some(obstacle)).or(terrain.ground.err())
}

impl Planner {
    /// `is_reentered` says that the function of an entry may jump back to it.
    pub(super) fn jump(&self, point: &Point, is_reentered: bool) -> std::result::Result<Jump, Obstacle> {
        let (terrain, when) = (self.terrain.as_ref().map_err(|obstacle| *obstacle)?, self.spec.when);
        if point.is_on_edge {
            return Err("only some of the ways to it count");
        } else if point.kept != Kept::default() {
            return Err("its return shows arguments from the stack or from vector registers");
        }
        let mut needs = Needs::default();
        needs.add(&point.captures, terrain)?;
        let is_independent = match &point.role {
            Role::Instruction => when == When::Before,
            Role::Block | Role::Copy => true,
            Role::Entry(later) => {
                if when == When::Blocks {
                    needs.add(later, terrain)?;
                }
                !self.pairs_calls() && !is_reentered
            }
            Role::Exit(Some(Departure::Unknown), _) => return Err("only running it shows where this jump leads"),
            Role::Exit(..) => {
                let at_return = self.needs_at_return.get_or_init(|| {
                    let mut all = Needs::default();
                    self.return_captures().try_for_each(|captures| all.add(captures, terrain)).map(|()| all)
                });
                needs.merge(at_return.as_ref().map_err(|obstacle| *obstacle)?);
                false
            }
            _ => return point.jump.clone(),
        };
        let span = terrain.span(point.stop)?;
        if matches!(point.role, Role::Entry(_) | Role::Exit(..)) {
            if !span.has_steady_stack {
                return Err("its function switches stacks");
            } else if !is_independent && terrain.vcpus > 1 && self.program.switches_stacks() {
                return Err("the guest switches stacks, so a call may move to another vCPU");
            }
            needs.top_of_stack = matches!(point.role, Role::Entry(_));
        }
        if !is_independent || matches!(point.role, Role::Entry(_)) {
            needs.registers = u16::MAX;
        }
        Ok(Jump { span, needs: needs.into(), is_independent })
    }
}

/// Makes traps of the sites that share a span with a trap, and refuses a probe that asks for jumps and gets one.
pub(super) fn reconcile(plans: &mut [ModulePlan]) -> Result<()> {
    let mut traps = FxHashSet::default();
    for probe in plans.iter().filter(|plan| plan.spec.enabled).flat_map(|plan| &plan.probes) {
        traps.extend(probe.points.iter().filter(|point| point.jump.is_err()).map(|point| point.stop));
        traps.extend(&probe.triggers);
    }
    for probe in plans.iter_mut().flat_map(|plan| &mut plan.probes) {
        for point in &mut probe.points {
            if point.jump.as_ref().is_ok_and(|jump| jump.span.addrs().any(|addr| traps.contains(&addr))) {
                point.jump = Err("a jump would cover a site that needs a trap");
            }
        }
        let trapped = probe.points.iter().find_map(|point| Some((point.addr, *point.jump.as_ref().err()?)));
        if let Some((addr, obstacle)) = trapped.filter(|_| probe.spec().mechanism == Mechanism::Jump) {
            let place = probe.planner.program.label(addr).unwrap_or_else(|| addr.to_string());
            return Err(probe.error(&format!(
                "{place} cannot be a jump, because {obstacle}; with mechanism = \"auto\" it gets a trap"
            )));
        }
    }
    Ok(())
}
