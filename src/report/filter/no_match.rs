//! Saying why a filter has matched nothing.

use rustc_hash::FxHashSet;

use super::criteria::{Criterion, Filter};
use super::matcher::Matcher;
use super::possible::Captures;
use super::query::{Query, Subject};
use crate::error::Result;
use crate::expr::{self, Binary, Expr};
use crate::recording::{Cursor, Recording};
use crate::text;
use crate::value::Value;

/// Each term takes a pass over the records.
const MAX_TERMS: usize = 12;
/// The search for a near string ends after this many different ones, or this many records.
const MAX_STRINGS: usize = 10_000;
const MAX_SEARCHED: usize = 5_000_000;

pub(crate) struct NoMatch {
    /// No run with these probes could have a match.
    pub is_impossible: bool,
    /// Hits of a `count_only` probe pass it.
    pub has_counted: bool,
    pub why: String,
}

impl Filter {
    /// Its tests, with each condition cut at `&&` if all must hold.
    fn terms(&self, recording: &Recording) -> Vec<Criterion> {
        let split = |test: &Criterion| match test {
            Criterion::Condition(text) if !self.any => {
                let parts = expr::conjuncts(text);
                // The whole may be the name of a capture.
                let are_known = parts.iter().all(|part| Query::new(&recording.catalog, part).is_ok());
                Vec::from_iter(
                    if are_known { parts } else { vec![text.as_str()] }
                        .into_iter()
                        .map(|it| Criterion::Condition(it.into())),
                )
            }
            other => vec![other.clone()],
        };
        self.tests.iter().flat_map(split).collect()
    }
}

fn all_of(tests: &[Criterion]) -> Filter {
    Filter { tests: tests.into(), ..Filter::new() }
}

/// "`a`, `b` and `c`".
fn listed(terms: &[Criterion], conjunction: &str) -> String {
    let mut quoted = Vec::from_iter(terms.iter().map(|term| format!("`{term}`")));
    let last = quoted.pop().unwrap_or_default();
    if quoted.is_empty() { last } else { format!("{} {conjunction} {last}", quoted.join(", ")) }
}

impl Recording {
    /// For a `filter` that no record passes.
    pub(crate) fn explain_no_match(&self, filter: &Filter) -> Result<NoMatch> {
        let (captures, matcher) = (Captures::survey(self)?, Matcher::new(self, filter)?);
        let (is_impossible, terms) = (!captures.may_match(&matcher)?, filter.terms(self));
        let why = match is_impossible {
            true if filter.invert => "no record can fail this filter, so none can match with --invert".into(),
            true => self.explain_conflict(terms, filter.any, &captures)?,
            false if self.record_count() == 0 => {
                "the recording has no records; `guestflow info` has each probe's hits".into()
            }
            false if filter.invert => "every record passes this filter, so none matches with --invert".into(),
            false => self.explain_terms(&terms, &captures)?,
        };
        let counted = self.catalog.totals.iter().filter(|(_, totals)| totals.counted > 0);
        let mut counted = counted.filter_map(|(id, _)| self.catalog.sites.get(id));
        let has_counted = !is_impossible && counted.any(|site| matcher.includes_site(site) == Some(true));
        let remark = if has_counted {
            "; `guestflow stats` has the hits that `count_only` made no record of"
        } else if !is_impossible && self.accounts().iter().any(|account| account.evicted > 0) {
            "\nsome records were evicted, and a return does not see the values of an evicted entry"
        } else {
            ""
        };
        Ok(NoMatch { is_impossible, has_counted, why: why + remark })
    }

