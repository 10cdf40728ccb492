//! What one pass over all entries finds: functions by address, and inlined functions, statics and types by name.

use std::ops::RangeInclusive;
use std::sync::Arc;

use gimli::constants as dw;
use rustc_hash::FxHashMap;

use super::model::{Index, Inlined, Static};
use super::{Die, Dwarf, Offset, types};
use crate::symbols::collect::grouped;
use crate::symbols::demangle;

impl Index {
    fn add_unit(&mut self, root: &Die) {
        let mut has_types = false;
        // The state is the function and the qualifier that hold around an entry.
        root.walk(|entry, (function, qualifier): &mut (Option<Offset>, Option<Arc<str>>)| {
            has_types = has_types || entry.has_attr(dw::DW_AT_type);
            let die = || Die { entry: entry.clone(), ..*root };
            match entry.tag() {
                dw::DW_TAG_subprogram => *function = Some(self.add_function(&die(), qualifier.take())),
                dw::DW_TAG_inlined_subroutine => self.add_copy(&die(), *function),
                dw::DW_TAG_variable if entry.has_attr(dw::DW_AT_location) || entry.has_attr(dw::DW_AT_const_value) => {
                    self.add_variable(&die(), function.is_none(), qualifier.take())
                }
                tag if types::is_record(tag) || tag == dw::DW_TAG_enumeration_type || tag == dw::DW_TAG_namespace => {
                    let name = self.add_type(&die());
                    let outer =
                        qualifier.as_deref().filter(|outer| outer.len() < demangle::MAX_NAME).unwrap_or_default();
                    *qualifier =
                        Some(format!("{outer}{}::", name.as_deref().unwrap_or("(anonymous namespace)")).into());
                }
                _ => {}
            }
        });
        self.typed_units.extend(has_types.then(|| root.unit.start()));
    }

    fn add_function(&mut self, die: &Die, qualifier: Option<Arc<str>>) -> Offset {
        let (offset, ranges) = (die.offset(), die.ranges());
        if ranges.is_empty() && !die.flag(dw::DW_AT_declaration) && !die.entry.has_attr(dw::DW_AT_inline) {
            self.codeless.push(offset);
        }
        self.parts.extend(ranges.into_iter().map(|range| (range, offset)));
        self.qualifiers
            .extend(qualifier.filter(|_| !die.entry.has_attr(dw::DW_AT_linkage_name)).map(|it| (offset, it)));
        offset
    }

    fn add_variable(&mut self, die: &Die, is_global: bool, qualifier: Option<Arc<str>>) {
        let offset = die.offset();
        if let Some(addr) = die.fixed_address() {
            self.by_address.push((addr, offset));
            self.statics.extend(is_global.then_some((offset, addr)));
        } else if is_global {
            self.scattered.push(offset);
            self.qualifiers.extend(qualifier.map(|qualifier| (offset, qualifier)));
        }
    }

    fn add_copy(&mut self, die: &Die, container: Option<Offset>) {
        if let Some((origin, container)) = die.reference(dw::DW_AT_abstract_origin).zip(container) {
            let containers = self.containers.entry(origin).or_default();
            containers.extend((containers.last() != Some(&container)).then_some(container));
        }
    }

    /// Returns its name.
    fn add_type(&mut self, die: &Die) -> Option<String> {
        let name = die.name()?;
        if die.tag() != dw::DW_TAG_namespace
            && !die.flag(dw::DW_AT_declaration)
            && !die.entry.has_attr(dw::DW_AT_signature)
        {
            let size = die.number(dw::DW_AT_byte_size);
            let known = self.definitions.entry(name.clone()).or_insert(Some((die.offset(), size)));
            known.take_if(|(_, known_size)| *known_size != size);
        }
        Some(name)
    }
}

