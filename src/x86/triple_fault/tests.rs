//! Machines laid out by hand from the Intel SDM, volume 3, chapters 3 and 6.

use iced_x86::Register;

use super::*;
use crate::addr::{PhysAddr, VirtAddr};
use crate::x86::paging::tests::Ram;
use crate::x86::{Bitness, Segment, Table, cr0, cr4, efer};

const GDT: u64 = 0x6000;
const TSS: u64 = 0x6800;
const IDT: u64 = 0x7000;
const CODE: u64 = 0x8000;
const STACK: u64 = 0xa000;
/// Nothing from here on is mapped.
const HOLE: u64 = 0xc000;
const UD2: &[u8] = &[0x0f, 0x0b];

/// It has paging, and a present gate for each vector below 64.
struct Machine {
    cpu: Cpu,
    ram: Ram,
}

impl Machine {
    fn new(bitness: Bitness, code: &[u8]) -> Self {
        let is_long = bitness == Bitness::Bits64;
        let kernel_code = if is_long { 0x00af_9b00_0000_ffff } else { 0x00cf_9b00_0000_ffff };
        let data = 0x00cf_9300_0000_ffff;
        let mut cpu = Cpu {
            rip: CODE,
            segments: [Segment::from_descriptor(0x10, data); 6],
            cr0: cr0::PE | cr0::PG | cr0::WP,
            cr3: if is_long { 0x1000 } else { 0x3000 },
            cr4: if is_long { cr4::PAE } else { 0 },
            efer: if is_long { efer::LME | efer::LMA } else { 0 },
            gdt: Table { base: VirtAddr(GDT), limit: 0x17 },
            idt: Table { base: VirtAddr(IDT), limit: 64 * 2 * bitness.word() as u32 - 1 },
            task: Table { base: VirtAddr(TSS), limit: 0x67 },
            ..Cpu::default()
        };
        cpu.set_segment(Register::CS, Segment::from_descriptor(8, kernel_code));
        cpu.set(Register::RSP, STACK);
        let tables = [(0x1000, 0x2007), (0x2000, 0x3007), (0x3000, 0x4007)];
        let pages = (0..HOLE >> 12).map(|page| (0x4000 + page * bitness.word() as u64, page << 12 | 7));
        let machine = Self { cpu, ram: Ram::with(4, &Vec::from_iter(pages.chain(tables))) };
        machine.put(GDT + 8, kernel_code);
        machine.put(GDT + 16, data);
        (0..64).for_each(|vector| machine.set_gate(vector, 0x8e00, 8));
        machine.ram.write(PhysAddr(CODE), code);
        machine
    }

    fn put(&self, addr: u64, bits: u64) {
        assert!(self.ram.write(PhysAddr(addr), &bits.to_le_bytes()));
    }

    fn set_gate(&self, vector: u64, attributes: u64, selector: u64) {
        self.put(IDT + vector * 2 * self.cpu.bitness().word() as u64, attributes << 32 | selector << 16 | 0x9000);
    }

    fn without_idt(mut self) -> Self {
        self.cpu.idt.limit = 0;
        self
    }

    fn in_ring_3(mut self) -> Self {
        self.cpu.segments.iter_mut().for_each(|segment| segment.attributes |= 0x60);
        self
    }

    fn with(mut self, register: Register, value: u64) -> Self {
        self.cpu.set(register, value);
        self
    }

    fn chain(&self) -> Chain {
        Chain::of(&self.cpu, &self.ram, None)
    }

    /// Each delivery as `tried>raised`.
    fn outline(&self) -> String {
        let step = |(tried, raised): &(Exception, Exception)| format!("{}>{}", tried.mnemonic(), raised.mnemonic());
        Vec::from_iter(self.chain().failures.iter().map(step)).join(" ")
    }

    #[track_caller]
    fn assert(&self, outline: &str, first_reason: &str) {
        assert_eq!(self.outline(), outline);
        let sentences = self.chain().failures();
        assert!(sentences[0].contains(first_reason), "{sentences:#?}");
    }
}

const BOTH: [Bitness; 2] = [Bitness::Bits32, Bitness::Bits64];

