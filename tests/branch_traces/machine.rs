//! A made-up CPU that runs a random program, and lists its instructions and the packets that Intel PT gives.

use std::fmt::Write;

use fastrand::Rng;

pub const BASE: u64 = 0x1000;
/// An address that the CPU does not trace.
const OUTSIDE: u64 = 0xfff0;
const BLOCKS: usize = 12;

#[derive(Clone, Copy, PartialEq)]
enum Op {
    Plain,
    /// With the chance, in percent, that it is taken.
    Branch(usize, u8),
    Jump(usize),
    Call(usize),
    IndirectCall,
    IndirectJump(usize),
    Return,
    Far,
    LoadCr3,
    PtWrite,
}

/// Functions of blocks, where branches name blocks and calls lead only to later functions.
pub struct Program {
    pub bytes: Vec<u8>,
    /// The address, bitness and kind of each instruction.
    ops: Vec<(u64, u64, Op)>,
    /// The first instruction of each block.
    blocks: Vec<usize>,
}

impl Program {
    /// `functions` of each of the `modes`. A plain one has only near branches.
    pub fn new(random: &mut Rng, modes: &[u64], functions: usize, is_plain: bool) -> Self {
        let mut program = Self { bytes: Vec::new(), ops: Vec::new(), blocks: Vec::new() };
        let mut fixups = Vec::new();
        for (function, &bits) in modes.iter().flat_map(|bits| vec![bits; functions]).enumerate() {
            let (first, last_function) = (function * BLOCKS, (function / functions + 1) * functions - 1);
            for block in first..first + BLOCKS {
                program.blocks.push(program.ops.len());
                let word = vec![0; if bits == 16 { 2 } else { 4 }];
                for _ in 0..random.usize(1..9) {
                    let plain = [&[0x90][..], &[0x31, 0xc0], &[0x83, 0xc1, 0x01], &[&[0xb8], &word[..]].concat()];
                    program.push(bits, Op::Plain, plain[random.usize(..4)]);
                }
                let later = random.usize((block + 1).min(first + BLOCKS - 1)..first + BLOCKS);
                let callee = (function < last_function).then(|| random.usize(function + 1..=last_function) * BLOCKS);
                let (op, opcode): (_, &[u8]) = match (random.u8(..if is_plain { 20 } else { 24 }), callee) {
                    _ if block == first + BLOCKS - 1 => (Op::Return, &[0xc3]),
                    (0..3, _) => (Op::Branch(random.usize(first..=block), 60), &[0x0f, 0x85]),
                    (3..5, _) => (Op::Jump(later), &[0xe9]),
                    (5..7, Some(callee)) => (Op::Call(callee), &[0xe8]),
                    (7, Some(_)) if random.bool() => (Op::IndirectCall, &[0xff, 0xd0]),
                    (8, _) if random.bool() => (Op::IndirectJump(later), &[0xff, 0xe0]),
                    (20, _) => (Op::Far, &[0xff, 0x28]),
                    (21, _) => (Op::Far, &[0xcf]),
                    (22, _) => (Op::LoadCr3, &[0x0f, 0x22, 0xd8]),
                    (23, _) => (Op::PtWrite, &[0xf3, 0x0f, 0xae, 0xe0]),
                    _ => (Op::Branch(later, [2, 10, 50, 95][random.usize(..4)]), &[0x0f, 0x84]),
                };
                program.push(bits, op, opcode);
                if let Op::Branch(target, _) | Op::Jump(target) | Op::Call(target) = op {
                    program.bytes.extend(&word);
                    fixups.push((program.bytes.len(), word.len(), target));
                }
            }
        }
        for (end, size, target) in fixups {
            let distance = program.ops[program.blocks[target]].0.wrapping_sub(BASE + end as u64);
            program.bytes[end - size..end].copy_from_slice(&distance.to_le_bytes()[..size]);
        }
        program
    }

    fn push(&mut self, bits: u64, op: Op, bytes: &[u8]) {
        self.ops.push((BASE + self.bytes.len() as u64, bits, op));
        self.bytes.extend(bytes);
    }
}

