//! Reading inputs within a limit, and writing outputs whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use tempfile::NamedTempFile;

use crate::error::{Context, Result, bail};
use crate::units;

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

/// A file that takes the place of `path` once it is persisted, and vanishes otherwise.
pub(crate) fn draft(path: &Path) -> Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let existing = fs::metadata(path).map(|file| file.permissions());
    tempfile::Builder::new()
        .prefix(".guestflow-")
        .permissions(existing.unwrap_or(Permissions::from_mode(0o666)))
        .tempfile_in(folder)
        .map_err(|error| error.kind())
        .context(format_args!("cannot write {}", path.display()))
}

/// Runs `write` so that `path` never holds half of its output. `-` is standard output.
pub(crate) fn write_whole<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let buffered = |sink: &mut dyn Write| {
        let mut out = BufWriter::with_capacity(1 << 16, sink);
        let result = write(&mut out)?;
        out.flush()?;
        Ok(result)
    };
    let attempt = format!("cannot write {}", path.display());
    if path == Path::new("-") {
        return buffered(&mut std::io::stdout().lock());
    }
    if fs::metadata(path).is_ok_and(|file| !file.is_file()) {
        return buffered(&mut File::options().write(true).open(path).context(&attempt)?);
    }
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let mut draft = draft(&path)?;
    let result = buffered(draft.as_file_mut()).context(&attempt)?;
    draft.as_file().sync_data().context(&attempt)?;
    draft.persist(&path).context(&attempt)?;
    Ok(result)
}
