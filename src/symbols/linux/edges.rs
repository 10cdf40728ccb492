//! The ways through Linux's code that its instructions do not show, since it patches them or handles their faults.

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};
use rustc_hash::FxHashMap;

use super::layouts::{Layouts, Table};
use super::{Section, array, int, relative};
use crate::addr::VirtAddr;
use crate::symbols::{Program, SymbolKind};
use crate::x86::graph::{Departure, Flow};
use crate::x86::{self, Bitness};

const BUG_IS_WARNING: u64 = 1;
const UD2: &[u8] = &[0x0f, 0x0b];
/// How many instructions test a CPU feature, until the kernel has patched the test away.
const FEATURE_TEST: usize = 3;

/// Further successors, by the address of an instruction.
#[derive(Default)]
pub(super) struct Edges {
    extra: FxHashMap<VirtAddr, Vec<VirtAddr>>,
    /// Jumps that give way to their `extra` successors altogether.
    replaced: FxHashMap<VirtAddr, VirtAddr>,
}

fn bytes_at((start, bytes): Section<'_>, addr: VirtAddr) -> &[u8] {
    bytes.get((addr - start) as usize..).unwrap_or_default()
}

fn jump_target(instruction: &Instruction) -> Option<VirtAddr> {
    let is_jump = instruction.is_jmp_short_or_near() || instruction.is_jcc_short_or_near();
    is_jump.then(|| VirtAddr(instruction.near_branch_target()))
}

fn never_runs_on(instruction: &Instruction) -> bool {
    use FlowControl::{Exception, IndirectBranch, Return, UnconditionalBranch};
    matches!(instruction.flow_control(), UnconditionalBranch | IndirectBranch | Return | Exception)
}

impl Edges {
    /// `code` gives the bytes from an address in code to the end of its section.
    pub fn parse<'s>(
        layouts: &Layouts,
        section: impl Fn(&str) -> Section<'s>,
        code: impl Fn(VirtAddr) -> &'s [u8],
    ) -> Self {
        let mut edges = Self::default();
        let next = |site: VirtAddr| VirtAddr(x86::decode(code(site), site.0, Bitness::Bits64).next_ip());
        let pair = |(entry, second)| relative(entry, 0).zip(relative(entry, second));
        for (site, target) in layouts.entries(Table::Jumps, &section).filter_map(pair) {
            edges.add(site, [next(site), target]);
        }
        for (site, fix_up) in layouts.entries(Table::Exceptions, &section).filter_map(pair) {
            edges.add(site, [fix_up]);
        }
        for (entry, flags) in layouts.entries(Table::Bugs, &section) {
            let is_warning = int::<2>(entry.1, flags).is_some_and(|flags| flags & BUG_IS_WARNING != 0);
            // Since 6.19 a warning with arguments is a call, and its entry names ordinary code before that.
            if let Some(site) = relative(entry, 0).filter(|site| is_warning && code(*site).starts_with(UD2)) {
                edges.add(site, [next(site)]);
            }
        }
        let (replacements, tests) = (section(".altinstr_replacement"), section(".altinstr_aux"));
        for (entry, lengths) in layouts.entries(Table::Alternatives, &section) {
            let Some(((site, other), [site_length, other_length])) = pair((entry, 4)).zip(array(entry.1, lengths))
            else {
                continue;
            };
            let listing = |bytes: &[u8], addr, length: u8| -> Vec<_> {
                x86::sweep(bytes.get(..length.into()).unwrap_or_default(), addr, Bitness::Bits64).collect()
            };
            let original = listing(code(site), site, site_length);
            let replacement = listing(bytes_at(replacements, other), other, other_length);
            let leaves = |target: &VirtAddr| *target - other >= u64::from(other_length);
            let in_place =
                |to: VirtAddr| if to - other == u64::from(other_length) { site + site_length.into() } else { to };
            edges.add(site, replacement.iter().filter_map(jump_target).filter(leaves).map(in_place));
            if original.iter().any(never_runs_on) && !replacement.iter().any(never_runs_on) {
                edges.add(site, [site + site_length.into()]);
            }
            if let Some(test) = original.first().and_then(jump_target).filter(|to| !bytes_at(tests, *to).is_empty()) {
                let listing = x86::sweep(bytes_at(tests, test), test, Bitness::Bits64).take(FEATURE_TEST);
                edges.add(site, listing.filter_map(|found| jump_target(&found)));
                edges.replaced.insert(site, test);
            }
        }
        edges
    }

    fn add(&mut self, site: VirtAddr, targets: impl IntoIterator<Item = VirtAddr>) {
        for target in targets {
            self.extra.entry(site).or_default().push(target);
        }
    }
}

