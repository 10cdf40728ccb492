//! What guestflow knows about the guest's operating system. All of it stands behind [`Os`].

mod linux;

use super::live::Engine;
use crate::addr::PhysAddr;
use crate::error::Result;
use crate::image::Protocol;
use crate::recording::Task;
use crate::symbols::Program;
use crate::vm::Vcpu;
use crate::x86::Cpu;

/// What a vCPU is running.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Running {
    pub task: Option<Task>,
    /// Tells tasks apart, also those that share an id; 0 without a task.
    pub identity: u64,
    pub space: PhysAddr,
}

/// The defaults describe a guest with no operating system, whose only context is CR3.
pub(crate) trait Os: Send + Sync {
    /// Places the stops at which it needs [`Self::reached`], before the guest starts.
    fn attach(&self, _: &Engine) -> Result<()> {
        Ok(())
    }

    /// Gets ready for probes in user programs.
    fn watch_user_space(&self, _: &Engine) -> Result<()> {
        Ok(())
    }

    /// The vCPU stands at one of those stops. Returns what it runs next, if that is about to change.
    fn reached(&self, _: &Engine, _: &mut Vcpu<'_>) -> Result<Option<Running>> {
        Ok(None)
    }

    fn running(&self, _: &Engine, _vcpu: u32, cpu: &Cpu) -> Running {
        Running { space: cpu.page_table_root().page(), ..Running::default() }
    }

    /// Whether the guest has given the image's memory at `addr` to other uses.
    fn has_freed(&self, _addr: PhysAddr) -> bool {
        false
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

struct BareMetal;

impl Os for BareMetal {}

pub(crate) fn recognise(program: &Program, vcpus: u32) -> Box<dyn Os> {
    match program.image.protocol {
        Protocol::Linux => Box::new(linux::Linux::new(program, vcpus)),
        _ => Box::new(BareMetal),
    }
}
