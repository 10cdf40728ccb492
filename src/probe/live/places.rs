//! Names for addresses, as the recording keeps them: from the image's symbols, or from what the guest calls its generated code.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Engine;
use crate::addr::VirtAddr;
use crate::recording::{FunctionGraph, GraphBlock, GraphInstruction, ImageInfo, Inlined, Place, PlaceId};
use crate::sync::lock;
use crate::x86::{self, graph::Graph};

const MAX_NAMINGS: u64 = 65_536;

#[derive(Default)]
pub(super) struct Places {
    generated: Mutex<BTreeMap<VirtAddr, ImageInfo>>,
    /// How often `generated` has changed. A vCPU that sees it late only uses an older name for a moment.
    changes: AtomicU64,
}

impl Places {
    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    /// False once the guest has named too much code.
    pub fn name(&self, code: ImageInfo) -> bool {
        let has_room = self.changes.fetch_add(1, Relaxed) < MAX_NAMINGS;
        lock(&self.generated).extend(has_room.then_some((code.base, code)));
        has_room
    }

    pub fn forget(&self, base: VirtAddr) -> Option<ImageInfo> {
        lock(&self.generated).remove(&base).inspect(|_| _ = self.changes.fetch_add(1, Relaxed))
    }

    pub fn forget_all(&self) -> impl Iterator<Item = ImageInfo> + use<> {
        std::mem::take(&mut *lock(&self.generated)).into_values()
    }

    fn generated_at(&self, addr: VirtAddr) -> Option<(String, VirtAddr)> {
        let generated = lock(&self.generated);
        let (base, code) = generated.range(..=addr).next_back().filter(|(base, code)| addr - **base < code.size)?;
        Some((code.name.clone(), *base))
    }
}

impl Engine {
    /// The name and start of the function around `addr`.
    pub(super) fn function_at(&self, addr: VirtAddr) -> Option<(String, VirtAddr)> {
        self.places
            .generated_at(addr)
            .or_else(|| self.program.containing(addr).map(|symbol| (symbol.name.clone(), symbol.addr)))
    }

    /// A return address is looked up a byte early: it belongs to the call before it, which may end its function.
    pub(super) fn place(&self, addr: VirtAddr, is_return_address: bool) -> Option<PlaceId> {
        let inside = VirtAddr(addr.0.saturating_sub(is_return_address.into()));
        let (function, start) = self.function_at(inside)?;
        let symbol = if addr == start { function.clone() } else { format!("{function}+{:#x}", addr - start) };
        let location = self.program.locate(inside);
        let inlined =
            location.inlined.into_iter().map(|(function, file, line)| Inlined { function, file, line }).collect();
        Some(self.recorder.place(Place { addr, symbol, function, file: location.file, line: location.line, inlined }))
    }

    /// Moves `graphs` into the recording, with all that drawing them needs.
    pub(super) fn record_graphs(&self, graphs: &mut Vec<Graph>) {
        let describe = |instruction: &iced_x86::Instruction| {
            let addr = VirtAddr(instruction.ip());
            let location = self.program.locate(addr);
            let source = location
                .file
                .as_deref()
                .zip(location.line)
                .and_then(|(file, line)| self.program.source_line(file, line));
            let callee = (instruction.is_call_near() || instruction.is_jmp_short_or_near())
                .then(|| VirtAddr(instruction.near_branch_target()));
            let text = match callee.and_then(|callee| self.function_at(callee).filter(|(_, start)| *start == callee)) {
                Some((name, _)) => format!("{} {name}", if instruction.is_call_near() { "call" } else { "jmp" }),
                None => x86::disassemble(instruction),
            };
            GraphInstruction { addr, text, file: location.file, line: location.line, source }
        };
        for graph in graphs.drain(..) {
            let entry = graph.extent.entry;
            let blocks = graph.blocks.into_iter().map(|(start, block)| GraphBlock {
                start,
                exits: block.departure.is_some(),
                instructions: block.instructions.iter().map(describe).collect(),
                successors: block.successors,
            });
            let name = self.program.label(entry).unwrap_or_else(|| entry.to_string());
            self.recorder.add_graph(FunctionGraph { name, entry, blocks: blocks.collect() });
        }
    }
}
