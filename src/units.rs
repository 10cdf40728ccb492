//! Numbers, sizes and durations as people type and read them.

use std::time::Duration;

use crate::error::{Error, Result};

/// An unsigned integer in decimal, `0x` hex, `0o` octal or `0b` binary, with optional `_` between digits.
pub(crate) fn parse_number(text: &str) -> Option<u64> {
    let digits = text.trim().replace('_', "").to_ascii_lowercase();
    if !text.trim().starts_with(|c: char| c.is_ascii_digit()) || digits.contains('+') {
        return None;
    }
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2)]
        .into_iter()
        .find_map(|(prefix, radix)| Some((digits.strip_prefix(prefix)?, radix)));
    let (digits, radix) = prefixed.unwrap_or((&digits, 10));
    u64::from_str_radix(digits, radix).ok()
}

/// As [`parse_number`], with a minus sign giving the two's complement.
pub(crate) fn parse_offset(text: &str) -> Result<u64> {
    let number = match text.trim().strip_prefix('-') {
        Some(magnitude) => parse_number(magnitude).map(u64::wrapping_neg),
        None => parse_number(text),
    };
    number.ok_or_else(|| Error::new(format!("`{text}` is not a number; write one like 4096 or 0x1000")))
}

/// A decimal number and its unit, scaled exactly.
fn parse_scaled(text: &str, scale_of: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = text.trim().replace('_', "").to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let scaled = digits.checked_mul(scale_of(unit.trim())?.into())?;
    (scaled / 10u128.checked_pow(fraction.len().try_into().ok()?)?).try_into().ok()
}

/// A size in bytes, from text such as `256M`, `1.5 GiB` or `4096`.
pub(crate) fn parse_size(text: &str) -> Result<u64> {
    let scale = |unit: &str| match unit.trim_end_matches('b').trim_end_matches('i') {
        "" => Some(1),
        "k" => Some(1 << 10),
        "m" => Some(1 << 20),
        "g" => Some(1 << 30),
        "t" => Some(1 << 40),
        _ => None,
    };
    parse_number(text)
        .or_else(|| parse_scaled(text, scale))
        .ok_or_else(|| Error::new(format!("`{text}` is not a size; write one like 256M or 2G")))
}

/// A duration, from text such as `10s` or `1.5ms`. A bare number counts in `bare_unit`.
pub(crate) fn parse_duration(text: &str, bare_unit: Duration) -> Result<Duration> {
    let scale = |unit: &str| match unit {
        "" => Some(bare_unit.as_nanos() as u64),
        "ns" => Some(1),
        "us" | "µs" | "μs" => Some(1_000),
        "ms" => Some(1_000_000),
        "s" | "sec" => Some(1_000_000_000),
        "m" | "min" => Some(60_000_000_000),
        "h" => Some(3_600_000_000_000),
        _ => None,
    };
    parse_scaled(text, scale)
        .map(Duration::from_nanos)
        .ok_or_else(|| Error::new(format!("`{text}` is not a time; write one like 10s or 1.5ms (ns, us, ms, s, m, h)")))
}

/// Nanoseconds to three figures, in the unit that suits them.
pub(crate) fn duration(ns: u64) -> String {
    let (scale, unit) = match ns {
        0..1_000 => return format!("{ns}ns"),
        1_000..999_500 => (1e3, "us"),
        999_500..999_500_000 => (1e6, "ms"),
        _ => (1e9, "s"),
    };
    let value = ns as f64 / scale;
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}{unit}")
}

/// A moment in seconds, cut off after 1 to 9 `decimals`.
pub(crate) fn seconds(ns: u64, decimals: u32) -> String {
    let (fraction, width) = (ns % 1_000_000_000 / 10u64.pow(9 - decimals), decimals as usize);
    format!("{}.{fraction:0width$}", ns / 1_000_000_000)
}

/// A size in the largest binary unit that divides it.
pub(crate) fn size(bytes: u64) -> String {
    let unit = [(30, "G"), (20, "M"), (10, "K")].into_iter().find(|(shift, _)| bytes.trailing_zeros() >= *shift);
    unit.map_or_else(|| format!("{bytes} bytes"), |(shift, unit)| format!("{}{unit}", bytes >> shift))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_people_type() {
        assert_eq!(parse_number(" 0X1F "), Some(31));
        assert_eq!(parse_number("1_000"), Some(1000));
        assert_eq!(parse_number("_1"), None);
        assert_eq!(parse_size("1.5 GiB").unwrap(), 3 << 29);
        assert_eq!(parse_size("256mb").unwrap(), 256 << 20);
        assert!(parse_size("99999999999T").is_err());
        assert_eq!(parse_duration("1.000001ms", Duration::ZERO).unwrap().as_nanos(), 1_000_001);
        assert_eq!(parse_duration("2", Duration::from_secs(1)).unwrap().as_secs(), 2);
        assert_eq!([999, 1_000, 12_345, 999_999].map(duration), ["999ns", "1.00us", "12.3us", "1.00ms"]);
        assert_eq!([6, 9].map(|decimals| seconds(2_000_045_678, decimals)), ["2.000045", "2.000045678"]);
    }
}
