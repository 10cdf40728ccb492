//! Instructions that lie within others, as when a jump skips a `lock` prefix. A patch on the inner one breaks the outer.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{FlowControl, Instruction, Mnemonic};

use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::symbols::{Program, Symbol, SymbolKind};
use crate::text;
use crate::x86::MAX_INSTRUCTION;
use crate::x86::graph::Graph;

impl Program {
    /// Refuses the first of `sites` that lies inside an instruction which its function reaches.
    pub fn refuse_overlaps(&self, sites: impl IntoIterator<Item = VirtAddr>) -> Result<()> {
        let mut by_function = BTreeMap::<_, Vec<_>>::new();
        for site in sites {
            let program = self.owner(site);
            // Where code has no stated end, only a guest that never changes its mode says how to decode it.
            let symbol = program.containing(site).filter(|symbol| symbol.is_sized || program.bitnesses().len() == 1);
            let Some(symbol) = symbol.filter(|_| program.is_text(site)) else { continue };
            // A function that is shorter than an instruction may be only the start of one.
            let is_short =
                |before: &&Symbol| before.kind == SymbolKind::Function && site - before.addr < MAX_INSTRUCTION as u64;
            let short = program.sized_function(symbol.addr.back(1)).filter(is_short);
            for function in short.into_iter().chain([symbol]).filter(|function| function.addr != site) {
                by_function.entry(function.addr).or_default().push(site);
            }
        }
        for (entry, sites) in by_function {
            let ends = self.graph(entry, &Default::default()).map(|graph| reached(&graph)).unwrap_or_default();
            for site in sites {
                let before = ends.range(..site).rev().take(MAX_INSTRUCTION);
                if let Some((outer, _)) = before.filter(|(_, end)| **end > site).last() {
                    let [site, outer] = [site, *outer].map(|addr| self.owner(addr).label(addr).unwrap_or_default());
                    let [site, outer] = [&site, &outer].map(|label| text::printable(label));
                    bail!("{site} is inside the instruction at {outer}, which runs too; probe that one alone");
                }
            }
        }
        Ok(())
    }
}

/// The end of each instruction that is surely one, by its start.
fn reached(graph: &Graph) -> BTreeMap<VirtAddr, VirtAddr> {
    // Assembly puts data after these.
    let may_end = |it: &Instruction| {
        it.mnemonic() == Mnemonic::Hlt
            || it.flow_control() == FlowControl::Interrupt
            || it.is_call_near() && graph.extent.contains(VirtAddr(it.near_branch_target()))
    };
    let (mut ends, mut seen, mut pending) = (BTreeMap::new(), BTreeSet::new(), vec![graph.extent.entry]);
    while let Some(start) = pending.pop() {
        let Some(block) = graph.blocks.get(&start).filter(|_| seen.insert(start)) else { continue };
        let last = block.instructions.iter().position(may_end);
        let sure = block.instructions.iter().take(last.map_or(usize::MAX, |last| last + 1));
        ends.extend(sure.filter(|it| !it.is_invalid()).map(|it| (VirtAddr(it.ip()), VirtAddr(it.next_ip()))));
        pending.extend(block.successors.iter().filter(|_| last.is_none()));
    }
    ends
}

#[cfg(test)]
mod tests {
    use crate::symbols::tests::{Workshop, assert_refused};

    #[test]
    fn a_site_inside_an_instruction_that_runs_is_refused() {
        let shop = Workshop::new();
        for size in ["", ".size _start, . - _start"] {
            let text = "call 2f; .byte 0xb8; 2: pop %rax; ret";
            let code = format!(".globl _start; _start: jz 1f; lock; 1: incl (%rdi); {text}; {size}");
            shop.write("skip.s", code + "\n");
            let (program, start) = (shop.gcc("skip.s"), shop.nm("_start"));
            assert_refused(program.refuse_overlaps([start + 3]), &["_start+0x3", "inside", "_start+0x2"]);
            // The `pop` follows data, which only looks like the start of a longer instruction.
            program.refuse_overlaps([0, 2, 5, 11, 12].map(|offset| start + offset)).unwrap();
        }
    }
}
