//! Types, graphs and stacks of kernels, modules and user programs.

use iced_x86::Register;

use super::{NEWEST, VERSIONS, addr, build, departures, load};
use crate::addr::VirtAddr;
use crate::expr::types::{self, Shape};
use crate::expr::{Expr, Piece, Storage};
use crate::symbols::tests::{Workshop, assert_refused};
use crate::symbols::{Operand, Program, Thunk};
use crate::x86::graph::Departure::{Return, TailCall, Unknown};
use crate::x86::paging::tests::{Ram, long_mode};
use crate::x86::{self, Cpu};

fn parameters(program: &Program, function: &str) -> Option<Vec<(String, Storage<Operand>)>> {
    let (signature, types) = (program.signature(addr(program, function))?, program.types()?);
    let parameters = signature.parameters.into_iter();
    Some(parameters.map(|it| (format!("{}: {}", it.name, types.name(it.ty)), it.storage)).collect())
}

fn home(register: Register) -> Storage<Operand> {
    Storage::Bits(Expr::Input(Operand::Register(x86::Register::General(register))))
}

/// The stack of a vCPU at `pc`, whose memory holds `words`. Its rsp is 0x100 and its rbp 0x200.
fn unwind(program: &Program, modules: &[&Program], pc: VirtAddr, words: &[(u64, u64)]) -> Vec<VirtAddr> {
    let (ram, mut cpu) = (Ram::with(8, words), Cpu { rip: pc.0, ..long_mode(0) });
    cpu.set(Register::RSP, 0x100);
    cpu.set(Register::RBP, 0x200);
    program.unwind_through(modules, &cpu, &ram, 16).frames.iter().map(|frame| frame.addr).collect()
}

#[test]
fn btf_gives_signatures_unless_they_are_in_doubt() {
    let program = load(&build(NEWEST));
    let expected =
        [("task: struct task *".into(), home(Register::RDI)), ("path: const char *".into(), home(Register::RSI))];
    assert_eq!(parameters(&program, "vfs_read").unwrap(), expected);
    assert_eq!(program.signature(addr(&program, "vfs_read")).unwrap().result.unwrap().1, home(Register::RAX));
    let homes = Vec::from_iter(parameters(&program, "wide").unwrap().into_iter().map(|(_, home)| home));
    let [c, d, e, f] = [Register::RDX, Register::RCX, Register::R8, Register::R9].map(home);
    let half = |bytes, register| Piece { bytes, storage: home(register) };
    let wide = Storage::Pieces(vec![half(0..8, Register::RDI), half(8..16, Register::RSI)]);
    assert_eq!(homes, [wide, c, d, e, f, Storage::Memory(home(Register::RSP).integer(8).plus(8))]);
    for doubtful in ["wide.isra.0", "twice", "vfs_read.cold", "vfs_write"] {
        assert_eq!(parameters(&program, doubtful), None, "{doubtful}");
    }
}

#[test]
fn btf_gives_layouts() {
    let program = load(&build(VERSIONS[0]));
    let offsets = ["state", "comm", "times.high", "flag", "nothing"].map(|path| program.member_offset("task", path));
    assert_eq!((offsets, program.struct_size("task")), ([Some(0), Some(8), Some(16), None, None], Some(32)));
    let (types, task) =
        (program.types().unwrap(), program.signature(addr(&program, "vfs_read")).unwrap().parameters[0].ty);
    let Shape::Pointer(Some(task)) = types.describe(task).shape else { panic!() };
    let members = types::members(types, task);
    let member = |name| members.iter().find(|member| member.name == name).unwrap();
    assert_eq!((member("flag").bit_offset, member("flag").bits), (192, Some(3)));
    assert_eq!((&*types.name(member("comm").ty), types.describe(member("comm").ty).size), ("char[16]", 16));
    assert!(matches!(types.describe(member("mode").ty).shape, Shape::Enum(_, names) if *names == [(-1, "OFF".into())]));
}

#[test]
fn graphs_follow_the_edges_that_the_kernel_patches_in() {
    for version in VERSIONS {
        let program = load(&build(version));
        let [read, write] = ["vfs_read", "vfs_write"].map(|name| addr(&program, name));
        assert_eq!(departures(&program, read), [Unknown, TailCall(write), Unknown, Return, Return, Return]);
        assert_eq!(departures(&program, write), [], "padding follows its last call");
        assert_eq!(departures(&program, addr(&program, "twice")), [Return], "its warning is no `ud2`");
        let serialising = program.graph(addr(&program, "wide"), &Default::default()).unwrap().blocks;
        assert!(serialising.values().map(|block| block.last().mnemonic()).eq([iced_x86::Mnemonic::Ret]));
        let blocks = program.graph(read, &Default::default()).unwrap().blocks;
        assert_eq!(blocks.values().filter(|block| block.successors.is_empty() && block.departure.is_none()).count(), 1);
        assert_eq!(program.thunk(addr(&program, "__x86_indirect_thunk_r11")), Some(Thunk::Through(Register::R11)));
    }
}