impl Dwarf {
    pub(super) fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Index::default();
            self.units.iter().filter_map(|unit| self.root(unit)).for_each(|root| index.add_unit(&root));
            index.parts.sort_by_key(|(range, _)| range.start);
            index.by_address.sort_unstable();
            index
        })
    }

    /// The functions whose code has `addr`. There are several if the linker has folded them.
    pub fn functions_around(&self, addr: u64) -> impl Iterator<Item = Offset> {
        let parts = &self.index().parts;
        let earlier = &parts[..parts.partition_point(|(range, _)| range.start <= addr)];
        let nearest = earlier.chunk_by(|a, b| a.0.start == b.0.start).next_back().unwrap_or_default();
        nearest.iter().filter(move |(range, _)| range.contains(&addr)).map(|(_, function)| *function)
    }

    /// The functions that have a part which starts within `starts`.
    pub fn functions_from(&self, starts: RangeInclusive<u64>) -> impl Iterator<Item = Offset> {
        let parts = &self.index().parts;
        let later = &parts[parts.partition_point(|(range, _)| range.start < *starts.start())..];
        later.iter().take_while(move |(range, _)| starts.contains(&range.start)).map(|(_, function)| *function)
    }

    /// A function's name, as its symbol would be called, and its mangled name.
    pub fn function_name(&self, function: Offset) -> Option<(String, Option<String>)> {
        let die = self.die(function)?;
        let linkage_name =
            |die: Die| die.string(dw::DW_AT_linkage_name).or_else(|| die.string(dw::DW_AT_MIPS_linkage_name));
        if let Some(raw) = die.origins().find_map(linkage_name) {
            return Some(demangle::short(&raw).map_or((raw.clone(), None), |name| (name, Some(raw))));
        }
        let (named, name) = die.origins().find_map(|origin| Some((origin.offset(), origin.name()?)))?;
        Some((self.index().qualifiers.get(&named).map_or("", |qualifier| qualifier).to_owned() + &name, None))
    }

    /// The function called `name` that has no code of its own.
    pub fn codeless_function(&self, name: &str) -> Option<Offset> {
        let last_part = name.rsplit("::").next();
        let is_named = |function: &Offset| {
            self.die(*function).and_then(|die| die.inherited_name()).as_deref() == last_part
                && self.function_name(*function).is_some_and(|(own, _)| own == name)
        };
        self.index().codeless.iter().copied().find(is_named)
    }

    fn inlined(&self) -> &FxHashMap<String, Vec<Inlined>> {
        self.index().inlined.get_or_init(|| {
            let describe = |(origin, containers): (&Offset, &Vec<Offset>)| {
                let (name, mangled) = self.function_name(*origin)?;
                let original = self.die(*origin)?.original().offset();
                Some(Inlined { name, mangled, original, containers: containers.clone() })
            };
            let functions = self.index().containers.iter().filter_map(describe);
            grouped(functions.map(|function| (demangle::bare(&function.name).into_owned(), function)))
        })
    }

    pub fn inlined_functions(&self) -> impl Iterator<Item = &Inlined> {
        self.inlined().values().flatten()
    }

    /// The inlined functions called `name`: plainly, mangled or by C++ signature.
    pub fn inlined_named(&self, name: &str) -> impl Iterator<Item = &Inlined> {
        let plain = demangle::short(name).unwrap_or_else(|| demangle::without_parameters(name).into());
        self.inlined().get(&*demangle::bare(&plain)).into_iter().flatten().filter(move |function| {
            demangle::answers_to(&function.name, name)
                || function.mangled.as_ref().is_some_and(|raw| raw == name || demangle::has_signature(raw, name))
        })
    }

    /// Whether the unit of `entry` describes more than lines and the names of functions.
    pub(super) fn has_types(&self, entry: &Die) -> bool {
        self.index().typed_units.contains(&entry.unit.start())
    }

    /// The variables called `name` that are defined outside any function.
    pub fn statics(&self, name: &str) -> &[Static] {
        let describe = |&(offset, addr): &(Offset, u64)| {
            let die = self.die(offset)?;
            let is_external = die.origins().any(|origin| origin.flag(dw::DW_AT_external));
            Some((die.inherited_name()?, Static { addr, unit: self.unit_of(offset)?, is_external }))
        };
        let index = self.index();
        let by_name = index.statics_by_name.get_or_init(|| grouped(index.statics.iter().filter_map(describe)));
        by_name.get(name).map_or(&[], |statics| statics)
    }

    /// The unit whose source defines `entry`, wherever link-time optimisation has put its code.
    pub fn unit_of(&self, entry: Offset) -> Option<Offset> {
        Some(self.die(entry)?.original().root()?.offset())
    }

    /// The source file that `unit` was compiled from.
    pub fn unit_name(&self, unit: Offset) -> Option<String> {
        self.die(unit)?.name()
    }
}
