//! A kernel that a boot loader has yet to start.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use super::kernel::{Linux, Parts};
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::probe::hit::{Running, Tasks};
use crate::probe::os::{Os, TaskChange};
use crate::symbols::Program;
use crate::vm::Vcpu;
use crate::x86::Cpu;

/// No operating system until the kernel is found, and then [`Linux`].
pub(crate) struct AwaitedLinux {
    parts: Parts,
    linux: OnceLock<Linux>,
    watches_user_space: AtomicBool,
}

impl AwaitedLinux {
    pub fn new(parts: Parts) -> Self {
        Self { parts, linux: OnceLock::new(), watches_user_space: false.into() }
    }
}

impl Tasks for AwaitedLinux {
    fn running(&self, vcpu: u32, cpu: &Cpu) -> Running {
        self.linux.get().map_or_else(|| Running::without_task(cpu), |linux| linux.running(vcpu, cpu))
    }

    fn per_cpu_offset(&self, vcpu: u32, cpu: &Cpu) -> Option<VirtAddr> {
        self.linux.get()?.per_cpu_offset(vcpu, cpu)
    }
}

impl Os for AwaitedLinux {
    fn found(&self, program: &Arc<Program>) -> Result<()> {
        if program.is_linux() && self.linux.get().is_none() {
            let _ = self.linux.set(Linux::attach(program.clone(), self.parts.clone())?);
        }
        if let Some(Err(error)) = self.watches_user_space.load(SeqCst).then(|| self.watch_user_space()) {
            self.parts.images.recorder.note(error.to_string());
        }
        Ok(())
    }

    fn watch_user_space(&self) -> Result<()> {
        self.watches_user_space.store(true, SeqCst);
        self.linux.get().map_or(Ok(()), Linux::watch_user_space)
    }

    fn reached(&self, vcpu: &mut Vcpu<'_>) -> Result<Option<TaskChange>> {
        self.linux.get().map_or(Ok(None), |linux| linux.reached(vcpu))
    }

    fn may_debug(&self) -> Option<bool> {
        self.linux.get()?.may_debug()
    }

    fn probes_user_mode(&self) -> bool {
        self.linux.get().is_some_and(Linux::probes_user_mode)
    }
}
