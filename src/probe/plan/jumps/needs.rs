//! What generated code must log, so that a hit's expressions can be evaluated after the guest has moved on.

use super::guest::{GuestCode, Obstacle};
use crate::addr::VirtAddr;
use crate::expr::Expr;
use crate::probe::plan::{Captures, Input};
use crate::x86::Register;

const MAX_LOADS: usize = 64;

/// An integer at a fixed address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Load {
    pub addr: VirtAddr,
    pub size: usize,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Needs {
    /// A bit for each general register, in encoding order.
    pub registers: u16,
    pub flags: bool,
    pub top_of_stack: bool,
    pub loads: Vec<Load>,
}

impl Needs {
    pub fn add(&mut self, captures: &Captures, guest: &GuestCode) -> Result<(), Obstacle> {
        let values = captures.values.iter().map(|capture| &capture.compiled.expr);
        captures.condition.iter().chain(values).try_for_each(|expr| self.add_expr(expr, guest))
    }

    /// How many words that is in a log.
    pub fn words(&self) -> usize {
        let single_words = usize::from(self.flags) + usize::from(self.top_of_stack);
        self.registers.count_ones() as usize + single_words + self.loads.len()
    }

    pub fn merge(&mut self, other: &Self) {
        self.registers |= other.registers;
        self.flags |= other.flags;
        self.top_of_stack |= other.top_of_stack;
        other.loads.iter().for_each(|load| self.add_load(*load));
    }

    fn add_load(&mut self, load: Load) {
        if !self.loads.contains(&load) {
            self.loads.push(load);
        }
    }

    pub(super) fn add_expr(&mut self, expr: &Expr<Input>, guest: &GuestCode) -> Result<(), Obstacle> {
        match expr {
            Expr::Input(Input::Register(register) | Input::AtEntry(register)) => match register {
                Register::General(register) => self.registers |= 1 << register.full_register().number(),
                Register::Flags(_) => self.flags = true,
                Register::Ip(_) => {}
                _ => return Err("it reads a segment, control or vector register"),
            },
            Expr::Input(Input::PerCpuOffset) => return Err("it reads a per-CPU variable"),
            Expr::Load(size, addr) => {
                let addr = addr.constant().and_then(|addr| addr.as_u64()).map(VirtAddr);
                let addr = addr.filter(|addr| guest.is_data(*addr, *size)).ok_or("it reads memory that may fault")?;
                self.add_load(Load { addr, size: *size });
                if self.loads.len() > MAX_LOADS {
                    return Err("it reads more than 64 variables");
                }
            }
            Expr::Bytes(..) | Expr::String(_) => return Err("it reads a string or a block of memory"),
            _ => expr.operands().iter().try_for_each(|inner| self.add_expr(inner, guest))?,
        }
        Ok(())
    }
}
