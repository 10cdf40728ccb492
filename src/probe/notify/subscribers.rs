//! Callbacks that a program registers by kind and operation, apart from any one probe.

use std::any::Any;
use std::sync::{Arc, Mutex};

use wildmatch::WildMatch;

use crate::config::{Hit, Probe, Subject, When};
use crate::recording::{Argument, ImageInfo, Phase};
use crate::sync::lock;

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
    /// Hits of watchpoints. The operations are `write` and `read`.
    Watch,
    /// Hits of event probes. The operation is the event, such as `io` or `tracepoint:sched_switch`.
    Event,
}

impl Kind {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::Call,
        Self::Instruction,
        Self::Block,
        Self::Marker,
        Self::Sample,
        Self::Image,
        Self::Watch,
        Self::Event,
    ];

    /// The kind's name, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Call => "call",
            Self::Instruction => "instruction",
            Self::Block => "block",
            Self::Marker => "marker",
            Self::Sample => "sample",
            Self::Image => "image",
            Self::Watch => "watch",
            Self::Event => "event",
        }
    }

    /// Of the events of a probe.
    pub(crate) fn of(probe: &Probe) -> Self {
        match probe.when {
            _ if probe.subject == Subject::Memory => Self::Watch,
            _ if probe.subject == Subject::Event => Self::Event,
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

    fn covers(&self, kind: Kind, operation: &str) -> bool {
        self.kinds.contains(&kind)
            && (self.operations.is_empty() || self.operations.iter().any(|glob| glob.matches(operation)))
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
    /// Nanoseconds since the guest started: the time of its record, if it has one.
    pub time_ns: u64,
    /// For a return: the time since its entry.
    pub duration_ns: Option<u64>,
    /// That without what guestflow and its subscribers took.
    pub net_ns: Option<u64>,
    /// For a call's entry or return: how many traced calls are open around it.
    pub depth: Option<u32>,
    /// The record's values.
    pub arguments: &'a [Argument<'a>],
    /// The registers and memory of the vCPU, if one is stopped for the event.
    pub hit: Option<&'a Hit<'a>>,
    /// For an image event: the image.
    pub image: Option<&'a ImageInfo>,
}

impl<'a> Event<'a> {
    pub(crate) fn new(kind: Kind, operation: &'a str, time_ns: u64) -> Self {
        let (phase, probe, id, duration_ns, net_ns, depth, arguments, hit, image) = Default::default();
        Self { kind, operation, phase, probe, id, time_ns, duration_ns, net_ns, depth, arguments, hit, image }
    }
}

type Slot = Option<Box<dyn Any + Send>>;
type Callback = Box<dyn Fn(&Event<'_>, &mut Slot) + Send + Sync>;

/// Each subscriber's slot for one pair of records.
#[derive(Default)]
pub(crate) struct UserData(Vec<Slot>);

struct Subscriber {
    subscription: Subscription,
    callback: Callback,
}

#[derive(Default)]
pub(crate) struct Subscribers(Mutex<SubscriberList>);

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
        lock(&self.0).0.push(Arc::new(Subscriber { subscription, callback }));
    }

    pub fn list(&self) -> SubscriberList {
        lock(&self.0).clone()
    }
}

/// The subscribers as of one moment.
#[derive(Clone, Default)]
pub(crate) struct SubscriberList(Vec<Arc<Subscriber>>);

impl SubscriberList {
    pub fn want_any(&self, kind: Kind) -> bool {
        self.0.iter().any(|subscriber| subscriber.subscription.kinds.contains(&kind))
    }

    pub fn want(&self, kind: Kind, operation: &str) -> bool {
        self.0.iter().any(|subscriber| subscriber.subscription.covers(kind, operation))
    }

    pub fn notify(&self, event: Event<'_>) {
        self.notify_of_pair(event, &mut UserData::default());
    }

    /// `user_data` goes from the first event of a pair to the second.
    pub fn notify_of_pair(&self, event: Event<'_>, user_data: &mut UserData) {
        user_data.0.resize_with(self.0.len(), || None);
        for (subscriber, slot) in self.0.iter().zip(&mut user_data.0) {
            if subscriber.subscription.covers(event.kind, event.operation) {
                (subscriber.callback)(&event, slot);
            }
        }
    }
}
