//! Everything in a recording but its rows.

use std::sync::Arc;

use bincode::{Decode, Encode};
use rustc_hash::{FxHashMap, FxHashSet};

use super::branches::{Branches, Fact};
use super::labels::{Labels, Lifetimes};
use super::model::*;
use super::row::{Detail, Row};
use super::timeline::Transition;
use crate::addr::VirtAddr;
use crate::fields::TypeLayout;

/// One statement about the run. The order of the variants is the file format: only append to it.
#[derive(Debug, Clone, Encode, Decode)]
pub(crate) enum Item {
    Header(Box<Header>),
    Module(ModuleId, Module),
    Probe(ProbeId, ProbeInfo),
    Field(FieldId, Field),
    Place(PlaceId, Arc<Place>),
    Site(SiteId, Site),
    Armed(SiteId),
    Stack(StackId, Vec<(VirtAddr, Option<PlaceId>)>),
    Symbols(Vec<(String, VirtAddr, u64)>),
    Image(ImageInfo),
    Graph(FunctionGraph),
    NeverReturned(u64),
    Note(String),
    /// The module's rows up to this seq are evicted.
    Cleared(ModuleId, u64),
    Totals(SiteId, Totals),
    Absent(ProbeId, Absent),
    End(Box<End>),
    Transition(Transition),
    /// The names that the linker has for C++ and Rust symbols.
    Mangled(Vec<(String, VirtAddr)>),
    Branches(Fact),
    /// The call with this id was open when this module stopped.
    TracingStopped(ModuleId, u64),
    Stopped(ModuleId, StopCause),
    /// For the graph with this entry.
    Lines(VirtAddr, Vec<FileLines>),
    /// How to decode the field's values.
    Layout(FieldId, Arc<TypeLayout>),
    /// For a vCPU with a branch trace: times, each with how much of it the guest has had.
    GuestTimes(u32, Vec<(u64, u64)>),
}

#[derive(Debug, Clone, Encode, Decode)]
pub(crate) struct Module {
    pub name: String,
    pub max_records: Option<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Probe {
    pub name: String,
    pub module_id: ModuleId,
    pub module: String,
    pub when: String,
    pub mechanism: String,
}

/// The name of a captured value, and its type where debug information gives one.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) struct Field {
    pub name: String,
    pub type_name: Option<String>,
}

#[derive(Debug, Clone, Copy, Encode, Decode)]
pub(crate) struct Site {
    pub probe: ProbeId,
    pub addr: VirtAddr,
    pub place: Option<PlaceId>,
    pub phase: Phase,
}

/// A site's hits since the run began, by what became of them.
#[derive(Debug, Clone, Copy, Default, Encode, Decode)]
pub(crate) struct Totals {
    pub rows: u64,
    pub filtered: u64,
    pub condition_faults: u64,
    pub counted: u64,
}

impl Totals {
    pub fn add(&mut self, more: Self) {
        self.rows = self.rows.saturating_add(more.rows);
        self.filtered = self.filtered.saturating_add(more.filtered);
        self.condition_faults = self.condition_faults.saturating_add(more.condition_faults);
        self.counted = self.counted.saturating_add(more.counted);
    }

    pub fn unrecorded(&self) -> u64 {
        self.filtered.saturating_add(self.condition_faults).saturating_add(self.counted)
    }
}

/// A probe's rows that were left out on purpose when the file was copied.
#[derive(Debug, Clone, Copy, Default, Encode, Decode)]
pub(crate) struct Absent {
    pub evicted: u64,
    pub filtered: u64,
}

pub(crate) type Stack = Arc<[(VirtAddr, Option<Arc<Place>>)]>;

/// The items so far, but for flow graphs. The tables are maps because damage may leave holes in them.
#[derive(Default)]
pub(crate) struct Catalog {
    pub header: Option<Header>,
    pub modules: FxHashMap<ModuleId, Module>,
    pub probes: FxHashMap<ProbeId, Arc<Probe>>,
    pub fields: FxHashMap<FieldId, Arc<Field>>,
    pub layouts: FxHashMap<FieldId, Arc<TypeLayout>>,
    pub places: FxHashMap<PlaceId, Arc<Place>>,
    /// Every site's probe and place are in their tables.
    pub sites: FxHashMap<SiteId, Site>,
    pub armed: FxHashSet<SiteId>,
    pub stacks: FxHashMap<StackId, Stack>,
    /// Name, address and size.
    pub symbols: Vec<(String, VirtAddr, u64)>,
    lifetimes: Lifetimes,
    pub mangled: Vec<(String, VirtAddr)>,
    pub images: Vec<ImageInfo>,
    pub never_returned: FxHashSet<u64>,
    pub tracing_stopped: FxHashMap<u64, Vec<ModuleId>>,
    pub stops: FxHashSet<(ModuleId, StopCause)>,
    pub notes: Vec<String>,
    pub cleared: FxHashMap<ModuleId, u64>,
    pub totals: FxHashMap<SiteId, Totals>,
    pub absent: FxHashMap<ProbeId, Absent>,
    pub end: Option<End>,
    pub timeline: Vec<Transition>,
    pub branches: Branches,
    pub guest_times: FxHashMap<u32, Vec<(u64, u64)>>,
}

