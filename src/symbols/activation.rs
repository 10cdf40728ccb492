//! A running function as DWARF's programs see it: its registers, its frame, and what its caller passed.

use std::cell::Cell;
use std::sync::Arc;

use iced_x86::Register::{self as Iced, R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP};

use super::Program;
use super::dwarf::{
    Body, Cfa, Compiler, Dwarf, FrameRules, Function, Instance, Location, Machine, Offset, Operand, Passed, Point, Row,
    Saved,
};
use super::elf::ElfFile;
use crate::addr::VirtAddr;
use crate::expr::{Binary, Expr};
use crate::x86::{Bitness, Register};

/// How many calls one variable's entry value may be sought at, in all callers together.
const MAX_CALLS: usize = 64;
/// How many callers up an entry value is followed.
const MAX_CALLERS: usize = 3;

/// The general registers in the order of DWARF's numbers.
const OF_64_BITS: [Iced; 16] = [RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15];
const OF_32_BITS: [Iced; 8] = [RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI];

/// The register that DWARF calls `number`. A general one is given in its full width.
pub(super) fn numbered(number: u16, bitness: Bitness) -> Option<Register> {
    let (general, vectors) =
        if bitness == Bitness::Bits64 { (&OF_64_BITS[..], 17..33) } else { (&OF_32_BITS[..], 21..29) };
    let number = usize::from(number);
    let vector = vectors.contains(&number).then(|| Register::Xmm(number - vectors.start));
    general.get(number).copied().map(Register::General).or(vector)
}

/// DWARF's number for one of the first eight general registers, given in its full width.
pub(super) fn number_of(register: Iced, bitness: Bitness) -> Option<u16> {
    (0..8).find(|number| numbered(*number, bitness) == Some(Register::General(register)))
}

/// A function that has code of its own, with its debug information.
pub(super) struct DwarfFunction<'p> {
    pub program: &'p Program,
    pub dwarf: &'p Dwarf,
    pub body: Arc<Body>,
}

impl Program {
    /// The functions whose code has `addr`: several, if the linker has folded them.
    pub(super) fn all_described(&self, addr: VirtAddr) -> impl Iterator<Item = DwarfFunction<'_>> {
        self.dwarfs_at(addr).flat_map(move |(addr, dwarf)| {
            dwarf.functions_around(addr).filter_map(move |die| self.describe_function(dwarf.file, die))
        })
    }

    pub(super) fn described(&self, addr: VirtAddr) -> Option<DwarfFunction<'_>> {
        self.all_described(addr).next()
    }

    /// `None` if the linker has dropped its code.
    pub(super) fn describe_function(&self, file: usize, die: Offset) -> Option<DwarfFunction<'_>> {
        let dwarf = self.files[file].dwarf()?;
        let function = DwarfFunction { program: self, dwarf, body: dwarf.body(die) };
        let entry = function.body.instances.first()?.entry?;
        function.elf().unshifted(function.shifted(entry.addr)).map(|_| function)
    }

    /// Where the code or data that was linked at `addr` is when it runs.
    pub fn running_address(&self, addr: VirtAddr) -> Expr<Operand> {
        if self.is_user { Expr::Input(Operand::Slide).plus(addr.0) } else { Expr::number(addr.0) }
    }
}

