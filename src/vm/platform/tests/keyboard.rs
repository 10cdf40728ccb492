//! The 8042, its keyboard and its mouse.

use super::*;
use crate::vm::Key;

fn drain(pc: &Pc) -> Vec<u8> {
    Vec::from_iter(std::iter::from_fn(|| (pc.inb(0x64) & 1 == 1).then(|| pc.inb(0x60))))
}

fn ask(pc: &Pc, command: &[u8], data: &[u8]) -> Vec<u8> {
    pc.outb(0x64, command);
    pc.outb(0x60, data);
    drain(pc)
}

fn typed(pc: &Pc, text: &str) -> Vec<u8> {
    let key = Key::first(text.as_bytes()).unwrap();
    assert_eq!(key.text, text.as_bytes());
    pc.devices.keyboard.as_ref().unwrap().press(&key);
    drain(pc)
}

#[test]
fn the_controller_and_its_devices_pass_their_tests_and_name_themselves() {
    let pc = Pc::new(&guest());
    assert_eq!(ask(&pc, &[0xaa, 0xab, 0xa9], &[]), [0x55, 0, 0]);
    assert_eq!(ask(&pc, &[], &[0xff, 0xee, 0xed, 0xff]), [0xfa, 0xaa, 0xee, 0xfa, 0xfa]);
    assert_eq!(ask(&pc, &[], &[0xf2]), [0xfa, 0xab, 0x41]);
    assert_eq!(ask(&pc, &[0x60], &[0x06, 0xf2, 0xf0, 0]), [0xfa, 0xab, 0x83, 0xfa, 0xfa, 2]);
    assert_eq!(ask(&pc, &[0xad, 0xa7, 0xa8, 0x20], &[]), [0x16]);
    pc.interrupts();
    pc.outb(0x64, &[0xd4]);
    pc.outb(0x60, &[0xff]);
    assert_eq!((pc.inb(0x64) & 0x21, drain(&pc), pc.interrupts()), (0x21, vec![0xfa, 0xaa, 0], vec![12; 3]));
}

#[test]
fn keys_come_in_the_set_that_the_guest_has_chosen_with_an_interrupt_for_each_byte() {
    let (translated, raw) = (Pc::new(&guest()), Pc::new(&guest()));
    ask(&raw, &[0x60], &[0x04]);
    let keys: [(&str, &[u8], &[u8]); _] = [
        ("a", &[0x1e, 0x9e], &[0x1c, 0xf0, 0x1c]),
        ("?", &[0x2a, 0x35, 0xb5, 0xaa], &[0x12, 0x4a, 0xf0, 0x4a, 0xf0, 0x12]),
        ("\x03", &[0x1d, 0x2e, 0xae, 0x9d], &[0x14, 0x21, 0xf0, 0x21, 0xf0, 0x14]),
        ("\r\n", &[0x1c, 0x9c], &[0x5a, 0xf0, 0x5a]),
        ("\x7f", &[0x0e, 0x8e], &[0x66, 0xf0, 0x66]),
        ("\x1b", &[0x01, 0x81], &[0x76, 0xf0, 0x76]),
        ("\x1b[A", &[0xe0, 0x48, 0xe0, 0xc8], &[0xe0, 0x75, 0xe0, 0xf0, 0x75]),
        ("\x1b[21~", &[0x44, 0xc4], &[0x09, 0xf0, 0x09]),
    ];
    for (text, set_1, set_2) in keys {
        assert_eq!([typed(&translated, text), typed(&raw, text)], [set_1, set_2], "{text:?}");
        assert_eq!([translated.interrupts(), raw.interrupts()], [vec![1; set_1.len()], vec![]]);
    }
    ask(&raw, &[], &[0xf0, 1]);
    assert_eq!(typed(&raw, "a"), [0x1e, 0x9e]);
}

#[test]
fn a_keyboard_that_is_off_takes_no_key() {
    let pc = Pc::new(&guest());
    for (port, byte, length) in [(0x64, 0xad, 0), (0x64, 0xae, 2), (0x60, 0xf5, 0), (0x60, 0xf4, 2)] {
        pc.outb(port, &[byte]);
        drain(&pc);
        assert_eq!(typed(&pc, "a").len(), length, "after {byte:#x}");
    }
}
