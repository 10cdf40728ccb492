//! What rustc makes of ordinary code: a jump table, calls through a trait, and markers.

#![no_std]
#![no_main]

#[path = "../../images/markers/guestflow.rs"]
mod guestflow;

use core::hint::black_box;

fn out(port: u16, byte: u8) {
    // SAFETY: the guest may use every port.
    unsafe { core::arch::asm!("out dx, al", in("dx") port, in("al") byte) };
}

trait Step {
    fn apply(&self, value: u64) -> u64;
}

struct Mix(u64);

impl Step for Mix {
    #[inline(never)]
    fn apply(&self, value: u64) -> u64 {
        value.wrapping_mul(self.0) >> 7
    }
}

#[inline(never)]
fn through(step: &dyn Step, value: u64) -> u64 {
    black_box(step).apply(value ^ 1)
}

#[inline(never)]
#[unsafe(no_mangle)]
fn interpret(code: &[u8], mut value: u64) -> u64 {
    for operation in code {
        value = match operation {
            0 => return through(&Mix(3), value),
            1 => value.wrapping_add(17),
            2 => value ^ value >> 3,
            3 => through(&Mix(0x9e37_79b9), value),
            4 if value & 1 == 1 => value.wrapping_mul(3),
            5 => interpret(black_box(&[2, 4]), value),
            6 => value.rotate_left(9),
            _ => !value,
        };
    }
    value
}

#[unsafe(no_mangle)]
extern "C" fn entry() -> ! {
    for seed in 0..3 {
        let run = || interpret(black_box(&[1, 2, 3, 4, 5, 9, 4, 6, 0]), seed);
        let result = guestflow::range(c"seed", || guestflow::correlate(seed + 1, run));
        (0..16).for_each(|digit| out(0x3f8, b'a' + (result >> (4 * digit) & 15) as u8));
    }
    guestflow::text(c"done");
    out(0xf4, 0);
    loop {}
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    out(0xf4, 1);
    loop {}
}

#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}
