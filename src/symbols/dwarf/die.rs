//! Debugging information entries, and their attributes.

use std::ops::Range;

use gimli::{AttributeValue, DwAt, DwLang, DwTag, Reader as _, constants as dw};

use super::{Dwarf, Offset, Reader, Unit};

/// How many references to follow in a row: they may form a cycle.
pub(super) const MAX_CHAIN: usize = 32;

#[derive(Clone)]
pub(super) struct Die<'d> {
    pub dwarf: &'d Dwarf,
    pub unit: &'d Unit,
    pub entry: gimli::DebuggingInformationEntry<Reader>,
}

impl<'d> Die<'d> {
    pub fn offset(&self) -> Offset {
        Offset(self.unit.start() + self.entry.offset().0)
    }

    pub fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    pub fn number(&self, name: DwAt) -> Option<u64> {
        let raw = self.entry.attr_value_raw(name)?;
        raw.udata_value().or_else(|| raw.sdata_value().map(|signed| signed as u64))
    }

    pub fn flag(&self, name: DwAt) -> bool {
        matches!(self.entry.attr_value(name), Some(AttributeValue::Flag(true)))
    }

    pub fn string(&self, name: DwAt) -> Option<String> {
        string(self.unit, self.entry.attr_value(name)?)
    }

    pub fn address(&self, name: DwAt) -> Option<u64> {
        self.unit.reader().attr_address(self.entry.attr_value(name)?).ok()?
    }

    pub fn name(&self) -> Option<String> {
        self.string(dw::DW_AT_name)
    }

    /// The entry that an attribute refers to.
    pub fn reference(&self, name: DwAt) -> Option<Offset> {
        match self.entry.attr_value(name)? {
            AttributeValue::UnitRef(offset) => self.unit.start().checked_add(offset.0).map(Offset),
            AttributeValue::DebugInfoRef(offset) => self.unit.base.checked_add(offset.0).map(Offset),
            AttributeValue::DebugInfoRefSup(offset) => self.dwarf.supplement?.checked_add(offset.0).map(Offset),
            AttributeValue::DebugTypesRef(signature) => self.dwarf.type_units.get(&signature).copied(),
            _ => None,
        }
    }

    /// The same, and past the stub that stands for a type in a type unit.
    pub fn follow(&self, name: DwAt) -> Option<Self> {
        let die = self.dwarf.die(self.reference(name)?)?;
        die.reference(dw::DW_AT_signature).and_then(|definition| self.dwarf.die(definition)).or(Some(die))
    }

    /// This entry, then those that it is a copy or the definition of.
    pub fn origins(&self) -> impl Iterator<Item = Self> + use<'d> {
        let origin = |die: &Self| die.follow(dw::DW_AT_abstract_origin).or_else(|| die.follow(dw::DW_AT_specification));
        std::iter::successors(Some(self.clone()), origin).take(MAX_CHAIN)
    }

    /// The name that it or one of its origins has.
    pub fn inherited_name(&self) -> Option<String> {
        self.origins().find_map(|origin| origin.name())
    }

    pub fn encoding(&self) -> Option<gimli::DwAte> {
        self.number(dw::DW_AT_encoding).map(|number| gimli::DwAte(number as u8))
    }

    /// The entry that this is a copy of, or else itself.
    pub fn original(&self) -> Self {
        self.origins().find(|origin| !origin.entry.has_attr(dw::DW_AT_abstract_origin)).unwrap_or_else(|| self.clone())
    }

    pub fn children(&self) -> Vec<Self> {
        let mut children = Vec::new();
        let Ok(mut tree) = self.unit.parsed.entries_tree(Some(self.entry.offset())) else { return children };
        let Ok(mut nodes) = tree.root().map(gimli::EntriesTreeNode::children) else { return children };
        while let Ok(Some(node)) = nodes.next() {
            children.push(Self { entry: node.entry().clone(), ..*self });
        }
        children
    }

    /// Visits this entry and all below it. Each gets a copy of the state as its parent has left it.
    pub fn walk<S: Clone + Default>(&self, mut visit: impl FnMut(&gimli::DebuggingInformationEntry<Reader>, &mut S)) {
        let Ok(mut entries) = self.unit.parsed.entries_at_offset(self.entry.offset()) else { return };
        let mut above = Vec::<S>::new();
        while let Ok(Some(entry)) = entries.next_dfs()
            && (entry.depth() > 0 || entry.offset() == self.entry.offset())
        {
            above.truncate(entry.depth() as usize);
            let mut state = above.last().cloned().unwrap_or_default();
            visit(entry, &mut state);
            above.push(state);
        }
    }

    /// Its code. Compilers list the part with the entry first.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        let Ok(ranges) = self.unit.reader().die_ranges(&self.entry) else { return Vec::new() };
        ranges.map_while(Result::ok).map(|range| range.begin..range.end).collect()
    }

    pub fn root(&self) -> Option<Self> {
        self.dwarf.root(self.unit)
    }

    pub fn language(&self) -> Option<DwLang> {
        self.root()?.number(dw::DW_AT_language).map(|number| DwLang(number as u16))
    }

    pub fn is_c(&self) -> bool {
        let versions = [dw::DW_LANG_C, dw::DW_LANG_C89, dw::DW_LANG_C99, dw::DW_LANG_C11, dw::DW_LANG_C17];
        self.language().is_some_and(|language| versions.contains(&language))
    }
}

impl Dwarf {
    pub(super) fn die(&self, Offset(offset): Offset) -> Option<Die<'_>> {
        let unit = &self.units[self.units.partition_point(|unit| unit.start() <= offset).checked_sub(1)?];
        Some(Die { dwarf: self, unit, entry: unit.parsed.entry(gimli::UnitOffset(offset - unit.start())).ok()? })
    }

    pub(super) fn root<'d>(&'d self, unit: &'d Unit) -> Option<Die<'d>> {
        Some(Die { dwarf: self, unit, entry: unit.parsed.entry(unit.parsed.header.root_offset()).ok()? })
    }
}

pub(super) fn string(unit: &Unit, value: AttributeValue<Reader>) -> Option<String> {
    Some(unit.reader().attr_string(value).ok()?.to_string_lossy().ok()?.into_owned())
}
