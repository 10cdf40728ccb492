//! The modules that a kernel needs to mount shared folders.

use std::fs;
use std::path::{Path, PathBuf};

use crate::config::Guest;
use crate::error::{Result, bail};
use crate::symbols::{KernelModule, Program, module_files};
use crate::text;

/// Each module, with a function that the kernel has if it is built in.
const DRIVERS: [(&str, &str); 2] = [("virtio_pci", "virtio_pci_probe"), ("virtiofs", "virtio_fs_probe")];

/// Those that are not built into `kernel`, each after the ones that it depends on.
pub(super) fn find(guest: &Guest, kernel: &Program) -> Result<Vec<KernelModule>> {
    let wanted = DRIVERS.into_iter().filter(|(_, function)| kernel.address(function).is_none());
    let wanted = Vec::from_iter(wanted.map(|(module, _)| module));
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let release = kernel.release().unwrap_or_default();
    let usual = usual_folders(&guest.image, &release).into_iter().filter(|folder| folder.is_dir());
    let files = module_files::list(&Vec::from_iter(guest.kernel_modules.iter().cloned().chain(usual)))?;
    with_dependencies(&wanted, &files, &release)
}

/// Beside the image, and where a package has them, unpacked or installed.
fn usual_folders(image: &Path, release: &str) -> [PathBuf; 5] {
    let image = fs::canonicalize(image).unwrap_or_default();
    let beside = |path: &str| image.with_file_name(path);
    let of_release = |folder: PathBuf| folder.join(release);
    [
        beside("modules"),
        beside("kernel"),
        of_release(beside("../lib/modules")),
        of_release(beside("../usr/lib/modules")),
        of_release("/lib/modules".into()),
    ]
}

pub(super) fn with_dependencies(wanted: &[&str], files: &[PathBuf], release: &str) -> Result<Vec<KernelModule>> {
    let mut search = Search { files, release, begun: Vec::new(), found: Vec::new(), missing: Vec::new() };
    wanted.iter().try_for_each(|name| search.add(name))?;
    if !search.missing.is_empty() {
        bail!(
            "to share folders, Linux {} needs the modules {}; give their folder with --kernel-modules, or build it with CONFIG_VIRTIO_FS=y and CONFIG_VIRTIO_PCI=y",
            text::printable(release),
            text::printable(&search.missing.join(", "))
        );
    }
    Ok(search.found)
}

struct Search<'a> {
    files: &'a [PathBuf],
    release: &'a str,
    begun: Vec<String>,
    found: Vec<KernelModule>,
    missing: Vec<String>,
}

impl Search<'_> {
    fn add(&mut self, name: &str) -> Result<()> {
        let name = name.replace('-', "_");
        if self.begun.contains(&name) {
            return Ok(());
        }
        self.begun.push(name.clone());
        for path in self.files.iter().filter(|path| module_files::name(path) == name) {
            let module = Program::load_module(path)?;
            if module.release == self.release {
                module.dependencies.iter().try_for_each(|dependency| self.add(dependency))?;
                self.found.push(module);
                return Ok(());
            }
        }
        self.missing.push(name);
        Ok(())
    }
}
