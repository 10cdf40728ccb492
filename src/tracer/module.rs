//! Switching a module.

use std::sync::Arc;

use crate::error::Result;
use crate::probe::live::{Engine, LiveModule};
use crate::recording::Recording;

/// A module of a [`Tracer`](crate::Tracer). Any thread may use it at any time, a probe's callback included.
#[derive(Clone)]
pub struct ModuleHandle {
    engine: Arc<Engine>,
    module: Arc<LiveModule>,
}

impl ModuleHandle {
    pub(super) fn new(engine: &Arc<Engine>, module: Arc<LiveModule>) -> Self {
        Self { engine: engine.clone(), module }
    }

    /// The module's name.
    pub fn name(&self) -> &str {
        &self.module.name
    }

    /// Whether its probes fire.
    pub fn is_enabled(&self) -> bool {
        self.module.is_enabled()
    }

    /// Arms all its sites, or none if that fails. `max_hits` counts afresh.
    pub fn enable(&self) -> Result<()> {
        self.engine.enable(&self.module)
    }

    /// Disarms its sites. Calls that it has open are marked as never returned.
    pub fn disable(&self) -> Result<()> {
        self.engine.disable(&self.module, || true)
    }

    /// Discards its records so far. They count as evicted.
    pub fn clear(&self) {
        self.engine.collect_logs();
        self.engine.recorder.clear(self.module.id);
    }

    /// Its records so far, as a recording of their own.
    pub fn snapshot(&self) -> Result<Recording> {
        self.engine.collect_logs();
        self.engine.recorder.snapshot()?.of_module(self.name())
    }
}
