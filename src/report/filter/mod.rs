//! Choosing records.

mod criteria;
mod matcher;
mod no_match;
mod possible;
mod query;
mod records;

pub use self::criteria::Filter;
pub(super) use self::matcher::Matcher;
pub(crate) use self::no_match::NoMatch;
pub(super) use self::query::{Query, Subject, field_names};
pub use self::records::Records;
