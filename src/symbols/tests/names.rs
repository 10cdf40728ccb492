use super::{Workshop, assert_refused, hex, sites};
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{CpuMode, Guest};
use crate::symbols::{Program, SymbolKind};
use crate::x86::Bitness;

fn with_symbols(shop: &Workshop, name: &str, symbols_offset: u64) -> crate::Result<Program> {
    Program::load(&Guest { symbols: Some(shop.path(name)), symbols_offset, ..shop.guest() })
}

#[test]
fn agrees_with_nm() {
    let shop = Workshop::new();
    let program = shop.gcc("-O2 lines.c -Wl,--defsym=answer=42");
    for line in shop.run("nm -S guest").lines() {
        let fields = Vec::from_iter(line.split(' '));
        let [symbol] = program.named(fields[fields.len() - 1])[..] else { panic!("{line}") };
        assert_eq!(symbol.addr.0, hex(line));
        if let [_, size, letter, name] = fields[..] {
            assert_eq!((symbol.size, symbol.kind == SymbolKind::Function), (hex(size), letter == "T"));
            assert_eq!(program.label(symbol.addr + 1).unwrap(), format!("{name}+0x1"));
        }
    }
    assert_eq!(program.label(VirtAddr(42)), None);
    let zeros = shop.nm("zeros") + 100;
    assert_eq!((program.physical(zeros), program.is_in_image(zeros)), (Some(PhysAddr(zeros.0)), false));
}

#[test]
fn cpp_and_rust_names_are_demangled() {
    let shop = Workshop::new();
    let program = shop.gcc("-fno-exceptions classes.cc");
    let overloads = [shop.nm("_ZN6shapes4areaEi"), shop.nm("_ZN6shapes4areaEil")];
    assert_eq!(sites(&program, "shapes::area"), overloads);
    assert_eq!(sites(&program, "shapes::area(int,long)"), overloads[1..]);
    assert_eq!(sites(&program, "_ZN6shapes4areaEi"), overloads[..1]);
    assert_eq!(program.label(shop.nm("_ZNK6shapes5Plain6methodEi")).unwrap(), "shapes::Plain::method");
    assert_eq!(sites(&shop.rustc(0), "scalars::reals"), [shop.nm(".*5reals.*")]);
}

#[test]
fn symbols_come_from_a_file_in_any_form() {
    let shop = Workshop::new();
    shop.link("-g lines.c");
    let (alloc, free) = (shop.nm("heap_alloc"), shop.nm("heap_free"));
    shop.write("windows.map", format!("\u{feff}{}    U missing\r\n", shop.run("nm -n guest").replace('\n', "\r\n")));
    shop.run("nm -S guest > sized.map; cp guest full; objcopy --only-keep-debug guest debug; strip guest");
    for name in ["windows.map", "sized.map", "full", "debug"] {
        let program = with_symbols(&shop, name, 0).unwrap();
        assert_eq!(sites(&program, "heap_*"), [alloc, free], "{name}");
        assert_eq!(program.label(alloc + 4).unwrap(), "heap_alloc+0x4");
        assert_eq!(program.locate(free).line, (!name.ends_with(".map")).then_some(22), "{name}");
        assert_eq!(sites(&with_symbols(&shop, name, 1 << 30).unwrap(), "heap_free"), [free + (1 << 30)], "{name}");
    }
    assert_refused(with_symbols(&shop, "lines.c", 0), &["lines.c", "line 1", "nm"]);
    assert_refused(with_symbols(&shop, "guest", 0), &["no symbols"]);
}

#[test]
fn symbols_of_another_build_are_refused_unless_they_lie_elsewhere() {
    let shop = Workshop::new();
    for id in ["sha1", "none"] {
        shop.link(&format!("-O2 lines.c -Wl,--build-id={id} && mv guest other"));
        shop.link(&format!("-O0 lines.c -Wl,--build-id={id}"));
        assert_refused(with_symbols(&shop, "other", 0), &["do not match"]);
    }
    let program = with_symbols(&shop, "other", 0x100_0000).unwrap();
    let [own, later] = sites(&program, "heap_free")[..] else { panic!() };
    assert!(program.is_in_image(own) && !program.is_in_image(later) && !program.code(later).is_empty());
    assert_eq!(program.physical(later), None);
}

#[test]
fn bitness_is_that_of_the_code_and_not_of_the_wrapper() {
    let shop = Workshop::new();
    let header = crate::image::tests::multiboot(&shop);
    assert_eq!(shop.gcc(&format!("-m32 flow.c {header}")).bitness(), Bitness::Bits32);
    shop.link(&format!("flow.c {header} && objcopy -O elf32-i386 guest"));
    assert_eq!(shop.load().bitness(), Bitness::Bits64);
    shop.link("-m16 -fno-pie flow.c -Wl,-Ttext=0x7c00 && mv guest full && objcopy -O binary -j .text full guest");
    let guest = Guest { flat: Some(CpuMode::Real), symbols: Some(shop.path("full")), ..shop.guest() };
    assert_eq!(Program::load(&guest).unwrap().bitness(), Bitness::Bits16);
}

#[test]
fn finds_the_instructions_that_load_tables() {
    let shop = Workshop::new();
    let find = |code: &str| {
        shop.write("tables.s", format!(".globl _start; _start: {code}; ret"));
        shop.gcc("tables.s").table_instructions()
    };
    let in_a_constant = find("mov $0x18010f, %eax; mov $0xf8230f, %eax; mov %cr3, %rax");
    assert!(
        !in_a_constant.manages_tables && !in_a_constant.sets_debug_registers && in_a_constant.lidt_sites.is_empty()
    );
    assert!(find("mov %rax, %cr3").manages_tables && find("mov %rax, %dr7").sets_debug_registers);
    let found = find("nop; here: lidt 8(%r8); .code16; lidt 0x9090; .code64");
    assert_eq!((found.manages_tables, found.lidt_sites), (true, vec![shop.nm("here")]));
}
