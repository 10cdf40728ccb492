//! Symbolic execution of the moves in a function's first instructions.
//!
//! DWARF often names the place that an argument is moved to, not the one in which it arrives. Running the moves on
//! symbolic bytes leads back from the one to the other, whatever the calling convention.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register as Iced};
use rustc_hash::FxHashMap;

use super::home::{Pointer, STACK};
use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::x86::{last_immediate, may_write};

const MAX_INSTRUCTIONS: usize = 512;
/// The longest copy that is followed, in bytes.
pub(super) const MAX_COPY: u64 = 1024;

/// What an address counts from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Base {
    Given(Pointer),
    /// The stack pointer, once it has been rounded down.
    Aligned,
}

pub(super) type Address = (Base, i64);

/// Where a byte has come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Byte {
    Unknown,
    Constant(u8),
    /// This byte of an address. With a register for its base and no offset, that is of the register at the entry.
    OfAddress(Address, u8),
    OfVector(usize, u8),
    /// From memory as it was at the entry.
    Loaded(Pointer, i64),
}

/// Registers and memory after some of a function's first instructions.
pub(super) struct State {
    pub word: usize,
    general: [Vec<Byte>; 16],
    vectors: [Vec<Byte>; 16],
    /// The first that was written to each byte, and the last. A push only makes room, and is no first write.
    pub memory: FxHashMap<Address, (Option<Byte>, Byte)>,
    /// The first that was written to each register.
    pub first_writes: FxHashMap<Iced, Vec<Byte>>,
    /// Just past the instruction that has made room for the frame.
    pub frame_ready_at: Option<VirtAddr>,
    /// Of the next instruction.
    pub addr: VirtAddr,
}

fn address_bytes(address: Address) -> Vec<Byte> {
    (0..8).map(|index| Byte::OfAddress(address, index)).collect()
}

fn constant(bits: u64) -> Vec<Byte> {
    bits.to_le_bytes().map(Byte::Constant).into()
}

impl State {
    /// Runs from `entry` to `end`, or to the first branch or call that it cannot follow.
    pub fn run(program: &Program, entry: VirtAddr, end: Option<VirtAddr>) -> Self {
        let mut state = Self {
            word: program.bitness.word(),
            general: std::array::from_fn(|number| {
                address_bytes((Base::Given(Pointer::Register(Iced::RAX + number as u32)), 0))
            }),
            vectors: std::array::from_fn(|number| (0..16).map(|index| Byte::OfVector(number, index)).collect()),
            memory: FxHashMap::default(),
            first_writes: FxHashMap::default(),
            frame_ready_at: None,
            addr: entry,
        };
        let mut factory = InstructionInfoFactory::new();
        for _ in 0..MAX_INSTRUCTIONS {
            let instruction = program.decode(state.addr);
            let followed = match instruction.flow_control() {
                _ if Some(state.addr) == end => None,
                FlowControl::Next => state.apply(&instruction).or_else(|| state.clobber(&instruction, &mut factory)),
                FlowControl::Call => state.call(&instruction, program),
                _ => None,
            };
            if followed.is_none() {
                break;
            }
            state.addr = VirtAddr(instruction.next_ip());
        }
        state
    }

    pub fn get(&self, register: Iced) -> Option<Vec<Byte>> {
        let is_high = (Iced::AH..=Iced::BH).contains(&register);
        match register {
            _ if register.is_gpr() => {
                Some(self.general[register.full_register().number()][usize::from(is_high)..][..register.size()].into())
            }
            _ if register.is_xmm() => self.vectors.get(register.number()).cloned(),
            _ => None,
        }
    }

    /// Puts `bytes` at the bottom of a register. What is above them is unknown, unless it `keeps_the_rest`.
    fn set(&mut self, register: Iced, bytes: &[Byte], keeps_the_rest: bool) -> Option<()> {
        let full = register.full_register();
        let own = if register.is_gpr() {
            &mut self.general[full.number()]
        } else {
            self.vectors.get_mut(full.number()).filter(|_| full.is_zmm())?
        };
        let start = usize::from((Iced::AH..=Iced::BH).contains(&register));
        if !keeps_the_rest {
            own.fill(if register.is_gpr32() { Byte::Constant(0) } else { Byte::Unknown });
        }
        own.iter_mut().skip(start).zip(bytes).take(register.size()).for_each(|(own, new)| *own = *new);
        self.first_writes.entry(full).or_insert_with(|| own.clone());
        Some(())
    }

