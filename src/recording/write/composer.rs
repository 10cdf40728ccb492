//! Writing a recording that no guest makes: an import, or the records that a branch trace implies.

use std::{io, mem};

use super::pending::Batch;
use super::registry::Registry;
use super::sink::Sink;
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::files;
use crate::recording::format::branches::{ChunkHead, Fact};
use crate::recording::format::catalog::{Item, Module, Site};
use crate::recording::format::model::*;
use crate::recording::format::row::Row;
use crate::recording::read::Recording;

/// A temporary recording under way.
pub(crate) struct Composer {
    pub(super) sink: Sink,
    pub(super) registry: Registry,
}

impl Composer {
    pub fn new(header: Header) -> Result<Self> {
        Ok(Self { sink: Sink::create(None, header)?, registry: Registry::default() })
    }

    /// Adds a probe in a module of its own, both called `name`.
    pub fn probe(&mut self, name: &str, when: &str, mechanism: &str) -> ProbeId {
        let module = self.registry.module(Module { name: name.into(), max_records: None });
        self.registry.probe(ProbeInfo { module, name: name.into(), when: when.into(), mechanism: mechanism.into() })
    }

    pub fn place(&mut self, place: Place) -> PlaceId {
        self.registry.place(place)
    }

    /// Adds an armed site, and gives an empty row of it.
    pub fn site(&mut self, probe: ProbeId, addr: VirtAddr, place: Option<PlaceId>, phase: Phase) -> Row {
        let site = self.registry.site(Site { probe, addr, place, phase });
        self.registry.armed(site);
        Row::new(0, site, addr, place)
    }

    pub fn symbol(&mut self, name: &str, addr: VirtAddr, size: u64) {
        self.registry.pending.push(Item::Symbols(vec![(name.into(), addr, size)]));
    }

    pub fn graph(&mut self, graph: FunctionGraph) {
        self.registry.pending.push(Item::Graph(graph));
    }

    pub fn never_returned(&mut self, id: u64) {
        self.registry.pending.push(Item::NeverReturned(id));
    }

    pub fn note(&mut self, note: String) {
        self.registry.note(note);
    }

    pub fn fact(&mut self, fact: Fact) -> Result<()> {
        explained(self.sink.item(Item::Branches(fact)))
    }

    pub fn chunk(&mut self, head: ChunkHead, bytes: &[u8]) -> Result<()> {
        explained(self.sink.writer.chunk(head, bytes))
    }

    /// Rows must come in order of time.
    pub fn row(&mut self, time_ns: u64, mut row: Row) -> Result<()> {
        self.write(false)?;
        row.limit_size();
        explained(self.sink.row(time_ns, row))
    }

    pub(super) fn write(&mut self, flush: bool) -> Result<()> {
        explained(self.sink.write(mem::take(&mut self.registry.pending), &Batch::default(), flush))
    }

    pub fn finish(mut self, end: Option<End>) -> Result<Recording> {
        self.write(true)?;
        explained(self.sink.close(end.unwrap_or(End { reason: EndReason::Stopped, code: 0, crash: None })))?;
        self.sink.read()
    }
}

fn explained(written: io::Result<()>) -> Result<()> {
    written.map_err(|cause| files::failed_write(&files::temporary_name(), &cause).into())
}
