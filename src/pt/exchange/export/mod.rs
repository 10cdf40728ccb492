//! Writing a branch trace for perf and LLDB.
//!
//! Neither skips a host's code, knows of probes, or follows code that changes. So the trace is decoded and encoded
//! afresh, as plain threads of processes whose code never changes.

mod elf;
mod ending;
mod lldb;
mod memory;
mod perf;
mod recent;

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use self::ending::{Continuation, encode_end};
use self::memory::Memory;
pub(crate) use self::recent::Recent;
use super::scratch::Scratch;
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::pt::decoder::{Run, Step};
use crate::pt::encoder::{Encoder, Position};
use crate::pt::sideband::View;
use crate::pt::tasks::Names;
use crate::pt::{BranchTrace, Event, Problem, Stream};
use crate::recording::Task;

/// A thread has one PSB, since LLDB now and then repeats an instruction or reports an error at a later one.
const SYNC_EVERY: u64 = u64::MAX;
const MAX_THREADS: usize = 4096;
/// How many bytes a thread gathers before they go to the scratch file.
const BUFFER: usize = 64 << 10;

/// Whether to export code at this address, which this vCPU ran at this time for this task.
pub(crate) type Wanted<'a> = &'a dyn Fn(u32, u64, VirtAddr, &dyn Fn() -> Option<Task>) -> bool;

/// The newest exported process for each traced pid and bitness.
type NewestProcesses = FxHashMap<(Option<u32>, u8), usize>;

/// The program that will read the export.
#[derive(Clone, Copy)]
pub(crate) enum Reader {
    Perf,
    Lldb,
}

/// A branch trace in the shape that other tools take.
pub(crate) struct Export<'t> {
    trace: &'t BranchTrace<'t>,
    names: Names<'t>,
    processes: Vec<Process>,
    threads: Vec<Thread>,
    scratch: Scratch,
    reader: Reader,
    pub instructions: u64,
}

#[derive(Default)]
struct Process {
    memory: Memory,
    /// The runs whose code it has.
    known: FxHashSet<(View, u64, u64)>,
}

struct Thread {
    vcpu: u32,
    /// The traced process and thread, and when that last ran.
    owner: Option<(u32, u32)>,
    last_ns: u64,
    process: usize,
    encoder: Encoder,
    /// Where the scratch file has its packets.
    pieces: Vec<Range<u64>>,
}

impl Thread {
    /// A name that holds no text of the guest's.
    fn label(&self) -> String {
        self.owner.map_or_else(|| format!("vcpu{}", self.vcpu), |(_, tid)| format!("cpu{}-{tid}", self.vcpu))
    }
}

impl<'t> Export<'t> {
    pub fn new(trace: &'t BranchTrace<'t>, reader: Reader, wanted: Wanted<'_>) -> Result<Self> {
        let scratch = Scratch::new()?;
        let mut export = Self {
            trace,
            names: Names::new(trace),
            processes: Vec::new(),
            threads: Vec::new(),
            scratch,
            reader,
            instructions: 0,
        };
        let mut processes = FxHashMap::default();
        trace.streams().try_for_each(|stream| export.add_stream(stream, wanted, &mut processes))?;
        (0..export.threads.len()).try_for_each(|thread| export.flush(thread))?;
        if export.instructions == 0 {
            bail!("there are no instructions to export; `guestflow flow` shows what the trace has");
        }
        Ok(export)
    }

