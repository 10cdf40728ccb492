//! A program's types, from DWARF or from BTF.

use std::sync::Arc;

use super::collect::unanimous;
use super::dwarf::{self, Dwarf, Passing};
use super::linux::Btf;
use super::{Program, builtin};
use crate::expr::types::{self, Shape, Type, TypeId, Types, declarator};
use crate::fields::TypeLayout;

impl Program {
    /// The guest's types, if it has DWARF or BTF.
    pub fn types(&self) -> Option<&dyn Types> {
        (self.any_btf().is_some() || self.dwarfs().next().is_some()).then_some(self)
    }

    /// A module's BTF includes its kernel's, and one without any still has that.
    pub(super) fn any_btf(&self) -> Option<&Btf> {
        self.btf().or_else(|| self.kernel().btf())
    }

    /// How many bytes into `structure` the member lies that `path` names, such as `comm` or `se.vruntime`.
    pub fn member_offset(&self, structure: &str, path: &str) -> Option<u64> {
        self.about_record(structure, |record| {
            let step = |(id, bit): (TypeId, u64), name| {
                let member = types::members(self, id).into_iter().find(|member| member.name == name)?;
                Some((member.ty, bit.checked_add(member.bit_offset).filter(|_| member.bits.is_none())?))
            };
            Some(path.split('.').try_fold((record, 0), step)?.1 / 8)
        })
    }

    /// In bytes.
    pub fn struct_size(&self, structure: &str) -> Option<u64> {
        self.about_record(structure, |record| Some(self.describe(record).size))
    }

    /// The answer for the structs and unions called `name`, unless they disagree.
    fn about_record(&self, name: &str, ask: impl Fn(TypeId) -> Option<u64>) -> Option<u64> {
        // Indexing a kernel's DWARF takes long, and would give the same.
        let in_dwarf = || self.dwarfs().find_map(|dwarf| dwarf.type_named(name));
        let records = self.btf().map_or_else(|| Vec::from_iter(in_dwarf()), |btf| btf.records(name));
        unanimous(records.into_iter().filter_map(ask))
    }

    pub(super) fn dwarf_of(&self, id: TypeId) -> Option<&Dwarf> {
        self.files.get(dwarf::file_of(id))?.dwarf()
    }

    /// What the type itself says, apart from its members' types.
    pub(super) fn passing(&self, id: TypeId) -> Passing {
        let stated = self.dwarf_of(id).and_then(|dwarf| dwarf.passing(id));
        stated.unwrap_or(if Btf::owns(id) { Passing::Copied } else { Passing::Unknown })
    }
}

impl Types for Program {
    fn describe(&self, id: TypeId) -> Type {
        match self.any_btf() {
            _ if let Some(target) = builtin::target(id) => {
                let is_void = builtin::get(target).is_some_and(|(_, ty)| ty.size == 0);
                Type { size: self.bitness.word().max(4) as u64, shape: Shape::Pointer((!is_void).then_some(target)) }
            }
            _ if let Some((_, ty)) = builtin::get(id) => ty.clone(),
            Some(btf) if Btf::owns(id) => btf.describe(id),
            _ => self.dwarf_of(id).and_then(|it| it.describe(id)).unwrap_or(Type { size: 0, shape: Shape::Opaque }),
        }
    }

    fn cached_layout(&self, id: TypeId, build: &dyn Fn() -> TypeLayout) -> Arc<TypeLayout> {
        self.cache.layouts.get(id, || build().into())
    }

    fn name(&self, id: TypeId) -> String {
        match self.any_btf() {
            _ if let Some(target) = builtin::target(id) => declarator(&self.name(target), "*"),
            _ if let Some((name, _)) = builtin::get(id) => (*name).into(),
            Some(btf) if Btf::owns(id) => btf.name(id),
            _ => self.dwarf_of(id).and_then(|it| it.type_name(id)).unwrap_or_else(|| "?".into()),
        }
    }
}
