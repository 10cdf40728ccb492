//! A function's name gives one hit for each call in the source.

use super::{OPTIMISING, PLAIN, build};
use crate::config::{Probe, When};
use crate::symbols::tests::assert_refused;

fn args(at: &str) -> Probe {
    Probe::at(at).capture(["args"])
}

#[test]
fn inlined_copies_count_unless_a_glob_or_the_key_says_otherwise() {
    let source = "long (*volatile hook)(long);
        extern inline __attribute__((always_inline)) long credit(long amount) { sink += amount; return amount; }
        INLINE void debit(long amount) { amount += 100; sink -= amount; }
        void run(void) { hook = credit; credit(HIDE(10l)); hook(20); credit(HIDE(30l)); debit(HIDE(5l)); }";
    for compiler in OPTIMISING.into_iter().chain(PLAIN) {
        let built = build(compiler, &[("guest.c", source)]);
        let all = ["amount=10", "amount=20", "amount=30"];
        assert_eq!(built.expect(args("credit"), &all, &[]).functions, ["credit"; 3]);
        let notes = built.expect(args("credit").when(When::Call), &all, &[]).notes;
        assert!(notes.contains("2 places") && notes.contains("no `return`"), "{notes}");
        built.expect(args("cred*").inlined(true), &all, &[]);
        built.expect(args("cred*"), &["amount=20"], &[]);
        built.expect(args("credit").inlined(false), &["amount=20"], &[]);
        built.expect(Probe::at("credit").capture(["n=arg0"]), &["n=10", "n=20", "n=30"], &[]);
        assert_refused(built.plan(args("debit").inlined(false)), &["inlined"]);
        if compiler.starts_with("gcc") {
            built.expect(args("debit"), &["amount=5"], &[]);
        }
    }
}

#[test]
fn a_copy_in_an_unrolled_loop_counts_each_time_and_one_with_a_loop_once() {
    let source = "INLINE void add(long n) { sink += n; }
        INLINE void drain(void) { while (sink-- > 0); }
        KEEP void wait(int is_due) { if (is_due) drain(); sink = 3; }
        void run(void) { for (long i = 0; i < 3; i++) add(i); wait(HIDE(1)); wait(HIDE(0)); wait(HIDE(1)); }";
    for compiler in OPTIMISING.into_iter().chain(PLAIN).chain(["gcc -Os"]) {
        let built = build(compiler, &[("guest.c", source)]);
        built.expect(Probe::at("drain"), &[""; 2], &[]);
        match built.trace(args("add")) {
            traced if compiler.starts_with("clang") && traced.notes.contains("unrolled") => {
                assert_eq!(traced.hits.len(), 1)
            }
            traced => assert_eq!(traced.hits, ["n=0", "n=1", "n=2"], "{compiler}"),
        }
    }
}

#[test]
fn a_split_function_counts_once_a_call() {
    let source = "KEEP void note(long n) { sink = n; }
        long split(long n, long m) {
            if (n < 5) return 0;
            for (int i = 0; i < m; i++) { note(i); note(n * i); note(sink); note(3); note(4); note(n + m); }
            note(1); note(2); note(3);
            return sink;
        }
        KEEP void twice(long n) { split(n, 2); sink = 1; split(7, n); sink = 2; }
        KEEP void once(long n) { split(n, n); sink = 1; }
        long (*volatile hook)(long, long) = split;
        void run(void) { twice(HIDE(1)); twice(HIDE(6)); once(HIDE(2)); once(HIDE(8)); hook(3, 0); hook(9, 0); }";
    let calls = ["n=1,m=2", "n=7,m=1", "n=6,m=2", "n=7,m=6", "n=2,m=2", "n=8,m=8", "n=3,m=0", "n=9,m=0"];
    for compiler in ["gcc -O2", "gcc -O3", "gcc -O2 --param max-inline-insns-auto=8"] {
        let built = build(compiler, &[("guest.c", source)]);
        assert!(compiler.ends_with('3') || built.shop.run("nm guest").contains("split.part.0"), "{compiler}");
        built.expect(args("split").when(When::Call), &calls, &[]);
    }
    let notes = build("gcc -O2 -g0", &[("guest.c", source)]).trace(Probe::at("split")).notes;
    assert!(notes.contains("without DWARF"), "{notes}");
}

