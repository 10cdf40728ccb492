//! The breakpoints and watchpoints that a debugger has inserted.
//!
//! GDB takes its breakpoints out at every stop and puts them back afterwards. They leave the guest only if they are still
//! out when it runs again, so each keeps its jump.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::registers::RegisterFile;
use super::{bytecode, framing};
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::probe::breakpoint::{Breakpoint, Watchpoint};
use crate::probe::session::Session;
use crate::x86::Cpu;

const MAX_POINTS: usize = 200_000;

/// An address, and the kind of `Z` packet. Both kinds get the same sort of breakpoint.
pub(super) type Key = (VirtAddr, u8);
/// GDB's bytecode for each of its conditions at one address.
type Conditions = Vec<Vec<u8>>;

pub(super) struct Points<'a> {
    session: &'a Session,
    /// Those of the packet that is being answered.
    conditions: Conditions,
    inserted: BTreeMap<Key, (Conditions, Arc<Breakpoint>)>,
    /// What the guest last ran with.
    in_guest: BTreeMap<Key, (Conditions, Arc<Breakpoint>)>,
    watchpoints: BTreeSet<Watchpoint>,
    notices: Vec<String>,
}

impl<'a> Points<'a> {
    pub fn new(session: &'a Session) -> Self {
        let (conditions, inserted, in_guest, watchpoints, notices) = Default::default();
        Self { session, conditions, inserted, in_guest, watchpoints, notices }
    }

    /// Takes a list of `Xlength,bytes` for the next breakpoint. `None` if it is malformed.
    pub fn expect_conditions(&mut self, list: &str) -> Option<()> {
        let parse = |item: &str| {
            let (length, digits) = item.trim_end_matches(';').split_once(',')?;
            framing::from_hex(digits.as_bytes()).filter(|code| framing::number(length) == Some(code.len() as u64))
        };
        self.conditions = list.split('X').skip(1).map(parse).collect::<Option<_>>()?;
        Some(())
    }

    /// Replaces any breakpoint with this `key`.
    pub fn add_breakpoint(&mut self, key: Key, registers: &RegisterFile, cpu: &Cpu) -> Result<()> {
        let (breakpoints, conditions, addr) = (&self.session.breakpoints, std::mem::take(&mut self.conditions), key.0);
        self.check_room()?;
        if let Some(same) = self.in_guest.get(&key).filter(|(known, _)| *known == conditions) {
            self.inserted.insert(key, same.clone());
            return Ok(());
        }
        // GDB checks its conditions again at each stop, so one that is left out here costs only time.
        let condition = bytecode::any_of(&conditions, &|number| registers.in_condition(number, addr));
        if condition.is_none() && !conditions.is_empty() {
            self.notices.push(format!("the condition at {addr} is left to the debugger, which is slow"));
        }
        let breakpoint = breakpoints.plan(addr, condition)?;
        if breakpoints.locate(cpu, addr).is_none() && !breakpoints.is_in_guest_loaded(addr) {
            self.notices
                .push(format!("{addr} is not mapped yet, so its first hits may be missed; --symbols prevents that"));
        }
        self.inserted.insert(key, (conditions, breakpoint));
        Ok(())
    }

    fn check_room(&self) -> Result<()> {
        if self.inserted.len() + self.watchpoints.len() >= MAX_POINTS {
            bail!("there can be at most {MAX_POINTS} breakpoints and watchpoints");
        }
        Ok(())
    }

    pub fn remove_breakpoint(&mut self, key: Key) {
        self.inserted.remove(&key);
    }

    pub fn add_watchpoint(&mut self, watchpoint: Watchpoint, cpu: &Cpu) -> Result<()> {
        self.check_room()?;
        self.session.add_watchpoint(watchpoint, cpu).map(|()| _ = self.watchpoints.insert(watchpoint))
    }

    pub fn remove_watchpoint(&mut self, watchpoint: Watchpoint) -> Result<()> {
        self.watchpoints.remove(&watchpoint);
        self.session.remove_watchpoint(watchpoint)
    }

    pub fn has(&self, watchpoint: &Watchpoint) -> bool {
        self.watchpoints.contains(watchpoint)
    }

    /// What the user is to be told once the debugger listens.
    pub fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices)
    }

    /// Gives the guest the breakpoints that are inserted now, through the page tables of `cpu`.
    pub fn apply(&mut self, cpu: &Cpu) -> Result<()> {
        self.in_guest.clone_from(&self.inserted);
        let Session { breakpoints, stops, .. } = self.session;
        breakpoints.set(self.inserted.values().map(|(_, breakpoint)| breakpoint), cpu, stops.has_guest_run())
    }

    pub fn remove_all(&mut self, cpu: &Cpu) -> Result<()> {
        self.inserted.clear();
        std::mem::take(&mut self.watchpoints).into_iter().try_for_each(|it| self.session.remove_watchpoint(it))?;
        if self.in_guest.is_empty() { Ok(()) } else { self.apply(cpu) }
    }
}
