//! The calls that a reader is within, in bounded memory.

use std::collections::BTreeMap;

use crate::recording::Recording;

/// More than the recorder follows at once.
pub(super) const MAX_OPEN: usize = 1 << 20;

/// Something for each open call, by id.
///
/// A guest can make any number of calls that never return. They are kept apart, so that they crowd out no others.
pub(super) struct OpenCalls<T> {
    returning: BTreeMap<u64, T>,
    staying: BTreeMap<u64, T>,
}

impl<T> Default for OpenCalls<T> {
    fn default() -> Self {
        Self { returning: BTreeMap::new(), staying: BTreeMap::new() }
    }
}

impl<T> OpenCalls<T> {
    pub fn get(&self, id: u64) -> Option<&T> {
        self.returning.get(&id).or_else(|| self.staying.get(&id))
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut T> {
        self.returning.get_mut(&id).or_else(|| self.staying.get_mut(&id))
    }

    pub fn remove(&mut self, id: u64) -> Option<T> {
        self.returning.remove(&id).or_else(|| self.staying.remove(&id))
    }

    /// Adds a call that is not there. Past the limit, the oldest of its kind is forgotten, and `recording` says so.
    pub fn insert(&mut self, id: u64, call: T, stays_open: bool, recording: &Recording) {
        let calls = if stays_open { &mut self.staying } else { &mut self.returning };
        calls.insert(id, call);
        if calls.len() > MAX_OPEN {
            calls.pop_first();
            recording.add_caveat(if stays_open {
                "more than 1,048,576 calls never returned, so later calls within the oldest are shown outside them"
            } else {
                "more than 1,048,576 calls were open at once, so the oldest may count twice and have a wrong self time"
            });
        }
    }
}
