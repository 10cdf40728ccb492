//! Code that comes into a Linux guest after its kernel: modules and programs, which a site names as `name:function`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::{Guest, Mechanism, Probe, Text};
use crate::error::{Context, Result};
use crate::image::Protocol;
use crate::symbols::{KernelModule, Program};
use crate::text;

/// How deep to look for modules in a folder.
const MAX_DEPTH: usize = 12;

/// A kernel module, or a user program or library.
pub(crate) struct LoadedObject {
    /// As the guest knows it.
    pub name: String,
    /// A program at the addresses that it was linked for, or a module at made-up ones.
    pub program: Arc<Program>,
    pub module: Option<KernelModule>,
}

/// The kernel, and the objects that probes have named so far.
pub(super) struct ObjectFiles<'a> {
    guest: &'a Guest,
    kernel: &'a Arc<Program>,
    opened: Vec<Arc<LoadedObject>>,
}

impl<'a> ObjectFiles<'a> {
    pub fn new(guest: &'a Guest, kernel: &'a Arc<Program>) -> Self {
        Self { guest, kernel, opened: Vec::new() }
    }

    /// The object that the probe's sites lie in, if any, and the sites without its name.
    pub fn of(&mut self, spec: &Probe) -> Result<(Option<Arc<LoadedObject>>, Vec<Text>)> {
        let is_linux = self.kernel.image.protocol == Protocol::Linux;
        let name_and_site = |at| match split(at) {
            Some((name, site)) if is_linux => (Some(name), site),
            _ => (None, at.clone()),
        };
        let (names, sites): (Vec<_>, Vec<_>) = spec.at.iter().map(name_and_site).unzip();
        if let Some(stray) = names.iter().position(|name| *name != names[0]) {
            let why = "a probe's sites must lie in one kernel, module or program; make it two probes";
            return Err(spec.at[stray].error(why));
        }
        let Some(name) = names.first().copied().flatten() else { return Ok((None, sites)) };
        if spec.arm_at.is_some() || spec.mechanism == Mechanism::Hardware {
            let why = "a probe in a module or program is a trap that arms itself; leave out `arm_at` and `mechanism`";
            return Err(spec.at[0].error(why));
        }
        Ok((Some(self.open(name, &spec.at[0])?), sites))
    }

    fn open(&mut self, name: &str, at: &Text) -> Result<Arc<LoadedObject>> {
        if let Some(object) = self.opened.iter().find(|object| object.name == name) {
            return Ok(object.clone());
        }
        let object = if let Some(path) = self.guest.programs.iter().find(|path| file_name(path) == name) {
            LoadedObject { name: name.into(), program: Program::load_user(path)?.into(), module: None }
        } else {
            let mut files = Vec::new();
            self.guest.kernel_modules.iter().try_for_each(|path| list(path, 0, &mut files))?;
            let Some(path) = files.iter().find(|path| module_name(path) == name.replace('-', "_")) else {
                let modules = files.iter().map(|path| module_name(path));
                let known = modules.chain(self.guest.programs.iter().map(|path| file_name(path)));
                return Err(at.error(format_args!(
                    "no module or program is called `{name}`; give its file with --kernel-modules or --program{}",
                    text::suggestion(name, known)
                )));
            };
            let module = Program::load_module(path)?;
            let program = module.place_anywhere(self.kernel)?.into();
            LoadedObject { name: module.name.clone(), program, module: Some(module) }
        };
        self.opened.push(object.into());
        Ok(self.opened[self.opened.len() - 1].clone())
    }
}

/// The name before a single colon, and what follows it, unless that is a line number.
fn split(at: &Text) -> Option<(&str, Text)> {
    let (name, rest) = at.text.split_once(':')?;
    let mut site = at.clone();
    site.text = rest.into();
    (!rest.starts_with(':') && rest.trim().parse::<u32>().is_err()).then_some((name.trim(), site))
}

/// The sites of a probe in an object, without the object's name.
pub(super) fn sites_within(spec: &Probe) -> impl Iterator<Item = Text> {
    spec.at.iter().filter_map(|at| Some(split(at)?.1))
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn module_name(path: &Path) -> String {
    file_name(path).split(".ko").next().unwrap_or_default().replace('-', "_")
}

/// Adds `path`, or the modules below it. Links to folders within it are not followed.
fn list(path: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    let found = if depth == 0 { fs::metadata(path) } else { fs::symlink_metadata(path) }.context(path.display())?;
    if found.is_dir() && depth < MAX_DEPTH {
        for entry in fs::read_dir(path).context(path.display())? {
            list(&entry?.path(), depth + 1, files)?;
        }
    } else if depth == 0 || file_name(path).contains(".ko") {
        files.push(path.into());
    }
    Ok(())
}