    pub fn as_address(&self, bytes: &[Byte]) -> Option<Address> {
        let bytes = bytes.get(..self.word)?;
        let (address, expected) = match bytes[0] {
            Byte::OfAddress(address, _) => (address, address_bytes(address)),
            Byte::Loaded(STACK, slot) => (
                (Base::Given(Pointer::Stack(slot)), 0),
                (0..8).map(|index| Byte::Loaded(STACK, slot.wrapping_add(index))).collect(),
            ),
            _ => return None,
        };
        expected.starts_with(bytes).then_some(address)
    }

    fn number_in(&self, register: Iced) -> Option<u64> {
        self.get(register)?.iter().take(self.word).rev().try_fold(0, |number, byte| {
            if let Byte::Constant(byte) = byte { Some(number << 8 | u64::from(*byte)) } else { None }
        })
    }

    pub fn pointer_in(&self, register: Iced) -> Option<Address> {
        self.as_address(&self.get(register.full_register())?)
    }

    fn operand_address(&self, instruction: &Instruction) -> Option<Address> {
        let is_plain =
            instruction.memory_index() == Iced::None && !matches!(instruction.memory_segment(), Iced::FS | Iced::GS);
        let (base, offset) = self.pointer_in(instruction.memory_base()).filter(|_| is_plain)?;
        Some((base, offset.wrapping_add((instruction.memory_displacement32() as i32).into())))
    }

    /// What is there now, or else what was written there `first`.
    pub fn load(&self, (base, start): Address, size: u64, first: bool) -> Vec<Byte> {
        let byte = |offset: i64| match (self.memory.get(&(base, offset)), base) {
            (Some((earliest, _)), _) if first => earliest.unwrap_or(Byte::Unknown),
            (Some((_, latest)), _) => *latest,
            (None, Base::Given(pointer)) if pointer != STACK || offset >= self.word as i64 => {
                Byte::Loaded(pointer, offset)
            }
            (None, _) => Byte::Unknown,
        };
        (0..size).map(|index| byte(start.wrapping_add(index as i64))).collect()
    }

    fn store(&mut self, (base, start): Address, bytes: &[Byte]) {
        for (byte, index) in bytes.iter().zip(0..) {
            let written = self.memory.entry((base, start.wrapping_add(index))).or_insert((None, *byte));
            *written = (written.0.or(Some(*byte)), *byte);
        }
    }

    pub fn has_moved_stack(&self) -> bool {
        self.pointer_in(Iced::RSP) != Some((Base::Given(STACK), 0))
    }

    fn read(&self, instruction: &Instruction, operand: u32) -> Option<Vec<Byte>> {
        match instruction.op_kind(operand) {
            OpKind::Register => self.get(instruction.op_register(operand)),
            OpKind::Memory => {
                Some(self.load(self.operand_address(instruction)?, instruction.memory_size().size() as u64, false))
            }
            _ => instruction.try_immediate(operand).ok().map(constant),
        }
    }

    /// Writes as many of `bytes` as the instruction's first operand holds.
    fn write(&mut self, instruction: &Instruction, bytes: &[Byte]) -> Option<()> {
        if instruction.op0_kind() == OpKind::Register {
            return self.set(instruction.op0_register(), bytes, instruction.op0_register().size() < 4);
        }
        self.store(self.operand_address(instruction)?, bytes.get(..instruction.memory_size().size())?);
        Some(())
    }

