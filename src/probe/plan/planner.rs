//! The instructions at which one probe stops.
//!
//! A call is followed by stopping at its function's own `ret`s, and at those of whatever it tail-calls. So the guest's
//! return addresses stay untouched, and a `longjmp` is never taken for a return.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::{Discriminant, discriminant};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::captures::Captures;
use super::jumps::Obstacle;
use super::mechanism::{JumpPlanner, pairs_calls};
use super::point::{Point, Role};
use super::scope::{Input, SiteScope};
use super::stage::{Kept, Stage};
use super::subjects;
use crate::addr::VirtAddr;
use crate::config::{Probe, Subject, Text, When};
use crate::error::Result;
use crate::expr::{Binary, Expr};
use crate::symbols::{Meaning, Program, Site};
use crate::units;
use crate::x86::graph::{Departure, Extent, Graph, SeenTargets};

pub(crate) struct Planner {
    pub spec: Probe,
    /// The code that the points lie in.
    pub program: Arc<Program>,
    jumps: JumpPlanner,
    common: Vec<Text>,
    /// The probe's own functions, by their entries.
    functions: BTreeMap<VirtAddr, Site>,
    /// Functions that have been looked at, the probe's own and those that they tail-call.
    visited: FxHashSet<VirtAddr>,
    planned: FxHashSet<(VirtAddr, Discriminant<Role>)>,
    seen: SeenTargets,
    /// The target of each, unless only running it shows that, and the function that makes it.
    tail_calls: BTreeSet<(Option<VirtAddr>, VirtAddr)>,
    /// The exits of each function that has been looked at.
    exits: BTreeSet<(VirtAddr, VirtAddr)>,
    /// The probe's functions whose returns capture what no stub can log.
    unloggable: Vec<(VirtAddr, Obstacle)>,
    /// With no site for those that are the same at all.
    compiled: FxHashMap<(Stage, Option<Site>), Arc<Captures>>,
    /// Graphs that are new or have grown, for the recording to keep.
    pub graphs: Vec<Graph>,
}

impl Planner {
    pub(super) fn new(
        spec: &Probe,
        common: &[Text],
        sites: Vec<Site>,
        program: &Arc<Program>,
        jumps: JumpPlanner,
    ) -> Result<(Self, Vec<Point>)> {
        let is_whole = |site: &Site| spec.when.covers_functions() && !matches!(site.meaning, Meaning::Copy(_));
        let (whole, single): (Vec<_>, Vec<_>) = sites.into_iter().partition(is_whole);
        let functions = BTreeMap::from_iter(whole.into_iter().map(|site| (site.addr, site)));
        let mut planner = Self {
            spec: spec.clone(),
            program: program.clone(),
            jumps: jumps.within(program),
            tail_calls: BTreeSet::new(),
            exits: BTreeSet::new(),
            unloggable: Vec::new(),
            common: common.into(),
            visited: functions.keys().copied().collect(),
            functions,
            planned: FxHashSet::default(),
            seen: SeenTargets::new(),
            compiled: FxHashMap::default(),
            graphs: Vec::new(),
        };
        let mut points = planner.cover(program, planner.functions.keys().rev().copied().collect())?;
        if spec.subject != Subject::Code {
            return Ok((planner, subjects::points(spec, common, program)?));
        }
        for site in single {
            points.push(planner.single_point(program, &site)?);
        }
        program.refuse_overlaps(points.iter().map(|point| point.stop)).map_err(|error| spec.at[0].error(error))?;
        Ok((planner, points))
    }

    fn single_point(&mut self, program: &Program, site: &Site) -> Result<Point> {
        let when = self.spec.when;
        let (role, stage) =
            if when.covers_functions() { (Role::Copy, Stage::Entry) } else { (Role::Instruction, Stage::Instruction) };
        let mut point = Point::new(program, site.addr, role, when, self.captures(program, stage, site)?);
        point.stop = site.via.unwrap_or(point.stop);
        point.is_on_edge = site.via.is_some();
        point.function = site.name.clone();
        point.jump = self.jumps.plan(&point, false, self.return_captures());
        Ok(point)
    }

    /// Where execution must get before the points are armed.
    pub fn triggers(&self) -> Result<Vec<VirtAddr>> {
        let sites = super::sites::of_arm_at(&self.spec, &self.program)?;
        Ok(Vec::from_iter(BTreeSet::from_iter(sites.iter().map(|site| site.addr))))
    }

