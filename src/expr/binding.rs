//! Values of the guest's own types: what arithmetic sees of them, and what a capture shows.

use std::sync::Arc;

use super::types::{self, Member, Shape, TypeId, Types, Variants, Wide};
use super::{Binary, DEFAULT_STRING, Expr, Int, MAX_CAPTURE, Space, Storage};
use crate::fields::TypeLayout;
use crate::value::Value;

/// The largest value that is put together from pieces, in bytes.
const MAX_PIECED: u64 = 4096;
/// How many variants one capture spells out, however nested. Past that, an enum shows as bytes.
const MAX_VARIANTS: usize = 256;

/// A value's storage, with what is known of its type.
#[derive(Clone)]
pub(crate) struct Binding<I> {
    pub storage: Storage<I>,
    pub ty: Option<TypeId>,
}

impl<I> From<Expr<I>> for Binding<I> {
    fn from(expr: Expr<I>) -> Self {
        Self { storage: Storage::Bits(expr), ty: None }
    }
}

/// An expression that is ready to evaluate.
pub(crate) struct Compiled<I> {
    pub expr: Expr<I>,
    pub type_name: Option<String>,
    /// For a struct, an array or a pointer: how a reader decodes the value.
    pub layout: Option<Arc<TypeLayout>>,
}

impl<I: Clone> Binding<I> {
    /// The value that a capture shows: as [`Self::value`], but with strings, arrays, structs and variants spelt out.
    pub fn finish(&self, types: Option<&dyn Types>) -> Compiled<I> {
        match self.ty.zip(types) {
            Some((id, types)) => {
                let expr = self.shown(id, types, &mut MAX_VARIANTS.clone());
                let is_text = matches!(expr, Expr::String(_) | Expr::Text(_));
                let layout = (!is_text).then(|| self.layout(id, types)).flatten();
                Compiled { expr, type_name: Some(types.name(id)), layout }
            }
            None => Compiled { expr: self.value(None), type_name: None, layout: None },
        }
    }

    fn layout(&self, id: TypeId, types: &dyn Types) -> Option<Arc<TypeLayout>> {
        let ty = types.describe(id);
        match ty.shape {
            Shape::Record(_) if let Some((start, _)) = self.slice(types) => {
                Some(TypeLayout::of(types, types.describe(start.ty?).shape.target()?).repeated())
            }
            // The elements of an array of no stated length are not captured.
            Shape::Pointer(_) | Shape::Record(_) | Shape::Array(_) if ty.size > 0 => Some(TypeLayout::of(types, id)),
            _ => None,
        }
    }

    /// The value that arithmetic sees: an array or struct in memory is its address.
    pub fn value(&self, types: Option<&dyn Types>) -> Expr<I> {
        let Some(ty) = self.ty.zip(types).map(|(id, types)| types.describe(id)) else { return self.storage.integer(8) };
        let bits = || self.storage.integer(ty.size);
        match (&ty.shape, &self.storage) {
            (Shape::Wide(Wide::Int), _) if ty.size == 16 => Expr::Wide(self.storage.bytes(16, |_| false).into()),
            (Shape::Array(_) | Shape::Record(_) | Shape::Variants(_) | Shape::Opaque, Storage::Memory(addr)) => {
                addr.clone()
            }
            _ if !(1..=8).contains(&ty.size) => Expr::unavailable(),
            // A load has no bits to cut off.
            (Shape::Int(Int { signed: false, .. }) | Shape::Pointer(_), Storage::Memory(_)) => bits(),
            (Shape::Int(int), _) => bits().cast(*int),
            (Shape::Char, _) => bits().cast(Int { bits: 8, signed: true }),
            (Shape::Float, _) => Expr::Float(ty.size as u32 * 8, bits().into()),
            (Shape::Enum(int, names), _) => Expr::Enum(names.clone(), bits().cast(*int).into()),
            _ => bits().cast(Int::unsigned(ty.size)),
        }
    }

    /// A member of this struct.
    pub(super) fn member(&self, member: &Member, types: &dyn Types) -> Self {
        let (storage, ty) = (self.storage.at(member.bit_offset / 8), Some(member.ty));
        let Some(width) = member.bits.map(|width| width.clamp(1, 64)) else { return Self { storage, ty } };
        let (below, shape) = (member.bit_offset % 8, types.describe(member.ty).shape);
        let size = (below + u64::from(width)).div_ceil(8);
        let mut bits =
            storage.integer(size.min(8)).cast(Int::unsigned(8)).binary(Binary::ShiftRight, Expr::number(below));
        if size > 8 {
            let top = storage.at(8).integer(1).binary(Binary::ShiftLeft, Expr::number(64 - below));
            bits = bits.binary(Binary::BitOr, top);
        }
        let signed = match shape {
            Shape::Int(int) | Shape::Enum(int, _) => int.signed,
            other => matches!(other, Shape::Char),
        };
        Self { storage: Storage::Bits(bits.cast(Int { bits: width, signed })), ty }
    }

