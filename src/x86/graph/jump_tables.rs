//! Where a function's indirect jumps lead.
//!
//! Compilers hoist a table's address far from its jump and often drop the bounds check, so tables are found by their
//! contents: any address that the function mentions, at which entries lead to the function's own instructions.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::{Code, Extent};
use crate::addr::VirtAddr;
use crate::bytes::little_endian;
use crate::x86::{Bitness, sweep};

type Targets = BTreeMap<VirtAddr, Vec<VirtAddr>>;

/// The targets of each indirect jump that goes through a table.
pub(super) fn find(extent: &Extent, code: &impl Code) -> Targets {
    let in_range = |range: &Range<VirtAddr>| {
        let bytes = code.bytes(range.start);
        sweep(&bytes[..bytes.len().min((range.end - range.start) as usize)], range.start, extent.bitness)
    };
    let listing: Vec<Instruction> = extent.ranges.iter().flat_map(in_range).collect();
    if !listing.iter().any(Instruction::is_jmp_near_indirect) {
        return Targets::new();
    }
    let bases = [Some(0), offset_table(&listing).filter(|_| extent.bitness == Bitness::Bits32)];
    let function = Function { extent, listing: &listing };
    bases.into_iter().flatten().flat_map(|base| function.jumps(code, base)).collect()
}

/// What position-independent 32-bit code counts its addresses from: it calls to learn where it is, then adds.
fn offset_table(listing: &[Instruction]) -> Option<u64> {
    let call = listing.iter().position(Instruction::is_call_near)?;
    let add = listing[call + 1..].iter().take(2).find(|found| adds_constant(found))?;
    Some(listing[call].next_ip().wrapping_add(add.immediate(1)))
}

fn adds_constant(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Add
        && matches!(instruction.op1_kind(), OpKind::Immediate32 | OpKind::Immediate32to64)
}

struct Function<'a> {
    extent: &'a Extent,
    listing: &'a [Instruction],
}

impl Function<'_> {
    /// The jumps through tables whose addresses count from `base`.
    fn jumps(&self, code: &impl Code, base: u64) -> Targets {
        let tables = self.tables(code, base);
        let table = |instruction: &Instruction| tables.get(&self.mentioned(instruction, base)?);
        // The table that each register was last pointed at.
        let mut loaded = BTreeMap::new();
        let mut jumps = Targets::new();
        for (index, instruction) in self.listing.iter().enumerate() {
            if instruction.mnemonic() == Mnemonic::Lea {
                loaded.extend(table(instruction).map(|targets| (instruction.op0_register(), targets)));
            } else if instruction.is_jmp_near_indirect() {
                let earlier = self.listing[..index].iter().rev().take(8);
                let mut block = std::iter::once(instruction)
                    .chain(earlier.take_while(|found| found.flow_control() == FlowControl::Next));
                let is_indexed =
                    |found: &&Instruction| found.memory_index() != Register::None && found.memory_index_scale() >= 4;
                let targets = block
                    .clone()
                    .find_map(table)
                    .or_else(|| loaded.get(&block.find(is_indexed)?.memory_base()).copied());
                jumps.extend(targets.map(|targets| (VirtAddr(instruction.ip()), targets.clone())));
            }
        }
        jumps
    }

    /// The targets in each table, by its address.
    fn tables(&self, code: &impl Code, base: u64) -> Targets {
        // The entry is left out: a table that holds it is one of function pointers.
        let boundaries: BTreeSet<VirtAddr> =
            self.listing.iter().map(|found| VirtAddr(found.ip())).filter(|addr| *addr != self.extent.entry).collect();
        let mentioned: BTreeSet<VirtAddr> =
            self.listing.iter().filter_map(|found| self.mentioned(found, base)).collect();
        let read = |start: VirtAddr| {
            let bytes = code.bytes(start);
            let room =
                mentioned.range(start..).nth(1).map_or(bytes.len(), |next| bytes.len().min((*next - start) as usize));
            let entries = |size: usize, origin: Option<u64>| -> BTreeSet<VirtAddr> {
                let target = |entry| {
                    let number = little_endian(entry);
                    self.address(origin.map_or(number, |origin| origin.wrapping_add(number as i32 as u64)))
                };
                bytes[..room].chunks_exact(size).map(target).take_while(|target| boundaries.contains(target)).collect()
            };
            let relative = entries(4, Some(if base == 0 { start.0 } else { base }));
            let targets =
                [entries(self.extent.bitness.word(), None), relative].into_iter().max_by_key(BTreeSet::len)?;
            (!targets.is_empty()).then(|| (start, Vec::from_iter(targets)))
        };
        mentioned.iter().filter(|addr| !self.extent.contains(**addr)).filter_map(|addr| read(*addr)).collect()
    }

    fn mentioned(&self, instruction: &Instruction, base: u64) -> Option<VirtAddr> {
        let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        let displacement =
            (has_memory && instruction.memory_displ_size() >= 4).then(|| instruction.memory_displacement64());
        let constant = displacement.or_else(|| adds_constant(instruction).then(|| instruction.immediate(1)))?;
        Some(self.address(base.wrapping_add(constant)))
    }

    fn address(&self, sum: u64) -> VirtAddr {
        VirtAddr(sum & self.extent.bitness.mask())
    }
}
