//! The expression language of `capture`, `if` and `--where`.
//!
//! Text is parsed into a [`syntax::Node`], checked against a [`Scope`] into an [`Expr`], and evaluated in an [`Env`]. The
//! scope and the environment decide what names mean and where registers and memory come from.

mod binding;
mod check;
mod columns;
mod eval;
mod layout;
mod places;
mod satisfy;
mod scope;
mod storage;
mod syntax;
#[cfg(test)]
mod tests;
mod tree;
pub(crate) mod types;

pub(crate) use binding::{Binding, Compiled};
pub(crate) use check::compile;
pub(crate) use columns::ColumnKind;
pub(crate) use eval::{Env, read_string};
pub(crate) use places::{Place, compile_place};
pub(crate) use satisfy::{Domain, Formula};
pub(crate) use scope::{Scope, Variable};
pub(crate) use storage::{Piece, Storage};
pub(crate) use syntax::{Mistake, conjuncts};
pub(crate) use tree::{Binary, DEFAULT_STRING, Expr, Int, MAX_CAPTURE, Space, Unary};
