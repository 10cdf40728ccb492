//! From probes as described to the instructions at which to stop. It needs no KVM, and finds every mistake before a boot.

mod captures;
mod debug_registers;
mod flow;
mod jumps;
mod parts;
mod points;
mod scope;
mod sites;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

pub(crate) use self::captures::{Captures, Kept};
pub(crate) use self::debug_registers::DebugRegisters;
pub(crate) use self::flow::FlowPlan;
pub(crate) use self::jumps::{Ground, JUMP_LENGTH, Load, Needs, Obstacle, Span, Terrain, constant};
pub(crate) use self::parts::Part;
use self::parts::Parts;
pub(crate) use self::points::{Planner, Point, Role};
pub(crate) use self::scope::Input;
use crate::addr::VirtAddr;
use crate::config::{Config, Guest, MAX_STACK, Mechanism, Module, Probe, Text, When};
use crate::error::{Error, Result, bail};
use crate::symbols::{Resolved, Want};
use crate::units;

const MAX_PROBES: usize = 100_000;
const MAX_POINTS: usize = 1_000_000;
const MAX_SAMPLE_RATE: u32 = 10_000;

pub(crate) struct ModulePlan {
    /// The module's settings; its probes are in `probes`.
    pub spec: Module,
    /// A bit per vCPU.
    pub vcpus: u64,
    pub probes: Vec<ProbePlan>,
}

pub(crate) struct ProbePlan {
    pub name: String,
    /// The module or program that the sites lie in.
    pub part: Option<Arc<Part>>,
    pub points: Vec<Point>,
    /// What a user must know to read its hits.
    pub notes: Vec<String>,
    /// Where execution must get before the points are armed, if anywhere.
    pub triggers: Vec<VirtAddr>,
    /// Finds more points when a jump leads somewhere new.
    pub planner: Planner,
}

/// Plans every module of `config`.
pub(crate) fn plan(config: &Config, terrain: &Arc<Terrain>) -> Result<Vec<ModulePlan>> {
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
    let mut budget = Budget(MAX_POINTS);
    let mut names = BTreeSet::new();
    if let Some(twice) = config.modules.iter().find(|module| !names.insert(&module.name)) {
        bail!("two modules are called `{}`; rename one", twice.name);
    }
    let mut parts = Parts::new(&config.guest, terrain);
    let plans = config.modules.iter().map(|module| plan_within(module, &mut parts, &mut budget));
    let mut plans = plans.collect::<Result<Vec<_>>>()?;
    jumps::reconcile(&mut plans)?;
    // Whether they fire is known only once there is a host.
    DebugRegisters::new([], true).claim_for(&plans)?;
    Ok(plans)
}

/// Plans a module that joins a guest later.
pub(crate) fn plan_module(module: &Module, terrain: &Arc<Terrain>, guest: &Guest) -> Result<ModulePlan> {
    check_probe_count(std::slice::from_ref(module))?;
    let mut plan = plan_within(module, &mut Parts::new(guest, terrain), &mut Budget(MAX_POINTS))?;
    jumps::reconcile(std::slice::from_mut(&mut plan)).map(|()| plan)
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

fn plan_within(module: &Module, parts: &mut Parts<'_>, budget: &mut Budget) -> Result<ModulePlan> {
    let owner = format!("module `{}`", module.name);
    let vcpus = vcpu_mask(module.vcpus.as_deref(), parts.guest.cpus, &owner)?.unwrap_or(u64::MAX);
    let probes = module.probes.iter().map(|probe| plan_probe(probe, module, parts, budget)).collect::<Result<_>>()?;
    Ok(ModulePlan { spec: Module { probes: Vec::new(), ..module.clone() }, vcpus, probes })
}

fn plan_probe(spec: &Probe, module: &Module, parts: &mut Parts<'_>, budget: &mut Budget) -> Result<ProbePlan> {
    let Some(first) = spec.at.first() else { bail!("a probe needs at least one site") };
    check_keys(spec, first)?;
    let (part, named) = parts.of(spec)?;
    let program = part.as_ref().map_or(parts.kernel, |part| &part.program);
    let Resolved { sites, mut notes } =
        sites::of_probe(spec, &named, program, |count, at| budget.take_points(count, at))?;
    notes.extend(program.missing_debug_info());
    let trigger = |at| {
        program
            .resolve(at, Want::default(), None)
            .map(|found| BTreeSet::from_iter(found.sites.iter().map(|site| site.addr)))
    };
    let triggers = Vec::from_iter(spec.arm_at.as_ref().map(trigger).transpose()?.unwrap_or_default());
    let site_count = sites.len();
    let jumps =
        jumps::probe_obstacle(spec, module, parts.terrain, part.is_some()).map_or(Ok(parts.terrain.clone()), Err);
    let (planner, points) = Planner::new(spec, &module.common, sites, program, jumps)?;
    budget.take_points(points.len().saturating_sub(site_count), first)?;
    Ok(ProbePlan { name: name(spec), part, points, notes, triggers, planner })
}

fn check_keys(spec: &Probe, at: &Text) -> Result<()> {
    let misplaced =
        spec.capture_entry.iter().chain(&spec.capture_return).next().filter(|_| !spec.when.covers_functions());
    if let Some(capture) = misplaced {
        Err(capture.error("`capture_entry` and `capture_return` need when = \"call\" or \"blocks\""))
    } else if spec.stack > MAX_STACK {
        Err(at.error(format_args!("this probe's `stack` is past the limit of {MAX_STACK} frames")))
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

/// What a probe with so many sites of each kind is said to use.
pub(crate) fn mechanism(jumps: usize, traps: usize) -> &'static str {
    match (jumps, traps) {
        (0, _) => "trap",
        (_, 0) => "jump",
        _ => "jump+trap",
    }
}

impl ProbePlan {
    pub fn spec(&self) -> &Probe {
        &self.planner.spec
    }

    fn is_hardware(&self) -> bool {
        self.spec().mechanism == Mechanism::Hardware
    }

    pub fn mechanism(&self) -> &'static str {
        let jumps = self.points.iter().filter(|point| point.jump.is_ok()).count();
        if self.is_hardware() { "hardware" } else { mechanism(jumps, self.points.len() - jumps) }
    }

    /// An error that points at the probe's first site.
    fn error(&self, message: &str) -> Error {
        self.spec().at[0].error(message)
    }
}
