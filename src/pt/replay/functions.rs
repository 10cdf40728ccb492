//! The functions in a trace's code, each with its flow graph and with the sites that a `blocks` probe would give it.

use std::collections::BTreeMap;

use iced_x86::Instruction;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::addr::VirtAddr;
use crate::pt::BranchTrace;
use crate::pt::branch::Exit;
use crate::pt::decoder::Step;
use crate::pt::sideband::Mapping;
use crate::recording::branches::Function;
use crate::recording::{Composer, FunctionGraph, GraphBlock, GraphInstruction, Phase, Place, PlaceId, ProbeId, Row};
use crate::text;
use crate::x86::graph::{Code, Extent, Graph, SeenTargets};
use crate::x86::{self, Bitness};

/// With more functions than this, those that never ran are left out.
const MAX_IDLE_FUNCTIONS: usize = 20_000;

/// A function, by its entry and its name. Each version of rewritten code has the same key.
type Key<'t> = (VirtAddr, &'t str);

/// A function's body or its cold part.
#[derive(Clone, Copy)]
struct Part<'t> {
    mapping: Mapping<'t>,
    start: VirtAddr,
    function: &'t Function,
    /// `None` if it never ran.
    bitness: Option<Bitness>,
}

/// Empty rows for one function's records.
pub(super) struct Sites {
    pub entry: VirtAddr,
    pub enter: Row,
    pub leave: Row,
    /// The entry has one too, for the loops that lead back to it.
    pub blocks: BTreeMap<VirtAddr, Row>,
}

pub(super) struct Functions<'t> {
    pub sites: Vec<Sites>,
    by_part: FxHashMap<Key<'t>, usize>,
}

impl<'t> Functions<'t> {
    /// Decodes the whole trace, to learn which code ran and where its indirect jumps led.
    pub fn collect(trace: &'t BranchTrace<'_>, composer: &mut Composer, probe: ProbeId) -> Self {
        let (mut parts, mut seen) = (BTreeMap::<Key, Part>::new(), SeenTargets::new());
        let mut known = FxHashSet::default();
        for stream in trace.streams() {
            let mut decoder = stream.decoder();
            while let Some(step) = decoder.next() {
                let Step::Ran(run, next) = step else { continue };
                let (view, target) = (decoder.view(&run), next.filter(|_| run.branch.exit == Exit::IndirectJump));
                if !known.insert((view, run.start, target)) {
                    continue;
                }
                target.map(|target| seen.entry(VirtAddr(run.last)).or_default().insert(VirtAddr(target)));
                for addr in [run.start, run.last].map(VirtAddr) {
                    let Some(mapping) = trace.spaces.find(&view, addr) else { continue };
                    let Some((start, function)) = mapping.function(addr) else { continue };
                    let part = Part { mapping, start, function, bitness: Some(view.bitness()) };
                    parts.insert((start, &function.name), part);
                }
            }
        }
        let bitness =
            parts.values().filter_map(|part| part.bitness).max_by_key(|it| *it as u8).unwrap_or(Bitness::Bits64);
        let mappings = (0..trace.spaces.log.records.len() as u32).filter_map(|id| trace.spaces.mapping(id));
        let all = mappings.flat_map(|mapping| {
            mapping.functions().map(move |(start, function)| Part { mapping, start, function, bitness: None })
        });
        let all = Vec::from_iter(all.take(MAX_IDLE_FUNCTIONS + 1));
        if all.len() > MAX_IDLE_FUNCTIONS {
            let note = "the trace's code has more than 20,000 functions, so those that never ran are left out";
            composer.note(note.into());
        } else {
            for part in all {
                parts.entry((part.start, &part.function.name)).or_insert(part);
            }
        }

        let (mut sites, mut by_part) = (Vec::new(), FxHashMap::default());
        for parts in group(parts.into_values()) {
            by_part.extend(parts.iter().map(|part| ((part.start, &*part.function.name), sites.len())));
            sites.push(Body(parts).describe(bitness, &seen, composer, probe));
        }
        Self { sites, by_part }
    }