/// Code that stands in for one instruction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Thunk {
    Return,
    /// An indirect jump through this register.
    Through(Register),
    /// A static call's trampoline: the kernel points it, and the jumps to it, elsewhere at will.
    Static,
}

impl Thunk {
    pub(super) fn named(name: &str) -> Option<Self> {
        const REGISTERS: [&str; 16] = [
            "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
            "r15",
        ];
        if name.starts_with("__SCT__") {
            return Some(Self::Static);
        } else if name.ends_with("_return_thunk") && !name.starts_with("set_") && !name.starts_with("__pfx_") {
            return Some(Self::Return);
        }
        let (_, register) = name.strip_prefix("__x86_indirect_")?.rsplit_once("thunk_")?;
        Some(Self::Through(Register::RAX + REGISTERS.iter().position(|known| *known == register)? as u32))
    }
}

impl Program {
    /// The thunk of Linux's that starts at `addr`.
    pub fn thunk(&self, addr: VirtAddr) -> Option<Thunk> {
        self.linux.as_ref()?;
        let symbols = self.owner(addr).table.at(addr);
        symbols.filter(|symbol| symbol.kind != SymbolKind::Data).find_map(|symbol| Thunk::named(&symbol.name))
    }

    /// Corrects what `instruction` seems to do.
    pub(in crate::symbols) fn revise(&self, instruction: &Instruction, flow: &mut Flow) {
        let Some(linux) = &self.linux else { return };
        let (addr, next) = (VirtAddr(instruction.ip()), VirtAddr(instruction.next_ip()));
        flow.targets.retain(|target| linux.edges.replaced.get(&addr) != Some(target));
        let is_call = instruction.is_call_near() || instruction.is_call_near_indirect();
        if is_call && self.is_padding(next) {
            flow.targets.clear();
        }
        // In C, `iretq` only serialises the CPU, and leads to the next instruction.
        let is_in_c = || self.containing(addr).is_some_and(|symbol| symbol.kind == SymbolKind::Function);
        if instruction.mnemonic() == Mnemonic::Iretq && is_in_c() {
            *flow = Flow { targets: vec![next], departure: None };
        }
        flow.targets.extend(linux.edges.extra.get(&addr).into_iter().flatten());
        let is_trampoline = jump_target(instruction).is_some() && self.thunk(addr) == Some(Thunk::Static);
        flow.targets.retain(|target| {
            let departure = match (*target != next).then(|| self.thunk(*target)).flatten() {
                _ if is_trampoline => Departure::Unknown,
                Some(Thunk::Return) => Departure::Return,
                Some(_) => Departure::Unknown,
                None if self.owner(*target).is_text(*target) => return true,
                // It is in another module.
                None => Departure::Unknown,
            };
            flow.departure = Some(departure);
            false
        });
    }

    /// Whether nothing but padding lies between `addr` and the end of its function.
    fn is_padding(&self, addr: VirtAddr) -> bool {
        let is_filler = |found: Instruction| matches!(found.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
        let end = self.sized_function(addr.back(1)).map(|function| function.range().end);
        end.is_some_and(|end| self.listing(&(addr..end), Bitness::Bits64).all(is_filler))
    }
}
