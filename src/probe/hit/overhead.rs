//! How much of one vCPU's time the guest has had, and how much went to tracing.
//!
//! The time between two runs is measured, and so is the time for which the host ran something else. What an exit and a
//! stub cost can only be estimated, so each estimate adds to a margin. Exits vary by far more than most functions take, so
//! a stretch that is hardly longer than an exit counts as all exit.

use std::cmp::Reverse;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use crate::recording::Since;

/// Costs are kept in 1/256 ns, since a stub takes only a few.
const FRACTION_BITS: u32 = 8;
/// A shorter run has not been preempted for long, and is not worth a system call.
const LONG_RUN_NS: u64 = 500_000;
/// No preemption is shorter.
const LEAST_STALL_NS: u64 = 10_000;
/// A branch trace gets the guest's time this often, and half as often after each so many marks.
const MARK_INTERVAL_NS: u64 = 2_000_000;
const MARKS_PER_INTERVAL: u64 = 100_000;

/// A reading of the time that the guest has had. Only the difference of two means anything.
#[derive(Clone, Copy)]
pub(super) struct GuestTime {
    ns: i64,
    margin_ns: u64,
}

impl GuestTime {
    /// For the return, at `later`, of a call that was entered at this reading and at `time_ns`.
    pub fn until(self, later: Option<Self>, time_ns: u64) -> Since {
        let net = |later: Self| ((later.ns - self.ns).max(0) as u64, later.margin_ns.saturating_sub(self.margin_ns));
        Since { time_ns, net_ns: later.map(net) }
    }
}

#[derive(Default)]
pub(crate) struct Overhead {
    /// From the guest to the VMM and back: in the host's self-test, and in this run.
    tested_exit_ns: u64,
    exit_ns: u64,
    /// What a stub takes to log an entry, and what all the entries that have been handled took.
    entry_cost: u64,
    pub(super) logging: u64,
    /// When the last run began and ended.
    entered_ns: u64,
    left_ns: Option<u64>,
    /// The overhead before that run but for `logging`, and its margin.
    total_ns: u64,
    margin_ns: u64,
    /// What getting into the guest took of that run, and what getting out did.
    crossings_ns: [u64; 2],
    run_queue: RunQueue,
    /// For how long that run was preempted, and when each part of that ended, with its length.
    preempted_ns: u64,
    stalls: Vec<(u64, u64)>,
    marks: Option<Marks>,
}

/// Times with the guest's share of them, for a branch trace.
#[derive(Default)]
struct Marks {
    pending: Vec<(u64, u64)>,
    due_ns: u64,
    /// [`Overhead::logging`] when the last run began.
    logging: u64,
    count: u64,
}

/// How long this thread has waited for a CPU.
#[derive(Default)]
struct RunQueue {
    schedstat: Option<File>,
    /// When that was last read, and what it was.
    read_ns: u64,
    waited_ns: u64,
}

impl RunQueue {
    /// How much it has grown since the last call.
    fn read(&mut self, now_ns: u64) -> Option<u64> {
        let mut bytes = [0; 64];
        let length = self.schedstat.as_ref()?.read_at(&mut bytes, 0).ok()?;
        let waited_ns: u64 = str::from_utf8(&bytes[..length]).ok()?.split(' ').nth(1)?.parse().ok()?;
        self.read_ns = now_ns;
        waited_ns.checked_sub(std::mem::replace(&mut self.waited_ns, waited_ns))
    }
}

impl Overhead {
    /// For the vCPU of this thread.
    pub fn new(exit_cost: Duration, has_branch_trace: bool) -> Self {
        let (exit_ns, marks) = (exit_cost.as_nanos() as u64, has_branch_trace.then(Marks::default));
        let mut run_queue =
            RunQueue { schedstat: File::open("/proc/thread-self/schedstat").ok(), ..RunQueue::default() };
        run_queue.read(0);
        Self { tested_exit_ns: exit_ns, exit_ns, left_ns: Some(0), run_queue, marks, ..Self::default() }
    }

