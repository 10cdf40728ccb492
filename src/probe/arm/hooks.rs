//! Making the hooks of a planned probe, and telling the recording of them.

use std::sync::Arc;

use crate::addr::VirtAddr;
use crate::config::{On, When};
use crate::probe::hook::{Hook, LiveModule, LiveProbe};
use crate::probe::places::Places;
use crate::probe::plan::{Captures, ObjectKind, Point, ProbePlan, Role, mechanism};
use crate::recording::{Phase, ProbeInfo, Recorder};
use crate::symbols::Program;
use crate::sync::lock;

type Hooks = Vec<Arc<Hook>>;

pub(super) struct HookMaker {
    pub recorder: Arc<Recorder>,
    pub places: Arc<Places>,
}

impl HookMaker {
    /// The probe, its triggers, and its own hooks. One whose addresses are not known yet gets none.
    pub fn probe(&self, module: &Arc<LiveModule>, mut plan: ProbePlan) -> (Arc<LiveProbe>, Hooks, Hooks) {
        if plan.object.as_ref().is_some_and(|object| !matches!(object.kind, ObjectKind::UserProgram)) {
            (plan.points, plan.triggers, plan.planner.graphs) = Default::default();
        }
        let spec = plan.spec().clone();
        let (when, mechanism) = (spec.occasion().into(), plan.mechanism().into());
        let info = ProbeInfo { module: module.id, name: plan.name.clone(), when, mechanism };
        plan.notes.into_iter().for_each(|note| self.recorder.note(note));
        let probe = Arc::new(LiveProbe {
            id: self.recorder.add_probe(info.clone()),
            description: (info, [0; 2]).into(),
            name: plan.name,
            object: plan.object,
            module: module.clone(),
            pairs_calls: mechanism::pairs_calls(&spec),
            spec,
            planner: plan.planner.into(),
        });
        (probe.clone(), self.triggers(&probe, plan.triggers), self.hooks(&probe, plan.points))
    }

    pub fn triggers(&self, probe: &Arc<LiveProbe>, addrs: Vec<VirtAddr>) -> Hooks {
        let program = lock(&probe.planner).program.clone();
        let trigger = |addr| Point::new(&program, addr, Role::Trigger, probe.spec.when, Arc::default());
        self.hooks(probe, addrs.into_iter().map(trigger).collect())
    }

    /// For `points` that the probe's planner has just made.
    pub fn hooks(&self, probe: &Arc<LiveProbe>, points: Vec<Point>) -> Hooks {
        let planner = &mut *lock(&probe.planner);
        self.places.record_graphs(&mut planner.graphs, &planner.program);
        points.into_iter().map(|point| self.hook(probe, &planner.program, point).into()).collect()
    }

    fn hook(&self, probe: &Arc<LiveProbe>, program: &Program, point: Point) -> Hook {
        let name_fields = |captures: &Captures| {
            for capture in &captures.values {
                let (type_name, layout) = (capture.compiled.type_name.as_deref(), capture.compiled.layout.clone());
                capture.field.get_or_init(|| self.recorder.typed_field(&capture.name, type_name, layout));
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
            (Role::Watch(_), _) => [Some(Phase::Write), (probe.spec.on == Some(On::Access)).then_some(Phase::Read)],
            (Role::Event(_, Some(at_return)), _) => {
                name_fields(at_return);
                [Some(Phase::Enter), probe.pairs_calls.then_some(Phase::Return)]
            }
            (Role::Event(..) | Role::Tracepoint(_), _) => [Some(Phase::Event), None],
        };
        let place = || self.places.place_of_site(program, point.addr, point.function.as_deref());
        let place = (phases != [None; 2] && point.role.has_site()).then(place).flatten();
        let [before, after] = phases.map(|phase| Some(self.recorder.add_site(probe.id, point.addr, place, phase?)));
        let awaits_its_code = point.role.has_site()
            && probe.object.is_none()
            && probe.spec.arm_at.is_none()
            && !self.places.program.is_in_image(point.addr);
        if !matches!(point.role, Role::Trigger) {
            let count = |counts: &mut [usize; 2]| counts[usize::from(point.jump.is_err())] += 1;
            probe.recount(count, |id, info| self.recorder.describe_probe(id, info));
        }
        let [is_spent, is_armed_from_start, has_fallen_back] = Default::default();
        let probe = probe.clone();
        Hook { probe, point, place, before, after, awaits_its_code, is_spent, is_armed_from_start, has_fallen_back }
    }
}
