//! Making the hooks of a planned probe, and telling the recording of them.

use std::sync::Arc;

use crate::config::When;
use crate::probe::hook::{Hook, LiveModule, LiveProbe};
use crate::probe::live::Engine;
use crate::probe::plan::{Captures, Point, ProbePlan, Role};
use crate::recording::{Phase, ProbeInfo};
use crate::symbols::Program;

impl Engine {
    /// The probe, its triggers, and its own hooks. One in a kernel module gets hooks only when that is loaded.
    pub(super) fn add_probe(
        &self,
        module: &Arc<LiveModule>,
        mut plan: ProbePlan,
    ) -> (Arc<LiveProbe>, Vec<Arc<Hook>>, Vec<Arc<Hook>>) {
        let program = plan.planner.program.clone();
        if plan.part.as_ref().is_some_and(|part| part.module.is_some()) {
            (plan.points, plan.planner.graphs) = Default::default();
        }
        let spec = plan.spec().clone();
        let info = ProbeInfo {
            module: module.id,
            name: plan.name.clone(),
            when: spec.when.name().into(),
            mechanism: plan.mechanism().into(),
        };
        plan.notes.drain(..).for_each(|note| self.recorder.note(note));
        self.record_graphs(&mut plan.planner.graphs, &program);
        let probe = Arc::new(LiveProbe {
            id: self.recorder.add_probe(info.clone()),
            description: (info, [0; 2]).into(),
            name: plan.name,
            part: plan.part,
            module: module.clone(),
            spec,
            pairs_calls: plan.planner.pairs_calls(),
            planner: plan.planner.into(),
            recorder: self.recorder.clone(),
        });
        let triggers = plan.triggers.into_iter().map(|addr| {
            self.hook(&probe, &program, Point::new(&program, addr, Role::Trigger, probe.spec.when, Arc::default()))
        });
        (
            probe.clone(),
            triggers.collect(),
            plan.points.into_iter().map(|point| self.hook(&probe, &program, point)).collect(),
        )
    }

    pub(super) fn hook(&self, probe: &Arc<LiveProbe>, program: &Program, point: Point) -> Arc<Hook> {
        let name_fields = |captures: &Captures| {
            for capture in &captures.values {
                capture.field.get_or_init(|| self.recorder.field(&capture.name, capture.compiled.type_name.as_deref()));
            }
        };
        name_fields(&point.captures);
        let phases = match (&point.role, probe.spec.when) {
            (Role::Instruction, _) if point.is_on_edge => [None, Some(Phase::Before)],
            (Role::Copy, _) if point.is_on_edge => [None, Some(Phase::Enter)],
            (Role::Copy, _) => [Some(Phase::Enter), None],
            (Role::Instruction, When::Before) => [Some(Phase::Before), None],
            (Role::Instruction, When::After) => [None, Some(Phase::After)],
            (Role::Instruction, _) => [Some(Phase::Before), Some(Phase::After)],
            (Role::Entry(later), when) => {
                name_fields(later);
                let returns = probe.pairs_calls.then_some(Phase::Return);
                [Some(Phase::Enter), if when == When::Call { returns } else { Some(Phase::Block) }]
            }
            (Role::Block, _) => [Some(Phase::Block), None],
            (Role::Exit(Some(_), _), When::Blocks) if probe.pairs_calls => [None, Some(Phase::Return)],
            (Role::Exit(..) | Role::Trigger, _) => [None, None],
        };
        let place = phases
            .iter()
            .any(Option::is_some)
            .then(|| self.place_of_site(program, point.addr, point.function.as_deref()))
            .flatten();
        let [first, second] = phases.map(|phase| Some(self.recorder.add_site(probe.id, point.addr, place, phase?)));
        let awaits_its_code =
            probe.part.is_none() && probe.spec.arm_at.is_none() && !self.program.is_in_image(point.addr);
        if !matches!(point.role, Role::Trigger) {
            probe.recount(|counts| counts[usize::from(point.jump.is_err())] += 1);
        }
        let [spent, is_early, has_fallen_back] = Default::default();
        Arc::new(Hook {
            probe: probe.clone(),
            point,
            place,
            first,
            second,
            awaits_its_code,
            spent,
            is_early,
            has_fallen_back,
        })
    }
}
