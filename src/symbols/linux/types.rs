//! BTF's entries as types and functions.

use super::btf::{Btf, Entry, Kind};
use crate::expr::Int;
use crate::expr::types::{Member, Shape, Type, TypeId, Types, Wide, declarator};
use crate::symbols::collect::{only, unanimous};
use crate::symbols::dwarf::{Compiler, Convention, Function, Variable};

/// Tells these types' ids from DWARF's.
const MARK: usize = 0xff << 56;
/// How many references to follow in a row: they may form a cycle.
const MAX_CHAIN: usize = 32;
const RECORDS: [Kind; 2] = [Kind::Struct, Kind::Union];
const TAGGED: [Kind; 4] = [Kind::Struct, Kind::Union, Kind::Enum, Kind::Enum64];
const UNTAGGED: [Kind; 3] = [Kind::Typedef, Kind::Int, Kind::Float];
const SIGNED: u32 = 1 << 24;

fn type_id(id: u32) -> TypeId {
    TypeId(MARK | id as usize)
}

impl Types for Btf {
    fn describe(&self, id: TypeId) -> Type {
        let shape = self.resolved(id.0 as u32).and_then(|entry| self.shape(entry));
        Type { size: self.size(id.0 as u32, MAX_CHAIN).unwrap_or(0), shape: shape.unwrap_or(Shape::Opaque) }
    }

    fn name(&self, id: TypeId) -> String {
        self.spelling(id.0 as u32, MAX_CHAIN)
    }
}

impl Btf {
    pub fn owns(id: TypeId) -> bool {
        id.0 & MARK == MARK
    }

    /// The structs and unions called `name`.
    pub fn records(&self, name: &str) -> Vec<TypeId> {
        self.named(name, &RECORDS).into_iter().map(type_id).collect()
    }

    /// The types called `name`. Unless it `is_tag`, a typedef hides a struct, a union or an enum.
    pub fn types_named(&self, name: &str, is_tag: bool) -> Vec<TypeId> {
        let untagged = Some(self.named(name, &UNTAGGED)).filter(|ids| !is_tag && !ids.is_empty());
        untagged.unwrap_or_else(|| self.named(name, &TAGGED)).into_iter().map(type_id).collect()
    }

    /// The names that [`Self::types_named`] knows.
    pub fn type_names(&self, is_tag: bool) -> Vec<String> {
        let is_wanted = |entry: &Entry| TAGGED.contains(&entry.kind) || !is_tag && UNTAGGED.contains(&entry.kind);
        self.entries().filter(|entry| entry.name != 0 && is_wanted(entry)).map(|it| self.string(it.name)).collect()
    }

    /// The types of the variables called `name`. Most kernels describe only those that are per CPU.
    pub fn variables(&self, name: &str) -> Vec<TypeId> {
        let entries = self.named(name, &[Kind::Variable]).into_iter().filter_map(|id| self.entry(id));
        entries.map(|entry| type_id(entry.operand)).collect()
    }

    /// The function called `name`, unless several of that name differ.
    pub fn function(&self, name: &str) -> Option<Function> {
        let functions = self.named(name, &[Kind::Function]);
        let id = unanimous(functions.into_iter().filter_map(|id| Some(self.entry(id)?.operand)))?;
        let prototype = self.entry(id).filter(|entry| entry.kind == Kind::Prototype)?;
        // A last parameter of no type stands for `...`.
        let declared = prototype.rest.as_chunks().0.iter().take_while(|[_, ty]| *ty != 0);
        let parameters = declared.enumerate().map(|(index, &[name, ty])| Variable {
            name: Some(self.string(name)).filter(|name| !name.is_empty()).unwrap_or_else(|| format!("arg{index}")),
            ty: type_id(ty),
            die: None,
            fixed_address: None,
        });
        Some(Function {
            parameters: parameters.collect(),
            result: self.resolved(prototype.operand).map(|_| type_id(prototype.operand)),
            // The kernel's build leaves out the functions whose parameters its compiler has moved.
            compiler: Compiler::Gcc,
            convention: Convention::SystemV,
            is_old_style: false,
            describes_calls: false,
        })
    }

