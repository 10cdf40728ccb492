//! The handlers in one vCPU's IDT, and the vectors that lead to each.

use std::collections::BTreeMap;

use iced_x86::Register;

use crate::addr::{PhysAddr, VirtAddr};
use crate::x86::{Cpu, Memory, Table, paging, tables};

const LARGEST: usize = 256 * 16;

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
            ([0; LARGEST], if cpu.is_protected() { LARGEST.min(cpu.idt.limit as usize + 1) } else { 0 });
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

    /// If `cpu` stands at the start of a handler: the vectors that may have led there, the error code, and what was interrupted.
    pub fn delivered(&self, cpu: &Cpu, memory: &impl Memory) -> Option<(Vec<u8>, Option<u64>, Cpu)> {
        let mut vectors = self.vectors.get(&cpu.pc())?.clone();
        let has_code = |vector: &u8| tables::has_error_code(cpu, *vector);
        let fits = |vector: &u8| tables::pushes_error_code(*vector) == has_code(vector);
        if vectors.iter().any(fits) {
            vectors.retain(fits);
        }
        // Outside long mode, only the frame itself may show which of two layouts it has.
        let layouts = [false, true].into_iter().filter(|layout| vectors.iter().any(|it| has_code(it) == *layout));
        let frames = layouts.filter_map(|layout| Some((layout, tables::interrupted(cpu, memory, layout)?)));
        let (has_error_code, interrupted) = frames.max_by_key(|(_, it)| it.segment(Register::CS).is_code())?;
        vectors.retain(|vector| has_code(vector) == has_error_code);
        let error_code = has_error_code.then(|| paging::read_int(cpu, memory, cpu.stack_top(), 4)).flatten();
        Some((vectors, error_code, interrupted))
    }
}