impl Catalog {
    /// Takes `item` in, unless it refers to one that is missing.
    pub(in crate::recording) fn apply(&mut self, item: Item) -> Option<()> {
        match item {
            Item::Header(header) => {
                self.images.clone_from(&header.images);
                self.header = Some(*header);
            }
            Item::Module(id, module) => _ = self.modules.insert(id, module),
            Item::Probe(id, ProbeInfo { module: module_id, name, when, mechanism }) => {
                let module = self.modules.get(&module_id)?.name.chars().take(1024).collect();
                self.probes.insert(id, Probe { name, module_id, module, when, mechanism }.into());
            }
            Item::Field(id, field) => _ = self.fields.insert(id, field.into()),
            Item::Layout(id, layout) => _ = self.layouts.insert(id, layout),
            Item::Place(id, place) => _ = self.places.insert(id, place),
            Item::Site(id, site) => {
                self.probes.get(&site.probe)?;
                self.optional_place(site.place)?;
                self.sites.insert(id, site);
            }
            Item::Armed(site) => _ = self.armed.insert(site),
            Item::Stack(id, frames) => {
                let frames = frames.into_iter().map(|(addr, place)| Some((addr, self.optional_place(place)?.cloned())));
                let stack = frames.collect::<Option<_>>()?;
                self.stacks.insert(id, stack);
            }
            Item::Symbols(symbols) => {
                self.lifetimes.begin(self.symbols.len()..self.symbols.len() + symbols.len());
                self.symbols.extend(symbols);
            }
            Item::Mangled(names) => self.mangled.extend(names),
            Item::Image(image) => self.images.push(image),
            Item::Graph(_) | Item::Lines(..) => {}
            Item::NeverReturned(id) => _ = self.never_returned.insert(id),
            Item::TracingStopped(module, id) => self.tracing_stopped.entry(id).or_default().push(module),
            Item::Stopped(module, cause) => _ = self.stops.insert((module, cause)),
            Item::Note(note) => self.notes.push(note),
            Item::Cleared(module, seq) => _ = self.cleared.insert(module, seq),
            Item::Totals(site, totals) => _ = self.totals.insert(site, totals),
            Item::Absent(probe, absent) => _ = self.absent.insert(probe, absent),
            Item::End(end) => self.end = Some(*end),
            Item::Transition(transition) => {
                self.lifetimes.follow(&transition, &self.symbols);
                self.timeline.push(transition);
            }
            Item::GuestTimes(vcpu, times) => self.guest_times.entry(vcpu).or_default().extend(times),
            Item::Branches(fact) => self.branches.apply(fact)?,
        }
        Some(())
    }

    /// The outer `None` is for a place that is named but missing.
    fn optional_place(&self, id: Option<PlaceId>) -> Option<Option<&Arc<Place>>> {
        id.map_or(Some(None), |id| self.places.get(&id).map(Some))
    }

    pub fn place(&self, id: Option<PlaceId>) -> Option<&Arc<Place>> {
        self.places.get(&id?)
    }

    pub fn labels(&self) -> &Arc<Labels> {
        self.lifetimes.labels(&self.symbols)
    }

    /// Whether any probe captures a struct or an array.
    pub fn has_fields(&self) -> bool {
        self.layouts.values().any(|layout| layout.has_parts())
    }

    pub fn has_returns(&self) -> bool {
        self.sites.values().any(|site| site.phase == Phase::Return)
    }

    pub fn probe_of(&self, site: &Site) -> &Arc<Probe> {
        &self.probes[&site.probe]
    }

    /// Whether everything that `row` refers to, beside its site, is here.
    pub(in crate::recording) fn explains(&self, row: &Row) -> bool {
        self.optional_place(row.place).is_some()
            && row.values.iter().all(|(field, _)| self.fields.contains_key(field))
            && row.details.iter().all(|detail| match detail {
                Detail::Caller(_, place) => self.optional_place(*place).is_some(),
                Detail::Stack(stack) => self.stacks.contains_key(stack),
                _ => true,
            })
    }

    /// Whether `row` opens a pair that is known never to close.
    pub fn never_returned(&self, row: &Row, site: &Site) -> bool {
        matches!(site.phase, Phase::Enter | Phase::Before)
            && row.id().is_some_and(|id| self.never_returned.contains(&id))
    }

    /// Whether `row` opens a call whose return was no longer watched for. Another module may have seen it.
    pub fn tracing_stopped(&self, row: &Row, site: &Site) -> bool {
        let modules = || self.tracing_stopped.get(&row.id()?);
        site.phase == Phase::Enter && modules().is_some_and(|modules| modules.contains(&self.probe_of(site).module_id))
    }

    /// Whether `row` opens a pair whose second record is known not to come.
    pub fn stays_open(&self, row: &Row, site: &Site) -> bool {
        self.never_returned(row, site) || self.tracing_stopped(row, site)
    }

    /// Whether `row` is all that there is of a call, as of one to an inlined copy. Such a row of a `blocks` probe only
    /// marks coverage.
    pub fn is_unpaired_call(&self, row: &Row, site: &Site) -> bool {
        site.phase == Phase::Enter && row.id().is_none() && self.probe_of(site).when != "blocks"
    }
}
