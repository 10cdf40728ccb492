//! From packets and code to the path that execution took.
//!
//! The decoder takes turns. `read` goes through packets until one sets a goal, such as "the next indirect branch leads
//! here"; `walk` follows the code, a run at a time, until that goal is met. So a packet proves each step.

mod clock;
mod errata;
mod read;
mod runs;
mod transfer;
mod walk;

use std::collections::VecDeque;

use self::clock::Clock;
use self::errata::Errata;
pub(crate) use self::runs::Run;
use self::runs::{Runs, UNKNOWN};
use super::branch::{Exit, Returns};
use super::input::{Input, Mark};
use super::item::{Event, Problem};
use super::sideband::{Spaces, View};
use crate::recording::Recording;
use crate::recording::branches::StreamInfo;
use crate::x86::Bitness;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Step {
    /// The run has completed and led to this address, if that is known.
    Ran(Run, Option<u64>),
    /// With the address at which execution stood.
    Event(Event, u64),
    Error(Problem, u64),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Status {
    Following,
    #[default]
    Disabled,
    /// The address is unknown, and the next packet that has one will do.
    Lost,
    /// As `Lost`, where a FUP only says where the trace resumes.
    Overflowed,
    InHost,
}

/// What the last packet asks of the walk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Goal {
    Target(u64),
    Disable(Option<u64>),
    /// Get to this address, without a branch that needs a packet.
    Reach(u64, Arrival),
    /// Get past the next `mov cr3`.
    Paging,
    /// Get past the next `ptwrite`.
    PtWrite(u64),
}

/// What a FUP means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Arrival {
    /// Execution was diverted there, and a TIP or TIP.PGD follows.
    Diverted,
    Aborted,
    /// Nothing but a change of mode, if even that.
    Noted,
    Event(Event),
    /// It belongs to a packet that finds its own place.
    Ignored,
}

/// Changes that take effect with the next transfer of control.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Pending {
    bitness: Option<Bitness>,
    /// CR3, and whether it is a guest's.
    paging: Option<(u64, bool)>,
}

#[derive(Clone, Default)]
struct State {
    status: Status,
    ip: u64,
    /// The low `branches` bits say whether each of the next ones was taken, the first in the highest.
    taken: u64,
    branches: u8,
    goal: Option<Goal>,
    /// What the next FUP means, unless it is a diversion.
    next_fup: Option<Arrival>,
    is_diverted: bool,
    pending: Pending,
    returns: Returns,
    bitness: Option<Bitness>,
    cr3: Option<u64>,
    is_guest: bool,
    is_speculative: bool,
    /// Where the guest was left for the host.
    left_at: Option<u64>,
    /// How many runs have passed without a packet, and an address among them that would prove a loop.
    idle_runs: u64,
    loop_mark: u64,
    has_reported_missing_code: bool,
    clock: Clock,
    time_ns: u64,
    /// How many sideband records have passed.
    moment: u32,
    thread: Option<(u32, u32)>,
    ready: VecDeque<Step>,
}

/// All that a decoder needs to go on from where it was.
#[derive(Clone)]
pub(crate) struct Checkpoint(State, Mark);

impl Checkpoint {
    pub fn time_ns(&self) -> u64 {
        self.0.time_ns
    }
}

pub(crate) struct Decoder<'t> {
    input: Input<'t>,
    info: &'t StreamInfo,
    errata: Errata,
    spaces: &'t Spaces,
    runs: Runs<'t>,
    /// The run at `state.ip`. It is known only while nothing is ready, and no packet waits for another.
    run: u32,
    state: State,
}

impl<'t> Decoder<'t> {
    pub fn new(recording: &'t Recording, stream: u32, info: &'t StreamInfo, spaces: &'t Spaces) -> Self {
        let runs = Runs::new(spaces, spaces.view(0, None, None, Bitness::Bits64));
        let (input, errata) = (Input::new(recording, stream), Errata::of(info.processor));
        let state = State { thread: info.thread, ..State::default() };
        Self { input, info, errata, spaces, runs, run: UNKNOWN, state }
    }

    /// The time of the last step.
    pub fn time_ns(&self) -> u64 {
        self.state.time_ns
    }

    pub fn is_speculative(&self) -> bool {
        self.state.is_speculative
    }

    /// The process and thread that run, if that is known.
    pub fn thread(&self) -> Option<(u32, u32)> {
        self.state.thread
    }

    /// What the addresses of the last step's `run` mean.
    pub fn view(&self, run: &Run) -> View {
        self.runs.views[run.view as usize]
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint(self.state.clone(), self.input.mark())
    }

    pub fn restore(&mut self, Checkpoint(state, mark): &Checkpoint) {
        self.state.clone_from(state);
        self.input.seek(*mark);
        self.update_view();
    }

    /// Whether a checkpoint may be taken now. A run that is ready refers to the cache, which may not last.
    pub fn is_between_steps(&self) -> bool {
        self.state.ready.is_empty()
    }

    /// Most steps are conditional branches in code that has run before, and take the short way here.
    #[inline(always)]
    pub fn next(&mut self) -> Option<Step> {
        let state = &mut self.state;
        if let Some(run) = self.runs.all.get(self.run as usize) {
            if state.branches == 0
                && state.goal.is_none()
                && let Some(byte) = self.input.rest().first()
                && let Some(tnt) = self.input.progress.parser.short_tnt(*byte)
            {
                (state.taken, state.branches) = tnt;
                self.input.skip(1);
            }
            if state.branches > 0 && run.branch.exit == Exit::Conditional {
                state.branches -= 1;
                let is_taken = state.taken >> state.branches & 1 == 1;
                state.ip = std::hint::select_unpredictable(is_taken, run.branch.target, run.branch.end);
                state.idle_runs = 0;
                let run = *run;
                self.follow_link(usize::from(is_taken));
                return Some(Step::Ran(run, Some(self.state.ip)));
            }
        }
        self.next_in_full()
    }

    fn next_in_full(&mut self) -> Option<Step> {
        loop {
            if let Some(step) = self.state.ready.pop_front() {
                return Some(step);
            } else if self.state.branches == 0 && self.state.goal.is_none() {
                self.read()?;
                continue;
            }
            match self.walk() {
                Ok(Some(step)) => return Some(step),
                Ok(None) => {}
                Err(problem) => self.recover(problem),
            }
        }
    }

    /// Goes on from the present run by one of its links, to `state.ip`.
    #[inline(always)]
    fn follow_link(&mut self, link: usize) {
        let from = self.run as usize;
        self.run = self.runs.all[from].links[link];
        if self.run == UNKNOWN {
            self.run = self.runs.known(self.state.ip);
            self.runs.all[from].links[link] = self.run;
        }
    }

    fn event(&mut self, event: Event) {
        self.state.ready.push_back(Step::Event(event, self.state.ip));
        self.run = UNKNOWN;
    }

    fn error(&mut self, problem: Problem) {
        self.state.ready.push_back(Step::Error(problem, self.state.ip));
        self.run = UNKNOWN;
    }

    fn mismatch(&self) -> Problem {
        Problem::Mismatch(self.input.offset())
    }

    fn update_view(&mut self) {
        let state = &self.state;
        // Without a clock, all that the sideband ever says is taken to hold.
        let moment = state.clock.tsc(&self.info.timing).map_or(u32::MAX, |_| state.moment);
        let pid = state.thread.map(|(pid, _)| pid).filter(|_| !self.info.has_host);
        self.runs.switch(self.spaces.view(moment, pid, state.cr3, state.bitness.unwrap_or(Bitness::Bits64)));
        self.run = UNKNOWN;
    }
}
