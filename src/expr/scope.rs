//! What names mean, which each user of expressions decides.

use super::types::{TypeId, Types};
use super::{Binding, Expr};

/// What the names in an expression mean.
pub(crate) trait Scope {
    type Input: Clone;
    /// Whether expressions can read the guest's memory.
    const HAS_MEMORY: bool;

    /// Whether `input` gives a string.
    fn is_text(_input: &Self::Input) -> bool {
        false
    }

    /// What `text` means. It may be a whole sub-expression, since a captured value is named by its text.
    fn resolve(&self, text: &str) -> Option<Binding<Self::Input>>;
    /// The message for a name that does not resolve.
    fn unknown(&self, name: &str) -> String;
    fn types(&self) -> Option<&dyn Types>;

    /// The variable `name` itself, even where the bare name is its address or a register.
    fn variable(&self, _name: &str) -> Option<Variable<Self::Input>> {
        None
    }

    /// The type `name` with so many `*` after it, or else a message.
    fn type_named(&self, name: &str, _pointers: u8) -> Result<TypeId, String> {
        Err(format!("unknown type `{name}`"))
    }

    /// What to add to a per-CPU variable's address for the copy of `cpu`, or else of the present one.
    fn per_cpu_offset(&self, _cpu: Option<Expr<Self::Input>>) -> Result<Expr<Self::Input>, String> {
        Err("only Linux and its modules have per-CPU variables".into())
    }
}

pub(crate) struct Variable<I> {
    pub binding: Binding<I>,
    /// Whether its bare name stands for its address.
    pub is_global: bool,
    /// Its symbol's size, for want of a type.
    pub size: Option<u64>,
    /// Whether Linux keeps a copy of it for each CPU, if that is known.
    pub is_per_cpu: Option<bool>,
}

impl<I> From<Binding<I>> for Variable<I> {
    fn from(binding: Binding<I>) -> Self {
        Self { binding, is_global: false, size: None, is_per_cpu: Some(false) }
    }
}
