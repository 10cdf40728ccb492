//! A line gives one hit each time that it runs, or a note says that it may not.

use super::{OPTIMISING, PLAIN, build};
use crate::config::{Probe, When};

const SOURCE: &str = "#define TWICE(x) do { sink = x; note(x); sink = x; } while (0)
KEEP void note(long n) { sink = n; }
KEEP long total(long n) {
    long sum = 0;
    for (long i = 0; i < n; i++) {
        sink = sum += i; /* 6 */
    }
    return sum; /* 8 */
}
KEEP void classify(long n) {
    if (n > 10)
        note(n * 3); /* 12 */
    TWICE(n); /* 13 */
}
void run(void) { classify(HIDE(1)); classify(HIDE(11)); classify(HIDE(12)); sink = total(HIDE(11)); }";

#[test]
fn every_copy_of_a_line_counts() {
    for compiler in OPTIMISING.into_iter().chain(PLAIN).chain(["gcc -O3 -funroll-loops", "gcc -Os"]) {
        let built = build(compiler, &[("guest.c", SOURCE)]);
        let traced = built.trace(Probe::at("guest.c:6"));
        let is_unrolled = compiler.starts_with("clang") && traced.notes.contains("unrolled");
        assert!(traced.hits.len() == 11 || is_unrolled, "{compiler}: {traced:?}");
        built.expect(Probe::at("guest.c:12").capture(["n"]), &["n=11", "n=12"], &[]);
        built.expect(Probe::at("guest.c:13").capture(["n"]), &["n=1", "n=11", "n=12"], &[]);
    }
}

#[test]
fn locals_are_known_at_a_line() {
    for compiler in ["gcc -O0", "clang -O0", "gcc -O2", "gcc -O0 -gdwarf-2"] {
        let built = build(compiler, &[("guest.c", SOURCE)]);
        // GCC keeps no trace of this line on the path that is taken.
        let hits: &[&str] = if compiler == "gcc -O2" { &[] } else { &["sum=55,n=11"] };
        let notes = built.expect(Probe::at("guest.c:8").capture(["sum", "n"]), hits, &[]).notes;
        assert_eq!(notes.contains("the compiler has removed it"), hits.is_empty());
        built.expect(Probe::at("guest.c:6").condition("i == 4").capture(["sum"]), &["sum=6"], &[]);
        let refusal =
            built.plan(Probe::at("total").when(When::Call).capture_return(["sum"])).err().unwrap().to_string();
        assert!(refusal.contains("gone at the return"), "{refusal}");
    }
    // In the prologue its slot holds what was there before.
    build("gcc -O0", &[("guest.c", SOURCE)]).expect(Probe::at("total+1").capture(["n"]), &["n=<unavailable>"], &[]);
}
