//! The instructions that stop a vCPU, and recognising them in whichever exit a host makes of them.
//!
//! | Instruction | Exit | rip |
//! |---|---|---|
//! | `int3` | A debug exit, or an emulation failure | At it |
//! | `int3` | #BP through the VMM's IDT | Past it |
//! | `out` in ring 0 | A port write | Past it |
//! | `out` in ring 3 | #GP through the VMM's IDT, or a trap at the start of the guest's own #GP handler | At it |

use super::{Event, interrupts};
use crate::addr::{PhysAddr, VirtAddr};
use crate::x86::{Bitness, Cpu, Memory, paging, tables};

/// What takes the place of an instruction's first byte.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum TrapInstruction {
    #[default]
    Int3,
    /// `out imm8, eax`, whose port is whatever byte follows. It exits from ring 0 without any help from the guest's IDT.
    Out,
}

impl TrapInstruction {
    /// The whole instruction, for a place where it covers no other.
    pub fn bytes(self) -> &'static [u8] {
        const UNUSED_PORT: u8 = 0xe0;
        if self == Self::Int3 { &[0xcc] } else { &[0xe7, UNUSED_PORT] }
    }

    pub fn opcode(self) -> u8 {
        self.bytes()[0]
    }

    /// Whether the opcode would not exit if `byte` followed it at `addr`, since that names a port that KVM answers itself.
    pub fn is_swallowed_before(self, addr: PhysAddr, byte: u8) -> bool {
        let may_be_16_bit = addr.0 < 1 << 20;
        let is_kernel_port = |size| interrupts::is_kernel_port(byte, size);
        self == Self::Out && (is_kernel_port(4) || may_be_16_bit && is_kernel_port(2))
    }
}

/// The caller's patches.
pub(crate) trait PatchSet {
    /// Guest memory without them.
    fn memory(&self) -> impl Memory;

    /// Whether there is one at offset `ip` of the code segment.
    fn is_patched(&mut self, cpu: &Cpu, ip: u64) -> bool;

    /// A number that changes whenever a patch may have been removed. `None` while no other thread can remove one.
    fn generation(&self) -> Option<u64> {
        None
    }
}

/// One vCPU's means to tell a patch's exit from the guest's own.
pub(super) struct TrapDecoder {
    pub instruction: TrapInstruction,
    /// The handler, and the top of its stack, of a fault that is known to be the guest's own.
    pub own_fault: Option<(VirtAddr, VirtAddr)>,
    retried_generation: u64,
}

impl TrapDecoder {
    pub fn new(instruction: TrapInstruction) -> Self {
        Self { instruction, own_fault: None, retried_generation: 0 }
    }

    /// If a patch caused `event`, undoes all that it did to `cpu` and returns true. `raw` shows the patches.
    pub fn rewind(&mut self, event: &Event, cpu: &mut Cpu, raw: &impl Memory, patches: &mut impl PatchSet) -> bool {
        use TrapInstruction::{Int3, Out};
        let byte_before = |distance| paging::read_int(cpu, raw, cpu.code_address(cpu.rip.wrapping_sub(distance)), 1);
        let executed = match (self.instruction, event) {
            (Int3, Event::Breakpoint) => 0,
            (Int3, Event::Blocked(blocked)) if blocked.is_emulation_failure => 0,
            (Int3, Event::Exception { vector: tables::BREAKPOINT, .. }) => 1,
            (Out, Event::Exception { vector: tables::GENERAL_PROTECTION, .. }) if cpu.ring() == 3 => 0,
            (Out, Event::PortWrite { port, .. }) if byte_before(1) == Some((*port).into()) => 2,
            _ => return false,
        };
        // On its way through an IDT, an `int3` leaves time for another thread to remove it.
        let has_vanished = || {
            let is_guests_own = matches!([2, 1].map(byte_before), [_, None | Some(0xcc)] | [Some(0xcd), Some(3)]);
            executed == 1 && cpu.bitness() == Bitness::Bits64 && !is_guests_own
        };
        let ip = cpu.rip.wrapping_sub(executed) & cpu.bitness().mask();
        let is_trap = patches.is_patched(cpu, ip) || has_vanished() && self.may_retry(patches);
        if is_trap {
            cpu.rip = ip;
            self.unwind_user_trap(cpu, patches);
        }
        is_trap
    }

    /// If `cpu` stands in the guest's #GP handler because of an `out` patch in ring 3, takes it back there.
    fn unwind_user_trap(&mut self, cpu: &mut Cpu, patches: &mut impl PatchSet) {
        let is_own_fault = self.own_fault.take_if(|it| *it == (cpu.pc(), cpu.stack_top())).is_some();
        let Some(user) = self.faulted_in_ring_3(cpu, &patches.memory()).filter(|_| !is_own_fault) else { return };
        if patches.is_patched(&user, user.rip) || self.may_retry(patches) {
            *cpu = user;
        }
    }

