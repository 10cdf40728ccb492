//! A function's basic blocks, recovered from its bytes.

mod function;
mod jump_tables;

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{FlowControl, Instruction, OpKind};

pub(crate) use self::function::{Code, Departure, Extent, Flow};
use crate::addr::VirtAddr;
use crate::x86::decode;

#[derive(Debug, Clone)]
pub(crate) struct Block {
    /// Never empty.
    pub instructions: Vec<Instruction>,
    pub successors: Vec<VirtAddr>,
    pub departure: Option<Departure>,
}

impl Block {
    pub fn last(&self) -> &Instruction {
        &self.instructions[self.instructions.len() - 1]
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Graph {
    pub extent: Extent,
    pub blocks: BTreeMap<VirtAddr, Block>,
}

/// Targets seen at run time, by the address of the jump that led to them.
pub(crate) type SeenTargets = BTreeMap<VirtAddr, BTreeSet<VirtAddr>>;

impl Graph {
    /// Follows every path from the function's entry.
    pub fn recover(extent: Extent, code: &impl Code, seen: &SeenTargets) -> Self {
        let tables = jump_tables::find(&extent, code);
        let mut leaders = BTreeSet::from([extent.entry]);
        let mut reached = BTreeMap::new();
        let mut pending = vec![extent.entry];
        while let Some(addr) = pending.pop() {
            if reached.contains_key(&addr) {
                continue;
            }
            let instruction = decode(code.bytes(addr), addr.0, extent.bitness);
            let mut flow = flow(&instruction, &extent, code, tables.get(&addr));
            flow.successors.extend(seen.get(&addr).into_iter().flatten());
            if ends_block(&flow) {
                leaders.extend(&flow.successors);
            }
            pending.extend(&flow.successors);
            reached.insert(addr, flow);
        }
        let block_at = |leader: &VirtAddr| {
            let mut block = reached[leader].clone();
            while let (&[next], false) = (&block.successors[..], ends_block(&block)) {
                if leaders.contains(&next) {
                    break;
                }
                let next = &reached[&next];
                block.instructions.extend(&next.instructions);
                (block.successors, block.departure) = (next.successors.clone(), next.departure);
            }
            (*leader, block)
        };
        Self { blocks: leaders.iter().map(block_at).collect(), extent }
    }
}

/// A call does not end its block: the graph is of this function alone.
fn ends_block(block: &Block) -> bool {
    let is_branch = matches!(
        block.last().flow_control(),
        FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch | FlowControl::IndirectBranch
    );
    is_branch || block.departure.is_some() || block.successors != [VirtAddr(block.last().next_ip())]
}

/// One instruction as a block of its own.
fn flow(instruction: &Instruction, extent: &Extent, code: &impl Code, table: Option<&Vec<VirtAddr>>) -> Block {
    let (next, target) = (VirtAddr(instruction.next_ip()), VirtAddr(instruction.near_branch_target()));
    let is_near = matches!(instruction.op0_kind(), OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64);
    let (targets, departure) = match instruction.flow_control() {
        FlowControl::Return => (vec![], Some(Departure::Return)),
        FlowControl::Exception => (vec![], None),
        FlowControl::ConditionalBranch => (vec![next, target], None),
        FlowControl::UnconditionalBranch if is_near => (vec![target], None),
        FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => match table {
            Some(targets) => (targets.clone(), None),
            None => (vec![], Some(Departure::Unknown)),
        },
        FlowControl::Call if is_near && !extent.contains(target) && !code.may_return(target) => (vec![], None),
        // Compilers put nothing after a call that they know never returns.
        FlowControl::Call | FlowControl::IndirectCall | FlowControl::Interrupt if !extent.contains(next) => {
            (vec![], None)
        }
        _ => (vec![next], None),
    };
    let mut flow = Flow { targets, departure };
    code.revise(instruction, &mut flow);
    let mut seen = BTreeSet::new();
    let (successors, outside): (Vec<_>, Vec<_>) =
        flow.targets.into_iter().filter(|addr| seen.insert(*addr)).partition(|addr| extent.contains(*addr));
    let departure = flow.departure.or(match outside[..] {
        [] => None,
        [target] => Some(Departure::TailCall(target)),
        // A conditional jump out of the function's last bytes.
        [first, target] if first == next && instruction.is_jcc_short_or_near() => Some(Departure::TailCall(target)),
        _ => Some(Departure::Unknown),
    });
    Block { instructions: vec![*instruction], successors, departure }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::x86::Bitness;

    struct At0x100(&'static [u8]);

    impl Code for At0x100 {
        fn bytes(&self, addr: VirtAddr) -> &[u8] {
            self.0.get((addr - VirtAddr(0x100)) as usize..).unwrap_or_default()
        }

        fn may_return(&self, function: VirtAddr) -> bool {
            function != VirtAddr(0x200)
        }
    }

    #[test]
    fn follows_a_table_and_stops_at_a_call_that_never_returns() {
        #[rustfmt::skip]
        let code = At0x100(&[
            0x48, 0x8d, 0x15, 0x19, 0, 0, 0,    // 100: lea rdx, [0x120]
            0x48, 0x63, 0x04, 0xba,             // 107: movsxd rax, [rdx+rdi*4]
            0x48, 0x01, 0xd0,                   // 10b: add rax, rdx
            0xff, 0xe0,                         // 10e: jmp rax
            0xc3,                               // 110: ret
            0xe8, 0xea, 0, 0, 0,                // 111: call 0x200
            0x90,                               // 116: nop, never reached
            0xe9, 0xe4, 1, 0, 0,                // 117: jmp 0x300
            0, 0, 0, 0,
            0xf0, 0xff, 0xff, 0xff, 0xf1, 0xff, 0xff, 0xff, 0xf7, 0xff, 0xff, 0xff, 0, 0, 0, 0,
        ]);
        let extent =
            Extent { entry: VirtAddr(0x100), ranges: vec![VirtAddr(0x100)..VirtAddr(0x11c)], bitness: Bitness::Bits64 };
        let graph = Graph::recover(extent, &code, &SeenTargets::new());
        let shape =
            |(start, it): (&VirtAddr, &Block)| (start.0, it.instructions.len(), it.successors.len(), it.departure);
        let expected = [
            (0x100, 4, 3, None),
            (0x110, 1, 0, Some(Departure::Return)),
            (0x111, 1, 0, None),
            (0x117, 1, 0, Some(Departure::TailCall(VirtAddr(0x300)))),
        ];
        assert_eq!(Vec::from_iter(graph.blocks.iter().map(shape)), expected);
    }
}