pub struct Machine<'p> {
    program: &'p Program,
    random: Rng,
    /// For libipt.c to encode.
    pub script: String,
    /// The address of each instruction that the packets prove.
    pub ran: Vec<u64>,
    at: usize,
    calls: Vec<usize>,
    /// How many of the newest calls the CPU remembers.
    remembered: usize,
    taken: Vec<bool>,
    /// Targets that wait for the TNT packet around them.
    deferred: Vec<u64>,
    last_ip: u64,
    is_speculative: bool,
    /// Ticks of the crystal, which are 50 of the TSC.
    crystal: u64,
    /// Nothing happens but branches, with a PSB now and then.
    is_quiet: bool,
}

impl<'p> Machine<'p> {
    /// Runs about `instructions` of `program`.
    pub fn run(program: &'p Program, seed: u64, instructions: usize, is_quiet: bool) -> Self {
        let (script, ran, calls, taken, deferred) = Default::default();
        let mut machine = Self {
            program,
            random: Rng::with_seed(seed),
            script,
            ran,
            at: 0,
            calls,
            remembered: 0,
            taken,
            deferred,
            last_ip: 0,
            is_speculative: false,
            crystal: 1 << 20,
            is_quiet,
        };
        machine.sync(false);
        machine.enable();
        while machine.ran.len() < instructions {
            match machine.random.u32(..if is_quiet { 100_000 } else { 600 }) {
                0 => machine.sync(true),
                event if event < 12 && !is_quiet => machine.event(event),
                _ => {}
            }
            machine.step();
        }
        machine.suspend();
        machine
    }

    fn packet(&mut self, name: &str, a: u64, b: u64) {
        writeln!(self.script, "{name} {a:x} {b:x}").unwrap();
    }

    fn flush(&mut self) {
        let taken = std::mem::take(&mut self.taken);
        if !taken.is_empty() {
            let bits = taken.iter().fold(0, |bits, taken| bits << 1 | u64::from(*taken));
            self.packet(if taken.len() > 6 { "tnt64" } else { "tnt8" }, bits, taken.len() as u64);
        }
        std::mem::take(&mut self.deferred).into_iter().for_each(|addr| self.ip("tip", addr));
    }

    fn ip(&mut self, name: &str, addr: u64) {
        let shortest = usize::from(addr >> 16 != self.last_ip >> 16);
        let form = [1, 2, 3, 4, 6][if self.is_quiet { shortest } else { self.random.usize(shortest..5) }];
        self.packet(name, addr, form);
        self.last_ip = addr;
    }

    fn here(&mut self, name: &str) {
        self.flush();
        self.ip(name, self.program.ops[self.at].0);
    }

    fn bit(&mut self, is_taken: bool) {
        self.taken.push(is_taken);
        if self.taken.len() == 47 || self.taken.len() == 6 && (self.is_quiet || self.random.u8(..4) > 0) {
            self.flush();
        }
    }

    fn sync(&mut self, is_enabled: bool) {
        self.flush();
        (self.last_ip, self.remembered, self.crystal) = (0, 0, self.crystal + 11);
        self.packet("psb", 0, 0);
        self.packet("tsc", self.crystal * 50 + 7, 0);
        self.packet("tma", self.crystal & 0xffff, 7);
        self.packet("cbr", 24, 0);
        self.packet("tsx", self.is_speculative.into(), 0);
        if is_enabled {
            self.packet("mode", self.program.ops[self.at].1, 0);
            self.here("fup");
        }
        self.packet("psbend", 0, 0);
    }

    fn anywhere(&mut self) {
        (self.at, self.remembered) = (self.program.blocks[self.random.usize(..self.program.blocks.len())], 0);
        self.calls.clear();
        self.packet("mode", self.program.ops[self.at].1, 0);
    }

    fn enable(&mut self) {
        self.anywhere();
        self.here("pge");
    }

    fn suspend(&mut self) {
        self.here("fup");
        self.packet("pgd", 0, 0);
    }

    fn interrupt(&mut self, changes_space: bool) {
        self.here("fup");
        if changes_space {
            let page = self.random.u64(1..1 << 30) << 12;
            self.packet("pip", page, 0);
            self.packet("vmcs", page, 0);
        }
        self.anywhere();
        self.here("tip");
    }

