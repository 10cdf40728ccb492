//! Which task a vCPU runs.

use std::sync::Mutex;

use iced_x86::Register;

use super::stopped::Stopped;
use crate::addr::{PAGE_SIZE, VirtAddr};
use crate::probe::hit::Running;
use crate::recording::Task;
use crate::symbols::Program;
use crate::sync::lock;
use crate::x86::Cpu;

const COMM_LENGTH: usize = 16;

pub(super) struct TaskReader {
    /// The offset of the pointer to the current task in the per-CPU area.
    current: u64,
    // Offsets in `task_struct`.
    tgid: u64,
    pid: u64,
    comm: u64,
    vcpus: Vec<Mutex<Seen>>,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    /// The per-CPU area, since GS is the user's outside the kernel.
    area: Option<VirtAddr>,
    /// The tasks of the last switch. The kernel goes on calling the first current for a moment.
    switch: Option<(VirtAddr, VirtAddr)>,
}

impl Seen {
    fn area(&mut self, cpu: &Cpu) -> Option<VirtAddr> {
        let gs = cpu.segment(Register::GS).base;
        if cpu.ring() == 0 && gs >> 63 == 1 {
            self.area = Some(VirtAddr(gs));
        }
        self.area
    }
}

impl TaskReader {
    pub fn new(kernel: &Program, vcpus: u32) -> Option<Self> {
        let member = |name| kernel.member_offset("task_struct", name);
        let current = kernel.current_task_pointer()?.0;
        let vcpus = (0..vcpus).map(|_| Mutex::default()).collect();
        Some(Self { current, tgid: member("tgid")?, pid: member("pid")?, comm: member("comm")?, vcpus })
    }

    pub fn per_cpu_offset(&self, vcpu: u32, cpu: &Cpu) -> Option<VirtAddr> {
        lock(&self.vcpus[vcpu as usize]).area(cpu)
    }

    pub fn current(&self, at: Stopped<'_>) -> Option<Running> {
        let mut seen = lock(&self.vcpus[at.vcpu as usize]);
        let pointer = seen.area(at.cpu)? + self.current;
        let through = |at: Stopped<'_>| {
            let current = at.pointer(pointer)?;
            self.describe(at, seen.switch.filter(|(from, _)| *from == current).map_or(current, |(_, to)| to))
        };
        // With page-table isolation, the tables that map the kernel lie a page below the user's.
        through(at).or_else(|| through(Stopped { cpu: &Cpu { cr3: at.cpu.cr3 & !PAGE_SIZE, ..at.cpu.clone() }, ..at }))
    }

    /// At the entry of `__switch_to`.
    pub fn switch(&self, at: Stopped<'_>) -> Option<Running> {
        lock(&self.vcpus[at.vcpu as usize]).switch = Some((at.argument(0), at.argument(1)));
        self.describe(at, at.argument(1))
    }

    fn describe(&self, at: Stopped<'_>, task: VirtAddr) -> Option<Running> {
        let id = |offset| at.number(task + offset, 4).map(|id| id as u32);
        let (pid, tid) = (id(self.tgid)?, id(self.pid)?);
        // A later task may get the same memory.
        let identity = task.0 ^ u64::from(tid) << 42;
        let comm = at.text(task + self.comm, COMM_LENGTH);
        Some(Running { task: Some(Task { pid, tid, comm }), identity, space: at.cpu.page_table_root().page() })
    }
}
