//! Carrying out most of a `rep outs` at once. KVM exits for each of its items, and so 128 times or more for a sector.

use iced_x86::{Mnemonic, OpKind, Register};

use super::{Bitness, Cpu, Memory, fetch, flags, paging};
use crate::addr::{PAGE_SIZE, PhysAddr};

/// If `cpu` stands at a `rep outs` of items of `size` to `port`, takes those that lie on one page, and moves past them.
///
/// The last item is left to the CPU, which then ends the instruction as it would have.
pub(crate) fn take_items(
    cpu: &mut Cpu,
    memory: &impl Memory,
    port: u16,
    size: usize,
    may_read: impl Fn(PhysAddr) -> bool,
) -> Option<Vec<u8>> {
    let (instruction, _) = fetch(cpu, memory);
    let is_that = matches!(instruction.mnemonic(), Mnemonic::Outsw | Mnemonic::Outsd)
        && instruction.has_rep_prefix()
        && (instruction.memory_size().size(), cpu.get(Register::DX)) == (size, port.into());
    if !is_that || cpu.flag(flags::TF | flags::DF | flags::AC | flags::VM) {
        return None;
    }
    let (source, counter) = match instruction.op1_kind() {
        OpKind::MemorySegSI => (Register::SI, Register::CX),
        OpKind::MemorySegESI => (Register::ESI, Register::ECX),
        _ => (Register::RSI, Register::RCX),
    };
    let (segment, offset) = (instruction.memory_segment(), cpu.get(source));
    let (start, before_wrap) = (cpu.linear(segment, offset), (u64::MAX >> (64 - 8 * source.size())) - offset);
    let count = cpu.get(counter).saturating_sub(1).min(before_wrap.min(PAGE_SIZE - start.page_offset()) / size as u64);
    let mut items = vec![0; count as usize * size];
    let is_allowed = count > 0
        && (cpu.bitness() == Bitness::Bits64 || cpu.segment(segment).allows(offset, items.len(), false))
        && paging::walk(cpu, memory, start).is_ok_and(|page| page.allows_as_is(cpu, false) && may_read(page.phys));
    (is_allowed && paging::read(cpu, memory, start, &mut items).is_ok()).then(|| {
        cpu.set(source, offset + items.len() as u64);
        cpu.set(counter, cpu.get(counter) - count);
        items
    })
}
