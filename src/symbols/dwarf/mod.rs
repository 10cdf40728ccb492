//! Reading DWARF. Addresses here are those in the file, before any shift.

mod frames;
mod functions;
mod lines;
mod types;

use std::sync::{Arc, Mutex, OnceLock};

use gimli::{AttributeValue, DwAt, DwTag, Reader as _, constants as dw};
use rustc_hash::FxHashMap;

pub(super) use frames::CallFrames;
pub(super) use functions::{Declared, Function, Place};
pub(super) use lines::Frame;
pub(super) use types::Passing;

use super::elf::ElfFile;

pub(super) type Reader = gimli::EndianArcSlice<gimli::LittleEndian>;
type Unit<'d> = gimli::UnitRef<'d, Reader>;

/// How many references to follow in a row: they may form a cycle.
const MAX_CHAIN: usize = 32;

pub(super) struct Dwarf {
    sections: Arc<gimli::Dwarf<Reader>>,
    /// In the order of their offsets.
    units: Vec<gimli::Unit<Reader>>,
    lines: OnceLock<Option<Mutex<addr2line::Context<Reader>>>>,
    index: OnceLock<Index>,
}

/// Offsets of entries in `.debug_info`.
#[derive(Default)]
struct Index {
    /// By entry address.
    functions: FxHashMap<u64, usize>,
    /// Complete structs, classes, unions and enums, by name; `None` if several of different sizes share it.
    definitions: FxHashMap<String, Option<(usize, Option<u64>)>>,
}

impl Dwarf {
    pub fn parse(file: &ElfFile) -> Option<Self> {
        let sections = gimli::Dwarf::load(|id| Ok::<_, ()>(file.section(id.name()).1)).ok()?;
        let mut headers = sections.units();
        let headers = std::iter::from_fn(|| headers.next().ok()?);
        let units: Vec<_> = headers.filter_map(|header| sections.unit(header).ok()).collect();
        (!units.is_empty()).then(|| Self {
            sections: Arc::new(sections),
            units,
            lines: OnceLock::new(),
            index: OnceLock::new(),
        })
    }

    fn units(&self) -> impl Iterator<Item = Unit<'_>> {
        self.units.iter().map(|unit| unit.unit_ref(&self.sections))
    }

    fn die(&self, offset: usize) -> Option<Die<'_>> {
        let index = self.units.partition_point(|unit| unit.header.offset().0 <= offset).checked_sub(1)?;
        let unit = self.units[index].unit_ref(&self.sections);
        let entry = unit.entry(gimli::UnitOffset(offset - unit.header.offset().0)).ok()?;
        Some(Die { dwarf: self, unit, entry })
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Index::default();
            for unit in self.units() {
                let mut entries = unit.entries();
                while let Ok(Some(entry)) = entries.next_dfs() {
                    let die = || Die { dwarf: self, unit, entry: entry.clone() };
                    match entry.tag() {
                        dw::DW_TAG_subprogram => index.add_function(&die()),
                        tag if types::is_record(tag) || tag == dw::DW_TAG_enumeration_type => index.add_type(&die()),
                        _ => {}
                    }
                }
            }
            index
        })
    }
}

impl Index {
    fn add_function(&mut self, die: &Die) {
        if let Some(entry) = die.entry_address() {
            self.functions.entry(entry).or_insert(die.offset());
        }
    }

    fn add_type(&mut self, die: &Die) {
        if let Some(name) = die.name().filter(|_| !die.flag(dw::DW_AT_declaration)) {
            let size = die.number(dw::DW_AT_byte_size);
            let known = self.definitions.entry(name).or_insert(Some((die.offset(), size)));
            known.take_if(|(_, known_size)| *known_size != size);
        }
    }
}

/// One entry of `.debug_info`.
#[derive(Clone)]
struct Die<'d> {
    dwarf: &'d Dwarf,
    unit: Unit<'d>,
    entry: gimli::DebuggingInformationEntry<Reader>,
}

impl<'d> Die<'d> {
    fn offset(&self) -> usize {
        self.unit.header.offset().0 + self.entry.offset().0
    }

    fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    fn number(&self, name: DwAt) -> Option<u64> {
        let raw = self.entry.attr_value_raw(name)?;
        raw.udata_value().or_else(|| raw.sdata_value().map(|signed| signed as u64))
    }

    fn flag(&self, name: DwAt) -> bool {
        matches!(self.entry.attr_value(name), Some(AttributeValue::Flag(true)))
    }

    fn string(&self, name: DwAt) -> Option<String> {
        string(self.unit, self.entry.attr_value(name)?)
    }

    fn name(&self) -> Option<String> {
        self.string(dw::DW_AT_name)
    }

    fn follow(&self, name: DwAt) -> Option<Self> {
        match self.entry.attr_value(name)? {
            AttributeValue::UnitRef(offset) => self.dwarf.die(self.unit.header.offset().0.checked_add(offset.0)?),
            AttributeValue::DebugInfoRef(offset) => self.dwarf.die(offset.0),
            _ => None,
        }
    }

    /// This entry, then those that it is a copy or the definition of.
    fn origins(&self) -> impl Iterator<Item = Self> + use<'d> {
        let origin = |die: &Self| die.follow(dw::DW_AT_abstract_origin).or_else(|| die.follow(dw::DW_AT_specification));
        std::iter::successors(Some(self.clone()), origin).take(MAX_CHAIN)
    }

    fn children(&self) -> Vec<Self> {
        let mut children = Vec::new();
        let Ok(mut tree) = self.unit.entries_tree(Some(self.entry.offset())) else { return children };
        let Ok(mut nodes) = tree.root().map(gimli::EntriesTreeNode::children) else { return children };
        while let Ok(Some(node)) = nodes.next() {
            children.push(Self { dwarf: self.dwarf, unit: self.unit, entry: node.entry().clone() });
        }
        children
    }

    /// Compilers list the part with the entry first.
    fn entry_address(&self) -> Option<u64> {
        match self.entry.attr_value(dw::DW_AT_low_pc) {
            Some(low) => self.unit.attr_address(low).ok()?,
            None => Some(self.unit.die_ranges(&self.entry).ok()?.next().ok()??.begin),
        }
    }
}

fn string(unit: Unit, value: AttributeValue<Reader>) -> Option<String> {
    Some(unit.attr_string(value).ok()?.to_string_lossy().ok()?.into_owned())
}
