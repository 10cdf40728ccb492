//! Call paths with weights: what folded stacks and flame graphs show.

use rustc_hash::FxHashMap;

use super::Filter;
use super::filter::Matcher;
use super::names::Overloads;
use super::nesting::Nesting;
use super::render::table::STACK_CUT;
use super::times::{DOUBT, Times};
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::recording::{Cursor, Entry, Phase, Place, Recording, Row, Selection, Site};

/// A frame that is deeper than this, or would be one too many, counts as its caller.
const MAX_DEPTH: u32 = 1000;
const MAX_FRAMES: usize = 1 << 20;
pub(super) const ROOT: usize = 0;

/// What a [`Profile`] weighs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Weight {
    /// Each sample counts once, under its stack.
    Samples,
    /// Each other record with a stack counts once, under that stack.
    Stacks,
    /// Each call counts its self time in nanoseconds, under the traced calls around it.
    Calls,
    /// Each record but a return counts once, under its function alone.
    Hits,
    /// As `Calls`, without guestflow's own cost.
    Net,
}

impl Weight {
    /// The first weight that has a use for `row`.
    fn suited_to(row: &Row, site: &Site) -> Self {
        match site.phase {
            Phase::Sample => Self::Samples,
            _ if row.stack().is_some() => Self::Stacks,
            Phase::Enter | Phase::Return if row.id().is_some() => Self::Calls,
            _ => Self::Hits,
        }
    }

    pub(super) fn is_time(self) -> bool {
        matches!(self, Self::Calls | Self::Net)
    }

    /// A return counts as a hit only where it stands for its entry.
    fn counts(self, entry: &Entry, site: &Site) -> bool {
        match self {
            Self::Hits => site.phase != Phase::Return || entry.has_borrowed,
            _ => self == Self::suited_to(&entry.row, site),
        }
    }
}

/// Is told of the seq of a record, a frame, and what the record adds to that.
pub(super) type Attribute<'a> = &'a mut dyn FnMut(u64, usize, i64);

/// A tree of call paths, each with a weight.
#[derive(Debug, Clone)]
pub struct Profile {
    weight: Weight,
    /// The root is first, and each frame comes after its parent.
    pub(super) frames: Vec<Frame>,
    pub(super) names: Vec<String>,
    /// How many records went into it.
    pub(crate) records: u64,
    /// Whether net times are less than their margin.
    pub(super) is_in_doubt: bool,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Frame {
    pub name: usize,
    pub parent: usize,
    pub depth: u32,
    /// Without that of its children.
    pub own: u64,
    /// With it.
    pub total: u64,
    /// In order of name.
    pub children: Vec<usize>,
}

impl Profile {
    /// What it weighs.
    pub fn weight(&self) -> Weight {
        self.weight
    }
}

impl Recording {
    /// The profile of what passes `filter`. Without a `weight`, it takes the first for which there are records.
    pub fn profile(&self, filter: &Filter, weight: Option<Weight>) -> Result<Profile> {
        let matcher = Matcher::new(self, filter)?;
        let profile =
            self.attribute(&matcher, weight.map_or_else(|| self.first_weight(&matcher), Ok)?, &mut |_, _, _| {})?;
        if profile.is_in_doubt {
            self.add_caveat(&format!("in the flame graph of net time, {DOUBT}"));
        }
        Ok(profile)
    }

    /// The same for a picture, in which time is net. Folded stacks are for scripts, which expect it gross.
    pub(crate) fn profile_to_draw(&self, filter: &Filter) -> Result<Profile> {
        let weight = self.first_weight(&Matcher::new(self, filter)?)?;
        self.profile(filter, Some(if weight == Weight::Calls { Weight::Net } else { weight }))
    }

    pub(super) fn attribute(&self, matcher: &Matcher<'_>, weight: Weight, attribute: Attribute<'_>) -> Result<Profile> {
        let (overloads, frames) = (&Overloads::new(&self.catalog), vec![Frame::default()]);
        let profile = Profile { weight, frames, names: vec!["all".into()], records: 0, is_in_doubt: false };
        let (names, children, sums, all) = Default::default();
        let mut tree = Tree { recording: self, overloads, profile, names, children, sums, all, attribute };
        let mut cursor = Cursor::pairing(self, matcher.pairs_calls());
        if weight.is_time() {
            let mut nesting = Nesting::new(self);
            while let Some((entry, site)) = cursor.next(&())? {
                tree.call(&mut nesting, entry, site, matcher.includes_in_call(entry, site));
            }
        } else {
            while let Some((entry, site)) = cursor.next(matcher)? {
                if weight.counts(entry, site) {
                    tree.hit(entry);
                }
            }
        }
        Ok(tree.finish())
    }

