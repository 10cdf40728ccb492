//! A client written from the layouts in `linux/fuse.h`, with no KVM.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::io::{Errno, Result};
use tempfile::TempDir;

use super::fuse;
use super::tree::Tree;
use crate::bytes::{little_endian, pack};

const ROOT: u64 = 1;
const READ_ONLY: u64 = 0;
const READ_WRITE: u64 = 2;
const TRUNCATE: u64 = 0o1000;
/// What the file beside the shared folder holds.
const SECRET: &[u8] = b"not for the guest";

struct Client {
    tree: Tree,
    /// Holds `shared` and `private`.
    top: TempDir,
}

fn strings(texts: &[&str]) -> Vec<u8> {
    texts.iter().flat_map(|text| text.bytes().chain([0])).collect()
}

/// Every file below `folder`, with all that a change would show in.
fn snapshot(folder: &Path) -> BTreeMap<PathBuf, (Vec<u8>, [i64; 4])> {
    let it = fs::symlink_metadata(folder).unwrap();
    let contents = if it.is_file() { fs::read(folder).unwrap() } else { Vec::new() };
    let facts = [it.mode().into(), it.nlink() as i64, it.mtime(), it.mtime_nsec()];
    let below = it.is_dir().then(|| fs::read_dir(folder).unwrap()).into_iter().flatten();
    below.flat_map(|entry| snapshot(&entry.unwrap().path())).chain([(folder.into(), (contents, facts))]).collect()
}

impl Client {
    fn new(is_writable: bool) -> Self {
        let top = TempDir::new().unwrap();
        let path = |name: &str| top.path().join(name);
        for folder in ["shared/folder", "shared/empty", "private"] {
            fs::create_dir_all(path(folder)).unwrap();
        }
        fs::write(path("shared/file"), "0123456789").unwrap();
        fs::write(path("private/secret"), SECRET).unwrap();
        symlink("../private", path("shared/up")).unwrap();
        symlink(path("private/secret"), path("shared/out")).unwrap();
        Self { tree: Tree::open(&path("shared"), is_writable).unwrap(), top }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.top.path().join(name)
    }

    fn send(&mut self, operation: u64, node: u64, body: &[u8]) -> Option<Vec<u8>> {
        let header = pack(&[(40 + body.len() as u64, 4), (operation, 4), (77, 8), (node, 8), (0, 8), (0, 8)]);
        fuse::answer(&mut self.tree, &[&header, body].concat())
    }

