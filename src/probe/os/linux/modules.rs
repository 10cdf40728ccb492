//! Modules coming and going.

use std::ops::Range;
use std::sync::Mutex;

use rustc_hash::FxHashMap;

use super::Stopped;
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::recording::ImageInfo;
use crate::sync::lock;
use crate::vm::Hold;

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

/// By the address of their `struct module`.
#[derive(Default)]
pub(super) struct Modules(Mutex<FxHashMap<VirtAddr, Module>>);

impl Modules {
    pub fn reached(&self, stage: Stage, at: Stopped<'_>) -> Result<()> {
        let (engine, key) = (at.engine, at.argument(if matches!(stage, Stage::Placed) { 2 } else { 0 }));
        // The lock is not kept while waiting for a hold.
        let known = lock(&self.0).remove(&key);
        let Some(mut module) = (if matches!(stage, Stage::Placed) { Module::read(at, key) } else { known }) else {
            return Ok(());
        };
        match stage {
            Stage::Placed => engine.announce_load(&module.image),
            Stage::Starting => {
                if let Err(error) = module.arm(at) {
                    engine.recorder.note(format!("the module `{}` was not probed: {error}", module.image.name));
                }
            }
            Stage::Started => {
                let init = Vec::from_iter(module.sections.extract_if(.., |section| section.is_init()));
                vacate(&init, at, &engine.vm.crew.hold())?;
            }
            Stage::Leaving => {
                let hold = engine.vm.crew.hold();
                engine.disarm_kernel_module(&hold, &module.image.name)?;
                vacate(&module.sections, at, &hold)?;
                drop(hold);
                engine.announce_unload(&module.image);
                return Ok(());
            }
        }
        let mut modules = lock(&self.0);
        if modules.len() < MAX_MODULES {
            modules.insert(key, module);
        }
        Ok(())
    }
}

fn vacate(sections: &[Section], at: Stopped<'_>, hold: &Hold<'_>) -> Result<()> {
    let mut sites =
        sections.iter().filter(|section| section.is_code).flat_map(|section| at.sites(section.range.clone()));
    sites.try_for_each(|(_, site)| at.engine.vacate(hold, site..site + 1))
}

impl Module {
    /// From the ELF header and the section headers that `module_finalize` is given.
    fn read(at: Stopped<'_>, module: VirtAddr) -> Option<Self> {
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
        let per_cpu =
            at.engine.program.member_offset("module", "percpu").and_then(|offset| at.pointer(module + offset));
        Some(Self { image, sections, per_cpu })
    }

    fn arm(&self, at: Stopped<'_>) -> Result<()> {
        let (engine, name) = (at.engine, &self.image.name);
        let part = engine.part(name, true);
        let Some(file) = part.as_ref().and_then(|part| part.module.as_ref()) else { return Ok(()) };
        let section = |name: &str| self.sections.iter().find(|section| section.name == name);
        let address = |name: &str| if name == PER_CPU { self.per_cpu } else { Some(section(name)?.range.start) };
        let placed = file.place(&engine.program, address)?;
        let is_same = |section: &Section| {
            let size = section.range.end - section.range.start;
            let has_same_bytes =
                || placed.code(section.range.start) == at.bytes(section.range.start, size.min(256) as usize);
            let is_build_id = section.name == ".note.gnu.build-id";
            (!section.is_code || placed.code(section.range.start).len() as u64 == size)
                && (!is_build_id || has_same_bytes())
        };
        if !self.sections.iter().all(is_same) {
            bail!("the guest's differs from the file given");
        }
        placed.unused_tables().for_each(|note| engine.recorder.note(format!("in the module `{name}`, {note}")));
        // A per-CPU variable has no address of its own to name.
        let is_in_section = |addr| self.sections.iter().any(|section| section.range.contains(&addr));
        let symbols = placed.symbols().iter().filter(|symbol| is_in_section(symbol.addr));
        engine.recorder.add_symbols(symbols.map(|symbol| (symbol.name.clone(), symbol.addr, symbol.size)).collect());
        engine.recorder.add_image(self.image.clone());
        engine.arm_kernel_module(name, placed.into(), at.cpu);
        Ok(())
    }
}
