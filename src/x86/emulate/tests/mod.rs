//! The emulator against this CPU, and against the manuals for what a process cannot run.

mod native;

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use iced_x86::{Decoder, DecoderOptions, RflagsBits};

use self::native::{CODE_SIZE, DATA_SIZE, Native, PAD_SIZE};
use super::*;
use crate::x86::paging::entry;
use crate::x86::paging::tests::{Ram, long_mode};
use crate::x86::{Segment, cr0, decode, disassemble};

const CASES: usize = 300_000;

fn operand(rng: &mut Rng) -> u64 {
    let top = 1u64 << rng.choice([7, 15, 31, 63]).unwrap();
    let edges =
        [0, 1, u64::MAX, top, top - 1, top.wrapping_neg(), (top - 1) << 1 | 1, rng.u64(..70), rng.u64(..), rng.u64(..)];
    rng.choice(edges).unwrap()
}

/// Any prefixes and operands, around any opcode of the first two maps or the start of one of `forms`.
fn random_bytes(rng: &mut Rng, forms: &[Vec<u8>]) -> Vec<u8> {
    const PREFIXES: [u8; 9] = [0x66, 0x67, 0x67, 0xf2, 0xf3, 0xf0, 0x2e, 0x3e, 0x64];
    let mut bytes = Vec::from_iter((0..rng.choice([0, 0, 0, 1, 1, 2]).unwrap()).map(|_| rng.choice(PREFIXES).unwrap()));
    bytes.extend(rng.bool().then(|| rng.u8(0x40..0x50)));
    match rng.u32(..4) {
        0 => bytes.extend([0x0f, rng.u8(..), rng.u8(..)]),
        1 => bytes.extend([rng.u8(..), rng.u8(..)]),
        _ => {
            bytes.extend(rng.choice(forms).unwrap());
            // Another operand, under the same bits of ModRM that may select the operation.
            *bytes.last_mut().unwrap() ^= if rng.bool() { rng.u8(..) & 0xc7 } else { 0 };
        }
    }
    bytes.extend((0..2).flat_map(|_| operand(rng).to_le_bytes()));
    bytes
}

fn has_memory_operand(instruction: &Instruction) -> bool {
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
}

/// An instruction and a machine, steered so that it mostly stays within `native`'s code and data.
fn random_case(rng: &mut Rng, forms: &[Vec<u8>], native: &Native) -> Option<(Vec<u8>, Cpu, Ram)> {
    let (mut bytes, rip) = (random_bytes(rng, forms), native.code + CODE_SIZE as u64 / 2);
    let mut decoder = Decoder::with_ip(64, &bytes, rip, DecoderOptions::NONE);
    let instruction = decoder.decode();
    let constants = decoder.get_constant_offsets(&instruction);
    classify(&instruction, Bitness::Bits64)?;
    bytes.truncate(instruction.len());

    let rflags = rng.u64(..) & flags::ARITHMETIC | flags::FIXED | flags::IF;
    let mut cpu = Cpu { general: [(); 16].map(|()| operand(rng)), rip, rflags, ..long_mode(3) };
    cpu.segments[Register::FS.number()].base = native.fs_base;
    let mut data = [0; DATA_SIZE];
    let target = native.code + rng.u64(..CODE_SIZE as u64 - PAD_SIZE);
    let is_branch = instruction.flow_control() != FlowControl::Next;
    data.chunks_mut(8)
        .for_each(|word| word.copy_from_slice(&if is_branch { target } else { operand(rng) }.to_le_bytes()));
    let mut place = || native.data + (rng.u64(..DATA_SIZE as u64) & if is_branch || rng.bool() { !7 } else { !0 });
    if is_branch && instruction.op0_register().is_gpr64() {
        cpu.set(instruction.op0_register(), target);
    } else if instruction.op0_kind() == OpKind::NearBranch64 && constants.immediate_size() == 4 {
        bytes[constants.immediate_offset()..]
            .copy_from_slice(&target.wrapping_sub(instruction.next_ip()).to_le_bytes()[..4]);
    }
    if instruction.is_stack_instruction() {
        cpu.set(if instruction.mnemonic() == Mnemonic::Leave { Register::RBP } else { Register::RSP }, place());
    }
    if has_memory_operand(&instruction) && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop) {
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        if index.is_gpr() && (base == index || !base.is_gpr()) {
            cpu.set(index, place() % 64);
        }
        let operand = instruction.op_kinds().position(|kind| kind == OpKind::Memory)? as u32;
        let error =
            place().wrapping_sub(instruction.virtual_address(operand, 0, |register, _, _| cpu.address_part(register))?);
        if base.is_gpr() && base != index {
            cpu.set(base.full_register(), cpu.get(base.full_register()).wrapping_add(error));
        } else {
            let field = &mut bytes[constants.displacement_offset()..][..constants.displacement_size()];
            let old = crate::bytes::little_endian(field);
            field.copy_from_slice(&old.wrapping_add(error).to_le_bytes()[..field.len()]);
        }
    }
    Some((bytes, cpu, Ram { base: native.data, bytes: data.to_vec().into() }))
}

