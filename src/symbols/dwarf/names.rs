//! Types by name, and globals by name or by address.

use std::sync::Arc;

use gimli::constants as dw;

use super::{Die, Dwarf, Offset, Variable, types};
use crate::expr::types::TypeId;
use crate::symbols::collect::grouped;
use crate::symbols::demangle;

/// A definition of a type that has a name.
pub(in crate::symbols) struct NamedType<'a> {
    pub id: TypeId,
    pub unit: Offset,
    /// The namespaces and classes around it, as `a::b::`.
    qualifier: &'a str,
    pub name: String,
    /// Whether it is a struct, class, union or enum.
    pub is_tagged: bool,
}

impl NamedType<'_> {
    pub fn qualified(&self) -> String {
        format!("{}{}", self.qualifier, self.name)
    }
}

impl Dwarf {
    /// Few expressions name a type, and each unit repeats those of its headers, so they are not indexed.
    pub fn each_type(&self, mut visit: impl FnMut(NamedType<'_>)) {
        for root in self.units.iter().filter_map(|unit| self.root(unit)) {
            root.walk(|entry, qualifier: &mut Option<Arc<str>>| {
                let is_tagged = types::is_record(entry.tag()) || entry.tag() == dw::DW_TAG_enumeration_type;
                let is_type = is_tagged || matches!(entry.tag(), dw::DW_TAG_typedef | dw::DW_TAG_base_type);
                if !is_type && entry.tag() != dw::DW_TAG_namespace {
                    return;
                }
                let die = Die { entry: entry.clone(), ..root };
                let Some(name) = die.name() else { return };
                let outer = qualifier.take().filter(|outer| outer.len() < demangle::MAX_NAME).unwrap_or_default();
                *qualifier = entry.has_children().then(|| format!("{outer}{name}::").into());
                if is_type && !die.flag(dw::DW_AT_declaration) && !entry.has_attr(dw::DW_AT_signature) {
                    visit(NamedType { id: die.type_id(), unit: root.offset(), qualifier: &outer, name, is_tagged });
                }
            });
        }
    }

    /// The variables that lie at `addr`, whether in a function or outside any.
    pub fn variables_at(&self, addr: u64) -> Vec<Variable> {
        let all = &self.index().by_address;
        let there = all[all.partition_point(|(at, _)| *at < addr)..].iter().take_while(|(at, _)| *at == addr);
        there.filter_map(|(_, die)| self.variable(*die)).collect()
    }

    /// The globals called `name` that have a value but no one address.
    pub fn scattered(&self, name: &str) -> &[Offset] {
        let named = |die: &Offset| Some((self.function_name(*die)?.0, *die));
        let index = self.index();
        let by_name = index.scattered_by_name.get_or_init(|| grouped(index.scattered.iter().filter_map(named)));
        by_name.get(name).map_or(&[], |dies| dies)
    }

    pub fn variable(&self, die: Offset) -> Option<Variable> {
        let (offset, die) = (die, self.die(die)?);
        let (name, ty) = (die.inherited_name()?, die.declared_type()?.type_id());
        Some(Variable { name, ty, die: Some(offset), fixed_address: die.fixed_address() })
    }
}
