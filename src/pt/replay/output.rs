//! The recording that a replay writes, and the vCPU, thread and time that its next row belongs to.

use rustc_hash::FxHashMap;

use super::clocks::GuestClocks;
use crate::error::Result;
use crate::pt::decoder::Decoder;
use crate::pt::tasks::{Names, Owner};
use crate::recording::branches::{Fact, SidebandEvent, SidebandRecord};
use crate::recording::{Composer, Detail, Row};

pub(super) struct Output<'t> {
    pub composer: Composer,
    names: Names<'t>,
    clocks: GuestClocks<'t>,
    pub vcpu: u32,
    pub time_ns: u64,
    /// The process and thread of the present step, and of each vCPU's last row.
    thread: Option<(u32, u32)>,
    threads: FxHashMap<u32, (u32, u32)>,
    pub calls: u64,
}

impl<'t> Output<'t> {
    pub fn new(composer: Composer, names: Names<'t>, clocks: GuestClocks<'t>) -> Self {
        Self { composer, names, clocks, vcpu: 0, time_ns: 0, thread: None, threads: FxHashMap::default(), calls: 0 }
    }

    pub fn row(&mut self, mut row: Row) -> Result<()> {
        let Self { vcpu, time_ns, .. } = *self;
        if let Some(thread @ (pid, tid)) = self.thread {
            if self.threads.insert(vcpu, thread) != Some(thread) {
                let event = SidebandEvent::Switch { vcpu, pid, tid };
                self.composer.fact(Fact::Sideband(SidebandRecord { time_ns, event }))?;
            }
            row.details.push(Detail::Task(self.names.task(vcpu, thread, time_ns)));
        }
        self.composer.row(time_ns, Row { vcpu, ..row })
    }

    /// The present vCPU, and how much time its guest has had.
    pub fn guest_time(&self) -> Option<(u32, u64)> {
        Some((self.vcpu, self.clocks.at(self.vcpu, self.time_ns)?))
    }

    /// Makes the thread of `decoder`'s last step the one that rows belong to.
    pub fn switch_thread(&mut self, decoder: &Decoder<'_>) -> Owner {
        self.thread = decoder.thread();
        Owner::new(self.vcpu, self.thread.map(|(_, tid)| tid))
    }
}
