//! Writing records for other programs, with one file per format.

pub(crate) mod csv;
pub(crate) mod jsonl;

use std::io::Write;
use std::path::Path;
use std::str::FromStr;

use super::Filter;
use super::matcher::Matcher;
use crate::error::{Error, Result, bail};
use crate::files;
use crate::recording::Recording;

/// What an export writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A recording, in whose accounts the records that were left out count as filtered.
    Gflow,
    /// One JSON object per line.
    Jsonl,
    /// A heading, then one row per record.
    Csv,
}

const CHOICES: &str = "gflow, jsonl or csv";

impl Format {
    /// The format that the extension of `path` names.
    pub fn of_path(path: impl AsRef<Path>) -> Result<Self> {
        match path.as_ref().extension() {
            Some(extension) => extension.to_string_lossy().parse(),
            None => bail!("{} has no extension to name a format; give --format {CHOICES}", path.as_ref().display()),
        }
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "gflow" => Ok(Self::Gflow),
            "jsonl" | "ndjson" => Ok(Self::Jsonl),
            "csv" => Ok(Self::Csv),
            _ => bail!("this guestflow does not export `{name}`; give --format {CHOICES}"),
        }
    }
}

impl Recording {
    /// Writes the records that pass `filter` to `path`, whole or not at all, and returns how many they are.
    ///
    /// `-` is standard output. The recording's own file is refused.
    pub fn export(&self, filter: &Filter, format: Format, path: impl AsRef<Path>) -> Result<u64> {
        self.protect(path.as_ref())?;
        // A mistake in the filter is not a failure to write.
        Matcher::new(self, filter)?;
        files::write_whole(path.as_ref(), |out| self.export_to(filter, format, out))
    }

    /// As [`export`](Self::export), to any writer.
    pub fn export_to(&self, filter: &Filter, format: Format, out: &mut dyn Write) -> Result<u64> {
        match format {
            Format::Gflow => self.copy(out, &Matcher::new(self, filter)?),
            Format::Jsonl => jsonl::write(self.records(filter)?, out),
            Format::Csv => csv::write(self, self.records(filter)?, out),
        }
    }

    /// Refuses an `output` that is this recording's file.
    pub(crate) fn protect(&self, output: &Path) -> Result<()> {
        self.path.as_deref().map_or(Ok(()), |input| files::keep_input(input, output))
    }
}
