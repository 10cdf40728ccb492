//! The messages of FUSE 7.31.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, SeekFrom, Stat, Timespec, Timestamps};
use rustix::io::{self, Errno, Result};

use super::tree::{Name, Tree, path_of, reopen};
use crate::bytes::{little_endian, pack};

const MAX_DATA: u64 = 256 << 10;
pub(super) const MAX_MESSAGE: usize = MAX_DATA as usize + (16 << 10);
const HEADER_SIZE: usize = 40;
/// For how many seconds the guest may keep names and attributes.
const VALID: u64 = 1;
/// The guest keeps a file's pages from one opening to the next, and drops them when it sees a new time or size.
const KEEP_CACHE: u64 = 2;
const AUTO_INVAL_DATA: u64 = 1 << 12;

const LOOKUP: u64 = 1;
const FORGET: u64 = 2;
const GETATTR: u64 = 3;
const SETATTR: u64 = 4;
const READLINK: u64 = 5;
const SYMLINK: u64 = 6;
const MKNOD: u64 = 8;
const MKDIR: u64 = 9;
const UNLINK: u64 = 10;
const RMDIR: u64 = 11;
const RENAME: u64 = 12;
const LINK: u64 = 13;
const OPEN: u64 = 14;
const READ: u64 = 15;
const WRITE: u64 = 16;
const STATFS: u64 = 17;
const RELEASE: u64 = 18;
const FSYNC: u64 = 20;
const INIT: u64 = 26;
const OPENDIR: u64 = 27;
const READDIR: u64 = 28;
const RELEASEDIR: u64 = 29;
const CREATE: u64 = 35;
const DESTROY: u64 = 38;

/// What follows a request's header.
#[derive(Clone, Copy)]
struct Body<'a>(&'a [u8]);

impl<'a> Body<'a> {
    fn number(self, at: usize, size: usize) -> Result<u64> {
        self.0.get(at..at + size).map(little_endian).ok_or(Errno::INVAL)
    }

    /// The guest may not make a file that runs as the host's user.
    fn mode(self, at: usize) -> Result<Mode> {
        Ok(Mode::from_raw_mode(self.number(at, 4)? as u32 & 0o777))
    }

    fn flags(self) -> Result<OFlags> {
        Ok(OFlags::from_bits_retain(self.number(0, 4)? as u32))
    }

    /// Of the strings from `at` on, the one at `index`.
    fn text(self, at: usize, index: usize) -> Result<&'a [u8]> {
        self.0.get(at..).and_then(|rest| rest.split(|byte| *byte == 0).nth(index)).ok_or(Errno::INVAL)
    }

    fn name(self, at: usize, index: usize) -> Result<Name<'a>> {
        Name::new(self.text(at, index)?)
    }
}

/// The reply, if the request takes one.
pub(super) fn answer(tree: &mut Tree, request: &[u8]) -> Option<Vec<u8>> {
    let (header, body) = request.split_at_checked(HEADER_SIZE)?;
    let [operation, id, node] = [4..8, 8..16, 16..24].map(|field| little_endian(&header[field]));
    if operation == FORGET {
        tree.forget(node, Body(body).number(0, 8).ok()?);
        return None;
    }
    let (error, body) = match perform(tree, operation, node, Body(body)) {
        Ok(body) => (0, body),
        Err(error) => (-error.raw_os_error(), Vec::new()),
    };
    Some([pack(&[(16 + body.len() as u64, 4), (error as u64, 4), (id, 8)]), body].concat())
}

