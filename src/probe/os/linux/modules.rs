//! Modules coming and going.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::stopped::Stopped;
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::probe::arm::Arming;
use crate::probe::notify::Images;
use crate::recording::ImageInfo;
use crate::symbols::Program;
use crate::sync::lock;
use crate::vm::{Hold, Pause};

const MAX_MODULES: usize = 4096;
const MAX_SECTIONS: u64 = 1 << 14;
const MAX_SECTION_NAME: usize = 512;
const PER_CPU: &str = ".data..percpu";
/// Where `struct module` has its name, after its state and a list, and how long that is.
const NAME: (u64, usize) = (24, 56);

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// Its sections have their addresses, and the kernel is about to patch its code.
    Placed,
    Starting,
    /// Its init code is about to be freed.
    Started,
    Leaving,
}

pub(super) const STOPS: &[(&str, Stage)] = &[
    ("module_finalize", Stage::Placed),
    ("do_init_module", Stage::Starting),
    ("module_arch_freeing_init", Stage::Started),
    ("module_arch_cleanup", Stage::Leaving),
];

struct Section {
    name: String,
    range: Range<VirtAddr>,
    is_code: bool,
}

impl Section {
    fn is_init(&self) -> bool {
        self.name.starts_with(".init")
    }
}

struct Module {
    image: ImageInfo,
    sections: Vec<Section>,
    /// Where its per-CPU variables are, counted from gs. The kernel keeps them apart from its sections.
    per_cpu: Option<VirtAddr>,
}

pub(super) struct Modules {
    kernel: Arc<Program>,
    pause: Arc<Pause>,
    arming: Arc<Arming>,
    images: Images,
    /// By the address of their `struct module`. Its lock is never kept while waiting for a hold.
    loaded: Mutex<FxHashMap<VirtAddr, Module>>,
}

impl Modules {
    pub fn new(kernel: Arc<Program>, pause: Arc<Pause>, arming: Arc<Arming>, images: Images) -> Self {
        Self { kernel, pause, arming, images, loaded: Mutex::default() }
    }

    pub fn reached(&self, stage: Stage, at: Stopped<'_>) -> Result<()> {
        let is_new = matches!(stage, Stage::Placed);
        let key = at.argument(if is_new { 2 } else { 0 });
        let known = lock(&self.loaded).remove(&key);
        let Some(mut module) = (if is_new { Module::read(at, &self.kernel, key) } else { known }) else {
            return Ok(());
        };
        match stage {
            Stage::Placed => self.images.loaded(at.vcpu, &module.image),
            Stage::Starting => {
                if let Err(error) = self.arm(&module, at) {
                    self.images.recorder.note(format!("the module `{}` was not probed: {error}", module.image.name));
                }
            }
            Stage::Started => {
                let init = Vec::from_iter(module.sections.extract_if(.., |section| section.is_init()));
                self.forget(&self.pause.hold(), &init, at)?;
            }
            Stage::Leaving => {
                let hold = self.pause.hold();
                self.arming.disarm_kernel_module(&hold, &module.image.name)?;
                self.forget(&hold, &module.sections, at)?;
                drop(hold);
                self.images.unloaded(at.vcpu, &module.image);
                return Ok(());
            }
        }
        let mut modules = lock(&self.loaded);
        if modules.len() < MAX_MODULES {
            modules.insert(key, module);
        }
        Ok(())
    }

    fn forget(&self, hold: &Hold<'_>, sections: &[Section], at: Stopped<'_>) -> Result<()> {
        let mut sites = sections.iter().filter(|section| section.is_code).flat_map(|it| at.sites(it.range.clone()));
        sites.try_for_each(|(_, site)| self.arming.forget(hold, site..site + 1))
    }

    fn arm(&self, module: &Module, at: Stopped<'_>) -> Result<()> {
        let (recorder, name) = (&self.images.recorder, &module.image.name);
        let object = self.arming.object(name, true);
        let Some(file) = object.as_ref().and_then(|object| object.kernel_module()) else { return Ok(()) };
        let section = |name: &str| module.sections.iter().find(|section| section.name == name);
        let address = |name: &str| if name == PER_CPU { module.per_cpu } else { Some(section(name)?.range.start) };
        let placed = file.place(&self.kernel, address)?;
        let is_same = |section: &Section| {
            let size = section.range.end - section.range.start;
            let has_same_bytes =
                || placed.code(section.range.start) == at.bytes(section.range.start, size.min(256) as usize);
            let is_build_id = section.name == ".note.gnu.build-id";
            (!section.is_code || placed.code(section.range.start).len() as u64 == size)
                && (!is_build_id || has_same_bytes())
        };
        if !module.sections.iter().all(is_same) {
            bail!("the guest's differs from the file given");
        }
        placed.unused_tables().for_each(|note| recorder.note(format!("in the module `{name}`, {note}")));
        // A per-CPU variable has no address of its own to name.
        let is_in_section = |addr| module.sections.iter().any(|section| section.range.contains(&addr));
        let symbols = placed.symbols().iter().filter(|symbol| is_in_section(symbol.addr));
        recorder.add_symbols(symbols.map(|symbol| (symbol.name.clone(), symbol.addr, symbol.size)).collect());
        recorder.add_image(module.image.clone());
        self.arming.arm_kernel_module(&self.pause.hold(), name, placed.into(), at.cpu);
        Ok(())
    }
}

impl Module {
    /// From the ELF header and the section headers that `module_finalize` is given.
    fn read(at: Stopped<'_>, kernel: &Program, module: VirtAddr) -> Option<Self> {
        const ALLOCATED: u64 = 2;
        const EXECUTABLE: u64 = 4;
        let (file, headers) = (at.argument(0), at.argument(1));
        let header = |index: u64| headers + index * 64;
        let (count, names_index) = (at.number(file + 60, 2)?, at.number(file + 62, 2)?);
        let names = file + at.number(header(names_index) + 24, 8)?;
        let section = |header: VirtAddr| {
            let flags = at.number(header + 8, 8).filter(|flags| flags & ALLOCATED != 0)?;
            let (start, size) = (at.pointer(header + 16)?, at.number(header + 32, 8).filter(|size| *size != 0)?);
            let name = at.text(names + at.number(header, 4)?, MAX_SECTION_NAME);
            Some(Section { name, range: start..start + size, is_code: flags & EXECUTABLE != 0 })
        };
        let sections = Vec::from_iter((0..count.min(MAX_SECTIONS)).map(header).filter_map(section));
        let text = sections.iter().filter(|section| section.is_code && !section.is_init());
        let base = text.clone().map(|section| section.range.start).min().unwrap_or(module);
        let size = text.map(|section| section.range.end - base).max().unwrap_or(0);
        let image = ImageInfo { name: at.text(module + NAME.0, NAME.1), build_id: None, base, size };
        let per_cpu = kernel.member_offset("module", "percpu").and_then(|offset| at.pointer(module + offset));
        Some(Self { image, sections, per_cpu })
    }
}
