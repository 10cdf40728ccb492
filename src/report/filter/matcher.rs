//! A filter with its names resolved against one recording.

use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;
use wildmatch::WildMatch;

use super::criteria::{Criterion, Filter};
use super::query::{Query, Subject};
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::expr::{Domain, Expr, Formula};
use crate::recording::{Catalog, Entry, GROUP, Phase, ProbeId, Recording, Selection, Site, Summary, Table, Task};
use crate::report::location::Location;
use crate::{text, units};

pub(in crate::report) struct Matcher<'a> {
    catalog: &'a Catalog,
    pub(super) tests: Vec<Test<'a>>,
    pub(super) any: bool,
    pub(super) invert: bool,
    pairs_calls: bool,
}

type Bounds = RangeInclusive<u64>;

pub(super) enum Test<'a> {
    Seq(Bounds),
    Time(Bounds),
    At(Location),
    Vcpu(Bounds),
    Probe(FxHashSet<ProbeId>),
    Phase(Phase),
    /// A pid or a tid, or else a pattern for the name.
    Task(Option<u64>, WildMatch),
    Condition(Query<'a>),
}

impl<'a> Matcher<'a> {
    pub fn new(recording: &'a Recording, filter: &Filter) -> Result<Self> {
        let catalog = &recording.catalog;
        let tests = filter.tests.iter().cloned().map(|test| {
            Ok(match test {
                Criterion::Seq(range) => Test::Seq(range),
                Criterion::Time(range) => Test::Time(range),
                Criterion::Addr(range) => Test::At(Location::of_addresses(range)),
                Criterion::Vcpu(range) => Test::Vcpu(range),
                Criterion::At(place) => Test::At(Location::of_code(recording, &place)?),
                Criterion::Probe(glob) => Test::Probe(probes(recording, &glob)?),
                Criterion::Phase(phase) => Test::Phase(phase),
                Criterion::Task(task) => Test::Task(units::parse_number(&task), WildMatch::new(task.trim())),
                Criterion::Condition(text) => Test::Condition(Query::new(catalog, &text)?),
            })
        });
        let (tests, any) = (tests.collect::<Result<_>>()?, filter.any && !filter.tests.is_empty());
        let matcher = Self { catalog, tests, any, invert: filter.invert, pairs_calls: false };
        Ok(Self { pairs_calls: matcher.may_need_entries(), ..matcher })
    }

