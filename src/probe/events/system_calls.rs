//! The system calls that have been entered and have yet to return.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::addr::VirtAddr;
use crate::probe::hit::Begun;
use crate::probe::hook::Hook;
use crate::recording::Recorder;
use crate::sync::lock;
use crate::x86::Cpu;

const MAX_OPEN: usize = 1 << 16;

/// What an entry and its return have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Caller {
    /// The identity of one of Linux's tasks.
    Task(u64),
    /// The address to go back to, the stack pointer there, and the page tables.
    Frame(VirtAddr, u64, u64),
}

pub(super) struct OpenCall {
    /// The registers at the `syscall`.
    pub cpu: Cpu,
    pub hooks: Vec<(Arc<Hook>, Option<Begun>)>,
}

impl OpenCall {
    fn give_up(self, recorder: &Recorder) {
        for (hook, begun) in self.hooks {
            let (module, Some(Begun { id, .. })) = (&hook.probe.module, begun) else { continue };
            if module.is_enabled() && !hook.is_spent.load(Relaxed) {
                recorder.never_returned(id)
            } else {
                recorder.tracing_stopped(module.id, id)
            }
        }
    }
}

#[derive(Default)]
pub(super) struct OpenSystemCalls(Mutex<FxHashMap<Caller, OpenCall>>);

impl OpenSystemCalls {
    pub fn enter(&self, caller: Caller, call: OpenCall, recorder: &Recorder) {
        let mut open = lock(&self.0);
        let lost = if open.len() < MAX_OPEN { open.insert(caller, call) } else { Some(call) };
        lost.into_iter().for_each(|call| call.give_up(recorder));
    }

    pub fn leave(&self, caller: Caller) -> Option<OpenCall> {
        lock(&self.0).remove(&caller)
    }

    /// Gives up the calls that `is_lost` says no return will be seen of.
    pub fn abandon(&self, recorder: &Recorder, is_lost: impl Fn(&Hook) -> bool) {
        for call in lock(&self.0).values_mut() {
            let hooks = call.hooks.extract_if(.., |(hook, _)| is_lost(hook)).collect();
            OpenCall { cpu: Cpu::default(), hooks }.give_up(recorder);
        }
    }
}
