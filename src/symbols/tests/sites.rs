use super::{Workshop, assert_refused, sites};
use crate::addr::VirtAddr;
use crate::config::{CpuMode, Guest, Text};
use crate::symbols::{Program, Want};

const FUNCTIONS: Want = Want { functions: true, anywhere: false };
const ANYWHERE: Want = Want { functions: false, anywhere: true };

#[test]
fn admits_exactly_the_instructions_that_objdump_finds() {
    let shop = Workshop::new();
    let program = shop.gcc("-O2 flow.c");
    let listing = shop.objdump();
    for addr in (listing.first_key_value().unwrap().0.0..=listing.last_key_value().unwrap().0.0).map(VirtAddr) {
        let result = program.sites(&Text::new(addr.to_string()), Want::default());
        if listing.contains_key(&addr) {
            assert_eq!(result.unwrap(), [addr]);
        } else {
            let around = [listing.range(..addr).next_back(), listing.range(addr..).next()]
                .map(|found| found.unwrap().0.to_string());
            assert_refused(result, &["inside an instruction", &around[0], &around[1]]);
        }
    }
    let parts = [program.named("checked")[0].range(), program.named("checked.cold")[0].range()];
    let expected = listing.keys().copied().filter(|addr| parts.iter().any(|part| part.contains(addr)));
    assert_eq!(sites(&program, "check?d + *"), Vec::from_iter(expected));
    assert_eq!(program.sites(&Text::new("checked*"), FUNCTIONS).unwrap(), [shop.nm("checked")]);
    assert_eq!(sites(&program, "checked*").len(), 2);
}

#[test]
fn every_form_and_every_refusal() {
    let shop = Workshop::new();
    let program = shop.gcc("-g lines.c");
    let alloc = shop.nm("heap_alloc");
    assert_eq!(sites(&program, " heap_alloc + 0X1 "), [alloc + 1]);
    assert_eq!(sites(&program, &format!("0X{:X}", alloc.0)), [alloc]);
    assert_eq!(sites(&program, "*"), [alloc, shop.nm("heap_free"), shop.nm("_start")]);
    let resolve = |at: &str, want| program.sites(&Text::new(at), want);
    assert_refused(resolve("heap_aloc", ANYWHERE), &["unknown symbol", "`heap_alloc`"]);
    assert_refused(resolve("stack_*", ANYWHERE), &["no function matches"]);
    assert_refused(resolve("heap_alloc+2", ANYWHERE), &["heap_alloc+0x1", "heap_alloc+0x4"]);
    assert_refused(resolve("heap_alloc+1", FUNCTIONS), &["not the entry", "`heap_alloc`"]);
    assert_refused(resolve("line.c:6", ANYWHERE), &["`lines.c`"]);
    assert_refused(resolve("ines.c:6", ANYWHERE), &["`lines.c`"]);
    assert_refused(resolve("lines.c:18", ANYWHERE), &["no code", "lines.c:19"]);
    for (at, place) in [("table", "in data"), ("zeros+8", "in data"), ("0x9000000", "outside the image")] {
        assert_refused(resolve(at, Want::default()), &[place, "arm_at"]);
        assert_eq!(resolve(at, ANYWHERE).unwrap().len(), 1);
    }
}

#[test]
fn a_line_has_one_site_in_each_copy() {
    let shop = Workshop::new();
    for build in ["-O0", "-O2", "-Os -gdwarf-4"] {
        let program = shop.gcc(&format!("-g {build} lines.c"));
        let counts = ["lines.c:6", "./lines.c:15", &format!("{}: 16", shop.path("lines.c").display())]
            .map(|at| sites(&program, at).len());
        assert_eq!(counts, [3, 1, 1], "{build}");
        let rows = shop.run("objdump --dwarf=decodedline guest | awk '$2 == 16 && $NF == \"x\" { print $3 }'");
        assert_eq!(sites(&program, "lines.c:16")[0].0, super::hex(&rows), "{build}");
    }
}

#[test]
fn locations_agree_with_addr2line() {
    let shop = Workshop::new();
    for (build, shift) in [("-O0 -static", 0), ("-O2 -gdwarf-4 -static", 0), ("-O2 -static-pie", 0x40_0000)] {
        shop.run(&format!("gcc -g -nostdlib {build} lines.c -o guest"));
        let program = shop.load();
        let addrs =
            Vec::from_iter(shop.objdump().into_keys().filter(|addr| program.containing(*addr + shift).is_some()));
        let listed = Vec::from_iter(addrs.iter().map(VirtAddr::to_string)).join(" ");
        let answers = shop.run(&format!("addr2line -afipe guest {listed}"));
        assert!(answers.contains("inlined by"));
        for (addr, answer) in addrs.iter().map(|addr| *addr + shift).zip(answers.split("\n0x")) {
            let mut location = program.locate(addr);
            location.inlined.push((program.containing(addr).unwrap().name.clone(), location.file, location.line));
            let frames = location.inlined.into_iter();
            let found = frames.map(|(name, file, line)| format!("{name} at {}:{}", file.unwrap(), line.unwrap()));
            let lines = answer.split_once(": ").unwrap().1.lines();
            let expected = lines.map(|line| line.trim_start_matches(" (inlined by) ").split(" (disc").next().unwrap());
            assert_eq!(Vec::from_iter(found), Vec::from_iter(expected), "{build}: {addr}");
        }
        let file = shop.path("lines.c").display().to_string();
        assert_eq!(program.source_line(&file, 1).unwrap(), "volatile int sink;");
        assert_eq!(program.source_line(&file, 0), None);
        assert_eq!(program.source_line(&shop.path("").display().to_string(), 1), None);
    }
}

#[test]
fn a_flat_binary_may_change_mode_and_jump_over_data() {
    let shop = Workshop::new();
    shop.write(
        "modes.s",
        ".globl _start; .code16; _start: jmp real; .byte 0xb8; real: mov $1, %ax; second: nop
        .code32; nop; nop; mov $0x04030201, %eax; third: hlt",
    );
    shop.link("modes.s -Wl,-Ttext=0x7c00 && objcopy -O binary -j .text guest flat");
    let program = Program::load(&Guest { flat: Some(CpuMode::Real), ..Guest::new(shop.path("flat")) }).unwrap();
    for addr in ["real", "second", "third"].map(|name| shop.nm(name)) {
        assert_eq!(sites(&program, &addr.to_string()), [addr]);
    }
    assert_refused(program.sites(&Text::new("0x7c01"), ANYWHERE), &["inside an instruction"]);
    assert_refused(program.sites(&Text::new("main"), ANYWHERE), &["--symbols"]);
    assert_eq!(sites(&shop.load(), "*"), [VirtAddr(0x7c00)]);
}