    /// Names as few of the `terms` as rule every record out.
    fn explain_conflict(&self, mut terms: Vec<Criterion>, any: bool, captures: &Captures<'_>) -> Result<String> {
        for index in (0..terms.len().min(MAX_TERMS)).rev().filter(|_| !any) {
            let term = terms.remove(index);
            if terms.is_empty() || captures.may_match(&Matcher::new(self, &all_of(&terms))?)? {
                terms.insert(index, term);
            }
        }
        let are_conditions = terms.iter().all(|term| matches!(term, Criterion::Condition(_)));
        let hints = terms.iter().map(|term| self.hint(term, captures)).collect::<Result<Vec<_>>>()?;
        let hint = hints.into_iter().flatten().next();
        Ok(match &terms[..] {
            [_, _, ..] if !any => {
                let either =
                    if are_conditions { "join them with `||`" } else { "add --any, or write `||` in one --where" };
                format!("no record can match {} at once; for either, {either}", listed(&terms, "and"))
            }
            _ => format!("no record can match {}{}", listed(&terms, "or"), hint.unwrap_or_default()),
        })
    }

    fn explain_terms(&self, terms: &[Criterion], captures: &Captures<'_>) -> Result<String> {
        let (mut lines, mut counts) = (Vec::new(), Vec::new());
        for term in terms.iter().take(MAX_TERMS) {
            match if terms.len() == 1 { 0 } else { self.count(&all_of(std::slice::from_ref(term)))? } {
                0 => {
                    lines.push(format!("no record matches `{term}`{}", self.hint(term, captures)?.unwrap_or_default()))
                }
                count => counts.push(format!("`{term}` matches {count}")),
            }
        }
        Ok(if lines.is_empty() {
            format!("no record matches all the terms, though {}", counts.join(", "))
        } else {
            lines.join("\n")
        })
    }

    /// What may have been meant by a `term`.
    fn hint(&self, term: &Criterion, captures: &Captures<'_>) -> Result<Option<String>> {
        let query = match term {
            Criterion::Condition(text) => Query::new(&self.catalog, text)?,
            Criterion::Vcpu(_) if self.header.cpus > 0 => {
                return Ok(Some(format!(
                    "; the guest had {}, numbered from 0",
                    text::count(self.header.cpus.into(), "vCPU")
                )));
            }
            Criterion::Task(name) => return self.near_string(&Query::new(&self.catalog, "comm")?, name),
            _ => return Ok(None),
        };
        let mut pending = vec![&query.expr];
        while let Some(node) = pending.pop() {
            match (node, node.compared()) {
                (Expr::Binary(Binary::Or, both), _) => pending.extend(both.iter().rev()),
                (Expr::Binary(Binary::Equal, _), Some((input, Value::Text(wanted)))) => {
                    if let Some(hint) = self.near_string(&query.with(Expr::Input(input)), &wanted)? {
                        return Ok(Some(hint));
                    }
                }
                (_, Some((input, Value::Signed(number @ ..=0))))
                    if captures.is_unsigned(&input)
                        && (number < 0 || matches!(node, Expr::Binary(Binary::Less, _))) =>
                {
                    return Ok(Some("; the value is unsigned, so put it in `i32(..)` or `i64(..)`".into()));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Suggests the string nearest to `wanted` among those that `query` gives, unless that is one of them.
    fn near_string(&self, query: &Query<'_>, wanted: &str) -> Result<Option<String>> {
        let (mut cursor, mut strings, mut searched) = (Cursor::new(self), FxHashSet::default(), 0);
        while let Some((entry, site)) =
            cursor.next(&())?.filter(|_| strings.len() < MAX_STRINGS && searched < MAX_SEARCHED)
        {
            if let Ok(Value::Text(text) | Value::Enum(_, text)) =
                query.evaluate(&Subject::new(&self.catalog, entry, site))
            {
                strings.insert(text);
            }
            searched += 1;
        }
        let mut strings = Vec::from_iter(strings);
        strings.sort_unstable();
        let nearest = text::nearest(wanted, strings).filter(|nearest| nearest != wanted);
        Ok(nearest.map(|nearest| format!("; did you mean {}?", Value::Text(nearest).quoted())))
    }
}
