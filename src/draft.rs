//! Outputs under way, which leave nothing behind however the process ends.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, OFlags, linkat};
use tempfile::{NamedTempFile, TempPath};

use crate::error::{Context, Result};

/// A file that takes the place of its path once it is published, and vanishes otherwise.
///
/// It never replaces a file that is locked, as a run's recording is.
pub(crate) struct Draft {
    pub file: File,
    path: PathBuf,
    /// A name of its own, on a file system that cannot do without, such as NFS.
    hidden: Option<(TempPath, Cleaner)>,
}

impl Draft {
    pub fn new(path: &Path) -> Result<Self> {
        Self::unnamed(path).or_else(|_| Self::named(path)).context(format_args!("cannot write {}", path.display()))
    }

    fn unnamed(path: &Path) -> io::Result<Self> {
        let file = options(path).custom_flags(OFlags::TMPFILE.bits() as i32).open(folder_of(path))?;
        // Without /proc it could never get a name.
        fs::metadata(own_path(&file))?;
        Ok(Self { file, path: path.into(), hidden: None })
    }

    fn named(path: &Path) -> io::Result<Self> {
        let (file, name) = hide_beside(path, |name| options(path).create_new(true).open(name))?.into_parts();
        let cleaner = Cleaner::new(&name);
        Ok(Self { file, path: path.into(), hidden: Some((name, cleaner)) })
    }

    /// Gives the file its name. `own` is a file that the caller has locked, and that may be replaced all the same.
    pub fn publish(self, own: Option<&File>) -> Result<()> {
        let path = self.path.clone();
        self.take_place(own).context(format_args!("cannot write {}", path.display()))
    }

    fn take_place(self, own: Option<&File>) -> io::Result<()> {
        let path = &self.path;
        let link = |name: &Path| io::Result::Ok(linkat(CWD, own_path(&self.file), CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        // Of two that find the name free, only one may get it. A hidden file is renamed, and so needs a stand-in to
        // claim: on NFS and 9p, an open file does not survive the loss of the name that it was opened by.
        if self.hidden.is_some() {
            drop(File::create_new(path));
        } else if link(path).is_ok() {
            return Ok(());
        }
        let _claim = if own.is_some_and(|own| is_at(own, path)) { None } else { claim(path)? };
        match self.hidden {
            Some((name, _cleaner)) => Ok(name.persist(path)?),
            None => Ok(hide_beside(path, link)?.into_temp_path().persist(path)?),
        }
    }
}

fn options(path: &Path) -> fs::OpenOptions {
    let mode = fs::metadata(path).map_or(0o666, |existing| existing.mode());
    File::options().read(true).write(true).mode(mode).clone()
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn own_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn hide_beside<T>(path: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<NamedTempFile<T>> {
    tempfile::Builder::new().prefix(".guestflow-").make_in(folder_of(path), make)
}

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |file: fs::Metadata| (file.dev(), file.ino());
    file.metadata().map(identity).ok() == fs::metadata(path).map(identity).ok()
}

/// Locks the file at `path`, so that nobody else replaces it at the same time. An error if a run is writing it.
pub(crate) fn claim(path: &Path) -> io::Result<Option<File>> {
    const TRIES: u32 = 50;
    // Not every file system has locks.
    let is_held = |outcome| matches!(outcome, Err(TryLockError::WouldBlock));
    // A follower or another claim holds a lock for a moment only, and a run's new file is locked before it is there.
    for _ in 0..TRIES {
        let file = match File::open(path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => return Ok(None),
            file => file?,
        };
        // NFS gives a reader the first kind of lock only.
        if !is_held(file.try_lock_shared()) && !is_held(file.try_lock()) && is_at(&file, path) {
            return Ok(Some(file));
        }
        drop(file);
        std::thread::sleep(Duration::from_millis(2));
    }
    Err(io::Error::other("another run is recording to it; wait for its end, or choose another name with -o"))
}

/// Removes a path if this process dies before dropping it.
///
/// Nothing within a process outlasts `kill -9`, so a shell waits for the end of a pipe. Without one, the path stays.
pub(crate) struct Cleaner(Option<Child>);

impl Cleaner {
    pub fn new(path: &Path) -> Self {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"trap '' INT TERM HUP; read -r _; exec rm -rf -- "$0""#]).arg(path);
        Self(shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn().ok())
    }
}

impl Drop for Cleaner {
    fn drop(&mut self) {
        if let Some(shell) = &mut self.0 {
            let _ = shell.kill().and_then(|()| shell.wait());
        }
    }
}

/// Runs `fill`, which writes into `folder`. A new folder stays only if that succeeds.
pub(crate) fn fill_folder<T>(folder: &Path, fill: impl FnOnce() -> Result<T>) -> Result<T> {
    let made = fs::create_dir_all(folder_of(folder)).and_then(|()| fs::create_dir(folder));
    if made.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
        return fill();
    }
    made.context(format_args!("cannot make the folder {}", folder.display()))?;
    let _cleaner = Cleaner::new(folder);
    fill().inspect_err(|_| _ = fs::remove_dir_all(folder))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::error::Error;

    fn names(folder: &Path) -> Vec<String> {
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    #[test]
    fn a_draft_replaces_any_file_but_another_runs() {
        for new in [Draft::unnamed, Draft::named] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("out");
            let draft = |text: &str| {
                let mut draft = new(&path).unwrap();
                draft.file.write_all(text.as_bytes()).unwrap();
                draft
            };
            drop(draft("abandoned"));
            assert_eq!(names(folder.path()), [""; 0]);

            let (first, second) = (draft("first"), draft("second"));
            let live = first.file.try_clone().unwrap();
            live.lock().unwrap();
            first.publish(None).unwrap();
            assert!(second.publish(None).unwrap_err().to_string().contains("another run"));
            assert_eq!(fs::read_to_string(&path).unwrap(), "first");

            draft("compacted").publish(Some(&live)).unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), "compacted");
            draft("later").publish(None).unwrap();
            assert_eq!(
                (fs::read_to_string(&path).unwrap(), names(folder.path())),
                ("later".into(), vec!["out".into()])
            );
        }
    }

    #[test]
    fn a_cleaner_acts_when_its_pipe_closes_and_not_when_it_is_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let [kept, removed] = ["kept", "-$(a) 'b"].map(|name| folder.path().join(name));
        [&kept, &removed].into_iter().for_each(|path| fs::create_dir_all(path.join("part")).unwrap());
        drop(Cleaner::new(&kept));
        // Waiting closes the pipe, as the end of this process would.
        assert!(Cleaner::new(&removed).0.take().unwrap().wait().unwrap().success());
        assert_eq!(names(folder.path()), ["kept"]);
    }

    #[test]
    fn a_failure_takes_a_new_folder_away_but_no_old_one() {
        let old = tempfile::tempdir().unwrap();
        for folder in [old.path().join("new"), old.path().into()] {
            let fail = || fs::write(folder.join("part"), "").map_err(Error::from).and(Err::<(), _>(Error::new("no")));
            assert_eq!(fill_folder(&folder, fail).unwrap_err().to_string(), "no");
        }
        assert_eq!(names(old.path()), ["part"]);
    }
}
