//! Code that comes into the guest after its image: what a loader brings, and Linux's modules and programs. A site names
//! one as `name:function`.

use std::path::Path;
use std::sync::Arc;

use super::source::Source;
use crate::addr::VirtAddr;
use crate::config::{Guest, Mechanism, Probe, Subject, Text};
use crate::error::Result;
use crate::symbols::{KernelModule, Program, Want, module_files};
use crate::{text, units};

pub(crate) struct LoadedObject {
    /// As the guest knows it, or else that of its file.
    pub name: String,
    /// At the addresses that it was linked for, or a module at made-up ones.
    pub program: Arc<Program>,
    pub kind: ObjectKind,
}

pub(crate) enum ObjectKind {
    KernelModule(KernelModule),
    /// A program or library in Linux's user space.
    UserProgram,
    /// A program that is found by searching the guest's memory.
    GuestLoaded,
}

impl LoadedObject {
    pub fn kernel_module(&self) -> Option<&KernelModule> {
        if let ObjectKind::KernelModule(module) = &self.kind { Some(module) } else { None }
    }

    pub fn is_guest_loaded(&self) -> bool {
        matches!(self.kind, ObjectKind::GuestLoaded)
    }
}

/// The image, and the objects that probes have named so far.
pub(super) struct ObjectFiles<'a> {
    guest: &'a Guest,
    image: &'a Arc<Program>,
    opened: Vec<Arc<LoadedObject>>,
}

impl<'a> ObjectFiles<'a> {
    pub fn new(guest: &'a Guest, image: &'a Arc<Program>) -> Self {
        let object = |program: &Arc<Program>| {
            Arc::new(LoadedObject {
                name: program.file_name(),
                program: program.clone(),
                kind: ObjectKind::GuestLoaded,
            })
        };
        Self { guest, image, opened: image.guest_loaded.iter().map(object).collect() }
    }

    /// The object that the probe's sites lie in, if any, and the sites without its name.
    pub fn of(&mut self, spec: &Probe) -> Result<(Option<Arc<LoadedObject>>, Vec<Text>)> {
        let found = spec.at.iter().map(|at| self.of_site(at)).collect::<Result<Vec<_>>>()?;
        let (mut objects, sites): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        let identity = |object: &Option<Arc<LoadedObject>>| object.as_ref().map(Arc::as_ptr);
        if let Some(stray) = objects.iter().position(|object| identity(object) != identity(&objects[0])) {
            let why = "a probe's sites must lie in one kernel, module or program; make it two probes";
            return Err(spec.at[stray].error(why));
        }
        let object = objects.pop().flatten();
        let needs_own_place = spec.arm_at.is_some() || spec.mechanism == Mechanism::Hardware;
        if needs_own_place && object.as_ref().is_some_and(|object| !object.is_guest_loaded()) {
            let why = "a probe in a module or program is a trap that arms itself; leave out `arm_at` and `mechanism`";
            return Err(spec.at[0].error(why));
        }
        Ok((object, sites))
    }

    /// The objects whose names a watchpoint or an event may use, the likeliest first. `None` stands for the image.
    pub fn candidates(&mut self, spec: &Probe) -> Result<Vec<Option<Arc<LoadedObject>>>> {
        let at = &spec.at[0];
        if let Some((name, _)) = split_watched(at).filter(|_| spec.subject == Subject::Memory) {
            let object = (!is_called(self.image, name)).then(|| self.open(name, at)).transpose()?;
            return match object.as_ref().map(|object| &object.kind) {
                Some(ObjectKind::UserProgram) => {
                    Err(at.error("Linux moves a program's pages, so they cannot be watched"))
                }
                Some(ObjectKind::KernelModule(_)) if spec.arm_at.is_some() => {
                    Err(at.error("a watchpoint in a module arms itself; leave out `arm_at`"))
                }
                _ => Ok(vec![object]),
            };
        } else if let Some(arm_at) = &spec.arm_at {
            return Ok(vec![self.holder_of(arm_at)?]);
        }
        let mut all = Vec::from_iter(self.opened.iter().filter(|it| it.is_guest_loaded()).cloned().map(Some));
        // What needs no names is armed from the start, in the firmware too.
        let names_nothing = match spec.subject {
            Subject::Memory => at.text.to_ascii_lowercase().starts_with("phys"),
            _ => Source::named(&at.text).is_some_and(|source| source != Source::SystemCall),
        };
        all.insert(if names_nothing || !self.image.symbols().is_empty() { 0 } else { all.len() }, None);
        Ok(all)
    }

