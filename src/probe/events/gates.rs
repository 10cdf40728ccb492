//! The handlers in one vCPU's IDT, and the vectors that lead to each.

use std::collections::BTreeMap;

use crate::addr::{PhysAddr, VirtAddr};
use crate::x86::{Cpu, Memory, Table, flags, paging, tables};

const LARGEST: usize = 256 * 16;
/// Those that are always clear, and the one that is always set.
const RESERVED_FLAGS: u64 = !0x3f_7fd5;

pub(super) struct Delivery {
    /// More than one if they share the handler, and nothing tells them apart.
    pub vectors: Vec<u8>,
    pub error_code: Option<u64>,
    pub interrupted: Cpu,
}

#[derive(Default)]
pub(super) struct Gates {
    /// Where the IDT lay when it was last read, in which mode, and what it held.
    read: (Table, u32, Vec<u8>),
    vectors: BTreeMap<VirtAddr, Vec<u8>>,
}

impl Gates {
    /// Reads the IDT of `cpu`, and says whether it has changed. Real mode has none.
    pub fn update(&mut self, cpu: &Cpu, memory: &impl Memory) -> bool {
        let (mut table, size) =
            ([0; LARGEST], if has_gates(cpu) { LARGEST.min(cpu.idt.limit as usize + 1) } else { 0 });
        let size = paging::read_some(cpu, memory, cpu.idt.base, &mut table[..size]);
        if (self.read.0, self.read.1, &self.read.2[..]) == (cpu.idt, tables::gate_size(cpu), &table[..size]) {
            return false;
        }
        (self.read, self.vectors) = ((cpu.idt, tables::gate_size(cpu), table[..size].into()), BTreeMap::new());
        for vector in (0..=u8::MAX).filter(|_| size > 0) {
            tables::handler(cpu, memory, vector).inspect(|addr| self.vectors.entry(*addr).or_default().push(vector));
        }
        true
    }

    pub fn handlers(&self) -> impl Iterator<Item = VirtAddr> {
        self.vectors.keys().copied()
    }

    pub fn has_handler(&self, addr: VirtAddr) -> bool {
        self.vectors.contains_key(&addr)
    }

    pub fn pages(&self, cpu: &Cpu, memory: &impl Memory) -> Vec<PhysAddr> {
        let (start, size) = (self.read.0.base, self.read.2.len() as u64);
        paging::pages(cpu, memory, paging::pieces(start, size).map(|(addr, _)| addr))
    }

    /// What has brought `cpu` to the start of a handler. `is_instruction` knows where instructions start, and `in_service`
    /// which vectors the interrupt controllers have delivered.
    pub fn delivered(
        &self,
        cpu: &Cpu,
        memory: &impl Memory,
        is_instruction: impl Fn(VirtAddr) -> bool,
        in_service: impl FnOnce() -> Vec<u8>,
    ) -> Option<Delivery> {
        let mut vectors = self.vectors.get(&cpu.pc())?.clone();
        let has_code = |vector: &u8| tables::has_error_code(cpu, *vector);
        narrow(&mut vectors, |vector| tables::pushes_error_code(*vector) == has_code(vector));
        // Outside long mode, only the frame itself shows which of two layouts it has.
        let layouts = [true, false].into_iter().filter(|layout| vectors.iter().any(|it| has_code(it) == *layout));
        let frames = layouts.filter_map(|layout| Some((layout, tables::interrupted(cpu, memory, layout)?)));
        let (has_error_code, mut interrupted) = frames.reduce(|first, second| {
            let likelihood = |it: &Cpu| (it.rflags & RESERVED_FLAGS == flags::FIXED, is_instruction(it.pc()));
            if likelihood(&first.1) > likelihood(&second.1) { first } else { second }
        })?;
        narrow(&mut vectors, |vector| has_code(vector) == has_error_code);

        let word = cpu.bitness().word();
        let slot = |index: usize| paging::read_int(cpu, memory, cpu.stack_top() + (index * word) as u64, word.min(4));
        let is_fault = has_error_code || slot(2).is_some_and(|saved| saved & flags::RF != 0);
        let software =
            software_interrupt(&interrupted, memory).filter(|(vector, _)| !is_fault && vectors.contains(vector));
        let software =
            software.filter(|(_, length)| vectors.len() == 1 || is_instruction(interrupted.pc().back(*length)));
        if vectors.len() > 1 {
            let hardware = if interrupted.flag(flags::IF) && !has_error_code { in_service() } else { Vec::new() };
            let is_told = |it: &u8| hardware.contains(it) || software.is_some_and(|(vector, _)| vector == *it);
            let is_exception = |it: &u8| tables::is_exception(*it);
            narrow(&mut vectors, |it| is_told(it) || is_fault && is_exception(it));
            if !vectors.iter().any(is_told) {
                narrow(&mut vectors, is_exception);
            }
        }
        let length = software.filter(|(vector, _)| vectors == [*vector]).map_or(0, |(_, length)| length);
        interrupted.rip = interrupted.rip.wrapping_sub(length);
        Some(Delivery { vectors, error_code: slot(0).filter(|_| has_error_code), interrupted })
    }
}

/// A loader goes in and out of protected mode with real mode's table still loaded.
fn has_gates(cpu: &Cpu) -> bool {
    cpu.is_protected() && !matches!((cpu.idt.base.0, cpu.idt.limit), (0, 0x3ff | 0xffff))
}

/// Keeps those that `fit`, unless none does.
fn narrow(vectors: &mut Vec<u8>, fits: impl Fn(&u8) -> bool) {
    if vectors.iter().any(&fits) {
        vectors.retain(fits);
    }
}

/// The vector and the length of the `int3` or `int n` that seems to end at rip.
fn software_interrupt(cpu: &Cpu, memory: &impl Memory) -> Option<(u8, u64)> {
    match [2, 1].map(|distance| paging::read_int(cpu, memory, cpu.pc().back(distance), 1)) {
        [Some(0xcd), Some(vector)] => Some((vector as u8, 2)),
        [_, Some(0xcc)] => Some((tables::BREAKPOINT, 1)),
        _ => None,
    }
}