    fn ask(&mut self, operation: u64, node: u64, fields: &[(u64, usize)], rest: &[u8]) -> Result<Vec<u8>> {
        let reply = self.send(operation, node, &[&pack(fields), rest].concat()).unwrap();
        assert_eq!([little_endian(&reply[..4]), little_endian(&reply[8..])], [reply.len() as u64, 77]);
        match little_endian(&reply[4..8]) as i32 {
            0 => Ok(reply[16..].into()),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }

    /// For a reply that starts with a node or a handle.
    fn number(&mut self, operation: u64, node: u64, fields: &[(u64, usize)], names: &[&str]) -> Result<u64> {
        self.ask(operation, node, fields, &strings(names)).map(|reply| little_endian(&reply))
    }

    fn look_up(&mut self, folder: u64, name: &str) -> Result<u64> {
        self.number(1, folder, &[], &[name])
    }

    fn size(&mut self, node: u64) -> Result<u64> {
        self.ask(3, node, &[(0, 8), (0, 8)], &[]).map(|reply| little_endian(&reply[24..]))
    }

    /// Sets the size, the time of modification and the mode.
    fn set(&mut self, node: u64, size: u64, time: u64, mode: u64) -> Result<u64> {
        let wide = [1 | 8 | 32, 0, size, 0, 0, time, 0, 0].map(|field| (field, 8));
        self.number(4, node, &[&wide[..], &[(0, 4), (mode, 4), (0, 8), (0, 8)]].concat(), &[])
    }

    fn symlink(&mut self, folder: u64, name: &str, target: &str) -> Result<u64> {
        self.number(6, folder, &[], &[name, target])
    }

    fn make_folder(&mut self, folder: u64, name: &str) -> Result<u64> {
        self.number(9, folder, &[(0o700, 8)], &[name])
    }

    fn unlink(&mut self, folder: u64, name: &str) -> Result<u64> {
        self.number(10, folder, &[], &[name])
    }

    fn remove_folder(&mut self, folder: u64, name: &str) -> Result<u64> {
        self.number(11, folder, &[], &[name])
    }

    fn rename(&mut self, folder: u64, name: &str, new_folder: u64, new_name: &str) -> Result<u64> {
        self.number(12, folder, &[(new_folder, 8)], &[name, new_name])
    }

    fn link(&mut self, node: u64, folder: u64, name: &str) -> Result<u64> {
        self.number(13, folder, &[(node, 8)], &[name])
    }

    fn open(&mut self, node: u64, flags: u64) -> Result<u64> {
        self.number(14, node, &[(flags, 8)], &[])
    }

    /// Reading a file or a folder, or writing.
    fn transfer(&mut self, operation: u64, handle: u64, offset: u64, size: u64, data: &[u8]) -> Result<Vec<u8>> {
        self.ask(operation, 0, &[handle, offset, size, 0, 0].map(|field| (field, 8)), data)
    }

    fn read(&mut self, handle: u64, offset: u64, size: u64) -> Result<Vec<u8>> {
        self.transfer(15, handle, offset, size, &[])
    }

    fn write(&mut self, handle: u64, offset: u64, data: &[u8]) -> Result<u64> {
        self.transfer(16, handle, offset, data.len() as u64, data).map(|reply| little_endian(&reply))
    }

    fn release(&mut self, handle: u64) {
        self.number(18, 0, &[(handle, 8), (0, 8), (0, 8)], &[]).unwrap();
    }

    /// The node and the handle.
    fn create(&mut self, folder: u64, name: &str, mode: u64) -> Result<(u64, u64)> {
        let reply = self.ask(35, folder, &[(READ_WRITE, 4), (mode, 4), (0, 8)], &strings(&[name]))?;
        Ok((little_endian(&reply), little_endian(&reply[128..])))
    }

    /// What each way to give `name` in `folder` a meaning comes to.
    fn try_name(&mut self, folder: u64, name: &str) -> [Option<Errno>; 9] {
        let file = self.look_up(ROOT, "file").unwrap();
        [
            self.create(folder, name, 0o600).err(),
            self.make_folder(folder, name).err(),
            self.symlink(folder, name, "file").err(),
            self.link(file, folder, name).err(),
            self.rename(ROOT, "file", folder, name).err(),
            self.rename(folder, name, ROOT, "taken").err(),
            self.unlink(folder, name).err(),
            self.remove_folder(folder, name).err(),
            self.look_up(folder, name).err(),
        ]
    }

    fn open_descriptors(&self) -> usize {
        let top = fs::canonicalize(&self.top).unwrap();
        let targets = fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|entry| fs::read_link(entry.path()));
        targets.filter(|target| target.starts_with(&top)).count()
    }
}

#[test]
fn files_and_links_are_read_as_the_host_has_them() {
    let mut client = Client::new(false);
    let (file, up) = (client.look_up(ROOT, "file").unwrap(), client.look_up(ROOT, "up").unwrap());
    let (reply, host) = (client.ask(3, file, &[], &[]).unwrap(), fs::metadata(client.path("shared/file")).unwrap());
    let seen = [16..24, 24..32, 48..56, 68..72, 76..80, 84..88].map(|field| little_endian(&reply[field]));
    let times = [host.mtime(), host.mtime_nsec()].map(|time| time as u64);
    assert_eq!(seen, [host.ino(), 10, times[0], times[1], host.mode().into(), host.uid().into()]);
    let handle = client.open(file, READ_ONLY).unwrap();
    assert_eq!(client.read(handle, 3, 4).unwrap(), b"3456");
    assert_eq!(client.read(handle, 8, u32::MAX.into()).unwrap(), b"89");
    client.release(handle);
    assert_eq!(client.read(handle, 0, 1), Err(Errno::BADF));
    assert_eq!(client.ask(5, up, &[], &[]).unwrap(), b"../private");
    assert_eq!(client.look_up(ROOT, "nothing"), Err(Errno::NOENT));
}

#[test]
fn a_long_listing_comes_whole_in_pieces() {
    let mut client = Client::new(false);
    let mut names = Vec::from_iter((1..200).map(|length| "n".repeat(length)));
    names.iter().for_each(|name| fs::write(client.path("shared/folder").join(name), "").unwrap());
    let folder = client.look_up(ROOT, "folder").unwrap();
    let (handle, mut offset, mut seen) = (client.number(27, folder, &[(0, 8)], &[]).unwrap(), 0, Vec::new());
    while let mut piece @ [_, ..] = &client.transfer(28, handle, offset, 1000, &[]).unwrap()[..] {
        assert!(piece.len() <= 1000);
        while !piece.is_empty() {
            let end = 24 + little_endian(&piece[16..20]) as usize;
            seen.push(String::from_utf8(piece[24..end].into()).unwrap());
            (offset, piece) = (little_endian(&piece[8..]), &piece[end.next_multiple_of(8)..]);
        }
    }
    seen.sort();
    names.splice(..0, [".".into(), "..".into()]);
    assert_eq!(seen, names);
}