    fn first_weight(&self, matcher: &Matcher) -> Result<Weight> {
        let (mut cursor, mut first) = (Cursor::new(self), Weight::Hits);
        while first > Weight::Samples
            && let Some((entry, site)) = cursor.next(matcher)?
        {
            first = first.min(Weight::suited_to(&entry.row, site));
        }
        Ok(first)
    }
}

struct Tree<'a, 'b> {
    recording: &'a Recording,
    overloads: &'a Overloads,
    profile: Profile,
    names: FxHashMap<String, usize>,
    /// By parent and name.
    children: FxHashMap<(usize, usize), usize>,
    /// Each frame's own weight so far, which for net time may be below zero.
    sums: Vec<i64>,
    /// The self times of all calls.
    all: Times,
    attribute: Attribute<'b>,
}

impl Tree<'_, '_> {
    fn child(&mut self, parent: usize, name: &str) -> usize {
        let Profile { frames, names, .. } = &mut self.profile;
        let (known, depth) = (self.names.get(name).copied(), frames[parent].depth + 1);
        if let Some(child) = known.and_then(|name| self.children.get(&(parent, name))) {
            return *child;
        } else if depth > MAX_DEPTH {
            self.recording.add_caveat("in the flame graph, frames deeper than 1,000 count as their callers");
            return parent;
        } else if frames.len() >= MAX_FRAMES {
            self.recording.add_caveat("in the flame graph, paths after the first 1,048,576 count as their callers");
            return parent;
        }
        let name = known.unwrap_or_else(|| {
            self.names.insert(name.into(), names.len());
            names.push(name.into());
            names.len() - 1
        });
        let child = frames.len();
        frames.push(Frame { name, parent, depth, ..Frame::default() });
        frames[parent].children.push(child);
        self.children.insert((parent, name), child);
        child
    }

    fn function(&mut self, parent: usize, addr: VirtAddr, place: Option<&Place>) -> usize {
        match place {
            Some(place) => self.child(parent, self.overloads.around(place)),
            None => self.child(parent, &addr.to_string()),
        }
    }

    fn own_function(&mut self, parent: usize, row: &Row) -> usize {
        self.function(parent, row.addr, self.recording.catalog.place(row.place).map(|place| &**place))
    }

    /// A task's paths start with its name.
    fn base(&mut self, row: &Row) -> usize {
        row.task().map_or(ROOT, |task| self.child(ROOT, &task.comm))
    }

    fn add(&mut self, seq: u64, frame: usize, weight: i64) {
        self.sums.resize(self.profile.frames.len(), 0);
        self.sums[frame] = self.sums[frame].saturating_add(weight);
        (self.attribute)(seq, frame, weight);
    }

    fn hit(&mut self, Entry { seq, row, .. }: &Entry) {
        let stack = row.stack().filter(|_| self.profile.weight != Weight::Hits);
        let mut frame = self.base(row);
        match stack.and_then(|id| self.recording.catalog.stacks.get(&id)).filter(|stack| !stack.is_empty()) {
            None => frame = self.own_function(frame, row),
            Some(stack) => {
                if row.stack_is_cut() {
                    frame = self.child(frame, STACK_CUT);
                }
                for (addr, place) in stack.iter().rev() {
                    frame = self.function(frame, *addr, place.as_deref());
                    let inlined = place.iter().flat_map(|place| place.inlined.iter().rev());
                    frame = inlined.fold(frame, |frame, inner| self.child(frame, &inner.function));
                }
            }
        }
        self.profile.records += 1;
        self.add(*seq, frame, 1);
    }

    fn call(&mut self, nesting: &mut Nesting<'_, usize>, entry: &Entry, site: &Site, passes: bool) {
        let row = &entry.row;
        let frame = |parent: Option<usize>| {
            let outer = parent.unwrap_or_else(|| self.base(row));
            self.own_function(outer, row)
        };
        let call = nesting.take(entry, site, passes, frame);
        if passes && self.recording.catalog.is_unpaired_call(row, site) {
            self.recording.add_caveat(
                "the flame graph of time lacks inlined calls, which have no duration; that of hits has them",
            );
        } else if passes && self.recording.catalog.tracing_stopped(row, site) {
            self.recording.add_caveat("the flame graph of time lacks the self time of calls in which tracing stopped");
        }
        let Some(call) = call else { return };
        self.profile.records += u64::from(passes);
        if let Some((seq, (_, own))) = call.passing_seq.zip(call.times) {
            self.all.add(own);
            let weight = if self.profile.weight == Weight::Net { own.signed_net_ns() } else { own.gross_ns() as i64 };
            self.add(seq, call.label, weight);
        }
    }

    fn finish(self) -> Profile {
        let mut profile = self.profile;
        profile.is_in_doubt = profile.weight == Weight::Net && self.all.is_in_doubt();
        profile.frames.iter_mut().zip(self.sums).for_each(|(frame, sum)| frame.own = sum.max(0) as u64);
        for index in (0..profile.frames.len()).rev() {
            let mut children = std::mem::take(&mut profile.frames[index].children);
            children.retain(|child| profile.frames[*child].total > 0);
            children.sort_by_key(|child| &profile.names[profile.frames[*child].name]);
            let below = children.iter().map(|child| profile.frames[*child].total).fold(0, u64::saturating_add);
            let frame = &mut profile.frames[index];
            (frame.total, frame.children) = (frame.own.saturating_add(below), children);
        }
        profile
    }
}
