//! The kernel's own symbol table. Nothing points at it, so it is found by its shape.
//!
//! Its parts are a count, the names as strings of tokens, a marker for every 256th name, the tokens, and their index.
//! The addresses come before all of these, or since Linux 6.4 after them.

use super::{Section, array, int, relative};
use crate::addr::VirtAddr;
use crate::bytes::little_endian;
use crate::image::KERNEL_MAP;

/// A character that occurs in any name is its own token, so the digits stand in a row.
const DIGITS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\0";
const TOKENS: usize = 256;
const NAMES_PER_MARKER: usize = 256;
const MAX_SYMBOLS: usize = 1 << 21;
const MAX_NAME: usize = 512;
/// How many places that only look like a part are tried.
const MAX_TRIES: usize = 32;

/// A line of /proc/kallsyms.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub addr: VirtAddr,
    /// As `nm` gives it.
    pub letter: u8,
    pub name: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Format {
    /// Addresses count from a base that follows them. A marker has this many bytes: eight before Linux 4.20.
    Based { marker: usize },
    /// Since Linux 7.0, each address counts from its own place.
    Relative,
}

impl Format {
    /// Of each part.
    fn alignment(self) -> usize {
        if matches!(self, Self::Relative) { 4 } else { 8 }
    }

    fn marker(self) -> usize {
        if let Self::Based { marker } = self { marker } else { 4 }
    }
}

/// The symbols in `rodata`, by address, if they are in a known format.
pub(super) fn recover(rodata: Section) -> Option<Vec<Entry>> {
    let formats = [Format::Based { marker: 4 }, Format::Relative, Format::Based { marker: 8 }];
    formats.into_iter().find_map(|format| read(rodata, format))
}

fn read((origin, rodata): Section, format: Format) -> Option<Vec<Entry>> {
    let (mut digits, slot) = (memchr::memmem::find_iter(rodata, DIGITS).take(MAX_TRIES), format.alignment());
    let tokens = digits.find_map(|at| Tokens::around(rodata, at, slot))?;
    let before = &rodata[..tokens.start];
    // Four bytes of names often look like a count. But in that format the markers, the first of which is 0, come last.
    let markers = before.as_chunks().0.iter().rev().position(|word| *word == [0; 4]).map(|later| later + 1);
    let counts = (0..before.len() / slot).rev().map(|index| index * slot).filter_map(|at| {
        let count = usize::try_from(little_endian(&before[at..at + slot])).ok()?;
        let has_markers = matches!(format, Format::Based { .. }) || Some(count.div_ceil(NAMES_PER_MARKER)) == markers;
        (has_markers && (1..=MAX_SYMBOLS.min((before.len() - at) / 2)).contains(&count)).then_some((at, count))
    });
    let (start, names) =
        counts.take(MAX_TRIES).find_map(|(at, count)| Some((at, names(&before[at + slot..], count, format)?)))?;
    let addresses = match format {
        Format::Based { .. } => {
            let size = (names.len() * 4).next_multiple_of(8) + 8;
            let mut places = [Some(tokens.end), start.checked_sub(size)].into_iter().flatten();
            places.find_map(|at| based_addresses(rodata.get(at..at + size)?, names.len()))?
        }
        Format::Relative => {
            let addresses = (0..names.len()).map(|index| relative((origin, rodata), tokens.end + index * 4));
            addresses.collect::<Option<Vec<_>>>().filter(|all| all[0] >= KERNEL_MAP && all.is_sorted())?
        }
    };
    let entry = |(packed, addr): (&[u8], VirtAddr)| {
        let mut text = packed.iter().flat_map(|token| tokens.texts[usize::from(*token)]).copied();
        Some(Entry { addr, letter: text.next()?, name: text.take(MAX_NAME).collect() })
    };
    names.into_iter().zip(addresses).map(entry).collect()
}

struct Tokens<'k> {
    texts: Vec<&'k [u8]>,
    start: usize,
    /// Of the index.
    end: usize,
}

impl<'k> Tokens<'k> {
    fn around(rodata: &'k [u8], digits: usize, alignment: usize) -> Option<Self> {
        let last = memchr::memchr_iter(0, &rodata[digits..]).nth(TOKENS - 1 - usize::from(b'0'))?;
        let index = (digits + last + 1).next_multiple_of(alignment);
        let offset = |token: usize| int::<2>(rodata, index + token * 2).map(|offset| offset as usize);
        let start = digits.checked_sub(offset(b'0'.into())?)?;
        let texts: Vec<_> = rodata[start..index].split(|byte| *byte == 0).take(TOKENS).collect();
        let mut next = 0;
        for (token, text) in texts.iter().enumerate() {
            next = offset(token).filter(|offset| *offset == next)? + text.len() + 1;
        }
        (texts.len() == TOKENS).then_some(Self { texts, start, end: index + TOKENS * 2 })
    }
}

/// The `count` packed names that `bytes` starts with, if the markers after them agree.
fn names(bytes: &[u8], count: usize, format: Format) -> Option<Vec<&[u8]>> {
    let (mut names, mut markers, mut at) = (Vec::new(), Vec::new(), 0);
    for index in 0..count {
        if index % NAMES_PER_MARKER == 0 {
            markers.extend_from_slice(&(at as u64).to_le_bytes()[..format.marker()]);
        }
        let (start, length) = match array(bytes, at)? {
            [0, _] => return None,
            [low @ 0x80..=0xff, high] => (at + 2, usize::from(low & 0x7f) | usize::from(high) << 7),
            [length, _] => (at + 1, length.into()),
        };
        at = start + length;
        names.push(bytes.get(start..at)?);
    }
    bytes.get(at.next_multiple_of(format.alignment())..)?.starts_with(&markers).then_some(names)
}

/// `table` holds an offset for each symbol, then the address that they count from.
fn based_addresses(table: &[u8], count: usize) -> Option<Vec<VirtAddr>> {
    let base = VirtAddr(int::<8>(table, table.len() - 8)?);
    let offsets = table.as_chunks().0[..count].iter().map(|bytes| i32::from_le_bytes(*bytes));
    // Where per-CPU symbols are absolute, they have the positive numbers, and the others count downwards.
    let has_absolute = offsets.clone().any(i32::is_negative);
    let address = |offset: i32| match offset {
        ..0 => base + !offset as u64,
        _ if has_absolute => VirtAddr(offset as u64),
        _ => base + offset as u64,
    };
    Some(offsets.map(address).collect::<Vec<_>>()).filter(|addresses| base >= KERNEL_MAP && addresses.is_sorted())
}
