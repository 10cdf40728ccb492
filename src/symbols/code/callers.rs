//! Who calls a function, and whether a register's value is used.

use std::ops::Range;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register as Iced};
use rustc_hash::FxHashSet;

use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::symbols::collect::grouped;
use crate::x86::graph::Departure;
use crate::x86::{self, Register};

/// What becomes of a register's value, on the path that makes the most of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::symbols) enum Use {
    Overwritten,
    /// It is still there when the function returns.
    Returned,
    /// It is still there at a call or an indirect jump.
    Unknown,
    Read,
}

impl Program {
    pub(in crate::symbols) fn decode(&self, addr: VirtAddr) -> Instruction {
        x86::decode(self.code(addr), addr.0, self.bitness)
    }

    /// The direct calls of `function`, and the jumps to it from other symbols.
    pub(in crate::symbols) fn callers(&self, function: VirtAddr) -> impl Iterator<Item = Instruction> {
        let branches_out = |range: Range<VirtAddr>| {
            self.listing(&range, self.bitness).filter_map(move |instruction| {
                let target = VirtAddr(instruction.near_branch_target());
                let leaves = target.0 != 0 && (instruction.is_call_near() || !range.contains(&target));
                leaves.then_some((target, VirtAddr(instruction.ip())))
            })
        };
        let callers = self.cache.callers.get_or_init(|| grouped(self.stretches().flat_map(branches_out)));
        callers.get(&function).into_iter().flatten().map(|addr| self.decode(*addr))
    }

    /// All code, cut where an instruction is known to start.
    pub(in crate::symbols) fn stretches(&self) -> impl Iterator<Item = Range<VirtAddr>> {
        self.text.iter().flat_map(|text| {
            let from =
                |start: VirtAddr| self.stretch(start).filter(|it| start < text.end.min(it.end)).map(|it| start..it.end);
            let all = std::iter::successors(from(text.start), move |last| from(last.end));
            all.filter(|stretch| self.bytes_in(stretch).iter().any(|byte| *byte != 0))
        })
    }

    /// Whether jumps alone may lead from `function` back to its entry, so that one return address serves several calls.
    pub(in crate::symbols) fn may_tail_call_itself(&self, function: VirtAddr) -> bool {
        const MAX_FUNCTIONS: usize = 32;
        self.cache.tail_recursion.get(function, || {
            let (mut pending, mut seen) = (vec![function], FxHashSet::default());
            while let Some(entry) = pending.pop() {
                for departure in self.blocks(entry).iter().filter_map(|block| block.departure) {
                    match departure {
                        Departure::Return => {}
                        Departure::TailCall(target) if target != function && seen.len() < MAX_FUNCTIONS => {
                            pending.extend(seen.insert(target).then_some(target))
                        }
                        _ => return true,
                    }
                }
            }
            false
        })
    }

    /// Whether some caller of `function` reads what that leaves in `register`.
    pub(in crate::symbols) fn is_result_read(&self, function: VirtAddr, register: Register) -> bool {
        const MAX_CALLS: usize = 64;
        let (mut pending, mut seen) = (Vec::from_iter(self.callers(function).take(MAX_CALLS)), FxHashSet::default());
        while let Some(branch) = pending.pop().filter(|_| seen.len() < MAX_CALLS) {
            let next = VirtAddr(branch.next_ip());
            let found = if branch.is_call_near() { self.use_of(register, next) } else { Use::Returned };
            if found == Use::Read || found == Use::Unknown && self.is_passed_on(register, next) {
                return true;
            }
            if found == Use::Returned
                && let Some(caller) = self.containing(VirtAddr(branch.ip()))
                && seen.insert(caller.addr)
            {
                pending.extend(self.callers(caller.addr).take(MAX_CALLS));
            }
        }
        false
    }

