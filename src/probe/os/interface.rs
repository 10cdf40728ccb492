//! What the rest asks of an operating system.

use std::sync::Arc;

use crate::error::Result;
use crate::probe::hit::{Running, Tasks};
use crate::symbols::Program;
use crate::vm::Vcpu;

pub(crate) enum TaskChange {
    /// The vCPU runs this once the present instruction has completed.
    Switch(Running),
    /// The task with this identity has ended.
    Exit(u64),
}

/// The defaults describe a guest that has none.
pub(crate) trait Os: Tasks + Send + Sync {
    /// The guest is about to run a program that it has loaded by itself.
    fn found(&self, _: &Arc<Program>) -> Result<()> {
        Ok(())
    }

    /// Gets ready for probes in user programs.
    fn watch_user_space(&self) -> Result<()> {
        Ok(())
    }

    /// The vCPU stands at one of the stops that this has asked for.
    fn reached(&self, _: &mut Vcpu<'_>) -> Result<Option<TaskChange>> {
        Ok(None)
    }

    /// Whether the guest may have switched on debug registers by now, if that is known.
    fn may_debug(&self) -> Option<bool> {
        None
    }

    /// Whether patches may be met in ring 3.
    fn probes_user_mode(&self) -> bool {
        true
    }
}

pub(crate) struct BareMetal;

impl Tasks for BareMetal {}

impl Os for BareMetal {}