#[test]
fn changes_reach_the_host() {
    let mut client = Client::new(true);
    let folder = client.make_folder(ROOT, "made").unwrap();
    let (file, handle) = client.create(folder, "new", 0o600).unwrap();
    assert_eq!(client.write(handle, 2, b"hello"), Ok(5));
    client.release(handle);
    // A node follows its folder.
    client.rename(ROOT, "made", ROOT, "moved").unwrap();
    client.set(file, 6, 1_000_000, 0o640).unwrap();
    assert_eq!(client.link(file, ROOT, "second"), Ok(file));
    client.symlink(ROOT, "link", "moved/new").unwrap();
    client.unlink(ROOT, "file").unwrap();
    client.remove_folder(ROOT, "empty").unwrap();

    let host = fs::metadata(client.path("shared/moved/new")).unwrap();
    assert_eq!((host.mode() & 0o7777, host.mtime(), host.nlink()), (0o640, 1_000_000, 2));
    assert_eq!(fs::read(client.path("shared/link")).unwrap(), b"\0\0hell");
    assert!(["shared/file", "shared/empty", "shared/made"].iter().all(|name| !client.path(name).exists()));
}

#[test]
fn a_node_lasts_while_it_is_open_or_remembered() {
    let mut client = Client::new(true);
    let (file, handle) = client.create(ROOT, "new", 0o600).unwrap();
    client.unlink(ROOT, "new").unwrap();
    client.write(handle, 0, b"abc").unwrap();
    assert_eq!(client.size(file), Ok(3));
    client.release(handle);
    assert_eq!(client.size(file), Err(Errno::STALE));

    let [file, again] = ["file"; 2].map(|name| client.look_up(ROOT, name).unwrap());
    assert_eq!(file, again);
    for size in [Ok(10), Err(Errno::STALE)] {
        assert_eq!(client.send(2, file, &1u64.to_le_bytes()), None);
        assert_eq!(client.size(file), size);
    }
}

#[test]
fn a_read_only_folder_refuses_every_change() {
    let mut client = Client::new(false);
    let (before, file) = (snapshot(client.top.path()), client.look_up(ROOT, "file").unwrap());
    for name in ["new", "file", "empty"] {
        assert_eq!(client.try_name(ROOT, name)[..8], [Some(Errno::ROFS); 8]);
    }
    for flags in [1, READ_WRITE, 3, READ_ONLY | TRUNCATE] {
        assert_eq!(client.open(file, flags), Err(Errno::ROFS));
    }
    assert_eq!([file, ROOT].map(|node| client.set(node, 0, 0, 0o777)), [Err(Errno::ROFS); 2]);
    let handle = client.open(file, READ_ONLY).unwrap();
    assert_eq!(client.write(handle, 0, b"x"), Err(Errno::BADF));
    assert_eq!(snapshot(client.top.path()), before);
}

#[test]
fn a_name_is_never_a_path() {
    let mut client = Client::new(true);
    let (before, absolute) = (snapshot(client.top.path()), client.path("private/secret"));
    for name in ["..", ".", "", "../private/secret", "../new", "up/secret", "up/", absolute.to_str().unwrap()] {
        assert_eq!(client.try_name(ROOT, name), [Some(Errno::INVAL); 9], "{name}");
    }
    assert_eq!(snapshot(client.top.path()), before);
}

#[test]
fn the_host_follows_no_link() {
    let mut client = Client::new(true);
    let before = snapshot(&client.path("private"));
    let [up, out] = ["up", "out"].map(|name| client.look_up(ROOT, name).unwrap());
    for name in ["secret", "new"] {
        assert_eq!(client.try_name(up, name), [Some(Errno::NOTDIR); 9]);
    }
    let second = client.link(out, ROOT, "second").unwrap();
    assert!(client.path("shared/second").is_symlink());
    for node in [up, out, second] {
        for flags in [READ_ONLY, READ_WRITE | TRUNCATE] {
            assert_eq!(client.open(node, flags), Err(Errno::ACCESS));
        }
        client.set(node, 0, 0, 0o777).unwrap();
    }
    client.symlink(ROOT, "dangling", "../private/new").unwrap();
    assert_eq!(["out", "dangling"].map(|name| client.create(ROOT, name, 0o600)), [Err(Errno::EXIST); 2]);
    assert_eq!(snapshot(&client.path("private")), before);
}

