//! One vCPU's loop, which serves the devices and hands every other exit to its caller.

mod state;
mod unhandled;

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use kvm_bindings::*;
use kvm_ioctls::{SyncReg, VcpuExit, VcpuFd};

use super::boot::{STUB_PORT, Stub};
use super::{Exit, Hold, MARKER_PORT, Vm, registers};
use crate::addr::PhysAddr;
use crate::bytes::little_endian;
use crate::error::{Context, Result, bail};
use crate::x86::{self, Cpu, Memory, flags, tables};

pub(crate) struct Vcpu<'vm> {
    pub vm: &'vm Vm,
    pub index: u32,
    /// The registers at the last [`Exit`]. Changes to general registers, rip, flags, segments and the interrupt shadow
    /// take effect when the vCPU runs again.
    pub cpu: Cpu,
    /// What KVM has, to find those changes.
    synced: Cpu,
    fd: VcpuFd,
    debug: kvm_guest_debug,
    was_halted: bool,
    defers_interrupts: bool,
}

impl<'vm> Vcpu<'vm> {
    pub(super) fn new(vm: &'vm Vm, mut fd: VcpuFd, index: u32) -> Result<Self> {
        for registers in [SyncReg::Register, SyncReg::SystemRegister, SyncReg::VcpuEvents] {
            fd.set_sync_valid_reg(registers);
        }
        // SAFETY: the mapping belongs to `fd`, which outlives the `leave` in `drop`; a `Vcpu` stays on its thread.
        unsafe { vm.crew.join(index, &raw mut fd.get_kvm_run().immediate_exit) };
        let debug = kvm_guest_debug { control: KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_SW_BP, ..Default::default() };
        let vcpu = Self {
            vm,
            index,
            cpu: Cpu::default(),
            synced: Cpu::default(),
            fd,
            debug,
            was_halted: false,
            defers_interrupts: false,
        };
        vcpu.apply_debug().map(|()| vcpu)
    }

    /// Runs the guest up to the next exit that is not a device's. `before_entry` runs after any wait for another's hold.
    pub fn run(&mut self, hold: Option<&Hold<'_>>, before_entry: impl FnOnce(&mut Self) -> Result<()>) -> Result<Exit> {
        let crew = &self.vm.crew;
        if !crew.may_enter(hold.is_some()) {
            return Ok(Exit::Stop);
        }
        before_entry(self)?;
        self.store();
        loop {
            self.immediate_exit().store(0, SeqCst);
            let is_held = hold.is_none() && crew.is_held();
            if crew.has_ended() {
                return Ok(Exit::Stop);
            }
            // These go through KVM too, which first finishes any port or MMIO access that is half done.
            if is_held || crew.tick_due(self.index).load(SeqCst) {
                self.immediate_exit().store(1, SeqCst);
            }
            if let Some(exit) = self.enter(is_held)? {
                return Ok(exit);
            }
        }
    }

    fn enter(&mut self, is_held: bool) -> Result<Option<Exit>> {
        let vm = self.vm;
        let exit = match self.fd.run() {
            Ok(VcpuExit::IoIn(..) | VcpuExit::IoOut(..)) => return self.port_access(),
            Ok(VcpuExit::MmioRead(addr, bytes)) => {
                if !vm.ram.read(PhysAddr(addr), bytes) {
                    vm.devices.read_mmio(PhysAddr(addr), bytes);
                }
                return Ok(None);
            }
            Ok(VcpuExit::MmioWrite(addr, bytes)) if vm.ram.contains(PhysAddr(addr)) => {
                Exit::RamWrite { addr: PhysAddr(addr), bytes: bytes.into() }
            }
            Ok(VcpuExit::MmioWrite(addr, bytes)) => match vm.devices.write_mmio(PhysAddr(addr), bytes) {
                Some(exit) => exit,
                None => return Ok(None),
            },
            Ok(VcpuExit::Debug(debug)) if debug.exception == u32::from(tables::BREAKPOINT) => Exit::Breakpoint,
            Ok(VcpuExit::Debug(debug)) => Exit::Debug { dr6: debug.dr6 },
            Ok(VcpuExit::MemoryFault { .. }) => Exit::Protected,
            Ok(VcpuExit::InternalError) => Exit::CannotEmulate,
            Ok(VcpuExit::Shutdown) => return Ok(Some(self.triple_fault())),
            Ok(other) => {
                let cause = format!("KVM cannot run the vCPU in its present state ({other:x?})");
                self.load();
                return Ok(Some(self.crash(cause, None)));
            }
            Err(error) => match error.errno() {
                libc::EINTR if vm.crew.tick_due(self.index).swap(false, SeqCst) => return self.tick().map(Some),
                libc::EINTR if is_held => Exit::Held,
                libc::EINTR | libc::EAGAIN => return Ok(None),
                libc::EFAULT => Exit::Protected,
                _ => bail!("KVM_RUN failed: {error}"),
            },
        };
        self.load();
        Ok(Some(exit))
    }

