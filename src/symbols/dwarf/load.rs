//! Finding the units: in the main file, in split DWARF's `.dwo` and `.dwp`, and in the supplement that `dwz` makes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use gimli::{DwarfPackage, DwoId, Reader as _, Section as _, UnitType};
use rustc_hash::FxHashSet;

use super::die::string;
use super::units::Sections;
use super::{Dwarf, Offset, Reader, Unit};
use crate::symbols::elf::ElfFile;

/// The sections of the file that `.gnu_debugaltlink` names.
fn supplement(file: &ElfFile, missing: &mut Vec<String>) -> Option<Arc<Sections>> {
    let link = file.plain_section(".gnu_debugaltlink").1;
    let (name, build_id) = link.split_at(link.iter().position(|byte| *byte == 0)?);
    let path = file.path.with_file_name("").join(OsStr::from_bytes(name));
    let found = ElfFile::open(&path).filter(|other| other.build_id() == Some(&build_id[1..]));
    missing.extend(found.is_none().then(|| path.display().to_string()));
    Some(sections(&found?, |id| Some(id.name())).into())
}

/// The package that lies beside `image`.
fn package(image: &Path) -> Option<DwarfPackage<Reader>> {
    let file = ElfFile::open(&image.with_added_extension("dwp"))?;
    let section = |id: gimli::SectionId| Ok::<_, gimli::Error>(file.section(id.dwo_name().unwrap_or("-")).1);
    DwarfPackage::load(section, file.section("-").1).ok()
}

/// What `load` gives, if that holds the unit `id`: once with the entries before that unit cut off, and once whole.
fn split_unit(id: DwoId, load: impl Fn() -> Option<Sections>) -> Option<[Sections; 2]> {
    let (mut rest, whole) = (load()?, load()?);
    let mut units = whole.units().map_while(Result::ok).filter_map(|header| whole.unit(header).ok());
    let start = units.find(|unit| unit.dwo_id == Some(id))?.header.offset().0;
    rest.debug_info = whole.debug_info.reader().range_from(start..).into();
    Some([rest, whole])
}

impl Dwarf {
    /// `file` is the number of `elf` among the program's files.
    pub fn parse(elf: &ElfFile, file: usize) -> Option<Self> {
        let (mut main, mut missing) = (sections(elf, |id| Some(id.name())), Vec::new());
        main.sup = supplement(elf, &mut missing);
        let (units, end, supplement, split, type_units, inlining, index, bodies) = Default::default();
        let main = main.into();
        let mut dwarf =
            Self { file, main, units, end, supplement, split, type_units, missing, inlining, index, bodies };
        dwarf.add_units(dwarf.main.clone(), None);
        if dwarf.units.is_empty() {
            return None;
        }
        dwarf.add_split_units(&elf.path);
        if let Some(supplement) = dwarf.main.sup.clone() {
            dwarf.supplement = Some(dwarf.end);
            dwarf.add_units(supplement, None);
        }
        Some(dwarf)
    }

    fn add_units(&mut self, sections: Arc<Sections>, skeleton: Option<usize>) {
        let groups = [
            (Vec::from_iter(sections.units().map_while(Result::ok)), sections.debug_info.reader().len()),
            (Vec::from_iter(sections.type_units().map_while(Result::ok)), sections.debug_types.reader().len()),
        ];
        for (headers, size) in groups {
            for mut parsed in headers.into_iter().filter_map(|header| sections.unit(header).ok()) {
                skeleton.inspect(|skeleton| parsed.copy_relocated_attributes(&self.units[*skeleton].parsed));
                let unit =
                    Unit { sections: sections.clone(), parsed, base: self.end, skeleton, lines: OnceLock::new() };
                if let UnitType::Type { type_signature, type_offset }
                | UnitType::SplitType { type_signature, type_offset } = unit.parsed.header.type_()
                {
                    self.type_units.entry(type_signature).or_insert(Offset(unit.start().saturating_add(type_offset.0)));
                }
                self.units.push(unit);
            }
            self.end += size;
        }
    }

    /// Adds the units that the skeletons in the main file, at `image`, stand for.
    fn add_split_units(&mut self, image: &Path) {
        let ids = Vec::from_iter((0..).zip(&self.units).filter_map(|(index, unit)| Some((index, unit.parsed.dwo_id?))));
        let package = ids.first().and_then(|_| package(image));
        let mut opened = FxHashSet::default();
        for (skeleton, id) in ids {
            let paths = self.dwo_paths(skeleton, image);
            let packed =
                package.iter().filter_map(|package| split_unit(id, || package.find_cu(id, &self.main).ok()?));
            let loose = paths.iter().filter(|path| opened.insert((*path).clone())).filter_map(|path| {
                let file = ElfFile::open(path)?;
                split_unit(id, || {
                    let mut sections = sections(&file, gimli::SectionId::dwo_name);
                    sections.make_dwo(&self.main);
                    Some(sections)
                })
            });
            let found = packed.chain(loose).next();
            match found {
                Some([from_unit, sections]) => {
                    if self.split.insert(id, from_unit.into()).is_none() {
                        self.add_units(sections.into(), Some(skeleton));
                    }
                }
                None => self.missing.extend(paths.first().map(|path| path.display().to_string())),
            }
        }
        if let Some(package) = package {
            for row in 1..=package.tu_index.unit_count() {
                let Ok(sections) = package.tu_sections(row, &self.main) else { break };
                self.add_units(sections.into(), None);
            }
        }
    }

    /// Where the `.dwo` of a skeleton was made, and where it would be had it moved along with the image.
    fn dwo_paths(&self, skeleton: usize, image: &Path) -> Vec<PathBuf> {
        let unit = &self.units[skeleton];
        let Some(name) = unit.parsed.dwo_name().ok().flatten().and_then(|name| string(unit, name)) else {
            return Vec::new();
        };
        let built_in = unit.parsed.comp_dir.as_ref().map(|folder| Path::new(OsStr::from_bytes(folder)).to_owned());
        let folder = image.with_file_name("");
        vec![built_in.unwrap_or_default().join(&name), folder.join(&name), folder.join(crate::text::file_name(&name))]
    }
}

/// The debug sections of `file`, each under its `name`.
fn sections(file: &ElfFile, name: impl Fn(gimli::SectionId) -> Option<&'static str>) -> Sections {
    let Ok(sections) = Sections::load(|id| Ok::<_, std::convert::Infallible>(file.section(name(id).unwrap_or("-")).1));
    sections
}
