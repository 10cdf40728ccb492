//! Running a program of the host's under a Linux guest, from an initramfs that is made for it.

mod drivers;
mod initramfs;
mod plan;
mod root;
#[cfg(test)]
mod tests;

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use self::initramfs::Entry;
use self::plan::Plan;
pub(super) use self::plan::{BLOCK, END_OF_INPUT, escape};
use self::root::Root;
use crate::config::Guest;
use crate::error::{Context, Result, bail};
use crate::files;
use crate::symbols::Program;

const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init.elf"));
/// Where the initramfs has init and what that reads.
const OWN_FOLDER: &str = "/.guestflow";
const DEFAULT_SEARCH_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";

/// A guest that boots into a host command.
pub(super) struct HostCommand {
    pub guest: Guest,
    /// The guest's initrd is this file, which has no name of its own.
    _initramfs: File,
}

impl HostCommand {
    /// `None` if `guest` runs programs of its own. Without a terminal, the command's input and output are pipes.
    pub fn prepare(guest: &Guest, kernel: &Program, has_terminal: bool) -> Result<Option<Self>> {
        check_screen(guest)?;
        let Some(arguments) = command(guest, kernel)? else { return Ok(None) };
        let search_path = env::var_os("PATH").unwrap_or(DEFAULT_SEARCH_PATH.into());
        let program = root::find_program(&arguments[0], &search_path);
        let mut root = Root::new(guest, program.as_deref())?;

        let (own, mut modules) = (Path::new(OWN_FOLDER), Vec::new());
        let has_shares = !(root.read_only.is_empty() && root.writable.is_empty());
        for module in if has_shares { drivers::find(guest, kernel)? } else { Vec::new() } {
            let path = own.join(format!("{}.ko", module.name.replace('/', "_")));
            root.initramfs.add(&path, Entry::File(module.bytes));
            modules.push(path);
        }
        let plan = Plan {
            modules: &modules,
            root: &root,
            program: &program.unwrap_or_default(),
            folder: &env::current_dir().ok().filter(|folder| root.shares(folder)).unwrap_or("/".into()),
            has_terminal,
            arguments: &arguments,
            environment: &environment(search_path),
        };
        root.initramfs.add(own.join("plan"), Entry::File(plan.to_bytes()));
        root.initramfs.add(own.join("init"), Entry::File(INIT.into()));

        let mut file = files::temporary()?;
        file.write_all(&root.initramfs.to_bytes()).context(format_args!("cannot write {}", files::temporary_name()))?;
        let guest = Guest {
            // At this level the kernel is silent until an oops or a panic.
            cmdline: format!("loglevel=1 rdinit={OWN_FOLDER}/init {}", guest.cmdline),
            initrd: vec![PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()))],
            share: root.read_only,
            share_writable: root.writable,
            ..guest.clone()
        };
        Ok(Some(Self { guest, _initramfs: file }))
    }
}

/// A kernel that has shared folders and nothing else to run gets a shell.
fn command(guest: &Guest, kernel: &Program) -> Result<Option<Vec<String>>> {
    if guest.command.is_empty() {
        let has_own_files = !(guest.initrd.is_empty() && guest.cdroms.is_empty() && guest.disks().next().is_none());
        return Ok((guest.uses_host_files() && kernel.is_linux() && !has_own_files).then(|| vec!["sh".into()]));
    } else if !kernel.is_linux() {
        bail!("a host command needs a Linux kernel that boots without firmware; give a vmlinuz, or use --cmdline");
    } else if !guest.initrd.is_empty() {
        bail!("a host command brings its own initramfs; leave out --initrd, or the command");
    } else if guest.command.iter().any(|word| word.contains('\0')) {
        bail!("a command's arguments cannot have a zero byte; remove it");
    }
    Ok(Some(guest.command.clone()))
}

/// The screen is saved at the end, by when the guest could have put a link to any file of the host's in its place.
fn check_screen(guest: &Guest) -> Result<()> {
    let Some(screen) = &guest.screen else { return Ok(()) };
    if depth_in_writable(guest, &std::path::absolute(screen)?).is_some() {
        bail!("the guest could redirect {}; save the screen outside its writable folders", screen.display());
    }
    Ok(())
}

/// The recording is made anew in its folder as it goes, and the guest could have put a link in that one's place.
pub(super) fn check_recording(guest: &Guest, output: &Path) -> Result<()> {
    let file = fs::canonicalize(output).or_else(|_| std::path::absolute(output))?;
    if file.parent().and_then(|folder| depth_in_writable(guest, folder)).is_some_and(|depth| depth > 0) {
        bail!(
            "the guest could redirect {}; record outside its writable folders, or at the top of one",
            output.display()
        );
    }
    Ok(())
}

/// How far below the top of a writable share the way to the absolute `path` leads at most, if it enters one.
fn depth_in_writable(guest: &Guest, path: &Path) -> Option<usize> {
    let passed = Vec::from_iter(path.ancestors().flat_map(fs::canonicalize));
    let depth_in =
        |folder: PathBuf| passed.iter().flat_map(|it| it.strip_prefix(&folder)).map(|it| it.iter().count()).max();
    guest.share_writable.iter().flat_map(fs::canonicalize).filter_map(depth_in).max()
}

/// The host's other variables may hold secrets, and stay there.
fn environment(search_path: OsString) -> Vec<OsString> {
    let variables = [("PATH=", Some(search_path)), ("HOME=", Some("/tmp".into())), ("TERM=", env::var_os("TERM"))];
    variables.into_iter().filter_map(|(name, value)| Some(OsString::from_iter([name.into(), value?]))).collect()
}
