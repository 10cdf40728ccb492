//! Showing untrusted text, and helping with mistyped names.

use std::borrow::Cow;
use std::fmt::Write;

/// `text` with every character that could steer a terminal written as an escape.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    escape(text, |_| false)
}

/// As [`printable`], for text of several lines.
pub(crate) fn printable_lines(text: &str) -> Cow<'_, str> {
    escape(text, |c| c == '\n' || c == '\t')
}

/// Control characters, and those that reorder the text around them.
pub(crate) fn steers_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, keep: impl Fn(char) -> bool) -> Cow<'_, str> {
    let unsafe_to_show = |c| steers_terminal(c) && !keep(c);
    if !text.contains(unsafe_to_show) {
        return text.into();
    }
    let mut escaped = String::new();
    for c in text.chars() {
        if unsafe_to_show(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

/// Guest bytes as text. A byte that is not UTF-8 becomes `\xNN`, so that none is lost.
pub(crate) fn from_guest(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// As [`from_guest`], and different bytes never give the same text: a backslash that would read as the start of an
/// escape becomes `\x5c`.
pub(crate) fn reversible(bytes: &[u8]) -> String {
    let reads_as_escape = |after: &[u8]| matches!(after, [b'x', b'8' | b'9' | b'a'..=b'f', b'0'..=b'9' | b'a'..=b'f', ..] | [b'x', b'5', b'c', ..]);
    let mut parts = bytes.split(|byte| *byte == b'\\');
    let first = from_guest(parts.next().unwrap_or_default());
    parts.fold(first, |text, part| text + if reads_as_escape(part) { "\\x5c" } else { "\\" } + &from_guest(part))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

/// "; did you mean `NAME`?" for the candidate nearest to `wrong`, or nothing if there are none.
pub(crate) fn suggestion<S: AsRef<str>>(wrong: &str, candidates: impl IntoIterator<Item = S>) -> String {
    nearest(wrong, candidates).map_or_else(String::new, |name| format!("; did you mean `{}`?", name.as_ref()))
}

/// The first of the candidates that take the fewest edits to make `wrong` of.
pub(crate) fn nearest<S: AsRef<str>>(wrong: &str, candidates: impl IntoIterator<Item = S>) -> Option<S> {
    // Edit distance is quadratic, and names come from untrusted files.
    let head = |name: &str| name.chars().take(64).collect::<String>().to_lowercase();
    let wrong = head(wrong);
    candidates.into_iter().min_by_key(|name| {
        // A bare word is likelier to mean the last part of a C++ or Rust path than any whole name.
        let name = name.as_ref();
        let name = head(if wrong.contains("::") { name } else { name.rsplit("::").next().unwrap_or(name) });
        let shared = name.bytes().zip(wrong.bytes()).take_while(|(a, b)| a == b).count();
        (strsim::osa_distance(&wrong, &name), std::cmp::Reverse(shared))
    })
}

/// `f`, or `f+0x12` for a place `offset` bytes into it.
pub(crate) fn label(function: &str, offset: u64) -> String {
    if offset == 0 { function.into() } else { format!("{function}+{offset:#x}") }
}

/// The last part of a path in debug information.
pub(crate) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// "1 site", "2 sites".
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_become_text() {
        assert_eq!(printable("a\x1b[2J\u{9b}\n\u{202e}é"), "a\\u{1b}[2J\\u{9b}\\n\\u{202e}é");
        assert_eq!(from_guest(b"caf\xc3\xa9\xff"), "café\\xff");
    }

    #[test]
    fn different_bytes_give_different_text() {
        assert_eq!(reversible(br"C:\x64\caf\xe9"), r"C:\x64\caf\x5cxe9");
        const ALPHABET: &[u8] = b"\\x5ce9\xe9";
        let mut all = vec![Vec::new()];
        for _ in 0..5 {
            all = all.iter().flat_map(|start| ALPHABET.iter().map(|byte| [start, &[*byte][..]].concat())).collect();
            all.push(Vec::new());
        }
        all.extend([br"\x5cxe9".into(), br"\x5cx5c".into()]);
        let texts = std::collections::BTreeSet::from_iter(all.iter().map(|bytes| reversible(bytes)));
        assert_eq!(texts.len(), all.len());
    }
}