    fn add_stream(&mut self, stream: Stream<'_>, wanted: Wanted<'_>, processes: &mut NewestProcesses) -> Result<()> {
        let (mut decoder, mut threads, mut current) = (stream.decoder(), FxHashMap::default(), None::<usize>);
        // A branch is written once it is known where, and in which mode, it led.
        let mut open = None::<(Run, Option<u64>, u64)>;
        let mut is_interrupted = false;
        loop {
            let since_ns = decoder.time_ns().max(1);
            let (step, time_ns) = (decoder.next(), decoder.time_ns().max(1));
            let task = || Some(self.names.task(stream.vcpu(), decoder.thread()?, decoder.time_ns()));
            let is_wanted = matches!(step, Some(Step::Ran(run, _)) if wanted(stream.vcpu(), decoder.time_ns(), VirtAddr(run.start), &task));
            let mut next = None;
            match step {
                Some(Step::Ran(run, to)) if is_wanted => {
                    let (view, owner) = (decoder.view(&run), decoder.thread());
                    let key = (owner.map(|(pid, _)| pid), view.bitness() as u8);
                    let process = self.process_for(&run, view, processes.entry(key).or_insert(usize::MAX));
                    let thread = *threads.entry((process, owner)).or_insert(self.threads.len());
                    if thread == self.threads.len() {
                        self.add_thread(process, stream.vcpu(), owner)?;
                    }
                    self.threads[thread].last_ns = time_ns;
                    next = Some((thread, Position { ip: run.start, bitness: view.bitness(), cr3: 0 }, run, to));
                }
                Some(Step::Event(Event::Interrupt(_), _)) => {
                    is_interrupted = true;
                    continue;
                }
                Some(Step::Event(Event::Disabled | Event::Suspended, _) | Step::Ran(..)) | None => {}
                Some(Step::Event(..) | Step::Error(Problem::LostSideband, _)) => continue,
                Some(Step::Error(..)) => {}
            }
            if let Some((thread, (run, to, ended_ns))) = current.zip(open.take()) {
                let follows = next.filter(|(same, at, ..)| *same == thread && (is_interrupted || Some(at.ip) == to));
                let has_left = match step {
                    Some(Step::Event(Event::Disabled, _)) => true,
                    Some(Step::Ran(next, _)) => {
                        let task = || self.task(&self.threads[thread]);
                        to == Some(next.start) && !wanted(stream.vcpu(), ended_ns, VirtAddr(next.start), &task)
                    }
                    _ => false,
                };
                let continuation = match follows {
                    Some((_, at, ..)) => Continuation::Follows(at, since_ns),
                    None if has_left => Continuation::Leaves,
                    None => Continuation::IsSuspended,
                };
                let encoder = self.threads[thread].encoder.at(ended_ns);
                encode_end(encoder, &run, to, continuation);
                if matches!(step, Some(Step::Error(..))) {
                    encoder.overflow();
                }
                if encoder.bytes.len() >= BUFFER {
                    self.flush(thread)?;
                }
            }
            is_interrupted = false;
            if let Some((thread, at, run, to)) = next {
                let encoder = &mut self.threads[thread].encoder;
                if encoder.position().is_none() {
                    encoder.at(since_ns).enable(at);
                }
                (current, open) = (Some(thread), Some((run, to, time_ns)));
                self.instructions += u64::from(run.count);
            } else if step.is_none() {
                return Ok(());
            }
        }
    }

    /// The process `newest`, or a new one if that has different code at the addresses of `run`.
    fn process_for(&mut self, run: &Run, view: View, newest: &mut usize) -> usize {
        let (spaces, key) = (&self.trace.spaces, (view, run.start, run.last));
        let accepts = |process: &mut Process| {
            process.known.contains(&key) || process.memory.add(spaces, &view, run) && process.known.insert(key)
        };
        if !self.processes.get_mut(*newest).is_some_and(accepts) {
            let mut process = Process::default();
            accepts(&mut process);
            *newest = self.processes.len();
            self.processes.push(process);
        }
        *newest
    }

    fn add_thread(&mut self, process: usize, vcpu: u32, owner: Option<(u32, u32)>) -> Result<()> {
        if self.threads.len() == MAX_THREADS {
            bail!("the export would have more than {MAX_THREADS} threads; choose a part with --time or --vcpu");
        }
        let encoder = match self.reader {
            Reader::Perf => Encoder::new(SYNC_EVERY),
            // A bundle has no field for the CPU's nominal frequency.
            Reader::Lldb => Encoder::new(SYNC_EVERY).without_cycles(),
        };
        self.threads.push(Thread { vcpu, owner, last_ns: 0, process, encoder, pieces: Vec::new() });
        Ok(())
    }

    fn task(&self, thread: &Thread) -> Option<Task> {
        Some(self.names.task(thread.vcpu, thread.owner?, thread.last_ns))
    }

    fn flush(&mut self, thread: usize) -> Result<()> {
        let thread = &mut self.threads[thread];
        thread.pieces.push(self.scratch.add(&std::mem::take(&mut thread.encoder.bytes)[..])?);
        Ok(())
    }

    fn write_packets(&self, thread: &Thread, out: &mut dyn std::io::Write) -> Result<()> {
        thread.pieces.iter().try_for_each(|place| self.scratch.read(place.clone(), |bytes| Ok(out.write_all(bytes)?)))
    }

    /// Made-up ids of a process and of a thread. Both tools keep the lowest for other uses.
    fn pid(process: usize) -> u32 {
        1000 + process as u32
    }

    fn tid(thread: usize) -> u32 {
        10_000 + thread as u32
    }
}
