//! Accesses to devices whose records are made later, many at a time.
//!
//! After an exit the caches are cold, and making one record takes several times as long as it does in a row of them.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::addr::VirtAddr;
use crate::recording::Recorder;
use crate::vm::{Address, DeviceAccess, Target};
use crate::x86::{Cpu, flags};

const MAX_ENTRIES: usize = 256;
const MAX_KNOWN: usize = 1 << 12;

/// An exit's rip, page tables and RF; and its access's size, direction and whether that is to a port.
type Exit = (VirtAddr, u64, bool, u8, bool, bool);

#[derive(Default)]
pub(super) struct Backlog {
    /// The registers at the instruction that such an exit has come from before.
    known: FxHashMap<Exit, Rc<Cpu>>,
    /// Each with those, and its time.
    pub entries: Vec<(DeviceAccess, Rc<Cpu>, u64)>,
}

fn exit(access: &DeviceAccess, cpu: &Cpu) -> Exit {
    let is_port = matches!(access.target, Target::Bus(Address::Port(_)));
    (cpu.pc(), cpu.cr3, cpu.flag(flags::RF), access.size, access.is_write, is_port)
}

impl Backlog {
    pub fn learn(&mut self, access: &DeviceAccess, at_exit: &Cpu, at_instruction: &Cpu) {
        if self.known.len() == MAX_KNOWN {
            self.known.clear();
        }
        self.known.insert(exit(access, at_exit), at_instruction.clone().into());
    }

    /// False if there is no room, or the instruction is not known. Until the entries are recorded, later records wait.
    pub fn add(&mut self, access: DeviceAccess, cpu: &Cpu, recorder: &Recorder, vcpu: u32) -> bool {
        let has_room = self.entries.len() < MAX_ENTRIES && matches!(access.target, Target::Bus(_));
        let Some(known) = self.known.get(&exit(&access, cpu)).filter(|_| has_room) else { return false };
        let time_ns = if self.entries.is_empty() { recorder.expect_rows(vcpu) } else { recorder.now() };
        self.entries.push((access, known.clone(), time_ns));
        true
    }
}
