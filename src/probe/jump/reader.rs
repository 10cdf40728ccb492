//! Reading a vCPU's log back, on that vCPU's thread and between two runs.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::entries::{Entries, Passage};
use super::intact::{Found, Intact};
use super::region::{BUSY, CURSOR, SLACK, StubRegion};
use super::stubs::Stubs;
use crate::addr::PhysAddr;
use crate::probe::hit::HitHandler;
use crate::probe::plan::Environment;
use crate::recording::VcpuRows;
use crate::units;
use crate::vm::{Clock, Reading, Vcpu};
use crate::x86::{Bitness, Memory};

pub(crate) struct LogReader<'a> {
    stubs: &'a Stubs,
    clock: &'a Clock,
    vcpu: u32,
    /// How many bytes of entries have been handled.
    handled: u64,
    /// When the vCPU entered the guest, if it has since the log was read.
    entered_ns: Option<u64>,
    /// The probed pages, as this vCPU last told the stubs of them.
    probed: Option<Range<PhysAddr>>,
    /// The size in words of each kind of entry.
    sizes: Vec<u16>,
    buffer: Vec<u8>,
    entries: Entries,
}

impl<'a> LogReader<'a> {
    pub fn new(stubs: &'a Stubs, clock: &'a Clock, vcpu: u32) -> Self {
        let (handled, entered_ns, probed, sizes, buffer, entries) = Default::default();
        Self { stubs, clock, vcpu, handled, entered_ns, probed, sizes, buffer, entries }
    }

    /// The vCPU is about to run, so later records of other vCPUs have to wait for what it logs. All sites lie within `probed`.
    pub fn expect_entries(&mut self, probed: Range<PhysAddr>) {
        if !self.stubs.are_in_use() {
            return;
        } else if self.probed.as_ref() != Some(&probed) {
            self.stubs.set_probed(self.probed.insert(probed));
        }
        self.entered_ns.get_or_insert_with(|| self.stubs.recorder.expect_rows(self.vcpu));
    }

