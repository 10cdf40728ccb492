//! DWARF's stack programs, compiled into expressions once, so that a hit costs no more than the loads that they make.

use gimli::{Encoding, Operation as Op, Reader as _, UnitOffset, constants as dw};

use super::{Dwarf, Offset, Passed, Reader, Unit};
use crate::expr::{Binary, Expr, Int, Piece, Storage, Unary};
use crate::x86::Register;

/// How many operations one program may run, over all of its branches.
const MAX_STEPS: usize = 256;
/// How many nodes one value may have. Each `DW_OP_dup` could double them.
const MAX_NODES: usize = 4096;

/// What a variable's place depends on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operand {
    Register(Register),
    /// A register as it was when the function was entered.
    AtEntry(Register),
    /// How far a program lies from where it was linked.
    Slide,
}

/// A function's activation, as a DWARF program sees it. `None` stands for what cannot be had.
pub(in crate::symbols) trait Machine {
    /// By DWARF's number for it.
    fn register(&self, number: u16) -> Option<Expr<Operand>>;

    fn frame_base(&self) -> Option<Expr<Operand>> {
        None
    }

    /// The canonical frame address: the stack pointer before the call.
    fn cfa(&self) -> Option<Expr<Operand>> {
        None
    }

    fn entry_value(&self, _: Passed) -> Option<Expr<Operand>> {
        None
    }

    /// Where an address in the file is when the code runs.
    fn address(&self, _linked: u64) -> Option<Expr<Operand>> {
        None
    }
}

#[derive(Clone)]
pub(in crate::symbols) struct Computation<'d> {
    pub(super) code: Reader,
    pub(super) encoding: Encoding,
    /// Call frame information has none.
    pub(super) unit: Option<(&'d Dwarf, &'d Unit)>,
}

/// An entry of the stack.
#[derive(Clone)]
struct Entry {
    bits: Expr<Operand>,
    /// In bytes.
    size: u64,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// As wide as an address, and signed or not as each operation takes it.
    Generic,
    Int {
        signed: bool,
    },
    /// A float or a vector, which is only passed on.
    Other,
}

/// What the operations since the last `DW_OP_piece` have come to.
enum Place {
    Memory(Expr<Operand>),
    Bits(Entry),
    Constant(Reader),
}

