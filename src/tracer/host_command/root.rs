//! What a host command sees of the host: the shared folders, and what it cannot start without.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Endianness, ReadCache, elf};

use super::initramfs::{Entry, Initramfs};
use crate::config::Guest;
use crate::error::{Context, Result, bail};
use crate::files;

/// Where a system has its loader, libraries and interpreters. On most, several are links into the first.
const SYSTEM_FOLDERS: [&str; 7] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives"];
/// The loader finds some libraries by this alone.
const LIBRARY_INDEX: &str = "/etc/ld.so.cache";

pub(super) struct Root {
    pub initramfs: Initramfs,
    /// The shared folders, by paths without links.
    pub read_only: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// The largest file that is copied. While Linux unpacks it, it is in RAM twice.
    max_copy: u64,
}

impl Root {
    /// For the command whose file is `program`, if there is one.
    pub fn new(guest: &Guest, program: Option<&Path>) -> Result<Self> {
        let mut initramfs = Initramfs::default();
        // The initramfs is a tmpfs already, and another on top would hide the ways to folders below /tmp.
        initramfs.add("/tmp", Entry::Folder(0o1777));
        let mut place = |folders: &[PathBuf]| -> Result<Vec<_>> {
            folders.iter().map(|folder| add_mount_point(&mut initramfs, folder)).collect()
        };
        let (read_only, writable) = (place(&guest.share)?, place(&guest.share_writable)?);
        let mut root = Self { initramfs, read_only, writable, max_copy: guest.memory / 4 };
        if root.shares(Path::new("/usr")) || program.is_some_and(|program| !is_static(program)) {
            root.add_system()?;
        }
        program.map_or(Ok(()), |program| root.add_file(program))?;
        Ok(root)
    }

    /// Whether `path`, which has no links in it, lies in a shared folder.
    pub fn shares(&self, path: &Path) -> bool {
        self.read_only.iter().chain(&self.writable).any(|folder| path.starts_with(folder))
    }

    fn add_system(&mut self) -> Result<()> {
        for folder in SYSTEM_FOLDERS.map(Path::new).into_iter().filter(|folder| folder.is_dir()) {
            let folder = add_mount_point(&mut self.initramfs, folder)?;
            if !self.shares(&folder) {
                self.read_only.push(folder);
            }
        }
        if Path::new(LIBRARY_INDEX).is_file() { self.add_file(LIBRARY_INDEX.as_ref()) } else { Ok(()) }
    }

    /// Copies it, unless it is shared.
    fn add_file(&mut self, path: &Path) -> Result<()> {
        let real = fs::canonicalize(path).context(path.display())?;
        self.initramfs.add_way_to(path);
        if !self.shares(&real) {
            let bytes = files::read(&real, self.max_copy).map_err(|error| error.with_fix("--share its folder"))?;
            self.initramfs.add(real, Entry::File(bytes));
        }
        Ok(())
    }
}

fn add_mount_point(initramfs: &mut Initramfs, folder: &Path) -> Result<PathBuf> {
    let real = fs::canonicalize(folder).context(format_args!("cannot share {}", folder.display()))?;
    if real.parent().is_none() {
        bail!("a command has a root folder of its own; share the folders in / that it needs");
    }
    initramfs.add_way_to(&path::absolute(folder)?);
    Ok(real)
}

/// The file that a shell with this `search_path` would run for `name`, by an absolute path.
pub(super) fn find_program(name: &str, search_path: &OsStr) -> Option<PathBuf> {
    let may_run =
        |path: &PathBuf| fs::metadata(path).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let found = match name.contains('/') {
        true => Some(PathBuf::from(name)).filter(|path| path.is_file()),
        false => std::env::split_paths(search_path).map(|folder| folder.join(name)).find(may_run),
    };
    path::absolute(found?).ok()
}

/// Whether it is a 64-bit ELF file that needs no loader.
fn is_static(program: &Path) -> bool {
    let Ok(file) = File::open(program).map(ReadCache::new) else { return false };
    ElfFile64::<Endianness, _>::parse(&file)
        .is_ok_and(|file| file.elf_program_headers().iter().all(|it| it.p_type(file.endian()) != elf::PT_INTERP))
}