    /// The registers behind the frame, if `cpu` has just entered that handler as such a patch would make it.
    fn faulted_in_ring_3(&self, cpu: &Cpu, memory: &impl Memory) -> Option<Cpu> {
        let is_in_handler = cpu.ring() == 0 && self.user_trap_handler(cpu, memory) == Some(cpu.pc());
        let has_no_error_code = is_in_handler && paging::read_int(cpu, memory, cpu.stack_top(), 4) == Some(0);
        has_no_error_code.then(|| tables::interrupted(cpu, memory, true))?.filter(|user| user.ring() == 3)
    }

    /// The handler that a trap in ring 3 goes to, if it does not exit.
    pub fn user_trap_handler(&self, cpu: &Cpu, memory: &impl Memory) -> Option<VirtAddr> {
        let faults = self.instruction == TrapInstruction::Out && cpu.is_protected();
        faults.then(|| tables::handler(cpu, memory, tables::GENERAL_PROTECTION))?
    }

    /// Whether to blame an exception on a patch that has gone since. True at most once per generation, so that an exception
    /// of the guest's own gets through on its second try.
    fn may_retry(&mut self, patches: &impl PatchSet) -> bool {
        patches.generation().is_some_and(|now| std::mem::replace(&mut self.retried_generation, now) != now)
    }
}

#[cfg(test)]
mod tests {
    use super::TrapInstruction::{Int3, Out};
    use super::*;
    use crate::config::{Guest, Ring};
    use crate::image::{Image, Protocol};
    use crate::vm::{Blocked, GuestTraits, Layout, Ram, boot};

    const SITE: u64 = 0x1000;

    /// A patch at [`SITE`], unless it has just been removed.
    struct OnePatch<'a>(&'a Ram, bool);

    impl PatchSet for OnePatch<'_> {
        fn memory(&self) -> impl Memory {
            crate::vm::bus::Dma { memory: self.0, store: &|_, _| false }
        }

        fn is_patched(&mut self, _: &Cpu, ip: u64) -> bool {
            self.1 && ip == SITE
        }

        fn generation(&self) -> Option<u64> {
            Some(1)
        }
    }

    #[test]
    fn the_exit_of_each_host_leads_back_to_the_patch() {
        let exception = |vector| Event::Exception { vector, error_code: None };
        let port = |port| Event::PortWrite { port, size: 4, value: 0 };
        let cannot_emulate = Event::Blocked(Blocked { is_emulation_failure: true, ..Blocked::default() });
        // The first byte at the site, the exit, how far rip has got, and whether the first and a second try are traps.
        let table = [
            (Int3, Ring::Kernel, 0xcc, Event::Breakpoint, 0, [true; 2]),
            (Int3, Ring::Kernel, 0xcc, cannot_emulate, 0, [true; 2]),
            (Int3, Ring::Kernel, 0xcc, Event::Blocked(Blocked::default()), 0, [false; 2]),
            (Int3, Ring::User, 0xcc, exception(3), 1, [true; 2]),
            (Int3, Ring::User, 0x90, exception(3), 1, [true, false]),
            (Int3, Ring::User, 0xcc, exception(3), 3, [false; 2]),
            (Out, Ring::Kernel, 0xe7, port(0xcc), 2, [true; 2]),
            (Out, Ring::Kernel, 0xe7, port(0x80), 2, [false; 2]),
            (Out, Ring::User, 0xe7, exception(13), 0, [true; 2]),
            (Out, Ring::Kernel, 0xe7, exception(13), 0, [false; 2]),
        ];
        for (row, (instruction, ring, byte, event, past, expected)) in table.into_iter().enumerate() {
            let (guest, image) = (Guest { ring, ..Guest::default() }, Image::new(Protocol::Elf64, SITE + past, vec![]));
            let layout = Layout::new(&guest, &image, GuestTraits::default()).unwrap();
            let ram = Ram::new(&layout.regions(), Vec::new()).unwrap();
            let start = boot::load(&guest, &image, &layout, &ram, false).unwrap().cpus.remove(0);
            ram.write(PhysAddr(SITE), &[byte, 0xcc, 0xcc]);
            let (mut decoder, mut patches) =
                (TrapDecoder::new(instruction), OnePatch(&ram, byte == instruction.opcode()));
            for is_trap in expected {
                let mut cpu = start.clone();
                let found = (decoder.rewind(&event, &mut cpu, &ram, &mut patches), cpu.rip);
                assert_eq!(found, (is_trap, if is_trap { SITE } else { start.rip }), "row {row}");
            }
        }
    }
}
