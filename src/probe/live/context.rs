//! What every record of a vCPU is stamped with: its task, and what the guest has pushed on it by markers.

use std::collections::VecDeque;

use crate::probe::os::Running;
use crate::recording::{Detail, Row};

const MAX_NESTING: usize = 1024;

#[derive(Default)]
pub(super) struct Context {
    pub running: Running,
    pub ranges: Pushed<String>,
    pub correlations: Pushed<u64>,
}

impl Context {
    pub fn is_empty(&self) -> bool {
        self.running.task.is_none() && self.ranges.0.is_empty() && self.correlations.0.is_empty()
    }

    pub fn stamp(&self, row: &mut Row) {
        row.details.extend(self.running.task.clone().map(Detail::Task));
        row.details.extend(self.ranges.0.back().cloned().map(Detail::Range));
        row.details.extend(self.correlations.0.back().copied().map(Detail::Correlation));
    }
}

/// A stack. A guest that never pops loses its outermost entries, not its run.
#[derive(Default)]
pub(super) struct Pushed<T>(VecDeque<T>);

impl<T> Pushed<T> {
    /// Gives the entry that is lost by it.
    pub fn push(&mut self, item: T) -> Option<T> {
        let lost = if self.0.len() == MAX_NESTING { self.0.pop_front() } else { None };
        self.0.push_back(item);
        lost
    }

    pub fn pop(&mut self) -> Option<T> {
        self.0.pop_back()
    }
}