#[test]
fn clones_and_rewritten_signatures_give_the_arguments_of_the_source() {
    let source = "struct box { long pad[4], weight; } crate = { .weight = 70 };
        LOCAL long weigh(long unused, struct box *b, long extra) { return sink = b->weight + extra; }
        LOCAL long scale(long factor, long n) { return sink = factor * n; }
        KEEP long go(struct box *b, long k) { return weigh(k + 100, b, k) + scale(9, k + 2); }
        void run(void) { sink = go(HIDE(&crate), HIDE(3)) + go(HIDE(&crate), HIDE(4)); }";
    for compiler in OPTIMISING {
        let built = build(compiler, &[("guest.c", source)]);
        let traced = built.expect(
            Probe::at("weigh").capture(["unused", "extra"]),
            &["unused=103,extra=3", "unused=104,extra=4"],
            &["unused"],
        );
        assert_eq!(traced.functions, ["weigh"; 2]);
        built.expect(args("scale"), &["factor=9,n=5", "factor=9,n=6"], &[]);
    }
    let built = build("gcc -O2 -g0", &[("guest.c", source)]);
    assert!(built.shop.run("nm guest").contains("scale.constprop"));
    built.expect(Probe::at("scale").capture(["arg0"]), &["arg0=<unavailable>"; 2], &[]);
}

