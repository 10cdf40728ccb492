//! The events that come from a vCPU's accesses to devices and MSRs: `io`, `mmio`, `msr` and `console`.

use iced_x86::Mnemonic;

use super::probes::EventProbes;
use crate::probe::hit::{HitContext, HitHandler, Origin, RowBuilder};
use crate::probe::notify::Kind;
use crate::probe::patch::View;
use crate::probe::plan::Source;
use crate::sync::lock;
use crate::text;
use crate::value::Value;
use crate::vm::{Address, DeviceAccess, Target, Vcpu};
use crate::x86::{self, Cpu, msr};

const MAX_LINE: usize = 4096;

impl EventProbes<'_> {
    /// Records the accesses that `vcpu` has logged: at its last exit, or in a step from the registers `before`.
    pub fn report_accesses(&mut self, vcpu: &mut Vcpu<'_>, before: Option<&Cpu>, hits: &mut HitHandler<'_>) {
        let (mut accesses, exit_ip) = (std::mem::take(&mut vcpu.accesses.entries), vcpu.cpu.rip);
        if std::mem::take(&mut vcpu.accesses.has_overflowed) {
            let warning = "one probed instruction made over a million accesses, and the later ones are missing";
            self.shared.warnings.once(warning, vcpu.cpu.pc());
        }
        let found = before.cloned().or_else(|| self.find_instruction(accesses.first()?, vcpu));
        // With an `out` at rip, the same exit may come from that or from the instruction before.
        let is_plain = |found: &&Cpu| {
            found.rip == vcpu.cpu.rip
                || x86::fetch(&vcpu.cpu, &View(&self.shared.patches)).0.mnemonic() != Mnemonic::Out
        };
        let is_as_it_exited = before.is_none() && vcpu.cpu.rip == exit_ip;
        if let Some(found) = found.as_ref().filter(|_| self.can_wait && is_as_it_exited).filter(is_plain) {
            accesses.iter().take(1).for_each(|access| self.backlog.learn(access, &vcpu.cpu, found));
        }
        let cpu = self.shared.stubs.unwind(found.as_ref().unwrap_or(&vcpu.cpu));
        let origin = Origin { is_exact: found.is_some(), ..Origin::at(cpu.as_ref().unwrap_or(&vcpu.cpu)) };
        hits.observe(&vcpu.cpu, &[]);
        for access in accesses.drain(..) {
            self.report_access(access, origin, HitContext::new(hits.guest, &*vcpu, origin.cpu), hits);
        }
        vcpu.accesses.entries = accesses;
    }

    /// Keeps the access of the last exit for [`Self::catch_up`], if its record needs nothing else of this moment.
    pub fn put_off(&mut self, vcpu: &mut Vcpu<'_>, rows: &RowBuilder<'_>) -> bool {
        let can_wait = self.can_wait && !self.shared.stubs.are_in_use() && !rows.subscribers.want_any(Kind::Event);
        let (true, &[access]) = (can_wait, &vcpu.accesses.entries[..]) else { return false };
        self.backlog.add(access, &vcpu.cpu, rows.recorder, vcpu.index) && vcpu.accesses.entries.pop().is_some()
    }

    /// Records what has been put off. That must come before any other record of the vCPU's, and before it waits.
    pub fn catch_up(&mut self, vcpu: &Vcpu<'_>, hits: &mut HitHandler<'_>) {
        if self.backlog.entries.is_empty() {
            return;
        }
        hits.observe(&vcpu.cpu, &[]);
        for (access, cpu, time_ns) in std::mem::take(&mut self.backlog.entries) {
            let origin = Origin { time_ns: Some(time_ns), ..Origin::at(&cpu) };
            self.report_access(access, origin, HitContext::new(hits.guest, vcpu, &cpu), hits);
        }
        hits.rows.recorder.expect_no_rows(vcpu.index);
    }

    /// The registers at the instruction that has made `access`.
    fn find_instruction(&mut self, access: &DeviceAccess, vcpu: &mut Vcpu<'_>) -> Option<Cpu> {
        if !vcpu.has_passed(access, &View(&self.shared.patches)) {
            return Some(vcpu.cpu.clone());
        }
        let found = match access.target {
            Target::Bus(Address::Port(port)) => self.preceding.out(&vcpu.cpu, port, access.size),
            Target::Bus(Address::Memory(addr)) => {
                self.preceding.store(&vcpu.cpu, addr, &access.value?.to_le_bytes()[..access.size.into()])
            }
            Target::Msr(_) => None,
        };
        found.map(|(before, _)| before)
    }

    fn report_access(
        &mut self,
        access: DeviceAccess,
        origin: Origin<'_>,
        now: HitContext<'_>,
        hits: &mut HitHandler<'_>,
    ) {
        let value = access.value.map_or(Value::unavailable(), Value::Unsigned);
        let is_write = Value::Signed(access.is_write.into());
        match access.target {
            Target::Msr(index) => {
                self.has_new_entry |= index == msr::LSTAR && access.is_write;
                let values =
                    [Value::Unsigned(index.into()), msr::name(index).unwrap_or_default().into(), value, is_write];
                self.fire(Source::Msr, &values, origin, now, hits);
            }
            Target::Bus(address) => {
                let (source, number) = match address {
                    Address::Port(port) => (Source::Port, port.into()),
                    Address::Memory(addr) => (Source::Mmio, addr.0),
                };
                if self.has(source) {
                    let device = self.shared.vm.devices.bus.name(address).unwrap_or_default();
                    let values =
                        [Value::Unsigned(number), Value::Signed(access.size.into()), value, is_write, device.into()];
                    self.fire(source, &values, origin, now, hits);
                }
            }
        }
        if let Some(byte) = access.value.filter(|_| access.is_printed && self.has(Source::Console)) {
            self.print(byte as u8, origin, now, hits);
        }
    }

    fn print(&self, byte: u8, origin: Origin<'_>, now: HitContext<'_>, hits: &mut HitHandler<'_>) {
        let mut line = lock(&self.shared.line);
        line.0.extend((byte != b'\n').then_some(byte));
        line.1.clone_from(origin.cpu);
        if byte == b'\n' || line.0.len() == MAX_LINE {
            let bytes = std::mem::take(&mut line.0);
            drop(line);
            self.fire_line(&bytes, origin, now, hits);
        }
    }

    /// The run has ended, perhaps within a line.
    pub fn end_line(&self, vcpu: &Vcpu<'_>, hits: &mut HitHandler<'_>) {
        let (bytes, cpu) = std::mem::take(&mut *lock(&self.shared.line));
        if bytes.iter().any(|byte| *byte != b'\r') {
            self.fire_line(&bytes, Origin::at(&cpu), HitContext::new(hits.guest, vcpu, &cpu), hits);
        }
    }

    fn fire_line(&self, bytes: &[u8], origin: Origin<'_>, now: HitContext<'_>, hits: &mut HitHandler<'_>) {
        self.fire(Source::Console, &[text::reversible(bytes).trim_matches('\r').into()], origin, now, hits);
    }
}