    pub fn enter_guest(&mut self, now_ns: u64) {
        if self.marks.as_ref().is_some_and(|marks| marks.due_ns <= now_ns) {
            self.mark(now_ns);
        }
        self.marks.iter_mut().for_each(|marks| marks.logging = self.logging);
        if now_ns.saturating_sub(self.run_queue.read_ns) > LONG_RUN_NS {
            self.run_queue.read(now_ns);
        }
        let stopped_ns = now_ns.saturating_sub(self.left_ns.take().unwrap_or(now_ns));
        self.total_ns +=
            stopped_ns + self.crossings_ns[0] + self.crossings_ns[1] + std::mem::take(&mut self.preempted_ns);
        self.margin_ns += self.exit_ns / 2;
        self.entered_ns = now_ns;
        self.stalls.clear();
    }

    /// It does nothing unless the guest has been entered.
    pub fn leave_guest(&mut self, now_ns: u64, is_trap: bool) {
        if self.left_ns.is_some() {
            return;
        }
        self.left_ns = Some(now_ns);
        let run_ns = now_ns.saturating_sub(self.entered_ns);
        if run_ns > LONG_RUN_NS {
            self.preempted_ns = self.run_queue.read(now_ns).unwrap_or(0).min(run_ns);
        }
        // The self-test has warm caches and may take another route.
        if is_trap && run_ns < 2 * self.tested_exit_ns {
            self.exit_ns = (63 * self.exit_ns + run_ns + 32) / 64;
        }
        let own_ns = run_ns - self.preempted_ns;
        self.crossings_ns = [0, if 2 * own_ns < 3 * self.exit_ns { own_ns } else { self.exit_ns }];
    }

    /// A log is about to be read, whose entries have these `times`. `entry_ns` is asked once what one costs, given an exit's cost.
    pub fn begin_log(
        &mut self,
        times: impl Iterator<Item = u64>,
        [first_ns, last_ns]: [u64; 2],
        entry_ns: impl FnOnce(u64) -> f64,
    ) {
        if self.entry_cost == 0 {
            self.entry_cost = (entry_ns(self.exit_ns) * f64::from(1 << FRACTION_BITS)) as u64 + 1;
        }
        if self.preempted_ns >= LEAST_STALL_NS {
            self.find_stalls(times);
        }
        self.crossings_ns =
            [(self.entered_ns, first_ns), (last_ns, self.left_ns.unwrap_or(last_ns))].map(|(from_ns, to_ns)| {
                let stall = self.stalls.iter().find(|(ended_ns, _)| *ended_ns == to_ns);
                let own_ns = to_ns.saturating_sub(from_ns).saturating_sub(stall.map_or(0, |(_, length_ns)| *length_ns));
                if 2 * own_ns < 3 * self.exit_ns { own_ns } else { self.exit_ns / 2 }
            });
    }

    fn find_stalls(&mut self, times: impl Iterator<Item = u64>) {
        // The host does not say when it preempted the vCPU, but that leaves the longest gaps.
        let mut last_ns = self.entered_ns;
        let gaps = times.chain(self.left_ns).map(|ns| (ns, ns.saturating_sub(std::mem::replace(&mut last_ns, ns))));
        let (mut gaps, mut rest_ns) = (Vec::from_iter(gaps.filter(|gap| gap.1 >= LEAST_STALL_NS)), self.preempted_ns);
        gaps.sort_by_key(|(_, length_ns)| Reverse(*length_ns));
        gaps.retain_mut(|(_, length_ns)| {
            *length_ns = rest_ns.min(*length_ns);
            rest_ns -= *length_ns;
            *length_ns > 0
        });
        (self.stalls, self.preempted_ns) = (gaps, self.preempted_ns - rest_ns);
    }

    #[inline(always)]
    pub fn count_entries(&mut self, entries: u64) {
        self.logging += entries * self.entry_cost;
    }

    /// The overhead of a call that has both its entries in the present log, of which the first came at `logging`.
    /// `None` if a stall lies within it.
    #[inline(always)]
    pub(super) fn within_log(&self, logging: u64, entered_ns: u64, left_ns: u64) -> Option<u64> {
        let is_stalled = self.stalls.iter().any(|(ended_ns, _)| entered_ns < *ended_ns && *ended_ns <= left_ns);
        let stubs_ns = (self.logging - logging + (1 << FRACTION_BITS) / 2) >> FRACTION_BITS;
        (!is_stalled).then_some(stubs_ns.min(left_ns - entered_ns))
    }

    /// The same for any call that has no other entry within it. `None` if the log has a stall.
    pub(super) fn of_unstalled_entry(&self) -> Option<u64> {
        self.stalls.is_empty().then_some((self.entry_cost + (1 << FRACTION_BITS) / 2) >> FRACTION_BITS)
    }