    fn of_site(&mut self, at: &Text) -> Result<(Option<Arc<LoadedObject>>, Text)> {
        let has_objects = self.image.linux_kernel().is_some() || !self.image.guest_loaded.is_empty();
        match split(at).filter(|_| has_objects) {
            Some((name, site)) if is_called(self.image, name) && !self.image.guest_loaded.is_empty() => {
                Ok((None, site))
            }
            Some((name, site)) => Ok((Some(self.open(name, at)?), site)),
            None => Ok((self.holder_of(at)?, at.clone())),
        }
    }

    /// The program that the guest loads and that has the site `at`, unless the image has it.
    fn holder_of(&self, at: &Text) -> Result<Option<Arc<LoadedObject>>> {
        let (mut loaded, addr) =
            (self.opened.iter().filter(|it| it.is_guest_loaded()), units::parse_number(at.text.trim()));
        let has_site = |program: &Program| match addr {
            Some(addr) => program.is_text(VirtAddr(addr)),
            None => program.resolve(at, Want::default(), None).is_ok(),
        };
        if self.image.guest_loaded.is_empty() || has_site(self.image) {
            return Ok(None);
        }
        match Vec::from_iter(loaded.clone().filter(|object| has_site(&object.program)))[..] {
            [only] => Ok(Some(only.clone())),
            [first, second, ..] => {
                let (site, first, second) = (at.text.trim(), &first.name, &second.name);
                Err(at
                    .error(format_args!("both {first} and {second} have `{site}`; choose one, as in `{first}:{site}`")))
            }
            // That one's names make the best suggestions.
            [] => Ok(loaded.next().filter(|_| addr.is_none() && self.image.symbols().is_empty()).cloned()),
        }
    }

    fn open(&mut self, name: &str, at: &Text) -> Result<Arc<LoadedObject>> {
        let is_named =
            |it: &&Arc<LoadedObject>| it.name == name || it.is_guest_loaded() && is_called(&it.program, name);
        if let Some(object) = self.opened.iter().find(is_named) {
            return Ok(object.clone());
        }
        let Some(kernel) = self.image.linux_kernel() else {
            let hint = text::suggestion(name, self.opened.iter().map(|object| &object.name));
            return Err(at.error(format_args!("no symbol file is called `{name}`; give it with --symbols{hint}")));
        };
        let object = if let Some(path) = self.guest.programs.iter().find(|path| file_name(path) == name) {
            LoadedObject { name: name.into(), program: Program::load_user(path)?.into(), kind: ObjectKind::UserProgram }
        } else {
            let files = module_files::list(&self.guest.kernel_modules)?;
            let Some(path) = files.iter().find(|path| module_files::name(path) == name.replace('-', "_")) else {
                let modules = files.iter().map(|path| module_files::name(path));
                let known = modules.chain(self.guest.programs.iter().map(|path| file_name(path)));
                return Err(at.error(format_args!(
                    "no module or program is called `{name}`; give its file with --kernel-modules or --program{}",
                    text::suggestion(name, known)
                )));
            };
            let module = Program::load_module(path)?;
            let program = module.place_anywhere(kernel)?.into();
            LoadedObject { name: module.name.clone(), program, kind: ObjectKind::KernelModule(module) }
        };
        self.opened.push(object.into());
        Ok(self.opened[self.opened.len() - 1].clone())
    }
}

/// Whether `name` is that of the file of `program`, with or without its extension.
fn is_called(program: &Program, name: &str) -> bool {
    let path = &program.image.path;
    [path.file_name(), path.file_stem()].contains(&Some(name.as_ref()))
}

/// The name before a single colon, and what follows it, unless that is a line number.
fn split(at: &Text) -> Option<(&str, Text)> {
    let (name, rest) = at.text.split_once(':')?;
    let mut site = at.clone();
    site.text = rest.into();
    (!rest.starts_with(':') && rest.trim().parse::<u32>().is_err()).then_some((name.trim(), site))
}

/// The same for what a watchpoint names, in which a colon may also belong to a `?`.
pub(super) fn split_watched(at: &Text) -> Option<(&str, Text)> {
    split(at).filter(|(name, _)| name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)))
}

/// The sites of a probe in an object, without the object's name.
pub(super) fn sites_within(spec: &Probe) -> impl Iterator<Item = Text> {
    spec.at.iter().map(|at| split(at).map_or_else(|| at.clone(), |(_, site)| site))
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
