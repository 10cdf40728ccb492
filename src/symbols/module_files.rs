//! Finding the files of kernel modules.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};

/// How deep to look for modules in a folder.
const MAX_DEPTH: usize = 12;

/// Each of `paths`, or the modules below it. Links to folders within it are not followed.
pub(crate) fn list(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    paths.iter().try_for_each(|path| add(path, 0, &mut files)).map(|()| files)
}

/// What the kernel calls the module in this file.
pub(crate) fn name(path: &Path) -> String {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    file_name.split(".ko").next().unwrap_or_default().replace('-', "_")
}

fn add(path: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    let found = if depth == 0 { fs::metadata(path) } else { fs::symlink_metadata(path) }.context(path.display())?;
    if found.is_dir() && depth < MAX_DEPTH {
        for entry in fs::read_dir(path).context(path.display())? {
            add(&entry?.path(), depth + 1, files)?;
        }
    } else if depth == 0 || path.file_name().is_some_and(|name| name.to_string_lossy().contains(".ko")) {
        files.push(path.into());
    }
    Ok(())
}