fn undefined_flags(instruction: &Instruction) -> u64 {
    use {RflagsBits as R, flags::*};
    let pairs = [(R::CF, CF), (R::PF, PF), (R::AF, AF), (R::ZF, ZF), (R::SF, SF), (R::OF, OF)];
    pairs.into_iter().filter(|(bit, _)| instruction.rflags_undefined() & bit != 0).map(|(_, flag)| flag).sum()
}

/// An opcode fixes the operation, the width and all operand kinds but this one.
fn form(instruction: &Instruction) -> (Code, bool) {
    (instruction.code(), has_memory_operand(instruction))
}

#[test]
fn agrees_with_this_cpu() {
    let (mut rng, native) = (Rng::with_seed(1), Native::new());
    let (forms, starts): (Vec<_>, Vec<_>) = accepted_forms().into_iter().unzip();
    let mut compared = BTreeMap::new();
    for (bytes, before, data) in
        std::iter::repeat_with(|| random_case(&mut rng, &starts, &native)).flatten().take(CASES)
    {
        let instruction = decode(&bytes, before.rip, Bitness::Bits64);
        let case = || {
            format!("{} ({bytes:02x?}) on {:x?}, flags {:#x}", disassemble(&instruction), before.general, before.rflags)
        };
        let (mut emulated, mut real) = (before.clone(), before.clone());
        let mut real_data: [u8; DATA_SIZE] = data.bytes.borrow()[..].try_into().unwrap();
        let count = compared.entry(form(&instruction)).or_insert(0);
        if emulate(&instruction, &mut emulated, &data).is_none() {
            assert!(emulated == before && *data.bytes.borrow() == real_data, "declined but changed: {}", case());
            continue;
        }
        let next = instruction.next_ip();
        let is_direct = instruction.op0_kind() == OpKind::NearBranch64;
        let target = if is_direct { instruction.near_branch_target() } else { emulated.rip };
        let is_outside = || target - native.code >= CODE_SIZE as u64 - PAD_SIZE;
        if target != next && (is_outside() || (before.rip - PAD_SIZE..next + PAD_SIZE).contains(&target)) {
            continue;
        }
        native.run(&bytes, [next, target], &mut real, &mut real_data);
        for cpu in [&mut emulated, &mut real] {
            cpu.rflags &= !undefined_flags(&instruction);
        }
        assert!(emulated == real, "{}:\n{emulated:x?}\n{real:x?}", case());
        assert_eq!(*data.bytes.borrow(), real_data, "{}", case());
        *count += 1;
    }
    let never = BTreeSet::from_iter(compared.iter().filter(|(_, count)| **count == 0).map(|(form, _)| form.0));
    assert_eq!(never, [Code::Hlt, Code::Cli, Code::Sti].into());
    let missed = Vec::from_iter(forms.into_iter().filter(|form| !compared.contains_key(form)));
    assert_eq!(missed, []);
}

