//! From probes as described to the instructions at which to stop. It needs no KVM, and finds every mistake before a boot.

mod captures;
mod debug_registers;
mod flow;
mod jumps;
pub(crate) mod mechanism;
mod objects;
mod planner;
mod plans;
mod point;
mod scope;
mod sites;
mod source;
mod stage;
mod subjects;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashSet;

pub(crate) use self::captures::{Capture, Captures};
pub(crate) use self::debug_registers::DebugRegisters;
pub(crate) use self::flow::FlowPlan;
pub(crate) use self::jumps::{Environment, GuestCode, JumpAnalysis, JumpSpace, Obstacle, first_obstacle};
pub(crate) use self::jumps::{JUMP_LENGTH, Load, Needs, Read, ReadKind, Span, StackWalk};
use self::mechanism::JumpPlanner;
use self::objects::ObjectFiles;
pub(crate) use self::objects::{LoadedObject, ObjectKind};
pub(crate) use self::planner::Planner;
pub(crate) use self::plans::{ModulePlan, ProbePlan};
pub(crate) use self::point::{Point, Role};
pub(crate) use self::scope::Input;
pub(crate) use self::source::Source;
pub(crate) use self::stage::Kept;
pub(crate) use self::watch::Watch;
use crate::config::{Config, Guest, MAX_STACK, Mechanism, Module, Probe, Subject, Text, When};
use crate::error::{Result, bail};
use crate::symbols::Resolved;
use crate::units;

const MAX_PROBES: usize = 100_000;
const MAX_POINTS: usize = 1_000_000;
const MAX_SAMPLE_RATE: u32 = 10_000;

/// Plans every module of `config`.
pub(crate) fn plan(config: &Config, analysis: &Arc<JumpAnalysis>) -> Result<Vec<ModulePlan>> {
    let guest = &config.guest;
    guest.check_limits()?;
    if guest.load_address.is_some() && guest.flat.is_none() {
        bail!("a load address is for a flat binary; add --flat real, protected or long");
    } else if guest.symbols_offset != 0 && guest.symbols.is_none() {
        bail!("a symbols offset is for a separate symbol file; add --symbols FILE");
    }
    if config.sample_rate.is_some_and(|rate| !(1..=MAX_SAMPLE_RATE).contains(&rate)) {
        bail!("the sample rate must be from 1 to {MAX_SAMPLE_RATE} a second");
    }
    check_probe_count(&config.modules)?;
    let mut names = BTreeSet::new();
    if let Some(twice) = config.modules.iter().find(|module| !names.insert(&module.name)) {
        bail!("two modules are called `{}`; rename one", twice.name);
    }
    let mut planning = Planning::new(guest, analysis);
    let plans = config.modules.iter().map(|module| planning.module(module));
    let mut plans = plans.collect::<Result<Vec<_>>>()?;
    reconcile(&mut plans)?;
    plans.iter().filter(|plan| plan.spec.enabled).flat_map(|plan| &plan.probes).try_for_each(check_known_at_boot)?;
    // Whether they fire is known only once there is a host.
    DebugRegisters::new([], true).claim_for(&plans)?;
    Ok(plans)
}

/// Plans a module that joins a guest later.
pub(crate) fn plan_module(module: &Module, analysis: &Arc<JumpAnalysis>, guest: &Guest) -> Result<ModulePlan> {
    check_probe_count(std::slice::from_ref(module))?;
    let mut plan = Planning::new(guest, analysis).module(module)?;
    reconcile(std::slice::from_mut(&mut plan)).map(|()| plan)
}

fn check_known_at_boot(probe: &ProbePlan) -> Result<()> {
    let is_unknown = |point: &Point| matches!(&point.role, Role::Watch(watch) if watch.fixed_address().is_none());
    if probe.triggers.is_empty() && probe.points.iter().any(is_unknown) {
        return Err(probe.error("this address is known only once the guest runs; say where with `arm_at`"));
    }
    Ok(())
}

