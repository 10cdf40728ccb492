//! How a run ended, as the recording keeps it.

use iced_x86::Instruction;

use crate::addr::VirtAddr;
use crate::probe::session::Session;
use crate::recording::{Crash, End, EndReason};
use crate::text;
use crate::vm::{self, Ending};
use crate::x86::{self, Cpu, MAX_INSTRUCTION, Register, paging};

/// Instructions to show on either side of the one that crashed.
const CONTEXT: usize = 3;
const STACK_FRAMES: usize = 16;

pub(super) fn describe(session: &Session, ending: &Ending) -> End {
    let (reason, code) = match ending {
        Ending::Exit(code) => (EndReason::Exit, *code),
        Ending::PowerOff => (EndReason::PowerOff, 0),
        Ending::Reset => (EndReason::Reset, 0),
        Ending::Halted => (EndReason::Halted, 0),
        Ending::Stopped => (EndReason::Stopped, 0),
        Ending::Timeout => (EndReason::Timeout, 124),
        Ending::Signal(signal) => (EndReason::Interrupted, 128 + signal),
        Ending::Failed(_) => (EndReason::Error, 125),
        Ending::Crash(_) => (EndReason::Crash, 134),
    };
    End { reason, code, crash: if let Ending::Crash(crash) = ending { Some(report(session, crash)) } else { None } }
}

fn report(session: &Session, crash: &vm::Crash) -> Crash {
    let (vcpu, advice) = (crash.vcpu, crash.advice.clone());
    let Some(cpu) = &crash.cpu else {
        return Crash { cause: crash.cause.clone(), vcpu, advice, ..Crash::default() };
    };
    let (places, cpu) = (&session.places, &session.registers(cpu));
    let source = |addr| {
        let location = places.program_at(addr).locate(addr);
        location.file.zip(location.line).map(|(file, line)| format!("{file}:{line}"))
    };
    let frame = |(index, addr): (usize, VirtAddr)| {
        // A return address lies just past its call.
        let within = VirtAddr(addr.0.saturating_sub((index > 0).into()));
        let parts = [Some(addr.to_string()), places.label(addr), source(within)];
        Vec::from_iter(parts.into_iter().flatten()).join(" ")
    };
    Crash {
        cause: crash.cause.clone(),
        vcpu,
        addr: cpu.pc(),
        symbol: places.label(cpu.pc()),
        location: source(cpu.pc()),
        registers: registers(cpu),
        disassembly: disassembly(session, cpu),
        stack: stack(session, cpu).into_iter().enumerate().map(frame).collect(),
        advice,
    }
}

fn stack(session: &Session, cpu: &Cpu) -> Vec<VirtAddr> {
    let mut frames =
        Vec::from_iter(session.places.unwind(cpu, &session.memory(), STACK_FRAMES).frames.iter().map(|it| it.addr));
    // Unknown code cannot be unwound, but after a wild call the return address is still on top.
    let top = paging::read_int(cpu, &session.memory(), cpu.stack_top(), cpu.bitness().word()).map(VirtAddr);
    let is_wild = frames.len() == 1 && session.places.extent_of(cpu.pc()).is_none();
    frames.extend(top.filter(|addr| is_wild && session.places.extent_of(*addr).is_some()));
    frames
}

fn registers(cpu: &Cpu) -> Vec<(String, u64)> {
    let names = "rax rbx rcx rdx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip rflags cs ss cr0 cr2 cr3 cr4";
    names.split(' ').filter_map(|name| Some((name.into(), Register::named(name)?.read(cpu)?))).collect()
}

fn disassembly(session: &Session, cpu: &Cpu) -> Vec<String> {
    const MAX_LEAD_IN: u64 = 1 << 16;
    let (pc, view) = (cpu.pc(), session.memory());
    // Code decodes only forwards, so what comes before is found from the start of the function.
    let function = session.places.extent_of(pc).map(|extent| extent.start).filter(|start| pc - *start < MAX_LEAD_IN);
    let listing = |start: VirtAddr| {
        let mut code = vec![0; (pc - start) as usize + (CONTEXT + 1) * MAX_INSTRUCTION];
        let readable = paging::read_some(cpu, &view, start, &mut code);
        let instructions = Vec::from_iter(x86::sweep(&code[..readable], start, cpu.bitness()));
        let at = instructions.iter().position(|instruction| instruction.ip() == pc.0)?;
        let line = |instruction: &Instruction| {
            let (addr, mark) = (VirtAddr(instruction.ip()), if instruction.ip() == pc.0 { "=>" } else { "  " });
            let bytes = text::hex(&code[(addr - start) as usize..][..instruction.len()]);
            format!("{mark} {addr}  {bytes:<20} {}", x86::disassemble(instruction))
        };
        let shown = at.saturating_sub(CONTEXT)..instructions.len().min(at + CONTEXT + 1);
        Some(instructions[shown].iter().map(line).collect())
    };
    function.and_then(listing).or_else(|| listing(pc)).unwrap_or_default()
}