    fn event(&mut self, event: u32) {
        self.flush();
        match event {
            1 | 2 if !self.is_speculative => self.interrupt(event == 2),
            3 if !self.is_speculative => {
                self.suspend();
                if self.random.bool() {
                    self.packet("stop", 0, 0);
                    self.sync(false);
                }
                self.enable();
            }
            4 => {
                self.is_speculative ^= true;
                self.packet("tsx", self.is_speculative.into(), 0);
                self.here("fup");
            }
            5 if std::mem::take(&mut self.is_speculative) => {
                self.packet("tsx", 0, 1);
                self.interrupt(false);
            }
            6 => {
                self.packet("mwait", 0x20, 1);
                self.packet("pwre", 2, 0);
                self.packet("exstop", 1, 0);
                self.here("fup");
                self.packet("pwrx", 2, 3);
            }
            7 if !self.is_speculative => {
                self.interrupt(false);
                self.packet("ovf", 0, 0);
                self.last_ip = u64::MAX;
                let bits = self.program.ops[self.at].1;
                let same_mode =
                    Vec::from_iter((0..self.program.ops.len()).filter(|at| self.program.ops[*at].1 == bits));
                self.at = same_mode[self.random.usize(..same_mode.len())];
                self.packet("fup", self.program.ops[self.at].0, 6);
                self.last_ip = self.program.ops[self.at].0;
            }
            8 => self.packet("mnt", 0x1234_5678_9abc, 0),
            9 => self.packet("pad", 0, 0),
            _ => {
                self.crystal = (self.crystal + 1).next_multiple_of(8) + 8 * self.random.u64(..100);
                self.packet("mtc", self.crystal >> 3 & 0xff, 0);
            }
        }
    }

    fn indirect(&mut self, to: usize, may_defer: bool) {
        self.at = to;
        if may_defer && !self.is_quiet && !self.taken.is_empty() && self.random.bool() {
            self.deferred.push(self.program.ops[to].0);
        } else {
            self.here("tip");
        }
    }

    fn call(&mut self) {
        self.calls.push(self.at);
        self.remembered = (self.remembered + 1).min(64);
    }

    fn step(&mut self) {
        let (program, (addr, bits, op)) = (self.program, self.program.ops[self.at]);
        self.ran.push(addr);
        self.at += 1;
        let same_mode = |machine: &mut Self| loop {
            let entry = program.blocks[machine.random.usize(..program.blocks.len() / BLOCKS) * BLOCKS];
            if program.ops[entry].1 == bits {
                break entry;
            }
        };
        match op {
            Op::Plain => {}
            Op::Branch(..) | Op::IndirectJump(_)
                if !self.is_quiet && !self.is_speculative && self.random.u8(..50) == 0 =>
            {
                self.flush();
                self.ip("pgd", OUTSIDE);
                self.enable();
            }
            Op::Branch(target, chance) => {
                let is_taken = self.random.u8(..100) < chance;
                self.at = if is_taken { program.blocks[target] } else { self.at };
                self.bit(is_taken);
            }
            Op::Jump(target) => self.at = program.blocks[target],
            Op::Call(target) => {
                // A call of the very next instruction is not remembered.
                if program.blocks[target] != self.at {
                    self.call();
                }
                self.at = program.blocks[target];
            }
            Op::IndirectCall => {
                self.call();
                let callee = same_mode(self);
                self.indirect(callee, true);
            }
            Op::IndirectJump(target) => self.indirect(program.blocks[target], true),
            Op::Return if self.remembered > 0 => {
                (self.at, self.remembered) = (self.calls.pop().unwrap(), self.remembered - 1);
                self.bit(true);
            }
            Op::Return => {
                let to = self.calls.pop().unwrap_or_else(|| same_mode(self));
                self.indirect(to, false);
            }
            Op::Far => {
                self.flush();
                self.anywhere();
                self.here("tip");
            }
            Op::LoadCr3 => {
                self.flush();
                let page = self.random.u64(1..1 << 30) << 12;
                self.packet("pip", page, 0);
            }
            Op::PtWrite => {
                self.flush();
                let (payload, has_ip) = (self.random.u64(1..) >> (32 * self.random.u32(..2)) | 1, self.random.bool());
                self.packet("ptw", payload, has_ip.into());
                if has_ip {
                    self.ip("fup", addr);
                }
            }
        }
    }
}
