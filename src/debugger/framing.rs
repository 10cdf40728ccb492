//! The remote protocol's packets as bytes: `$`, a body, `#` and a checksum.

use std::io::{BufRead, Read};

/// The longest packet that a debugger is told it may send.
pub(super) const MAX_PACKET: usize = 1 << 14;
const ESCAPE: u8 = b'}';

#[derive(Debug, PartialEq)]
pub(super) enum Message {
    Packet(Vec<u8>),
    /// A packet with a wrong checksum, or one that is too long.
    Damaged,
    /// Our last packet arrived damaged.
    Resend,
    Interrupt,
}

fn checksum(body: &[u8]) -> u8 {
    body.iter().fold(0, |sum, byte| sum.wrapping_add(*byte))
}

pub(super) fn frame(body: &[u8]) -> Vec<u8> {
    [b"$", body, format!("#{:02x}", checksum(body)).as_bytes()].concat()
}

/// `None` at the end of the connection.
pub(super) fn receive(input: &mut impl BufRead) -> Option<Message> {
    loop {
        match input.bytes().next()?.ok()? {
            b'$' => break,
            b'-' => return Some(Message::Resend),
            3 => return Some(Message::Interrupt),
            _ => {}
        }
    }
    let (mut body, mut stated) = (Vec::new(), [0; 2]);
    input.take(2 * MAX_PACKET as u64).read_until(b'#', &mut body).ok()?;
    let is_whole = body.pop() == Some(b'#') || input.skip_until(b'#').map(|_| false).ok()?;
    input.read_exact(&mut stated).ok()?;
    // Only a packet that was cut off has the start of the next within it.
    body.drain(..body.iter().rposition(|byte| *byte == b'$').map_or(0, |start| start + 1));
    let is_intact = is_whole && from_hex(&stated) == Some(vec![checksum(&body)]);
    Some(if is_intact { Message::Packet(body) } else { Message::Damaged })
}

pub(super) fn escape(bytes: &[u8]) -> Vec<u8> {
    let escaped = |byte: &u8| if b"#$*}".contains(byte) { vec![ESCAPE, byte ^ 0x20] } else { vec![*byte] };
    bytes.iter().flat_map(escaped).collect()
}

pub(super) fn unescape(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.iter().copied();
    // People who type JSON by hand leave its last brace as it is.
    let next =
        || bytes.next().map(|byte| if byte == ESCAPE { bytes.next().map_or(byte, |it| it ^ 0x20) } else { byte });
    std::iter::from_fn(next).collect()
}

pub(super) fn from_hex(digits: &[u8]) -> Option<Vec<u8>> {
    let (pairs, []) = digits.as_chunks::<2>() else { return None };
    pairs.iter().map(|pair| Some(number(str::from_utf8(pair).ok()?)? as u8)).collect()
}

pub(super) fn number(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_costs_one_packet() {
        let long = frame(&[b'0'; 3 * MAX_PACKET]);
        let bytes = [b"+$qC#b4junk$qC#00-\x03$qC#zz", &long[..], b"$cut$g#67$m0"].concat();
        let mut input = &bytes[..];
        let packet = |body: &str| Message::Packet(body.into());
        let [damaged, bad_digits, too_long] = [(); 3].map(|()| Message::Damaged);
        let expected = [packet("qC"), damaged, Message::Resend, Message::Interrupt, bad_digits, too_long, packet("g")];
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| receive(&mut input))), expected);
    }

    #[test]
    fn every_byte_survives_escaping() {
        let all = Vec::from_iter(0..=255);
        assert_eq!(escape(b"{#}"), b"{}\x03}]");
        assert_eq!(unescape(&escape(&all)), all);
    }
}