fn perform(tree: &mut Tree, operation: u64, node: u64, body: Body<'_>) -> Result<Vec<u8>> {
    let entry = |tree: &mut Tree, name| tree.look_up(node, name, 1).map(|(number, found)| entry(number, &found));
    let opened = |handle: u64| pack(&[(handle, 8), (KEEP_CACHE, 8)]);
    match operation {
        INIT => {
            const BIG_WRITES_AND_MAX_PAGES: u64 = 1 << 5 | 1 << 22;
            let flags = BIG_WRITES_AND_MAX_PAGES | AUTO_INVAL_DATA;
            let words = [7, 31, MAX_DATA, flags, 0, MAX_DATA, 1, MAX_DATA / 4096, 0, 0, 0, 0, 0, 0, 0, 0];
            return Ok(pack(&words.map(|word| (word, 4))));
        }
        LOOKUP => return entry(tree, body.name(0, 0)?),
        GETATTR | SETATTR => {
            if operation == SETATTR {
                set_attributes(tree, node, body)?;
            }
            return Ok([pack(&[(VALID, 8), (0, 8)]), attributes(&fs::fstat(tree.locate(node)?)?)].concat());
        }
        READLINK => return Ok(fs::readlinkat(tree.locate(node)?, "", Vec::new())?.into_bytes()),
        OPEN | OPENDIR => return tree.open_node(node, body.flags()?).map(opened),
        READ => {
            let mut bytes = vec![0; body.number(16, 4)?.min(MAX_DATA) as usize];
            let length = io::pread(tree.file(body.number(0, 8)?)?, &mut bytes, body.number(8, 8)?)?;
            bytes.truncate(length);
            return Ok(bytes);
        }
        READDIR => return list(tree, body),
        WRITE => {
            let bytes = body.0.get(40..40 + body.number(16, 4)? as usize).ok_or(Errno::INVAL)?;
            let length = io::pwrite(tree.file(body.number(0, 8)?)?, bytes, body.number(8, 8)?)?;
            return Ok(pack(&[(length as u64, 4), (0, 4)]));
        }
        STATFS => {
            let it = fs::fstatvfs(tree.locate(node)?)?;
            let counts = [it.f_blocks, it.f_bfree, it.f_bavail, it.f_files, it.f_ffree].map(|count| (count, 8));
            let sizes = [it.f_bsize, it.f_namemax, it.f_frsize, 0, 0, 0, 0, 0, 0, 0].map(|size| (size, 4));
            return Ok([pack(&counts), pack(&sizes)].concat());
        }
        CREATE => {
            let (name, flags) = (body.name(16, 0)?, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC);
            let file = fs::openat(tree.locate_for_change(node)?, name.0, flags, body.mode(4)?)?;
            let (number, found) = tree.look_up(node, name, 1)?;
            return Ok([self::entry(number, &found), opened(tree.keep_open(number, file)?)].concat());
        }
        MKDIR => {
            fs::mkdirat(tree.locate_for_change(node)?, body.name(8, 0)?.0, body.mode(0)?)?;
            return entry(tree, body.name(8, 0)?);
        }
        SYMLINK => {
            fs::symlinkat(OsStr::from_bytes(body.text(0, 1)?), tree.locate_for_change(node)?, body.name(0, 0)?.0)?;
            return entry(tree, body.name(0, 0)?);
        }
        LINK => {
            let (old, folder) = (tree.locate(body.number(0, 8)?)?, tree.locate_for_change(node)?);
            fs::linkat(fs::CWD, path_of(&old), folder, body.name(8, 0)?.0, AtFlags::SYMLINK_FOLLOW)?;
            return entry(tree, body.name(8, 0)?);
        }
        UNLINK => fs::unlinkat(tree.locate_for_change(node)?, body.name(0, 0)?.0, AtFlags::empty())?,
        RMDIR => fs::unlinkat(tree.locate_for_change(node)?, body.name(0, 0)?.0, AtFlags::REMOVEDIR)?,
        RENAME => {
            let (folder, name) = (body.number(0, 8)?, body.name(8, 1)?);
            fs::renameat(tree.locate_for_change(node)?, body.name(8, 0)?.0, tree.locate(folder)?, name.0)?;
            tree.look_up(folder, name, 0)?;
        }
        FSYNC => fs::fsync(tree.file(body.number(0, 8)?)?)?,
        RELEASE | RELEASEDIR => tree.close(body.number(0, 8)?),
        // The host gets no devices, pipes or sockets.
        MKNOD => return Err(Errno::PERM),
        DESTROY => {}
        _ => return Err(Errno::NOSYS),
    }
    Ok(Vec::new())
}

