//! From what a terminal sends to the keys of a US keyboard, and their scancodes.

/// Each row of keys, plain and shifted, with the code in set 1 of its first.
const ROWS: [(u8, &[u8], &[u8]); 5] = [
    (0x01, b"\x1b1234567890-=\x7f\tqwertyuiop[]\n", b"\x1b!@#$%^&*()_+\x7f\tQWERTYUIOP{}\n"),
    (0x1e, b"asdfghjkl;'`", b"ASDFGHJKL:\"~"),
    (0x2b, b"\\zxcvbnm,./", b"|ZXCVBNM<>?"),
    (0x39, b" ", b" "),
    (0x0e, b"\x08", b"\x08"),
];

/// The escape sequences of other keys, each with its code in set 1, and in set 2.
const SEQUENCES: [(&[u8], Code); 15] = [
    (b"[A", Code::extended(0x48, 0x75)),
    (b"[B", Code::extended(0x50, 0x72)),
    (b"[C", Code::extended(0x4d, 0x74)),
    (b"[D", Code::extended(0x4b, 0x6b)),
    (b"[H", Code::extended(0x47, 0x6c)),
    (b"[F", Code::extended(0x4f, 0x69)),
    (b"[2~", Code::extended(0x52, 0x70)),
    (b"[3~", Code::extended(0x53, 0x71)),
    (b"[5~", Code::extended(0x49, 0x7d)),
    (b"[6~", Code::extended(0x51, 0x7a)),
    (b"OP", Code::plain(0x3b)),
    (b"OQ", Code::plain(0x3c)),
    (b"OR", Code::plain(0x3d)),
    (b"OS", Code::plain(0x3e)),
    (b"[21~", Code::plain(0x44)),
];

/// Set 2's code for each of set 1.
const SET_2: [u8; 0x45] = [
    0x00, 0x76, 0x16, 0x1e, 0x26, 0x25, 0x2e, 0x36, 0x3d, 0x3e, 0x46, 0x45, 0x4e, 0x55, 0x66, 0x0d, 0x15, 0x1d, 0x24,
    0x2d, 0x2c, 0x35, 0x3c, 0x43, 0x44, 0x4d, 0x54, 0x5b, 0x5a, 0x14, 0x1c, 0x1b, 0x23, 0x2b, 0x34, 0x33, 0x3b, 0x42,
    0x4b, 0x4c, 0x52, 0x0e, 0x12, 0x5d, 0x1a, 0x22, 0x21, 0x2a, 0x32, 0x31, 0x3a, 0x41, 0x49, 0x4a, 0x59, 0x7c, 0x11,
    0x29, 0x58, 0x05, 0x06, 0x04, 0x0c, 0x03, 0x0b, 0x83, 0x0a, 0x01, 0x09,
];
const CONTROL: Code = Code::plain(0x1d);
const SHIFT: Code = Code::plain(0x2a);

#[derive(Clone, Copy)]
struct Code {
    is_extended: bool,
    set_1: u8,
    set_2: u8,
}

impl Code {
    const fn plain(set_1: u8) -> Self {
        Self { is_extended: false, set_1, set_2: SET_2[set_1 as usize] }
    }

    const fn extended(set_1: u8, set_2: u8) -> Self {
        Self { is_extended: true, set_1, set_2 }
    }

    fn bytes(self, is_release: bool, in_set_1: bool) -> impl Iterator<Item = u8> {
        let code = if in_set_1 { self.set_1 | u8::from(is_release) << 7 } else { self.set_2 };
        [self.is_extended.then_some(0xe0), (is_release && !in_set_1).then_some(0xf0), Some(code)].into_iter().flatten()
    }
}

/// One stroke.
pub(crate) struct Key<'a> {
    /// What a terminal sends for it.
    pub text: &'a [u8],
    /// The keys that are down together, the modifier first. None for a character that the keyboard lacks.
    chord: Vec<Code>,
}

impl<'a> Key<'a> {
    /// The first key in `input`, unless that is empty.
    pub fn first(input: &'a [u8]) -> Option<Self> {
        let sequence = |(tail, _): &&(&[u8], Code)| input.strip_prefix(b"\x1b").is_some_and(|it| it.starts_with(tail));
        let (length, chord) = match (input, SEQUENCES.iter().find(sequence)) {
            (_, Some((tail, code))) => (1 + tail.len(), Some(vec![*code])),
            ([b'\r', b'\n', ..], _) => (2, chord(b'\n')),
            ([b'\r', ..], _) => (1, chord(b'\n')),
            ([byte, ..], _) => (1, chord(*byte)),
            ([], _) => return None,
        };
        Some(Self { text: &input[..length], chord: chord.unwrap_or_default() })
    }

    /// For pressing the keys, and releasing them.
    pub(super) fn scancodes(&self, in_set_1: bool) -> Vec<u8> {
        let presses = self.chord.iter().flat_map(|code| code.bytes(false, in_set_1));
        presses.chain(self.chord.iter().rev().flat_map(|code| code.bytes(true, in_set_1))).collect()
    }
}

fn chord(byte: u8) -> Option<Vec<Code>> {
    let among = |first: u8, keys: &[u8]| Some(Code::plain(first + keys.iter().position(|key| *key == byte)? as u8));
    let plain = ROWS.iter().find_map(|(first, keys, _)| Some(vec![among(*first, keys)?]));
    let shifted = || ROWS.iter().find_map(|(first, _, keys)| Some(vec![SHIFT, among(*first, keys)?]));
    let controlled = || (1..=26).contains(&byte).then(|| Some([vec![CONTROL], chord(byte + 0x60)?].concat()))?;
    plain.or_else(shifted).or_else(controlled)
}