    /// Handles the hits that have been logged since the last call, and tells `trace` of the stops of the branch trace.
    pub fn read(&mut self, hits: &mut HitHandler<'_>, vcpu: &Vcpu<'_>, trace: &mut dyn FnMut(Passage<'_>)) {
        let (stubs, Some(region)) = (self.stubs, self.stubs.region.get()) else { return };
        let (stated, capacity) = (Some(self.cursor(region).wrapping_add(region.room())), region.room() + SLACK);
        // Without the cursor, the entries end where the zeros begin, which counts as damage.
        let length =
            stated.filter(|it| (self.handled..capacity).contains(it) && it.is_multiple_of(8)).unwrap_or(capacity);
        if length > self.handled {
            self.buffer.resize((length - self.handled) as usize, 0);
            stubs.ram.read(region.log_of(self.vcpu) + region.first_entry() + self.handled, &mut self.buffer);
            self.learn_kinds();
            self.handle_entries(hits, region, vcpu, trace);
        }
        self.handled = length;
        if !region.code.contains(&vcpu.cpu.pc()) {
            self.empty();
        }
        if self.entered_ns.take().is_some() {
            stubs.recorder.expect_no_rows(self.vcpu);
        }
    }

    fn learn_kinds(&mut self) {
        for kind in self.stubs.kinds_from(self.sizes.len()) {
            self.sizes.push((kind.size() / 8) as u16);
            self.entries.add_kind(self.vcpu, kind);
        }
    }

    /// The clock by which the entries were stamped. That is the host's, unless they show otherwise.
    fn read_clock(&self, mut log: Intact<'_>, vcpu: &Vcpu<'_>) -> Reading {
        let read = || self.clock.read(|| self.stubs.recorder.now());
        let first = log.find_map(|found| if let Found::Entry(_, words) = found { Some(words.start) } else { None });
        let reading = read();
        let Some(first) = first else { return reading };
        let [first, last] = [first, log.last_start().unwrap_or(first)].map(|at| u64::from_le_bytes(log.words[at]));
        if reading.spans(self.entered_ns.unwrap_or(0), first, last) {
            return reading;
        }
        vcpu.tsc_offset().map_or(reading, |offset| read().shifted(offset))
    }

    fn handle_entries(
        &mut self,
        hits: &mut HitHandler<'_>,
        region: &StubRegion,
        vcpu: &Vcpu<'_>,
        trace: &mut dyn FnMut(Passage<'_>),
    ) {
        let mut log = Intact::new(self.buffer.as_chunks().0, &self.sizes);
        let (reading, entries, mut gap) = (self.read_clock(log, vcpu), &mut self.entries, None);
        entries.time_ns = self.entered_ns.unwrap_or(reading.ns);
        entries.cpu.clone_from(&region.template);
        if matches!(region.environment, Environment::OwnTables(_)) {
            // The tables of the first hit may be long gone.
            entries.cpu.cr3 = vcpu.cpu.cr3;
        }
        // A switch of tasks is a trap, so one task has made all the hits between two exits.
        hits.observe(&vcpu.cpu, &[]);
        entries.shortcuts.begin(hits);
        let time_at = |start: usize| reading.time_of(u64::from_le_bytes(log.words[start]));
        let times =
            log.filter_map(|found| if let Found::Entry(_, words) = found { Some(time_at(words.start)) } else { None });
        let ends = [0, log.last_start().unwrap_or(0)].map(time_at);
        hits.overhead.begin_log(times, ends, |exit_ns| self.stubs.cost_of_entry(exit_ns));
        while log.at < log.words.len() {
            let take_turn = |rows: &mut VcpuRows| entries.take_shortcuts(&mut log, &reading, hits, rows);
            match self.stubs.recorder.with_rows(self.vcpu, take_turn) {
                Some(Found::Entry(kind, words)) if entries.is_traced(kind) => {
                    entries.trace(kind, &log.words[words], trace)
                }
                Some(Found::Entry(kind, words)) => entries.handle(kind, log.words, words, region, hits, vcpu),
                Some(Found::Gap) => {
                    let to_ns =
                        log.words.get(log.at).map_or(reading.ns, |tsc| reading.time_of(u64::from_le_bytes(*tsc)));
                    gap = Some((gap.map_or(entries.time_ns, |(earlier, _)| earlier), to_ns.max(entries.time_ns)));
                    entries.break_pairs(log.words, hits);
                }
                None => {}
            }
        }
        entries.shortcuts.hand_over(log.words, &entries.cpu, hits);
        self.stubs.runs.fetch_add(std::mem::take(&mut entries.count), Relaxed);
        if let Some((from_ns, to_ns)) = gap {
            let [from, to] = [from_ns, to_ns].map(|ns| units::seconds(ns, 6));
            let loss =
                format!("hits from {from}s to {to}s may be missing, and calls open then count as never returned");
            self.stubs.report_damage(self.vcpu, &loss);
        }
    }

    /// Empties the log, which must have been read, unless a stub that is using it has been interrupted.
    pub fn empty(&mut self) {
        static ZEROS: [u8; 1 << 14] = [0; _];
        let (ram, Some(region)) = (&self.stubs.ram, self.stubs.region.get()) else { return };
        if self.handled > 0 && self.word(region, BUSY) & 0xff != 1 {
            // A damaged cursor could otherwise make old entries count again.
            for offset in (0..self.handled).step_by(ZEROS.len()) {
                let zeros = &ZEROS[..ZEROS.len().min((self.handled - offset) as usize)];
                ram.write(region.log_of(self.vcpu) + region.first_entry() + offset, zeros);
            }
            region.reset_log(ram, region.log_of(self.vcpu));
            self.handled = 0;
        }
    }

    /// A 32-bit stub moves only its low half.
    fn cursor(&self, region: &StubRegion) -> u64 {
        let word = self.word(region, CURSOR);
        if region.bitness == Bitness::Bits64 { word } else { word as i32 as u64 }
    }

    fn word(&self, region: &StubRegion, offset: u64) -> u64 {
        let mut bytes = [0; 8];
        self.stubs.ram.read(region.log_of(self.vcpu) + offset, &mut bytes);
        u64::from_le_bytes(bytes)
    }
}
