//! A type's members or enumerators, as `guestflow symbols --type` lists them.

use super::Program;
use crate::error::Result;
use crate::expr::types::{self, Member, Shape, TypeId, Types};

/// Damaged debug information can nest a type in itself.
const MAX_DEPTH: usize = 8;
const MAX_MEMBERS: usize = 65_536;

pub(crate) struct Outline {
    pub name: String,
    pub size: u64,
    pub members: Vec<PlacedMember>,
    pub enumerators: Vec<(i64, String)>,
}

pub(crate) struct PlacedMember {
    /// Named by its path from the whole, and placed within that.
    pub member: Member,
    pub size: u64,
    pub type_name: String,
}

impl Program {
    /// Of the type `name`, or else of the global variable of that name.
    pub fn outline(&self, name: &str) -> Result<Outline> {
        let name = Vec::from_iter(name.split_whitespace()).join(" ");
        let of_variable = || self.global_type(&name, self.address(&name)?);
        let id = self.type_named(None, &name, 0).or_else(|error| of_variable().ok_or(error))?;
        let (ty, mut members) = (self.describe(id), Vec::new());
        self.list_members(id, "", 0, MAX_DEPTH, &mut members);
        let enumerators = if let Shape::Enum(_, names) = ty.shape { names.to_vec() } else { Vec::new() };
        Ok(Outline { name: self.name(id), size: ty.size, members, enumerators })
    }

    fn list_members(&self, id: TypeId, prefix: &str, base: u64, depth: usize, list: &mut Vec<PlacedMember>) {
        let (mut members, mut variants) = (types::members(self, id), 0..0);
        members.sort_by_key(|member| member.bit_offset);
        if let Shape::Variants(it) = self.describe(id).shape {
            members.extend(it.tag.map(|tag| Member { name: "(tag)".into(), ..tag }));
            variants = members.len()..usize::MAX;
            members.extend(it.all.into_iter().map(|variant| variant.data));
        }
        for (index, member) in members.into_iter().enumerate() {
            if list.len() >= MAX_MEMBERS {
                return;
            }
            let (name, bit_offset) = (format!("{prefix}{}", member.name), base.wrapping_add(member.bit_offset));
            let (ty, prefix, type_name) = (member.ty, format!("{name}."), self.name(member.ty));
            // A type without a name cannot be asked for by itself.
            let is_nameless = type_name.ends_with("{...}") || variants.contains(&index);
            list.push(PlacedMember {
                member: Member { name, bit_offset, ..member },
                size: self.describe(ty).size,
                type_name,
            });
            if is_nameless && depth > 0 {
                self.list_members(ty, &prefix, bit_offset, depth - 1, list);
            }
        }
    }
}
