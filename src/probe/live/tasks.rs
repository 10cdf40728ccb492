//! Following which task each vCPU runs.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use super::calls::Chain;
use super::{Engine, Firing};
use crate::probe::os::Running;
use crate::recording::Change;
use crate::sync::lock;
use crate::x86::Cpu;

/// A task that ends within a traced call leaves its chain behind.
const MAX_PARKED: usize = 1 << 16;

/// The open calls of the tasks that are on no vCPU.
#[derive(Default)]
pub(super) struct Parked(Mutex<FxHashMap<u64, Chain>>);

impl Engine {
    /// Gives up on the open calls of a task that has ended, since the next one on its stack could seem to return from them.
    pub fn end_task(&self, identity: u64) {
        self.calls.abandon(&self.recorder, |call| call.task == identity);
    }
}

impl Firing<'_> {
    /// Finds out what `cpu` runs.
    pub(super) fn observe(&mut self, cpu: &Cpu) {
        self.switch_to(self.engine.os.running(self.engine, self.index, cpu));
    }

    pub fn switch_to(&mut self, next: Running) {
        if next == self.context.running {
            return;
        }
        let previous = self.context.running.identity;
        if next.identity != previous {
            let mut parked = lock(&self.engine.parked.0);
            let chain = std::mem::replace(&mut self.chain, parked.remove(&next.identity).unwrap_or_default());
            if parked.len() >= MAX_PARKED {
                parked.clear();
                self.engine.recorder.note(format!(
                    "{MAX_PARKED} tasks were waiting within traced calls, so their next calls lack a parent"
                ));
            }
            parked.extend((!chain.is_empty()).then_some((previous, chain)));
        }
        self.engine.recorder.transition(self.index, Change::Switch { task: next.task.clone(), space: next.space });
        self.context.running = next;
    }
}
