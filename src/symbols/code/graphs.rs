//! Flow graphs of a program's functions.

use std::cell::RefCell;
use std::ops::Range;

use iced_x86::Instruction;

use crate::addr::VirtAddr;
use crate::symbols::{Program, Symbol, SymbolKind};
use crate::x86::Bitness;
use crate::x86::graph::{Block, Code, Departure, Extent, Flow, Graph, SeenTargets};

/// How many calls deep to look for a function that never returns.
const MAX_DEPTH: usize = 6;
/// How far code with no stated size is taken to reach.
const MAX_UNSIZED: u64 = 64 << 10;

impl Program {
    /// The blocks that can be reached from `entry`, if its code is known.
    pub fn graph(&self, entry: VirtAddr, seen: &SeenTargets) -> Option<Graph> {
        let program = self.owner(entry);
        Some(Graph::recover(program.extent(entry)?, &Callees { program, open: RefCell::new(vec![entry]) }, seen))
    }

    /// The blocks that the code alone shows to be reached from `entry`, by address; none if that code is unknown.
    pub(in crate::symbols) fn blocks(&self, entry: VirtAddr) -> Vec<Block> {
        self.graph(entry, &SeenTargets::new()).map_or_else(Vec::new, |graph| graph.blocks.into_values().collect())
    }

    pub(in crate::symbols) fn extent(&self, entry: VirtAddr) -> Option<Extent> {
        if self.code(entry).is_empty() {
            return None;
        }
        let exact = self.table.at(entry).find(|symbol| symbol.is_sized && symbol.kind == SymbolKind::Function);
        let Some(function) = exact.or_else(|| self.sized_function(entry)) else {
            let bitness = self.stretch(self.linked(entry)).map_or(self.bitness, |range| self.bitness_of(&range));
            return Some(Extent { entry, ranges: vec![self.unsized_body(entry, bitness)], bitness });
        };
        let bitness = self.bitness_of(&function.range());
        let aliases = self.table.at(function.addr);
        let cold = aliases
            .flat_map(|alias| self.table.cold_parts(alias).filter(|part| self.is_own_cold_part(alias, part, bitness)));
        Some(Extent { entry, ranges: std::iter::once(function).chain(cold).map(Symbol::range).collect(), bitness })
    }

    /// Static functions in different files may share a name, and so do their cold parts.
    fn is_own_cold_part(&self, function: &Symbol, part: &Symbol, bitness: Bitness) -> bool {
        let branches = |from: &Symbol, to: &Symbol| {
            self.listing(&from.range(), bitness).any(|found| to.range().contains(&VirtAddr(found.near_branch_target())))
        };
        self.named(function.raw_name()).len() == 1
            || !function.is_global && function.object != 0 && function.object == part.object
            || branches(function, part)
    }

    /// Up to the next symbol that is more than a local label, or the next place that the code itself calls.
    fn unsized_body(&self, entry: VirtAddr, bitness: Bitness) -> Range<VirtAddr> {
        let in_text = self.text_around(entry).map_or(u64::MAX, |text| text.end - entry);
        let end = entry + in_text.min(self.code(entry).len() as u64).min(MAX_UNSIZED);
        let mut later = self.table.from(entry + 1).iter().take_while(|symbol| symbol.addr < end);
        let end =
            later.find(|symbol| symbol.kind != SymbolKind::Label || symbol.is_global).map_or(end, |next| next.addr);
        // `call` to the next instruction only asks where the code is.
        let calls = self
            .listing(&(entry..end), bitness)
            .filter(|found| found.is_call_near() && found.near_branch_target() != found.next_ip());
        let callees = calls.map(|call| VirtAddr(call.near_branch_target()));
        entry..callees.filter(|callee| *callee > entry).fold(end, Ord::min)
    }
}

/// The program, as seen while a chain of callers is being analysed.
struct Callees<'p> {
    program: &'p Program,
    open: RefCell<Vec<VirtAddr>>,
}

impl Code for Callees<'_> {
    fn bytes(&self, addr: VirtAddr) -> &[u8] {
        self.program.code(addr)
    }

    fn revise(&self, instruction: &Instruction, flow: &mut Flow) {
        self.program.revise(instruction, flow);
    }

    fn may_return(&self, function: VirtAddr) -> bool {
        // Compilers put nothing after a call of these, whatever their bodies do.
        const NEVER_RETURN: [&str; 3] = ["__stack_chk_fail", "__assert_fail", "abort"];
        if self.program.table.at(function).any(|symbol| NEVER_RETURN.contains(&symbol.name.as_str())) {
            return false;
        }
        let owner = self.program.owner(function);
        if !std::ptr::eq(owner, self.program) {
            return Callees { program: owner, open: self.open.clone() }.may_return(function);
        } else if self.program.thunk(function).is_some() {
            return true;
        } else if self.open.borrow().len() > MAX_DEPTH || self.open.borrow().contains(&function) {
            return self.program.cache.returns.known(&function).unwrap_or(true);
        }
        self.program.cache.returns.get(function, || {
            self.open.borrow_mut().push(function);
            let returns = self.has_exit(function);
            self.open.borrow_mut().pop();
            returns
        })
    }
}

impl Callees<'_> {
    fn has_exit(&self, function: VirtAddr) -> bool {
        let Some(extent) = self.program.extent(function) else { return true };
        let is_sized = self.program.sized_function(function).is_some();
        let graph = Graph::recover(extent, self, &SeenTargets::new());
        // A retpoline calls a label just ahead, which replaces the return address.
        let is_retpoline = |found: &Instruction| {
            let callee = VirtAddr(found.near_branch_target());
            let is_function = || self.program.table.at(callee).any(|symbol| symbol.kind == SymbolKind::Function);
            found.is_call_near() && (1..32).contains(&(callee - VirtAddr(found.next_ip()))) && !is_function()
        };
        graph.blocks.values().any(|block| match block.departure {
            _ if block.instructions.iter().any(is_retpoline) => true,
            Some(Departure::TailCall(target)) => self.may_return(target),
            Some(_) => true,
            // A path that was lost proves nothing.
            None => {
                let last = block.last();
                last.is_invalid()
                    || !is_sized && !graph.extent.contains(VirtAddr(last.next_ip())) && last.is_call_near()
            }
        })
    }
}
