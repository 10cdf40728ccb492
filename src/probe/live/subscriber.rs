//! Callbacks that a program registers by kind and operation, apart from any one probe.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use wildmatch::WildMatch;

use super::builtin::markers;
use super::{Engine, Firing};
use crate::config::{Hit, When};
use crate::probe::hook::Hook;
use crate::recording::{Argument, Detail, ImageInfo, Phase, Row};
use crate::sync::lock;
use crate::value::Value;

/// A family of [`Event`]s.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// Entries and returns of `call` probes. The operation is the function.
    Call,
    /// Hits of `before`, `after` and `both` probes. The operation is the function around the instruction.
    Instruction,
    /// Entries, blocks and exits of `blocks` probes. The operation is the function.
    Block,
    /// Markers. The operations are `text`, `push`, `pop`, `correlate`, `uncorrelate`, `code` and `forget`.
    Marker,
    /// Samples, with the one operation `sample`.
    Sample,
    /// The guest's image, and code that the guest names. The operations are `load` and `unload`.
    Image,
}

impl Kind {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Call, Self::Instruction, Self::Block, Self::Marker, Self::Sample, Self::Image];

    /// The kind's name, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Call => "call",
            Self::Instruction => "instruction",
            Self::Block => "block",
            Self::Marker => "marker",
            Self::Sample => "sample",
            Self::Image => "image",
        }
    }

    fn of(hook: &Hook) -> Self {
        match hook.when() {
            When::Call => Self::Call,
            When::Blocks => Self::Block,
            _ => Self::Instruction,
        }
    }
}

/// Which events a subscriber gets.
#[derive(Debug, Clone)]
#[must_use]
pub struct Subscription {
    kinds: Vec<Kind>,
    operations: Vec<WildMatch>,
}

impl Subscription {
    /// Every event of these kinds.
    pub fn to(kinds: &[Kind]) -> Self {
        Self { kinds: kinds.into(), operations: Vec::new() }
    }

    /// Narrows it to the operations, such as functions, that match `glob` or another glob given this way.
    pub fn operation(mut self, glob: &str) -> Self {
        self.operations.push(WildMatch::new(glob));
        self
    }

    fn covers(&self, event: &Event<'_>) -> bool {
        self.kinds.contains(&event.kind)
            && (self.operations.is_empty() || self.operations.iter().any(|glob| glob.matches(event.operation)))
    }
}

/// Something that has just happened. A vCPU that caused it waits for the subscriber.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Event<'a> {
    /// Its family.
    pub kind: Kind,
    /// What it is within its family: see [`Kind`].
    pub operation: &'a str,
    /// For a probe's event: the record's phase.
    pub phase: Option<Phase>,
    /// For a probe's event: the probe's name.
    pub probe: Option<&'a str>,
    /// The id that the two records of a pair share.
    pub id: Option<u64>,
    /// The record's values.
    pub arguments: &'a [Argument<'a>],
    /// The registers and memory of the vCPU, if one is stopped for the event.
    pub hit: Option<&'a Hit<'a>>,
    /// For an image event: the image.
    pub image: Option<&'a ImageInfo>,
}

impl<'a> Event<'a> {
    pub(super) fn new(kind: Kind, operation: &'a str) -> Self {
        Self { kind, operation, phase: None, probe: None, id: None, arguments: &[], hit: None, image: None }
    }
}

type Slot = Option<Box<dyn Any + Send>>;
type Callback = Box<dyn Fn(&Event<'_>, &mut Slot) + Send + Sync>;

/// Each subscriber's slot for one pair of records.
#[derive(Default)]
pub(super) struct UserData(Vec<Slot>);

pub(crate) struct Subscriber {
    subscription: Subscription,
    callback: Callback,
}

#[derive(Default)]
pub(crate) struct Subscribers(Mutex<Vec<Arc<Subscriber>>>);

impl Subscribers {
    pub fn add<T: Default + Send + 'static>(
        &self,
        subscription: Subscription,
        callback: impl Fn(&Event<'_>, &mut T) + Send + Sync + 'static,
    ) {
        let callback: Callback = Box::new(move |event, slot| {
            if let Some(data) = slot.get_or_insert_with(|| Box::new(T::default())).downcast_mut() {
                callback(event, data);
            }
        });
        lock(&self.0).push(Arc::new(Subscriber { subscription, callback }));
    }

    /// Whether any subscriber may want the events of `hook`.
    pub fn cover(&self, hook: &Hook) -> bool {
        lock(&self.0).iter().any(|subscriber| subscriber.subscription.kinds.contains(&Kind::of(hook)))
    }

    pub(super) fn list(&self) -> Vec<Arc<Subscriber>> {
        lock(&self.0).clone()
    }

    pub(super) fn notify(&self, event: Event<'_>) {
        deliver(&self.list(), &event, &mut UserData::default());
    }
}

fn deliver(subscribers: &[Arc<Subscriber>], event: &Event<'_>, user_data: &mut UserData) {
    user_data.0.resize_with(subscribers.len(), || None);
    for (subscriber, slot) in
        subscribers.iter().zip(&mut user_data.0).filter(|(subscriber, _)| subscriber.subscription.covers(event))
    {
        (subscriber.callback)(event, slot);
    }
}

impl Engine {
    fn operation(&self, hook: &Hook) -> String {
        let around = || self.function_at(hook.point.addr).map(|(function, _)| function);
        hook.point.function.as_deref().map(String::from).or_else(around).unwrap_or_else(|| hook.point.addr.to_string())
    }

    /// The operations that events of `kind` can have, given the probes so far.
    pub fn operations(&self, kind: Kind) -> Vec<String> {
        let fixed: &[&str] = match kind {
            Kind::Marker => &markers::OPERATIONS,
            Kind::Sample => &["sample"],
            Kind::Image => &["load", "unload"],
            _ => &[],
        };
        let hooks = self.hooks();
        let probed = hooks.iter().filter(|hook| Kind::of(hook) == kind && hook.first.or(hook.second).is_some());
        fixed
            .iter()
            .map(|name| name.to_string())
            .chain(BTreeSet::from_iter(probed.map(|hook| self.operation(hook))))
            .collect()
    }
}

impl Firing<'_> {
    pub(super) fn notify(&self, event: Event<'_>) {
        deliver(&self.subscribers, &event, &mut UserData::default());
    }

    /// `labels` has the name and the source type of each of the row's values.
    pub(super) fn notify_probe<'a>(
        &self,
        hook: &Hook,
        phase: Phase,
        row: &'a Row,
        labels: impl Iterator<Item = (&'a str, Option<&'a str>)>,
        hit: &Hit<'_>,
        user_data: &mut UserData,
    ) {
        let argument = |((name, type_name), (_, value)): ((_, Option<_>), &'a (_, Value))| Argument {
            name,
            type_name: type_name.unwrap_or(value.type_name()),
            value,
        };
        let operation = self.engine.operation(hook);
        let event = Event {
            phase: Some(phase),
            probe: Some(&hook.probe.name),
            id: row.details.iter().find_map(|detail| if let Detail::Id(id) = detail { Some(*id) } else { None }),
            arguments: &Vec::from_iter(labels.zip(&row.values).map(argument)),
            hit: Some(hit),
            ..Event::new(Kind::of(hook), &operation)
        };
        deliver(&self.subscribers, &event, user_data);
    }
}