/// Every form that [`classify`] accepts and its first bytes, found by trying each opcode with each kind of ModRM byte.
fn accepted_forms() -> BTreeMap<(Code, bool), Vec<u8>> {
    let mut forms = BTreeMap::new();
    for prefix in [&[][..], &[0x66], &[0x48], &[0x41], &[0xf3]] {
        for (escape, opcode) in
            [&[][..], &[0x0f]].into_iter().flat_map(|escape| (0..=255).map(move |opcode| (escape, opcode)))
        {
            for modrm in (0..0x40).step_by(8).chain(0xc0..=0xff) {
                let start = [prefix, escape, &[opcode, modrm]].concat();
                let instruction = decode(&[&start[..], &[0; 12]].concat(), 0, Bitness::Bits64);
                if is_emulated(&instruction, Bitness::Bits64) {
                    forms.entry(form(&instruction)).or_insert(start);
                }
            }
        }
    }
    forms
}

/// The machine after `bytes`, or `None` if the emulator declined and changed nothing.
fn after(bytes: &[u8], before: &Cpu, ram: &Ram) -> Option<(Emulated, Cpu)> {
    let (mut cpu, memory) = (before.clone(), ram.bytes.borrow().clone());
    let outcome = emulate(&decode(bytes, cpu.rip, cpu.bitness()), &mut cpu, ram);
    assert!(outcome.is_some() || cpu == *before && *ram.bytes.borrow() == memory);
    Some((outcome?, cpu))
}

#[test]
fn privileged_instructions_run_in_ring_0() {
    let (ram, kernel) = (Ram::with(8, &[]), long_mode(0));
    assert_eq!(after(&[0xf4], &kernel, &ram), Some((Emulated::Halted, Cpu { rip: 1, ..kernel.clone() })));
    let (_, enabled) = after(&[0xfb], &kernel, &ram).unwrap();
    assert!(enabled.flag(flags::IF) && enabled.interrupt_shadow);
    assert!(!after(&[0xfb], &enabled, &ram).unwrap().1.interrupt_shadow);
    assert_eq!(after(&[0xfa], &enabled, &ram).unwrap().1, Cpu { rip: 2, ..kernel });
    assert!([0xf4, 0xfa, 0xfb].iter().all(|byte| after(&[*byte], &long_mode(3), &ram).is_none()));
}

#[test]
fn legacy_jumps_wrap_and_respect_the_limit() {
    let ram = Ram::with(8, &[]);
    let real_mode = |limit| Cpu { rip: 2, segments: [Segment { limit, ..Segment::default() }; 6], ..Cpu::default() };
    assert_eq!(after(&[0xeb, 0xf0], &real_mode(0xffff), &ram).unwrap().1.rip, 0xfff4);
    assert_eq!(after(&[0xeb, 0xf0], &real_mode(0xfff), &ram), None);
}

#[test]
fn declines_what_would_fault_trap_or_mark_a_page() {
    const OPEN: u64 = entry::PRESENT | entry::WRITABLE | entry::USER | entry::ACCESSED | entry::DIRTY;
    let (push, load) = ([0x50], [0x8b, 0x04, 0x24]);
    let runs = |rights: u64, rsp, rflags| {
        let ram = Ram::with(8, &[(0x1000, 0x2000 | OPEN), (0x2000, entry::LARGE | rights)]);
        let mut cpu = Cpu { cr0: cr0::PE | cr0::PG, cr3: 0x1000, cr4: cr4::PAE, rflags, ..long_mode(3) };
        cpu.set(Register::RSP, rsp);
        [&push[..], &load].map(|bytes| after(bytes, &cpu, &ram).is_some())
    };
    assert_eq!(runs(OPEN, 0x4800, 0), [true, true]);
    for lacking in [entry::WRITABLE, entry::DIRTY] {
        assert_eq!(runs(OPEN & !lacking, 0x4800, 0), [false, true]);
    }
    for lacking in [entry::PRESENT, entry::USER, entry::ACCESSED] {
        assert_eq!(runs(OPEN & !lacking, 0x4800, 0), [false, false]);
    }
    for (rsp, rflags) in [(0x4800, flags::TF), (0x4801, flags::AC), (1 << 60, 0)] {
        assert_eq!(runs(OPEN, rsp, rflags), [false, false]);
    }
}