    /// Plans the probe afresh, now that the guest has `placed` its code.
    pub fn start_over(&mut self, placed: Arc<Program>) -> Result<Vec<Point>> {
        let mut named = Vec::from_iter(super::objects::sites_within(&self.spec));
        named.retain(|_| self.spec.subject == Subject::Code);
        // An address is one that the code was linked for.
        for at in named.iter_mut().filter(|_| placed.image.shift != 0) {
            let moved = units::parse_number(at.text.trim()).map(|addr| VirtAddr(addr) + placed.image.shift);
            at.text = moved.map_or_else(|| at.text.clone(), |addr| addr.to_string());
        }
        let sites = super::sites::of_probe(&self.spec, &named, &placed, |_, _| Ok(()))?.sites;
        let (planner, points) = Self::new(&self.spec, &self.common, sites, &placed, self.jumps.clone())?;
        *self = planner;
        Ok(points)
    }

    /// The probe's functions whose calls can end in the function at `entry`: that itself, and those that tail-call it.
    pub fn functions_ending_in(&self, entry: VirtAddr) -> impl Iterator<Item = &Site> {
        let (mut found, mut targets) = (BTreeSet::from([entry]), vec![Some(entry), None]);
        while let Some(target) = targets.pop() {
            let calls = self.tail_calls.range((target, VirtAddr(0))..).take_while(|(to, _)| *to == target);
            targets.extend(calls.filter(|(_, from)| found.insert(*from)).map(|(_, from)| Some(*from)));
        }
        found.into_iter().filter_map(|entry| self.functions.get(&entry))
    }

    /// Whether there is nothing new to plan if the indirect `jump` leads to `target`.
    pub fn knows(&self, jump: VirtAddr, target: VirtAddr) -> bool {
        let has_seen = self.seen.get(&jump).is_some_and(|targets| targets.contains(&target));
        has_seen || self.visited.contains(&target) || self.program.code(target).is_empty()
    }

    /// The new points, now that `jump` in the function `from` has led to `target`.
    pub fn discover(&mut self, from: &Extent, jump: VirtAddr, target: VirtAddr) -> Result<Vec<Point>> {
        let program = self.program.clone();
        if self.knows(jump, target) {
            Ok(Vec::new())
        } else if from.contains(target) {
            self.seen.entry(jump).or_default().insert(target);
            self.cover(&program, vec![from.entry])
        } else {
            self.visited.insert(target);
            self.cover(&program, vec![target])
        }
    }

    /// All that a call's exit may have to capture, since a tail call can lead there from any of the functions.
    fn return_captures(&self) -> impl Iterator<Item = &Arc<Captures>> {
        let is_wanted = |stage: Stage| stage == Stage::Return && self.spec.when == When::Call;
        self.compiled.iter().filter(move |((stage, _), _)| is_wanted(*stage)).map(|(_, captures)| captures)
    }

    /// The exits that have to be traps, since an unloggable call can end there. `None` stands for all of them.
    fn trapped_exits(&self) -> FxHashMap<Option<VirtAddr>, Obstacle> {
        let (mut pending, mut reached, mut trapped) =
            (self.unloggable.clone(), FxHashSet::default(), FxHashMap::default());
        let callees =
            BTreeSet::from_iter(self.tail_calls.iter().filter(|_| !pending.is_empty()).map(|(to, from)| (*from, *to)));
        while let Some((entry, obstacle)) = pending.pop() {
            if !reached.insert(entry) {
                continue;
            }
            let exits = self.exits.range((entry, VirtAddr(0))..).take_while(|(of, _)| *of == entry);
            trapped.extend(exits.map(|(_, exit)| (Some(*exit), obstacle)));
            for (_, callee) in callees.range((entry, None)..).take_while(|(from, _)| *from == entry) {
                match callee {
                    Some(callee) => pending.push((*callee, obstacle)),
                    None => return FxHashMap::from_iter([(None, obstacle)]),
                }
            }
        }
        trapped
    }

