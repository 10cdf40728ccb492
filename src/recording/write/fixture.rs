//! Recordings with chosen times and segment boundaries, for tests.

use std::io::Write;

use super::queue::Queue;
use super::registry::Registry;
use super::sink::Sink;
use super::vcpu_queues::Batch;
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::recording::format::catalog::{Field, Item, Module, Site, Totals};
use crate::recording::*;
use crate::report::{Filter, Format};

pub(crate) const EXIT: End = End { reason: EndReason::Exit, code: 0, crash: None };

pub(crate) struct Fixture {
    sink: Sink,
    pub(super) registry: Registry,
    batch: Batch,
    module: ModuleId,
}

pub(crate) fn place(addr: u64, function: &str) -> Place {
    let (symbol, function) = (function.into(), function.into());
    Place { addr: VirtAddr(addr), symbol, function, file: None, line: None, inlined: Vec::new() }
}

pub(crate) fn probe_info(module: ModuleId, name: &str) -> ProbeInfo {
    ProbeInfo { module, name: name.into(), when: "before".into(), mechanism: "trap".into() }
}

pub(crate) fn open(bytes: &[u8]) -> Result<Recording> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    Recording::read(file, bytes.len() as u64, None, false)
}

pub(crate) fn export(recording: &Recording, filter: &Filter, format: Format) -> Vec<u8> {
    let mut bytes = Vec::new();
    recording.export_to(filter, format, &mut bytes).unwrap();
    bytes
}

pub(crate) fn json_lines(recording: &Recording, filter: &Filter) -> Vec<String> {
    String::from_utf8(export(recording, filter, Format::Jsonl)).unwrap().lines().map(Into::into).collect()
}

pub(crate) fn seqs(recording: &Recording, filter: &Filter) -> Vec<u64> {
    recording.records(filter).unwrap().map(|record| record.unwrap().seq()).collect()
}

/// Hits, recorded, filtered, evicted and dropped.
pub(crate) fn account(recording: &Recording, probe: &str) -> [u64; 5] {
    let account = recording.account(probe).unwrap();
    [account.hits, account.recorded, account.filtered, account.evicted, account.dropped]
}

impl Fixture {
    pub fn new(header: Header) -> Self {
        let mut registry = Registry::default();
        let module = registry.module(Module { name: "trace".into(), max_records: None });
        Self { sink: Sink::create(None, header).unwrap(), registry, batch: Batch::default(), module }
    }

    /// Starts a module, which the probes after it belong to.
    pub fn module(&mut self, name: &str, max_records: Option<u64>) -> ModuleId {
        self.module = self.registry.module(Module { name: name.into(), max_records });
        self.module
    }

    pub fn probe(&mut self, name: &str) -> ProbeId {
        self.registry.probe(probe_info(self.module, name))
    }

    pub fn field(&mut self, name: &str) -> FieldId {
        self.registry.field(Field { name: name.into(), type_name: None })
    }

    pub fn place(&mut self, addr: u64, function: &str) -> Option<PlaceId> {
        Some(self.registry.place(place(addr, function)))
    }

    pub fn described(&mut self, place: Place) -> Option<PlaceId> {
        Some(self.registry.place(place))
    }

    pub fn stack(&mut self, frames: &[(VirtAddr, Option<PlaceId>)]) -> Detail {
        Detail::Stack(self.registry.stack(frames).unwrap())
    }

    pub fn mangled(&mut self, name: &str, addr: u64) {
        self.registry.pending.push(Item::Mangled(vec![(name.into(), VirtAddr(addr))]));
    }

    /// An empty row of a new site at the start of a function of 16 bytes.
    pub fn site(&mut self, probe: ProbeId, addr: u64, function: &str, phase: Phase) -> Row {
        let (place, addr) = (self.place(addr, function), VirtAddr(addr));
        let site = self.registry.site(Site { probe, addr, place, phase });
        self.registry.armed(site);
        self.registry.pending.push(Item::Symbols(vec![(function.into(), addr, 16)]));
        Row::new(0, site, addr, place)
    }

    pub fn row(&mut self, time_ns: u64, row: Row) {
        self.batch.queues.resize_with(1, Queue::default);
        self.batch.queues[0].push(time_ns, &mut { row });
    }

    pub fn counted(&mut self, site: SiteId, counted: u64) {
        self.batch.tallies.push((site, Totals { counted, ..Totals::default() }));
    }

    pub fn graph(&mut self, graph: FunctionGraph) {
        self.registry.pending.push(Item::Graph(graph));
    }

    pub fn never_returned(&mut self, id: u64) {
        self.registry.pending.push(Item::NeverReturned(id));
    }

    /// Stops the present module, within the calls `open`.
    pub fn stop(&mut self, cause: StopCause, open: &[u64]) {
        self.registry.pending.push(Item::Stopped(self.module, cause));
        self.registry.pending.extend(open.iter().map(|id| Item::TracingStopped(self.module, *id)));
    }

    pub fn clear(&mut self, module: ModuleId) {
        self.end_segment();
        self.sink.clear(module).unwrap();
    }

    pub fn end_segment(&mut self) {
        self.sink
            .write(std::mem::take(&mut self.registry.pending), &mut std::mem::take(&mut self.batch), true)
            .unwrap();
    }

    /// The file as it would be if the process were killed now.
    pub fn bytes(&mut self) -> Vec<u8> {
        self.end_segment();
        let mut bytes = vec![0; self.sink.writer.length as usize];
        std::os::unix::fs::FileExt::read_exact_at(&self.sink.writer.out, &mut bytes, 0).unwrap();
        bytes
    }

    pub fn close(mut self, end: End) -> Vec<u8> {
        self.end_segment();
        self.sink.close(end).unwrap();
        self.bytes()
    }

    pub fn finish(self) -> Recording {
        open(&self.close(EXIT)).unwrap()
    }
}
