//! A vCPU's registers, in the notes that Linux writes for a thread and that QEMU writes for a CPU.

use object::elf;

use crate::bytes::pack;
use crate::vm::Registers;
use crate::x86::{Cpu, Register};

/// The order of `user_regs_struct`, in which `-` is the number of a system call.
const THREAD_64: &str =
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi - rip cs rflags rsp ss fs_base gs_base ds es fs gs";
const THREAD_32: &str = "ebx ecx edx esi edi ebp eax ds es fs gs - rip cs eflags esp ss";
const MACHINE: &str = "rax rbx rcx rdx rsi rdi rsp rbp r8 r9 r10 r11 r12 r13 r14 r15 rip rflags";

pub(super) fn note(owner: &str, kind: u32, content: &[u8]) -> Vec<u8> {
    let mut bytes = pack(&[(owner.len() as u64 + 1, 4), (content.len() as u64, 4), (kind.into(), 4)]);
    for part in [&[owner.as_bytes(), &[0]].concat(), content] {
        bytes.extend(part);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

pub(super) fn of_vcpu(vcpu: u32, registers: &Registers, signal: u8, is_64: bool) -> Vec<u8> {
    let floats = if is_64 { ("CORE", elf::NT_FPREGSET) } else { ("LINUX", elf::NT_PRXFPREG) };
    [
        note("CORE", elf::NT_PRSTATUS, &thread_status(vcpu, &registers.cpu, signal, is_64)),
        note(floats.0, floats.1, &registers.floats),
        note("QEMU", 0, &machine_state(registers)),
    ]
    .concat()
}

fn words(names: &str, cpu: &Cpu, size: usize) -> Vec<u8> {
    let value = |name| Register::named(name).and_then(|register| register.read(cpu)).unwrap_or(u64::MAX);
    pack(&Vec::from_iter(names.split(' ').map(|name| (value(name), size))))
}

/// `elf_prstatus`. As in the debugger's stub, a thread's number is one more than its vCPU's, and its pc is linear.
fn thread_status(vcpu: u32, cpu: &Cpu, signal: u8, is_64: bool) -> Vec<u8> {
    const SIGNAL: usize = 12;
    let (names, word, thread, registers) = if is_64 { (THREAD_64, 8, 32, 112) } else { (THREAD_32, 4, 24, 72) };
    let mut bytes = vec![0; registers];
    (bytes[0], bytes[SIGNAL], bytes[thread]) = (signal, signal, vcpu as u8 + 1);
    bytes.extend(words(names, &Cpu { rip: cpu.pc().0, ..cpu.clone() }, word));
    let has_floats = (1, word);
    [bytes, pack(&[has_floats])].concat()
}

/// The segment and control registers, which `crash` and drgn know from QEMU's dumps.
fn machine_state(Registers { cpu, kernel_gs_base, .. }: &Registers) -> Vec<u8> {
    const VERSION_AND_SIZE: [(u64, usize); 2] = [(1, 4), (440, 4)];
    let segment = |selector: u16, limit: u32, attributes: u16, base| {
        pack(&[(selector.into(), 4), (limit.into(), 4), (u64::from(attributes) << 8, 8), (base, 8)])
    };
    let [es, cs, ss, ds, fs, gs] = cpu.segments.map(|it| segment(it.selector, it.limit, it.attributes, it.base));
    let tables = [cpu.ldt, cpu.task, cpu.gdt, cpu.idt].map(|table| segment(0, table.limit, 0, table.base.0));
    let control = pack(&[cpu.cr0, 0, cpu.cr2, cpu.cr3, cpu.cr4, *kernel_gs_base].map(|value| (value, 8)));
    [pack(&VERSION_AND_SIZE), words(MACHINE, cpu, 8), cs, ds, es, fs, gs, ss, tables.concat(), control].concat()
}