    /// The entry behind typedefs, qualifiers and forward declarations; `None` for void.
    fn resolved(&self, id: u32) -> Option<Entry<'_>> {
        let behind = |entry: &Entry| match entry.kind {
            Kind::Typedef | Kind::Qualifier(_) | Kind::Tag => Some(entry.operand),
            Kind::Forward => only(self.named(&self.string(entry.name), &RECORDS)),
            _ => None,
        };
        let chain = std::iter::successors(self.entry(id), |entry| self.entry(behind(entry)?));
        chain.take(MAX_CHAIN).find(|entry| behind(entry).is_none())
    }

    fn size(&self, id: u32, depth: usize) -> Option<u64> {
        let entry = self.resolved(id)?;
        match (entry.kind, entry.rest) {
            (Kind::Pointer, _) => Some(8),
            (Kind::Array, &[element, _, count]) => self.size(element, depth.checked_sub(1)?)?.checked_mul(count.into()),
            (Kind::Int | Kind::Struct | Kind::Union | Kind::Enum | Kind::Enum64 | Kind::Float, _) => {
                Some(entry.operand.into())
            }
            _ => None,
        }
    }

    fn shape(&self, entry: Entry) -> Option<Shape> {
        let Entry { kind, flag, operand, rest, .. } = entry;
        let int = |signed| (1..=8).contains(&operand).then(|| Int { bits: operand * 8, signed });
        Some(match kind {
            Kind::Int if operand == 1 && self.string(entry.name) == "char" => Shape::Char,
            Kind::Int if operand == 16 => Shape::Wide(Wide::Int),
            Kind::Int => Shape::Int(int(rest[0] & SIGNED != 0)?),
            Kind::Float if matches!(operand, 4 | 8) => Shape::Float,
            Kind::Pointer => Shape::Pointer((operand != 0).then(|| type_id(operand))),
            Kind::Array => Shape::Array(type_id(rest[0])),
            Kind::Enum => {
                let widened = |value: u32| if flag { i64::from(value as i32) } else { value.into() };
                let names = rest.as_chunks().0.iter().map(|&[name, value]| (widened(value), self.string(name)));
                Shape::Enum(int(flag)?, names.collect())
            }
            Kind::Enum64 => {
                let named = |&[name, low, high]: &[u32; 3]| (i64::from(high) << 32 | i64::from(low), self.string(name));
                Shape::Enum(int(flag)?, rest.as_chunks().0.iter().map(named).collect())
            }
            Kind::Struct | Kind::Union => {
                let member = |&[name, ty, place]: &[u32; 3]| {
                    let (bits, offset) = if flag { (place >> 24, place & 0xff_ffff) } else { (0, place) };
                    let bits = (bits != 0).then_some(bits.min(64));
                    Member { name: self.string(name), ty: type_id(ty), bit_offset: offset.into(), bits }
                };
                Shape::Record(rest.as_chunks().0.iter().map(member).collect())
            }
            _ => return None,
        })
    }

    fn spelling(&self, id: u32, depth: usize) -> String {
        let Some(entry) = self.entry(id).filter(|_| depth > 0) else {
            return if id == 0 { "void" } else { "?" }.into();
        };
        let name = Some(self.string(entry.name)).filter(|name| !name.is_empty()).unwrap_or_else(|| "{...}".into());
        let target = || self.spelling(entry.operand, depth - 1);
        let after = |mark| declarator(&target(), mark);
        match entry.kind {
            Kind::Union => format!("union {name}"),
            Kind::Forward if entry.flag => format!("union {name}"),
            Kind::Struct | Kind::Forward => format!("struct {name}"),
            Kind::Enum | Kind::Enum64 => format!("enum {name}"),
            Kind::Qualifier(word) if self.entry(entry.operand).is_some_and(|to| to.kind == Kind::Pointer) => {
                after(word)
            }
            Kind::Qualifier(word) => format!("{word} {}", target()),
            Kind::Tag => target(),
            Kind::Pointer => after("*"),
            Kind::Prototype => after("(...)"),
            Kind::Array => {
                let element = self.spelling(entry.rest[0], depth - 1);
                let (base, inner) = element.split_at(element.find('[').unwrap_or(element.len()));
                format!("{base}[{}]{inner}", entry.rest[2])
            }
            _ => name,
        }
    }
}
