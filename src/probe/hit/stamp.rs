//! What every record of a vCPU is stamped with: its task, and what the guest has pushed on it by markers.

use std::collections::VecDeque;

use crate::addr::{PhysAddr, VirtAddr};
use crate::recording::{Detail, Row, Task};
use crate::x86::Cpu;

const MAX_NESTING: usize = 1024;

/// What a vCPU is running.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Running {
    pub task: Option<Task>,
    /// Tells tasks apart, also those that share an id; 0 without a task.
    pub identity: u64,
    pub space: PhysAddr,
}

impl Running {
    /// For a guest of which only CR3 is known.
    pub fn without_task(cpu: &Cpu) -> Self {
        Self { space: cpu.page_table_root().page(), ..Self::default() }
    }
}

pub(crate) trait Tasks {
    fn running(&self, _vcpu: u32, cpu: &Cpu) -> Running {
        Running::without_task(cpu)
    }

    /// What the kernel adds to the address of a per-CPU variable on this vCPU.
    fn per_cpu_offset(&self, _vcpu: u32, _: &Cpu) -> Option<VirtAddr> {
        None
    }
}

#[derive(Default)]
pub(crate) struct Stamp {
    pub running: Running,
    pub ranges: BoundedStack<String>,
    pub correlations: BoundedStack<u64>,
}

impl Stamp {
    pub fn apply(&self, row: &mut Row) {
        row.details.extend(self.running.task.clone().map(Detail::Task));
        row.details.extend(self.ranges.0.back().cloned().map(Detail::Range));
        row.details.extend(self.correlations.0.back().copied().map(Detail::Correlation));
    }
}

/// A guest that never pops loses its outermost entries, not its run.
#[derive(Default)]
pub(crate) struct BoundedStack<T>(VecDeque<T>);

impl<T> BoundedStack<T> {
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
