//! Reading inputs within a limit, and writing outputs whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::draft::{self, Draft};
use crate::error::{Context, Result, bail};
use crate::units;

/// What messages call standard output.
pub(crate) const STDOUT: &str = "standard output";

/// The contents of `path`, unless it is longer than `limit`.
pub(crate) fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let attempt = format!("cannot read {}", path.display());
    let file = File::open(path).context(&attempt)?;
    let stated = file.metadata().context(&attempt)?.len();
    let mut bytes = Vec::new();
    if stated > limit || file.take(limit + 1).read_to_end(&mut bytes).context(&attempt)? as u64 > limit {
        bail!("{} is larger than the limit of {}", path.display(), units::size(limit));
    }
    Ok(bytes)
}

/// Refuses an `output` that is the same file as `input`, by whatever name.
pub(crate) fn keep_input(input: &Path, output: &Path) -> Result<()> {
    let identity = |path| fs::metadata(path).ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()));
    if identity(input).is_some() && identity(input) == identity(output) {
        bail!("the output would overwrite the input {}; choose another name with -o", input.display());
    }
    Ok(())
}

/// What messages call a file from [`temporary`].
pub(crate) fn temporary_name() -> String {
    format!("a temporary file in {} (TMPDIR chooses the folder)", std::env::temp_dir().display())
}

/// A file without a name.
pub(crate) fn temporary() -> Result<File> {
    tempfile::tempfile().context(format_args!("cannot make {}", temporary_name()))
}

/// `cause` with the name of what was written, and still of its kind.
pub(crate) fn failed_write(name: &str, cause: &io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("cannot write {name}: {cause}"))
}

/// A writer whose errors say what it writes to.
pub(crate) struct Named<W> {
    out: W,
    name: String,
}

impl<W> Named<W> {
    pub fn new(out: W, name: impl ToString) -> Self {
        Self { out, name: name.to_string() }
    }
}

impl<W: Write> Write for Named<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(bytes).map_err(|cause| failed_write(&self.name, &cause))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush().map_err(|cause| failed_write(&self.name, &cause))
    }
}

/// Runs `write` on `sink`, through a buffer.
pub(crate) fn write_buffered<T>(sink: Named<impl Write>, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let mut out = BufWriter::with_capacity(1 << 16, sink);
    let result = write(&mut out)?;
    out.flush()?;
    Ok(result)
}

/// Runs `write` so that `path` never holds half of its output. `-` is standard output.
pub(crate) fn write_whole<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let (name, attempt) = (path.display(), format!("cannot write {}", path.display()));
    if path == Path::new("-") {
        return write_buffered(Named::new(io::stdout().lock(), STDOUT), write);
    }
    if fs::metadata(path).is_ok_and(|file| !file.is_file()) {
        return write_buffered(Named::new(File::options().write(true).open(path).context(&attempt)?, name), write);
    }
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    // Publishing would refuse too, but only after all the work.
    drop(draft::claim(&path).context(&attempt)?);
    let draft = Draft::new(&path)?;
    let result = write_buffered(Named::new(&draft.file, name), write)?;
    draft.file.sync_data().context(&attempt)?;
    draft.publish(None).map(|()| result)
}
