//! Typing at the guest.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::Tracer;
use super::host_command::{self, BLOCK};
use crate::vm::Key;

const BRIEF: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_millis(200);
/// Firmware and loaders throw early input away. A guest that has left its drives alone for this long is past them.
const QUIET: Duration = Duration::from_millis(500);
/// How long a key is offered at one device before it is tried at the other.
const PATIENCE: Duration = Duration::from_millis(250);

impl Tracer {
    /// Sends `input` to the guest's serial port, waiting while its FIFO is full. False if the run ended first.
    ///
    /// A host command gets it as its standard input.
    pub fn send_serial(&self, input: &[u8]) -> bool {
        match &self.piped {
            Some(sent) => self.send_to_pipe(sent, &host_command::escape(input)),
            None => self.transmit(input),
        }
    }

    /// Ends a host command's standard input, and waits as [`send_serial`](Self::send_serial) does. Other guests have
    /// no end of input.
    pub fn end_input(&self) {
        if let Some(sent) = &self.piped {
            self.send_to_pipe(sent, &host_command::END_OF_INPUT);
        }
    }

    pub(crate) fn has_pipes(&self) -> bool {
        self.piped.is_some()
    }

    fn send_to_pipe(&self, sent: &Mutex<usize>, mut input: &[u8]) -> bool {
        let (serial, sent) = (&self.session.vm.devices.serial, &mut *crate::sync::lock(sent));
        while !input.is_empty() {
            let (piece, rest) = input.split_at(input.len().min(BLOCK - *sent % BLOCK));
            let is_asked_for = || serial.is_open() && serial.has_raised_out1() == (*sent / BLOCK).is_multiple_of(2);
            if self.wait_for(None, || is_asked_for().then_some(())).is_none() || !self.transmit(piece) {
                return false;
            }
            (*sent, input) = (*sent + piece.len(), rest);
        }
        true
    }

    /// A boot loader would swallow piped input while it waits. A person can see whom they type at.
    fn is_for_linux(&self) -> bool {
        let program = &self.session.program;
        program.is_linux() || program.linux_kernel().is_some() && !self.has_terminal
    }

    fn transmit(&self, mut input: &[u8]) -> bool {
        let serial = &self.session.vm.devices.serial;
        while !input.is_empty() {
            let is_ready = || !self.is_for_linux() || self.session.runs_linux() && serial.is_open();
            let Some(taken) = self.wait_for(None, || is_ready().then(|| serial.receive(input)).filter(|it| *it > 0))
            else {
                return false;
            };
            input = &input[taken..];
        }
        true
    }

    /// Types what a terminal has sent, at the serial port or the keyboard, whichever the guest reads.
    ///
    /// It waits until the guest has taken each key. False if the run ended first.
    pub fn send_input(&self, mut input: &[u8]) -> bool {
        if self.session.vm.devices.keyboard.is_none() || self.is_for_linux() {
            return self.send_serial(input);
        }
        while let Some(key) = Key::first(input) {
            if self.has_ended() {
                return false;
            } else if self.wait_for_quiet_drives() && (self.offer_to_serial(&key) || self.offer_to_keyboard(&key)) {
                input = &input[key.text.len()..];
            }
        }
        true
    }

    fn wait_for_quiet_drives(&self) -> bool {
        let is_quiet = || {
            let (requests, mut last) =
                (self.session.vm.devices.drives.requests(), crate::sync::lock(&self.last_request));
            if last.is_none_or(|(known, _)| known != requests) {
                *last = Some((requests, Instant::now()));
            }
            let has_started = requests > 0 || self.watch.has_output();
            let is_loaded_directly = self.session.program.image.startup.is_none() && requests == 0;
            is_loaded_directly || has_started && last.is_some_and(|(_, since)| since.elapsed() >= QUIET)
        };
        self.wait_for(None, || is_quiet().then_some(())).is_some()
    }

    fn offer_to_serial(&self, key: &Key<'_>) -> bool {
        let serial = &self.session.vm.devices.serial;
        let is_offered = serial.is_listening() && serial.receive(key.text) > 0;
        is_offered && self.is_taken(|| serial.unread(), || serial.withdraw(key.text.len()))
    }

    fn offer_to_keyboard(&self, key: &Key<'_>) -> bool {
        let Some(keyboard) = &self.session.vm.devices.keyboard else { return false };
        let length = self.wait_for(Some(PATIENCE), || keyboard.press(key));
        length.is_some_and(|length| self.is_taken(|| keyboard.unread(), || keyboard.withdraw(length)))
    }

    /// Whether the guest reads what it was offered, or begins to before that can be withdrawn.
    fn is_taken(&self, unread: impl Fn() -> usize, withdraw: impl Fn() -> bool) -> bool {
        self.wait_for(Some(PATIENCE), || (unread() == 0).then_some(())).is_some() || !withdraw()
    }

    /// The first result of `attempt`, unless the run ends or `limit` passes first.
    fn wait_for<T>(&self, limit: Option<Duration>, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        let (start, mut pause) = (Instant::now(), BRIEF);
        loop {
            let result = attempt();
            if result.is_some() || self.has_ended() || limit.is_some_and(|limit| start.elapsed() > limit) {
                return result;
            }
            // Waking often would slow a guest that shares its CPU with this thread.
            std::thread::sleep(pause);
            pause = LONGEST.min(pause + pause / 2);
        }
    }
}