fn check_probe_count(modules: &[Module]) -> Result<()> {
    let probes: usize = modules.iter().map(|module| module.probes.len()).sum();
    if probes > MAX_PROBES {
        bail!("{probes} probes are past the limit of {MAX_PROBES}; give one probe a list of sites or a glob");
    }
    Ok(())
}

/// How many more points the probes may have.
struct Budget(usize);

impl Budget {
    fn take_points(&mut self, points: usize, at: &Text) -> Result<()> {
        let too_many = || at.error(format_args!("the probes have more than the limit of {MAX_POINTS} sites"));
        self.0 = self.0.checked_sub(points).ok_or_else(too_many)?;
        Ok(())
    }
}

/// A bit for each vCPU that `owner` lists, or `None` if it has no list.
fn vcpu_mask(listed: Option<&[Text]>, cpus: u32, owner: &str) -> Result<Option<u64>> {
    let bit = |vcpu: &Text| match units::parse_number(&vcpu.text) {
        Some(number) if number < cpus.into() => Ok(1 << number),
        _ => Err(vcpu.error(format_args!("the guest has no vCPU `{}`; its vCPUs are 0 to {}", vcpu.text, cpus - 1))),
    };
    if listed.is_some_and(<[_]>::is_empty) {
        bail!("{owner} lists no vCPU; name some, or leave `vcpus` out for all");
    }
    listed.map(|vcpus| vcpus.iter().try_fold(0, |mask, vcpu| Ok(mask | bit(vcpu)?))).transpose()
}

/// What the modules that are planned together share.
struct Planning<'a> {
    cpus: u32,
    memory: u64,
    analysis: &'a Arc<JumpAnalysis>,
    objects: ObjectFiles<'a>,
    budget: Budget,
}

impl<'a> Planning<'a> {
    fn new(guest: &'a Guest, analysis: &'a Arc<JumpAnalysis>) -> Self {
        let objects = ObjectFiles::new(guest, &analysis.guest.program);
        Self { cpus: guest.cpus, memory: guest.memory, analysis, objects, budget: Budget(MAX_POINTS) }
    }

    fn module(&mut self, module: &Module) -> Result<ModulePlan> {
        let owner = format!("module `{}`", module.name);
        let vcpus = vcpu_mask(module.vcpus.as_deref(), self.cpus, &owner)?.unwrap_or(u64::MAX);
        let probes = module.probes.iter().map(|probe| self.probe(probe, module)).collect::<Result<_>>()?;
        Ok(ModulePlan { spec: Module { probes: Vec::new(), ..module.clone() }, vcpus, probes })
    }

    fn probe(&mut self, spec: &Probe, module: &Module) -> Result<ProbePlan> {
        let Some(first) = spec.at.first() else { bail!("a probe needs at least one site") };
        check_keys(spec, first)?;
        if spec.subject != Subject::Code {
            return self.probe_of_subject(spec, module);
        }
        let (object, named) = self.objects.of(spec)?;
        let program = object.as_ref().map_or(&self.analysis.guest.program, |object| &object.program);
        let Resolved { sites, mut notes } =
            sites::of_probe(spec, &named, program, |count, at| self.budget.take_points(count, at))?;
        notes.extend(program.missing_debug_info());
        let (site_count, jumps) = (sites.len(), JumpPlanner::new(spec, module, self.analysis));
        let (planner, points) = Planner::new(spec, &module.common, sites, program, jumps)?;
        self.budget.take_points(points.len().saturating_sub(site_count), first)?;
        Ok(ProbePlan { name: name(spec), object, points, notes, triggers: planner.triggers()?, planner })
    }

