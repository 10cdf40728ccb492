//! Text that remembers where it was written, so that a message can point at it.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use unicode_width::UnicodeWidthStr;

use crate::error::{Error, Result, bail};
use crate::{files, text};

const MAX_FILE: u64 = 16 << 20;

/// A probe file.
#[derive(Debug)]
pub(crate) struct ProbeFile {
    pub path: PathBuf,
    pub text: String,
}

impl ProbeFile {
    pub fn new(path: &Path, text: &str) -> Arc<Self> {
        Arc::new(Self { path: path.into(), text: text.trim_start_matches('\u{feff}').into() })
    }

    pub fn read(path: &Path) -> Result<Arc<Self>> {
        let bytes = files::read(path, MAX_FILE)?;
        match str::from_utf8(&bytes) {
            Ok(text) => Ok(Self::new(path, text)),
            Err(error) => {
                let line = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
                bail!("{}:{line}: this is not UTF-8 text; save the probe file as UTF-8", path.display())
            }
        }
    }

    /// `message`, under the file and line of `span`, with that line shown.
    pub fn error(&self, span: Range<usize>, message: &str) -> Error {
        let before = self.text.get(..span.start).unwrap_or(&self.text);
        let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
        let (number, column) = (before.matches('\n').count() + 1, before[line_start..].chars().count() + 1);
        let line = self.text[line_start..].lines().next().unwrap_or_default();
        let excerpt = excerpt(line, before.len() - line_start, span.len(), &number.to_string());
        Error::new(format!("{}:{number}:{column}: {message}\n{excerpt}", self.path.display()))
    }
}

/// The part of `line` around `start`, with `length` bytes underlined.
fn excerpt(line: &str, start: usize, length: usize, label: &str) -> String {
    const CONTEXT: usize = 60;
    let (before, rest) = line.split_at_checked(start).unwrap_or((line, ""));
    let (marked, after) = rest.split_at_checked(length).unwrap_or((rest, ""));
    let show = |part: &str, skip: usize| {
        let part: String = part.chars().skip(skip).take(CONTEXT).collect();
        text::printable(&part.replace('\t', " ")).into_owned()
    };
    let before = show(before, before.chars().count().saturating_sub(CONTEXT));
    let after = if marked.len() > CONTEXT { "...".into() } else { show(after, 0) };
    let marked = show(marked, 0);
    let (gutter, indent) = (" ".repeat(label.len()), " ".repeat(before.width()));
    format!("  {label} | {before}{marked}{after}\n  {gutter} | {indent}{}", "^".repeat(marked.width().max(1)))
}

/// A string from a probe file, a flag or a program.
#[derive(Debug, Clone)]
pub(crate) struct Text {
    pub text: String,
    /// Where its TOML value stands, quotes included.
    origin: Option<(Arc<ProbeFile>, Range<usize>)>,
}

impl Text {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into().trim().into(), origin: None }
    }

    pub(super) fn written(text: &str, source: &Arc<ProbeFile>, span: Range<usize>) -> Self {
        Self { origin: Some((source.clone(), span)), ..Self::new(text) }
    }

    /// An error about the whole text.
    pub fn error(&self, message: impl std::fmt::Display) -> Error {
        match self.origin {
            Some(_) => self.error_at(0..self.text.len(), &message.to_string()),
            None => Error::new(message.to_string()),
        }
    }

    /// An error about the bytes `span` of the text.
    pub fn error_at(&self, span: Range<usize>, message: &str) -> Error {
        let Some((source, value)) = &self.origin else {
            return Error::new(format!("{message}\n{}", excerpt(&self.text, span.start, span.len(), "")));
        };
        // With escapes in it, the value is not in the file verbatim, and all of it is marked.
        let start = source.text[value.clone()].find(&self.text).map(|offset| value.start + offset);
        source.error(start.map_or(value.clone(), |start| start + span.start..start + span.end), message)
    }
}
