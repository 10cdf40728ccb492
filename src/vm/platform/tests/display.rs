//! The VGA, and Bochs's extension.

use super::*;
use crate::vm::screen::Screen;

fn text(pc: &Pc) -> Option<String> {
    pc.devices.display.as_ref().unwrap().text(&pc.ram)
}

fn pixels(pc: &Pc) -> (usize, Vec<[u8; 3]>) {
    match pc.devices.display.as_ref().unwrap().screen(&pc.ram) {
        Some(Screen::Pixels { width, pixels }) => (width, pixels),
        _ => panic!("the screen shows no graphics"),
    }
}

pub(super) fn set_extension(pc: &Pc, registers: &[(u64, u64)]) {
    for (index, value) in registers {
        pc.output(0x1ce, 2, *index);
        pc.output(0x1cf, 2, *value);
    }
}

fn extension(pc: &Pc, index: u64) -> u64 {
    pc.output(0x1ce, 2, index);
    pc.input(0x1cf, 2)
}

#[test]
fn the_text_follows_the_start_address_and_the_height_of_the_font() {
    let pc = Pc::new(&guest());
    for (row, cell) in [(0, b"a\x07"), (1, b"b\x07"), (24, b"c\x07"), (25, b"d\x07"), (50, b"e\x07")] {
        pc.put(0xb_8000 + 160 * row, cell);
    }
    assert_eq!(text(&pc).unwrap(), format!("a\nb{}c\n", "\n".repeat(23)));
    pc.output(0x3d4, 2, 80 << 8 | 0x0d);
    assert_eq!(text(&pc).unwrap().replace('\n', ""), "bcd");
    pc.output(0x3d4, 2, 0x4709);
    assert_eq!(text(&pc).unwrap().replace('\n', ""), "bcde");
}

#[test]
fn registers_read_back_and_the_retrace_comes_and_goes() {
    let pc = Pc::new(&guest());
    pc.output(0x3d4, 2, 0x340f);
    assert_eq!([pc.inb(0x3d4), pc.inb(0x3d5), pc.inb(0x3cc) & 1], [0x0f, 0x34, 1]);
    // Reading the status makes the next byte an index again.
    pc.outb(0x3c0, &[0x31]);
    assert_ne!(pc.inb(0x3da) & 8, pc.inb(0x3da) & 8);
    pc.outb(0x3c0, &[0x30, 0x0c]);
    assert_eq!([pc.inb(0x3c0), pc.inb(0x3c1)], [0x30, 0x0c]);
}

#[test]
fn mode_13h_is_shown_through_the_palette() {
    let pc = Pc::new(&guest());
    pc.output(0x3c4, 2, 0x0e04);
    pc.output(0x3ce, 2, 0x0506);
    pc.outb(0x3c8, &[200]);
    pc.outb(0x3c9, &[1, 2, 3, 63, 0, 21]);
    pc.outb(0x3c7, &[201]);
    pc.put(0xa_0000 + 321, &[201]);
    let (width, pixels) = pixels(&pc);
    assert_eq!((text(&pc), width, pixels.len(), pixels[321]), (None, 320, 64_000, [0xff, 0, 0x55]));
    assert_eq!(pc.ins(0x3c9, 1, 3), [63, 0, 21]);
}

#[test]
fn the_frame_buffer_is_shown_at_each_depth_and_cleared_unless_kept() {
    let pc = Pc::new(&guest());
    assert_eq!([extension(&pc, 0), extension(&pc, 10)], [0xb0c5, 256]);
    for (depth, enable, first) in [
        (16, 0xc1, [[0xf8, 0, 0], [0, 0xfc, 0]]),
        (24, 0xc1, [[0xe0, 0xf8, 0], [2, 1, 7]]),
        (32, 0xc1, [[0xe0, 0xf8, 0], [3, 2, 1]]),
        (32, 0x41, [[0; 3]; 2]),
    ] {
        set_extension(&pc, &[(4, 0), (1, 16), (2, 8), (3, depth), (4, enable)]);
        let (width, pixels) = pixels(&pc);
        assert_eq!((text(&pc), width, pixels.len(), &pixels[..2]), (None, 16, 128, &first[..]), "{depth}");
    }
    assert_eq!([1, 3, 6].map(|index| extension(&pc, index)), [16, 32, 16]);
}
