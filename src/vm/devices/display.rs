//! A VGA's registers, with Bochs's extension for a linear frame buffer.
//!
//! The memory from 0xa0000 is plain RAM, so that drawing costs no exit. That serves text and the 256-colour mode, but no
//! mode with planes or banks.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::addr::PhysAddr;
use crate::bytes::little_endian;
use crate::image::VideoMode;
use crate::sync::lock;
use crate::vm::bus::{Device, Response};
use crate::vm::screen::{Rgb, Screen, text_colour};
use crate::vm::video_memory::{self, VideoMemory};
use crate::x86::Memory;

/// The device's offsets are the numbers of its ports.
pub(in crate::vm) const PORTS: [Range<u16>; 2] = [0x3b0..0x3e0, 0x1ce..0x1d1];
pub(in crate::vm) const TEXT: PhysAddr = PhysAddr(0xb_8000);
const GRAPHICS: PhysAddr = PhysAddr(0xa_0000);

/// The groups of registers that each have an index port, and a data port after it.
const SEQUENCER: usize = 0;
const GRAPHICS_CONTROLLER: usize = 1;
const CRT_CONTROLLER: usize = 2;
const ATTRIBUTES: usize = 3;

/// The registers of the extension.
const ID: usize = 0;
const WIDTH: usize = 1;
const HEIGHT: usize = 2;
const DEPTH: usize = 3;
const ENABLE: usize = 4;
const LINE_LENGTH: usize = 6;
const LINES: usize = 7;
const LEFT: usize = 8;
const TOP: usize = 9;
const MEMORY_SIZE: usize = 10;
/// The most for [`WIDTH`], [`HEIGHT`] and [`DEPTH`].
const LIMITS: [u16; 3] = [2560, 1600, 32];

const IS_ON: u16 = 1;
const SHOWS_LIMITS: u16 = 2;
const HAS_8_BIT_PALETTE: u16 = 0x20;
const IS_LINEAR: u16 = 0x40;
const KEEPS_MEMORY: u16 = 0x80;

pub(crate) struct Display {
    state: Mutex<State>,
    memory: Arc<VideoMemory>,
}

struct State {
    groups: [(u8, [u8; 32]); 4],
    /// The attributes take index and data at one port, in turns.
    expects_attribute: bool,
    miscellaneous: u8,
    status: u8,
    palette: [u8; 768],
    /// Where the palette is read next, and where written.
    palette_cursors: [usize; 2],
    extension: (u16, [u16; 11]),
}

impl Display {
    /// In the text mode of 80 columns and 25 rows.
    pub(in crate::vm) fn new(memory: Arc<VideoMemory>) -> Self {
        let (mut groups, mut extension) = ([(0, [0; 32]); 4], [0; 11]);
        for (register, value) in
            [(0x01, 79), (0x07, 0x1f), (0x09, 0x4f), (0x0a, 13), (0x0b, 14), (0x12, 0x8f), (0x13, 40)]
        {
            groups[CRT_CONTROLLER].1[register] = value;
        }
        groups[GRAPHICS_CONTROLLER].1[6] = 0x0e;
        (extension[ID], extension[MEMORY_SIZE]) = (0xb0c5, (video_memory::SIZE >> 16) as u16);
        let palette = std::array::from_fn(|at| text_colour((at / 3 % 16) as u8)[at % 3] >> 2);
        let (expects_attribute, status, palette_cursors) = Default::default();
        let (miscellaneous, extension) = (0x67, (0, extension));
        let state = State { groups, expects_attribute, miscellaneous, status, palette, palette_cursors, extension };
        Self { state: state.into(), memory }
    }

    /// Does a loader's job.
    pub(in crate::vm) fn set_mode(&self, mode: VideoMode) {
        let settings = [(WIDTH, mode.width), (HEIGHT, mode.height), (DEPTH, 32), (ENABLE, IS_ON | IS_LINEAR)];
        settings.into_iter().for_each(|(index, value)| self.set_extension(&mut lock(&self.state), index, value));
    }

