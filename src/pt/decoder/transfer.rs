//! What changes when control is transferred: the mode, the address space, the thread, and guest or host.

use super::{Decoder, Pending, Status, Step, UNKNOWN};
use crate::addr::{PhysAddr, VirtAddr};
use crate::pt::branch::Exit;
use crate::pt::item::{Event, Problem};
use crate::pt::packet::Packet;
use crate::recording::branches::SidebandEvent;

impl Decoder<'_> {
    /// Execution goes on at `addr`.
    #[inline]
    pub(super) fn jump_to(&mut self, addr: u64) {
        let state = &mut self.state;
        state.idle_runs = 0;
        if state.status == Status::Following && state.pending == Pending::default() && state.ready.is_empty() {
            state.ip = addr;
            self.run = self.runs.known(addr);
        } else {
            self.resume(addr, false);
        }
    }

    /// As [`Self::jump_to`], from any state.
    pub(super) fn resume(&mut self, addr: u64, is_enabling: bool) {
        self.run = UNKNOWN;
        if self.is_bound_for_host() {
            self.apply_paging();
            self.state.status = Status::InHost;
            return;
        }
        if let Some(left_at) = self.state.left_at.take().filter(|left_at| *left_at != addr) {
            self.add_emulated(left_at, addr);
        }
        (self.state.status, self.state.ip, self.state.idle_runs) = (Status::Following, addr, 0);
        if is_enabling {
            self.event(Event::Enabled);
        }
        self.apply_pending();
    }

    fn is_bound_for_host(&self) -> bool {
        self.info.has_host && !self.is_in_guest()
    }

    /// The guest was left at `from` and is back at `to`: the host may have carried out the instruction in between.
    fn add_emulated(&mut self, from: u64, to: u64) {
        let Ok(run) = self.runs.decode(from, |_| true) else { return };
        let is_emulated = run.branch.end == to && matches!(run.branch.exit, Exit::Next | Exit::LoadCr3 | Exit::Far);
        if is_emulated || self.spaces.is_probed(VirtAddr(from)) {
            self.state.ready.push_back(Step::Ran(run, Some(to)));
        }
    }

    /// A TIP or a TIP.PGD has come after the FUP of a diversion.
    pub(super) fn divert(&mut self, to: Option<u64>, is_disabling: bool) {
        let (from, state) = (self.state.ip, &mut self.state);
        state.is_diverted = false;
        if self.info.has_host && (is_disabling || self.is_bound_for_host()) {
            self.state.left_at = Some(from);
        }
        match to {
            Some(to) if !is_disabling => {
                if !self.is_bound_for_host() {
                    self.event(Event::Interrupt(VirtAddr(to)));
                }
                self.resume(to, false);
            }
            _ => {
                let at_vm_entry = self.errata.fup_at_vm_entry.then(|| self.runs.decode(from, |_| true).ok()).flatten();
                let at_vm_entry = at_vm_entry.filter(|run| run.branch.exit == Exit::VmEntry && !self.info.has_host);
                self.state.ready.extend(at_vm_entry.map(|run| Step::Ran(run, to)));
                // Nothing has diverted execution that goes on where it stood: it has reached code that is not traced.
                let has_left = at_vm_entry.is_some() || to == Some(from) && !self.info.has_host;
                self.disable(if has_left { Event::Disabled } else { Event::Suspended });
            }
        }
    }

    pub(super) fn disable(&mut self, event: Event) {
        self.event(event);
        self.state.status = Status::Disabled;
        self.apply_paging();
    }

    pub(super) fn lose_track(&mut self, status: Status) {
        let state = &mut self.state;
        (state.status, state.branches, state.is_diverted) = (status, 0, false);
        (state.goal, state.next_fup, state.left_at) = (None, None, None);
        state.returns.clear();
        self.run = UNKNOWN;
    }

    pub(super) fn apply_pending(&mut self) {
        self.apply_paging();
        if let Some(bitness) = self.state.pending.bitness.take() {
            if self.state.bitness.replace(bitness).is_some_and(|before| before != bitness) {
                self.event(Event::Mode(bitness as u8));
            }
            self.update_view();
        }
    }

    pub(super) fn apply_paging(&mut self) {
        let Some((cr3, is_guest)) = self.state.pending.paging.take() else { return };
        let is_first = self.state.cr3.is_none();
        if std::mem::replace(&mut self.state.is_guest, is_guest) != is_guest && !is_first {
            self.event(if is_guest { Event::VmEntry } else { Event::VmExit });
        }
        if (is_guest || !self.info.has_host) && self.state.cr3.replace(cr3) != Some(cr3) {
            if !is_first {
                self.event(Event::Paging(PhysAddr(cr3)));
            }
            self.update_view();
        }
    }

    /// Moves the clock on, and with it the sideband.
    pub(super) fn advance_clock(&mut self, packet: Packet, is_guest: bool) {
        let (state, timing) = (&mut self.state, &self.info.timing);
        let (had_clock, moment) = (state.clock.tsc(timing).is_some(), state.moment);
        state.clock.update(packet, timing, is_guest);
        let Some(tsc) = state.clock.tsc(timing) else { return };
        // Cycles only estimate the time, so the next exact packet may lie before it.
        state.time_ns = state.time_ns.max(timing.nanoseconds(tsc));
        let (mut thread, mut is_lost) = (state.thread, false);
        for record in self.spaces.log.records[moment as usize..].iter().take_while(|it| it.time_ns <= state.time_ns) {
            state.moment += 1;
            match record.event {
                SidebandEvent::Switch { vcpu, pid, tid } if vcpu == self.info.vcpu && self.info.thread.is_none() => {
                    // Of the switches before the stream's start, only the last matters.
                    let is_change = thread.replace((pid, tid)) != thread && had_clock;
                    state.ready.extend(is_change.then_some(Step::Event(Event::Switch { pid, tid }, state.ip)));
                }
                SidebandEvent::Lost => is_lost = true,
                _ => {}
            }
        }
        let has_changed = state.moment != moment || !had_clock;
        if std::mem::replace(&mut state.thread, thread) != thread
            && let Some((pid, tid)) = thread.filter(|_| !had_clock)
        {
            self.event(Event::Switch { pid, tid });
        }
        if is_lost {
            self.error(Problem::LostSideband);
        }
        if has_changed {
            self.update_view();
        }
    }
}