    fn port_access(&mut self) -> Result<Option<Exit>> {
        let vm = self.vm;
        let run = self.fd.get_kvm_run();
        // SAFETY: after a port exit the union holds `io`, and KVM has put `count` items of `size` bytes at `data_offset`
        // within the vCPU's mapping, past the end of `kvm_run`.
        let (io, data) = unsafe {
            let io = run.__bindgen_anon_1.io;
            let start = std::ptr::from_mut(run).cast::<u8>().add(io.data_offset as usize);
            (io, std::slice::from_raw_parts_mut(start, usize::from(io.size) * io.count as usize))
        };
        let (port, size) = (io.port, usize::from(io.size));
        if u32::from(io.direction) == KVM_EXIT_IO_IN {
            data.chunks_mut(size).for_each(|item| vm.devices.read_port(port, item));
            return Ok(None);
        } else if size > 1 && io.count == 1 && (port < 0x100 || port == MARKER_PORT) {
            let value = little_endian(data) as u32;
            // Hosts differ on whether rip has passed the `out` by now; after one empty KVM_RUN it has on all.
            self.immediate_exit().store(1, SeqCst);
            let _ = self.fd.run();
            self.load();
            return Ok(Some(Exit::PortWrite { port, size, value }));
        } else if port == STUB_PORT {
            let cpu = registers::read(self.fd.sync_regs_mut());
            if let Some(stub) = vm.layout.stub_at(&cpu, cpu.pc()) {
                self.load();
                return Ok(Some(self.reached_stub(stub)));
            }
        }
        data.chunks(size).for_each(|item| self.write_port(port, item));
        Ok(None)
    }

    pub fn write_port(&self, port: u16, bytes: &[u8]) {
        if let Some(ending) = self.vm.devices.write_port(port, bytes) {
            self.vm.crew.end(ending);
        }
    }

    fn reached_stub(&mut self, stub: Stub) -> Exit {
        let Stub::Vector(vector) = stub else { return Exit::Stop };
        let has_error_code = tables::has_error_code(&self.cpu, vector);
        let error_code =
            has_error_code.then(|| x86::paging::read_int(&self.cpu, &self.vm.ram, self.cpu.stack_top(), 4)).flatten();
        if let Some(interrupted) = tables::interrupted(&self.cpu, &self.vm.ram, has_error_code) {
            self.cpu = interrupted;
        }
        Exit::Exception { vector, error_code }
    }

    fn tick(&mut self) -> Result<Exit> {
        self.load();
        self.vm.devices.serial.flush();
        let is_halted = !self.cpu.flag(flags::IF) && self.state()? != KVM_MP_STATE_RUNNABLE;
        self.vm.crew.report_halt(self.index, is_halted, std::mem::replace(&mut self.was_halted, is_halted));
        Ok(Exit::Tick)
    }

    fn state(&self) -> Result<u32> {
        Ok(self.fd.get_mp_state().context("KVM_GET_MP_STATE failed")?.mp_state)
    }

    /// Whether the last tick found the vCPU halted for good, or not yet started.
    pub fn is_dormant(&self) -> bool {
        self.was_halted
    }

    fn immediate_exit(&mut self) -> &AtomicU8 {
        // SAFETY: the byte lives as long as `self.fd`, and other threads access it only atomically.
        unsafe { AtomicU8::from_ptr(&raw mut self.fd.get_kvm_run().immediate_exit) }
    }
}

impl Drop for Vcpu<'_> {
    fn drop(&mut self) {
        self.vm.crew.leave(self.index);
    }
}
