//! Writing records for other programs, with one file per format.

mod branches;
pub(crate) mod csv;
mod flamegraph;
mod folded;
mod html;
pub(crate) mod jsonl;
mod lcov;
mod parquet;
mod perfetto;

use std::io::Write;
use std::path::Path;
use std::str::FromStr;

use super::filter::Matcher;
use super::{Filter, Profile};
use crate::error::{Error, Result, bail};
use crate::recording::Recording;
use crate::{draft, files};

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
    /// A table with a typed column for each captured value, and the run's id.
    Parquet,
    /// A trace for Perfetto, with calls and ranges as slices.
    Perfetto,
    /// The folded stacks of [`Recording::profile`].
    Folded,
    /// The same as a picture, in SVG.
    Flamegraph,
    /// The counts of lines and functions, for `genhtml`.
    Lcov,
    /// A page that works offline, with at most 200,000 records.
    Html,
    /// The branch trace as a `perf.data` file, with its code in a folder beside it.
    Perf,
    /// The branch trace as a folder for LLDB's `trace load`.
    Lldb,
    /// The same, with only the code that ran.
    CompactLldb,
}

/// Each format's name, then its other names and extensions.
const NAMES: &[(Format, &[&str])] = &[
    (Format::Gflow, &["gflow"]),
    (Format::Jsonl, &["jsonl", "ndjson"]),
    (Format::Csv, &["csv"]),
    (Format::Parquet, &["parquet"]),
    (Format::Perfetto, &["perfetto", "pftrace", "perfetto-trace"]),
    (Format::Folded, &["folded"]),
    (Format::Flamegraph, &["flamegraph", "svg"]),
    (Format::Lcov, &["lcov", "info"]),
    (Format::Html, &["html", "htm"]),
    (Format::Perf, &["perf", "data"]),
    (Format::Lldb, &["lldb"]),
];

impl Format {
    /// The format that the extension of `path` names.
    pub fn of_path(path: impl AsRef<Path>) -> Result<Self> {
        let (path, choices) = (path.as_ref(), Self::choices());
        match path.extension() {
            Some(extension) => extension.to_string_lossy().parse(),
            None => bail!("{} has no extension to name a format; give --format with one of {choices}", path.display()),
        }
    }

    pub(crate) fn choices() -> String {
        Vec::from_iter(NAMES.iter().map(|(_, names)| names[0])).join(", ")
    }

    pub(crate) fn is_text(self) -> bool {
        !matches!(self, Self::Gflow | Self::Parquet | Self::Perfetto)
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match NAMES.iter().find(|(_, names)| names.iter().any(|known| known.eq_ignore_ascii_case(name.trim()))) {
            Some((format, _)) => Ok(*format),
            None => bail!("this guestflow does not export `{name}`; give --format with one of {}", Self::choices()),
        }
    }
}

impl Profile {
    /// Writes it as [`Format::Flamegraph`], or else folded, and returns how many records went into it.
    pub(crate) fn write(&self, format: Format, out: &mut dyn Write) -> Result<u64> {
        if format == Format::Flamegraph { self.write_svg(out) } else { self.write_folded(out) }.map(|()| self.records)
    }
}

impl Recording {
    /// Writes the records that pass `filter` to `path`, whole or not at all, and returns how many went into it.
    ///
    /// `-` is standard output. The recording's own file is refused, and so is one that a run is writing.
    pub fn export(&self, filter: &Filter, format: Format, path: impl AsRef<Path>) -> Result<u64> {
        let path = path.as_ref();
        self.protect(path)?;
        // A mistake in the filter is found before anything is written.
        Matcher::new(self, filter)?;
        if !format.is_branch_trace() {
            return files::write_whole(path, |out| self.export_to(filter, format, out));
        } else if path == Path::new("-") {
            bail!("{}", branches::NEEDS_A_PATH);
        }
        let folder = if format == Format::Perf { path.with_added_extension("code") } else { path.into() };
        draft::fill_folder(&folder, || branches::write(self, filter, format, path))
    }

    /// As [`export`](Self::export), to any writer.
    pub fn export_to(&self, filter: &Filter, format: Format, out: &mut dyn Write) -> Result<u64> {
        match format {
            Format::Gflow => self.copy(out, &Matcher::new(self, filter)?),
            Format::Jsonl => jsonl::write(self.records(filter)?, out),
            Format::Csv => csv::write(self, self.records(filter)?, out),
            Format::Parquet => parquet::write(self, filter, out),
            Format::Perfetto => perfetto::write(self, filter, out),
            Format::Folded | Format::Flamegraph => self.profile(filter, None)?.write(format, out),
            Format::Lcov => lcov::write(self, filter, out),
            Format::Html => html::write(self, filter, out),
            Format::Perf | Format::Lldb | Format::CompactLldb => bail!("{}", branches::NEEDS_A_PATH),
        }
    }

    /// Refuses an `output` that is this recording's file.
    pub(crate) fn protect(&self, output: &Path) -> Result<()> {
        self.path.as_deref().map_or(Ok(()), |input| files::keep_input(input, output))
    }
}
