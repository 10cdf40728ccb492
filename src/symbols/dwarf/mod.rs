//! Reading DWARF. Addresses here are those in the file, before any shift.
//!
//! The units may come from several files. Their sections are numbered as if they stood in a row, so one offset names an
//! entry in any of them.

mod body;
mod computation;
mod die;
mod frames;
mod functions;
mod index;
mod inlining;
mod lines;
mod location;
mod split;
mod types;

use std::sync::{Arc, Mutex, OnceLock};

use gimli::{DebugTypeSignature, DwoId, Reader as _, Section as _, UnitType};
use rustc_hash::FxHashMap;

pub(super) use body::{Body, Instance, Passed};
pub(crate) use computation::Operand;
pub(super) use computation::{Computation, Machine};
pub(super) use die::Offset;
pub(super) use frames::{CallFrames, Cfa, FrameRules, Saved};
pub(super) use functions::{Compiler, Convention, Function, Variable};
pub(super) use index::Inlined;
pub(super) use inlining::Frame;
pub(super) use lines::{Coordinates, Row, tidy};
pub(super) use location::{Location, Point};
pub(super) use types::Passing;

use self::die::Die;
use super::elf::ElfFile;
use super::memo::Memo;

pub(super) type Reader = gimli::EndianArcSlice<gimli::LittleEndian>;
type Sections = gimli::Dwarf<Reader>;

/// How many references to follow in a row: they may form a cycle.
const MAX_CHAIN: usize = 32;

pub(super) struct Dwarf {
    main: Arc<Sections>,
    /// In the order of their offsets.
    units: Vec<Unit>,
    /// The offset at which the next section starts.
    end: usize,
    /// Where the entries of the supplementary file start, as `dwz` makes one.
    supplement: Option<usize>,
    /// The sections of each split unit, from that unit on.
    split: FxHashMap<DwoId, Arc<Sections>>,
    type_units: FxHashMap<DebugTypeSignature, Offset>,
    /// The files that it refers to, and that were not found.
    pub missing: Vec<String>,
    inlining: OnceLock<Option<Mutex<addr2line::Context<Reader>>>>,
    index: OnceLock<index::Index>,
    bodies: Memo<Offset, Arc<Body>>,
}

struct Unit {
    sections: Arc<Sections>,
    parsed: gimli::Unit<Reader>,
    /// The offset at which its section starts.
    base: usize,
    /// For a split unit, the one that stands for it in the main file and has its line table.
    skeleton: Option<usize>,
    /// `.debug_loc` and `.debug_loclists`, for the views in them.
    location_lists: [Reader; 2],
    lines: OnceLock<lines::LineTable>,
}

impl Unit {
    fn start(&self) -> usize {
        self.base + self.parsed.header.offset().0
    }

    fn reader(&self) -> gimli::UnitRef<'_, Reader> {
        self.parsed.unit_ref(&self.sections)
    }
}

impl Dwarf {
    pub fn parse(file: &ElfFile) -> Option<Self> {
        let (mut main, mut missing) = (sections(file, |id| Some(id.name())), Vec::new());
        main.sup = split::supplement(file, &mut missing);
        let (units, end, supplement, split, type_units, inlining, index, bodies) = Default::default();
        let mut dwarf =
            Self { main: main.into(), units, end, supplement, split, type_units, missing, inlining, index, bodies };
        dwarf.add_units(dwarf.main.clone(), None);
        if dwarf.units.is_empty() {
            return None;
        }
        dwarf.add_split_units(&file.path);
        if let Some(supplement) = dwarf.main.sup.clone() {
            dwarf.supplement = Some(dwarf.end);
            dwarf.add_units(supplement, None);
        }
        Some(dwarf)
    }

    fn add_units(&mut self, sections: Arc<Sections>, skeleton: Option<usize>) {
        let (mut units, mut type_units) = (sections.units(), sections.type_units());
        let groups = [
            (Vec::from_iter(std::iter::from_fn(|| units.next().ok()?)), sections.debug_info.reader().len()),
            (Vec::from_iter(std::iter::from_fn(|| type_units.next().ok()?)), sections.debug_types.reader().len()),
        ];
        let mut lists = Vec::new();
        sections.locations.borrow(|section| lists.push(section.clone()));
        let Ok(location_lists) = <[_; 2]>::try_from(lists) else { return };
        for (headers, size) in groups {
            for mut parsed in headers.into_iter().filter_map(|header| sections.unit(header).ok()) {
                skeleton.inspect(|skeleton| parsed.copy_relocated_attributes(&self.units[*skeleton].parsed));
                let unit = Unit {
                    sections: sections.clone(),
                    parsed,
                    base: self.end,
                    skeleton,
                    location_lists: location_lists.clone(),
                    lines: OnceLock::new(),
                };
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

    fn die(&self, Offset(offset): Offset) -> Option<Die<'_>> {
        let unit = &self.units[self.units.partition_point(|unit| unit.start() <= offset).checked_sub(1)?];
        Some(Die { dwarf: self, unit, entry: unit.parsed.entry(gimli::UnitOffset(offset - unit.start())).ok()? })
    }
}

/// The debug sections of `file`, each under its `name`.
fn sections(file: &ElfFile, name: impl Fn(gimli::SectionId) -> Option<&'static str>) -> Sections {
    let Ok(sections) = Sections::load(|id| Ok::<_, std::convert::Infallible>(file.section(name(id).unwrap_or("-")).1));
    sections
}