    /// The data of one variant of this Rust enum, which is unavailable while another one holds.
    pub(super) fn variant(&self, variants: &Variants, index: usize, types: &dyn Types) -> Self {
        let data = self.member(&types::payload(types, &variants.all[index].data), types);
        let guard = |expr: Expr<I>| {
            self.by_variant(variants, types, |found| if found == index { expr.clone() } else { Expr::unavailable() })
        };
        Self { storage: data.storage.wrap(&guard), ..data }
    }

    /// The `value` of whichever variant holds.
    fn by_variant(&self, variants: &Variants, types: &dyn Types, mut value: impl FnMut(usize) -> Expr<I>) -> Expr<I> {
        let otherwise = variants.all.iter().position(|variant| variant.tag.is_none());
        let mut chosen = otherwise.map_or_else(Expr::unavailable, &mut value);
        let Some(tag) = &variants.tag else { return chosen };
        let size = types.describe(tag.ty).size;
        if !(1..=8).contains(&size) {
            return Expr::unavailable();
        }
        let (stored, int) = (self.member(tag, types).storage.integer(size), Int::unsigned(size));
        for (index, number) in variants.all.iter().enumerate().filter_map(|(index, it)| Some((index, it.tag?))) {
            let holds = stored.clone().cast(int).binary(Binary::Equal, Expr::number(int.narrow(number)));
            chosen = holds.choose(value(index), chosen);
        }
        chosen
    }

    /// The address of the first element and the number of elements, if this is a Rust slice or `&str`.
    pub(super) fn slice(&self, types: &dyn Types) -> Option<(Self, Expr<I>)> {
        let name = types.name(self.ty?);
        let target = name.strip_prefix("&mut ").or(name.strip_prefix('&'))?;
        let members = (target == "str" || target.starts_with('[')).then(|| Some(types::members(types, self.ty?)))??;
        let member = |name| Some(self.member(members.iter().find(|member| member.name == name)?, types));
        Some((member("data_ptr")?, member("length")?.value(Some(types))))
    }

    fn shown(&self, id: TypeId, types: &dyn Types, budget: &mut usize) -> Expr<I> {
        let ty = types.describe(id);
        let is_char = |id| matches!(types.describe(id).shape, Shape::Char);
        let string = |addr, limit: u64| Expr::String(Box::new([addr, Expr::number(limit.min(MAX_CAPTURE as u64))]));
        let bytes = || match &self.storage {
            Storage::Memory(_) => self.storage.bytes(ty.size.min(MAX_CAPTURE as u64), |_| false),
            _ if ty.size > MAX_PIECED => Expr::unavailable(),
            storage => {
                let used = types::used_bytes(types, id);
                storage.bytes(ty.size, |offset| !used[offset as usize])
            }
        };
        match (&ty.shape, &self.storage) {
            (Shape::Pointer(Some(target)), _) if is_char(*target) => {
                string(self.value(Some(types)), DEFAULT_STRING as u64)
            }
            (Shape::Array(element), Storage::Memory(addr)) if is_char(*element) => {
                string(addr.clone(), if ty.size == 0 { DEFAULT_STRING as u64 } else { ty.size })
            }
            (Shape::Record(_), _) if let Some((start, count)) = self.slice(types) => {
                let element = start.ty.and_then(|pointer| types.describe(pointer).shape.target());
                let size =
                    count.binary(Binary::Multiply, Expr::number(element.map_or(1, |id| types.describe(id).size)));
                let bytes = Expr::Bytes(Space::Virtual, Box::new([start.value(Some(types)), size]));
                if types.name(id).ends_with("str") { Expr::Text(bytes.into()) } else { bytes }
            }
            (Shape::Variants(variants), _) if variants.all.len() <= *budget => {
                *budget -= variants.all.len();
                self.by_variant(variants, types, |index| self.spelt_variant(variants, index, types, budget))
            }
            (Shape::Array(_) | Shape::Record(_), Storage::Bits(_)) if (1..=8).contains(&ty.size) => {
                self.value(Some(types))
            }
            (Shape::Array(_) | Shape::Record(_) | Shape::Variants(_), _) => bytes(),
            (Shape::Wide(wide), _) if *wide != Wide::Int => bytes(),
            (Shape::Opaque, Storage::Memory(_)) if ty.size > 0 => bytes(),
            _ => self.value(Some(types)),
        }
    }

    /// `None`, or `Some(4)`.
    fn spelt_variant(&self, variants: &Variants, index: usize, types: &dyn Types, budget: &mut usize) -> Expr<I> {
        const MAX_FIELDS: usize = 16;
        let member = &variants.all[index].data;
        let (data, fields) = (self.member(member, types), types::members(types, member.ty));
        let field = |field: &Member| match types.describe(field.ty).size {
            0 => Expr::Constant(Value::Enum(0, types.name(field.ty))),
            _ => data.member(field, types).shown(field.ty, types, budget),
        };
        let mut shown = Vec::from_iter(fields.iter().take(MAX_FIELDS).map(field));
        shown.extend((fields.len() > MAX_FIELDS).then(|| Expr::Constant(Value::Enum(0, "..".into()))));
        Expr::Variant(index as i64, member.name.as_str().into(), shown)
    }
}
