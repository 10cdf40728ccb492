//! Runs one instruction on this CPU.

#![allow(unsafe_code)]

use std::sync::Mutex;

use crate::sync::lock;
use crate::x86::{Bitness, Cpu};

pub const CODE_SIZE: usize = 1024;
pub const DATA_SIZE: usize = 256;
/// The data straddles two pages that hold no code.
const DATA_OFFSET: usize = 2 * 4096 - DATA_SIZE / 2;
const MAPPED: usize = 3 * 4096;
/// A far jump to 64-bit code, then `jmp [rip]` and its target.
pub const PAD_SIZE: u64 = 7 + 14;
/// Linux's selectors for a process.
pub const CODE_32: u8 = 0x23;
pub const DATA: u8 = 0x2b;
const CODE_64: u8 = 0x33;

/// What the trampoline loads and stores: 16 registers, the flags, where to start, the pad reached, its own stack.
static mut STATE: [u64; 20] = [0; 20];
static STATE_IN_USE: Mutex<()> = Mutex::new(());

std::arch::global_asm!(
    ".macro guestflow_each_register step",
    ".set .Lslot, 0",
    ".irp register, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15",
    ".if \\step; mov %\\register, {state} + .Lslot(%rip); .else; mov {state} + .Lslot(%rip), %\\register; .endif",
    ".set .Lslot, .Lslot + 8",
    ".endr",
    ".endm",
    ".globl guestflow_enter, guestflow_first_pad, guestflow_second_pad",
    "guestflow_enter:",
    "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15",
    "mov %rsp, {state} + 19 * 8(%rip)",
    "mov %ss, %eax; mov %eax, %ds; mov %eax, %es",
    "push {state} + 16 * 8(%rip); popfq",
    "guestflow_each_register 0",
    "jmp *{state} + 17 * 8(%rip)",
    "guestflow_second_pad:",
    "movq $1, {state} + 18 * 8(%rip)",
    "guestflow_first_pad:",
    "guestflow_each_register 1",
    "mov {state} + 19 * 8(%rip), %rsp",
    "pushfq; pop {state} + 16 * 8(%rip); cld",
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx",
    "ret",
    state = sym STATE,
    options(att_syntax),
);

unsafe extern "C" {
    fn guestflow_enter();
    fn guestflow_first_pad();
    fn guestflow_second_pad();
}

/// Code and data below 2 GiB, where 32-bit addresses reach them.
pub struct Native {
    pub code: u64,
    pub data: u64,
    pub fs_base: u64,
}

impl Native {
    pub fn new() -> Self {
        let (rights, kind) = (
            libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_32BIT,
        );
        // SAFETY: a new mapping, wherever there is room.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), MAPPED, rights, kind, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        let fs_base;
        // SAFETY: a thread's control block starts with its own address.
        unsafe { std::arch::asm!("mov {}, fs:[0]", out(reg) fs_base) };
        Self { code: start as u64, data: start as u64 + DATA_OFFSET as u64, fs_base }
    }

    /// Runs `bytes` at `cpu.rip`. Execution must go on at one of `pads`, and touch no memory but `data`; else the test crashes.
    pub fn run(&self, bytes: &[u8], pads: [u64; 2], cpu: &mut Cpu, data: &mut [u8; DATA_SIZE]) {
        let mut code = [0xcc; CODE_SIZE + PAD_SIZE as usize];
        let is_narrow = cpu.bitness() == Bitness::Bits32;
        let mut put =
            |addr: u64, bytes: &[u8]| code[(addr - self.code) as usize..][..bytes.len()].copy_from_slice(bytes);
        put(cpu.rip, bytes);
        for (pad, exit) in pads.into_iter().zip([guestflow_first_pad as *const (), guestflow_second_pad as *const ()]) {
            let widen = [&[0xea][..], &(pad as u32 + 7).to_le_bytes(), &[CODE_64, 0]].concat();
            put(pad, if is_narrow { &widen } else { &[0x90; 7] });
            put(pad + 7, &[0xff, 0x25, 0, 0, 0, 0]);
            put(pad + 13, &(exit as u64).to_le_bytes());
        }
        // jmp far [rip]
        let narrow = self.code + CODE_SIZE as u64;
        put(narrow, &[&[0xff, 0x2d, 0, 0, 0, 0][..], &(cpu.rip as u32).to_le_bytes(), &[CODE_32, 0]].concat());
        let mut state = [0; 20];
        state[..16].copy_from_slice(&cpu.general);
        (state[16], state[17]) = (cpu.rflags, if is_narrow { narrow } else { cpu.rip });
        let _only_user = lock(&STATE_IN_USE);
        // SAFETY: both addresses lie in our mapping, the lock guards STATE, and the trampoline restores what C preserves.
        unsafe {
            (self.code as *mut u8).copy_from(code.as_ptr(), code.len());
            (self.data as *mut [u8; DATA_SIZE]).write(*data);
            STATE = state;
            guestflow_enter();
            (state, *data) = (STATE, (self.data as *const [u8; DATA_SIZE]).read());
        }
        // The upper halves are undefined after 32-bit code.
        cpu.general = std::array::from_fn(|index| state[index] & cpu.bitness().mask());
        (cpu.rflags, cpu.rip) = (state[16], pads[state[18] as usize]);
    }
}
