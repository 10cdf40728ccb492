//! What generated code must log, so that a hit's expressions can be evaluated after the guest has moved on.

use iced_x86::Register as Iced;

use super::guest::{Environment, GuestCode};
use super::obstacle::{Obstacle, first_obstacle};
use super::stack_walk::StackWalk;
use crate::addr::VirtAddr;
use crate::expr::{Binary, Expr, Space};
use crate::probe::plan::{Captures, Input};
use crate::x86::{Bitness, Register};

const MAX_LOADS: usize = 64;
const MAX_READ_WORDS: usize = 128;
/// A hit whose string is longer takes a trap.
const LOGGED_STRING: usize = 64;
/// In nodes of its expression.
const MAX_ADDRESS: usize = 32;

/// An integer at a fixed address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Load {
    pub addr: VirtAddr,
    pub size: usize,
}

/// Memory at an address that the stub works out and checks. It logs the address, and then the bytes.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Read {
    pub addr: Expr<Input>,
    pub size: usize,
    pub kind: ReadKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadKind {
    Integer,
    Bytes,
    /// One that `may_be_longer` is whole only if its NUL is among the bytes.
    String {
        may_be_longer: bool,
    },
}

impl Read {
    /// What `expr` itself reads, if its size is known.
    fn of(expr: &Expr<Input>) -> Option<Self> {
        let length = || usize::try_from(expr.operands()[1].constant()?.as_u64()?).ok();
        let (size, kind) = match expr {
            Expr::Load(size, _) => (*size, ReadKind::Integer),
            Expr::Bytes(Space::Virtual, _) => (length()?, ReadKind::Bytes),
            Expr::String(_) => {
                (length()?.min(LOGGED_STRING), ReadKind::String { may_be_longer: length()? > LOGGED_STRING })
            }
            _ => return None,
        };
        Some(Self { addr: expr.operands()[0].clone(), size, kind })
    }

    /// How many words hold its bytes.
    pub fn words(&self) -> usize {
        self.size.div_ceil(8)
    }
}

/// A hit's words are its registers, the flags, the top of the stack, its space, its loads, its reads and its stack, in that order.
#[derive(Debug, Clone, Default)]
pub(crate) struct Needs {
    /// A bit for each general register, in encoding order.
    pub registers: u16,
    pub flags: bool,
    pub top_of_stack: bool,
    /// cr3, or 0 in ring 3.
    pub space: bool,
    pub loads: Vec<Load>,
    /// Each comes after those that its address depends on.
    pub reads: Vec<Read>,
    pub stack: Option<Box<StackWalk>>,
}

/// When an expression is evaluated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timing {
    /// Before the instruction, where a stub can still hand the hit to a trap.
    Before,
    /// At the return of a call, whose entry has kept its arguments on the stack.
    Return,
    Other,
}

impl Needs {
    pub fn add(&mut self, captures: &Captures, timing: Timing, guest: &GuestCode) -> Result<(), Obstacle> {
        captures.exprs().try_for_each(|expr| self.add_expr(expr, timing, guest))
    }

    /// Adds the registers from a function's entry that `expr` uses at its return.
    pub fn add_entry_registers(&mut self, expr: &Expr<Input>) {
        if let Expr::Input(Input::AtEntry(Register::General(register))) = expr {
            self.registers |= 1 << register.full_register().number();
        }
        expr.operands().iter().for_each(|inner| self.add_entry_registers(inner));
    }

    /// Adds so many bytes from the stack pointer up, at a function's entry.
    pub fn add_stack_arguments(&mut self, size: usize, guest: &GuestCode) -> Result<(), Obstacle> {
        let stack_pointer = Expr::Input(Input::Register(Register::General(Iced::RSP)));
        let bytes = Expr::Bytes(Space::Virtual, Box::new([stack_pointer, Expr::number(size as u64)]));
        self.add_expr(&bytes, Timing::Before, guest)
    }

    pub(super) fn add_stack(&mut self, walk: StackWalk, guest: &GuestCode) -> Result<(), Obstacle> {
        self.registers |= 1 << Iced::RSP.number() | 1 << Iced::RBP.number();
        walk.caller.iter().chain([&walk.frame_pointer]).try_for_each(|it| self.add_expr(it, Timing::Before, guest))?;
        self.stack = Some(walk.into());
        Ok(())
    }

    pub fn register_numbers(&self) -> impl Iterator<Item = usize> {
        let mut rest = self.registers;
        std::iter::from_fn(move || {
            let index = (rest != 0).then(|| rest.trailing_zeros() as usize);
            rest &= rest.wrapping_sub(1);
            index
        })
    }

    /// The index of the word with the general register of this number.
    pub fn register_word(&self, number: usize) -> usize {
        (self.registers & ((1 << number) - 1)).count_ones() as usize
    }

    pub fn flags_word(&self) -> usize {
        self.registers.count_ones() as usize
    }

    pub fn top_of_stack_word(&self) -> usize {
        self.flags_word() + usize::from(self.flags)
    }

    /// Each load with the index of its word.
    pub fn placed_loads(&self) -> impl Iterator<Item = (usize, &Load)> {
        (self.first_load_word()..).zip(&self.loads)
    }

    pub fn space_word(&self) -> usize {
        self.top_of_stack_word() + usize::from(self.top_of_stack)
    }

    fn first_load_word(&self) -> usize {
        self.space_word() + usize::from(self.space)
    }

    /// Each read with the index of the first word of its bytes. Its address is in the one before.
    pub fn placed_reads(&self) -> impl Iterator<Item = (usize, &Read)> {
        self.reads.iter().scan(self.first_load_word() + self.loads.len(), |next, read| {
            Some((std::mem::replace(next, *next + 1 + read.words()) + 1, read))
        })
    }