#[test]
fn a_folder_that_leaves_is_not_followed() {
    let mut client = Client::new(true);
    let folder = client.look_up(ROOT, "folder").unwrap();
    let inner = client.make_folder(folder, "inner").unwrap();
    client.number(27, folder, &[(0, 8)], &[]).unwrap();
    fs::rename(client.path("shared/folder"), client.path("private/folder")).unwrap();
    client.symlink(ROOT, "folder", "../private/folder").unwrap();
    for node in [folder, inner] {
        assert_eq!(client.try_name(node, "new"), [Some(Errno::STALE); 9]);
    }
}

#[test]
fn the_guest_gets_no_pipe_and_no_privilege() {
    use rustix::fs::{CWD, FileType, Mode, mknodat};
    let mut client = Client::new(true);
    mknodat(CWD, client.path("shared/pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let pipe = client.look_up(ROOT, "pipe").unwrap();
    assert_eq!(client.open(pipe, READ_WRITE), Err(Errno::ACCESS));
    assert_eq!(client.number(8, ROOT, &[(0o020_600, 4), (0x103, 4), (0, 8)], &["device"]), Err(Errno::PERM));

    client.create(ROOT, "created", 0o6700).unwrap();
    let (changed, _) = client.create(ROOT, "changed", 0o700).unwrap();
    client.set(changed, 0, 0, 0o6700).unwrap();
    fs::set_permissions(client.path("shared/file"), fs::Permissions::from_mode(0o4700)).unwrap();
    let handle = client.look_up(ROOT, "file").and_then(|file| client.open(file, READ_WRITE)).unwrap();
    client.write(handle, 0, b"x").unwrap();
    for name in ["shared/created", "shared/changed", "shared/file"] {
        assert_eq!(fs::metadata(client.path(name)).unwrap().mode() & 0o7777, 0o700, "{name}");
    }
}

#[test]
fn no_request_makes_it_panic_leak_or_leave_the_folder() {
    const MAX_HANDLES: usize = 8;
    const NAMES: [&str; 12] =
        ["file", "folder", "empty", "up", "out", "new", "secret", "private", "..", "../private", "up/secret", ""];
    /// Each with the number of 64-bit words before its names.
    const WITH_NAMES: [(u64, usize); 8] = [(1, 0), (6, 0), (9, 1), (10, 0), (11, 0), (12, 1), (13, 1), (35, 2)];
    let (mut successes, mut was_full) = (BTreeMap::new(), false);
    for seed in 0..40 {
        let (mut rng, is_writable) = (Rng::with_seed(seed), seed % 4 != 0);
        let mut client = Client::new(is_writable);
        client.tree.max_handles = MAX_HANDLES;
        let kept = client.path(if is_writable { "private" } else { "" });
        let (before, mut known) = (snapshot(&kept), vec![ROOT; 3]);
        for _ in 0..1000 {
            let (operation, words) = if rng.bool() { rng.choice(WITH_NAMES).unwrap() } else { (rng.u64(..40), 11) };
            let mut word = || match rng.u8(..8) {
                0 => rng.u64(..),
                1..4 => rng.u64(..12),
                _ => known[rng.usize(..known.len())],
            };
            let (node, mut body) = (word(), pack(&Vec::from_iter((0..words).map(|_| (word(), 8)))));
            body.extend(strings(&[(); 2].map(|()| rng.choice(NAMES).unwrap())));
            body.truncate(if rng.u8(..10) == 0 { rng.usize(..100) } else { usize::MAX });
            let Some(reply) = client.send(operation, node, &body) else { continue };
            assert!(reply.len() <= fuse::MAX_MESSAGE && memchr::memmem::find(&reply, SECRET).is_none(), "{seed}");
            was_full |= reply[4..8] == (-Errno::NFILE.raw_os_error()).to_le_bytes();
            if reply[4..8] == [0; 4] {
                *successes.entry(operation).or_insert(0) += 1;
                known.extend(matches!(operation, 1 | 6 | 9 | 14 | 27 | 35).then(|| little_endian(&reply[16..])));
            }
        }
        assert!(client.open_descriptors() <= 1 + MAX_HANDLES, "{seed}");
        assert_eq!(snapshot(&kept), before, "{seed}");
        assert_eq!(fs::read_dir(&client.top).unwrap().count(), 2, "{seed}");
        // Random modes would keep the folder from being removed.
        std::process::Command::new("chmod").args(["-R", "u+rwx"]).arg(client.top.path()).status().unwrap();
    }
    let reached = [1, 3, 4, 5, 6, 9, 10, 11, 12, 13, 14, 15, 16, 28, 35];
    assert!(was_full && reached.iter().all(|operation| successes.contains_key(operation)), "{successes:?}");
}
