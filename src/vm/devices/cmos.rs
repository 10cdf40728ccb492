//! The MC146818 clock and its RAM. It tells the host's time in UTC, and cannot be set.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use chrono::{DateTime, Datelike, Timelike};

use crate::sync::lock;
use crate::vm::bus::{Device, Irq, Response};

pub(in crate::vm) const PORTS: Range<u16> = 0x70..0x72;
pub(in crate::vm) const IRQ: u32 = 8;
pub(in crate::vm) const CENTURY: u8 = 0x32;

const RATE: usize = 0xa;
const MODE: usize = 0xb;
const EVENTS: usize = 0xc;
const BATTERY: usize = 0xd;

const HAS_24_HOURS: u8 = 2;
const IS_BINARY: u8 = 4;
/// These two are bits both of the mode and of the events.
const EACH_SECOND: u8 = 0x10;
const PERIODIC: u8 = 0x40;
const INTERRUPT: u8 = 0x80;
const UPDATING: u8 = 0x80;

pub(in crate::vm) struct Cmos(Arc<Mutex<State>>);

struct State {
    index: usize,
    ram: [u8; 128],
    irq: Irq,
    has_timer: bool,
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Cmos {
    /// `settings` are what firmware reads there, each with its first register.
    pub fn new(settings: &[(usize, &[u8])], irq: Irq) -> Self {
        let mut ram = [0; 128];
        (ram[RATE], ram[MODE], ram[BATTERY]) = (0x26, HAS_24_HOURS, 0x80);
        settings.iter().for_each(|(first, bytes)| ram[*first..][..bytes.len()].copy_from_slice(bytes));
        Self(Arc::new(Mutex::new(State { index: 0, ram, irq, has_timer: false })))
    }
}

impl State {
    fn time_field(&self, now: Duration) -> Option<u8> {
        let (time, mode) = (DateTime::from_timestamp(now.as_secs() as i64, 0)?, self.ram[MODE]);
        let (is_afternoon, value) = match self.index as u8 {
            0 => (false, time.second()),
            2 => (false, time.minute()),
            4 if mode & HAS_24_HOURS == 0 => time.hour12(),
            4 => (false, time.hour()),
            6 => (false, time.weekday().number_from_sunday()),
            7 => (false, time.day()),
            8 => (false, time.month()),
            9 => (false, time.year() as u32 % 100),
            CENTURY => (false, time.year() as u32 / 100),
            _ => return None,
        };
        Some(
            if mode & IS_BINARY == 0 { value / 10 * 16 + value % 10 } else { value } as u8
                | u8::from(is_afternoon) << 7,
        )
    }

    /// The time between two periodic interrupts, if there are any.
    fn period(&self) -> Option<Duration> {
        let divisor = match self.ram[RATE] & 15 {
            rate if rate == 0 || self.ram[MODE] & PERIODIC == 0 => return None,
            rate @ (1 | 2) => 1 << (rate + 6),
            rate => 1 << (rate - 1),
        };
        Some(Duration::from_secs(divisor) / 32_768)
    }

    /// No further interrupt comes until the guest has read the events.
    fn raise(&mut self, event: u8) {
        if self.ram[MODE] & event != 0 && self.ram[EVENTS] & INTERRUPT == 0 {
            self.ram[EVENTS] |= INTERRUPT;
            self.irq.pulse();
        }
        self.ram[EVENTS] |= event;
    }
}

/// Runs from the first time that the guest asks for interrupts, until the device is gone.
fn keep_time(state: &Weak<Mutex<State>>) {
    const IDLE: Duration = Duration::from_millis(10);
    let (mut next, mut second) = (Instant::now(), now().as_secs());
    while let Some(period) = state.upgrade().map(|state| lock(&state).period()) {
        next = (next + period.unwrap_or(IDLE)).max(Instant::now());
        std::thread::sleep(next.saturating_duration_since(Instant::now()));
        let is_new_second = std::mem::replace(&mut second, now().as_secs()) != second;
        let events = period.map_or(0, |_| PERIODIC) | if is_new_second { EACH_SECOND } else { 0 };
        state.upgrade().inspect(|state| lock(state).raise(events));
    }
}

impl Device for Cmos {
    fn name(&self) -> &'static str {
        "cmos"
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Response {
        let (state, now) = (&mut *lock(&self.0), now());
        bytes[0] = match state.index {
            _ if offset == 0 => 0xff,
            // Guests wait for this bit to find the start of a second.
            RATE if now.subsec_micros() >= 998_000 => state.ram[RATE] | UPDATING,
            EVENTS => std::mem::take(&mut state.ram[EVENTS]),
            index => state.time_field(now).unwrap_or(state.ram[index]),
        };
        Response::Done
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        let state = &mut *lock(&self.0);
        for (port, &value) in (offset..2).zip(bytes) {
            match state.index {
                _ if port == 0 => state.index = usize::from(value & 0x7f),
                EVENTS | BATTERY => {}
                RATE => state.ram[RATE] = value & !UPDATING,
                index => state.ram[index] = value,
            }
        }
        if state.ram[MODE] & (PERIODIC | EACH_SECOND) != 0 && !state.has_timer {
            let weak = Arc::downgrade(&self.0);
            state.has_timer = std::thread::Builder::new().name("rtc".into()).spawn(move || keep_time(&weak)).is_ok();
        }
        Response::Done
    }
}
