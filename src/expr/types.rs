//! The guest's own types, as far as expressions need them.

use std::ops::Range;
use std::sync::Arc;

use super::Int;
use crate::fields::TypeLayout;

/// Names a type within its [`Types`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct TypeId(pub usize);

/// A source of types, which describes them one level at a time because they may be recursive.
pub(crate) trait Types {
    fn describe(&self, id: TypeId) -> Type;
    /// The type as the source code spells it.
    fn name(&self, id: TypeId) -> String;

    /// The layout that `build` gives for `id`. A probe may have the same large struct at thousands of sites.
    fn cached_layout(&self, _id: TypeId, build: &dyn Fn() -> TypeLayout) -> Arc<TypeLayout> {
        build().into()
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Type {
    pub size: u64,
    pub shape: Shape,
}

#[derive(Debug, Clone)]
pub(crate) enum Shape {
    /// `void`, a function, or anything else that has no value to show.
    Opaque,
    Int(Int),
    /// Plain `char`, to which a pointer is a string.
    Char,
    Float,
    Enum(Int, Arc<[(i64, String)]>),
    Pointer(Option<TypeId>),
    Array(TypeId),
    /// A struct, class or union.
    Record(Vec<Member>),
    /// A Rust enum whose variants have data.
    Variants(Variants),
    Wide(Wide),
}

impl Shape {
    /// What a pointer points to.
    pub fn target(&self) -> Option<TypeId> {
        if let Self::Pointer(target) = self { *target } else { None }
    }
}

/// A number that arithmetic in 64 bits cannot hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wide {
    Int,
    /// `long double`.
    X87,
    /// A SIMD vector, or another type that travels in one vector register, such as `__float128`.
    Vector,
    /// Of two `float`s, `double`s or `long double`s.
    Complex,
}

#[derive(Debug, Clone)]
pub(crate) struct Variants {
    /// The number that says which variant holds. An enum with one possible variant has none.
    pub tag: Option<Member>,
    pub all: Vec<Variant>,
}

#[derive(Debug, Clone)]
pub(crate) struct Variant {
    /// `None` for the one that holds at any other number.
    pub tag: Option<u64>,
    /// A struct of its fields, under the variant's name.
    pub data: Member,
}

#[derive(Debug, Clone)]
pub(crate) struct Member {
    /// Empty for an anonymous member or a base class, whose own members count as the parent's.
    pub name: String,
    pub ty: TypeId,
    pub bit_offset: u64,
    /// Set for a bit field.
    pub bits: Option<u32>,
}

/// A type followed by a name, a `*` or a qualifier, spaced as in C: `int size`, but `char *name`.
pub(crate) fn declarator(ty: &str, rest: &str) -> String {
    format!("{ty}{}{rest}", if ty.ends_with('*') { "" } else { " " })
}

/// The members of `id`, with those of its anonymous members and base classes.
pub(crate) fn members(types: &dyn Types, id: TypeId) -> Vec<Member> {
    // Damaged debug information could nest a type in itself.
    const MAX_ANONYMOUS: usize = 1024;
    const MAX_MEMBERS: usize = 65_536;
    let (mut named, mut pending) = (Vec::new(), vec![(id, 0u64)]);
    for _ in 0..MAX_ANONYMOUS {
        let Some((id, base)) = pending.pop().filter(|_| named.len() + pending.len() < MAX_MEMBERS) else { break };
        let Shape::Record(members) = types.describe(id).shape else { continue };
        for member in members {
            let bit_offset = base.wrapping_add(member.bit_offset);
            if member.name.is_empty() {
                pending.push((member.ty, bit_offset));
            } else {
                named.push(Member { bit_offset, ..member });
            }
        }
    }
    named
}

/// What a Rust `variant` holds: the struct of its fields, or else the only field of a tuple.
pub(crate) fn payload(types: &dyn Types, variant: &Member) -> Member {
    match &members(types, variant.ty)[..] {
        [only] if only.name == "__0" => {
            Member { bit_offset: variant.bit_offset.wrapping_add(only.bit_offset), ..only.clone() }
        }
        _ => variant.clone(),
    }
}

/// A part of a type that has no parts itself.
pub(crate) struct Scalar {
    pub ty: Type,
    /// The bytes of the whole that it lies in.
    pub bytes: Range<u64>,
    pub is_bit_field: bool,
}

/// Takes a type apart, unless it has too many parts. Of an array, only the elements `within` so many bytes count.
/// `visit` sees the type itself and each one within it.
pub(crate) fn scalars(
    types: &dyn Types,
    id: TypeId,
    within: u64,
    mut visit: impl FnMut(TypeId, &Type),
) -> Option<Vec<Scalar>> {
    const MAX_PARTS: u64 = 1024;
    let (mut scalars, mut pending) = (Vec::new(), vec![(id, 0u64, None)]);
    for _ in 0..MAX_PARTS {
        let Some((id, bit, bits)) = pending.pop() else { return Some(scalars) };
        let ty = types.describe(id);
        visit(id, &ty);
        let placed = |member: &Member| (member.ty, bit.wrapping_add(member.bit_offset), member.bits);
        match &ty.shape {
            Shape::Record(members) => pending.extend(members.iter().map(placed)),
            Shape::Variants(Variants { tag, all }) => {
                pending.extend(tag.iter().chain(all.iter().map(|variant| &variant.data)).map(placed))
            }
            Shape::Array(element) => {
                let stride = types.describe(*element).size.max(1);
                let count = (ty.size / stride).min(within.saturating_sub(bit / 8).div_ceil(stride).clamp(1, MAX_PARTS));
                let starts = (0..count).map(|index| (index * stride).wrapping_mul(8));
                pending.extend(starts.map(|start| (*element, bit.wrapping_add(start), None)));
            }
            _ => {
                let end = bit.checked_add(bits.map_or(ty.size.checked_mul(8), |bits| Some(bits.into()))?)?.div_ceil(8);
                scalars.push(Scalar { ty, bytes: bit / 8..end, is_bit_field: bits.is_some() });
            }
        }
    }
    None
}

/// For each byte of a type that is known to be small, whether it is more than padding.
pub(crate) fn used_bytes(types: &dyn Types, id: TypeId) -> Vec<bool> {
    const X87_BYTES: u64 = 10;
    let size = types.describe(id).size as usize;
    let Some(scalars) = scalars(types, id, size as u64, |_, _| {}) else { return vec![true; size] };
    let mut used = vec![false; size];
    for Scalar { ty, bytes, .. } in scalars {
        let length = if matches!(ty.shape, Shape::Wide(Wide::X87)) { X87_BYTES } else { bytes.end - bytes.start };
        used.iter_mut().skip(bytes.start as usize).take(length as usize).for_each(|byte| *byte = true);
    }
    used
}