    /// A watchpoint or an event, in the first program that has all its names.
    fn probe_of_subject(&mut self, spec: &Probe, module: &Module) -> Result<ProbePlan> {
        let plan_in = |object: Option<Arc<LoadedObject>>| -> Result<ProbePlan> {
            let program = object.as_ref().map_or(&self.analysis.guest.program, |object| &object.program);
            let jumps = JumpPlanner::new(spec, module, self.analysis);
            let (planner, points) = Planner::new(spec, &module.common, Vec::new(), program, jumps)?;
            let notes = subjects::notes(spec, program);
            Ok(ProbePlan { name: name(spec), object, points, notes, triggers: planner.triggers()?, planner })
        };
        let mut plans = self.objects.candidates(spec)?.into_iter().map(plan_in);
        let plan = match plans.next() {
            Some(Err(error)) => plans.find(Result::is_ok).unwrap_or(Err(error))?,
            Some(Ok(plan)) => plan,
            None => bail!("the guest has no program"),
        };
        if plan.points.iter().any(|point| matches!(&point.role, Role::Watch(watch) if watch.size > self.memory)) {
            return Err(plan.error("this is larger than the guest's RAM"));
        }
        self.budget.take_points(plan.points.len(), &spec.at[0]).map(|()| plan)
    }
}

fn check_keys(spec: &Probe, at: &Text) -> Result<()> {
    let misplaced =
        spec.capture_entry.iter().chain(&spec.capture_return).next().filter(|_| !spec.when.covers_functions());
    if let Some(capture) = misplaced {
        Err(capture.error("`capture_entry` and `capture_return` need when = \"call\" or \"blocks\""))
    } else if spec.stack > MAX_STACK {
        Err(at.error(format_args!("this probe's `stack` is past the limit of {MAX_STACK} frames")))
    } else if spec.stop && spec.count_only {
        Err(at.error("`stop` stops at each record, and `count_only` makes none; leave one out"))
    } else if spec.on.is_some() && spec.subject != Subject::Memory {
        Err(at.error("`on` is for a watchpoint; use `watch`, or leave it out"))
    } else if spec.subject != Subject::Code {
        subjects::check_keys(spec, at)
    } else if spec.mechanism == Mechanism::Hardware && spec.when == When::Blocks {
        Err(at.error("four debug registers cannot cover a function's blocks; use mechanism = \"auto\""))
    } else {
        Ok(())
    }
}

fn name(spec: &Probe) -> String {
    const LISTED: usize = 3;
    let sites = || {
        let listed = Vec::from_iter(spec.at.iter().take(LISTED).map(|at| at.text.as_str())).join(",");
        if spec.at.len() > LISTED { format!("{listed},...") } else { listed }
    };
    spec.name.as_ref().filter(|name| !name.text.is_empty()).map_or_else(sites, |name| name.text.clone())
}

/// Makes traps of the sites that share a span with a trap, and refuses a probe that asks for jumps and gets one.
fn reconcile(plans: &mut [ModulePlan]) -> Result<()> {
    // Modules and programs may have the same addresses.
    let (mut traps, program_of) = (FxHashSet::default(), |probe: &ProbePlan| Arc::as_ptr(&probe.planner.program));
    for probe in plans.iter().filter(|plan| plan.spec.enabled).flat_map(|plan| &plan.probes) {
        let stops = probe.points.iter().filter(|point| point.jump.is_err()).map(|point| &point.stop);
        traps.extend(stops.chain(&probe.triggers).map(|addr| (program_of(probe), *addr)));
    }
    for probe in plans.iter_mut().flat_map(|plan| &mut plan.probes) {
        let program = program_of(probe);
        for point in &mut probe.points {
            if point.jump.as_ref().is_ok_and(|jump| jump.span.addrs().any(|addr| traps.contains(&(program, addr)))) {
                point.jump = Err("a jump would cover a site that needs a trap");
            }
        }
        let trapped = probe.points.iter().find_map(|point| Some((point.addr, *point.jump.as_ref().err()?)));
        if let Some((addr, obstacle)) = trapped.filter(|_| probe.spec().mechanism == Mechanism::Jump) {
            let place = probe.planner.program.label(addr).unwrap_or_else(|| addr.to_string());
            let why = format!("{place} cannot be a jump, because {obstacle}; with mechanism = \"auto\" it gets a trap");
            return Err(probe.error(&why));
        }
    }
    Ok(())
}