    /// The index of the first word with what `expr` itself reads, and its read unless it is a load.
    pub fn word_of(&self, expr: &Expr<Input>) -> Option<(usize, Option<&Read>)> {
        let load = fixed_load(expr).and_then(|load| self.placed_loads().find(|(_, known)| **known == load));
        load.map(|(word, _)| (word, None)).or_else(|| {
            let read = Read::of(expr)?;
            self.placed_reads().find(|(_, known)| **known == read).map(|(word, read)| (word, Some(read)))
        })
    }

    /// Whether `expr` uses one of the reads.
    pub fn follows_pointer(&self, expr: &Expr<Input>) -> bool {
        matches!(self.word_of(expr), Some((_, Some(_)))) || expr.operands().iter().any(|it| self.follows_pointer(it))
    }

    pub fn first_stack_word(&self) -> usize {
        self.first_load_word() + self.loads.len() + self.read_words()
    }

    /// How many words that is in a log.
    pub fn words(&self) -> usize {
        self.first_stack_word() + self.stack.as_ref().map_or(0, |walk| walk.words())
    }

    fn read_words(&self) -> usize {
        self.reads.iter().map(|read| 1 + read.words()).sum()
    }

    pub fn merge(&mut self, other: &Self) {
        self.registers |= other.registers;
        self.flags |= other.flags;
        self.top_of_stack |= other.top_of_stack;
        self.space |= other.space;
        other.loads.iter().for_each(|load| add_new(&mut self.loads, *load));
        other.reads.iter().for_each(|read| add_new(&mut self.reads, read.clone()));
        self.stack = self.stack.take().into_iter().chain(other.stack.clone()).max_by_key(|walk| walk.records);
    }

    pub(super) fn add_expr(&mut self, expr: &Expr<Input>, timing: Timing, guest: &GuestCode) -> Result<(), Obstacle> {
        let is_variable =
            |load: &Load| guest.is_data(load.addr, load.size) && load.size <= guest.program.bitness().word();
        match expr {
            Expr::Input(Input::Register(register) | Input::AtEntry(register)) => match register {
                Register::General(register) => self.registers |= 1 << register.full_register().number(),
                Register::Flags(_) => self.flags = true,
                Register::Ip(_) => {}
                _ => return Err("it reads a segment, control or vector register"),
            },
            Expr::Input(Input::PerCpuOffset) => return Err("it reads a per-CPU variable"),
            _ if let Some(load) = fixed_load(expr).filter(is_variable) => {
                add_new(&mut self.loads, load);
                first_obstacle([(self.loads.len() > MAX_LOADS, "it reads more than 64 variables")])?;
            }
            Expr::Load(..) | Expr::Bytes(Space::Virtual, _) if timing == Timing::Return && is_stack_argument(expr) => {}
            Expr::Load(..) | Expr::Bytes(..) | Expr::String(_) => self.add_read(expr, timing, guest)?,
            _ => expr.operands().iter().try_for_each(|inner| self.add_expr(inner, timing, guest))?,
        }
        Ok(())
    }

    fn add_read(&mut self, expr: &Expr<Input>, timing: Timing, guest: &GuestCode) -> Result<(), Obstacle> {
        let read = Read::of(expr).ok_or("it reads physical memory, or a length that is no constant")?;
        let is_code = read
            .addr
            .constant()
            .and_then(|addr| addr.as_u64())
            .is_some_and(|addr| guest.program.is_text(VirtAddr(addr)));
        first_obstacle([
            (matches!(guest.environment, Ok(Environment::Linux { .. })), "it reads memory that may fault"),
            (timing != Timing::Before, "it follows a pointer after its instruction, or to stop in the debugger"),
            (is_code, "it reads code"),
            (
                read.addr.size() > MAX_ADDRESS || !is_arithmetic(&read.addr, guest.program.bitness()),
                "an address is not plain arithmetic",
            ),
            (read.size > 8 * MAX_READ_WORDS, "it reads more than 1 KiB through pointers"),
        ])?;
        self.add_expr(&read.addr, timing, guest)?;
        add_new(&mut self.reads, read);
        first_obstacle([(self.read_words() > MAX_READ_WORDS + 1, "it reads more than 1 KiB through pointers")])
    }
}

fn add_new<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

fn fixed_load(expr: &Expr<Input>) -> Option<Load> {
    let Expr::Load(size, addr) = expr else { return None };
    Some(Load { addr: VirtAddr(addr.constant()?.as_u64()?), size: *size })
}

fn is_stack_argument(read: &Expr<Input>) -> bool {
    use Iced::{ESP, RSP};
    matches!(read.operands()[0].base_and_offset(), (Expr::Input(Input::AtEntry(Register::General(RSP | ESP))), 0..))
}

/// Whether `expr` makes an integer of general registers and memory, by operations that cannot fail.
///
/// In 32-bit code, its low half must follow from the low halves of its operands.
fn is_arithmetic(expr: &Expr<Input>, bitness: Bitness) -> bool {
    use Binary::*;
    let constant = |expr: &Expr<Input>| expr.constant().and_then(|value| value.as_u64());
    match expr {
        _ if constant(expr).is_some() => true,
        Expr::Input(Input::Register(Register::General(_)) | Input::AtEntry(Register::General(_))) => true,
        Expr::Load(..) | Expr::Cast(..) | Expr::Binary(Add | Subtract | Multiply | BitAnd | BitOr | BitXor, _) => {
            expr.operands().iter().all(|operand| is_arithmetic(operand, bitness))
        }
        Expr::Binary(ShiftLeft | ShiftRight, both) if bitness == Bitness::Bits64 => {
            is_arithmetic(&both[0], bitness) && constant(&both[1]).is_some_and(|count| count < 64)
        }
        _ => false,
    }
}
