//! Whether a filter could match any record that the run's probes can make, whatever the guest had done.

use std::cell::RefCell;

use rustc_hash::{FxHashMap, FxHashSet};

use super::matcher::{Matcher, Test};
use super::query::{Input, Query, Subject};
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::expr::{Binary, Domain, Expr, Formula, Unary};
use crate::recording::{Cursor, Entry, FieldId, Phase, ProbeId, Recording, Row, Selection, Site, SiteId, Summary};
use crate::value::Value;

/// A site's captures are the same at each hit, so a probe's first records tell enough.
const RECORDS_PER_PROBE: u64 = 100_000;

/// What the sites have been seen to capture. The recording does not list it.
pub(super) struct Captures<'a> {
    recording: &'a Recording,
    /// One value of each field and kind.
    examples: FxHashMap<SiteId, Row>,
    /// Each field, and whether a probe on code has it. An event may leave out a value.
    seen: FxHashMap<FieldId, bool>,
    entries: FxHashMap<(ProbeId, VirtAddr), SiteId>,
}

/// The segments that hold a probe of which too few records have been seen.
#[derive(Default)]
struct Early(RefCell<FxHashMap<ProbeId, u64>>);

impl Selection for Early {
    fn may_be_in(&self, summary: &Summary) -> bool {
        let mut seen = self.0.borrow_mut();
        summary.probes.iter().fold(false, |is_wanted, (probe, rows)| {
            let before = seen.entry(*probe).or_default();
            (std::mem::replace(before, *before + u64::from(*rows)) < RECORDS_PER_PROBE) || is_wanted
        })
    }

    fn includes(&self, _: &Entry, _: &Site) -> bool {
        true
    }
}

/// Whether all the records of `site` have its address, and each of its captures.
fn is_on_code(site: &Site) -> bool {
    site.addr.0 != 0 && matches!(site.phase, Phase::Before | Phase::After | Phase::Enter | Phase::Return | Phase::Block)
}

/// What the outcome of a filter depends on.
#[derive(PartialEq)]
enum Unknown {
    Input(Input),
    /// The test with this index, which is no comparison of an input.
    Test(usize),
}

impl<'a> Captures<'a> {
    pub fn survey(recording: &'a Recording) -> Result<Self> {
        let entries = recording.catalog.sites.iter().filter(|(_, site)| site.phase == Phase::Enter);
        let entries = entries.map(|(id, site)| ((site.probe, site.addr), *id)).collect();
        let mut captures = Self { recording, examples: FxHashMap::default(), seen: FxHashMap::default(), entries };
        let (mut cursor, early) = (Cursor::new(recording), Early::default());
        while let Some((entry, site)) = cursor.next(&early)? {
            let known = &mut captures.examples.entry(entry.row.site).or_default().values;
            for (field, value) in &entry.row.values {
                if !known
                    .iter()
                    .any(|(id, it)| id == field && std::mem::discriminant(it) == std::mem::discriminant(value))
                {
                    // Only a struct's bytes tell more than their kind.
                    let is_plain = value.payload_size() > 0 && !recording.catalog.layouts.contains_key(field);
                    known.push((*field, if is_plain { emptied(value) } else { value.clone() }));
                    *captures.seen.entry(*field).or_default() |= is_on_code(site);
                }
            }
        }
        Ok(captures)
    }

    /// False only if no record can pass.
    pub fn may_match(&self, matcher: &Matcher<'_>) -> Result<bool> {
        let (catalog, tests) = (&self.recording.catalog, &matcher.tests);
        let locations = tests.iter().filter_map(|test| if let Test::At(it) = test { Some(it) } else { None });
        let has_marker_site = catalog.sites.values().any(|site| site.phase == Phase::Marker);
        if !matcher.any && !matcher.invert && locations.clone().any(|a| locations.clone().any(|b| !a.may_meet(b))) {
            return Ok(false);
        }
        let (mut formula, unknowns) = self.formula(matcher)?;
        let mut may_hold =
            |domain: &dyn Fn(&Unknown) -> Domain| formula.may_hold(&Vec::from_iter(unknowns.iter().map(domain)));
        let known = |outcome: Option<bool>| outcome.map_or(Domain::Any, |it| Domain::Fixed(Some(u64::from(it).into())));
        let at_site = |(id, site): (&SiteId, &Site)| {
            may_hold(&|unknown| match unknown {
                Unknown::Input(input) => self.domain(input, *id, site),
                Unknown::Test(index) if matches!(tests[*index], Test::At(_)) && !is_on_code(site) => Domain::Any,
                Unknown::Test(index) => known(tests[*index].of_site(site)),
            })
        };
        if catalog.sites.iter().any(at_site) {
            return Ok(true);
        }
        // A probe in code that was never loaded has no sites, and the guest's first marker makes the probe for markers.
        let with_sites = FxHashSet::from_iter(catalog.sites.values().map(|site| site.probe));
        let unplaced = catalog.probes.iter().filter(|(id, _)| !with_sites.contains(id));
        let unplaced = unplaced.map(|(id, probe)| (Some(*id), [probe.module.as_str(), &probe.name], None));
        let marker = (!has_marker_site).then_some((None, ["guestflow", "marker"], Some(Phase::Marker)));
        Ok(unplaced.chain(marker).any(|(probe, [module, name], phase)| {
            may_hold(&|unknown| match unknown {
                Unknown::Input(input) => match (input.field_name(), phase) {
                    (Some("module"), _) => Domain::Fixed(Some(module.into())),
                    (Some("probe"), _) => Domain::Fixed(Some(name.into())),
                    (Some("seq" | "time_ns" | "vcpu"), _) => Domain::Like(vec![Value::Unsigned(0)]),
                    (Some("phase"), Some(phase)) => Domain::Fixed(Some(phase.name().into())),
                    (None | Some("symbol" | "function" | "addr"), Some(_)) => Domain::Fixed(None),
                    _ => Domain::Any,
                },
                Unknown::Test(index) => known(match &tests[*index] {
                    Test::Probe(probes) => Some(probe.is_some_and(|probe| probes.contains(&probe))),
                    Test::Phase(wanted) => phase.map(|phase| phase == *wanted),
                    Test::At(_) => phase.map(|_| false),
                    _ => None,
                }),
            })
        }))
    }

