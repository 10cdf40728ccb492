//! The export formats and their names.

use std::path::Path;
use std::str::FromStr;

use crate::error::{Error, Result, bail};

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
    /// The folded stacks of [`Recording::profile`](crate::Recording::profile).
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

    /// Whether it holds the branch trace's instructions instead of records.
    pub(crate) fn is_branch_trace(self) -> bool {
        matches!(self, Self::Perf | Self::Lldb | Self::CompactLldb)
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
