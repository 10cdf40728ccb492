//! Names for addresses, as the recording keeps them: from the image's symbols, or from what the guest calls its generated code.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::hook::Hook;
use super::plan::Role;
use crate::addr::VirtAddr;
use crate::recording::{
    BlockLine, FileLines, FunctionGraph, GraphBlock, GraphInstruction, ImageInfo, Inlined, Phase, Place, PlaceId,
    Recorder,
};
use crate::symbols::{LineInBlock, Program, Stack};
use crate::sync::lock;
use crate::x86::graph::Graph;
use crate::x86::{Cpu, Memory};
use crate::{text, x86};

const MAX_NAMINGS: u64 = 65_536;

pub(crate) struct Places {
    pub program: Arc<Program>,
    recorder: Arc<Recorder>,
    generated: Mutex<BTreeMap<VirtAddr, ImageInfo>>,
    /// The probed modules that the kernel has loaded, and the programs that have been found in ring 0.
    modules: Mutex<BTreeMap<String, Arc<Program>>>,
    /// How often either has changed. A vCPU that sees it late only uses an older name for a moment.
    changes: AtomicU64,
}

impl Places {
    pub fn new(program: Arc<Program>, recorder: Arc<Recorder>) -> Self {
        Self { program, recorder, generated: Mutex::default(), modules: Mutex::default(), changes: 0.into() }
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    pub fn set_module(&self, name: &str, placed: Option<Arc<Program>>) {
        let mut modules = lock(&self.modules);
        modules.remove(name);
        modules.extend(placed.map(|placed| (name.into(), placed)));
        self.changes.fetch_add(1, Relaxed);
    }

    pub fn modules(&self) -> Vec<Arc<Program>> {
        lock(&self.modules).values().cloned().collect()
    }

    /// Puts the symbols of `program` in the recording.
    pub fn record_symbols(&self, program: &Program) {
        let symbols = program.symbols();
        self.recorder.add_symbols(symbols.iter().map(|it| (it.name.clone(), it.addr, it.size)).collect());
        self.recorder.add_mangled(symbols.iter().filter_map(|it| Some((it.mangled.clone()?, it.addr))).collect());
    }

    /// Names code that the guest has generated. False once it has named too much code.
    pub fn name_generated(&self, code: ImageInfo) -> bool {
        let has_room = self.changes.fetch_add(1, Relaxed) < MAX_NAMINGS;
        lock(&self.generated).extend(has_room.then_some((code.base, code)));
        has_room
    }

    pub fn forget_generated(&self, base: VirtAddr) -> Option<ImageInfo> {
        lock(&self.generated).remove(&base).inspect(|_| _ = self.changes.fetch_add(1, Relaxed))
    }

    pub fn forget_all_generated(&self) -> impl Iterator<Item = ImageInfo> + use<> {
        std::mem::take(&mut *lock(&self.generated)).into_values()
    }

    fn generated_at(&self, addr: VirtAddr) -> Option<(String, VirtAddr)> {
        let generated = lock(&self.generated);
        let (base, code) = generated.range(..=addr).next_back().filter(|(base, code)| addr - **base < code.size)?;
        Some((code.name.clone(), *base))
    }

    /// The module or loaded program that has a symbol at `addr`, or else the image.
    pub fn program_at(&self, addr: VirtAddr) -> Arc<Program> {
        let module = self.modules().into_iter().find(|module| module.containing(addr).is_some());
        module.unwrap_or_else(|| self.program.clone())
    }

    /// `f` or `f+0x12`.
    pub fn label(&self, addr: VirtAddr) -> Option<String> {
        self.program_at(addr).label(addr)
    }

    /// Up to `depth` frames of the stack of `cpu`.
    pub fn unwind(&self, cpu: &Cpu, memory: &impl Memory, depth: usize) -> Stack {
        let modules = self.modules();
        let (modules, own) = (Vec::from_iter(modules.iter().map(Arc::as_ref)), self.program_at(cpu.pc()));
        // Linux's tables also cover code that has no symbol.
        let kernel = [&*self.program].into_iter().chain(modules.iter().copied()).find(|program| program.is_linux());
        kernel.unwrap_or(&own).unwind_through(&modules, cpu, memory, depth)
    }

    /// The name of the function around `addr`, unless a probe has `asked_for` another. Failing both, the address.
    pub fn function_name(&self, addr: VirtAddr, asked_for: Option<&str>) -> String {
        let around = || self.function_in(&self.program_at(addr), addr).map(|(function, _)| function);
        asked_for.map(String::from).or_else(around).unwrap_or_else(|| addr.to_string())
    }

    /// The name and start of the function around `addr` in `program`, or else in the image, which a module calls into.
    fn function_in(&self, program: &Program, addr: VirtAddr) -> Option<(String, VirtAddr)> {
        let symbol = || program.containing(addr).or_else(|| self.program.containing(addr));
        self.generated_at(addr).or_else(|| symbol().map(|symbol| (symbol.name.clone(), symbol.addr)))
    }

    /// The code of the function around `addr`.
    pub fn extent_of(&self, addr: VirtAddr) -> Option<std::ops::Range<VirtAddr>> {
        self.program_at(addr).containing(addr).map(|symbol| symbol.range())
    }

    /// A return address is looked up a byte early: it belongs to the call before it, which may end its function.
    pub fn place(&self, addr: VirtAddr, is_return_address: bool) -> Option<PlaceId> {
        self.place_in(&self.program_at(addr), addr, is_return_address)
    }

    pub fn place_in(&self, program: &Program, addr: VirtAddr, is_return_address: bool) -> Option<PlaceId> {
        Some(self.recorder.place(self.describe(program, addr, is_return_address)?))
    }

    /// A place for what is no code, such as a device.
    pub fn place_called(&self, name: &str) -> PlaceId {
        let (symbol, function) = (name.into(), name.into());
        self.recorder.place(Place { addr: VirtAddr(0), symbol, function, file: None, line: None, inlined: Vec::new() })
    }

    /// Whether an instruction is known to start at `addr`.
    pub fn starts_instruction(&self, addr: VirtAddr) -> bool {
        self.program.starts_instruction(addr) || self.modules().iter().any(|it| it.starts_instruction(addr))
    }

    /// What subscribers know a hit of `hook` in `phase` by.
    pub fn operation(&self, hook: &Hook, phase: Phase) -> String {
        match &hook.point.role {
            Role::Watch(_) => phase.name().into(),
            Role::Event(source, _) => source.name().into(),
            Role::Tracepoint(tracepoint) => format!("tracepoint:{}", tracepoint.name),
            _ => self.function_name(hook.point.addr, hook.point.function.as_deref()),
        }
    }

    /// The place of a probe's site, under the name of the `function` that was asked for.
    pub fn place_of_site(&self, program: &Program, addr: VirtAddr, function: Option<&str>) -> Option<PlaceId> {
        let mut place = self.describe(program, addr, false)?;
        if let Some((function, symbol)) = function.zip(program.label_as(addr, function)) {
            (place.function, place.symbol) = (function.into(), symbol);
        }
        Some(self.recorder.place(place))
    }

    fn describe(&self, program: &Program, addr: VirtAddr, is_return_address: bool) -> Option<Place> {
        let inside = VirtAddr(addr.0.saturating_sub(is_return_address.into()));
        let (function, start) = self.function_in(program, inside)?;
        let symbol = text::label(&function, addr - start);
        let location = program.locate(inside);
        let inlined =
            location.inlined.into_iter().map(|(function, file, line)| Inlined { function, file, line }).collect();
        Some(Place { addr, symbol, function, file: location.file, line: location.line, inlined })
    }

    /// Moves `graphs` into the recording, with all that drawing them needs.
    pub fn record_graphs(&self, graphs: &mut Vec<Graph>, program: &Program) {
        let describe = |instruction: &iced_x86::Instruction| {
            let addr = VirtAddr(instruction.ip());
            let location = program.locate(addr);
            let source =
                location.file.as_deref().zip(location.line).and_then(|(file, line)| program.source_line(file, line));
            let is_direct = instruction.is_call_near() || instruction.is_jmp_short_or_near();
            let target = VirtAddr(instruction.near_branch_target());
            let callee = is_direct.then(|| self.function_in(program, target)).flatten();
            let text = match callee.filter(|(_, start)| *start == target) {
                Some((name, _)) => format!("{} {name}", if instruction.is_call_near() { "call" } else { "jmp" }),
                None => x86::disassemble(instruction),
            };
            GraphInstruction { addr, text, file: location.file, line: location.line, source }
        };
        for graph in graphs.drain(..) {
            let entry = graph.extent.entry;
            if let Some(lines) = program.lines_in(&graph).map(Vec::from_iter) {
                let line = |it: &LineInBlock| BlockLine { line: it.line, block: it.block, witness: it.witness };
                let of_file = |lines: &[LineInBlock]| FileLines {
                    file: lines[0].file.to_string_lossy().into(),
                    lines: lines.iter().map(line).collect(),
                };
                self.recorder.add_lines(entry, lines.chunk_by(|a, b| a.file == b.file).map(of_file).collect());
            }
            let blocks = graph.blocks.into_iter().map(|(start, block)| GraphBlock {
                start,
                exits: block.departure.is_some(),
                instructions: block.instructions.iter().map(describe).collect(),
                successors: block.successors,
            });
            let name = program.label(entry).unwrap_or_else(|| entry.to_string());
            self.recorder.add_graph(FunctionGraph { name, entry, blocks: blocks.collect() });
        }
    }
}
