//! The types that a cast may name although no debug information describes them: plain numbers, and pointers to any type.

use crate::expr::Int;
use crate::expr::types::{Shape, Type, TypeId};

/// Tells these types' ids from DWARF's and BTF's.
const MARK: usize = 0xfe << 56;
/// The byte of an id that counts levels of pointers. Neither DWARF's ids nor BTF's use it.
const POINTER_SHIFT: u32 = 48;

const fn int(bits: u32, signed: bool) -> Type {
    Type { size: bits as u64 / 8, shape: Shape::Int(Int { bits, signed }) }
}

static TYPES: [(&str, Type); 12] = [
    ("void", Type { size: 0, shape: Shape::Opaque }),
    ("char", Type { size: 1, shape: Shape::Char }),
    ("f32", Type { size: 4, shape: Shape::Float }),
    ("f64", Type { size: 8, shape: Shape::Float }),
    ("u8", int(8, false)),
    ("u16", int(16, false)),
    ("u32", int(32, false)),
    ("u64", int(64, false)),
    ("i8", int(8, true)),
    ("i16", int(16, true)),
    ("i32", int(32, true)),
    ("i64", int(64, true)),
];

/// One of C's own types, in any order of its words, or `u8` to `f64`. A `long` has so many bytes.
pub(super) fn named(name: &str, long: usize) -> Option<TypeId> {
    let mut words = Vec::from_iter(name.split(' '));
    let sign = if words.contains(&"unsigned") { 'u' } else { 'i' };
    words.retain(|word| !matches!(*word, "signed" | "unsigned" | "int"));
    let name = match (name, &words[..]) {
        ("float", _) => "f32".into(),
        ("double", _) => "f64".into(),
        (_, ["char"]) if name != "char" => format!("{sign}8"),
        (_, ["short"]) => format!("{sign}16"),
        (_, []) => format!("{sign}32"),
        (_, ["long"]) => format!("{sign}{}", long.max(4) * 8),
        (_, ["long", "long"]) => format!("{sign}64"),
        _ => name.into(),
    };
    TYPES.iter().position(|(known, _)| *known == name).map(|index| TypeId(MARK | index))
}

pub(super) fn get(id: TypeId) -> Option<&'static (&'static str, Type)> {
    TYPES.get(id.0.checked_sub(MARK)?)
}

/// `id` must come from a name.
pub(super) fn pointer_to(id: TypeId, levels: u8) -> TypeId {
    TypeId(id.0 | usize::from(levels) << POINTER_SHIFT)
}

/// What `id` points to, if [`pointer_to`] has made it.
pub(super) fn target(id: TypeId) -> Option<TypeId> {
    ((id.0 >> POINTER_SHIFT) as u8 > 0).then(|| TypeId(id.0 - (1 << POINTER_SHIFT)))
}
