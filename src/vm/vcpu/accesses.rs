//! Accesses that KVM reports from the middle of an instruction, or only after it.

use iced_x86::Mnemonic;

use super::Vcpu;
use super::access_log::{DeviceAccess, Target};
use super::run_page::Exit;
use crate::addr::PhysAddr;
use crate::vm::bus::Address;
use crate::x86::{self, Memory, flags, paging};

impl Vcpu<'_> {
    /// Whether rip has passed the instruction that made `access` at the last exit.
    pub fn has_passed(&mut self, access: &DeviceAccess, memory: &impl Memory) -> bool {
        // KVM's emulator sets RF for as long as a `rep` goes on.
        if !access.is_write || self.cpu.flag(flags::RF) {
            return false;
        }
        let Target::Bus(address) = access.target else { return false };
        let byte_before = |distance| paging::read_int(&self.cpu, memory, self.cpu.pc().back(distance), 1);
        let follows_out =
            || matches!(byte_before(1), Some(0x6e | 0x6f | 0xee | 0xef)) || matches!(byte_before(2), Some(0xe6 | 0xe7));
        match address {
            Address::Memory(_) => true,
            Address::Port(_) if !follows_out() => false,
            Address::Port(_) => {
                if x86::fetch(&self.cpu, memory).0.mnemonic() == Mnemonic::Out {
                    self.complete_out();
                }
                true
            }
        }
    }

    /// After an [`Event::RamWrite`](crate::vm::Event::RamWrite): the other pieces of that store, 8 bytes at most each.
    pub fn rest_of_store(&mut self) -> Vec<(PhysAddr, Vec<u8>)> {
        let (vm, mut pieces) = (self.vm, Vec::new());
        self.page.set_immediate_exit(true);
        while let Ok(Exit::Mmio { addr, is_write: true, data }) = self.page.run(&self.fd) {
            if vm.ram.contains(addr) {
                pieces.push((addr, data.into()));
            } else {
                self.accesses.write(vm, Address::Memory(addr), data);
            }
        }
        pieces
    }

    pub(super) fn answer_read(&mut self, addr: PhysAddr, size: usize, memory: &impl Memory) {
        memory.read(addr, &mut self.page.mmio_answer()[..size]);
    }
}
