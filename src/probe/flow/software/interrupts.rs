//! Seeing interrupts between two stops: where they struck, and where execution resumed.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::addr::{PhysAddr, VirtAddr};
use crate::config::Text;
use crate::symbols::{Program, Want};
use crate::x86::{Cpu, Memory, paging, tables};

/// More threads than this are seldom interrupted in the traced code at one time. The oldest is forgotten.
const MAX_SUSPENDED: usize = 1024;

/// The handlers in one vCPU's IDT.
#[derive(Default)]
pub(super) struct Handlers {
    table: Vec<u8>,
    /// A vector of each.
    vectors: FxHashMap<VirtAddr, u8>,
}

impl Handlers {
    /// Reads the IDT of `cpu`. If it has changed, returns where its handlers start.
    pub fn update(&mut self, view: &impl Memory, program: &Program, cpu: &Cpu) -> Option<Vec<PhysAddr>> {
        const LARGEST: usize = 256 * 16;
        let mut table = [0; LARGEST];
        let size = paging::read_some(cpu, view, cpu.idt.base, &mut table[..LARGEST.min(cpu.idt.limit as usize + 1)]);
        if self.table == table[..size] {
            return None;
        }
        self.table = table[..size].into();
        // A gate may point anywhere, and a patch belongs only on what is known to start an instruction.
        let is_code = |addr: &VirtAddr| program.sites(&Text::new(addr.to_string()), Want::default()).is_ok();
        let handler = |vector| Some((tables::handler(cpu, view, vector).filter(is_code)?, vector));
        self.vectors = (0..=u8::MAX).rev().filter_map(handler).collect();
        Some(self.vectors.keys().filter_map(|addr| paging::translate(cpu, view, *addr)).collect())
    }

    /// What was interrupted, if `cpu` stands at the start of a handler.
    pub fn interrupted(&self, view: &impl Memory, cpu: &Cpu) -> Option<Suspended> {
        let vector = self.vectors.get(&cpu.pc())?;
        let has_error_code = tables::has_error_code(cpu, *vector);
        let (word, is_retried) = (cpu.bitness().word(), matches!(*vector, tables::NMI | 7 | tables::PAGE_FAULT | 32..));
        let saved_ip = paging::translate(cpu, view, cpu.stack_top() + (usize::from(has_error_code) * word) as u64)?;
        Some(Suspended { cpu: tables::interrupted(cpu, view, has_error_code)?, saved_ip, word, is_retried })
    }
}

/// Code that an interrupt has left.
pub(super) struct Suspended {
    pub cpu: Cpu,
    /// Where the interrupt's frame has the address to go back to, and its size.
    saved_ip: PhysAddr,
    word: usize,
    /// Its handler is of a kind that seldom skips the instruction.
    is_retried: bool,
}

/// Traced code that waits for a handler to return. Any vCPU may resume it, and no stop shows that.
#[derive(Default)]
pub(super) struct Waiting(VecDeque<Suspended>);

impl Waiting {
    pub fn add(&mut self, suspended: Suspended) {
        self.forget(&suspended.cpu);
        if self.0.len() == MAX_SUSPENDED {
            self.0.pop_front();
        }
        self.0.push_back(suspended);
    }

    /// Drops what was waiting on the stack that `cpu` is back on.
    pub fn forget(&mut self, cpu: &Cpu) {
        self.0.retain(|it| (it.cpu.stack_top(), it.cpu.cr3) != (cpu.stack_top(), cpu.cr3));
    }

    /// Where `cpu` must have resumed, given which addresses lead straight to where it stands.
    pub fn resume(&mut self, view: &impl Memory, cpu: &Cpu, leads_here: impl Fn(VirtAddr) -> bool) -> Option<VirtAddr> {
        let start = |it: &Suspended| {
            let mut saved = [0; 8];
            view.read(it.saved_ip, &mut saved[..it.word]);
            // A handler may have changed the frame to skip an instruction. Or the present stop has put its own there.
            let saved = Some(it.cpu.code_address(u64::from_le_bytes(saved)));
            let saved = saved.filter(|saved| !it.is_retried || *saved != cpu.pc());
            saved.into_iter().chain([it.cpu.pc()]).find(|addr| leads_here(*addr))
        };
        let distance = |it: &Suspended| (it.cpu.cr3 != cpu.cr3, it.cpu.stack_top().0.abs_diff(cpu.stack_top().0));
        let candidates = self.0.iter().enumerate().filter_map(|(index, it)| Some((distance(it), index, start(it)?)));
        let (_, index, start) = candidates.min()?;
        self.0.remove(index);
        Some(start)
    }
}