#[test]
fn the_first_exception_comes_from_the_instruction() {
    let table: [(&[u8], &str); 12] = [
        (UD2, "invalid opcode (#UD): the instruction is `ud2`"),
        (&[0xff, 0xff], "invalid opcode (#UD): the bytes there are no instruction"),
        (&[0x0f, 0x57, 0xc0], "(#UD): `xorps xmm0, xmm0` needs SSE"),
        (&[0xf7, 0xf1], "divide error (#DE): `div ecx` divides by zero"),
        (&[0xcd, 0x0e], "interrupt 0xe: the instruction is `int 0xe`"),
        (&[0x8b, 0x03], "page fault (#PF): reading 0xc000, which is not mapped"), // mov eax, [rbx]
        (&[0x89, 0x43, 0xfe], "page fault (#PF): writing 0xc000, which is not mapped"), // mov [rbx-2], eax
        (&[0x8e, 0xdb], "(#GP): selector 0xc000 lies past the GDT's limit of 0x17"), // mov ds, ebx
        (&[0x8e, 0xd2], "(#GP): selector 0x8 names no stack segment"),            // mov ss, edx
        (&[0xf3, 0xaa], "unknown"),                                               // rep stosb, 0 times
        (&[0x8d, 0x03], "unknown"),                                               // lea eax, [rbx]
        (&[0x0f, 0x30], "unknown"),                                               // wrmsr
    ];
    for (bitness, (code, expected)) in BOTH.into_iter().flat_map(|bitness| table.map(|row| (bitness, row))) {
        let machine = Machine::new(bitness, code).without_idt();
        let machine = machine.with(Register::RBX, HOLE).with(Register::RDI, HOLE).with(Register::RDX, 8);
        assert!(machine.chain().beginning().contains(expected), "{bitness:?}: {}", machine.chain().beginning());
    }
}

#[test]
fn rights_and_the_form_of_an_address_count() {
    let begins = |machine: Machine, expected: &str| {
        let beginning = machine.without_idt().chain().beginning();
        assert!(beginning.contains(expected), "{beginning}");
    };
    begins(
        Machine::new(Bitness::Bits64, &[0x50]).with(Register::RSP, 1 << 60),
        "(#SS): writing 0xffffffffffffff8, which is not canonical",
    );
    begins(Machine::new(Bitness::Bits32, &[0xf4]).in_ring_3(), "(#GP): `hlt` is not allowed in ring 3");
    begins(Machine::new(Bitness::Bits32, &[0xea, 0, 0, 0, 0, 0x10, 0]), "(#GP): selector 0x10 names no code segment");
    let read_only = Machine::new(Bitness::Bits64, &[0x50]);
    read_only.put(0x4000 + 9 * 8, 0x9001);
    begins(read_only, "(#PF): writing 0x9ff8, which its page forbids");
    // Only the first byte of a `mov` is mapped.
    let mut cut = Machine::new(Bitness::Bits64, &[]);
    cut.cpu.rip = HOLE - 1;
    cut.ram.write(PhysAddr(HOLE - 1), &[0xb8]);
    begins(cut, "(#PF): executing 0xc000, which is not mapped");
}

#[test]
fn exceptions_escalate_by_their_classes() {
    for bitness in BOTH {
        let machine = |code| Machine::new(bitness, code).with(Register::RBX, HOLE);
        machine(UD2).without_idt().assert("#UD>#GP #GP>#GP #DF>#GP", "there is no IDT");
        machine(&[0x8b, 0x03]).without_idt().assert("#PF>#GP #DF>#GP", "and so a double fault");
        machine(&[0xcd, 0x0e]).without_idt().assert("interrupt 0xe>#GP #GP>#GP #DF>#GP", "no IDT");
        let stack = format!("the stack at {:#x}, which is not mapped", 0xe000 - bitness.word());
        machine(&[0xf7, 0xf1]).with(Register::RSP, 0xe000).assert("#DE>#PF #PF>#PF #DF>#PF", &stack);
    }
}

#[test]
fn each_flaw_of_a_gate_is_named() {
    let table = [
        (0x0e00, 8, "#UD>#NP #NP>#NP #DF>#NP", "is not present"),
        (0x8100, 8, "#UD>#GP #GP>#GP #DF>#GP", "has the invalid type 0x1"),
        (0x8e00, 0, "#UD>#GP #GP>#GP #DF>#GP", "in its gate, the selector is null"),
        (0x8e00, 0x10, "#UD>#GP #GP>#GP #DF>#GP", "code segment"),
        (0x8e00, 0x18, "#UD>#GP #GP>#GP #DF>#GP", "selector 0x18 lies past the GDT's limit"),
    ];
    for bitness in BOTH {
        for (attributes, selector, outline, reason) in table {
            let machine = Machine::new(bitness, UD2);
            (0..64).for_each(|vector| machine.set_gate(vector, attributes, selector));
            machine.assert(outline, reason);
        }
        let mut machine = Machine::new(bitness, UD2);
        machine.cpu.idt.base = VirtAddr(HOLE);
        machine.assert("#UD>#PF #PF>#PF #DF>#PF", "which is not mapped");
    }
}

