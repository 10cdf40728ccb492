//! The checks that both an instruction and a delivery make, and the exceptions that they raise.

use crate::addr::VirtAddr;
use crate::x86::tables::{EXCEPTIONS, GENERAL_PROTECTION, NOT_PRESENT, PAGE_FAULT, STACK_FAULT};
use crate::x86::{Cpu, Memory, Segment, paging};

pub(super) type Check<T = ()> = Result<T, Exception>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Exception {
    pub vector: u8,
    pub source: Source,
    pub why: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Processor,
    /// `int n` or `int3`.
    Software,
    Device,
}

impl Exception {
    pub fn new(vector: u8, why: impl Into<String>) -> Self {
        Self { vector, source: Source::Processor, why: why.into() }
    }

    /// Whether it is that exception, and not an interrupt of the same number.
    pub fn is(&self, vector: u8) -> bool {
        self.vector == vector && self.source == Source::Processor
    }

    pub fn name(&self) -> String {
        let known = EXCEPTIONS.iter().find(|(vector, _)| self.is(*vector));
        known.map_or_else(|| format!("interrupt {:#x}", self.vector), |(_, name)| (*name).into())
    }

    /// The short form of the name, such as `#PF`.
    pub fn mnemonic(&self) -> String {
        let name = self.name();
        name.split(['(', ')']).nth(1).unwrap_or(&name).into()
    }
}

pub(super) fn require(holds: bool, vector: u8, why: impl Into<String>) -> Check {
    if holds { Ok(()) } else { Err(Exception::new(vector, why)) }
}

/// What an access to memory is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
    Fetch,
}

/// An access to `size` bytes from `ring`. `what` comes before their address in the reason.
pub(super) fn pages(
    cpu: &Cpu,
    memory: &impl Memory,
    what: &str,
    (start, size): (VirtAddr, usize),
    access: Access,
    ring: u8,
) -> Check {
    let last = start + size.saturating_sub(1) as u64;
    [start, last.page().max(start)].into_iter().try_for_each(|addr| {
        let why = |problem| format!("{what} {addr}, which {problem}");
        require(!cpu.is_long_mode() || paging::is_canonical(cpu, addr), GENERAL_PROTECTION, why("is not canonical"))?;
        let mapping = paging::walk(cpu, memory, addr).map_err(|_| Exception::new(PAGE_FAULT, why("is not mapped")))?;
        let is_allowed = match access {
            Access::Fetch => mapping.allows_fetch(cpu, ring),
            _ => mapping.allows(cpu, ring, access == Access::Write),
        };
        require(is_allowed, PAGE_FAULT, why("its page forbids"))
    })
}

/// What an exception of [`pages`] becomes when the address is on a stack.
pub(super) fn on_stack(exception: Exception) -> Exception {
    if exception.is(GENERAL_PROTECTION) { Exception { vector: STACK_FAULT, ..exception } } else { exception }
}

/// The `size` bytes, at most 16, that the CPU reads from one of its tables. Outside RAM they are all ones.
pub(super) fn table_entry(cpu: &Cpu, memory: &impl Memory, what: &str, addr: VirtAddr, size: usize) -> Check<u128> {
    let mut bytes = [0; 16];
    pages(cpu, memory, &format!("{what} is at"), (addr, size), Access::Read, 0)?;
    if paging::read(cpu, memory, addr, &mut bytes[..size]).is_err() {
        bytes[..size].fill(0xff);
    }
    Ok(u128::from_le_bytes(bytes))
}

/// The descriptor of `selector`. One that has none raises `vector`.
pub(super) fn descriptor(cpu: &Cpu, memory: &impl Memory, selector: u16, vector: u8) -> Check<Segment> {
    let (name, table) = if selector & 4 == 0 { ("GDT", cpu.gdt) } else { ("LDT", cpu.ldt) };
    require(selector > 3, vector, "the selector is null")?;
    let why = format!("selector {selector:#x} lies past the {name}'s limit of {:#x}", table.limit);
    require(u32::from(selector | 7) <= table.limit, vector, why)?;
    let what = format!("the {name}'s entry for selector {selector:#x}");
    let bits = table_entry(cpu, memory, &what, table.base + u64::from(selector & !7), 8)?;
    Ok(Segment::from_descriptor(selector, bits as u64))
}

/// That `segment` is there, and `is_fit` to be a `kind` segment. If it is unfit, that raises `vector`.
pub(super) fn usable(segment: Segment, kind: &str, is_fit: bool, vector: u8) -> Check<Segment> {
    let selector = segment.selector;
    require(is_fit, vector, format!("selector {selector:#x} names no {kind} segment"))?;
    let absent = if kind == "stack" { STACK_FAULT } else { NOT_PRESENT };
    require(segment.is_present(), absent, format!("the segment of selector {selector:#x} is not present"))?;
    Ok(segment)
}
