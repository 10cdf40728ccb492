//! The emulator against this CPU, and against the manuals for what a process cannot run.

mod native;

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use iced_x86::{Decoder, DecoderOptions, RflagsBits};

use self::native::{CODE_32, CODE_SIZE, DATA, DATA_SIZE, Native, PAD_SIZE};
use super::*;
use crate::x86::paging::entry;
use crate::x86::paging::tests::{Ram, long_mode};
use crate::x86::{Segment, cr0, decode, disassemble, efer};

const CASES: usize = 300_000;

fn operand(rng: &mut Rng) -> u64 {
    let top = 1u64 << rng.choice([7, 15, 31, 63]).unwrap();
    let edges =
        [0, 1, u64::MAX, top, top - 1, top.wrapping_neg(), (top - 1) << 1 | 1, rng.u64(..70), rng.u64(..), rng.u64(..)];
    rng.choice(edges).unwrap()
}

/// Any prefixes and operands, around any opcode of the first two maps or the start of one of `forms`.
fn random_bytes(rng: &mut Rng, forms: &[Vec<u8>], bitness: Bitness) -> Vec<u8> {
    const PREFIXES: [u8; 9] = [0x66, 0x67, 0x67, 0xf2, 0xf3, 0xf0, 0x2e, 0x3e, 0x64];
    let mut bytes = Vec::from_iter((0..rng.choice([0, 0, 0, 1, 1, 2]).unwrap()).map(|_| rng.choice(PREFIXES).unwrap()));
    bytes.extend((bitness == Bitness::Bits64 && rng.bool()).then(|| rng.u8(0x40..0x50)));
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

fn is_direct_branch(instruction: &Instruction) -> bool {
    matches!(instruction.op0_kind(), OpKind::NearBranch32 | OpKind::NearBranch64)
}

fn has_memory_operand(instruction: &Instruction) -> bool {
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
}

/// 32-bit code in `ring`, with flat segments and paging off.
fn protected_mode(ring: u16) -> Cpu {
    let flat = |selector: u8, kind: u16| Segment {
        selector: selector.into(),
        base: 0,
        limit: u32::MAX,
        attributes: 0xc090 | ring << 5 | kind,
    };
    let mut cpu = Cpu { cr0: cr0::PE, rflags: flags::FIXED, segments: [flat(DATA, 3); 6], ..Cpu::default() };
    cpu.set_segment(Register::CS, flat(CODE_32, 11));
    cpu
}

/// An instruction and a machine, steered so that it mostly stays within `native`'s code and data.
fn random_case(rng: &mut Rng, forms: &[Vec<u8>], native: &Native, bitness: Bitness) -> Option<(Vec<u8>, Cpu, Ram)> {
    let (mut bytes, rip) = (random_bytes(rng, forms, bitness), native.code + CODE_SIZE as u64 / 2);
    let mut decoder = Decoder::with_ip(bitness as u32, &bytes, rip, DecoderOptions::NONE);
    let instruction = decoder.decode();
    let constants = decoder.get_constant_offsets(&instruction);
    classify(&instruction, bitness)?;
    bytes.truncate(instruction.len());

    let rflags = rng.u64(..) & (flags::ARITHMETIC | flags::DF) | flags::FIXED | flags::IF;
    let mode = if bitness == Bitness::Bits64 { long_mode(3) } else { Cpu { efer: efer::LMA, ..protected_mode(3) } };
    let mut cpu = Cpu { general: [(); 16].map(|()| operand(rng)), rip, rflags, ..mode };
    cpu.set_segment(Register::FS, Segment { base: native.fs_base, ..Segment::default() });
    cpu.set_segment(Register::GS, Segment::default());
    let mut data = [0; DATA_SIZE];
    let target = native.code + rng.u64(..CODE_SIZE as u64 - PAD_SIZE);
    let is_branch = instruction.flow_control() != FlowControl::Next;
    for word in data.chunks_mut(bitness.word()) {
        word.copy_from_slice(&if is_branch { target } else { operand(rng) }.to_le_bytes()[..bitness.word()]);
    }
    let mut place = || native.data + (rng.u64(..DATA_SIZE as u64) & if is_branch || rng.bool() { !7 } else { !0 });
    if is_branch && instruction.op0_register().is_gpr() {
        cpu.set(instruction.op0_register(), target);
    } else if is_direct_branch(&instruction) && constants.immediate_size() == 4 {
        bytes[constants.immediate_offset()..]
            .copy_from_slice(&target.wrapping_sub(instruction.next_ip()).to_le_bytes()[..4]);
    }
    if instruction.is_stack_instruction() {
        cpu.set(if instruction.mnemonic() == Mnemonic::Leave { Register::RBP } else { Register::RSP }, place());
    }
    if instruction.is_string_instruction() {
        [Register::RSI, Register::RDI].into_iter().for_each(|pointer| cpu.set(pointer, place()));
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
    cpu.general = cpu.general.map(|value| value & bitness.mask());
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
fn agrees_with_this_cpu_in_64_bit_code() {
    compare_with_this_cpu(Bitness::Bits64);
}

#[test]
fn agrees_with_this_cpu_in_32_bit_code() {
    compare_with_this_cpu(Bitness::Bits32);
}

fn compare_with_this_cpu(bitness: Bitness) {
    let (mut rng, native) = (Rng::with_seed(1), Native::new());
    let (forms, starts): (Vec<_>, Vec<_>) = accepted_forms(bitness).into_iter().unzip();
    let mut compared = BTreeMap::new();
    for (bytes, before, data) in
        std::iter::repeat_with(|| random_case(&mut rng, &starts, &native, bitness)).flatten().take(CASES)
    {
        let instruction = decode(&bytes, before.rip, bitness);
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
        let target = if is_direct_branch(&instruction) { instruction.near_branch_target() } else { emulated.rip };
        let is_outside = || target.wrapping_sub(native.code) >= CODE_SIZE as u64 - PAD_SIZE;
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
fn accepted_forms(bitness: Bitness) -> BTreeMap<(Code, bool), Vec<u8>> {
    let mut forms = BTreeMap::new();
    for prefix in [&[][..], &[0x66], &[0x48], &[0x41], &[0xf3]] {
        for (escape, opcode) in
            [&[][..], &[0x0f]].into_iter().flat_map(|escape| (0..=255).map(move |opcode| (escape, opcode)))
        {
            for modrm in (0..0x40).step_by(8).chain(0xc0..=0xff) {
                let start = [prefix, escape, &[opcode, modrm]].concat();
                let instruction = decode(&[&start[..], &[0; 12]].concat(), 0, bitness);
                if is_emulated(&instruction, bitness) {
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

/// Whether `cpu` gets to write and to read the 4 bytes at `offset` in es.
fn reaches(cpu: &Cpu, ram: &Ram, offset: u32) -> [bool; 2] {
    // mov es:[offset], eax and mov eax, es:[offset]
    [0xa3, 0xa1].map(|opcode| after(&[&[0x26, opcode][..], &offset.to_le_bytes()].concat(), cpu, ram).is_some())
}

#[test]
fn a_segment_has_its_limit_and_its_rights() {
    let through = |selector, attributes, offset| {
        let mut cpu = protected_mode(0);
        cpu.set_segment(Register::ES, Segment { selector, base: 0x1000, limit: 0xff, attributes });
        reaches(&cpu, &Ram::with(4, &[]), offset)
    };
    let (data, read_only, expand_down, code, execute_only, absent) = (0x4093, 0x4091, 0x4097, 0x409b, 0x4099, 0x4013);
    assert_eq!([through(8, data, 0xfc), through(8, data, 0xfd)], [[true; 2], [false; 2]]);
    assert_eq!([through(8, expand_down, 0x100), through(8, expand_down, 0xff)], [[true; 2], [false; 2]]);
    assert_eq!([through(8, read_only, 0), through(8, code, 0)], [[false, true]; 2]);
    assert_eq!([through(8, execute_only, 0), through(8, absent, 0), through(3, data, 0)], [[false; 2]; 3]);
}

#[test]
fn a_stack_has_its_base_and_its_width_and_wraps() {
    let (call, ret) = ([0xe8, 0x10, 0, 0, 0], [0xc3]);
    // The base and attributes of ss, esp before and after the call, and where the return address goes.
    for (base, attributes, esp, pushed, slot) in [
        (0x2000, 0xc093, 0x100, 0xfc, 0x20fc),
        (0x2000, 0xc093, 0, 0xffff_fffc, 0x1ffc),
        (0, 0x0093, 0x1234_0000, 0x1234_fffc, 0xfffc),
    ] {
        let (mut cpu, ram) = (Cpu { rip: 0x500, ..protected_mode(0) }, Ram::with(4, &[]));
        cpu.set_segment(Register::SS, Segment { selector: 16, base, limit: u32::MAX, attributes });
        cpu.set(Register::RSP, esp);
        let (_, called) = after(&call, &cpu, &ram).unwrap();
        assert_eq!((called.rip, called.get(Register::RSP)), (0x515, pushed));
        assert_eq!(ram.bytes.borrow()[slot..][..4], [5, 5, 0, 0]);
        assert_eq!(after(&ret, &called, &ram).unwrap().1, Cpu { rip: 0x505, ..cpu });
    }
}

#[test]
fn code_in_32_bits_wraps_and_respects_the_limit() {
    let (ram, mut cpu) = (Ram::with(4, &[(0, 0x1000)]), protected_mode(0));
    assert_eq!(after(&[0xeb, 0xf0], &cpu, &ram).unwrap().1.rip, 0xffff_fff2);
    cpu.set_segment(Register::CS, Segment { limit: 0xfff, ..cpu.segment(Register::CS) });
    assert_eq!(after(&[0xc3], &cpu, &ram), None);
    let moves_at = |rip| after(&[0x89, 0xc3], &Cpu { rip, ..cpu.clone() }, &ram).is_some();
    assert_eq!([moves_at(0xffe), moves_at(0xfff)], [true, false]);
}

#[test]
fn legacy_paging_has_its_rights_marks_and_reserved_bits() {
    const OPEN: u64 = entry::PRESENT | entry::WRITABLE | entry::ACCESSED | entry::DIRTY;
    let paged = |cr4| Cpu { cr0: cr0::PE | cr0::PG | cr0::WP, cr3: 0x1000, cr4, ..protected_mode(0) };
    let two_levels =
        |bits: u64| reaches(&paged(0), &Ram::with(4, &[(0x1c00, 0x2000 | OPEN), (0x2000, 0x5000 | bits)]), 0xc000_0000);
    let large = |bits: u64| reaches(&paged(cr4::PSE), &Ram::with(4, &[(0x1c00, entry::LARGE | bits)]), 0xc000_5000);
    let pae = |bits: u64| {
        let ram = Ram::with(8, &[(0x1018, 0x2001), (0x2000, 0x3000 | OPEN), (0x3000, 0x5000 | bits)]);
        reaches(&paged(cr4::PAE), &ram, 0xc000_0000)
    };
    for mode in [&two_levels as &dyn Fn(u64) -> _, &large, &pae] {
        assert_eq!(mode(OPEN), [true; 2]);
        assert_eq!([mode(OPEN & !entry::WRITABLE), mode(OPEN & !entry::DIRTY)], [[false, true]; 2]);
        assert_eq!([mode(OPEN & !entry::PRESENT), mode(OPEN & !entry::ACCESSED)], [[false; 2]; 2]);
    }
    assert_eq!([large(OPEN | 1 << 21), pae(OPEN | 1 << 52)], [[false; 2]; 2]);
}
