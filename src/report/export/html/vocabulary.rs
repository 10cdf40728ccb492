//! The names that the page's filter box knows, which are those that `--where` does.

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::fields::{Kind, Part};
use crate::recording::{Catalog, FieldId};
use crate::report::filter::field_names;
use crate::x86::Register;

pub(super) struct Vocabulary<'a> {
    catalog: &'a Catalog,
    /// In order of name, which is the order in which they are suggested.
    captures: Vec<FieldId>,
    pub indices: FxHashMap<FieldId, usize>,
}

impl<'a> Vocabulary<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        let mut captures = Vec::from_iter(catalog.fields.keys().copied());
        captures.sort_by_key(|id| (&catalog.fields[id].name, *id));
        Self { catalog, indices: captures.iter().copied().zip(0..).collect(), captures }
    }

    pub fn to_json(&self) -> Value {
        let (catalog, (fields, constant)) = (self.catalog, field_names());
        let captures = self.captures.iter().map(|id| {
            let parts = catalog.layouts.get(id).map(|layout| Value::from_iter(layout.parts.iter().map(shape)));
            json!({"name": catalog.fields[id].name, "type": catalog.fields[id].type_name, "parts": parts})
        });
        json!({
            "fields": fields,
            "constantFields": constant,
            "captures": Value::from_iter(captures),
            "symbols": Value::from_iter(catalog.symbols.iter().map(|(name, addr, _)| json!([name, addr.to_string()]))),
            "registers": Value::from_iter(Register::names()),
        })
    }
}

/// As much of a type as tells which paths lead into it.
fn shape(Part { size, kind }: &Part) -> Value {
    match kind {
        Kind::Struct(members) => {
            json!({"size": size, "members": Value::from_iter(members.iter().map(|(name, slot)| json!([name, slot.part])))})
        }
        Kind::Array(element) => json!({"size": size, "element": element}),
        _ => json!({"size": size}),
    }
}
