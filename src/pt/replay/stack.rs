//! One thread's open calls.

use rustc_hash::FxHashMap;

use super::functions::{Functions, Sites};
use super::output::Output;
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::recording::{Detail, PlaceId, Row};

/// Past this many open calls the oldest half are given up, since code can leave any number open.
const MAX_OPEN: usize = 1_000_000;
const MAX_NESTED_INTERRUPTS: usize = 8;

/// How execution gets to its next instruction.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Arrival {
    #[default]
    Unknown,
    /// From this function, without a call.
    Jump(usize),
    /// By a call that returns to this place.
    Call(VirtAddr, Option<PlaceId>),
}

struct Call {
    function: usize,
    id: u64,
    time_ns: u64,
    guest_time: Option<(u32, u64)>,
    /// It returns together with the call around it.
    is_tail_call: bool,
    /// The id of the nearest call of the same function around it.
    outer: Option<u64>,
    details: Vec<Detail>,
}

#[derive(Default)]
pub(super) struct Stack {
    pub arrival: Arrival,
    /// The function that ran last.
    pub function: Option<usize>,
    /// Whether it ended in a branch.
    pub has_branched: bool,
    /// Arrivals that an interrupt has put off.
    suspended: Vec<(VirtAddr, Arrival)>,
    /// In order of id.
    calls: Vec<Call>,
    /// The id of each function's innermost call.
    innermost: FxHashMap<usize, u64>,
}

impl Stack {
    pub fn suspend(&mut self, addr: VirtAddr) {
        if self.suspended.len() == MAX_NESTED_INTERRUPTS {
            self.suspended.remove(0);
        }
        self.suspended.push((addr, std::mem::take(&mut self.arrival)));
    }

    pub fn arrival_at(&mut self, addr: VirtAddr) -> Arrival {
        let arrival = std::mem::take(&mut self.arrival);
        self.suspended
            .pop_if(|(at, _)| *at == addr && arrival == Arrival::Unknown)
            .map_or(arrival, |(_, earlier)| earlier)
    }

    pub fn enter(&mut self, function: usize, sites: &Sites, arrival: Arrival, out: &mut Output) -> Result<()> {
        if self.calls.len() == MAX_OPEN {
            self.calls.drain(..MAX_OPEN / 2).for_each(|call| out.composer.never_returned(call.id));
            out.composer.note("a million calls were open at once, so the oldest are marked as never returned".into());
        }
        out.calls += 1;
        let parent = self.calls.last();
        let tail_caller = parent.filter(|parent| arrival == Arrival::Jump(parent.function));
        let caller = match arrival {
            Arrival::Call(addr, place) => Some(Detail::Caller(addr, place)),
            _ => tail_caller.and_then(|call| call.details.iter().find(|it| matches!(it, Detail::Caller(..))).cloned()),
        };
        let mut details = vec![Detail::Id(out.calls), Detail::Depth(self.calls.len() as u32)];
        details.extend(caller.into_iter().chain(parent.map(|parent| Detail::Parent(parent.id))));
        out.row(Row { details: details.clone(), ..sites.enter.clone() })?;
        self.calls.push(Call {
            function,
            id: out.calls,
            time_ns: out.time_ns,
            guest_time: out.guest_time(),
            is_tail_call: tail_caller.is_some(),
            outer: self.innermost.insert(function, out.calls),
            details,
        });
        Ok(())
    }

    /// The function that ran last has returned.
    pub fn leave(&mut self, functions: &Functions<'_>, out: &mut Output) -> Result<()> {
        self.arrival = Arrival::Unknown;
        let id = self.function.and_then(|function| self.innermost.get(&function));
        let Some(index) = id.and_then(|id| self.calls.binary_search_by_key(id, |call| call.id).ok()) else {
            return Ok(());
        };
        self.abandon(index + 1, out);
        while let Some(Call { function, time_ns, guest_time, is_tail_call, mut details, .. }) = self.pop() {
            let duration_ns = out.time_ns.saturating_sub(time_ns);
            let on_one_vcpu = guest_time.zip(out.guest_time()).filter(|(from, to)| from.0 == to.0);
            let net_ns = on_one_vcpu.map(|(from, to)| to.1.saturating_sub(from.1));
            details.extend(net_ns.map(|net_ns| Detail::Overhead(duration_ns.saturating_sub(net_ns))));
            details.push(Detail::Duration(duration_ns));
            out.row(Row { details, ..functions.sites[function].leave.clone() })?;
            if !is_tail_call {
                break;
            }
        }
        Ok(())
    }

    /// Gives up all calls but the outermost `kept`.
    pub fn abandon(&mut self, kept: usize, out: &mut Output) {
        self.arrival = Arrival::Unknown;
        for _ in kept..self.calls.len() {
            self.pop().inspect(|call| out.composer.never_returned(call.id));
        }
    }

    fn pop(&mut self) -> Option<Call> {
        let call = self.calls.pop()?;
        match call.outer {
            Some(outer) => self.innermost.insert(call.function, outer),
            None => self.innermost.remove(&call.function),
        };
        Some(call)
    }
}
