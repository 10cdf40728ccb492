//! Recordings with chosen times and segment boundaries, for tests.

use std::io::Write;

use super::pending::Batch;
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::recording::format::catalog::{Field, Item, Module, Totals};
use crate::recording::*;
use crate::report::{Filter, Format};

pub(crate) const EXIT: End = End { reason: EndReason::Exit, code: 0, crash: None };

pub(crate) struct Fixture {
    composer: Composer,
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
    Recording::read(file, bytes.len() as u64, None, false, &|_| true)
}

pub(crate) fn export(recording: &Recording, filter: &Filter, format: Format) -> Vec<u8> {
    let mut bytes = Vec::new();
    recording.export_to(filter, format, &mut bytes).unwrap();
    bytes
}

/// The export of all records, as text.
pub(crate) fn text(recording: &Recording, format: Format) -> String {
    String::from_utf8_lossy(&export(recording, &Filter::new(), format)).into()
}

/// A recording of the records that pass `filter`.
pub(crate) fn copy(recording: &Recording, filter: &Filter) -> Recording {
    open(&export(recording, filter, Format::Gflow)).unwrap()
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
        let mut composer = Composer::new(header).unwrap();
        let module = composer.registry.module(Module { name: "trace".into(), max_records: None });
        Self { composer, module }
    }

    /// Starts a module, which the probes after it belong to.
    pub fn module(&mut self, name: &str, max_records: Option<u64>) -> ModuleId {
        self.module = self.composer.registry.module(Module { name: name.into(), max_records });
        self.module
    }

    pub fn probe(&mut self, name: &str) -> ProbeId {
        self.composer.registry.probe(probe_info(self.module, name))
    }

    pub fn blocks_probe(&mut self, name: &str) -> ProbeId {
        self.composer.registry.probe(ProbeInfo { when: "blocks".into(), ..probe_info(self.module, name) })
    }

    pub fn field(&mut self, name: &str) -> FieldId {
        self.composer.registry.field(Field { name: name.into(), type_name: None }, None)
    }

    pub fn typed_field(&mut self, name: &str, layout: crate::fields::TypeLayout) -> FieldId {
        self.composer.registry.field(Field { name: name.into(), type_name: None }, Some(layout.into()))
    }

    pub fn place(&mut self, place: Place) -> Option<PlaceId> {
        Some(self.composer.place(place))
    }

    pub fn stack(&mut self, frames: &[(VirtAddr, Option<PlaceId>)]) -> Detail {
        Detail::Stack(self.composer.registry.stack(frames).unwrap())
    }

    pub fn mangled(&mut self, name: &str, addr: u64) {
        self.composer.registry.pending.push(Item::Mangled(vec![(name.into(), VirtAddr(addr))]));
    }

    /// An empty row of a new site at the start of a function of 16 bytes.
    pub fn site(&mut self, probe: ProbeId, addr: u64, function: &str, phase: Phase) -> Row {
        let place = self.place(place(addr, function));
        self.composer.symbol(function, VirtAddr(addr), 16);
        self.composer.site(probe, VirtAddr(addr), place, phase)
    }

    pub fn row(&mut self, time_ns: u64, row: Row) {
        self.composer.row(time_ns, row).unwrap();
    }

    pub fn counted(&mut self, site: SiteId, counted: u64) {
        let mut batch = Batch::default();
        batch.tallies.push((site, Totals { counted, ..Totals::default() }));
        self.composer.sink.write(Vec::new(), &batch, false).unwrap();
    }

    pub fn graph(&mut self, graph: FunctionGraph) {
        self.composer.graph(graph);
    }

    pub fn never_returned(&mut self, id: u64) {
        self.composer.never_returned(id);
    }

    /// Stops the present module, within the calls `open`.
    pub fn stop(&mut self, cause: StopCause, open: &[u64]) {
        self.composer.registry.pending.push(Item::Stopped(self.module, cause));
        self.composer.registry.pending.extend(open.iter().map(|id| Item::TracingStopped(self.module, *id)));
    }

    pub fn clear(&mut self, module: ModuleId) {
        self.end_segment();
        self.composer.sink.clear(module).unwrap();
    }

    pub fn end_segment(&mut self) {
        self.composer.write(true).unwrap();
    }

    /// The file as it would be if the process were killed now.
    pub fn bytes(&mut self) -> Vec<u8> {
        self.end_segment();
        let mut bytes = vec![0; self.composer.sink.writer.length as usize];
        std::os::unix::fs::FileExt::read_exact_at(&self.composer.sink.writer.out, &mut bytes, 0).unwrap();
        bytes
    }

    pub fn close(mut self, end: End) -> Vec<u8> {
        self.end_segment();
        self.composer.sink.close(end).unwrap();
        self.bytes()
    }

    pub fn finish(self) -> Recording {
        open(&self.close(EXIT)).unwrap()
    }
}
