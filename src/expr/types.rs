//! The guest's own types, as far as expressions need them.

use std::sync::Arc;

use super::Int;

/// Names a type within its [`Types`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct TypeId(pub usize);

/// A source of types, which describes them one level at a time because they may be recursive.
pub(crate) trait Types {
    fn describe(&self, id: TypeId) -> Type;
    /// The type as the source code spells it.
    fn name(&self, id: TypeId) -> String;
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

/// The members of `id`, with those of its anonymous members and base classes.
pub(crate) fn members(types: &dyn Types, id: TypeId) -> Vec<Member> {
    // Damaged debug information could nest a type in itself.
    const MAX_ANONYMOUS: usize = 1024;
    let (mut named, mut pending) = (Vec::new(), vec![(id, 0u64)]);
    for _ in 0..MAX_ANONYMOUS {
        let Some((id, base)) = pending.pop() else { break };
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
