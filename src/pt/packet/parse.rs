//! From bytes to packets.

use super::{Ip, Packet};
use crate::bytes::little_endian;
use crate::x86::Bitness;

pub(crate) const PSB: [u8; 16] = *b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Malformed {
    /// The bytes end within the packet.
    Cut,
    Unknown,
}

/// What the meaning of a packet takes from those before it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Parser {
    last_ip: u64,
    /// Within a block, some bytes that would be a TNT start an item of this size.
    item_size: Option<u8>,
}

/// Where the first PSB in `bytes` starts. The packet before it may end in the same pattern, so the last fit counts.
pub(crate) fn find_psb(bytes: &[u8]) -> Option<usize> {
    let first = bytes.windows(PSB.len()).position(|window| window == PSB)?;
    let pairs = bytes[first..].chunks(2).take_while(|pair| *pair == &PSB[..2]).take(PSB.len()).count();
    Some(first + pairs * 2 % PSB.len())
}

/// The little-endian number of `size` bytes at `start`.
fn number(bytes: &[u8], start: usize, size: usize) -> Result<u64, Malformed> {
    bytes.get(start..start + size).map(little_endian).ok_or(Malformed::Cut)
}

/// The highest bit that is set marks where the branches start.
fn tnt(payload: u64) -> Result<Packet, Malformed> {
    let count = payload.checked_ilog2().ok_or(Malformed::Unknown)?;
    Ok(Packet::Tnt { bits: payload ^ 1 << count, count: count as u8 })
}

impl Parser {
    /// The bits and their count, if `byte` is a whole TNT packet.
    #[inline]
    pub fn short_tnt(&self, byte: u8) -> Option<(u64, u8)> {
        (byte & 1 == 0 && byte > 2 && self.item_size.is_none()).then(|| (u64::from(byte >> 1), byte.ilog2() as u8 - 1))
    }

    /// The packet that `bytes` start with, and its size.
    #[inline]
    pub fn parse(&mut self, bytes: &[u8]) -> Result<(Packet, usize), Malformed> {
        let first = *bytes.first().ok_or(Malformed::Cut)?;
        let (packet, size) = match (first, self.item_size) {
            (0x00, _) => (Packet::Pad, 1),
            (0x02, _) => extended(bytes)?,
            (_, Some(size)) if first & 7 == 4 => {
                (Packet::Bip { id: first >> 3, payload: number(bytes, 1, size.into())? }, 1 + usize::from(size))
            }
            _ if first & 1 == 0 => (tnt(u64::from(first >> 1))?, 1),
            _ if first & 3 == 3 => cycles(bytes)?,
            (0x19, _) => (Packet::Tsc(number(bytes, 1, 7)?), 8),
            (0x59, _) => (Packet::Mtc(number(bytes, 1, 1)? as u8), 2),
            (0x99, _) => (mode(number(bytes, 1, 1)?)?, 2),
            (0xd9, _) => trigger(bytes)?,
            _ => self.with_ip(bytes)?,
        };
        use Packet::*;
        match packet {
            Psb | Overflow => *self = Self::default(),
            Bbp { item_size, .. } => self.item_size = Some(item_size),
            Bip { .. } | Fup(_) | ExStop { .. } | Pwre(_) | Pwrx(_) => {}
            _ if packet.is_filler() => {}
            _ => self.item_size = None,
        }
        Ok((packet, size))
    }

    #[inline]
    fn with_ip(&mut self, bytes: &[u8]) -> Result<(Packet, usize), Malformed> {
        let packet = match bytes[0] & 0x1f {
            0x01 => Packet::Disable,
            0x0d => Packet::Tip,
            0x11 => Packet::Enable,
            0x1d => Packet::Fup,
            _ => return Err(Malformed::Unknown),
        };
        const SIGN_EXTENDED: u8 = 3;
        let form = bytes[0] >> 5;
        let size = match form {
            0 => return Ok((packet(Ip { addr: None, payload: 0 }), 1)),
            1 => 2,
            2 => 4,
            SIGN_EXTENDED | 4 => 6,
            6 => 8,
            _ => return Err(Malformed::Unknown),
        };
        let payload = number(bytes, 1, size)?;
        self.last_ip = match form {
            SIGN_EXTENDED => ((payload << 16) as i64 >> 16) as u64,
            _ => self.last_ip & !(u64::MAX >> (64 - 8 * size)) | payload,
        };
        Ok((packet(Ip { addr: Some(self.last_ip), payload }), 1 + size))
    }
}