    fn captures(&mut self, program: &Program, stage: Stage, site: &Site) -> Result<Arc<Captures>> {
        let own_key = (stage, Some(site.clone()));
        if let Some(captures) = self.compiled.get(&own_key) {
            return Ok(captures.clone());
        }
        let signature = (stage != Stage::Block).then(|| program.signature_at(site)).flatten();
        let is_plain = signature.is_none()
            && site.chosen_in.is_none()
            && !matches!(site.meaning, Meaning::Clone | Meaning::Copy(_));
        if let Some(captures) = self.compiled.get(&(stage, None)).filter(|_| is_plain) {
            return Ok(captures.clone());
        }
        let is_chosen = |slot| {
            let chosen = Expr::Load(program.bitness().word(), program.running_address(slot).into());
            chosen.binary(Binary::Equal, program.running_address(site.addr)).map(&Input::present)
        };
        let guard = site.chosen_in.filter(|_| (stage, self.spec.when) != (Stage::Return, When::Call)).map(is_chosen);
        let scope = SiteScope::new(program, site, signature, stage, self.spec.when);
        let captures = Arc::new(Captures::compile(&self.spec, &self.common, stage, &scope)?.guarded(guard));
        let key = if is_plain && !scope.depends_on_site.get() { (stage, None) } else { own_key };
        self.compiled.insert(key, captures.clone());
        Ok(captures)
    }

    fn entry_point(&mut self, program: &Program, site: &Site) -> Result<Point> {
        let when = self.spec.when;
        let later = self.captures(program, if when == When::Blocks { Stage::Block } else { Stage::Return }, site)?;
        let kept =
            if pairs_calls(&self.spec) { self.captures(program, Stage::Return, site)?.kept } else { Kept::default() };
        let captures = self.captures(program, Stage::Entry, site)?;
        let obstacle = (when == When::Call).then(|| self.jumps.obstacle_at_return(&later)).flatten();
        self.unloggable.extend(obstacle.map(|obstacle| (site.addr, obstacle)));
        Ok(Point { kept, ..Point::new(program, site.addr, Role::Entry(later), when, captures) })
    }

    fn cover(&mut self, program: &Program, mut functions: Vec<VirtAddr>) -> Result<Vec<Point>> {
        let (mut points, mut reentered, when) = (Vec::new(), FxHashSet::default(), self.spec.when);
        let has_blocks = when == When::Blocks;
        let point = |addr, role, captures| Point::new(program, addr, role, when, captures);
        while let Some(entry) = functions.pop() {
            let (own, known) = (self.functions.get(&entry).cloned(), points.len());
            let site = own.clone().unwrap_or(Site::new(entry));
            let is_part = site.meaning == Meaning::Part;
            if own.is_some() && !is_part {
                points.push(self.entry_point(program, &site)?);
            }
            let Some(graph) = program.graph(entry, &self.seen) else {
                if own.is_some() {
                    return Err(self.spec.at[0].error(format_args!("the code at {entry} is not in the image, so its exits are unknown; give its ELF file with --symbols")));
                }
                continue;
            };
            let extent = Arc::new(graph.extent.clone());
            for (&start, block) in &graph.blocks {
                if has_blocks && (start != entry || is_part) {
                    points.push(point(start, Role::Block, self.captures(program, Stage::Block, &Site::new(start))?));
                }
                let stops = match block.departure {
                    Some(Departure::Unknown) if has_blocks => true,
                    _ if is_part => false,
                    _ if block.successors.contains(&entry) && !self.spec.once => true,
                    departure => departure.is_some() && pairs_calls(&self.spec),
                };
                if stops {
                    let role = Role::Exit(block.departure, extent.clone());
                    let stage =
                        if block.departure == Some(Departure::Return) { Stage::Return } else { Stage::TailCall };
                    let captures = if has_blocks { self.captures(program, stage, &site)? } else { Arc::default() };
                    points.push(point(VirtAddr(block.last().ip()), role, captures));
                    reentered.insert(entry);
                    self.exits.extend((!has_blocks).then_some((entry, VirtAddr(block.last().ip()))));
                }
                match block.departure.filter(|_| !has_blocks && pairs_calls(&self.spec)) {
                    Some(Departure::TailCall(target)) => {
                        self.tail_calls.insert((Some(target), entry));
                        functions.extend(self.visited.insert(target).then_some(target));
                    }
                    Some(Departure::Unknown) => _ = self.tail_calls.insert((None, entry)),
                    _ => {}
                }
            }
            points[known..].iter_mut().for_each(|point| point.function.clone_from(&site.name));
            self.graphs.extend(has_blocks.then_some(graph));
        }
        points.retain(|point| self.planned.insert((point.addr, discriminant(&point.role))));
        let trapped = self.trapped_exits();
        for point in &mut points {
            let obstacle =
                trapped.get(&None).or(trapped.get(&Some(point.addr))).filter(|_| matches!(point.role, Role::Exit(..)));
            let jump = self.jumps.plan(point, reentered.contains(&point.addr), self.return_captures());
            point.jump = jump.and_then(|jump| obstacle.map_or(Ok(jump), |obstacle| Err(*obstacle)));
        }
        Ok(points)
    }
}