impl<'p> DwarfFunction<'p> {
    pub fn elf(&self) -> &'p ElfFile {
        &self.program.files[self.dwarf.file].elf
    }

    pub fn die(&self) -> Offset {
        self.body.instances[0].die
    }

    /// Its parameters and its result, unless only its name and lines are given.
    pub fn declaration(&self) -> Option<Function> {
        self.dwarf.function(self.die())
    }

    /// The innermost instance at `addr`, and those that it is inlined into.
    pub fn instances_at(&self, addr: VirtAddr) -> impl Iterator<Item = &Instance> {
        let get = |index: Option<usize>| self.body.instances.get(index?);
        std::iter::successors(get(self.body.innermost(self.unshifted(addr))), move |inner| get(inner.parent))
    }

    pub fn shifted(&self, addr: u64) -> VirtAddr {
        VirtAddr(addr) + self.elf().shift
    }

    pub fn unshifted(&self, addr: VirtAddr) -> u64 {
        addr.0.wrapping_sub(self.elf().shift)
    }

    pub fn entry(&self) -> VirtAddr {
        self.shifted(self.body.instances[0].entry.map_or(0, |entry| entry.addr))
    }

    /// The rows of the line table, for each part of the function.
    pub fn rows(&self) -> impl Iterator<Item = &'p Row> {
        self.body.instances[0].ranges.iter().flat_map(|range| self.dwarf.rows(self.die(), range))
    }

    /// Whether the rows mark each statement where it starts, whatever has become of its code, as GCC's do when it
    /// optimises. Otherwise they only say where each instruction is from.
    pub fn marks_statements(&self) -> bool {
        self.dwarf.compiler(self.die()) == Some(Compiler::Gcc) && self.rows().any(|row| !row.is_statement)
    }

    pub fn is_optimised(&self) -> bool {
        match self.dwarf.compiler(self.die()) {
            Some(Compiler::Llvm) => self.dwarf.describes_calls(self.die()),
            // rustc does not say.
            Some(Compiler::Rustc) => true,
            _ => self.marks_statements(),
        }
    }

    /// Where the frame is set up and the first statement starts.
    pub fn prologue_end(&self) -> VirtAddr {
        let first = self.rows().next();
        let is_later = |row: &&Row| row.is_statement && first.is_some_and(|first| first.at != row.at);
        let row = self.rows().find(|row| row.ends_prologue).or_else(|| self.rows().find(is_later));
        row.map_or(self.entry(), |row| self.shifted(row.point.addr))
    }

    fn rules(&self, addr: u64) -> Option<FrameRules> {
        self.program.files[self.dwarf.file].frame_rules(addr, self.program.bitness)
    }

    /// The address that the function's locations count from at `point`.
    pub fn frame_base(&self, point: Point, machine: &dyn Machine) -> Option<Expr<Operand>> {
        match self.dwarf.frame_base(self.die()) {
            Location::Fixed(base) => base.value(&Restricted { machine, has_cfa: true }),
            list => list.listed_at(point)?.value(&Restricted { machine, has_cfa: true }),
        }
    }
}

/// Hides a machine's frame base, and perhaps its CFA, so that neither can be defined by itself.
struct Restricted<'m> {
    machine: &'m dyn Machine,
    has_cfa: bool,
}

impl Machine for Restricted<'_> {
    fn register(&self, number: u16) -> Option<Expr<Operand>> {
        self.machine.register(number)
    }

    fn cfa(&self) -> Option<Expr<Operand>> {
        self.has_cfa.then(|| self.machine.cfa())?
    }
}

/// A function at one point of its code.
pub(super) struct Activation<'a> {
    function: &'a DwarfFunction<'a>,
    point: Point,
    /// The activation that it has called, unless it is the innermost.
    callee: Option<&'a Activation<'a>>,
    calls_left: Cell<usize>,
}

impl<'a> Activation<'a> {
    pub fn new(function: &'a DwarfFunction<'a>, point: Point) -> Self {
        Self { function, point, callee: None, calls_left: MAX_CALLS.into() }
    }

