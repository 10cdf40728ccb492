//! How often an expression took each value.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::recording::{Cursor, Entry, Recording, Selection, Site, Summary};
use crate::report::Filter;
use crate::report::filter::{Matcher, Query, Subject};
use crate::value::{FaultKind, Value};

/// About how many bytes the different values may take.
const BUDGET: usize = 32 << 20;
const ENTRY_COST: usize = 128;

/// How often an expression took each value. Records for which it has none are left out.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Histogram {
    /// Each value with its count, the most frequent first.
    pub counts: Vec<(Value, u64)>,
    /// The records whose value was first seen after some 250,000 others.
    pub other: u64,
    /// The counts of integers by their signed number of bits: 3 is 4..7, and -3 is -7..-4.
    pub(super) magnitudes: BTreeMap<i32, u64>,
}

/// The value of an integer.
pub(super) fn integer(value: &Value) -> Option<i128> {
    match *value {
        Value::Unsigned(number) => Some(number.into()),
        Value::Signed(number) => Some(number.into()),
        _ => None,
    }
}

/// What passes a filter, with the returns that do by the values of their entries.
struct WithReturns<'a>(&'a Matcher<'a>);

impl Selection for WithReturns<'_> {
    fn may_be_in(&self, summary: &Summary) -> bool {
        self.0.may_be_in(summary)
    }

    fn includes(&self, entry: &Entry, site: &Site) -> bool {
        self.0.includes_in_call(entry, site)
    }
}

impl Recording {
    /// Counts the values of `expression`, which is written as for [`Filter::condition`].
    pub fn histogram(&self, filter: &Filter, expression: &str) -> Result<Histogram> {
        let (matcher, query) = (Matcher::new(self, filter)?, Query::new(&self.catalog, expression)?);
        let (mut histogram, mut counts, mut used) =
            (Histogram::default(), FxHashMap::<String, (Value, u64)>::default(), 0);
        let value_of = |subject: &Subject<'_>| match query.evaluate(subject) {
            Err(fault) if fault.kind == FaultKind::Unavailable => None,
            value => Some(value.unwrap_or_else(Value::Fault)),
        };
        let pairs_calls = matcher.sees_entries() || query.names_values() && self.catalog.has_returns();
        let (mut cursor, selection) = (Cursor::pairing(self, pairs_calls), WithReturns(&matcher));
        while let Some((entry, site)) = cursor.next(&selection)? {
            let subject = Subject::new(&self.catalog, entry, site);
            // A return that has only its entry's value, or passes only by its entry, does not count the call again.
            let is_repeat = |[entered, alone]: [Subject; 2]| {
                (value_of(&alone).is_none() || !matcher.includes(entry, site))
                    && value_of(&entered).is_some()
                    && matcher.includes(entered.entry, entered.site)
            };
            let Some(value) = value_of(&subject).filter(|_| !subject.apart().is_some_and(is_repeat)) else { continue };
            if let Some(number) = integer(&value) {
                let bits = u128::BITS - number.unsigned_abs().leading_zeros();
                *histogram.magnitudes.entry(bits as i32 * number.signum() as i32).or_default() += 1;
            }
            let text = value.to_string();
            match counts.get_mut(&text) {
                Some((_, count)) => *count += 1,
                None if used < BUDGET => {
                    used += ENTRY_COST + text.len();
                    counts.insert(text, (value, 1));
                }
                None => histogram.other += 1,
            }
        }
        if histogram.other > 0 {
            self.add_caveat("the histogram has too many different values, so later ones are summed as others");
        }
        histogram.counts = counts.into_values().collect();
        histogram.counts.sort_by_cached_key(|(value, count)| (Reverse(*count), integer(value), value.to_string()));
        Ok(histogram)
    }
}
