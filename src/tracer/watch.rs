//! Reading what the guest shows, for the text that `until` waits for and for firmware that has nothing more to do.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use crate::config::Guest;
use crate::error::Error;
use crate::image::{Image, Target};
use crate::sync::lock;
use crate::vm::Ending;

/// No phrase is longer.
const KEPT: usize = 1024;

pub(super) struct Watch {
    /// Each with the end that it means. The one that the user waits for comes first.
    phrases: Vec<(String, Ending)>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The end of the console's text, without escape sequences.
    tail: Vec<u8>,
    escape: Escape,
    /// The first of the phrases that has been seen.
    seen: Option<usize>,
    has_output: bool,
}

#[derive(Default, Clone, Copy)]
enum Escape {
    #[default]
    Outside,
    Begun,
    InSequence,
}

impl Watch {
    pub fn new(guest: &Guest, image: &Image) -> Self {
        let fails = |path: &std::path::Path, fix: &str| {
            Ending::Failed(Error::new(format!("{}: the firmware found nothing to boot in it; {fix}", path.display())))
        };
        let of_firmware = match image.startup.as_ref().map(|startup| &startup.target) {
            Some(Target::Cdrom(_) | Target::Disk(_) | Target::FirstDrive) => {
                let by_bios = fails(&image.path, "install a boot loader on it, or try --firmware uefi");
                let by_uefi = fails(&image.path, "put a loader at EFI/BOOT/BOOTX64.EFI, or try --firmware bios");
                let shell = "\"EFI Internal Shell\"";
                vec![
                    ("No bootable device", by_bios.clone()),
                    ("This is not a bootable disk", by_bios),
                    (shell, by_uefi),
                ]
            }
            // OVMF goes on to its list of things to boot.
            Some(Target::Application(_)) => vec![("BdsDxe: ", Ending::PowerOff)],
            _ => Vec::new(),
        };
        let until = guest.until.iter().map(|text| (text.clone(), Ending::Stopped));
        let phrases = until.chain(of_firmware.into_iter().map(|(phrase, ending)| (phrase.into(), ending)));
        Self { phrases: phrases.collect(), state: Mutex::default() }
    }

    pub fn has_phrases(&self) -> bool {
        !self.phrases.is_empty()
    }

    /// Whether the guest has written to its console.
    pub fn has_output(&self) -> bool {
        lock(&self.state).has_output
    }

    /// The end that the console so far, or the text on the `screen`, calls for.
    pub fn ending(&self, screen: Option<&str>) -> Option<Ending> {
        let seen = &mut lock(&self.state).seen;
        *seen =
            seen.or_else(|| self.phrases.iter().position(|(phrase, _)| screen.is_some_and(|it| it.contains(phrase))));
        seen.map(|index| self.phrases[index].1.clone())
    }

    fn read(&self, bytes: &[u8]) {
        let State { tail, escape, seen, has_output } = &mut *lock(&self.state);
        *has_output |= !bytes.is_empty();
        for byte in bytes.iter().filter(|_| self.has_phrases()) {
            *escape = match (*escape, byte) {
                (_, 0x1b) => Escape::Begun,
                (Escape::Begun, b'[') | (Escape::InSequence, 0x20..0x40) => Escape::InSequence,
                (Escape::Outside, _) if *byte != b'\r' => {
                    tail.push(*byte);
                    *seen =
                        seen.or_else(|| self.phrases.iter().position(|(phrase, _)| tail.ends_with(phrase.as_bytes())));
                    Escape::Outside
                }
                _ => Escape::Outside,
            };
        }
        tail.drain(..tail.len().saturating_sub(KEPT));
    }
}

/// Passes the console's output on, and shows it to a [`Watch`].
pub(super) struct Watched<W>(pub W, pub Arc<Watch>);

impl<W: Write> Write for Watched<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.read(bytes);
        self.0.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::Protocol;

    #[test]
    fn a_text_is_seen_across_writes_and_colours_or_on_the_screen() {
        let guest = Guest { until: Some("OK done\n".into()), ..Guest::default() };
        let sees = |writes: &[&str], screen| {
            let watch = Arc::new(Watch::new(&guest, &Image::new(Protocol::Elf64, 0, Vec::new())));
            let mut console = Watched(Vec::new(), watch.clone());
            writes.iter().for_each(|text| console.write_all(text.as_bytes()).unwrap());
            assert_eq!(console.0, writes.concat().as_bytes());
            watch.ending(screen).is_some()
        };
        assert!(sees(&[&"x".repeat(5000), "\x1b[1;3", "2mO", "K\x1b[m done\r", "\nmore"], None));
        assert!(sees(&[], Some("1\nOK done\n")));
        assert!(!sees(&["OK", "  done\n"], Some("OK\ndone\n")));
    }
}
