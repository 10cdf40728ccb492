//! A program's types, from DWARF or from BTF.

use super::Program;
use super::dwarf::Passing;
use super::linux::Btf;
use crate::expr::types::{self, Type, TypeId, Types};

impl Program {
    /// The guest's types, if it has DWARF or BTF.
    pub fn types(&self) -> Option<&dyn Types> {
        (self.btf().is_some() || self.files.iter().any(|file| file.dwarf().is_some())).then_some(self)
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
        let records = self.btf().map_or_else(|| self.dwarf_record(name).into_iter().collect(), |btf| btf.records(name));
        let mut answers = records.into_iter().filter_map(ask);
        answers.next().filter(|first| answers.all(|other| other == *first))
    }

    fn btf_of(&self, id: TypeId) -> Option<&Btf> {
        self.btf().filter(|_| Btf::owns(id))
    }

    /// What the type itself says, apart from its members' types.
    pub(super) fn passing(&self, id: TypeId) -> Passing {
        if Btf::owns(id) { Passing::Copied } else { self.dwarf_passing(id) }
    }
}

impl Types for Program {
    fn describe(&self, id: TypeId) -> Type {
        self.btf_of(id).map_or_else(|| self.dwarf_type(id), |btf| btf.describe(id))
    }

    fn name(&self, id: TypeId) -> String {
        self.btf_of(id).map_or_else(|| self.dwarf_name(id), |btf| btf.name(id))
    }
}