    /// Carries out a move, or what compilers use for one. `None` for any other instruction.
    fn apply(&mut self, instruction: &Instruction) -> Option<()> {
        use Mnemonic::*;
        let [target, source] =
            [0, 1].map(|operand| (operand < instruction.op_count()).then(|| self.read(instruction, operand)).flatten());
        let number = last_immediate(instruction).map(|bits| i64::from(bits as i32));
        let is_stack = instruction.op0_register().full_register() == Iced::RSP;
        let padded =
            |bytes: &[Byte], with| Vec::from_iter(bytes.iter().copied().chain(std::iter::repeat(with)).take(16));
        let bytes = match (instruction.mnemonic(), number) {
            (Movsb | Movsd | Movsq, _) if instruction.is_string_instruction() => {
                let count = if instruction.has_rep_prefix() { self.number_in(Iced::RCX)? } else { 1 };
                let size = count.checked_mul(instruction.memory_size().size() as u64)?;
                let [to, from] = self.copy(size)?;
                instruction.has_rep_prefix().then(|| self.set(Iced::RCX, &constant(0), false));
                self.set(Iced::RDI, &address_bytes(to), false)?;
                return self.set(Iced::RSI, &address_bytes(from), false);
            }
            (Push, _) => {
                let bytes = padded(&target.unwrap_or_default(), Byte::Unknown);
                let (base, top) = self.pointer_in(Iced::RSP)?;
                let size = -i64::from(instruction.stack_pointer_increment());
                let top = top.wrapping_sub(size);
                self.memory.extend((0..size).zip(bytes).map(|(at, byte)| ((base, top.wrapping_add(at)), (None, byte))));
                return self.set(Iced::RSP, &address_bytes((base, top)), false);
            }
            (And, Some(..=-1)) if is_stack && self.pointer_in(Iced::RSP)?.0 != Base::Aligned => {
                self.frame_ready_at = None;
                address_bytes((Base::Aligned, 0))
            }
            (Sub, Some(amount)) if is_stack => {
                self.frame_ready_at.get_or_insert(VirtAddr(instruction.next_ip()));
                address_bytes(self.pointer_in(Iced::RSP).map(|(base, top)| (base, top.wrapping_sub(amount)))?)
            }
            (Add, Some(amount)) => {
                address_bytes(self.as_address(&target?).map(|(base, offset)| (base, offset.wrapping_add(amount)))?)
            }
            (Lea, _) => address_bytes(self.operand_address(instruction)?),
            (Mov | Movaps | Movups | Movapd | Movupd | Movdqa | Movdqu, _) => source?,
            (Vmovaps | Vmovups | Vmovapd | Vmovupd | Vmovdqa | Vmovdqu, _) => source?,
            (Movzx, _) => padded(&source?, Byte::Constant(0)),
            (Movsx | Movsxd, _) => padded(&source?, Byte::Unknown),
            (Movss | Movd | Vmovss | Vmovd, _) if instruction.op_count() == 2 => {
                padded(source?.get(..4)?, Byte::Unknown)
            }
            (Movsd | Movq | Movlps | Movlpd | Vmovsd | Vmovq | Vmovlps | Vmovlpd, _) if instruction.op_count() == 2 => {
                padded(source?.get(..8)?, Byte::Unknown)
            }
            (Shr, Some(bits @ 0..64)) if bits % 8 == 0 => padded(target?.get(bits as usize / 8..)?, Byte::Constant(0)),
            (Shl, Some(bits @ 0..64)) if bits % 8 == 0 => {
                [vec![Byte::Constant(0); bits as usize / 8], target?].concat()
            }
            // LLVM clears the upper bits of a `bool`, which the conventions leave clear anyway.
            (And, Some(1)) if instruction.op0_register().is_gpr8() => target?,
            _ => return None,
        };
        self.write(instruction, &bytes)
    }

    /// Copies from rsi to rdi, and returns the ends of the copy and of its source.
    fn copy(&mut self, size: u64) -> Option<[Address; 2]> {
        let (to, from) = (self.pointer_in(Iced::RDI)?, self.pointer_in(Iced::RSI)?);
        let bytes = (size <= MAX_COPY).then(|| self.load(from, size, false))?;
        self.store(to, &bytes);
        Some([to, from].map(|(base, offset)| (base, offset.wrapping_add(size as i64))))
    }

    /// Makes all that `instruction` writes unknown. `None` if the stack is lost by that.
    fn clobber(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Option<()> {
        let info = factory.info(instruction);
        let writes_memory = info.used_memory().iter().any(|used| may_write(used.access()));
        if writes_memory && let Some(address) = self.operand_address(instruction) {
            self.store(address, &vec![Byte::Unknown; instruction.memory_size().size()]);
        }
        for used in info.used_registers().iter().filter(|used| may_write(used.access())) {
            self.set(used.register().full_register(), &[], false);
        }
        self.pointer_in(Iced::RSP).map(drop)
    }

    /// Follows the calls that a prologue may make.
    fn call(&mut self, instruction: &Instruction, program: &Program) -> Option<()> {
        let target = VirtAddr(instruction.near_branch_target());
        let name = program.owner(target).containing(target).map_or("", |symbol| &symbol.name);
        let changed: &[Iced] = match name {
            "mcount" | "_mcount" | "__fentry__" => &[],
            _ if name.contains("get_pc_thunk") => &[program.decode(target).op0_register()],
            "memcpy" if self.word == 8 => {
                self.copy(self.number_in(Iced::RDX)?)?;
                self.vectors.iter_mut().for_each(|vector| vector.fill(Byte::Unknown));
                &[Iced::RAX, Iced::RCX, Iced::RDX, Iced::RSI, Iced::RDI, Iced::R8, Iced::R9, Iced::R10, Iced::R11]
            }
            _ => return None,
        };
        changed.iter().try_for_each(|register| self.set(register.full_register(), &[], false))
    }
}