    fn inwards(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |activation| activation.callee)
    }

    fn bitness(&self) -> Bitness {
        self.function.program.bitness
    }

    fn word(&self) -> usize {
        self.bitness().word()
    }

    fn is_at_entry(&self) -> bool {
        self.callee.is_none() && self.function.shifted(self.point.addr) == self.function.entry()
    }

    /// A register as it will be when this function has returned.
    fn restored(&self, number: u16) -> Option<Expr<Operand>> {
        let Register::General(register) = numbered(number, self.bitness())? else { return None };
        let is_preserved = matches!(register, RBX | RBP | R12 | R13 | R14 | R15)
            || self.bitness() == Bitness::Bits32 && matches!(register, RSI | RDI);
        if register == RSP {
            return self.cfa();
        } else if self.is_at_entry() {
            return self.register(number).filter(|_| is_preserved);
        }
        match self.function.rules(self.point.addr)?.saved(number) {
            Some(Saved::At(offset)) => Some(Expr::Load(self.word(), self.cfa()?.plus(*offset as u64).into())),
            Some(_) => None,
            None => self.register(number).filter(|_| is_preserved),
        }
    }

    /// What was `passed`, by whichever of the known calls the return address shows to have been made.
    fn passed_by_caller(&self, passed: Passed) -> Option<Expr<Operand>> {
        let (program, entry) = (self.function.program, self.function.entry());
        if self.inwards().count() > MAX_CALLERS || program.may_tail_call_itself(entry) {
            return None;
        }
        let calls_left = &self.inwards().last()?.calls_left;
        let return_address = Expr::Load(self.word(), self.cfa()?.plus((self.word() as u64).wrapping_neg()).into());
        let mut chosen = None;
        for call in program.callers(entry).filter(|branch| branch.is_call_near()) {
            let Some(left) = calls_left.get().checked_sub(1) else { break };
            calls_left.set(left);
            let Some(caller) = program.described(VirtAddr(call.ip())) else { continue };
            let next = VirtAddr(call.next_ip());
            let point = Point::instruction(caller.unshifted(next.back(1)));
            let activation = Activation { function: &caller, point, callee: Some(self), calls_left: 0.into() };
            let argument = caller.dwarf.argument(&caller.body, caller.unshifted(next), passed);
            if let Some(value) = argument.and_then(|argument| argument.value(&activation)) {
                let is_this_call = return_address.clone().binary(Binary::Equal, program.running_address(next));
                chosen = Some(is_this_call.choose(value, chosen.unwrap_or_else(Expr::unavailable)));
            }
        }
        chosen
    }
}

impl Machine for Activation<'_> {
    fn register(&self, number: u16) -> Option<Expr<Operand>> {
        match self.callee {
            Some(callee) => callee.restored(number),
            None => Some(Expr::Input(Operand::Register(numbered(number, self.bitness())?))),
        }
    }

    /// LLVM names rsp or rbp, and means its value between the prologue and the epilogue.
    fn frame_base(&self) -> Option<Expr<Operand>> {
        let base = self.function.frame_base(self.point, self)?;
        let cfa_at = |addr| match self.function.rules(addr)?.cfa {
            Cfa::Register(number, offset) => Some((numbered(number, self.bitness())?, offset)),
            Cfa::Computed(_) => None,
        };
        let Expr::Input(Operand::Register(named)) = base else { return Some(base) };
        let settled = cfa_at(self.function.unshifted(self.function.prologue_end()));
        match (settled, cfa_at(self.point.addr)) {
            (Some((register, offset)), _) if register == named && offset > self.word() as i64 => {
                Some(self.cfa()?.plus(offset.wrapping_neg() as u64))
            }
            (_, Some((register, _))) if register != named && named == Register::General(RBP) => None,
            _ => Some(base),
        }
    }

    fn cfa(&self) -> Option<Expr<Operand>> {
        if self.is_at_entry() {
            return Some(self.register(number_of(RSP, self.bitness())?)?.plus(self.word() as u64));
        }
        match self.function.rules(self.point.addr)?.cfa {
            Cfa::Register(number, offset) => Some(self.register(number)?.plus(offset as u64)),
            Cfa::Computed(computation) => computation.value(&Restricted { machine: self, has_cfa: false }),
        }
    }

    fn entry_value(&self, passed: Passed) -> Option<Expr<Operand>> {
        match passed {
            Passed::Register(number) if self.is_at_entry() => self.register(number),
            _ => self.passed_by_caller(passed),
        }
    }

    fn address(&self, linked: u64) -> Option<Expr<Operand>> {
        Some(self.function.program.running_address(self.function.shifted(linked)))
    }
}
