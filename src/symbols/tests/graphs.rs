use std::collections::BTreeSet;

use super::{Workshop, sites};
use crate::addr::VirtAddr;
use crate::symbols::{Program, SymbolKind};
use crate::x86::graph::{Departure, Graph, SeenTargets};

fn graph(program: &Program, name: &str) -> Graph {
    program.graph(sites(program, name)[0], &SeenTargets::new()).unwrap()
}

fn instructions(graph: &Graph) -> BTreeSet<VirtAddr> {
    graph.blocks.values().flat_map(|block| &block.instructions).map(|found| VirtAddr(found.ip())).collect()
}

fn has_unknown_jump(graph: &Graph) -> bool {
    graph.blocks.values().any(|block| block.departure == Some(Departure::Unknown))
}

/// Compilers leave no dead code, so the graphs must hold all that objdump finds in functions, padding aside.
fn assert_complete(shop: &Workshop, program: &Program, build: &str) {
    let functions =
        program.symbols().iter().filter(|it| it.kind == SymbolKind::Function && it.cold_part_of().is_none());
    let graphs = functions.map(|function| program.graph(function.addr, &SeenTargets::new()).unwrap());
    let reached = BTreeSet::from_iter(graphs.flat_map(|graph| instructions(&graph)));
    let listing = shop.objdump();
    assert!(reached.iter().all(|addr| listing.contains_key(addr)), "{build}");
    let is_padding = |text: &str| {
        ["nop", "xchg   %ax,%ax", "int3", "ud2", "%eiz", "lea    0x0(%esi),%esi"].iter().any(|word| text.contains(word))
    };
    let missed = listing.iter().filter(|(addr, text)| {
        !reached.contains(addr) && !is_padding(text) && program.sized_function(**addr).is_some()
    });
    let missed = Vec::from_iter(missed.map(|(addr, text)| (program.label(*addr).unwrap(), text)).take(8));
    assert!(missed.is_empty(), "{build}: {missed:#?}");
}

fn has_exit(program: &Program, function: &str) -> bool {
    graph(program, function).blocks.values().any(|block| block.departure.is_some())
}

#[test]
fn gcc_at_every_level() {
    let shop = Workshop::new();
    let kernel = "-fno-pie -mcmodel=kernel -Wl,-Ttext-segment=0xffffffff80000000";
    let wide = ["-fno-pie", "-fPIC", "-fno-pie -fcf-protection", kernel].map(String::from);
    let narrow = ["-fno-pie", "-fPIC"].map(|model| format!("-m32 {model} {}", crate::image::tests::multiboot(&shop)));
    for model in wide.iter().chain(&narrow) {
        for level in ["-O0", "-O2", "-Os"] {
            let build = format!("{level} {model}");
            let program = shop.gcc(&format!("{build} flow.c"));
            assert_complete(&shop, &program, &build);
            for name in ["dense", "unchecked", "nested", "threaded"] {
                assert!(!has_unknown_jump(&graph(&program, name)), "{build}: {name}");
            }
            assert!(!has_exit(&program, "die") && has_exit(&program, "checked"), "{build}");
        }
    }
}

#[test]
fn rustc_at_every_level() {
    let shop = Workshop::new();
    for level in [0, 2] {
        let program = shop.rustc(level);
        assert_complete(&shop, &program, &format!("opt-level {level}"));
        assert!(graph(&program, "scalars::choose").blocks.values().any(|block| block.successors.len() >= 6));
    }
}

#[test]
fn zlib() {
    let shop = Workshop::new();
    let program = shop.gcc("-Wl,--whole-archive -lz -Wl,--unresolved-symbols=ignore-all -e inflate");
    assert_complete(&shop, &program, "zlib");
    let inflate = graph(&program, "inflate");
    assert!(!has_unknown_jump(&inflate) && inflate.blocks.values().any(|block| block.successors.len() >= 30));
}

#[test]
fn a_target_seen_at_run_time_joins_the_graph() {
    let shop = Workshop::new();
    shop.write("jump.s", ".globl _start; _start: jmp *%rax; later: nop; ret");
    let program = shop.gcc("jump.s");
    let (start, later) = (shop.nm("_start"), shop.nm("later"));
    assert_eq!(instructions(&graph(&program, "_start")), [start].into());
    let seen = SeenTargets::from([(start, [later].into())]);
    assert_eq!(instructions(&program.graph(start, &seen).unwrap()), [start, later, later + 1].into());
}

#[test]
fn static_functions_of_one_name_keep_their_own_cold_parts() {
    let shop = Workshop::new();
    let source = "void warn(int) __attribute__((cold)); void work(int);
        static __attribute__((used)) int same(int n) { if (n < 0) { warn(n); work(n); work(3); } work(n); return n; }";
    shop.write("one.c", source);
    shop.write("two.c", source);
    let program = shop.gcc("-O2 one.c two.c flow.c");
    let extents = Vec::from_iter(sites(&program, "same").into_iter().map(|entry| program.extent(entry).unwrap()));
    let cold = Vec::from_iter(extents.iter().flat_map(|extent| &extent.ranges[1..]).map(|range| range.start));
    assert_eq!((extents.len(), cold), (2, sites(&program, "same.cold")));
}

#[test]
fn a_stripped_function_has_the_same_graph() {
    let shop = Workshop::new();
    let expected = graph(&shop.gcc("-O0 flow.c"), "nested");
    shop.run("strip guest");
    let found = shop.load().graph(expected.extent.entry, &SeenTargets::new()).unwrap();
    assert_eq!(instructions(&found), instructions(&expected));
}

#[test]
fn a_call_through_a_retpoline_returns() {
    let shop = Workshop::new();
    shop.write("thunk.c", "volatile int sink; void _start(void (*callee)(void)) { callee(); sink = 1; }");
    assert!(has_exit(&shop.gcc("-O2 -mindirect-branch=thunk thunk.c"), "_start"));
}
