//! The instructions at which one probe stops.
//!
//! A call is followed by stopping at its function's own `ret`s, and at those of whatever it tail-calls. So the guest's
//! return addresses stay untouched, and a `longjmp` is never taken for a return.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::mem::{Discriminant, discriminant};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::captures::{Captures, Stage};
use super::jumps::{Jump, Needs, Obstacle, Terrain};
use crate::addr::VirtAddr;
use crate::config::{Probe, Text, When};
use crate::error::Result;
use crate::symbols::{Program, Want};
use crate::x86::graph::{Departure, Extent, Graph, SeenTargets};

#[derive(Clone)]
pub(crate) struct Point {
    pub addr: VirtAddr,
    /// Where the patch goes: at `addr`, or past a prologue that changes nothing.
    pub stop: VirtAddr,
    pub role: Role,
    pub captures: Arc<Captures>,
    pub jump: std::result::Result<Jump, Obstacle>,
}

impl Point {
    /// A trap, until the planner finds that it can be a jump.
    pub fn new(program: &Program, addr: VirtAddr, role: Role, when: When, captures: Arc<Captures>) -> Self {
        let is_first_step =
            matches!((&role, when), (Role::Entry(_) | Role::Trigger, _) | (Role::Instruction, When::Before));
        let stop = if is_first_step { program.stop_for(addr) } else { addr };
        Self { addr, stop, role, captures, jump: Err("it is one of guestflow's own stops") }
    }
}

#[derive(Clone)]
pub(crate) enum Role {
    /// `before`, `after` or `both`.
    Instruction,
    /// A function's first instruction, with the captures for its return or, under `blocks`, for a loop back to it.
    Entry(Arc<Captures>),
    Block,
    /// An instruction that may leave the function or, with no departure, jump back to its entry.
    Exit(Option<Departure>, Arc<Extent>),
    /// `arm_at`.
    Trigger,
}

pub(crate) struct Planner {
    pub spec: Probe,
    /// The code that the points lie in.
    pub program: Arc<Program>,
    /// Where the points may be jumps, or why none of them can.
    pub(super) terrain: std::result::Result<Arc<Terrain>, Obstacle>,
    pub(super) needs_at_return: OnceCell<std::result::Result<Needs, Obstacle>>,
    common: Vec<Text>,
    sites: BTreeSet<VirtAddr>,
    /// Functions that have been looked at, the probe's own and those that they tail-call.
    visited: FxHashSet<VirtAddr>,
    planned: FxHashSet<(VirtAddr, Discriminant<Role>)>,
    seen: SeenTargets,
    /// Only a function with a known signature needs captures of its own.
    compiled: FxHashMap<(Stage, Option<VirtAddr>), Arc<Captures>>,
    /// Graphs that are new or have grown, for the recording to keep.
    pub graphs: Vec<Graph>,
}

impl Planner {
    pub(super) fn new(
        spec: &Probe,
        common: &[Text],
        sites: BTreeSet<VirtAddr>,
        program: &Arc<Program>,
        terrain: std::result::Result<Arc<Terrain>, Obstacle>,
    ) -> Result<(Self, Vec<Point>)> {
        let mut planner = Self {
            spec: spec.clone(),
            program: program.clone(),
            terrain,
            needs_at_return: OnceCell::new(),
            common: common.into(),
            visited: sites.iter().copied().collect(),
            sites: sites.clone(),
            planned: FxHashSet::default(),
            seen: SeenTargets::new(),
            compiled: FxHashMap::default(),
            graphs: Vec::new(),
        };
        let points = if spec.when.covers_functions() {
            planner.cover(program, sites.into_iter().rev().collect())?
        } else {
            let point = |addr| {
                let captures = planner.captures(program, Stage::Instruction, addr)?;
                let point = Point::new(program, addr, Role::Instruction, spec.when, captures);
                Ok(Point { jump: planner.jump(&point, false), ..point })
            };
            sites.into_iter().map(point).collect::<Result<_>>()?
        };
        Ok((planner, points))
    }

    /// Plans the probe afresh, now that the kernel has `placed` its module.
    pub fn start_over(&mut self, placed: Arc<Program>) -> Result<Vec<Point>> {
        let want = Want { functions: self.spec.when.covers_functions(), anywhere: false };
        let sites =
            super::parts::sites_within(&self.spec).map(|at| placed.sites(&at, want)).collect::<Result<Vec<_>>>()?;
        let (planner, points) =
            Self::new(&self.spec, &self.common, sites.into_iter().flatten().collect(), &placed, self.terrain.clone())?;
        *self = planner;
        Ok(points)
    }

