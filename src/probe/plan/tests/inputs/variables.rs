#![no_std]
#![no_main]
#![crate_name = "kern"]
use core::hint::black_box as hide;

#[derive(Clone, Copy)]
pub enum State {
    Ready = 1,
    Asleep,
}

#[derive(Clone, Copy)]
pub struct Task {
    pub id: u8,
    pub state: State,
    pub times: [i64; 2],
    pub parent: Option<u32>,
}

static mut TASKS: [Task; 2] = [
    Task { id: 1, state: State::Ready, times: [-5, 6], parent: None },
    Task { id: 2, state: State::Asleep, times: [7, -8], parent: Some(1) },
];
static mut TICKS: u64 = 40;

#[inline(never)]
fn show(value: i64) {
    hide(value);
}

#[inline(never)]
fn work(task: &mut Task, rounds: i64) -> i64 {
    let (mut total, mut round) = (100, 0);
    while round < rounds {
        let pair = (task.id, total);
        total += task.times[1] + round;
        task.times[0] += 1;
        unsafe { TICKS += 1 };
        show(total); /* here */
        show(pair.0 as i64 + pair.1 + unsafe { TICKS } as i64);
        round += 1;
    }
    total
}

#[no_mangle]
fn run() {
    show(work(unsafe { &mut (*hide(&raw mut TASKS))[1] }, hide(2)));
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
