//! The task or vCPU that a record belongs to. Calls nest only within one of these.

use crate::recording::{Record, Task};

/// A task where the guest has them, else a vCPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Owner {
    Vcpu(u32),
    Task { pid: u32, tid: u32 },
}

impl Owner {
    pub fn of(record: &Record) -> Self {
        Self::new(record.vcpu(), record.task())
    }

    pub fn new(vcpu: u32, task: Option<&Task>) -> Self {
        // The idle tasks all have the id 0, and each stays on its vCPU.
        task.filter(|task| task.tid != 0).map_or(Self::Vcpu(vcpu), |task| Self::Task { pid: task.pid, tid: task.tid })
    }

    /// What to call the owner of `record`.
    pub fn name(record: &Record) -> String {
        match (Self::of(record), record.task()) {
            (Self::Task { .. }, Some(task)) => task.to_string(),
            _ => format!("vCPU {}", record.vcpu()),
        }
    }
}
