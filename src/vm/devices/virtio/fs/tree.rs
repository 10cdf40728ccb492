//! The files of a shared folder, by the numbers that the guest knows them by.
//!
//! Each is opened afresh from the root, by a path in which the host's kernel follows no link. So whatever the guest or
//! anybody else does to the folder, nothing outside it is reached. The guest resolves links itself.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, getrlimit};

const ROOT: u64 = 1;
const MAX_DEPTH: usize = 2048;
const MAX_NODES: usize = 1 << 20;
const MAX_HANDLES: usize = 1 << 14;
/// How many descriptors all shared folders together leave for the rest of guestflow.
const SPARE_DESCRIPTORS: u64 = 128;

struct Node {
    parent: u64,
    name: OsString,
    /// The host's device and inode.
    identity: (u64, u64),
    /// How often the guest has been told of it, and has not forgotten.
    lookups: u64,
}

pub(super) struct Tree {
    root: OwnedFd,
    is_writable: bool,
    nodes: FxHashMap<u64, Node>,
    numbers: FxHashMap<(u64, u64), u64>,
    /// The open files and folders, each with its node.
    handles: FxHashMap<u64, (u64, File)>,
    pub max_handles: usize,
    last_number: u64,
}

/// A name within one folder.
#[derive(Clone, Copy)]
pub(super) struct Name<'a>(pub &'a OsStr);

impl<'a> Name<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let is_plain = !matches!(bytes, b"" | b"." | b"..") && !bytes.contains(&b'/');
        is_plain.then(|| Self(OsStr::from_bytes(bytes))).ok_or(Errno::INVAL)
    }
}

/// The path by which calls that take no descriptor reach the very file behind `fd`.
pub(super) fn path_of(fd: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// Opens the plain file or the folder behind `fd`. The host's devices, pipes and processes stay out of reach.
pub(super) fn reopen(fd: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
    let raw_mode = fs::fstat(fd)?.st_mode;
    let (kind, mode) = (FileType::from_raw_mode(raw_mode), Mode::from_raw_mode(raw_mode));
    if !matches!(kind, FileType::RegularFile | FileType::Directory) || fs::fstatfs(fd)?.f_type == fs::PROC_SUPER_MAGIC {
        return Err(Errno::ACCESS);
    }
    let (file, privileges) = (fs::open(path_of(fd), flags | OFlags::CLOEXEC, Mode::empty())?, Mode::SUID | Mode::SGID);
    // A write takes these away by itself, unless the host's user is root.
    if !flags.is_empty() && mode.intersects(privileges) && rustix::process::geteuid().is_root() {
        fs::fchmod(&file, mode - privileges)?;
    }
    Ok(file)
}

impl Tree {
    pub fn open(path: &Path, is_writable: bool) -> Result<Self> {
        // A host that lacks this call fails here, and not at each file.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = fs::openat2(fs::CWD, path, flags, Mode::empty(), ResolveFlags::empty())?;
        let (nodes, numbers, handles) = Default::default();
        Ok(Self { root, is_writable, nodes, numbers, handles, max_handles: MAX_HANDLES, last_number: ROOT })
    }

    fn path(&self, mut number: u64) -> Result<PathBuf> {
        let mut names = Vec::new();
        while number != ROOT {
            let node = self.nodes.get(&number).filter(|_| names.len() < MAX_DEPTH).ok_or(Errno::STALE)?;
            names.push(&*node.name);
            number = node.parent;
        }
        Ok([OsStr::new(".")].into_iter().chain(names.into_iter().rev()).collect())
    }

    /// A descriptor that only names the node. One that has lost its name is still found while it is open.
    pub fn locate(&self, number: u64) -> Result<OwnedFd> {
        let (flags, limits) =
            (OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
        let is_same = |fd: &OwnedFd| {
            let identity = fs::fstat(fd).ok().map(|found| (found.st_dev, found.st_ino));
            number == ROOT || identity == self.nodes.get(&number).map(|node| node.identity)
        };
        let named = self.path(number).and_then(|path| fs::openat2(&self.root, path, flags, Mode::empty(), limits));
        // A folder that still exists may have been moved out, and would lead to files that were never shared.
        let leads_nowhere = |file: &&File| file.metadata().is_ok_and(|it| !it.is_dir() || it.nlink() == 0);
        let open = || {
            let (_, file) = self.handles.values().find(|(node, _)| *node == number)?;
            Some(file).filter(leads_nowhere)?.try_clone().ok().map(OwnedFd::from)
        };
        named.ok().filter(is_same).or_else(open).ok_or(Errno::STALE)
    }

    /// The same for a node that is to be changed.
    pub fn locate_for_change(&self, number: u64) -> Result<OwnedFd> {
        if self.is_writable { self.locate(number) } else { Err(Errno::ROFS) }
    }

    /// Notes where `name` in the folder `parent` is, and that the guest learns of it so many more times.
    pub fn look_up(&mut self, parent: u64, name: Name<'_>, lookups: u64) -> Result<(u64, Stat)> {
        let found = fs::statat(self.locate(parent)?, name.0, fs::AtFlags::SYMLINK_NOFOLLOW)?;
        let identity = (found.st_dev, found.st_ino);
        if self.nodes.len() >= MAX_NODES && !self.numbers.contains_key(&identity) {
            return Err(Errno::NOMEM);
        }
        self.last_number += 1;
        let number = *self.numbers.entry(identity).or_insert(self.last_number);
        let lookups = self.nodes.get(&number).map_or(0, |known| known.lookups).saturating_add(lookups);
        self.nodes.insert(number, Node { parent, name: name.0.into(), identity, lookups });
        Ok((number, found))
    }

    pub fn forget(&mut self, number: u64, lookups: u64) {
        let Some(node) = self.nodes.get_mut(&number) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            self.numbers.remove(&node.identity);
            self.nodes.remove(&number);
        }
    }

    /// Gives the handle.
    pub fn open_node(&mut self, number: u64, flags: OFlags) -> Result<u64> {
        let flags = flags & (OFlags::ACCMODE | OFlags::TRUNC);
        let fd = if flags.is_empty() { self.locate(number) } else { self.locate_for_change(number) }?;
        self.keep_open(number, reopen(&fd, flags)?)
    }

    pub fn keep_open(&mut self, number: u64, fd: OwnedFd) -> Result<u64> {
        // A new descriptor has the lowest number that is free.
        let is_spare = |limit: u64| fd.as_raw_fd() as u64 + SPARE_DESCRIPTORS >= limit;
        if self.handles.len() >= self.max_handles || getrlimit(Resource::Nofile).current.is_some_and(is_spare) {
            return Err(Errno::NFILE);
        }
        self.last_number += 1;
        self.handles.insert(self.last_number, (number, fd.into()));
        Ok(self.last_number)
    }

    pub fn file(&self, handle: u64) -> Result<&File> {
        self.handles.get(&handle).map(|(_, file)| file).ok_or(Errno::BADF)
    }

    pub fn close(&mut self, handle: u64) {
        self.handles.remove(&handle);
    }
}
