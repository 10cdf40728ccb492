//! Telling the recording and a program's subscribers of what is not a record.

mod subscribers;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

pub use self::subscribers::{Event, Kind, Subscription};
pub(crate) use self::subscribers::{SubscriberList, Subscribers, UserData};
use super::places::Places;
use crate::addr::VirtAddr;
use crate::recording::{Change, ImageInfo, Recorder};
use crate::sync::lock;

/// Warnings that a guest may give cause for any number of times.
pub(crate) struct Warnings {
    recorder: Arc<Recorder>,
    places: Arc<Places>,
    given: Mutex<BTreeSet<&'static str>>,
}

impl Warnings {
    pub fn new(recorder: Arc<Recorder>, places: Arc<Places>) -> Self {
        Self { recorder, places, given: Mutex::default() }
    }

    /// Puts `warning` in the recording, the first time that it is due.
    pub fn once(&self, warning: &'static str, addr: VirtAddr) {
        if lock(&self.given).insert(warning) {
            let place = self.places.label(addr).unwrap_or_else(|| addr.to_string());
            self.recorder.note(format!("{warning} (first at {place})"));
        }
    }
}

/// Tells the recording and the subscribers when code is loaded or unloaded.
#[derive(Clone)]
pub(crate) struct Images {
    pub recorder: Arc<Recorder>,
    pub subscribers: Arc<Subscribers>,
}

impl Images {
    pub const OPERATIONS: &[&str] = &["load", "unload"];

    pub fn loaded(&self, vcpu: u32, image: &ImageInfo) {
        self.announce(vcpu, Change::Load(image.clone()), "load", image);
    }

    pub fn unloaded(&self, vcpu: u32, image: &ImageInfo) {
        self.announce(vcpu, Change::Unload(image.clone()), "unload", image);
    }

    fn announce(&self, vcpu: u32, change: Change, operation: &str, image: &ImageInfo) {
        self.recorder.transition(vcpu, change);
        self.subscribers
            .list()
            .notify(Event { image: Some(image), ..Event::new(Kind::Image, operation, self.recorder.now()) });
    }
}
