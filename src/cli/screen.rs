//! Showing the guest's text screen for as long as its console is silent.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::sync::lock;
use crate::tracer::Tracer;

const INTERVAL: Duration = Duration::from_millis(50);

/// Standard output, which the screen gives up to the console at that one's first byte.
#[derive(Clone)]
pub(super) struct ScreenView<W> {
    out: W,
    /// What the terminal shows of the screen; `None` once the console has taken over.
    shown: Arc<Mutex<Option<String>>>,
}

impl<W: Write + Clone + Send + 'static> ScreenView<W> {
    pub fn new(out: W) -> Self {
        Self { out, shown: Arc::new(Mutex::new(Some(String::new()))) }
    }

    /// Redraws the screen in place on a terminal of so many `rows`, until the run ends.
    pub fn follow(&self, tracer: Arc<Tracer>, rows: usize) -> io::Result<()> {
        let mut view = self.clone();
        let redraw = move || {
            while let Some(text) = tracer.screen_text().or(Some(String::new())).filter(|_| !tracer.has_ended())
                && view.draw(&text, rows, false)
            {
                std::thread::sleep(INTERVAL);
            }
        };
        std::thread::Builder::new().spawn(redraw).map(drop)
    }

    /// Leaves the last screen in the output.
    pub fn finish(&mut self, text: &str) {
        self.draw(text, usize::MAX, true);
    }

    /// False once the console has taken over.
    fn draw(&mut self, text: &str, rows: usize, is_last: bool) -> bool {
        let state = &mut *lock(&self.shown);
        let Some(shown) = state else { return false };
        let hidden = (text.lines().count() + 1).saturating_sub(rows);
        let text = String::from_iter(text.split_inclusive('\n').skip(hidden));
        if text != *shown {
            let erase =
                if shown.is_empty() { String::new() } else { format!("\r\x1b[{}A\x1b[J", shown.lines().count()) };
            // A line that wrapped could not be erased.
            let [cut, wrap] = if is_last { ["", ""] } else { ["\x1b[?7l", "\x1b[?7h"] };
            let _ = self.out.write_all(format!("{erase}{cut}{text}{wrap}").as_bytes());
        }
        *state = (!is_last).then_some(text);
        true
    }
}

impl<W: Write> Write for ScreenView<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        *lock(&self.shown) = None;
        self.out.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_screen_is_redrawn_in_place_until_the_console_speaks() {
        let mut view = ScreenView::new(Vec::new());
        assert!(view.draw("a\nb\nc\n", 3, false) && view.draw("a\nb\nc\n", 3, false));
        view.finish("d\n");
        assert_eq!(view.out, b"\x1b[?7lb\nc\n\x1b[?7h\r\x1b[2A\x1b[Jd\n");

        let mut view = ScreenView::new(Vec::new());
        view.write_all(b"hello").unwrap();
        view.finish("d\n");
        assert_eq!(view.out, b"hello");
    }
}