    /// Whether entries are paired with exits. Counting and coverage do without, and save those exits.
    pub fn pairs_calls(&self) -> bool {
        let spec = &self.spec;
        !spec.count_only && (spec.when == When::Call || !spec.once || !spec.capture_return.is_empty())
    }

    pub fn has_seen(&self, jump: VirtAddr, target: VirtAddr) -> bool {
        self.seen.get(&jump).is_some_and(|targets| targets.contains(&target)) || self.visited.contains(&target)
    }

    /// The new points, now that `jump` in the function `from` has led to `target`.
    pub fn discover(
        &mut self,
        program: &Program,
        from: &Extent,
        jump: VirtAddr,
        target: VirtAddr,
    ) -> Result<Vec<Point>> {
        if self.has_seen(jump, target) {
            Ok(Vec::new())
        } else if from.contains(target) {
            self.seen.entry(jump).or_default().insert(target);
            self.cover(program, vec![from.entry])
        } else if program.code(target).is_empty() {
            Ok(Vec::new())
        } else {
            self.visited.insert(target);
            self.cover(program, vec![target])
        }
    }

    /// All that a call's exit may have to capture, since a tail call can lead there from any of the functions.
    pub(super) fn return_captures(&self) -> impl Iterator<Item = &Arc<Captures>> {
        let is_wanted = |stage: Stage| stage == Stage::Return && self.spec.when == When::Call;
        self.compiled.iter().filter(move |((stage, _), _)| is_wanted(*stage)).map(|(_, captures)| captures)
    }

    fn captures(&mut self, program: &Program, stage: Stage, addr: VirtAddr) -> Result<Arc<Captures>> {
        let is_entry = program.containing(addr).is_some_and(|symbol| symbol.addr == addr);
        let signature = (is_entry && stage != Stage::Block).then(|| program.signature(addr)).flatten();
        let key = (stage, signature.as_ref().map(|_| addr));
        if let Some(captures) = self.compiled.get(&key) {
            return Ok(captures.clone());
        }
        let captures = Arc::new(Captures::compile(&self.spec, &self.common, stage, program, addr, signature)?);
        self.compiled.insert(key, captures.clone());
        Ok(captures)
    }

    fn cover(&mut self, program: &Program, mut functions: Vec<VirtAddr>) -> Result<Vec<Point>> {
        let (mut points, mut reentered, when) = (Vec::new(), FxHashSet::default(), self.spec.when);
        let has_blocks = when == When::Blocks;
        let point = |addr, role, captures| Point::new(program, addr, role, when, captures);
        while let Some(entry) = functions.pop() {
            if self.sites.contains(&entry) {
                let later = self.captures(program, if has_blocks { Stage::Block } else { Stage::Return }, entry)?;
                points.push(point(entry, Role::Entry(later), self.captures(program, Stage::Entry, entry)?));
            }
            let Some(graph) = program.graph(entry, &self.seen) else {
                if self.sites.contains(&entry) {
                    return Err(self.spec.at[0].error(format_args!("the code at {entry} is not in the image, so its exits are unknown; give its ELF file with --symbols")));
                }
                continue;
            };
            let extent = Arc::new(graph.extent.clone());
            for (&start, block) in &graph.blocks {
                if has_blocks && start != entry {
                    points.push(point(start, Role::Block, self.captures(program, Stage::Block, start)?));
                }
                let stops = match block.departure {
                    _ if block.successors.contains(&entry) && !self.spec.once => true,
                    Some(Departure::Unknown) if has_blocks => true,
                    departure => departure.is_some() && self.pairs_calls(),
                };
                if stops {
                    let role = Role::Exit(block.departure, extent.clone());
                    let stage =
                        if block.departure == Some(Departure::Return) { Stage::Return } else { Stage::TailCall };
                    let captures = if has_blocks { self.captures(program, stage, entry)? } else { Arc::default() };
                    points.push(point(VirtAddr(block.last().ip()), role, captures));
                    reentered.insert(entry);
                }
                if let Some(Departure::TailCall(target)) = block.departure
                    && !has_blocks
                    && self.pairs_calls()
                    && self.visited.insert(target)
                {
                    functions.push(target);
                }
            }
            self.graphs.extend(has_blocks.then_some(graph));
        }
        points.retain(|point| self.planned.insert((point.addr, discriminant(&point.role))));
        for point in &mut points {
            point.jump = self.jump(point, reentered.contains(&point.addr));
        }
        Ok(points)
    }
}