fn entry(number: u64, found: &Stat) -> Vec<u8> {
    [pack(&[number, 0, VALID, VALID, 0].map(|field| (field, 8))), attributes(found)].concat()
}

fn attributes(it: &Stat) -> Vec<u8> {
    let wide = [it.st_ino as i64, it.st_size, it.st_blocks, it.st_atime, it.st_mtime, it.st_ctime];
    let nanoseconds = [it.st_atime_nsec, it.st_mtime_nsec, it.st_ctime_nsec];
    let rest =
        [it.st_mode.into(), it.st_nlink, it.st_uid.into(), it.st_gid.into(), it.st_rdev, it.st_blksize as u64, 0];
    [pack(&wide.map(|it| (it as u64, 8))), pack(&nanoseconds.map(|it| (it, 4))), pack(&rest.map(|it| (it, 4)))].concat()
}

/// The owner stays the host's user.
fn set_attributes(tree: &Tree, node: u64, body: Body<'_>) -> Result<()> {
    const MODE: u64 = 1;
    const SIZE: u64 = 8;
    const HAS_HANDLE: u64 = 64;
    // For the time of access. That of modification has the next bit of each.
    const TIME: u64 = 16;
    const TIME_IS_NOW: u64 = 128;
    let (fd, valid) = (tree.locate_for_change(node)?, body.number(0, 4)?);
    let (path, kind) = (path_of(&fd), FileType::from_raw_mode(fs::fstat(&fd)?.st_mode));
    if !matches!(kind, FileType::RegularFile | FileType::Directory) {
        return Ok(());
    }
    if valid & SIZE != 0 {
        // An open file can be cut whatever its permissions are by now.
        let by_handle =
            valid & HAS_HANDLE != 0 && fs::ftruncate(tree.file(body.number(8, 8)?)?, body.number(16, 8)?).is_ok();
        if !by_handle {
            fs::ftruncate(reopen(&fd, OFlags::WRONLY)?, body.number(16, 8)?)?;
        }
    }
    if valid & MODE != 0 {
        fs::chmod(&path, body.mode(68)?)?;
    }
    let time = |index: usize| {
        let tv_nsec = match valid >> index {
            valid if valid & TIME == 0 => fs::UTIME_OMIT,
            valid if valid & TIME_IS_NOW != 0 => fs::UTIME_NOW,
            _ => body.number(56 + 4 * index, 4)? as _,
        };
        Ok(Timespec { tv_sec: body.number(32 + 8 * index, 8)? as _, tv_nsec })
    };
    let times: Result<_> = time(0).and_then(|last_access| Ok(Timestamps { last_access, last_modification: time(1)? }));
    fs::utimensat(fs::CWD, &path, &times?, AtFlags::empty())
}

fn list(tree: &Tree, body: Body<'_>) -> Result<Vec<u8>> {
    let (folder, room) = (tree.file(body.number(0, 8)?)?, body.number(16, 4)?.min(MAX_DATA) as usize);
    fs::seek(folder, SeekFrom::Start(body.number(8, 8)?))?;
    let (mut buffer, mut listing) = ([MaybeUninit::uninit(); 4096], Vec::new());
    let mut entries = RawDir::new(folder, &mut buffer);
    while let Some(entry) = entries.next().transpose()? {
        let (name, kind) = (entry.file_name().to_bytes(), entry.file_type().as_raw_mode() >> 12);
        let mut bytes =
            pack(&[(entry.ino(), 8), (entry.next_entry_cookie(), 8), (name.len() as u64, 4), (kind.into(), 4)]);
        bytes.extend(name);
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        if listing.len() + bytes.len() > room {
            break;
        }
        listing.extend(bytes);
    }
    Ok(listing)
}
