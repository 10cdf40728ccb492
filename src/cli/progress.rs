//! A bar on the terminal while a long read goes on.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

/// A read that ends sooner shows no bar.
const DELAY: Duration = Duration::from_millis(500);

/// It draws on standard error, and only if that is a terminal.
static BAR: LazyLock<ProgressBar> = LazyLock::new(|| {
    let style = ProgressStyle::with_template("reading {wide_bar} {percent:>3}%");
    ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
});

pub(super) fn show(done: u64, total: u64) {
    if !BAR.is_finished() && BAR.elapsed() > DELAY {
        BAR.set_length(total);
        BAR.set_position(done);
    }
}

/// Takes the bar away for good.
pub(super) fn clear() {
    BAR.finish_and_clear();
}

/// Keeps the bar out of the way of what `print` writes.
pub(super) fn suspend<T>(print: impl FnOnce() -> T) -> T {
    if BAR.length().is_some() { BAR.suspend(print) } else { print() }
}

/// Standard output, which takes the bar's place if it goes to a terminal.
pub(super) struct Stdout(pub io::StdoutLock<'static>);

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.is_terminal() {
            clear();
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
