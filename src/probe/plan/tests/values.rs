//! Values that an optimiser has moved, split or dropped. tests/signatures has the calling conventions.

use super::{OPTIMISING, PLAIN, build};
use crate::config::Probe;

#[test]
fn a_value_that_is_gone_is_found_at_the_call() {
    let source = "KEEP void clobber(long a, long b) { sink = a + b; }
        KEEP void work(long first, long second) {
            clobber(1, 2);
            sink = 3; /* 4 */
        }
        KEEP void outer(long kept) { work(kept + 1, 7); sink = kept; }
        void (*volatile hook)(long, long) = work;
        void run(void) { outer(HIDE(40)); work(5, 6); sink = 0; hook(8, 9); sink = 0; }";
    let hits = ["first=41,second=7", "first=5,second=6", "first=<unavailable>,second=<unavailable>"];
    for compiler in ["gcc -O2", "gcc -O2 -gdwarf-4"] {
        build(compiler, &[("guest.c", source)]).expect(Probe::at("guest.c:4").capture(["first", "second"]), &hits, &[]);
    }
}

#[test]
fn structs_in_registers_and_wide_numbers_show_whole() {
    let source = "struct pair { char tag; long count; };
        KEEP void take(struct pair p, unsigned __int128 wide, int after) { sink = p.tag + p.count + wide + (wide >> 64) + after; }
        void run(void) { take((struct pair){ HIDE(1), HIDE(2) }, (unsigned __int128)HIDE(3) << 64 | HIDE(4), HIDE(5)); }";
    for compiler in OPTIMISING.into_iter().chain(PLAIN) {
        // Clang gives the wide number no location, and with LTO it is free to leave the convention.
        let is_known = !(compiler.starts_with("clang") && compiler.contains("-flto"));
        let wide = if is_known { "0x30000000000000004" } else { "<unavailable>" };
        let hit = format!("p=01000000000000000200000000000000,wide={wide},after=5");
        build(compiler, &[("guest.c", source)]).expect(Probe::at("take").capture(["args"]), &[&hit], &[]);
    }
}

#[test]
fn bit_fields_in_every_version() {
    let source =
        "struct __attribute__((packed)) entry { unsigned char low : 5; unsigned long wide : 62; int level : 4; }
            sample = { 7, 0x3000000000000001, -3 };
        KEEP void visit(struct entry *e) { sink = (long)e; }
        void run(void) { visit(&sample); }";
    for compiler in [
        "gcc -gdwarf-2",
        "gcc -gdwarf-2 -gstrict-dwarf",
        "gcc -gdwarf-4",
        "gcc -gdwarf-5",
        "clang -gdwarf-2",
        "clang -gdwarf-5",
    ] {
        let probe = Probe::at("visit").capture(["l=e->low", "w=e->wide", "v=e->level"]);
        build(compiler, &[("guest.c", source)]).expect(
            probe,
            &[&format!("l=7,w={},v=-3", 0x3000_0000_0000_0001u64)],
            &[],
        );
    }
}

#[test]
fn rust_strings_slices_and_variants() {
    let source = r#"#![no_std] #![no_main] #![crate_name = "kern"]
        use core::hint::black_box as hide;
        #[derive(Clone, Copy)] pub enum Errno { Busy = 16, Gone }
        #[inline(never)] fn log(text: &str, data: &[u16]) { hide((text, data)); }
        #[inline(never)] fn wake(task: Option<i32>, name: Option<&str>) { hide((task, name)); }
        #[inline(never)] fn end(how: &Result<(), Errno>) { hide(how); }
        #[no_mangle] fn run() {
            log(hide("a\0b"), hide(&[1, 0x302]));
            wake(hide(Some(-4)), hide(None));
            wake(hide(None), hide(Some("init")));
            end(hide(&Ok(())));
            end(hide(&Err(Errno::Gone)));
        }
        #[panic_handler] fn panic(_: &core::panic::PanicInfo) -> ! { loop {} }
        #[no_mangle] unsafe fn memcpy(to: *mut u8, from: *const u8, size: usize) -> *mut u8 {
            core::arch::asm!("rep movsb", inout("rdi") to => _, inout("rsi") from => _, inout("rcx") size => _);
            to
        }"#;
    for compiler in ["rustc -Copt-level=0", "rustc -Copt-level=2"] {
        let built = build(compiler, &[("guest.rs", source)]);
        built.expect(
            Probe::at("kern::log").capture(["args", "n=data.length", "last=data[1]"]),
            &["text=a\0b,data=01000203,n=2,last=770"],
            &[],
        );
        built.expect(
            Probe::at("kern::wake").capture(["args"]),
            &["task=Some(-4),name=None", "task=None,name=Some(\"init\")"],
            &[],
        );
        built.expect(Probe::at("kern::wake").capture(["n=task.Some"]), &["n=-4", "n=<unavailable>"], &[]);
        built.expect(Probe::at("kern::wake").condition("task == 'None'").capture(["n=name.Some"]), &["n=init"], &[]);
        built.expect(Probe::at("kern::end").capture(["r=*how"]), &["r=Ok(())", "r=Err(Gone)"], &[]);
    }
}
