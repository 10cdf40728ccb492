//! The names of the threads in a branch trace.

use rustc_hash::FxHashMap;

use super::item::Item;
use super::trace::BranchTrace;
use crate::recording::branches::SidebandEvent;
use crate::recording::{Change, Task};

/// Whose stack is meant: a thread's where that is known, else a vCPU's. Each CPU has an idle thread with id 0.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Owner {
    Thread(u32),
    Vcpu(u32),
}

impl Owner {
    pub fn new(vcpu: u32, tid: Option<u32>) -> Self {
        tid.filter(|tid| *tid != 0).map_or(Self::Vcpu(vcpu), Self::Thread)
    }
}

/// Each owner's names, with the times from which they hold.
pub(crate) struct Names<'t>(FxHashMap<Owner, Vec<(u64, &'t str)>>);

impl<'t> Names<'t> {
    /// From a guest's timeline, or from the programs that an imported trace's processes run.
    pub fn new(trace: &'t BranchTrace<'_>) -> Self {
        let switches = trace.recording.timeline().iter().filter_map(|entry| match &entry.change {
            Change::Switch { task: Some(task), .. } => {
                Some((Owner::new(entry.vcpu, Some(task.tid)), entry.time_ns, task.comm.as_str()))
            }
            _ => None,
        });
        let programs = trace.spaces.log.records.iter().filter_map(|record| match &record.event {
            SidebandEvent::Exec { pid, name } => Some((Owner::Thread(*pid), record.time_ns, name.as_str())),
            _ => None,
        });
        let mut names = FxHashMap::<_, Vec<_>>::default();
        for (owner, time_ns, name) in switches.chain(programs) {
            names.entry(owner).or_default().push((time_ns, name));
        }
        Self(names)
    }

    pub fn task_of(&self, item: &Item) -> Option<Task> {
        Some(self.task(item.vcpu, item.thread?, item.time_ns))
    }

    /// A thread without a name of its own has that of its process.
    pub fn task(&self, vcpu: u32, (pid, tid): (u32, u32), time_ns: u64) -> Task {
        let names = [tid, pid].into_iter().find_map(|id| self.0.get(&Owner::new(vcpu, Some(id))));
        let name = names.map(|names| names[names.partition_point(|(since, _)| *since <= time_ns).saturating_sub(1)].1);
        Task { pid, tid, comm: name.unwrap_or("thread").into() }
    }
}
