//! The stubs of a run, and the hits that they only count.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::assembler::Assembler;
use super::catalog::{Catalog, EntryKind};
use super::region::{COUNTERS, FIRST_STUB, NO_HITS, StubRegion};
use super::stub::{Builder, HookedSpan, Stub};
use crate::addr::{PhysAddr, VirtAddr};
use crate::probe::hit::HitCounts;
use crate::probe::plan::{Environment, Obstacle};
use crate::recording::Recorder;
use crate::sync::lock;
use crate::vm::{Clock, Layout, Options, Ram};
use crate::x86::{Cpu, Memory};
use crate::{text, units};

/// More than any CPU can count.
const HITS_PER_NS: u128 = 2;
/// How often a vCPU's log is reported as damaged.
const MAX_NOTES: u32 = 8;

/// None is ever freed, since the guest may sit interrupted in any of them.
pub(crate) struct Stubs {
    pub(super) ram: Arc<Ram>,
    pub(super) layout: Arc<Layout>,
    pub(super) recorder: Arc<Recorder>,
    hits: Arc<HitCounts>,
    /// How often a stub has logged or counted something. Nothing else is ordered by it.
    pub runs: AtomicU64,
    options: Options,
    /// Set under a hold, before the first jump is in place.
    pub(super) region: OnceLock<StubRegion>,
    built: Mutex<Built>,
    /// For each vCPU: when its counters were last read, and how often its log was found damaged.
    logs: Vec<Mutex<(Instant, u32)>>,
}

#[derive(Default)]
struct Built {
    /// By address.
    stubs: Vec<Arc<Stub>>,
    /// For use again when a module is enabled once more.
    by_span: FxHashMap<VirtAddr, Vec<Arc<Stub>>>,
    catalog: Catalog,
}

impl Stubs {
    pub fn new(
        ram: Arc<Ram>,
        layout: Arc<Layout>,
        options: Options,
        recorder: Arc<Recorder>,
        hits: Arc<HitCounts>,
    ) -> Self {
        let logs = (0..layout.vcpus).map(|_| (Instant::now(), 0).into()).collect();
        let (runs, region, built) = Default::default();
        Self { ram, layout, recorder, hits, runs, options, region, built, logs }
    }

    pub fn are_in_use(&self) -> bool {
        self.region.get().is_some()
    }

    /// `cpu` as it would be without jumps. `None` in the midst of a stub that has moved rsp.
    pub fn unwind(&self, cpu: &Cpu) -> Option<Cpu> {
        let Some(region) = self.region.get().filter(|region| region.code.contains(&cpu.pc())) else {
            return Some(cpu.clone());
        };
        let stub = self.stub_at(cpu.pc())?;
        let relocated = stub.instructions.iter().rfind(|relocated| relocated.entry <= cpu.pc())?;
        let is_exact =
            region.environment == Environment::VmmTables || [relocated.entry, relocated.copy].contains(&cpu.pc());
        is_exact.then(|| Cpu { rip: relocated.original.0, ..cpu.clone() })
    }

    pub fn contains(&self, addr: VirtAddr) -> bool {
        self.region.get().is_some_and(|region| region.code.contains(&addr))
    }

    /// The guest's instruction that a vCPU at `addr` in a stub is about to begin, with every register the guest's own.
    pub fn instruction_before(&self, addr: VirtAddr) -> Option<VirtAddr> {
        let stub = self.stub_at(addr)?;
        stub.instructions.iter().find(|it| it.entry == addr || it.fallback == Some(addr)).map(|it| it.original)
    }

    fn stub_at(&self, addr: VirtAddr) -> Option<Arc<Stub>> {
        let stubs = &lock(&self.built).stubs;
        stubs.get(stubs.partition_point(|stub| stub.code.end <= addr)).cloned()
    }