fn extended(bytes: &[u8]) -> Result<(Packet, usize), Malformed> {
    let second = number(bytes, 1, 1)?;
    let (payload, has_ip) = (|size| number(bytes, 2, size), second & 0x80 != 0);
    Ok(match second {
        0x82 if bytes.starts_with(&PSB) => (Packet::Psb, PSB.len()),
        0x82 if PSB.starts_with(bytes) => return Err(Malformed::Cut),
        0x23 => (Packet::PsbEnd, 2),
        0xa3 => (tnt(payload(6)?)?, 8),
        0x43 => (Packet::Pip { cr3: payload(6)? >> 1 << 5, is_guest: payload(1)? & 1 == 1 }, 8),
        0xc8 => (Packet::Vmcs(payload(5)? << 12), 7),
        0xf3 => (Packet::Overflow, 2),
        0x83 => (Packet::Stop, 2),
        0x73 => (Packet::Tma { crystal: payload(2)? as u16, fast: number(bytes, 5, 2)? as u16 & 0x1ff }, 7),
        0x03 => (Packet::Cbr(payload(2)? as u8), 4),
        0x12 | 0x92 => (Packet::Ptw { payload: payload(4)?, has_ip }, 6),
        0x32 | 0xb2 => (Packet::Ptw { payload: payload(8)?, has_ip }, 10),
        0x62 | 0xe2 => (Packet::ExStop { has_ip }, 2),
        0xc2 => (Packet::Mwait(payload(8)?), 10),
        0x22 => (Packet::Pwre(payload(2)?), 4),
        0xa2 => (Packet::Pwrx(payload(5)?), 7),
        0xc3 if payload(1)? == 0x88 => (Packet::Mnt(number(bytes, 3, 8)?), 11),
        0x63 => (Packet::Bbp { kind: payload(1)? as u8 & 0x1f, item_size: 8 >> (payload(1)? >> 7) }, 3),
        0x33 | 0xb3 => (Packet::Bep { has_ip }, 2),
        0x13 => {
            let [kind, vector] = (payload(2)? as u16).to_le_bytes();
            (Packet::Cfe { kind: kind & 0x1f, vector, has_ip: kind & 0x80 != 0 }, 4)
        }
        0x53 => (Packet::Evd { kind: payload(1)? as u8 & 0x3f, payload: number(bytes, 3, 8)? }, 11),
        _ => return Err(Malformed::Unknown),
    })
}

fn cycles(bytes: &[u8]) -> Result<(Packet, usize), Malformed> {
    let (mut cycles, mut size, mut has_more) = (u64::from(bytes[0] >> 3), 1, bytes[0] & 4 != 0);
    while has_more {
        let byte = number(bytes, size, 1)?;
        cycles |= (byte >> 1).checked_shl(7 * size as u32 - 2).ok_or(Malformed::Unknown)?;
        (size, has_more) = (size + 1, byte & 1 == 1);
    }
    Ok((Packet::Cyc(cycles), size))
}

fn mode(payload: u64) -> Result<Packet, Malformed> {
    let exec = |bitness| Ok(Packet::Mode { bitness, interrupts: payload & 4 != 0 });
    match (payload >> 5, payload & 3) {
        (0, 0) => exec(Bitness::Bits16),
        (0, 1) => exec(Bitness::Bits64),
        (0, 2) => exec(Bitness::Bits32),
        (1, bits @ 0..=2) => Ok(Packet::Tsx { is_active: bits == 1, is_aborted: bits == 2 }),
        _ => Err(Malformed::Unknown),
    }
}

fn trigger(bytes: &[u8]) -> Result<(Packet, usize), Malformed> {
    let [flags, triggers] = (number(bytes, 1, 2)? as u16).to_le_bytes();
    let instructions = if flags & 0x40 != 0 { Some(number(bytes, 3, 2)? as u16) } else { None };
    Ok((Packet::Trig { triggers, instructions, has_ip: flags & 0x80 != 0 }, if instructions.is_some() { 5 } else { 3 }))
}
