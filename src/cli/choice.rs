//! Options that take one of the library's values by name. Its types know nothing of the parser.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::config;

/// Lists the names in the help and in completions.
pub(super) fn one_of<T: Copy + Send + Sync>(choices: &'static [(&'static str, T)]) -> impl TypedValueParser<Value = T> {
    let names = PossibleValuesParser::new(choices.iter().map(|(name, _)| *name));
    names.try_map(|name| config::choose("value", &name, choices))
}