    fn queries(&self) -> impl Iterator<Item = &Query<'a>> {
        self.tests.iter().filter_map(|test| if let Test::Condition(query) = test { Some(query) } else { None })
    }

    /// False where no entry's values can change what passes, since pairing calls rules out skipping and counting by columns.
    fn may_need_entries(&self) -> bool {
        let inputs = Vec::from_iter(self.queries().flat_map(|query| query.expr.inputs()));
        let of_return = |test: &Test| if let Test::Phase(phase) = test { Some(*phase == Phase::Return) } else { None };
        // A return would get from its entry only what the entry itself has passed or failed by.
        let is_about_one_value = |test: &Test| match test {
            Test::Condition(query) => {
                query.expr.inputs().iter().all(|it| *it == inputs[0]) && needs_inputs(&query.expr)
            }
            test => matches!(test, Test::Probe(_)),
        };
        self.sees_entries()
            && self.decide(of_return) != Some(false)
            && (self.invert || inputs[0].field_name().is_some() || !self.tests.iter().all(is_about_one_value))
    }

    /// Whether [`Self::includes_in_call`] can depend on an entry's values.
    pub fn sees_entries(&self) -> bool {
        self.queries().any(Query::names_values) && self.catalog.has_returns()
    }

    /// Whether a record passes, for a reader of whole calls. There it does no harm if both records of a call pass.
    pub fn includes_in_call(&self, entry: &Entry, site: &Site) -> bool {
        self.passes_tests(&Subject::new(self.catalog, entry, site)) != self.invert
    }

    /// Before `invert`.
    fn passes_tests(&self, subject: &Subject<'_>) -> bool {
        let Subject { entry, site, .. } = *subject;
        let passes = |test: &Test| match test {
            Test::Seq(range) => range.contains(&entry.seq),
            Test::Time(range) => range.contains(&entry.time_ns),
            Test::At(location) => location.contains(entry.row.addr, entry.row.place),
            Test::Vcpu(range) => range.contains(&entry.row.vcpu.into()),
            Test::Probe(probes) => probes.contains(&site.probe),
            Test::Phase(phase) => *phase == site.phase,
            Test::Task(..) => test.of_task(entry.row.task()) == Some(true),
            Test::Condition(query) => query.holds(subject),
        };
        if self.any { self.tests.iter().any(passes) } else { self.tests.iter().all(passes) }
    }

    /// Combines what is known of each test; `None` is "it depends".
    fn decide(&self, outcome: impl Fn(&Test) -> Option<bool>) -> Option<bool> {
        let mut combined = Some(!self.any);
        for test in &self.tests {
            match outcome(test) {
                Some(passed) if passed == self.any => return Some(passed != self.invert),
                Some(_) => {}
                None => combined = None,
            }
        }
        combined.map(|passed| passed != self.invert)
    }

    /// Whether an item of the branch trace passes. The tests that are about records leave it in.
    pub fn includes_item(&self, vcpu: u32, time_ns: u64, addr: VirtAddr, task: &dyn Fn() -> Option<Task>) -> bool {
        let verdict = self.decide(|test| match test {
            Test::Time(range) => Some(range.contains(&time_ns)),
            Test::At(location) => Some(location.contains(addr, None)),
            Test::Vcpu(range) => Some(range.contains(&vcpu.into())),
            Test::Task(..) | Test::Condition(_) => test.of_task(task().as_ref()),
            _ => None,
        });
        verdict != Some(false)
    }

    pub fn may_include_vcpu(&self, vcpu: u32) -> bool {
        self.decide(|test| if let Test::Vcpu(range) = test { Some(range.contains(&vcpu.into())) } else { None })
            != Some(false)
    }

    /// Whether hits that have no record pass. `None` if that depends on more than their site.
    pub fn includes_site(&self, site: &Site) -> Option<bool> {
        self.decide(|test| test.of_site(site))
    }
}

impl Test<'_> {
    /// The outcome for all that lies at the address of `site`.
    pub fn of_site(&self, site: &Site) -> Option<bool> {
        match self {
            Test::At(location) => Some(location.contains(site.addr, site.place)),
            Test::Probe(probes) => Some(probes.contains(&site.probe)),
            Test::Phase(phase) => Some(*phase == site.phase),
            _ => None,
        }
    }

    /// The outcome for all that `task` does.
    fn of_task(&self, task: Option<&Task>) -> Option<bool> {
        match self {
            Test::Task(Some(id), _) => Some(task.is_some_and(|task| [task.pid, task.tid].map(u64::from).contains(id))),
            Test::Task(None, name) => Some(task.is_some_and(|task| name.matches(&task.comm))),
            Test::Condition(query) => query.holds_for_task(task),
            _ => None,
        }
    }
}

/// Whether `expr` is sure not to hold for a record that has none of its inputs.
fn needs_inputs<I: Clone>(expr: &Expr<I>) -> bool {
    !Formula::new(expr.clone().map(&|_| Expr::Input(0)), 1).may_hold(&[Domain::Fixed(None)])
}

/// The outcome that all of `outcomes` share, if they do.
fn unanimous(mut outcomes: impl Iterator<Item = bool>) -> Option<bool> {
    let first = outcomes.next()?;
    outcomes.all(|outcome| outcome == first).then_some(first)
}

