//! The terminal as the guest's serial console.

use std::io::{self, IsTerminal, Write};

use rustix::termios::{self, LocalModes, OptionalActions, Termios};

use crate::text;

/// A background job that reads its terminal would be stopped.
pub(super) fn may_read_input() -> bool {
    termios::tcgetpgrp(io::stdin()).ok().is_none_or(|foreground| foreground == rustix::process::getpgrp())
}

/// While it lives, keys go to the guest at once and unechoed. Ctrl-C still ends the run.
pub(super) struct RawInput(Termios);

impl RawInput {
    pub fn begin() -> Option<Self> {
        let saved = termios::tcgetattr(io::stdin()).ok()?;
        let mut raw = saved.clone();
        raw.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(saved))
    }
}

impl Drop for RawInput {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Standard output. A pipe or file gets the guest's bytes as they are; a terminal gets text, colours and line editing,
/// and sees every other control sequence spelled out, so that a guest cannot leave it in a strange state.
pub(super) struct GuestOutput<W> {
    out: W,
    is_terminal: bool,
    has_colours: bool,
    /// The start of an escape sequence or of a UTF-8 character.
    unfinished: Vec<u8>,
    line_has_text: bool,
}

fn has_colours() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

impl<W> GuestOutput<W> {
    /// `out` leads to standard output.
    pub fn new(out: W) -> Self {
        Self {
            out,
            is_terminal: io::stdout().is_terminal(),
            has_colours: has_colours(),
            unfinished: Vec::new(),
            line_has_text: false,
        }
    }

    /// Appends to `shown` what a terminal may see, now that `byte` has come.
    fn filter(&mut self, byte: u8, shown: &mut Vec<u8>) {
        const LONGEST: usize = 32;
        self.unfinished.push(byte);
        let is_parameters =
            |bytes: &[u8]| bytes.len() < LONGEST && bytes.iter().all(|byte| matches!(byte, b'0'..=b'9' | b';' | b'='));
        match (&self.unfinished[..], str::from_utf8(&self.unfinished)) {
            ([0x1b], _) => return,
            ([0x1b, b'[', parameters @ ..], _) if is_parameters(parameters) => return,
            (_, Err(error)) if error.error_len().is_none() => return,
            // Firmware sets a mode, clears the screen and places the cursor, which here only starts a line.
            ([0x1b, b'[', .., b'H'], _) if std::mem::take(&mut self.line_has_text) => shown.extend(b"\r\n"),
            ([0x1b, b'[', .., b'H' | b'J'], _) => {}
            ([0x1b, b'[', parameters @ ..], _) if parameters.contains(&b'=') => {}
            ([0x1b, b'[', .., b'm'], _) if !self.has_colours => {}
            ([0x1b, b'[', .., b'm' | b'K' | b'C' | b'D'] | [b'\r' | 0x08], _) => shown.extend(&self.unfinished),
            (other, _) => {
                shown.extend(text::printable_lines(&text::from_guest(other)).bytes());
                self.line_has_text = byte != b'\n';
            }
        }
        self.unfinished.clear();
    }
}

impl<W: Write> Write for GuestOutput<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_terminal {
            return self.out.write(bytes);
        }
        let mut shown = Vec::new();
        bytes.iter().for_each(|byte| self.filter(*byte, &mut shown));
        self.out.write_all(&shown).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Switches off any colour that the guest has left on.
pub(super) fn reset_colours(out: &mut dyn Write) {
    if has_colours() {
        let _ = out.write_all(b"\x1b[m");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filtered(bytes: impl Iterator<Item = u8>, has_colours: bool) -> String {
        let mut output = GuestOutput { is_terminal: true, has_colours, ..GuestOutput::new(Vec::new()) };
        bytes.for_each(|byte| output.write_all(&[byte]).unwrap());
        String::from_utf8(output.out).unwrap()
    }

    #[test]
    fn a_terminal_gets_colours_but_no_other_control() {
        let shown = filtered("\x1b[1;31mé\r\n\x1b]0;title\x07\x1b[?1049h\u{9b}".bytes().chain([0xff]), true);
        assert_eq!(shown, "\x1b[1;31mé\r\n\\u{1b}]0;title\\u{7}\\u{1b}[?1049h\\u{9b}\\xff");
        assert_eq!(filtered("\x1b[1;31mred\x1b[m\x1b[K".bytes(), false), "red\x1b[K");
        assert_eq!(filtered("\x1b[2J\x1b[01;01H\x1b[=3hone\x1b[2;1H\x1b[3;1Htwo".bytes(), true), "one\r\ntwo");
    }
}