#[test]
fn orc_leads_through_interrupts_and_ends_at_user_mode() {
    for version in VERSIONS {
        let program = load(&build(version));
        let at = |name, offset| addr(&program, name) + offset;
        let in_stub = at("asm_interrupt", 6);
        let stack = [at("vfs_read.cold", 0), at("on_irq_stack", 3), in_stub, at("vfs_write", 4), in_stub];
        #[rustfmt::skip]
        let mut words = vec![
            (0x120, stack[1].0), (0x128, 0x400),                            // 40 bytes, then the old stack
            (0x410, stack[2].0),                                            // 24 bytes there, then pt_regs
            (0x438, 0x600), (0x498, stack[3].0), (0x4a0, 0x10), (0x4b0, 0x580), // its rbp, rip, cs and rsp
            (0x608, stack[4].0),                                            // above rbp, then pt_regs again
            (0x690, at("wide", 0).0), (0x698, 0x33),                        // its rip, and the cs of user mode
        ];
        assert_eq!(unwind(&program, &[], stack[0], &words), stack);
        words.extend([(0x698, 0x10), (0x6a8, 0x800), (0x800, at("startup_64", 5).0), (0x808, stack[1].0)]);
        assert_eq!(unwind(&program, &[], stack[0], &words)[5..], [at("wide", 0), at("startup_64", 5)]);
        let pushed = [(0x100, at("wide", 0).0), (0x108, 0x10), (0x118, 0x800)];
        assert_eq!(unwind(&program, &[], at("asm_interrupt", 0), &pushed), [at("asm_interrupt", 0), at("wide", 0)]);
    }
}

#[test]
fn a_module_is_linked_where_the_kernel_puts_it() {
    const TEXT: VirtAddr = VirtAddr(0xffff_ffff_c000_5000);
    const INIT: VirtAddr = VirtAddr(0xffff_ffff_c000_1000);
    for version in VERSIONS {
        let shop = build(version);
        let (kernel, module) = (load(&shop), Program::load_module(&shop.path("module.ko")).unwrap());
        let placed = module.place(&kernel, |name| {
            [TEXT, INIT].into_iter().zip([".text", ".init.text"]).find(|it| it.1 == name).map(|it| it.0)
        });
        let (placed, anywhere) = (placed.unwrap(), module.place_anywhere(&kernel).unwrap());
        assert_eq!([addr(&placed, "transmit"), addr(&placed, "start")], [TEXT + 16, INIT + 16]);
        assert!(placed.named("table").is_empty());
        let pointers = [addr(&anywhere, "start"), addr(&kernel, "linux_banner")].map(|addr| addr.0.to_le_bytes());
        assert_eq!(anywhere.code(addr(&anywhere, "table")), pointers.concat());
        for program in [&placed, &anywhere] {
            let [start, transmit] = ["start", "transmit"].map(|name| addr(program, name));
            let read = addr(&kernel, "vfs_read");
            assert_eq!(departures(program, transmit), [Unknown, TailCall(addr(&kernel, "vfs_write")), Return]);
            assert_eq!(departures(program, start), [TailCall(transmit)]);
            assert_eq!(departures(program, read), departures(&kernel, read));
            assert_eq!(parameters(program, "transmit").unwrap(), [("card: struct card *".into(), home(Register::RDI))]);
            assert_eq!(program.member_offset("card", "owner.comm"), Some(16));
            let stack = [read, start + 6, addr(&kernel, "startup_64") + 5];
            let words = [(0x100, stack[1].0), (0x110, stack[2].0)];
            assert_eq!(unwind(&kernel, &[program], read, &words), stack);
            assert_eq!(unwind(program, &[], read, &words), stack);
            assert_eq!(unwind(&kernel, &[], read, &words), stack[..2]);
        }
    }
}

#[test]
fn modules_may_be_compressed_but_must_fit_the_kernel() {
    let shop = build(NEWEST);
    shop.run("gzip -k module.ko && xz -k module.ko && zstd module.ko && sed s/6.0-test/6.1-test/ module.ko > other.ko");
    for file in ["module.ko.gz", "module.ko.xz", "module.ko.zst"] {
        assert_eq!(Program::load_module(&shop.path(file)).unwrap().name, "my_driver");
    }
    assert_refused(Program::load_module(&shop.path("kernel.o")), &["kernel.o", "not a Linux module"]);
    let other = Program::load_module(&shop.path("other.ko")).unwrap();
    assert_refused(other.place_anywhere(&load(&shop)), &["other.ko", "6.1-test", "6.0-test"]);
}

#[test]
fn user_programs_keep_their_link_addresses_and_file_offsets() {
    let shop = Workshop::new();
    shop.write(
        "user.c",
        "struct job { long id; struct { int size; }; }; int work(struct job *job) { return job->size; } int main() {}",
    );
    for flags in ["-pie -fPIE", "-no-pie", "-static", "-static-pie", "-shared -fPIC"] {
        shop.run(&format!("gcc -g -O1 {flags} user.c -o guest"));
        let (program, work) = (Program::load_user(&shop.path("guest")).unwrap(), shop.nm("work"));
        assert_eq!((addr(&program, "work"), departures(&program, work)), (work, vec![Return]));
        let offset = program.file_offset(work).unwrap();
        assert!(
            shop.run("objdump -F --disassemble=work guest").contains(&format!("<work> (File Offset: {offset:#x})"))
        );
        assert_eq!(program.member_offset("job", "size"), Some(8));
    }
    assert_refused(Program::load_user(&shop.path("user.c")), &["user.c", "not an ELF"]);
}