impl Computation<'_> {
    pub(super) fn sole_operation(&self) -> Option<Op<Reader>> {
        let mut rest = self.code.clone();
        Op::parse(&mut rest, self.encoding).ok().filter(|_| rest.is_empty())
    }

    /// The number that the program leaves: an address, a value, or the contents of a register that it names.
    pub fn value(&self, machine: &dyn Machine) -> Option<Expr<Operand>> {
        match self.place(machine, self.code.clone(), Vec::new(), &mut MAX_STEPS.clone())? {
            Place::Memory(bits) | Place::Bits(Entry { bits, .. }) => Some(bits),
            Place::Constant(_) => None,
        }
    }

    /// Where the variable of `size` bytes is that the program describes.
    pub fn storage(&self, machine: &dyn Machine, size: u64) -> Storage<Operand> {
        let mut budget = MAX_STEPS;
        let mut run = |code: Reader| Self { code: code.clone(), ..*self }.place(machine, code, Vec::new(), &mut budget);
        let mut stored = |code: Reader, size: u64| match run(code) {
            Some(Place::Memory(addr)) => Storage::Memory(addr),
            Some(Place::Bits(entry)) if entry.size >= size => Storage::Bits(entry.bits),
            Some(Place::Bits(entry)) => {
                Storage::Pieces(vec![Piece { bytes: 0..entry.size, storage: Storage::Bits(entry.bits) }])
            }
            Some(Place::Constant(bytes)) => Storage::constant(&bytes),
            None => Storage::UNAVAILABLE,
        };
        let (mut rest, mut start, mut bit, mut pieces) = (self.code.clone(), 0, 0u64, Vec::new());
        while !rest.is_empty() && pieces.len() < MAX_STEPS {
            let end = self.code.len() - rest.len();
            let Ok(operation) = Op::parse(&mut rest, self.encoding) else { break };
            if let Op::Piece { size_in_bits, bit_offset } = operation {
                let bytes = bit / 8..bit.saturating_add(size_in_bits) / 8;
                if (bit | size_in_bits) % 8 == 0 && bit_offset.unwrap_or(0) == 0 && !bytes.is_empty() {
                    pieces.push(Piece { storage: stored(self.code.range(start..end), size_in_bits / 8), bytes });
                }
                (start, bit) = (self.code.len() - rest.len(), bit.saturating_add(size_in_bits));
            }
        }
        if start == 0 { stored(self.code.clone(), size) } else { Storage::Pieces(pieces) }
    }

    /// Runs the `rest` of the program. Both sides of a branch are compiled. `None` also for an empty program.
    fn place(
        &self,
        machine: &dyn Machine,
        mut rest: Reader,
        mut stack: Vec<Entry>,
        budget: &mut usize,
    ) -> Option<Place> {
        while !rest.is_empty() {
            *budget = budget.checked_sub(1)?;
            let operation = Op::parse(&mut rest, self.encoding).ok()?;
            let jump = |distance: i16| {
                let target = (self.code.len() - rest.len()).checked_add_signed(distance.into())?;
                (target <= self.code.len()).then(|| self.code.range_from(target..))
            };
            match operation {
                Op::Register { register } if rest.is_empty() => {
                    let bits = machine.register(register.0)?;
                    let is_vector = matches!(bits, Expr::Input(Operand::Register(Register::Xmm(_))));
                    let size = if is_vector { 16 } else { self.word() };
                    return Some(Place::Bits(Entry { bits, size, kind: Kind::Other }));
                }
                Op::StackValue if rest.is_empty() => return stack.pop().map(Place::Bits),
                Op::ImplicitValue { data } if rest.is_empty() => return Some(Place::Constant(data)),
                Op::Skip { target } => rest = jump(target)?,
                Op::Bra { target } => {
                    let condition = stack.pop()?.as_int(false, self.word())?;
                    let taken = self.place(machine, jump(target)?, stack.clone(), budget)?;
                    let choose = |taken, other| condition.choose(taken, other);
                    return match (taken, self.place(machine, rest, stack, budget)?) {
                        (Place::Memory(taken), Place::Memory(other)) => Some(Place::Memory(choose(taken, other))),
                        (Place::Bits(taken), Place::Bits(other)) => {
                            let size = taken.size.min(other.size);
                            Some(Place::Bits(Entry { bits: choose(taken.bits, other.bits), size, ..taken }))
                        }
                        _ => None,
                    };
                }
                operation => self.apply(operation, machine, &mut stack)?,
            }
        }
        let top = stack.pop()?;
        // A call's argument is given as a bare value, which may be a float.
        Some(if top.kind == Kind::Other { Place::Bits(top) } else { Place::Memory(top.as_int(false, self.word())?) })
    }

    fn word(&self) -> u64 {
        self.encoding.address_size.clamp(1, 8).into()
    }

    /// An entry of the base type at `offset` in the unit, where 0 stands for the generic one.
    fn typed(&self, bits: Expr<Operand>, offset: UnitOffset) -> Option<Entry> {
        if offset.0 == 0 {
            return Some(Entry { bits, size: self.word(), kind: Kind::Generic });
        }
        let ty = self.unit?.0.die(self.offset(offset)?)?;
        let size = ty.number(dw::DW_AT_byte_size).filter(|size| (1..=8).contains(size))?;
        let kind = match ty.encoding()? {
            dw::DW_ATE_signed | dw::DW_ATE_signed_char => Kind::Int { signed: true },
            dw::DW_ATE_unsigned | dw::DW_ATE_unsigned_char | dw::DW_ATE_boolean => Kind::Int { signed: false },
            _ => Kind::Other,
        };
        Some(Entry { bits, size, kind })
    }

    fn offset(&self, offset: UnitOffset) -> Option<Offset> {
        self.unit?.1.start().checked_add(offset.0).map(Offset)
    }

    /// An operation that only changes the stack.
    fn apply(&self, operation: Op<Reader>, machine: &dyn Machine, stack: &mut Vec<Entry>) -> Option<()> {
        let word = self.word();
        let generic = |bits| Entry { bits, size: word, kind: Kind::Generic };
        // Clang gives 64-bit constants in 32-bit code too.
        let literal = |bits| Entry { size: 8, ..generic(Expr::number(bits)) };
        let moved = |bits: Expr<Operand>, offset: i64| if offset == 0 { bits } else { bits.plus(offset as u64) };
        let depth = stack.len();
        let pushed = match operation {
            Op::Nop => return Some(()),
            Op::Drop => return stack.pop().map(drop),
            Op::Swap => return depth.checked_sub(2).map(|below| stack.swap(below, below + 1)),
            Op::Rot => return depth.checked_sub(3).map(|below| stack[below..].rotate_right(1)),
            Op::Pick { index } => stack.get(depth.checked_sub(usize::from(index) + 1)?)?.clone(),
            Op::UnsignedConstant { value } => literal(value),
            Op::SignedConstant { value } => literal(value as u64),
            Op::TypedLiteral { base_type, value } => {
                self.typed(Expr::number(crate::bytes::little_endian(&value)), base_type)?
            }
            Op::Address { address } => generic(machine.address(address)?),
            Op::AddressIndex { index } => generic(machine.address(self.unit?.1.reader().address(index).ok()?)?),
            Op::RegisterOffset { register, offset, base_type } => {
                self.typed(moved(machine.register(register.0)?, offset), base_type)?
            }
            Op::FrameOffset { offset } => generic(moved(machine.frame_base()?, offset)),
            Op::CallFrameCFA => generic(machine.cfa()?),
            Op::ParameterRef { offset } => generic(machine.entry_value(Passed::Parameter(self.offset(offset)?))?),
            Op::EntryValue { expression } => match (Self { code: expression, ..*self }).sole_operation()? {
                Op::Register { register } => generic(machine.entry_value(Passed::Register(register.0))?),
                Op::RegisterOffset { register, offset: 0, base_type } => {
                    self.typed(machine.entry_value(Passed::Register(register.0))?, base_type)?
                }
                _ => return None,
            },
            Op::Deref { base_type, size: size @ 1..=8, space: false } => {
                self.typed(Expr::Load(size.into(), stack.pop()?.as_int(false, word)?.into()), base_type)?
            }
            Op::Reinterpret { base_type } => self.typed(stack.pop()?.bits, base_type)?,
            Op::Convert { base_type } => Some(self.typed(stack.pop()?.as_int(false, word)?, base_type)?)
                .filter(|entry| entry.kind != Kind::Other)?,
            Op::PlusConstant { value } => stack.pop()?.changed(word, |bits| bits.plus(value))?,
            Op::Neg => stack.pop()?.changed(word, |bits| Expr::Unary(Unary::Negate, bits.into()))?,
            Op::Not => stack.pop()?.changed(word, |bits| Expr::Unary(Unary::Complement, bits.into()))?,
            other => {
                let (right, left) = (stack.pop()?, stack.pop()?);
                left.combined(&other, right, word)?
            }
        };
        (pushed.bits.size() <= MAX_NODES).then(|| stack.push(pushed))
    }
}