    /// All the tests as one condition.
    fn formula(&self, matcher: &Matcher<'_>) -> Result<(Formula, Vec<Unknown>)> {
        let unknowns = RefCell::new(Vec::new());
        let number = |unknown: Unknown| {
            let mut all = unknowns.borrow_mut();
            let index = all.iter().position(|known| *known == unknown).unwrap_or(all.len());
            if index == all.len() {
                all.push(unknown);
            }
            Expr::Input(index)
        };
        let numbered = |query: &Query<'_>| query.expr.clone().map(&|input| number(Unknown::Input(input)));
        let parsed = |text: String| Query::new(&self.recording.catalog, &text).map(|query| numbered(&query));
        let mut whole = Expr::number((!matcher.any).into());
        for (index, test) in matcher.tests.iter().enumerate() {
            let term = match test {
                Test::Seq(range) => parsed(format!("seq >= {} && seq <= {}", range.start(), range.end()))?,
                Test::Time(range) => parsed(format!("time_ns >= {} && time_ns <= {}", range.start(), range.end()))?,
                Test::Vcpu(range) => parsed(format!("vcpu >= {} && vcpu <= {}", range.start(), range.end()))?,
                Test::Condition(query) => numbered(query),
                _ => number(Unknown::Test(index)),
            };
            whole = whole.binary(if matcher.any { Binary::Or } else { Binary::And }, term);
        }
        whole = if matcher.invert { Expr::Unary(Unary::Not, whole.into()) } else { whole };
        // An imported trace does not say how many CPUs there were.
        let vcpus = self.recording.header.cpus;
        if vcpus > 0 && self.recording.vcpus.checked_shr(vcpus) == Some(0) {
            whole = whole.binary(Binary::And, parsed(format!("vcpu < {vcpus}"))?);
        }
        let unknowns = unknowns.into_inner();
        Ok((Formula::new(whole, unknowns.len()), unknowns))
    }

    fn domain(&self, input: &Input, id: SiteId, site: &Site) -> Domain {
        let catalog = &self.recording.catalog;
        if input.captured.is_empty() {
            let entry = Entry { row: Row::new(0, id, site.addr, site.place), ..Entry::default() };
            let is_fixed = match input.field_name().unwrap_or_default() {
                "module" | "probe" | "phase" => true,
                "addr" | "symbol" | "function" | "file" | "line" => is_on_code(site),
                "duration_ns" | "overhead_ns" | "net_ns" => site.phase != Phase::Return,
                "never_returned" | "tracing_stopped" => !matches!(site.phase, Phase::Enter | Phase::Before),
                "seq" | "time_ns" | "vcpu" => return Domain::Like(vec![Value::Unsigned(0)]),
                _ => false,
            };
            return if is_fixed {
                Domain::Fixed(input.field_of(&Subject::new(catalog, &entry, site)))
            } else {
                Domain::Any
            };
        }
        let entry = (site.phase == Phase::Return).then(|| self.entries.get(&(site.probe, site.addr)).copied());
        let mut examples = Vec::new();
        for id in [Some(id)].into_iter().chain(entry) {
            let Some(row) = id.and_then(|id| self.examples.get(&id)) else { return Domain::Any };
            let each = row.values.iter().map(|value| Row { values: vec![value.clone()], ..Row::default() });
            examples
                .extend(each.filter_map(|row| input.value_in(&row, catalog)).map(|it| it.unwrap_or_else(Value::Fault)));
            if !examples.is_empty() {
                return Domain::Like(examples);
            }
        }
        let is_elsewhere =
            |(field, _): &(FieldId, _)| self.seen.get(field).is_some_and(|on_code| *on_code || is_on_code(site));
        if input.field_name().is_none() && input.captured.iter().any(is_elsewhere) {
            Domain::Fixed(None)
        } else {
            Domain::Any
        }
    }

    /// Whether all that `input` has been seen to hold is unsigned.
    pub fn is_unsigned(&self, input: &Input) -> bool {
        let values = self.examples.values().filter_map(|row| input.value_in(row, &self.recording.catalog)?.ok());
        values.map(|value| matches!(value, Value::Unsigned(_))).reduce(|a, b| a && b) == Some(true)
    }
}

fn emptied(value: &Value) -> Value {
    match value {
        Value::Bytes(_) => Value::Bytes(Vec::new()),
        Value::Text(_) => "".into(),
        other => other.clone(),
    }
}
