//! What decoding needs beside the packets: which code was where and when, and which thread ran.

mod section;
mod spaces;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use self::section::describe;
pub(crate) use self::spaces::{Mapping, Spaces, View};
use crate::error::Result;
use crate::recording::branches::{CodeId, Fact, Section, SidebandEvent, SidebandRecord};

/// A source of sideband records. Pass one to [`BranchTrace::add_sideband`](super::BranchTrace::add_sideband).
pub trait Sideband {
    /// Adds all that the source knows to `log`, in any order.
    fn read(&mut self, log: &mut SidebandLog) -> Result<()>;
}

/// The sideband records of every vCPU, and the code that they map.
#[derive(Debug, Clone, Default)]
pub struct SidebandLog {
    pub(crate) sections: BTreeMap<CodeId, Arc<Section>>,
    pub(crate) records: Vec<SidebandRecord>,
}

impl SidebandLog {
    /// Adds code for [`SidebandEvent::Map`] to name.
    pub fn add_code(&mut self, name: impl Into<String>, bytes: Vec<u8>) -> CodeId {
        self.add_section(Section { name: name.into(), bytes, ..Section::default() })
    }

    pub(crate) fn add_section(&mut self, section: Section) -> CodeId {
        let id = CodeId(self.sections.last_key_value().map_or(0, |(last, _)| last.0.saturating_add(1)));
        self.sections.insert(id, section.into());
        id
    }

    /// Adds an event at a time on the trace's clock. Events at one time keep their order.
    pub fn push(&mut self, time_ns: u64, event: SidebandEvent) {
        self.records.push(SidebandRecord { time_ns, event });
    }

    /// The log as a recording stores it.
    pub(crate) fn facts(&self) -> impl Iterator<Item = Fact> {
        let sections = self.sections.iter().flat_map(|(id, section)| section.facts(*id));
        sections.chain(self.records.iter().cloned().map(Fact::Sideband))
    }
}