#[test]
fn a_change_of_ring_takes_its_stack_from_the_tss() {
    let machine = Machine::new(Bitness::Bits32, UD2).in_ring_3();
    machine.assert("#UD>#TS #TS>#TS #DF>#TS", "for the stack in the TSS, the selector is null");
    machine.put(TSS + 4, 0x10 << 32 | 0xe000);
    machine.assert("#UD>#PF #PF>#PF #DF>#PF", "0xdffc, which is not mapped");
    let machine = Machine::new(Bitness::Bits64, UD2).in_ring_3();
    machine.put(TSS + 4, 0xe008);
    machine.assert("#UD>#PF #PF>#PF #DF>#PF", "0xdff8, which is not mapped");
}

#[test]
fn what_would_have_reached_a_handler_is_not_blamed() {
    let machine = Machine::new(Bitness::Bits64, UD2).with(Register::RSP, 0xe000);
    // The double fault gets the second interrupt stack.
    machine.set_gate(8, 0x8e02, 8);
    machine.put(TSS + 0x2c, 0xf000);
    assert!(machine.chain().failures()[2].contains("0xeff8, which is not mapped"));
    machine.put(TSS + 0x2c, STACK);
    assert_eq!((machine.chain().first, machine.outline()), (None, String::new()));
}

#[test]
fn an_interrupt_is_blamed_only_if_the_instruction_cannot_be() {
    let first = |code, rflags| {
        let machine = Machine::new(Bitness::Bits32, code).without_idt();
        Chain::of(&Cpu { rflags, ..machine.cpu }, &machine.ram, Some(0x20)).first.map(|first| first.vector)
    };
    let (nop, wrmsr) = (&[0x90][..], &[0x0f, 0x30][..]);
    assert_eq!([first(nop, flags::IF), first(UD2, flags::IF)], [Some(0x20), Some(6)]);
    assert_eq!([first(nop, 0), first(wrmsr, flags::IF)], [None; 2]);
}

#[test]
fn real_mode_has_a_limit_and_a_stack_too() {
    let mut machine = Machine::new(Bitness::Bits32, &[0xcd, 0x10]).with(Register::RSP, 1);
    machine.cpu.segments = [Segment { limit: 0xffff, attributes: 0x93, ..Segment::default() }; 6];
    machine.cpu.cr0 = 0;
    machine.assert("interrupt 0x10>#SS #SS>#SS #DF>#SS", "offset 0xffff, which is outside the stack segment");
    machine.without_idt().assert("interrupt 0x10>#GP #GP>#GP #DF>#GP", "there is no IDT");
}

#[test]
fn new_page_tables_can_strand_the_next_instruction() {
    let loading = |root| {
        let machine = Machine::new(Bitness::Bits64, &[0x0f, 0x22, 0xd8]).with(Register::RAX, root); // mov cr3, rax
        stranded(&machine.cpu, &machine.ram).map(|after| (after.rip, after.cr3))
    };
    assert_eq!([loading(0x1000), loading(0x5000)], [None, Some((CODE + 3, 0x5000))]);
}

#[test]
fn any_machine_gives_a_short_chain() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let code = rng.u128(..).to_le_bytes();
        let mut machine = Machine::new(rng.choice(BOTH).unwrap(), &code);
        let mut number = || rng.u64(..) >> rng.choice([0, 32, 48]).unwrap();
        machine.cpu.general = std::array::from_fn(|_| number());
        (machine.cpu.task.base.0, machine.cpu.idt.base.0) = (number(), if number() % 2 == 0 { IDT } else { number() });
        (0..8).for_each(|_| machine.put(GDT + number() % 0x1400, number()));
        machine.cpu.segments[number() as usize % 6] = Segment::from_descriptor(8, number());
        stranded(&machine.cpu, &machine.ram);
        assert!(machine.chain().failures().len() <= 4);
    }
}