    fn set_extension(&self, state: &mut State, index: usize, value: u16) {
        let registers = &mut state.extension.1;
        if index == ENABLE && value & !registers[ENABLE] & IS_ON != 0 {
            (registers[LINE_LENGTH], registers[LEFT], registers[TOP]) = (registers[WIDTH], 0, 0);
            let size = line_size(registers) * usize::from(registers[HEIGHT]);
            self.memory.write(0, &vec![0; if value & KEEPS_MEMORY == 0 { size } else { 0 }]);
        }
        match index {
            WIDTH..=DEPTH => registers[index] = value.min(LIMITS[index - WIDTH]),
            ID if !(0xb0c0..=0xb0c5).contains(&value) => {}
            ..MEMORY_SIZE => registers[index] = value,
            _ => {}
        }
    }

    /// The screen, if it shows text. This is cheap enough for each tick.
    pub fn text(&self, ram: &impl Memory) -> Option<String> {
        lock(&self.state).text_screen(ram)?.text()
    }

    /// `None` in a mode that cannot be shown.
    pub fn screen(&self, ram: &impl Memory) -> Option<Screen> {
        const CHAINS_PLANES: u8 = 8;
        let state = &*lock(&self.state);
        let registers = &state.extension.1;
        if registers[ENABLE] & IS_ON == 0 {
            let mut bytes = vec![0; 320 * 200];
            let has_256_colours = state.groups[SEQUENCER].1[4] & CHAINS_PLANES != 0 && ram.read(GRAPHICS, &mut bytes);
            let pixels = || Screen::Pixels { width: 320, pixels: bytes.iter().map(|it| state.colour(*it)).collect() };
            return state.text_screen(ram).or_else(|| has_256_colours.then(pixels));
        }
        let [width, height, left, top] = [WIDTH, HEIGHT, LEFT, TOP].map(|index| usize::from(registers[index]));
        let size = pixel_size(registers);
        let pixel = |bytes: &[u8]| {
            let part = |shift: u32, bits: u32| (little_endian(bytes) >> shift << (8 - bits)) as u8;
            match registers[DEPTH] {
                8 => state.colour(bytes[0]),
                15 => [part(10, 5), part(5, 5), part(0, 5)],
                16 => [part(11, 5), part(5, 6), part(0, 5)],
                _ => [part(16, 8), part(8, 8), part(0, 8)],
            }
        };
        let lines = (top..top + height).map(|y| self.memory.read(y * line_size(registers) + left * size, width * size));
        let pixels = lines.flat_map(|line| Vec::from_iter(line.chunks(size).map(pixel)));
        (width * height > 0 && registers[DEPTH] >= 8).then(|| Screen::Pixels { width, pixels: pixels.collect() })
    }
}

fn pixel_size(extension: &[u16; 11]) -> usize {
    usize::from(extension[DEPTH]).div_ceil(8).max(1)
}

fn line_size(extension: &[u16; 11]) -> usize {
    usize::from(extension[LINE_LENGTH]).max(1) * pixel_size(extension)
}

impl State {
    fn colour(&self, number: u8) -> Rgb {
        let has_8_bits = self.extension.1[ENABLE] & HAS_8_BIT_PALETTE != 0;
        self.palette.as_chunks::<3>().0[usize::from(number)].map(|it| if has_8_bits { it } else { it << 2 | it >> 4 })
    }

