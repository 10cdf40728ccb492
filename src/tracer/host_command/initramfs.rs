//! The files that a guest starts with, as an archive in cpio's `newc` format.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// How many links Linux follows in one path.
const MAX_LINKS: usize = 40;

pub(super) enum Entry {
    /// With its permissions.
    Folder(u32),
    /// Anybody may read and run it.
    File(Vec<u8>),
    Link(PathBuf),
}

/// By absolute path, in which order each folder comes before what it holds.
#[derive(Default)]
pub(super) struct Initramfs(BTreeMap<PathBuf, Entry>);

impl Initramfs {
    /// Adds the folders above `path` too.
    pub fn add(&mut self, path: impl AsRef<Path>, entry: Entry) {
        for folder in path.as_ref().ancestors().skip(1).filter(|folder| folder.parent().is_some()) {
            self.0.entry(folder.into()).or_insert(Entry::Folder(0o755));
        }
        self.0.insert(path.as_ref().into(), entry);
    }

    /// Adds the links that the host follows in the absolute `path` and the folders that it passes, empty, so that the
    /// path leads to the same place in the guest.
    pub fn add_way_to(&mut self, path: &Path) {
        let (mut here, mut rest, mut links) = (PathBuf::new(), path.to_owned(), 0);
        while let Some(step) = rest.components().next().filter(|_| links <= MAX_LINKS) {
            if step == Component::ParentDir {
                here.pop();
            } else {
                here.push(step);
            }
            rest = rest.components().skip(1).collect();
            if let Ok(target) = fs::read_link(&here) {
                (rest, links) = (target.join(rest), links + 1);
                self.add(&here, Entry::Link(target));
                here.pop();
            } else if here.is_dir() && here.parent().is_some() && !self.0.contains_key(&here) {
                self.add(&here, Entry::Folder(0o755));
            }
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut archive = Vec::new();
        for (path, entry) in &self.0 {
            let (mode, contents) = match entry {
                Entry::Folder(permissions) => (libc::S_IFDIR | permissions, &[][..]),
                Entry::File(bytes) => (libc::S_IFREG | 0o755, &bytes[..]),
                Entry::Link(target) => (libc::S_IFLNK | 0o777, target.as_os_str().as_bytes()),
            };
            append(&mut archive, &path.as_os_str().as_bytes()[1..], mode, contents);
        }
        append(&mut archive, b"TRAILER!!!", 0, &[]);
        archive
    }
}

fn append(archive: &mut Vec<u8>, name: &[u8], mode: u32, contents: &[u8]) {
    // The inode, mode, user, group, links, time and size; two devices' numbers; the name's size and a checksum.
    let fields = [0, mode as usize, 0, 0, 1, 0, contents.len(), 0, 0, 0, 0, name.len() + 1, 0];
    let header = format!("070701{}", fields.map(|field| format!("{field:08x}")).concat());
    for part in [&[header.as_bytes(), name, &[0]].concat(), contents] {
        archive.extend(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
