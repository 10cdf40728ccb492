//! Runs a program as a process on this machine, one instruction at a time.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use crate::addr::PhysAddr;
use crate::expr::{Env, Space};
use crate::symbols::Operand;
use crate::value::{Fault, FaultKind, Value};
use crate::x86::paging::tests::long_mode;
use crate::x86::{self, Cpu, Memory};

pub struct Stepper {
    child: Child,
    memory: File,
}

/// Waits until `child` stops; false if it has ended instead.
fn stopped(child: &Child) -> bool {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    unsafe { libc::waitpid(child.id() as i32, &mut status, 0) };
    assert!(status == 0 || libc::WSTOPSIG(status) == libc::SIGTRAP, "the program failed with status {status:#x}");
    libc::WIFSTOPPED(status)
}

impl Stepper {
    pub fn start(path: &Path) -> Self {
        let mut command = Command::new(path);
        // SAFETY: the hook makes one system call, which takes no pointers.
        unsafe { command.pre_exec(|| Ok(_ = libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize))) };
        let child = command.spawn().unwrap();
        assert!(stopped(&child), "this machine does not let a process trace its child");
        Self { memory: File::open(format!("/proc/{}/mem", child.id())).unwrap(), child }
    }

    /// False once the program has ended.
    pub fn step(&mut self) -> bool {
        // SAFETY: the request takes no pointers.
        unsafe { libc::ptrace(libc::PTRACE_SINGLESTEP, self.child.id(), 0usize, 0usize) };
        stopped(&self.child)
    }

    /// The registers, with paging off so that addresses are the process's own.
    pub fn cpu(&self) -> Cpu {
        // SAFETY: the struct is plain integers, and is the one that this request fills.
        let r = unsafe {
            let mut registers: libc::user_regs_struct = std::mem::zeroed();
            libc::ptrace(libc::PTRACE_GETREGS, self.child.id(), 0usize, &mut registers);
            registers
        };
        let general = [
            r.rax, r.rcx, r.rdx, r.rbx, r.rsp, r.rbp, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14,
            r.r15,
        ];
        Cpu { general, rip: r.rip, ..long_mode(3) }
    }

    fn xmm(&self, number: usize) -> u128 {
        // SAFETY: the struct is plain integers, and is the one that this request fills.
        let words = unsafe {
            let mut registers: libc::user_fpregs_struct = std::mem::zeroed();
            libc::ptrace(libc::PTRACE_GETFPREGS, self.child.id(), 0usize, &mut registers);
            registers.xmm_space
        };
        words[4 * number..][..4].iter().rev().fold(0, |bits, word| bits << 32 | u128::from(*word))
    }
}

impl Env<Operand> for Stepper {
    const LENIENT: bool = false;

    fn input(&self, operand: &Operand) -> Result<Value, Fault> {
        match operand {
            Operand::Register(x86::Register::Xmm(number)) => Ok(Value::Vector(self.xmm(*number))),
            Operand::Register(register) => Ok(Value::Unsigned(register.read(&self.cpu()).unwrap())),
            Operand::AtEntry(_) | Operand::Slide => Err(FaultKind::Unavailable.into()),
        }
    }

    fn read(&self, _: Space, addr: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        self.memory.read_exact_at(bytes, addr).map_err(|_| FaultKind::NotMapped.at(addr))
    }
}

impl Memory for Stepper {
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool {
        self.memory.read_exact_at(bytes, addr.0).is_ok()
    }

    fn write(&self, _: PhysAddr, _: &[u8]) -> bool {
        false
    }
}
