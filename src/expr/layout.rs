//! From one of the guest's types to the layout by which a recording decodes its values.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::types::{self, Member, Shape, TypeId, Types, Wide};
use crate::fields::{Kind, MAX_DEPTH, Part, Slot, TypeLayout};

/// How many parts, members and enumerators one layout may have. What would go past that stays bytes.
const MAX_ENTRIES: usize = 16_384;
const MAX_NAME: usize = 256;

impl TypeLayout {
    pub fn of(types: &dyn Types, id: TypeId) -> Arc<Self> {
        types.cached_layout(id, &|| {
            let mut builder = Builder { types, parts: Vec::new(), known: FxHashMap::default(), budget: MAX_ENTRIES };
            builder.add(id, 1);
            Self { parts: builder.parts }
        })
    }

    /// For any number of values of this layout in a row.
    pub(super) fn repeated(&self) -> Arc<Self> {
        let whole = Part { size: 0, kind: Kind::Array(self.parts.len() as u32 - 1) };
        Self { parts: self.parts.iter().cloned().chain([whole]).collect() }.into()
    }
}

struct Builder<'a> {
    types: &'a dyn Types,
    parts: Vec<Part>,
    /// By their depth too, since damaged debug information can nest a type in itself.
    known: FxHashMap<(TypeId, usize), u32>,
    budget: usize,
}

fn shortened(name: &str) -> String {
    name.chars().take(MAX_NAME).collect()
}

impl Builder<'_> {
    fn add(&mut self, id: TypeId, depth: usize) -> u32 {
        if let Some(index) = self.known.get(&(id, depth)) {
            return *index;
        }
        let ty = self.types.describe(id);
        let kind = (depth < MAX_DEPTH).then(|| self.kind(id, ty.shape, depth)).flatten();
        self.parts.push(Part { size: ty.size, kind: kind.unwrap_or(Kind::Bytes) });
        let index = self.parts.len() as u32 - 1;
        self.known.insert((id, depth), index);
        index
    }

    fn spend(&mut self, entries: usize) -> Option<()> {
        self.budget.checked_sub(entries).map(|left| self.budget = left)
    }

    fn slot(&mut self, member: &Member, depth: usize) -> Slot {
        Slot { part: self.add(member.ty, depth + 1), bit_offset: member.bit_offset, bits: member.bits }
    }

    fn kind(&mut self, id: TypeId, shape: Shape, depth: usize) -> Option<Kind> {
        Some(match shape {
            Shape::Int(int) => Kind::Integer { signed: int.signed },
            Shape::Char => Kind::Integer { signed: true },
            Shape::Wide(Wide::Int) => Kind::Integer { signed: false },
            Shape::Float => Kind::Float,
            Shape::Pointer(_) => Kind::Pointer,
            Shape::Enum(int, names) => {
                let names = if self.spend(names.len()).is_some() { &names[..] } else { &[] };
                let names = names.iter().map(|(number, name)| (*number, shortened(name))).collect();
                Kind::Enum { signed: int.signed, names }
            }
            Shape::Array(element) if matches!(self.types.describe(element).shape, Shape::Char) => Kind::Text,
            Shape::Array(element) => self.spend(1).map(|()| Kind::Array(self.add(element, depth + 1)))?,
            Shape::Record(_) if self.budget > 0 => {
                // A class's own member hides that of its base.
                let (mut members, mut seen) = (types::members(self.types, id), FxHashSet::default());
                members.retain(|member| seen.insert(member.name.clone()));
                members.sort_by_key(|member| member.bit_offset);
                self.spend(members.len())?;
                Kind::Struct(members.iter().map(|it| (shortened(&it.name), self.slot(it, depth))).collect())
            }
            Shape::Variants(variants) => {
                self.spend(variants.all.len() + 1)?;
                let tag = variants.tag.map(|tag| self.slot(&tag, depth));
                let all = variants.all.iter().map(|it| {
                    let payload = types::payload(self.types, &it.data);
                    (it.tag, shortened(&it.data.name), self.slot(&payload, depth))
                });
                Kind::Variants { all: all.collect(), tag }
            }
            _ => return None,
        })
    }
}
