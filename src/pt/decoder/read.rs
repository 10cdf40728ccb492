//! What each packet asks of the walk.

use super::{Arrival, Decoder, Goal, Status, UNKNOWN};
use crate::pt::input::Token;
use crate::pt::item::{Event, Problem};
use crate::pt::packet::{Ip, Packet};

impl Decoder<'_> {
    /// Takes in one packet, or all of a PSB's. `None` at the end of the stream.
    #[inline]
    pub(super) fn read(&mut self) -> Option<()> {
        let packet = match self.input.next()? {
            (offset, Token::Packet(Packet::Cyc(_))) if self.hides_overflow(offset) => Packet::Overflow,
            (_, Token::Packet(packet)) => packet,
            (offset, other) => {
                self.report_unreadable(offset, &other);
                return Some(());
            }
        };
        let state = &mut self.state;
        let is_following = state.status == Status::Following && !state.is_diverted;
        match packet {
            Packet::Pad => {}
            Packet::Tnt { bits, count } if is_following && state.branches == 0 => {
                (state.taken, state.branches, state.next_fup) = (bits, count, None);
                self.apply_paging();
            }
            Packet::Tip(Ip { addr: Some(addr), .. }) if is_following => {
                (state.goal, state.next_fup) = (Some(Goal::Target(addr)), None);
            }
            Packet::Tsc(_) | Packet::Mtc(_) | Packet::Cyc(_) => self.advance_clock(packet, self.is_in_guest()),
            _ => {
                self.run = UNKNOWN;
                self.read_rare(packet);
            }
        }
        Some(())
    }

    pub(super) fn is_in_guest(&self) -> bool {
        self.state.pending.paging.map_or(self.state.is_guest, |(_, is_guest)| is_guest)
    }

    /// Whether the CYC at `offset` ended in the first byte of an OVF. If so, the second is taken too.
    fn hides_overflow(&mut self, offset: u64) -> bool {
        let hides =
            self.errata.overflow_within_cyc && self.input.offset() == offset + 2 && self.input.straddles([0x02, 0xf3]);
        if hides {
            self.input.skip(1);
            self.input.progress.parser = Default::default();
        }
        hides
    }

    #[cold]
    fn report_unreadable(&mut self, offset: u64, token: &Token) {
        self.error(if matches!(token, Token::Gap) { Problem::LostTrace } else { Problem::BadPacket(offset) });
        self.lose_track(Status::Disabled);
    }

    fn read_rare(&mut self, packet: Packet) {
        let (status, state) = (self.state.status, &mut self.state);
        let is_following = status == Status::Following;
        match packet {
            Packet::Psb => self.read_psb(),
            Packet::Tnt { .. } if is_following || status == Status::Disabled && !self.info.has_host => {
                self.recover(self.mismatch());
            }
            Packet::Tnt { .. } if status == Status::Overflowed => state.status = Status::Lost,
            Packet::Tip(ip) | Packet::Disable(ip) | Packet::Enable(ip) => self.read_transfer(packet, ip.addr),
            Packet::Fup(ip) => self.read_fup(ip.addr),
            Packet::Mode { bitness, .. } => {
                // Alone, it says that the interrupt flag has changed, and its FUP says where.
                state.pending.bitness = Some(bitness);
                state.next_fup = state.next_fup.or(Some(Arrival::Noted));
            }
            Packet::Tsx { is_active, .. } if status == Status::Disabled => state.is_speculative = is_active,
            Packet::Tsx { is_aborted: true, .. } => state.next_fup = Some(Arrival::Aborted),
            Packet::Tsx { is_active, .. } => {
                state.next_fup = Some(Arrival::Event(if is_active { Event::Begin } else { Event::Commit }));
            }
            Packet::Pip { cr3, is_guest } => {
                state.pending.paging = Some((cr3, is_guest));
                state.goal = (is_following && !state.is_diverted && state.branches == 0).then_some(Goal::Paging);
            }
            Packet::Overflow => {
                self.error(Problem::Overflow);
                self.lose_track(Status::Overflowed);
            }
            Packet::Tma { .. } => self.read_tma(packet, self.is_in_guest()),
            Packet::Cbr(ratio) => {
                if state.clock.core_ratio != ratio {
                    self.event(Event::Status("CBR", ratio.into()));
                }
                self.advance_clock(packet, false);
            }
            Packet::Ptw { payload, has_ip } => {
                state.next_fup = has_ip.then_some(Arrival::Ignored);
                match status {
                    Status::Following => state.goal = Some(Goal::PtWrite(payload)),
                    Status::InHost => {}
                    _ => self.event(Event::PtWrite(payload)),
                }
            }
            Packet::ExStop { has_ip: true } | Packet::Cfe { has_ip: true, .. } if is_following => {
                state.next_fup = Some(Arrival::Event(status_event(packet)));
            }
            Packet::ExStop { has_ip }
            | Packet::Cfe { has_ip, .. }
            | Packet::Bep { has_ip }
            | Packet::Trig { has_ip, .. } => {
                state.next_fup = has_ip.then_some(Arrival::Ignored).or(state.next_fup);
                self.event(status_event(packet));
            }
            Packet::Tnt { .. } | Packet::PsbEnd | Packet::Vmcs(_) => {}
            _ => self.event(status_event(packet)),
        }
    }

    fn read_transfer(&mut self, packet: Packet, addr: Option<u64>) {
        let (is_disabling, is_enabling) = (matches!(packet, Packet::Disable(_)), matches!(packet, Packet::Enable(_)));
        let state = &mut self.state;
        state.next_fup = None;
        match (state.status, addr) {
            (Status::Following, _) if state.is_diverted && !is_enabling => self.divert(addr, is_disabling),
            (Status::Following, _) if is_disabling => state.goal = Some(Goal::Disable(addr)),
            (Status::Lost, _) if is_disabling => self.disable(Event::Disabled),
            _ if is_disabling => state.status = Status::Disabled,
            (Status::Following, _) => {
                self.recover(self.mismatch());
                addr.inspect(|addr| self.resume(*addr, is_enabling));
            }
            (_, Some(addr)) => self.resume(addr, is_enabling),
            (_, None) => {}
        }
    }

    fn read_fup(&mut self, addr: Option<u64>) {
        let meaning = self.state.next_fup.take();
        let (Some(addr), false) = (addr, meaning == Some(Arrival::Ignored)) else { return };
        let mut arrival = meaning.unwrap_or(Arrival::Diverted);
        match self.state.status {
            Status::Disabled | Status::InHost => return,
            Status::Overflowed if self.errata.stray_fup_after_overflow && self.is_about_to_enable() => return,
            Status::Overflowed => {
                arrival = meaning.unwrap_or(Arrival::Noted);
                self.resume(addr, false);
            }
            Status::Lost => self.resume(addr, false),
            Status::Following if self.state.branches > 0 || self.state.is_diverted => {
                self.recover(self.mismatch());
                self.resume(addr, false);
            }
            Status::Following => {
                if arrival == Arrival::Aborted && self.errata.wrong_branch_before_abort && !self.leads_to(addr) {
                    self.state.ip = addr;
                }
            }
        }
        self.state.goal = (self.state.status == Status::Following).then_some(Goal::Reach(addr, arrival));
    }

    fn read_tma(&mut self, packet: Packet, is_guest: bool) {
        if self.errata.bad_tma_in_guest && is_guest { self.input.skip(1) } else { self.advance_clock(packet, is_guest) }
    }

    fn is_about_to_enable(&self) -> bool {
        let prepares = |packet: &Packet| matches!(packet, Packet::Mode { .. } | Packet::Pip { .. } | Packet::Vmcs(_));
        matches!(self.input.peek().find(|packet| !packet.is_filler() && !prepares(packet)), Some(Packet::Enable(_)))
    }

    /// The packets up to PSBEND only restate what holds, and come in any order.
    fn read_psb(&mut self) {
        let paging = |packet| if let Packet::Pip { is_guest, .. } = packet { Some(is_guest) } else { None };
        let header = self.input.peek().take_while(|packet| *packet != Packet::PsbEnd);
        let (is_guest, mut addr) = (header.filter_map(paging).next().unwrap_or(self.is_in_guest()), None);
        loop {
            let packet = match self.input.next() {
                Some((_, Token::Packet(packet))) => packet,
                Some((offset, other)) => return self.report_unreadable(offset, &other),
                None => return,
            };
            match packet {
                Packet::PsbEnd => break,
                Packet::Fup(ip) => addr = ip.addr,
                Packet::Mode { bitness, .. } => self.state.pending.bitness = Some(bitness),
                Packet::Pip { cr3, is_guest } => self.state.pending.paging = Some((cr3, is_guest)),
                Packet::Tsx { is_active, .. } => self.state.is_speculative = is_active,
                Packet::Tma { .. } => self.read_tma(packet, is_guest),
                Packet::Overflow => return self.read_rare(packet),
                Packet::Psb => addr = None,
                Packet::Vmcs(_) => {}
                _ if packet.is_filler() => self.advance_clock(packet, is_guest),
                _ => return self.recover(self.mismatch()),
            }
        }
        // No packet waits for another across a PSB.
        self.state.next_fup = None;
        if self.state.is_diverted || self.state.branches > 0 {
            self.recover(self.mismatch());
        }
        match (self.state.status, addr) {
            (Status::Following, Some(addr)) => self.state.goal = Some(Goal::Reach(addr, Arrival::Noted)),
            (_, Some(addr)) if !(self.errata.early_fup_in_psb && self.is_about_to_enable()) => self.resume(addr, false),
            (Status::Following, None) => {
                self.error(Problem::LostTrace);
                self.lose_track(Status::Disabled);
            }
            _ => self.state.status = Status::Disabled,
        }
    }
}

fn status_event(packet: Packet) -> Event {
    let (name, fields) = packet.describe();
    Event::Status(name, fields.first().map_or(0, |(_, value)| *value))
}