impl Entry {
    /// The entry as a 64-bit integer. A generic one is `signed` as the operation takes it.
    fn as_int(&self, signed: bool, word: u64) -> Option<Expr<Operand>> {
        let int = match self.kind {
            Kind::Generic if word == 8 && !signed && self.is_plain() => return Some(self.bits.clone()),
            Kind::Generic => Int { signed, ..Int::unsigned(word) },
            Kind::Int { signed } => Int { signed, ..Int::unsigned(self.size) },
            Kind::Other => return None,
        };
        Some(self.bits.clone().cast(int))
    }

    /// Whether it is known to evaluate to an unsigned number.
    fn is_plain(&self) -> bool {
        matches!(self.bits, Expr::Constant(_) | Expr::Input(_) | Expr::Load(..) | Expr::Binary(Binary::Add, _))
    }

    fn changed(self, word: u64, change: impl FnOnce(Expr<Operand>) -> Expr<Operand>) -> Option<Self> {
        let size = if self.kind == Kind::Generic { word } else { self.size };
        Some(Self { bits: change(self.as_int(false, word)?), size, ..self })
    }

    fn combined(self, operation: &Op<Reader>, right: Self, word: u64) -> Option<Self> {
        let (operator, signed) = match operation {
            Op::Plus => (Binary::Add, false),
            Op::Minus => (Binary::Subtract, false),
            Op::Mul => (Binary::Multiply, false),
            Op::Div => (Binary::Divide, true),
            Op::Mod => (Binary::Remainder, false),
            Op::And => (Binary::BitAnd, false),
            Op::Or => (Binary::BitOr, false),
            Op::Xor => (Binary::BitXor, false),
            Op::Shl => (Binary::ShiftLeft, false),
            Op::Shr => (Binary::ShiftRight, false),
            Op::Shra => (Binary::ShiftRight, true),
            Op::Eq => (Binary::Equal, true),
            Op::Ne => (Binary::NotEqual, true),
            Op::Lt => (Binary::Less, true),
            Op::Le => (Binary::LessOrEqual, true),
            Op::Gt => (Binary::Greater, true),
            Op::Ge => (Binary::GreaterOrEqual, true),
            _ => return None,
        };
        // DWARF forbids it. LLVM writes it where it has lost track of a width, or of an assignment.
        if (self.kind == Kind::Generic) != (right.kind == Kind::Generic) {
            return None;
        }
        // A shift is logical or arithmetic whatever its operand's type.
        let is_typed_shift = operator == Binary::ShiftRight && matches!(self.kind, Kind::Int { .. });
        let left = Self { kind: if is_typed_shift { Kind::Int { signed } } else { self.kind }, ..self.clone() };
        let bits = left.as_int(signed, word)?.binary(operator, right.as_int(signed, word)?);
        let compares = matches!(operation, Op::Eq | Op::Ne | Op::Lt | Op::Le | Op::Gt | Op::Ge);
        Some(match self.kind {
            Kind::Int { .. } if !compares => Self { bits, ..self },
            _ => Self { bits, size: word, kind: Kind::Generic },
        })
    }
}