    /// At the present exit, or else at the entry that has just been counted and was logged at `logged_ns`.
    pub(super) fn guest_time(&self, logged_ns: Option<u64>) -> GuestTime {
        match logged_ns {
            Some(time_ns) => self.guest_time_of_entry(time_ns, self.logging),
            None => {
                let in_run_ns = self.preempted_ns + self.crossings_ns[1];
                let at_exit = self.reading(self.left_ns.unwrap_or(self.entered_ns), in_run_ns, self.logging);
                GuestTime { margin_ns: at_exit.margin_ns + self.exit_ns / 4, ..at_exit }
            }
        }
    }

    /// At any entry of the present log.
    pub(super) fn guest_time_of_entry(&self, time_ns: u64, logging: u64) -> GuestTime {
        let stalls = self.stalls.iter().filter(|(ended_ns, _)| *ended_ns <= time_ns);
        self.reading(time_ns, stalls.map(|(_, length_ns)| length_ns).sum(), logging)
    }

    fn reading(&self, time_ns: u64, in_run_ns: u64, logging: u64) -> GuestTime {
        let stubs_ns = logging >> FRACTION_BITS;
        GuestTime {
            ns: time_ns as i64 - (self.total_ns + self.crossings_ns[0] + in_run_ns + stubs_ns) as i64,
            margin_ns: self.margin_ns + stubs_ns / 2,
        }
    }

    /// Notes both ends of the last run, and the exit's end at `now_ns`. A reader interpolates between marks.
    pub fn mark(&mut self, now_ns: u64) {
        let (guest_ns, left_ns) = (self.guest_time(None).ns.max(0) as u64, self.left_ns.unwrap_or(now_ns));
        let Some(marks) = &mut self.marks else { return };
        let is_long = left_ns.saturating_sub(self.entered_ns) > LONG_RUN_NS;
        let before_ns = self.entered_ns.saturating_sub(self.total_ns + (marks.logging >> FRACTION_BITS));
        marks.pending.extend(is_long.then_some((self.entered_ns, before_ns)));
        marks.pending.extend([(left_ns, guest_ns), (now_ns, guest_ns)]);
        marks.count += 1;
        marks.due_ns = now_ns + (MARK_INTERVAL_NS << (marks.count / MARKS_PER_INTERVAL).min(20));
    }

    pub fn take_marks(&mut self) -> Vec<(u64, u64)> {
        self.marks.as_mut().map(|marks| std::mem::take(&mut marks.pending)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overhead() -> Overhead {
        Overhead { run_queue: RunQueue::default(), ..Overhead::new(Duration::from_nanos(1000), false) }
    }

    fn net_ns(from: GuestTime, to: GuestTime) -> u64 {
        from.until(Some(to), 0).net_ns.unwrap().0
    }

    #[test]
    fn exits_that_cost_more_than_in_the_self_test_are_not_left_to_the_guest() {
        let (mut overhead, mut now_ns) = (overhead(), 0);
        let mut run = |guest_ns: u64| {
            overhead.enter_guest(now_ns);
            overhead.leave_guest(now_ns + 1400 + guest_ns, true);
            now_ns += 1400 + guest_ns + 3_000_000;
            overhead.guest_time(None)
        };
        let warm = (0..1000).map(|_| run(0)).last().unwrap();
        let after_many = (0..1000).map(|_| run(0)).last().unwrap();
        assert_eq!(net_ns(warm, after_many), 0);
        assert!(net_ns(after_many, run(50_000)).abs_diff(50_000) < 50);
    }

    #[test]
    fn a_preemption_is_taken_from_the_call_that_it_fell_in() {
        let (mut overhead, times) = (overhead(), [2000, 2060, 2100, 3_002_160, 3_002_200, 3_102_210]);
        overhead.enter_guest(0);
        overhead.leave_guest(3_103_000, true);
        overhead.preempted_ns = 3_000_000;
        overhead.begin_log(times.into_iter(), [times[0], times[5]], |_| 10.0);
        let readings = times.map(|time_ns| {
            overhead.count_entries(1);
            overhead.guest_time(Some(time_ns))
        });
        let calls = readings.as_chunks().0.iter().map(|[entered, left]| net_ns(*entered, *left));
        assert_eq!(Vec::from_iter(calls), [50, 50, 100_000]);
        assert_eq!(overhead.within_log(0, times[2], times[3]), None);
    }
}