    /// Whether the code at `start` goes straight to a call whose callee reads `register`.
    fn is_passed_on(&self, register: Register, start: VirtAddr) -> bool {
        let mut code = x86::sweep(self.code(start), start, self.bitness).take(32);
        let call = code.find(|it| it.flow_control() != FlowControl::Next).filter(Instruction::is_call_near);
        // A variadic function reads al, and saves registers whether they hold arguments or not.
        let is_variadic = |callee| self.use_of(Register::General(Iced::RAX), callee) == Use::Read;
        call.map(|call| VirtAddr(call.near_branch_target()))
            .is_some_and(|callee| self.use_of(register, callee) == Use::Read && !is_variadic(callee))
    }

    /// Whether an instruction of the function at `entry` writes to `register`.
    pub(in crate::symbols) fn writes(&self, entry: VirtAddr, register: Register) -> bool {
        let (mut factory, register) = (InstructionInfoFactory::new(), register.full());
        self.instructions(entry).into_iter().flatten().any(|instruction| {
            let mut used = factory.info(&instruction).used_registers().iter();
            used.any(|used| used.register().full_register() == register && x86::may_write(used.access()))
        })
    }

    /// What the code from `start` on does with the value that `register` has there.
    pub(in crate::symbols) fn use_of(&self, register: Register, start: VirtAddr) -> Use {
        const MAX_INSTRUCTIONS: usize = 512;
        let (mut factory, register) = (InstructionInfoFactory::new(), register.full());
        let (mut pending, mut seen, mut most) = (vec![start], FxHashSet::from_iter([start]), Use::Overwritten);
        while let Some(instruction) = pending.pop().map(|addr| self.decode(addr)) {
            let (next, target) = (VirtAddr(instruction.next_ip()), VirtAddr(instruction.near_branch_target()));
            let used = factory.info(&instruction).used_registers().iter();
            let accesses = used.filter(|used| used.register().full_register() == register).map(|used| used.access());
            let (found, successors) = match (access(&instruction, accesses), instruction.flow_control()) {
                (Some(found), _) => (found, vec![]),
                _ if seen.len() > MAX_INSTRUCTIONS => (Use::Unknown, vec![]),
                (None, FlowControl::Return) => (Use::Returned, vec![]),
                (None, FlowControl::Next) => (most, vec![next]),
                (None, FlowControl::ConditionalBranch) => (most, vec![next, target]),
                (None, FlowControl::UnconditionalBranch) if target.0 != 0 => (most, vec![target]),
                (None, _) => (Use::Unknown, vec![]),
            };
            most = most.max(found);
            pending.extend(successors.into_iter().filter(|addr| most != Use::Read && seen.insert(*addr)));
        }
        most
    }
}

/// What an instruction with these `accesses` to a register makes of its value, if anything.
fn access(instruction: &Instruction, accesses: impl Iterator<Item = OpAccess>) -> Option<Use> {
    use Mnemonic::*;
    let names_one_twice = instruction.op0_register() == instruction.op1_register();
    // These name their target as an input, and do not depend on its low bits.
    let only_writes = match instruction.mnemonic() {
        Sbb | Pcmpeqd | Pcmpeqb => names_one_twice,
        Or | And => instruction.try_immediate(1).is_ok_and(|bits| bits == 0 || bits as i32 == -1),
        Cvtsi2sd | Cvtsi2ss | Cvtsd2ss | Cvtss2sd | Sqrtsd | Sqrtss | Movss | Movsd | Movlps | Movlpd | Movhlps => true,
        _ => false,
    };
    let of = |access| match access {
        // Compilers push any register to make room on the stack.
        _ if instruction.mnemonic() == Push && instruction.op0_register() != Iced::None => Some(Use::Unknown),
        OpAccess::Read | OpAccess::CondRead if only_writes && names_one_twice => None,
        OpAccess::Read | OpAccess::CondRead => Some(Use::Read),
        OpAccess::ReadWrite | OpAccess::ReadCondWrite if !only_writes => Some(Use::Read),
        OpAccess::ReadWrite | OpAccess::Write => Some(Use::Overwritten),
        _ => None,
    };
    accesses.filter_map(of).max()
}