    /// The index of the function around `addr`, and the end of that part of it.
    pub fn at(&self, mapping: &Mapping<'t>, addr: VirtAddr) -> Option<(usize, VirtAddr)> {
        let (start, function) = mapping.function(addr)?;
        Some((*self.by_part.get(&(start, &*function.name))?, start + function.size))
    }
}

/// Puts each cold part behind the function that it is named after.
fn group<'t>(parts: impl Iterator<Item = Part<'t>>) -> Vec<Vec<Part<'t>>> {
    let (cold, own): (Vec<_>, Vec<_>) = parts.partition(|part| part.function.name.contains(".cold"));
    let by_name = FxHashMap::from_iter(own.iter().enumerate().map(|(index, part)| (&*part.function.name, index)));
    let mut groups = Vec::from_iter(own.iter().map(|part| vec![*part]));
    for part in cold {
        match part.function.name.split(".cold").next().and_then(|owner| by_name.get(owner)) {
            Some(index) => groups[*index].push(part),
            None => groups.push(vec![part]),
        }
    }
    groups
}

/// The place `addr`, with the function and line of `inside`. For a return address, that is the call.
pub(super) fn place(
    composer: &mut Composer,
    mapping: &Mapping<'_>,
    addr: VirtAddr,
    inside: VirtAddr,
) -> Option<PlaceId> {
    let (start, function) = mapping.function(inside)?;
    let symbol = text::label(&function.name, addr - start);
    let (file, line) = mapping.line(inside).and_then(|line| line.position.clone()).unzip();
    Some(composer.place(Place { addr, symbol, function: function.name.clone(), file, line, inlined: Vec::new() }))
}

/// The parts of one function, its own first.
struct Body<'t>(Vec<Part<'t>>);

impl Body<'_> {
    fn part(&self, addr: VirtAddr) -> &Part<'_> {
        self.0.iter().find(|part| addr - part.start < part.function.size).unwrap_or(&self.0[0])
    }

    fn describe(&self, usual: Bitness, seen: &SeenTargets, composer: &mut Composer, probe: ProbeId) -> Sites {
        let Part { start: entry, function, bitness, .. } = self.0[0];
        let ranges = self.0.iter().map(|part| part.start..VirtAddr(part.start.0.saturating_add(part.function.size)));
        let extent = Extent { entry, ranges: ranges.collect(), bitness: bitness.unwrap_or(usual) };
        let jumps = extent.ranges.iter().flat_map(|range| seen.range(range.clone()));
        let within =
            jumps.map(|(jump, targets)| (*jump, targets.iter().copied().filter(|it| extent.contains(*it)).collect()));
        let graph = Graph::recover(extent.clone(), self, &within.collect());

        let instruction = |instruction: &Instruction| {
            let addr = VirtAddr(instruction.ip());
            let line = self.part(addr).mapping.line(addr);
            let (file, number) = line.and_then(|line| line.position.clone()).unzip();
            let source = line.and_then(|line| line.source.clone());
            GraphInstruction { addr, text: x86::disassemble(instruction), file, line: number, source }
        };
        let blocks = graph.blocks.iter().map(|(start, block)| GraphBlock {
            start: *start,
            successors: block.successors.clone(),
            exits: block.departure.is_some(),
            instructions: block.instructions.iter().map(instruction).collect(),
        });
        composer.graph(FunctionGraph { name: function.name.clone(), entry, blocks: blocks.collect() });
        composer.symbol(&function.name, entry, function.size);

        let mut site = |addr, phase| {
            let place = place(composer, &self.part(addr).mapping, addr, addr);
            composer.site(probe, addr, place, phase)
        };
        let (enter, leave) = (site(entry, Phase::Enter), site(entry, Phase::Return));
        let loops_to_entry = graph.blocks.values().any(|block| block.successors.contains(&entry));
        let starts = graph.blocks.keys().filter(|start| **start != entry || loops_to_entry);
        Sites { entry, enter, leave, blocks: starts.map(|start| (*start, site(*start, Phase::Block))).collect() }
    }
}

impl Code for Body<'_> {
    fn bytes(&self, addr: VirtAddr) -> &[u8] {
        let mapping = &self.part(addr).mapping;
        if addr >= mapping.start { mapping.bytes(addr) } else { &[] }
    }

    fn may_return(&self, _: VirtAddr) -> bool {
        true
    }
}