    /// Builds the stub for `span`, unless there is one already.
    pub(super) fn stub(&self, region: &StubRegion, span: HookedSpan) -> Result<Arc<Stub>, Obstacle> {
        const ALIGNMENT: u64 = 16;
        let (built, start) = (&mut *lock(&self.built), span.start());
        if let Some(stub) = built.by_span.get(&start).into_iter().flatten().find(|stub| stub.span == span) {
            return Ok(stub.clone());
        }
        let offset =
            built.stubs.last().map_or(FIRST_STUB, |last| last.code.end - region.code.start).next_multiple_of(ALIGNMENT);
        let (trap, fences) = (self.options.trap, self.fences());
        let code = Assembler::new(region.bitness, region.code.start);
        let builder = Builder { region, catalog: &mut built.catalog, trap, fences, code };
        let outcome = builder.build(span, region.code.start + offset);
        let (stub, code) = outcome.ok_or("an operand is too far away, or a hit too large for a log")?;
        if !region.code.contains(&stub.code.end) {
            return Err("the room for generated code is used up");
        }
        self.ram.write(region.physical(stub.code.start), &code);
        let stub = Arc::new(stub);
        built.stubs.push(stub.clone());
        built.by_span.entry(start).or_insert_with(|| Vec::with_capacity(1)).push(stub.clone());
        Ok(stub)
    }

    fn fences(&self) -> bool {
        self.layout.vcpus > 1 && !self.options.is_emulated
    }

    /// About how many nanoseconds a stub takes to log an entry, on a host where an exit takes `exit_ns`.
    pub(super) fn cost_of_entry(&self, exit_ns: u64) -> f64 {
        // A stub has about 24 instructions. KVM emulates three in the time of an exit; a CPU overlaps them with the `rdtsc`.
        if self.options.is_emulated { (8 * exit_ns) as f64 } else { Clock::cost_of_reading(self.fences()) }
    }

    /// Keeps stubs from reading these pages through a pointer.
    pub(super) fn set_probed(&self, pages: &Range<PhysAddr>) {
        let words = [pages.start.0, pages.end.0].map(u64::to_le_bytes);
        self.region.get().map(|region| self.ram.write(region.physical(region.code.start), words.as_flattened()));
    }

    pub(super) fn kinds_from(&self, first: usize) -> Vec<Arc<EntryKind>> {
        lock(&self.built).catalog.kinds[first..].into()
    }

    /// Accounts for the hits that stubs have only counted on `vcpu`, which must be out of the guest.
    pub fn tally(&self, vcpu: u32) {
        let Some(region) = self.region.get() else { return };
        let (counters, start) = (&lock(&self.built).catalog.counters, region.log_of(vcpu) + COUNTERS);
        let since = std::mem::replace(&mut lock(&self.logs[vcpu as usize]).0, Instant::now());
        let most = since.elapsed().as_nanos() * HITS_PER_NS;
        let (mut words, mut damaged) = (vec![[0; 8]; counters.len()], 0);
        self.ram.read(start, words.as_flattened_mut());
        let counts = words.into_iter().map(|word| u64::from_le_bytes(word).wrapping_sub(NO_HITS));
        let changed = (0..).zip(counts.zip(counters)).filter(|(_, (count, _))| *count > 0);
        for (index, (count, &(probe, site, why))) in changed {
            if u128::from(count) <= most {
                self.hits.add(probe, count);
                self.runs.fetch_add(count, Relaxed);
                self.recorder.tally_many(vcpu, site, why, count);
            } else {
                damaged += 1;
            }
            self.ram.write(start + 8 * index, &NO_HITS.to_le_bytes());
        }
        if damaged > 0 {
            let (counts, now) = (text::count(damaged, "count"), units::seconds(self.recorder.now(), 6));
            self.report_damage(vcpu, &format!("{counts} of hits without a record lost the tick that ended at {now}s"));
        }
    }

    pub(super) fn report_damage(&self, vcpu: u32, loss: &str) {
        let (_, notes) = &mut *lock(&self.logs[vcpu as usize]);
        if *notes <= MAX_NOTES {
            let loss = if *notes < MAX_NOTES { loss } else { "later hits may be missing too" };
            self.recorder.note(format!("the guest wrote over the jump probes' log of vCPU {vcpu}: {loss}"));
            *notes += 1;
        }
    }
}
