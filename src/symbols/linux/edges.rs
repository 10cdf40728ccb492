//! The ways through Linux's code that its instructions do not show, since it patches them or handles their faults.

use iced_x86::{Instruction, Register};
use rustc_hash::FxHashMap;

use super::layouts::{Layouts, Table};
use super::{Section, array, int, relative};
use crate::addr::VirtAddr;
use crate::x86::{self, Bitness};

const BUG_IS_WARNING: u64 = 1;
const UD2: &[u8] = &[0x0f, 0x0b];
/// How many instructions test a CPU feature, until the kernel has patched the test away.
const FEATURE_TEST: usize = 3;

/// Further successors, by the address of an instruction.
#[derive(Default)]
pub(in crate::symbols) struct Edges {
    pub extra: FxHashMap<VirtAddr, Vec<VirtAddr>>,
    /// Jumps that give way to their `extra` successors altogether.
    pub replaced: FxHashMap<VirtAddr, VirtAddr>,
    /// The static branches, each as its key, its nop and where that may come to jump.
    pub static_branches: Vec<[VirtAddr; 3]>,
}

fn bytes_at((start, bytes): Section<'_>, addr: VirtAddr) -> &[u8] {
    bytes.get((addr - start) as usize..).unwrap_or_default()
}

pub(in crate::symbols) fn jump_target(instruction: &Instruction) -> Option<VirtAddr> {
    let is_jump = instruction.is_jmp_short_or_near() || instruction.is_jcc_short_or_near();
    is_jump.then(|| VirtAddr(instruction.near_branch_target()))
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
        for (entry, second) in layouts.entries(Table::Jumps, &section) {
            let Some((site, target)) = pair((entry, second)) else { continue };
            edges.add(site, [next(site), target]);
            // The key's offset has 64 bits, and flags in the lowest two.
            let key = int::<8>(entry.1, 8).map(|offset| entry.0 + 8 + (offset & !3));
            edges.static_branches.extend(key.map(|key| [key, site, target]));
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
            if original.iter().any(x86::never_falls_through) && !replacement.iter().any(x86::never_falls_through) {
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
    pub(in crate::symbols) fn named(name: &str) -> Option<Self> {
        if name.starts_with("__SCT__") {
            return Some(Self::Static);
        } else if name.ends_with("_return_thunk") && !name.starts_with("set_") && !name.starts_with("__pfx_") {
            return Some(Self::Return);
        }
        let (_, register) = name.strip_prefix("__x86_indirect_")?.rsplit_once("thunk_")?;
        let x86::Register::General(register) = x86::Register::named(register)? else { return None };
        register.is_gpr64().then_some(Self::Through(register))
    }
}
