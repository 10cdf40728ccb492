//! A branch trace as the records that a `blocks` probe on each traced function would have made.

mod clocks;
mod functions;
mod output;
mod stack;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use self::clocks::GuestClocks;
use self::functions::Functions;
use self::output::Output;
use self::stack::{Arrival, Stack};
use super::branch::Exit;
use super::decoder::{Decoder, Run, Step};
use super::item::{Event, Problem};
use super::tasks::{Names, Owner};
use super::trace::BranchTrace;
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::recording::{Composer, Recording};

impl BranchTrace<'_> {
    /// A temporary recording with an `enter`, a `return` and `block` records for each call of a traced function that
    /// has a symbol, under the probe `flow`. Every report and export works on it.
    pub fn to_records(&self) -> Result<Recording> {
        let mut composer = Composer::new(self.recording.header.clone())?;
        let probe = composer.probe("flow", "blocks", "branch trace");
        let functions = Functions::collect(self, &mut composer, probe);
        let out = Output::new(composer, Names::new(self), GuestClocks::new(self));
        let mut replay = Replay { trace: self, functions, out, stacks: FxHashMap::default() };

        let mut decoders = Vec::from_iter(self.streams().map(|stream| (stream.vcpu(), stream.decoder(), None)));
        let mut due = BinaryHeap::from_iter((0..decoders.len()).map(|index| Reverse((0, index))));
        while let Some(Reverse((time_ns, index))) = due.pop() {
            // A step's rows are made in two turns, since it starts at one time and ends at another.
            let (vcpu, decoder, step) = &mut decoders[index];
            (replay.out.vcpu, replay.out.time_ns) = (*vcpu, time_ns);
            step.take().map_or(Ok(()), |step| replay.end(step, decoder))?;
            *step = decoder.next();
            let ends_ns = match step {
                Some(Step::Ran(run, _)) => {
                    replay.begin(run, decoder)?;
                    // Without a packet of its own, a run's time is that of a later one, when a callee may be over.
                    if run.branch.exit.needs_trace() { decoder.time_ns() } else { time_ns }
                }
                Some(_) => decoder.time_ns(),
                None => continue,
            };
            due.push(Reverse((ends_ns, index)));
        }
        let Replay { mut out, stacks, .. } = replay;
        stacks.into_values().for_each(|mut stack| stack.abandon(0, &mut out));
        out.composer.finish(self.recording.end().cloned())
    }
}

struct Replay<'t> {
    trace: &'t BranchTrace<'t>,
    functions: Functions<'t>,
    out: Output<'t>,
    stacks: FxHashMap<Owner, Stack>,
}

impl Replay<'_> {
    /// Records the entries and blocks that `run` passes.
    fn begin(&mut self, run: &Run, decoder: &Decoder<'_>) -> Result<()> {
        let (view, mut addr, last) = (decoder.view(run), VirtAddr(run.start), VirtAddr(run.last));
        let stack = self.stacks.entry(self.out.switch_thread(decoder)).or_default();
        // A run may go on from the end of one function into the next.
        while (run.start..=run.last).contains(&addr.0) {
            let found = self.trace.spaces.find(&view, addr).and_then(|mapping| self.functions.at(&mapping, addr));
            let arrival = stack.arrival_at(addr);
            stack.function = found.map(|(function, _)| function);
            let Some((function, end)) = found.filter(|(_, end)| *end > addr) else { break };
            let (sites, mut first_block) = (&self.functions.sites[function], addr);
            if addr == sites.entry && arrival != Arrival::Jump(function) {
                stack.enter(function, sites, arrival, &mut self.out)?;
                first_block = addr + 1;
            }
            for (_, row) in sites.blocks.range(first_block..).take_while(|(start, _)| **start <= last && **start < end)
            {
                self.out.row(row.clone())?;
            }
            (addr, stack.arrival) = (end, Arrival::Jump(function));
        }
        Ok(())
    }

    /// Records the returns that `step` makes, and notes how it leads to what follows.
    fn end(&mut self, step: Step, decoder: &Decoder<'_>) -> Result<()> {
        let stack = self.stacks.entry(self.out.switch_thread(decoder)).or_default();
        match step {
            Step::Ran(run, _) => {
                stack.arrival = stack.function.map_or(Arrival::Unknown, Arrival::Jump);
                stack.has_branched = run.branch.exit.is_branch();
                match run.branch.exit {
                    Exit::Return | Exit::FarReturn => stack.leave(&self.functions, &mut self.out)?,
                    Exit::Far | Exit::VmEntry => stack.arrival = Arrival::Unknown,
                    _ if run.branch.pushes() => {
                        let (end, last) = (VirtAddr(run.branch.end), VirtAddr(run.last));
                        let mapping = self.trace.spaces.find(&decoder.view(&run), last);
                        let place =
                            mapping.and_then(|mapping| functions::place(&mut self.out.composer, &mapping, end, last));
                        stack.arrival = Arrival::Call(end, place);
                    }
                    _ => {}
                }
            }
            // A tail call of code that is not traced is the last that is seen of its caller.
            Step::Event(Event::Disabled, _) if stack.has_branched && matches!(stack.arrival, Arrival::Jump(_)) => {
                stack.leave(&self.functions, &mut self.out)?;
            }
            Step::Event(Event::Disabled, _) => stack.arrival = Arrival::Unknown,
            Step::Event(Event::Interrupt(_) | Event::Suspended, addr) => stack.suspend(VirtAddr(addr)),
            Step::Error(Problem::LostSideband, _) | Step::Event(..) => {}
            Step::Error(..) => stack.abandon(0, &mut self.out),
        }
        Ok(())
    }
}
