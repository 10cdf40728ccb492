//! Giving ids to the things that rows refer to.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::addr::VirtAddr;
use crate::fields::TypeLayout;
use crate::recording::format::catalog::{Field, Item, Module, Site};
use crate::recording::format::model::{FieldId, ModuleId, Place, PlaceId, ProbeId, ProbeInfo, SiteId, StackId};
use crate::recording::format::timeline::Transition;

/// The frames of all distinct stacks together. A guest can make any number of them.
const MAX_STACK_FRAMES: usize = 2_000_000;
/// A reader keeps the whole timeline in memory.
const MAX_TRANSITIONS: usize = 1_000_000;
/// Code that a guest names can have any number of places, and a reader keeps them all in memory.
const MAX_PLACE_BYTES: usize = 512 << 20;
const MAX_NOTES: usize = 1000;

#[derive(Default)]
pub(super) struct Registry {
    /// Items on their way to the file.
    pub pending: Vec<Item>,
    modules: u32,
    probes: u32,
    sites: u32,
    armed: FxHashSet<SiteId>,
    fields: FxHashMap<(Field, Option<Arc<TypeLayout>>), FieldId>,
    places: FxHashMap<Arc<Place>, PlaceId>,
    pub(super) place_bytes: usize,
    stacks: FxHashMap<Vec<(VirtAddr, Option<PlaceId>)>, StackId>,
    stack_frames: usize,
    transitions: usize,
    notes: FxHashSet<String>,
}

fn next(counter: &mut u32) -> u32 {
    *counter += 1;
    *counter - 1
}

impl Registry {
    pub fn module(&mut self, module: Module) -> ModuleId {
        let id = ModuleId(next(&mut self.modules));
        self.pending.push(Item::Module(id, module));
        id
    }

    pub fn probe(&mut self, probe: ProbeInfo) -> ProbeId {
        let id = ProbeId(next(&mut self.probes));
        self.pending.push(Item::Probe(id, probe));
        id
    }

    pub fn site(&mut self, site: Site) -> SiteId {
        let id = SiteId(next(&mut self.sites));
        self.pending.push(Item::Site(id, site));
        id
    }

    pub fn armed(&mut self, site: SiteId) {
        if self.armed.insert(site) {
            self.pending.push(Item::Armed(site));
        }
    }

    pub fn field(&mut self, field: Field, layout: Option<Arc<TypeLayout>>) -> FieldId {
        let id = FieldId(self.fields.len() as u32);
        *self.fields.entry((field, layout)).or_insert_with_key(|(field, layout)| {
            self.pending.push(Item::Field(id, field.clone()));
            self.pending.extend(layout.clone().map(|layout| Item::Layout(id, layout)));
            id
        })
    }

    /// Past the limit, all new places are one without a name.
    pub fn place(&mut self, mut place: Place) -> PlaceId {
        if let Some(id) = self.places.get(&place) {
            return *id;
        }
        self.place_bytes += size_of::<Place>() + place.symbol.len() + place.function.len();
        if self.place_bytes > MAX_PLACE_BYTES {
            self.note("the recording holds 512 MiB of names for addresses, so new ones are `(unnamed)`".into());
            let (symbol, function) = ("(unnamed)".into(), "(unnamed)".into());
            place = Place { addr: VirtAddr(0), symbol, function, file: None, line: None, inlined: Vec::new() };
        }
        let id = PlaceId(self.places.len() as u32);
        *self.places.entry(place.into()).or_insert_with_key(|place| {
            self.pending.push(Item::Place(id, place.clone()));
            id
        })
    }

    pub fn stack(&mut self, frames: &[(VirtAddr, Option<PlaceId>)]) -> Option<StackId> {
        if let Some(id) = self.stacks.get(frames) {
            return Some(*id);
        } else if self.stack_frames + frames.len() > MAX_STACK_FRAMES {
            self.note(format!("the recording holds {MAX_STACK_FRAMES} stack frames, so new stacks were left out"));
            return None;
        }
        let id = StackId(self.stacks.len() as u32);
        self.stack_frames += frames.len();
        self.stacks.insert(frames.into(), id);
        self.pending.push(Item::Stack(id, frames.into()));
        Some(id)
    }

    pub fn transition(&mut self, transition: Transition) {
        self.transitions += 1;
        if self.transitions <= MAX_TRANSITIONS {
            self.pending.push(Item::Transition(transition));
        } else if self.transitions == MAX_TRANSITIONS + 1 {
            self.note(format!("the timeline ends after {MAX_TRANSITIONS} entries; records still have their task"));
        }
    }

    pub fn note(&mut self, note: String) {
        let note = if self.notes.len() < MAX_NOTES { note } else { "further notes were left out".into() };
        if self.notes.insert(note.clone()) {
            self.pending.push(Item::Note(note));
        }
    }
}
