//! Debug information in each form and place that toolchains give it.

use super::{Built, build};
use crate::config::Probe;

const SOURCE: &str = "struct peer { int port; const char *name; } web = { 80, \"web\" };
    INLINE void log_port(int port) { sink = port; }
    KEEP void listen_on(struct peer *p, double wait) { sink = wait; log_port(p->port + sink); sink = 0; }
    void run(void) { listen_on(&web, 1.5); }";

fn probe() -> Probe {
    Probe::at("listen_on").capture(["name=p->name", "wait"])
}

fn expect_all(built: &Built) {
    assert_eq!(built.expect(probe(), &["name=web,wait=1.5"], &[]).notes, "");
    built.expect(Probe::at("log_port").capture(["args"]), &["port=81"], &["port"]);
    let plan = built.plan(Probe::at("guest.cc:2")).unwrap();
    let inlined = plan.planner.program.locate(plan.points[0].addr).inlined;
    assert!(built.compiler.starts_with("g++") || inlined[0].0 == "log_port", "{}: {inlined:?}", built.compiler);
}

fn build_with(compiler: &str) -> Built {
    build(compiler, &[("guest.cc", &SOURCE.replace("void run", "extern \"C\" void run"))])
}

#[test]
fn split_dwarf_and_type_units() {
    for version in [4, 5] {
        for flags in ["-gsplit-dwarf", "-fdebug-types-section", "-gsplit-dwarf -fdebug-types-section"] {
            for compiler in ["g++", "clang++"] {
                expect_all(&build_with(&format!("{compiler} -O2 -gdwarf-{version} {flags}")));
            }
        }
    }
    let built = build_with("g++ -O2 -gdwarf-4 -gsplit-dwarf -fdebug-types-section");
    built.shop.run("dwp -o guest.dwp *.dwo && rm *.dwo");
    expect_all(&built);
    built.shop.run("rm guest.dwp");
    assert!(built.trace(Probe::at("listen_on")).notes.contains(".dwo, which is missing"));
    assert!(built.plan(probe()).err().unwrap().to_string().contains(".dwo, which is missing"));
}

#[test]
fn a_linked_debug_file_counts_only_if_it_is_of_the_same_build() {
    let built = build_with("g++ -O2 -Wl,--build-id=none");
    built.shop.run("objcopy --only-keep-debug guest guest.debug && objcopy -S --add-gnu-debuglink=guest.debug guest");
    expect_all(&built);
    built.shop.run("mkdir .debug && mv guest.debug .debug");
    expect_all(&built);
    built.shop.run("echo >>.debug/guest.debug");
    assert!(
        built.plan(probe()).err().unwrap().to_string().contains("guest.debug, which is missing or from another build")
    );
}

#[test]
fn with_lines_alone_the_arguments_are_registers() {
    for compiler in ["gcc -O2 -g1", "clang -O2 -g1"] {
        let built = build(compiler, &[("guest.c", "KEEP void f(int n) { sink = n; } void run(void) { f(80); }")]);
        assert!(built.trace(Probe::at("f").capture(["args"])).hits[0].starts_with("arg0=80,"), "{compiler}");
    }
}
