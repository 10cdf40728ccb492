//! Working out the chain of exceptions that ended in a triple fault. The CPU keeps none of them, but since none was
//! delivered, the registers and the tables are still those that the first one met.

mod checks;
mod delivery;
mod instruction;
#[cfg(test)]
mod tests;

use self::checks::{Exception, Source};
pub(crate) use self::instruction::{can_fetch, stranded};
use super::tables::{DOUBLE_FAULT, PAGE_FAULT};
use super::{Cpu, Memory, flags};

/// As much as can be told of a triple fault.
pub(crate) struct Chain {
    /// `None` if it is unknown.
    first: Option<Exception>,
    /// Each exception that the CPU tried to deliver, and what that raised. Without `first`, only the double fault.
    failures: Vec<(Exception, Exception)>,
}

impl Chain {
    /// `cpu` has shut down. `last_interrupt` is the newest one that it is known to have been sent.
    pub fn of(cpu: &Cpu, memory: &impl Memory, last_interrupt: Option<u8>) -> Self {
        let chain = match instruction::raised(cpu, memory) {
            Some(first) => Self::starting_with(cpu, memory, first),
            None if instruction::is_harmless(cpu, memory) => Self::of_interrupt(cpu, memory, last_interrupt),
            None => None,
        };
        chain.unwrap_or_else(|| Self { first: None, failures: follow(cpu, memory, double_fault()).unwrap_or_default() })
    }

    /// The same where the instruction is known not to be the cause. `None` if the interrupt is not either.
    pub fn of_interrupt(cpu: &Cpu, memory: &impl Memory, last_interrupt: Option<u8>) -> Option<Self> {
        let vector = last_interrupt.filter(|_| cpu.flag(flags::IF) && !cpu.flag(flags::TF))?;
        let why = "the last one that KVM injected".into();
        Self::starting_with(cpu, memory, Exception { vector, source: Source::Device, why })
    }

    /// `None` if `first` would have reached a handler, and so is not what happened.
    fn starting_with(cpu: &Cpu, memory: &impl Memory, first: Exception) -> Option<Self> {
        Some(Self { failures: follow(cpu, memory, first.clone())?, first: Some(first) })
    }

    /// The first exception and its reason, to follow the words "triple fault, ".
    pub fn beginning(&self) -> String {
        let known = |first: &Exception| format!("which began with {}: {}", first.name(), first.why);
        self.first.as_ref().map_or("whose first exception is unknown".into(), known)
    }

    /// A sentence for each delivery that failed.
    pub fn failures(&self) -> Vec<String> {
        let sentence = |(tried, raised): &(Exception, Exception)| {
            let outcome = match tried.is(DOUBLE_FAULT) {
                true => ", and so a triple fault",
                false if is_double(tried, raised) => ", and so a double fault",
                false => "",
            };
            format!("Delivering {} raised {}{outcome}: {}.", tried.mnemonic(), raised.mnemonic(), raised.why)
        };
        self.failures.iter().map(sentence).collect()
    }
}

fn double_fault() -> Exception {
    Exception::new(DOUBLE_FAULT, "")
}

/// Whether `raised`, within the delivery of `tried`, makes a double fault. Otherwise it is delivered in its place.
fn is_double(tried: &Exception, raised: &Exception) -> bool {
    let is_contributory = |exception: &Exception| [0, 10, 11, 12, 13].into_iter().any(|vector| exception.is(vector));
    tried.is(PAGE_FAULT) || is_contributory(tried) && is_contributory(raised)
}

/// `None` if a handler is reached. A delivery raises only contributory exceptions and page faults, so this takes 4 turns at most.
fn follow(cpu: &Cpu, memory: &impl Memory, mut tried: Exception) -> Option<Vec<(Exception, Exception)>> {
    let mut failures = Vec::new();
    loop {
        let raised = delivery::deliver(cpu, memory, &tried).err()?;
        failures.push((tried.clone(), raised.clone()));
        if tried.is(DOUBLE_FAULT) {
            return Some(failures);
        }
        tried = if is_double(&tried, &raised) { double_fault() } else { raised };
    }
}
