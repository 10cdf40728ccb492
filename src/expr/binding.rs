//! Values of the guest's own types: what arithmetic sees of them, and what a capture shows.

use super::types::{Shape, TypeId, Types};
use super::{DEFAULT_STRING, Expr, Int, MAX_CAPTURE, Space};
use crate::value::{FaultKind, Value};

/// An expression with what is known of its type.
#[derive(Clone)]
pub(crate) struct Binding<I> {
    pub expr: Expr<I>,
    pub ty: Option<TypeId>,
    /// `expr` gives the value's address instead of its bits.
    pub in_memory: bool,
}

impl<I> From<Expr<I>> for Binding<I> {
    fn from(expr: Expr<I>) -> Self {
        Self { expr, ty: None, in_memory: false }
    }
}

/// An expression that is ready to evaluate.
pub(crate) struct Compiled<I> {
    pub expr: Expr<I>,
    pub type_name: Option<String>,
}

/// The value that a capture shows: as [`value`], but a `char *` is its string.
pub(crate) fn finish<I>(binding: Binding<I>, types: Option<&dyn Types>) -> Compiled<I> {
    let Some((id, types)) = binding.ty.zip(types) else {
        return Compiled { expr: binding.expr, type_name: None };
    };
    let ty = types.describe(id);
    let is_char = |id| matches!(types.describe(id).shape, Shape::Char);
    let length = |size: u64| Expr::number(size.min(MAX_CAPTURE as u64));
    let expr = match ty.shape {
        Shape::Pointer(Some(target)) if is_char(target) => {
            Expr::String(Box::new([value(binding, Some(types)), length(DEFAULT_STRING as u64)]))
        }
        Shape::Array(element) if binding.in_memory && is_char(element) => {
            Expr::String(Box::new([binding.expr, length(if ty.size == 0 { DEFAULT_STRING as u64 } else { ty.size })]))
        }
        Shape::Array(_) | Shape::Record(_) if binding.in_memory => {
            Expr::Bytes(Space::Virtual, Box::new([binding.expr, length(ty.size)]))
        }
        _ => value(binding, Some(types)),
    };
    Compiled { expr, type_name: Some(types.name(id)) }
}

/// The value that arithmetic sees: an array or struct in memory is its address.
pub(super) fn value<I>(binding: Binding<I>, types: Option<&dyn Types>) -> Expr<I> {
    let Some(ty) = binding.ty.zip(types).map(|(id, types)| types.describe(id)) else { return binding.expr };
    let is_scalar = !matches!(ty.shape, Shape::Array(_) | Shape::Record(_) | Shape::Opaque);
    if !is_scalar && binding.in_memory {
        return binding.expr;
    } else if !(1..=8).contains(&ty.size) {
        return Expr::Constant(Value::Fault(FaultKind::Unavailable.into()));
    }
    let bits =
        Box::new(if binding.in_memory { Expr::Load(ty.size as usize, binding.expr.into()) } else { binding.expr });
    let width = ty.size as u32 * 8;
    match ty.shape {
        Shape::Int(int) => Expr::Cast(int, bits),
        Shape::Char => Expr::Cast(Int { bits: 8, signed: true }, bits),
        Shape::Float => Expr::Float(width, bits),
        Shape::Enum(int, names) => Expr::Enum(names, Expr::Cast(int, bits).into()),
        _ => Expr::Cast(Int { bits: width, signed: false }, bits),
    }
}
