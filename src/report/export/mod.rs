//! Writing records for other programs, with one file per format.

pub(crate) mod csv;
mod flamegraph;
mod folded;
mod format;
mod html;
pub(crate) mod jsonl;
mod lcov;
mod parquet;
mod perfetto;

use std::io::Write;
use std::path::Path;

pub use self::format::Format;
use super::filter::Matcher;
use super::{Filter, Profile};
use crate::error::{Result, bail};
use crate::pt::exchange::export::{Export, Reader};
use crate::recording::Recording;
use crate::{draft, files};

const NEEDS_A_PATH: &str = "this export is several files; name a place for them with -o";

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
        let matcher = Matcher::new(self, filter)?;
        if !format.is_branch_trace() {
            return files::write_whole(path, |out| self.export_to(filter, format, out));
        } else if path == Path::new("-") {
            bail!("{NEEDS_A_PATH}");
        }
        let folder = if format == Format::Perf { path.with_added_extension("code") } else { path.into() };
        draft::fill_folder(&folder, || self.export_branch_trace(&matcher, format, path))
    }

    /// Returns how many instructions it wrote.
    fn export_branch_trace(&self, matcher: &Matcher, format: Format, path: &Path) -> Result<u64> {
        let (trace, reader) = (self.branch_trace()?, if format == Format::Perf { Reader::Perf } else { Reader::Lldb });
        let export =
            Export::new(&trace, reader, &|vcpu, time_ns, addr, task| matcher.includes_item(vcpu, time_ns, addr, task))?;
        match format {
            Format::Perf => export.write_perf(path)?,
            _ => export.write_lldb(path, format == Format::CompactLldb)?,
        }
        Ok(export.instructions)
    }

    /// As [`export`](Self::export), to any writer.
    pub fn export_to(&self, filter: &Filter, format: Format, out: &mut dyn Write) -> Result<u64> {
        match format {
            Format::Gflow => self.copy(out, &Matcher::new(self, filter)?),
            Format::Jsonl => jsonl::write(self.records(filter)?, out),
            Format::Csv => csv::write(self, self.records(filter)?, out),
            Format::Parquet => parquet::write(self, filter, out),
            Format::Perfetto => perfetto::write(self, filter, out),
            Format::Folded => self.profile(filter, None)?.write(format, out),
            Format::Flamegraph => self.profile_to_draw(filter)?.write(format, out),
            Format::Lcov => lcov::write(self, filter, out),
            Format::Html => html::write(self, filter, out),
            Format::Perf | Format::Lldb | Format::CompactLldb => bail!("{NEEDS_A_PATH}"),
        }
    }

    /// Refuses an `output` that is this recording's file.
    pub(crate) fn protect(&self, output: &Path) -> Result<()> {
        self.path.as_deref().map_or(Ok(()), |input| files::keep_input(input, output))
    }
}
