//! Arguments, results and stacks, against what a program really does.

use iced_x86::Register as Iced;

use super::Workshop;
use super::stepper::Stepper;
use crate::addr::{PhysAddr, VirtAddr};
use crate::expr::types::{Shape, TypeId, Types};
use crate::expr::{Binding, Expr, Storage};
use crate::symbols::{Operand, Program};
use crate::value::Value;
use crate::x86::paging::{self, tests::Ram};
use crate::x86::{Cpu, Register, Segment, cr0};

/// The number in `storage`, or in its first member.
fn value(program: &Program, process: &Stepper, mut ty: TypeId, storage: Storage<Operand>) -> Option<f64> {
    if let Shape::Record(members) = program.describe(ty).shape {
        ty = members[0].ty;
    }
    match (Binding { storage, ty: Some(ty) }).value(Some(program)).evaluate(process).ok()? {
        Value::Float(number) => Some(number),
        Value::Vector(bits) => Some(bits as f64),
        other => Some(other.as_u64().unwrap() as f64),
    }
}

/// Steps through the program and checks the stack at every instruction. Returns how many values it found right.
fn follow(shop: &Workshop, program: &Program, build: &str) -> usize {
    let listing = shop.objdump();
    let mut process = Stepper::start(&shop.path("guest"));
    let (mut calls, mut right) = (Vec::new(), 0);
    let mut check = |process: &Stepper, what: String, ty, home: Storage<_>, expected: f64, may_lack: bool| {
        match value(program, process, ty, home.clone()) {
            Some(found) => assert_eq!(found, expected, "{build}: {what} in {home:?}"),
            None => return assert!(may_lack, "{build}: {what} is unavailable"),
        }
        right += 1;
    };
    loop {
        let (cpu, pc) = (process.cpu(), process.cpu().pc());
        let label = program.label(pc).unwrap();
        let stack = Vec::from_iter([pc].into_iter().chain(calls.iter().rev().copied()));
        assert_eq!(program.unwind(&cpu, &process, 64), stack, "{build}: at {label}");
        for parameter in program.signature(pc).into_iter().flat_map(|signature| signature.parameters) {
            let Some((mark @ ("u" | "v"), digits)) = parameter.name.split_at_checked(1) else { continue };
            let Ok(number) = digits.parse() else { continue };
            let what = format!("{} of {label}", parameter.name);
            check(&process, what, parameter.ty, parameter.storage, number, mark == "u");
        }
        if !process.step() {
            return right;
        } else if listing[&pc].starts_with("call") {
            calls.push(VirtAddr(paging::read_int(&cpu, &process, process.cpu().stack_top(), 8).unwrap()));
        } else if listing[&pc].starts_with("ret") {
            calls.pop();
            let function = program.containing(pc).filter(|function| !function.name.starts_with("core::"));
            if let Some((ty, home)) = function.and_then(|function| program.signature(function.addr)?.result) {
                check(&process, format!("the result of {label}"), ty, home, 77.0, label.contains("u_"));
            }
        }
    }
}

#[test]
fn c_at_every_level() {
    let shop = Workshop::new();
    for build in [
        "-O0",
        "-O0 -gdwarf-4 -fcf-protection",
        "-Og",
        "-O2",
        "-Os -gdwarf-4",
        "-O3 -fno-omit-frame-pointer",
        "-O2 -fno-asynchronous-unwind-tables -gz",
    ] {
        let program = shop.gcc(&format!("-g {build} calls.c"));
        assert!(follow(&shop, &program, build) >= 60, "{build}");
    }
}

#[test]
fn frame_pointers_stand_in_for_call_frame_information() {
    let shop = Workshop::new();
    for build in ["-O0", "-O0 -fcf-protection", "-O2 -fno-omit-frame-pointer"] {
        let program = shop.gcc(&format!("-fno-asynchronous-unwind-tables {build} calls.c"));
        assert!(!shop.run("readelf -S guest").contains("_frame"));
        follow(&shop, &program, build);
    }
}

#[test]
fn cpp_classes() {
    let shop = Workshop::new();
    for build in ["-O0", "-O2"] {
        let program = shop.gcc(&format!("-g -fno-exceptions {build} classes.cc"));
        assert_eq!(follow(&shop, &program, build), 12, "{build}");
    }
}

#[test]
fn rust_scalars() {
    let shop = Workshop::new();
    for level in [0, 2] {
        assert!(follow(&shop, &shop.rustc(level), &format!("opt-level {level}")) >= 12);
    }
}

#[test]
fn cdecl_arguments_lie_on_the_stack() {
    let shop = Workshop::new();
    shop.write(
        "cdecl.c",
        "struct big { int a[3]; };
        struct big _start(char a, long long b, struct big c, int d) { return c; }
        __attribute__((regparm(2))) int quick(int a, int b, int c) { return a * b * c; }",
    );
    for level in ["-O0", "-O2"] {
        let program = shop.gcc(&format!("-m32 -fno-pie -g {level} cdecl.c {}", crate::image::tests::multiboot(&shop)));
        let homes = |name| {
            Vec::from_iter(program.signature(shop.nm(name)).unwrap().parameters.into_iter().map(|found| found.storage))
        };
        let [eax, edx, esp] =
            [Iced::RAX, Iced::RDX, Iced::RSP].map(|it| Expr::Input(Operand::Register(Register::General(it))));
        let on_stack = |offset| Storage::Memory(esp.clone().plus(offset));
        assert_eq!(homes("_start"), [8, 12, 20, 32].map(on_stack), "{level}");
        assert_eq!(homes("quick"), [Storage::Bits(eax), Storage::Bits(edx), on_stack(4)], "{level}");
    }
}

#[test]
fn a_32_bit_frame_chain_ends_at_a_cycle() {
    let shop = Workshop::new();
    #[rustfmt::skip]
    shop.write("guest", [
        0xe8, 1, 0, 0, 0, 0xf4, // 1000: call 1006; hlt
        0x55,                   // 1006: push ebp
        0x89, 0xe5,             // 1007: mov ebp, esp
        0x90,                   // 1009: nop
        0x5d,                   // 100a: pop ebp
        0xc3,                   // 100b: ret
    ]);
    let guest =
        crate::Guest { flat: Some(crate::CpuMode::Protected), load_address: Some(PhysAddr(0x1000)), ..shop.guest() };
    let program = Program::load(&guest).unwrap();
    let ram = Ram::with(4, &[(0x7f8, 0x900), (0x7fc, 0x1005), (0x900, 0x900), (0x904, 0x1005)]);
    for (rip, esp, ebp) in [
        (0x1006, 0x7fc, 0x900),
        (0x1007, 0x7f8, 0x900),
        (0x1009, 0x7f8, 0x7f8),
        (0x100a, 0x7f8, 0x7f8),
        (0x100b, 0x7fc, 0x900),
    ] {
        let flat = Segment::from_descriptor(8, 0x00cf_9b00_0000_ffff);
        let mut cpu = Cpu { rip, cr0: cr0::PE, segments: [flat; 6], ..Cpu::default() };
        cpu.set(Iced::ESP, esp);
        cpu.set(Iced::EBP, ebp);
        assert_eq!(program.unwind(&cpu, &ram, 64), [rip, 0x1005, 0x1005].map(VirtAddr));
        assert_eq!(program.unwind(&cpu, &ram, 2).len(), 2);
    }
}