#[test]
fn an_ifunc_is_the_implementation_that_was_chosen() {
    let source = "KEEP void fill_plain(long n) { sink = n; }
        KEEP void fill_fast(long n) { sink = n + 1; }
        static void *choose(void) { return sink ? fill_plain : fill_fast; }
        void fill(long n) __attribute__((ifunc(\"choose\")));
        extern struct { void **slot; long info; void *(*resolver)(void); } __rela_iplt_start[];
        void run(void) { *__rela_iplt_start->slot = __rela_iplt_start->resolver(); fill(16); fill_plain(1); fill(32); }";
    for compiler in ["gcc -O0", "gcc -O2", "clang -O2"] {
        let traced = build(compiler, &[("guest.c", source)]).expect(args("fill"), &["n=16", "n=32"], &[]);
        assert!(traced.functions == ["fill"; 2] && traced.notes.contains("fill_fast"), "{traced:?}");
    }
}

#[test]
fn a_folded_function_keeps_the_name_that_was_asked_for() {
    let source = "LOCAL long lock_a(long a) { sink = a; return a * 3; }
        LOCAL long lock_b(long b) { sink = b; return b * 3; }
        void run(void) { sink = lock_a(HIDE(1l)); sink = lock_b(HIDE(2l)); }";
    let built = build("gcc -O2", &[("guest.c", source)]);
    assert_eq!(built.shop.nm("lock_a"), built.shop.nm("lock_b"));
    for (name, other, hits) in [("lock_a", "lock_b", ["a=1", "a=2"]), ("lock_b", "lock_a", ["b=1", "b=2"])] {
        let traced = built.expect(args(name), &hits, &[]);
        assert!(
            traced.functions == [name; 2] && traced.notes.contains(&format!("shares its code with `{other}`")),
            "{traced:?}"
        );
    }
}

#[test]
fn a_static_is_that_of_the_sites_own_file() {
    let file = |count, rest| {
        format!("static volatile long count = {count}; KEEP static void reset(void) {{ sink = count; }} {rest}")
    };
    let disk = file(111, "void net(void), other(void); void run(void) { reset(); net(); other(); }");
    let net = file(222, "KEEP void net(void) { reset(); }");
    let files = [("disk.c", &*disk), ("net.c", &net), ("other.c", "KEEP void other(void) { sink = 1; }")];
    for compiler in OPTIMISING.into_iter().chain(PLAIN).chain(["gcc -O2 -g0"]) {
        let built = build(compiler, &files);
        built.expect(Probe::at("reset").capture(["n=u64[count]"]), &["n=111", "n=222"], &[]);
        built.expect(Probe::at("other").capture(["n=u64[`net.c::count`]"]), &["n=222"], &[]);
        let refusal = built.plan(Probe::at("other").capture(["u64[count]"])).err().unwrap().to_string();
        assert!(
            ["ambiguous", "`disk.c::count`", "`net.c::count`"].iter().all(|word| refusal.contains(word)),
            "{refusal}"
        );
    }
}

#[test]
fn generic_arguments_and_the_mangling_make_no_difference() {
    let source = "#![no_std] #![no_main] #![crate_name = \"kern\"]
        use core::hint::black_box as hide;
        pub struct Heap<T>(T);
        pub trait Reset { fn reset(&self, to: u8); }
        impl<T> Reset for Heap<T> { #[inline(never)] fn reset(&self, to: u8) { hide((self, to)); } }
        impl<T> Heap<T> { #[inline(never)] fn alloc(&self, size: u32) { hide((self, size)); } }
        mod more { impl ::Heap<u8> { #[inline(never)] pub fn free(&self, size: u16) { ::hide((self, size)); } } }
        #[inline(never)] fn pick<T>(v: T) { hide(v); }
        #[inline(always)] fn quick<T>(v: T) { hide(v); }
        #[no_mangle] fn run() {
            let heap = hide(Heap(1u8));
            (heap.alloc(hide(3)), heap.reset(hide(4)), heap.free(hide(5)), pick(hide(6u8)), pick(hide(7u64)));
            (quick(hide(8u8)), quick(hide(9u64)));
        }
        #[panic_handler] fn panic(_: &core::panic::PanicInfo) -> ! { loop {} }";
    for compiler in ["rustc -Copt-level=0", "rustc -Copt-level=2 -Csymbol-mangling-version=v0"] {
        let built = build(compiler, &[("guest.rs", source)]);
        for at in ["kern::Heap::alloc", "<kern::Heap>::alloc", "kern::Heap::al*"] {
            built.expect(Probe::at(at).capture(["size"]), &["size=3"], &[]);
        }
        built.expect(Probe::at("<kern::Heap as kern::Reset>::reset").capture(["to"]), &["to=4"], &[]);
        built.expect(Probe::at("kern::Heap::free").capture(["size"]), &["size=5"], &[]);
        built.expect(args("kern::pick"), &["v=6", "v=7"], &[]);
        built.expect(args("kern::quick"), &["v=8", "v=9"], &["v"]);
    }
    let source = "namespace n { template <class T> struct Box { template <class U> KEEP void put(U u) { sink = u; }
            KEEP bool operator<(int other) { return sink < other; } };
            INLINE void hidden(int h) { sink = h; } }
        extern \"C\" void run() { n::Box<int> a; n::Box<n::Box<long>> b; a.put(HIDE(1)); b.put(HIDE(2l)); sink = a < HIDE(3); n::hidden(HIDE(4)); }";
    for compiler in ["g++ -O2", "clang++ -O2"] {
        let built = build(compiler, &[("guest.cc", source)]);
        built.expect(Probe::at("n::Box::put").capture(["u"]), &["u=1", "u=2"], &[]);
        built.expect(Probe::at("n::Box<int>::put<int>").capture(["u"]), &["u=1"], &[]);
        built.expect(Probe::at("n::Box::operator<").capture(["other"]), &["other=3"], &[]);
        built.expect(args("n::hidden"), &["h=4"], &[]);
    }
}

#[test]
fn a_glob_matches_routines_in_assembly_and_no_data() {
    let assembly = ".globl sum_to, sum_table\nsum_table: .long 0x1badb002, 0, -0x1badb002
        sum_to: xor %eax, %eax\nsum_again: add %rdi, %rax\ndec %rdi\njnz sum_again\ncall sum_local\nret\nsum_local: ret
        .section .note.GNU-stack";
    let built = build(
        "gcc -O2",
        &[("guest.c", "long sum_to(long); void run(void) { sink = sum_to(4); }"), ("sum.s", assembly)],
    );
    assert_eq!(built.trace(Probe::at("sum_*").when(When::Call)).functions, ["sum_to", "sum_local"]);
    assert_eq!(built.trace(Probe::at("sum_ag*")).hits.len(), 4);
}
