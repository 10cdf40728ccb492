// Names and values follow the rules of calls.c.
#![no_std]
#![no_main]

use core::hint::black_box;

core::arch::global_asm!(".globl _start", "_start:", "xor ebp, ebp", "call run");

#[inline(never)]
fn integers(v1: u8, v2: i32, v3: usize, v4: u64) -> u32 {
    black_box((v1, v2, v3, v4));
    black_box(77)
}

#[inline(never)]
fn reals(v1: f64, v2: u16, v3: f32) -> f64 {
    black_box((v1, v2, v3));
    black_box(77.0)
}

#[inline(never)]
fn after_a_slice(text: &str, v2: u32, option: Option<u64>, v4: u32) {
    black_box((text, v2, option, v4));
}

#[inline(never)]
fn ignores(u1: u64, v2: u64) {
    let _ = u1;
    black_box(v2);
}

#[inline(never)]
fn u_large(v1: u64) -> [u64; 8] {
    black_box([77, v1, 0, 0, 0, 0, 0, 0])
}

#[inline(never)]
fn choose(which: u8) {
    match which {
        0 => ignores(1, black_box(2)),
        1 => _ = black_box(1u8),
        2 => _ = black_box(2u16),
        3 => _ = black_box(3u32),
        4 => _ = black_box(4u64),
        5 => _ = black_box(5f64),
        _ => {}
    }
}

#[unsafe(no_mangle)]
extern "C" fn run() -> ! {
    black_box(integers(black_box(1), black_box(2), black_box(3), black_box(4)));
    black_box(reals(black_box(1.0), black_box(2), black_box(3.0)));
    after_a_slice(black_box("text"), black_box(2), black_box(Some(3)), black_box(4));
    black_box(u_large(black_box(1)));
    choose(black_box(0));
    unsafe { core::arch::asm!("syscall", in("rax") 60, in("rdi") 0, options(noreturn)) }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}

core::arch::global_asm!(".globl memcpy", "memcpy:", "mov rax, rdi", "mov rcx, rdx", "rep movsb", "ret");