impl Selection for Matcher<'_> {
    fn may_be_in(&self, summary: &Summary) -> bool {
        let bits = |mask: u64| (0..64u64).filter(move |bit| mask >> bit & 1 == 1);
        let verdict = self.decide(|test| match test {
            Test::Seq(range) => summary.seq.lie_in(range),
            Test::Time(range) => summary.time_ns.lie_in(range),
            Test::At(location) => location.covers(summary.addr),
            Test::Vcpu(_) if summary.vcpus >> 63 == 1 => None,
            Test::Vcpu(range) => unanimous(bits(summary.vcpus).map(|vcpu| range.contains(&vcpu))),
            Test::Probe(probes) => unanimous(summary.probes.iter().map(|(probe, _)| probes.contains(probe))),
            Test::Phase(phase) => unanimous(bits(summary.phases).map(|bit| bit == *phase as u64)),
            Test::Task(..) | Test::Condition(_) => None,
        });
        verdict != Some(false)
    }

    /// A call that its entry stands for is not listed again for the entry's values.
    fn includes(&self, entry: &Entry, site: &Site) -> bool {
        let subject = Subject::new(self.catalog, entry, site);
        let is_repeat = |[entered, alone]: [Subject; 2]| self.passes_tests(&entered) && !self.passes_tests(&alone);
        (self.passes_tests(&subject) && !subject.apart().is_some_and(is_repeat)) != self.invert
    }

    fn pairs_calls(&self) -> bool {
        self.pairs_calls
    }

    /// It does if the filter has asked for one of them, and the entry is not listed.
    fn borrows(&self, entry: &Entry) -> bool {
        let subject = self.catalog.sites.get(&entry.row.site).map(|site| Subject::new(self.catalog, entry, site));
        subject.is_some_and(|subject| {
            subject.apart().is_some_and(|[entered, _]| self.passes_tests(&entered) == self.invert)
                && self.queries().any(|query| query.borrows(&subject))
        })
    }

    fn count_in(&self, table: &Table<'_>, site: &Site, summary: &Summary) -> Option<u64> {
        let of_table = |test: &Test| match test {
            Test::Seq(range) => summary.seq.lie_in(range),
            Test::Time(range) => summary.time_ns.lie_in(range),
            Test::Vcpu(range) => Some(range.contains(&table.vcpu.into())),
            _ => test.of_site(site),
        };
        if let Some(passes) = self.decide(of_table) {
            return Some(if passes { table.rows as u64 } else { 0 });
        }
        // The other tests have not decided it, and so make no difference.
        let open = self.tests.iter().filter(|test| of_table(test).is_none());
        let queries = open.map(|test| if let Test::Condition(query) = test { Some(query) } else { None });
        let (queries, mut passing) = (queries.collect::<Option<Vec<_>>>()?, 0);
        let (first, others) = queries.split_first()?;
        let [mut passes, mut holds] = [[0; GROUP]; 2];
        table.for_each_group(|group| {
            first.holds_for_group(table, group, &mut passes)?;
            for query in others {
                query.holds_for_group(table, group, &mut holds)?;
                passes
                    .iter_mut()
                    .zip(holds)
                    .for_each(|(all, one)| *all = if self.any { *all | one } else { *all & one });
            }
            passing += passes[..group.rows].iter().sum::<u64>();
            Some(())
        })?;
        Some(if self.invert { table.rows as u64 - passing } else { passing })
    }
}

fn probes(recording: &Recording, glob: &str) -> Result<FxHashSet<ProbeId>> {
    let (accounts, pattern) = (recording.accounts(), WildMatch::new(glob));
    let matching = accounts.iter().filter(|account| pattern.matches(&account.name));
    let probes: FxHashSet<_> = matching.map(|account| account.probe).collect();
    if probes.is_empty() {
        bail!("no probe matches `{glob}`{}", text::suggestion(glob, accounts.iter().map(|account| &account.name)));
    }
    Ok(probes)
}
