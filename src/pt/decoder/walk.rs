//! Following the code until the goal of the last packet is met.

use super::{Arrival, Decoder, Goal, Run, Status, Step, UNKNOWN};
use crate::pt::branch::Exit;
use crate::pt::item::{Event, Problem};

impl Decoder<'_> {
    /// Takes one run. `None` if something else had to happen first.
    #[inline]
    pub(super) fn walk(&mut self) -> Result<Option<Step>, Problem> {
        if let Some(Goal::Reach(addr, arrival)) = self.state.goal
            && addr == self.state.ip
        {
            self.arrive(arrival);
            return Ok(None);
        }
        if self.run == UNKNOWN {
            self.runs.make_room();
            self.run = self.runs.at(self.state.ip)?;
            self.state.has_reported_missing_code = false;
        }
        let run = self.runs.all[self.run as usize];
        let leaves = matches!(self.state.goal, Some(Goal::Disable(to)) if self.leaves_directly(&run, to));
        let (branch, state) = (run.branch, &mut self.state);
        match (branch.exit, state.goal) {
            (_, Some(Goal::Reach(addr, _))) if (run.start..=run.last).contains(&addr) => return self.stop_within(addr),
            (Exit::LoadCr3, Some(Goal::Paging)) | (Exit::PtWrite, Some(Goal::PtWrite(_))) => {
                state.ip = branch.end;
                self.meet_goal();
            }
            (Exit::LoadCr3, Some(Goal::Disable(None))) => return Ok(Some(self.leave(run, None))),
            (Exit::Jump | Exit::Call, _) if leaves => {
                return Ok(Some(self.leave(run, Some(branch.target))));
            }
            (exit, _) if !exit.needs_trace() => self.go_straight(&run)?,
            // A far branch may load CR3 too.
            (_, Some(Goal::Paging)) => return Ok(state.goal.take().and(None)),
            (_, Some(Goal::PtWrite(_))) => {
                self.meet_goal();
                return Ok(None);
            }
            (Exit::Conditional | Exit::Return, _) if state.branches > 0 => self.take_bit(&run)?,
            // The CPU may hold a TIP back until the TNT packet around it is full.
            (_, None) => {
                if self.read().is_none() {
                    self.state.branches = 0;
                }
                return Ok(None);
            }
            (exit, Some(Goal::Target(addr))) if exit != Exit::Conditional => {
                state.goal = None;
                self.track_returns(&run);
                self.jump_to(addr);
            }
            (_, Some(Goal::Disable(to))) if state.branches == 0 => return Ok(Some(self.leave(run, to))),
            _ => return Err(self.mismatch()),
        }
        Ok(Some(Step::Ran(run, Some(self.state.ip))))
    }

    #[inline]
    fn go_straight(&mut self, run: &Run) -> Result<(), Problem> {
        let state = &mut self.state;
        if state.idle_runs > 0 && state.loop_mark == run.start {
            return Err(Problem::EndlessLoop);
        }
        state.idle_runs += 1;
        if state.idle_runs.is_power_of_two() {
            state.loop_mark = run.start;
        }
        state.ip = run.branch.target;
        self.track_returns(run);
        self.follow_link(1);
        Ok(())
    }

    #[inline]
    fn take_bit(&mut self, run: &Run) -> Result<(), Problem> {
        let state = &mut self.state;
        state.branches -= 1;
        state.idle_runs = 0;
        let is_taken = state.taken >> state.branches & 1 == 1;
        if run.branch.exit == Exit::Conditional {
            state.ip = if is_taken { run.branch.target } else { run.branch.end };
            self.follow_link(is_taken.into());
        } else {
            self.state.ip = state.returns.pop().filter(|_| is_taken).ok_or_else(|| self.mismatch())?;
            self.run = self.runs.known(self.state.ip);
        }
        Ok(())
    }

    #[inline]
    fn track_returns(&mut self, run: &Run) {
        if run.branch.pushes() {
            self.state.returns.push(run.branch.end);
        } else if run.branch.exit == Exit::Return {
            self.state.returns.pop();
        }
    }

    /// The part of the present run that lies before `addr`.
    fn stop_within(&mut self, addr: u64) -> Result<Option<Step>, Problem> {
        let part = self.runs.decode(self.state.ip, |next| next >= addr)?;
        if part.branch.end != addr {
            return Err(self.mismatch());
        }
        (self.state.ip, self.run) = (addr, UNKNOWN);
        Ok(Some(Step::Ran(part, Some(addr))))
    }

    fn leaves_directly(&self, run: &Run, to: Option<u64>) -> bool {
        let (filters, target) = (&self.info.filters, run.branch.target);
        let is_outside = !filters.is_empty() && !filters.iter().any(|(first, last)| (*first..=*last).contains(&target));
        to.map_or(self.errata.disable_without_target && is_outside, |to| to == target)
    }

    fn leave(&mut self, run: Run, to: Option<u64>) -> Step {
        self.track_returns(&run);
        (self.state.goal, self.state.ip) = (None, run.last);
        self.disable(Event::Disabled);
        Step::Ran(run, to)
    }

    /// Meets a goal that was waiting for an instruction.
    fn meet_goal(&mut self) {
        self.state.idle_runs = 0;
        match self.state.goal.take() {
            Some(Goal::PtWrite(value)) => self.event(Event::PtWrite(value)),
            _ => self.apply_paging(),
        }
        self.run = UNKNOWN;
    }

    pub(super) fn arrive(&mut self, arrival: Arrival) {
        (self.state.goal, self.state.idle_runs, self.run) = (None, 0, UNKNOWN);
        match arrival {
            Arrival::Diverted => self.state.is_diverted = true,
            Arrival::Aborted => {
                (self.state.is_diverted, self.state.is_speculative) = (true, false);
                self.event(Event::Abort);
            }
            Arrival::Event(event) => {
                if let Event::Begin | Event::Commit = event {
                    self.state.is_speculative = event == Event::Begin;
                }
                self.event(event);
            }
            Arrival::Noted | Arrival::Ignored => self.apply_pending(),
        }
    }

    /// Whether the code leads to `addr` without a packet.
    pub(super) fn leads_to(&mut self, addr: u64) -> bool {
        const MAX_RUNS: usize = 64;
        let step =
            |run: &Run| self.runs.decode(run.branch.target, |_| false).ok().filter(|_| !run.branch.exit.needs_trace());
        let mut path = std::iter::successors(self.runs.decode(self.state.ip, |_| false).ok(), step).take(MAX_RUNS);
        self.state.ip == addr || path.any(|run| (run.start..=run.last).contains(&addr))
    }

    /// Reports `problem`, and goes on from the address in the packet that could not be reached, if it has one.
    #[cold]
    pub(super) fn recover(&mut self, problem: Problem) {
        let is_repeated =
            problem == Problem::MissingCode && std::mem::replace(&mut self.state.has_reported_missing_code, true);
        if !is_repeated {
            self.error(problem);
        }
        let goal = self.state.goal;
        self.lose_track(Status::Lost);
        match goal {
            Some(Goal::Target(addr)) => self.jump_to(addr),
            Some(Goal::Disable(_)) => self.disable(Event::Disabled),
            Some(Goal::Reach(addr, arrival)) => {
                (self.state.status, self.state.ip) = (Status::Following, addr);
                self.arrive(arrival);
            }
            Some(Goal::PtWrite(value)) => self.event(Event::PtWrite(value)),
            Some(Goal::Paging) | None => {}
        }
    }
}
