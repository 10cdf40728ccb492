//! Types by the names that casts and `sizeof` use.

use super::cache::{Meanings, Unit};
use super::collect::{grouped, only};
use super::sites::Site;
use super::{Program, builtin};
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::expr::types::{self, Shape, TypeId, Types};
use crate::text;

const TAGS: [&str; 4] = ["struct", "union", "enum", "class"];

impl Program {
    /// The type `name` as the code at `site` means it, with so many `*` after it.
    pub fn type_named(&self, site: Option<&Site>, name: &str, pointers: u8) -> Result<TypeId> {
        let long = if self.uses_microsoft_abi() { 4 } else { self.bitness.word() };
        let id = builtin::named(name, long).map_or_else(|| self.defined_type(site, name), Ok)?;
        Ok(builtin::pointer_to(id, pointers))
    }

    fn defined_type(&self, site: Option<&Site>, name: &str) -> Result<TypeId> {
        let (tag, bare) = name.split_once(' ').filter(|(tag, _)| TAGS.contains(tag)).unzip();
        let bare = bare.unwrap_or(name);
        let meanings = self.cache.types.get(name.into(), || self.meanings(bare, tag.is_some()));
        let unit = || self.unit_at(site?.addr);
        let own = || unit().and_then(|unit| only(meanings.iter().filter(|(_, units)| units.contains(&unit))));
        if let Some((id, _)) = only(meanings.iter()).or_else(own) {
            return Ok(*id);
        } else if !meanings.is_empty() {
            let fix = "add its namespace, or probe in a file that defines it";
            bail!("{} different types are called `{name}`; {fix}", meanings.len());
        } else if let Some(missing) = self.missing_debug_info() {
            bail!("unknown type `{name}`; {missing}");
        } else if self.types().is_none() {
            bail!("unknown type `{name}`: {} has neither DWARF nor BTF; build it with -g", self.file_name());
        }
        let mut known = self.any_btf().map(|btf| btf.type_names(tag.is_some())).unwrap_or_default();
        for dwarf in self.dwarfs().filter(|_| self.any_btf().is_none()) {
            dwarf.each_type(|it| known.extend((it.is_tagged || tag.is_none()).then(|| it.qualified())));
        }
        bail!("unknown type `{name}`{}", text::printable(&text::suggestion(bare, known)))
    }

    /// The file and the unit that have the code at `addr`.
    pub(super) fn unit_at(&self, addr: VirtAddr) -> Option<Unit> {
        let function = self.described(addr)?;
        Some((function.dwarf.file, function.dwarf.unit_of(function.instances_at(addr).next()?.die)?))
    }

    /// The different types called `name`, each with the units that define it. A typedef hides a tag, as in C.
    fn meanings(&self, name: &str, is_tag: bool) -> Meanings {
        // Going through a kernel's DWARF takes long, and would give the same.
        let in_btf = self.any_btf().map(|btf| btf.types_named(name, is_tag)).unwrap_or_default();
        let mut found = Vec::from_iter(in_btf.into_iter().map(|id| ((false, false), id, None)));
        for dwarf in Vec::from_iter(self.dwarfs().filter(|_| found.is_empty())) {
            dwarf.each_type(|it| {
                if (it.is_tagged || !is_tag) && name.ends_with(&it.name) {
                    let qualified = it.qualified();
                    let outer = qualified.strip_suffix(name).filter(|outer| outer.is_empty() || outer.ends_with("::"));
                    found.extend(
                        outer.map(|outer| ((!outer.is_empty(), it.is_tagged), it.id, Some((dwarf.file, it.unit)))),
                    );
                }
            });
        }
        let best = found.iter().map(|(rank, ..)| *rank).min();
        let found = found.into_iter().filter(|(rank, ..)| Some(*rank) == best);
        let groups = grouped(found.map(|(_, id, unit)| (self.fingerprint(id), (id, unit)))).into_values();
        groups.map(|group| (group[0].0, group.iter().filter_map(|(_, unit)| *unit).collect())).collect()
    }

    /// Each unit has its own copy of a header's types, and the copies have the same of this.
    fn fingerprint(&self, id: TypeId) -> String {
        let outline = |id| {
            let ty = self.describe(id);
            match ty.shape {
                Shape::Int(int) => format!("{int:?}"),
                Shape::Enum(int, names) => format!("{int:?} {names:?}"),
                Shape::Pointer(Some(target)) => format!("*{}", self.name(target).rsplit(' ').next().unwrap_or("")),
                Shape::Variants(it) => {
                    format!("{} {:?}", ty.size, Vec::from_iter(it.all.iter().map(|it| &it.data.name)))
                }
                shape => format!("{} {:?}", ty.size, std::mem::discriminant(&shape)),
            }
        };
        let members = types::members(self, id).into_iter();
        members.fold(outline(id), |all, it| all + &format!(" {:?}", (it.name, it.bit_offset, it.bits, outline(it.ty))))
    }
}
