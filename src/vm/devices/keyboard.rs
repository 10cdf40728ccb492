//! The 8042 controller, with a PS/2 keyboard and a mouse that never moves.

use std::collections::VecDeque;
use std::sync::Mutex;

use super::Key;
use crate::sync::lock;
use crate::vm::Ending;
use crate::vm::bus::{Device, Irq, Response};

pub(in crate::vm) const DATA_PORT: u16 = 0x60;
pub(in crate::vm) const COMMAND_PORT: u16 = 0x64;
/// Of the keyboard, and of the mouse.
pub(in crate::vm) const IRQS: [u32; 2] = [1, 12];

const MAX_WAITING: usize = 64;
const ACKNOWLEDGE: u8 = 0xfa;
const PASSED_TEST: u8 = 0xaa;

/// Bits of the configuration byte. The mouse has the bit after the keyboard's in the first two.
const INTERRUPTS: u8 = 1;
const DISABLED: u8 = 0x10;
const SYSTEM: u8 = 4;
const TRANSLATES: u8 = 0x40;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Keyboard = 0,
    Mouse = 1,
}

pub(crate) struct Keyboard(Mutex<State>);

struct State {
    irqs: [Irq; 2],
    configuration: u8,
    output_port: u8,
    waiting: VecDeque<(u8, Source)>,
    last_read: u8,
    /// The command of the controller, and that of each device, which the next byte is the argument of.
    command: Option<u8>,
    device_commands: [Option<u8>; 2],
    is_scanning: bool,
    uses_set_1: bool,
}

impl Keyboard {
    /// As firmware leaves it.
    pub(in crate::vm) fn new(irqs: [Irq; 2]) -> Self {
        let (waiting, last_read, command, device_commands, uses_set_1) = Default::default();
        let (configuration, output_port, is_scanning) = (INTERRUPTS | SYSTEM | DISABLED << 1 | TRANSLATES, 0xcf, true);
        Self(Mutex::new(State {
            irqs,
            configuration,
            output_port,
            waiting,
            last_read,
            command,
            device_commands,
            is_scanning,
            uses_set_1,
        }))
    }

    /// Types `key` and gives the number of its bytes, unless the keyboard is off or the guest has other bytes to read.
    pub fn press(&self, key: &Key<'_>) -> Option<usize> {
        let state = &mut *lock(&self.0);
        let codes = key.scancodes(state.uses_set_1 || state.configuration & TRANSLATES != 0);
        let is_ready = state.waiting.is_empty() && state.is_scanning && state.configuration & DISABLED == 0;
        is_ready.then(|| state.send(&codes, Source::Keyboard)).map(|()| codes.len())
    }

    /// How many bytes the guest has yet to read.
    pub fn unread(&self) -> usize {
        lock(&self.0).waiting.len()
    }

    /// Takes back those bytes, if they still are exactly `length`.
    pub fn withdraw(&self, length: usize) -> bool {
        let waiting = &mut lock(&self.0).waiting;
        (waiting.len() == length).then(|| waiting.clear()).is_some()
    }
}

impl State {
    fn send(&mut self, bytes: &[u8], source: Source) {
        let was_empty = self.waiting.is_empty();
        self.waiting.extend(bytes.iter().map(|byte| (*byte, source)).take(MAX_WAITING - self.waiting.len()));
        if was_empty {
            self.announce();
        }
    }

    fn announce(&self) {
        let source = self.waiting.front().map(|(_, source)| *source as usize);
        source.filter(|source| self.configuration & INTERRUPTS << source != 0).inspect(|it| self.irqs[*it].pulse());
    }

    fn status(&self) -> u8 {
        const UNLOCKED: u8 = 0x10;
        let full = self.waiting.front().map_or(0, |(_, source)| 1 | (*source as u8) << 5);
        full | self.configuration & SYSTEM | UNLOCKED
    }

    fn obey(&mut self, command: u8) -> Response {
        match command {
            0x20 => self.send(&[self.configuration], Source::Keyboard),
            0x60 | 0xd1..=0xd4 => self.command = Some(command),
            0xa7 => self.configuration |= DISABLED << 1,
            0xa8 => self.configuration &= !(DISABLED << 1),
            0xa9 | 0xab => self.send(&[0], Source::Keyboard),
            0xaa => self.send(&[0x55], Source::Keyboard),
            0xad => self.configuration |= DISABLED,
            0xae => self.configuration &= !DISABLED,
            0xc0 => self.send(&[0x80], Source::Keyboard),
            0xd0 => self.send(&[self.output_port], Source::Keyboard),
            0xf0.. if command & 1 == 0 => return Response::End(Ending::Reset),
            _ => {}
        }
        Response::Done
    }

    fn take_data(&mut self, byte: u8) -> Response {
        match self.command.take() {
            Some(0x60) => {
                self.configuration = byte;
                self.announce();
            }
            Some(0xd1) if byte & 1 == 0 => return Response::End(Ending::Reset),
            Some(0xd1) => self.output_port = byte,
            Some(0xd2) => self.send(&[byte], Source::Keyboard),
            Some(0xd3) => self.send(&[byte], Source::Mouse),
            Some(_) => self.tell(Source::Mouse, byte),
            None => self.tell(Source::Keyboard, byte),
        }
        Response::Done
    }

    fn tell(&mut self, device: Source, byte: u8) {
        let translates = self.configuration & TRANSLATES != 0;
        self.configuration &= !(DISABLED << device as u8);
        let more: &[u8] = match (device, self.device_commands[device as usize].take(), byte) {
            (Source::Keyboard, Some(0xf0), 0) => {
                &[[2, 1], [0x41, 0x43]][usize::from(translates)][usize::from(self.uses_set_1)..][..1]
            }
            (Source::Keyboard, Some(0xf0), set) => {
                self.uses_set_1 = set == 1;
                &[]
            }
            (_, Some(_), _) => &[],
            (Source::Keyboard, _, 0xed | 0xf0 | 0xf3) | (Source::Mouse, _, 0xe8 | 0xf3) => {
                self.device_commands[device as usize] = Some(byte);
                &[]
            }
            (Source::Keyboard, _, 0xee) => return self.send(&[byte], device),
            (Source::Keyboard, _, 0xf2) => &[0xab, if translates { 0x41 } else { 0x83 }],
            (Source::Keyboard, _, 0xf4..=0xf6) => {
                self.is_scanning = byte != 0xf5;
                &[]
            }
            (Source::Keyboard, _, 0xff) => {
                (self.is_scanning, self.uses_set_1) = (true, false);
                &[PASSED_TEST]
            }
            (Source::Mouse, _, 0xe9) => &[0, 2, 100],
            (Source::Mouse, _, 0xf2) => &[0],
            (Source::Mouse, _, 0xff) => &[PASSED_TEST, 0],
            _ => &[],
        };
        self.send(&[&[ACKNOWLEDGE], more].concat(), device);
    }
}

/// Its offsets count from the data port.
impl Device for Keyboard {
    fn name(&self) -> &'static str {
        "keyboard"
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Response {
        let state = &mut *lock(&self.0);
        if offset != 0 {
            return Response::with(bytes, state.status());
        } else if let Some((byte, _)) = state.waiting.pop_front() {
            state.last_read = byte;
            state.announce();
        }
        Response::with(bytes, state.last_read)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        if offset == 0 { lock(&self.0).take_data(bytes[0]) } else { lock(&self.0).obey(bytes[0]) }
    }
}
