//! Finding the instruction that has just run. KVM reports a store or an `out` that it has emulated only afterwards.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

use crate::addr::PhysAddr;
use crate::bytes::little_endian;
use crate::probe::patch::View;
use crate::probe::places::Places;
use crate::x86::access::{self, Access};
use crate::x86::{self, Cpu, MAX_INSTRUCTION, flags, paging};

const MAX_CACHED: usize = 1 << 12;

/// The registers before an instruction, as far as they can be told, and the instruction.
pub(crate) type Found = (Cpu, Instruction);

pub(crate) struct Preceding<'a> {
    memory: View<'a>,
    places: &'a Places,
    /// What may end at an address, by that and the bytes before it.
    cache: FxHashMap<(u64, u32, [u8; MAX_INSTRUCTION]), Vec<Instruction>>,
}

impl<'a> Preceding<'a> {
    pub fn new(memory: View<'a>, places: &'a Places) -> Self {
        Self { memory, places, cache: FxHashMap::default() }
    }

    /// The instruction that has stored `bytes` at `addr`, perhaps among others, and has left the registers `after`.
    pub fn store(&mut self, after: &Cpu, addr: PhysAddr, bytes: &[u8]) -> Option<Found> {
        let memory = self.memory;
        let has_piece = |it: &Access, before: &Cpu| {
            // KVM cuts a store where a page ends, and then into eights.
            paging::pieces(it.start, it.size).any(|(start, size)| {
                let offset =
                    paging::translate(before, &memory, start).map(|start| addr - start).filter(|it| *it < size);
                offset.is_some_and(|offset| offset % 8 == 0 && (size - offset).min(8) == bytes.len() as u64)
            })
        };
        let fits = |(before, instruction): &Found| {
            access::made(instruction, before, None).iter().any(|it| it.is_write && has_piece(it, before))
        };
        // KVM's emulator sets RF for as long as a `rep` goes on.
        if after.flag(flags::RF) {
            let (instruction, _) = x86::fetch(after, &memory);
            return access::repeats(&instruction).then(|| (access::undo(&instruction, after), instruction));
        }
        let is_call = |it: &Instruction| it.is_call_near() || it.is_call_near_indirect();
        let leads_here =
            |it: &Instruction| it.is_call_near_indirect() || it.is_call_near() && it.near_branch_target() == after.rip;
        let is_push = paging::translate(after, &memory, after.stack_top()) == Some(addr);
        let mut found = self.ending_at(after, after.rip, |it| !is_call(it));
        if is_push {
            found.extend(self.ending_at(after, little_endian(bytes), leads_here));
        }
        found.retain(fits);
        self.choose(found)
    }

    /// The `out` or `outs` of `size` bytes to `port` that has left the registers `after`.
    pub fn out(&mut self, after: &Cpu, port: u16, size: u8) -> Option<Found> {
        let fits = |it: &Instruction| {
            let width = if it.is_string_instruction() { it.memory_size().size() } else { it.op1_register().size() };
            let named =
                if it.op0_kind() == OpKind::Immediate8 { it.immediate8().into() } else { after.get(Register::DX) };
            matches!(it.mnemonic(), Mnemonic::Out | Mnemonic::Outsb | Mnemonic::Outsw | Mnemonic::Outsd)
                && (named, width) == (port.into(), size.into())
        };
        let found = self.ending_at(after, after.rip, fits);
        self.choose(found)
    }

    fn ending_at(&mut self, after: &Cpu, ip: u64, is_wanted: impl Fn(&Instruction) -> bool) -> Vec<Found> {
        let (mut bytes, end) = ([0; MAX_INSTRUCTION], after.code_address(ip));
        let within_page = (end.back(1).page_offset() as usize + 1).min(MAX_INSTRUCTION);
        let mut read = |length: usize| {
            paging::read(after, &self.memory, end.back(length as u64), &mut bytes[MAX_INSTRUCTION - length..]).is_ok()
        };
        let length = [MAX_INSTRUCTION, within_page].into_iter().find(|length| read(*length)).unwrap_or(0);
        if self.cache.len() > MAX_CACHED {
            self.cache.clear();
        }
        let all = self.cache.entry((ip, after.bitness() as u32, bytes)).or_insert_with(|| {
            let all = Vec::from_iter(access::ending_at(&bytes[MAX_INSTRUCTION - length..], ip, after));
            // Where the code is as its file has it, one of them is known to start an instruction.
            let is_known = |it: &&Instruction| {
                let (addr, own) = (after.code_address(it.ip()), &bytes[MAX_INSTRUCTION - it.len()..]);
                self.places.starts_instruction(addr) && self.places.program_at(addr).code(addr).starts_with(own)
            };
            Some(Vec::from_iter(all.iter().filter(is_known).copied())).filter(|known| !known.is_empty()).unwrap_or(all)
        });
        all.iter().filter(|it| is_wanted(it)).map(|it| (access::undo(it, after), *it)).collect()
    }

    fn choose(&self, mut found: Vec<Found>) -> Option<Found> {
        if found.len() > 1 {
            found.retain(|(before, _)| self.places.starts_instruction(before.pc()));
        }
        found.pop().filter(|_| found.is_empty())
    }
}