    fn text_screen(&self, ram: &impl Memory) -> Option<Screen> {
        const CELLS: usize = 16 << 10;
        if self.extension.1[ENABLE] & IS_ON != 0 || self.groups[GRAPHICS_CONTROLLER].1[6] & 1 != 0 {
            return None;
        }
        let register = |index: usize| usize::from(self.groups[CRT_CONTROLLER].1[index]);
        let lines = 1 + (register(0x12) | (register(7) >> 1 & 1) << 8 | (register(7) >> 6 & 1) << 9);
        let (columns, start) = (register(1) + 1, (register(0xc) << 8 | register(0xd)) % CELLS);
        let rows = (lines / (register(9) % 32 + 1)).clamp(1, CELLS / columns);
        let mut cells = vec![[0; 2]; columns * rows];
        let in_memory = cells.len().min(CELLS - start);
        ram.read(TEXT + 2 * start as u64, cells[..in_memory].as_flattened_mut())
            .then_some(Screen::Text { columns, cells })
    }

    /// The index or the selected register of a group, if `port` is one of those.
    fn grouped(&mut self, port: u64) -> Option<&mut u8> {
        let (index, registers) = &mut self.groups[match port & !1 {
            0x3c0 => ATTRIBUTES,
            0x3c4 => SEQUENCER,
            0x3ce => GRAPHICS_CONTROLLER,
            0x3b4 | 0x3d4 => CRT_CONTROLLER,
            _ => return None,
        }];
        Some(if port & 1 == 0 { index } else { &mut registers[usize::from(*index) % 32] })
    }

    fn next_in_palette(&mut self, is_write: bool) -> &mut u8 {
        let cursor = &mut self.palette_cursors[usize::from(is_write)];
        &mut self.palette[std::mem::replace(cursor, (*cursor + 1) % 768)]
    }

    fn read(&mut self, port: u64) -> u8 {
        const RETRACES: u8 = 9;
        match port {
            0x3c6 => 0xff,
            0x3c8 => (self.palette_cursors[1] / 3) as u8,
            0x3c9 => *self.next_in_palette(false),
            0x3cc => self.miscellaneous,
            0x3ba | 0x3da => {
                (self.expects_attribute, self.status) = (false, self.status ^ RETRACES);
                self.status
            }
            _ => self.grouped(port).map_or(0, |register| *register),
        }
    }

    fn write(&mut self, port: u64, value: u8) {
        let is_attribute = port == 0x3c0 && self.expects_attribute;
        match port {
            0x3c2 => self.miscellaneous = value,
            0x3c7 | 0x3c8 => self.palette_cursors[(port - 0x3c7) as usize] = 3 * usize::from(value),
            0x3c9 => *self.next_in_palette(true) = value,
            _ if let Some(register) = self.grouped(port + u64::from(is_attribute)) => *register = value,
            _ => {}
        }
        self.expects_attribute ^= port == 0x3c0;
    }
}

impl Device for Display {
    fn name(&self) -> &'static str {
        "vga"
    }

    fn read(&self, port: u64, bytes: &mut [u8]) -> Response {
        let state = &mut *lock(&self.state);
        let (index, registers) = (usize::from(state.extension.0), &state.extension.1);
        let value = match (port, index) {
            (0x1ce, _) => state.extension.0,
            (..0x3b0, WIDTH..=DEPTH) if registers[ENABLE] & SHOWS_LIMITS != 0 => LIMITS[index - WIDTH],
            (..0x3b0, LINES) => (video_memory::SIZE / line_size(registers) as u64).min(0xffff) as u16,
            (..0x3b0, _) => registers.get(index).copied().unwrap_or(0),
            _ => {
                (port..).zip(bytes).for_each(|(port, byte)| *byte = state.read(port));
                return Response::Done;
            }
        };
        Response::with(bytes, value)
    }

    fn write(&self, port: u64, bytes: &[u8]) -> Response {
        let (state, value) = (&mut *lock(&self.state), little_endian(bytes) as u16);
        match port {
            0x1ce => state.extension.0 = value,
            ..0x3b0 => self.set_extension(state, state.extension.0.into(), value),
            _ => (port..).zip(bytes).for_each(|(port, byte)| state.write(port, *byte)),
        }
        Response::Done
    }
}
