//! The guest as `gdbstub` sees it.

use std::num::NonZeroUsize;

use gdbstub::arch::{self, Arch};
use gdbstub::common::{Endianness, Pid, Signal, Tid};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::*;
use gdbstub::target::ext::base::single_register_access::{SingleRegisterAccess, SingleRegisterAccessOps};
use gdbstub::target::ext::breakpoints::*;
use gdbstub::target::ext::host_info::{HostInfo, HostInfoOps, HostInfoResponse};
use gdbstub::target::ext::monitor_cmd::{ConsoleOutput, MonitorCmd, MonitorCmdOps};
use gdbstub::target::ext::process_info::{ProcessInfo, ProcessInfoOps, ProcessInfoResponse};
use gdbstub::target::ext::target_description_xml_override::*;
use gdbstub::target::ext::thread_extra_info::{ThreadExtraInfo, ThreadExtraInfoOps};
use gdbstub::target::{Target, TargetError, TargetResult};

use super::points::Points;
use super::registers::RegisterFile;
use crate::addr::VirtAddr;
use crate::config::CpuMode;
use crate::error::{Error, Result, bail};
use crate::probe::breakpoint::Watchpoint;
use crate::probe::debug::{Action, Order};
use crate::probe::session::Session;
use crate::text;
use crate::vm::Registers;
use crate::x86::Bitness;

/// Carries out a `monitor` command, and gives what to show.
pub(super) type Monitor = Box<dyn Fn(&str) -> Result<String> + Send + Sync>;

/// The protocol counts threads from 1.
pub(super) fn thread_of(vcpu: u32) -> Tid {
    NonZeroUsize::MIN.saturating_add(vcpu as usize)
}

fn vcpu_of(thread: Tid) -> u32 {
    (thread.get() - 1).try_into().unwrap_or(u32::MAX)
}

pub(super) struct Machine<'a> {
    session: &'a Session,
    monitor: &'a Monitor,
    file: RegisterFile,
    pub points: Points<'a>,
    /// The one that has last stopped, or that the debugger has chosen since.
    pub vcpu: u32,
    /// What the packet that is being read asks of each vCPU, and of the rest.
    actions: (Vec<Option<Action>>, Action),
    is_resumed: bool,
    has_warned_of_mode: bool,
}

impl<'a> Machine<'a> {
    pub fn new(session: &'a Session, mode: Option<CpuMode>, monitor: &'a Monitor) -> Self {
        let (program, cpu) =
            (session.program.principal(), session.stops.registers(0).map(|it| it.cpu).unwrap_or_default());
        // Firmware without symbols may start anything, and these registers hold all the others.
        let is_unknown = session.program.image.startup.is_some() && program.symbols().is_empty();
        let bitness = match mode {
            Some(CpuMode::Real) => Bitness::Bits16,
            Some(CpuMode::Protected) => Bitness::Bits32,
            None if !is_unknown && !cpu.is_long_mode() => program.bitness(),
            _ => Bitness::Bits64,
        };
        let (file, points) = (RegisterFile::new(bitness), Points::new(session));
        let (vcpu, actions, is_resumed, has_warned_of_mode) = Default::default();
        Self { session, monitor, file, points, vcpu, actions, is_resumed, has_warned_of_mode }
    }

    pub fn vcpus(&self) -> u32 {
        self.session.vm.layout.vcpus
    }

    /// The vCPU of the thread with this number, if there is one.
    pub fn vcpu_numbered(&self, thread: u64) -> Option<u32> {
        (0..self.vcpus()).find(|vcpu| thread_of(*vcpu).get() as u64 == thread)
    }

    fn registers(&self, vcpu: u32) -> Result<Registers> {
        self.session.stops.registers(vcpu).map_or_else(|| bail!("there is no vCPU {vcpu}"), Ok)
    }

    /// What each vCPU is to do, if the last packet has resumed the guest.
    pub fn take_actions(&mut self) -> Option<Vec<Action>> {
        let (listed, default) = &self.actions;
        std::mem::take(&mut self.is_resumed).then(|| listed.iter().map(|action| action.unwrap_or(*default)).collect())
    }

    pub fn resume(&mut self, actions: &[Action]) -> Result<()> {
        // GDB takes a breakpoint out to step past it, and a step meets none anyway.
        let runs = |(vcpu, action): (u32, &Action)| match action {
            Action::Step => self.registers(vcpu).is_ok_and(|registers| registers.is_halted),
            action => *action == Action::Continue,
        };
        if let Some(registers) = self.registers(self.vcpu).ok().filter(|_| (0..).zip(actions).any(runs)) {
            self.points.apply(&registers.cpu)?;
        }
        self.session.stops.resume(actions);
        Ok(())
    }

    pub fn remove_points(&mut self) -> Result<()> {
        self.points.remove_all(&self.registers(self.vcpu).map(|it| it.cpu).unwrap_or_default())
    }

    /// Due once, when the guest has outgrown the registers that the debugger was given.
    pub fn mode_warning(&mut self) -> Option<&'static str> {
        let is_wider = self.registers(self.vcpu).is_ok_and(|it| it.cpu.bitness() as u32 > self.file.bitness as u32);
        let warning = "this code has more bits than the debugger expects; run with --gdb-mode protected or long";
        (is_wider && !std::mem::replace(&mut self.has_warned_of_mode, true)).then_some(warning)
    }

    fn set_action(&mut self, thread: Tid, action: Action) -> Result<()> {
        let Some(listed) = self.actions.0.get_mut(vcpu_of(thread) as usize) else { bail!("there is no such thread") };
        listed.get_or_insert(action);
        Ok(())
    }

    fn change_registers(&self, thread: Tid, change: impl FnOnce(&mut Registers) -> Option<()>) -> Result<()> {
        let old = self.registers(vcpu_of(thread))?;
        let mut new = old.clone();
        if change(&mut new).is_none() {
            bail!("the register cannot have this value");
        }
        if new == old {
            Ok(())
        } else {
            self.session.stops.order(vcpu_of(thread), Order::Write(new.into())).map(|()| self.note_change())
        }
    }

    fn note_change(&self) {
        self.session.recorder.note("a debugger changed the guest's registers or memory".into());
    }

    fn add_breakpoint(&mut self, addr: u64, kind: u8) -> TargetResult<bool, Self> {
        let cpu = answer(self.registers(self.vcpu))?.cpu;
        answer(self.points.add_breakpoint((VirtAddr(addr), kind), &self.file, &cpu)).map(|()| true)
    }

    fn triple(&self) -> (&'static str, usize) {
        if self.file.bitness == Bitness::Bits64 { ("x86_64-unknown-none", 8) } else { ("i386-unknown-none", 4) }
    }
}

/// The protocol has room for a number alone, so the cause goes to the run's own terminal.
fn answer<T>(outcome: Result<T>) -> std::result::Result<T, TargetError<Error>> {
    outcome.inspect_err(|error| tracing::warn!("{error}")).or(Err(TargetError::NonFatal))
}

fn watchpoint(addr: u64, size: u64, kind: WatchKind) -> Watchpoint {
    Watchpoint {
        addr: VirtAddr(addr),
        size,
        sees_reads: kind != WatchKind::Write,
        sees_writes: kind != WatchKind::Read,
    }
}

/// Copies as much of `text` as fits, and says how much that was.
fn fill(buffer: &mut [u8], text: &[u8]) -> usize {
    let length = buffer.len().min(text.len());
    buffer[..length].copy_from_slice(&text[..length]);
    length
}

/// Its registers are described when a debugger attaches, so here they are only bytes.
pub(super) enum X86 {}

/// `None` is a byte that is unavailable.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Bytes(u64, Vec<Option<u8>>);

#[derive(Debug)]
pub(super) struct Number(usize);

impl Arch for X86 {
    type Usize = u64;
    type Registers = Bytes;
    type BreakpointKind = usize;
    type RegId = Number;
}

impl arch::Registers for Bytes {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.0
    }

    fn gdb_serialize(&self, write: impl FnMut(Option<u8>)) {
        self.1.iter().copied().for_each(write);
    }

    fn gdb_deserialize(&mut self, bytes: &[u8]) -> std::result::Result<(), ()> {
        self.1 = bytes.iter().copied().map(Some).collect();
        Ok(())
    }
}

impl arch::RegId for Number {
    fn from_raw_id(number: usize) -> Option<(Self, Option<NonZeroUsize>)> {
        Some((Self(number), None))
    }
}

/// Says that the target has each of these extensions.
macro_rules! supports {
    ($($method:ident: $operations:ty),* $(,)?) => {
        $(fn $method(&mut self) -> Option<$operations> {
            Some(self)
        })*
    };
}

impl Target for Machine<'_> {
    type Arch = X86;
    type Error = Error;

    fn base_ops(&mut self) -> BaseOps<'_, X86, Error> {
        BaseOps::MultiThread(self)
    }

    supports! {
        support_breakpoints: BreakpointsOps<'_, Self>,
        support_monitor_cmd: MonitorCmdOps<'_, Self>,
        support_target_description_xml_override: TargetDescriptionXmlOverrideOps<'_, Self>,
        support_host_info: HostInfoOps<'_, Self>,
        support_process_info: ProcessInfoOps<'_, Self>,
    }
}

impl MultiThreadBase for Machine<'_> {
    fn read_registers(&mut self, bytes: &mut Bytes, thread: Tid) -> TargetResult<(), Self> {
        let registers = answer(self.registers(vcpu_of(thread)))?;
        let known = self.file.read_all(&registers).into_iter().map(|byte| (!registers.are_lost).then_some(byte));
        *bytes = Bytes(registers.cpu.pc().0, known.collect());
        Ok(())
    }

    fn write_registers(&mut self, bytes: &Bytes, thread: Tid) -> TargetResult<(), Self> {
        let (bytes, memory) = (Vec::from_iter(bytes.1.iter().flatten().copied()), self.session.memory());
        answer(self.change_registers(thread, |registers| self.file.write_all(registers, &bytes, &memory)))
    }

    fn read_addrs(&mut self, addr: u64, bytes: &mut [u8], thread: Tid) -> TargetResult<usize, Self> {
        let cpu = answer(self.registers(vcpu_of(thread)))?.cpu;
        Some(self.session.debug_memory.read(&cpu, VirtAddr(addr), bytes))
            .filter(|read| *read > 0)
            .ok_or(TargetError::NonFatal)
    }

    fn write_addrs(&mut self, addr: u64, bytes: &[u8], thread: Tid) -> TargetResult<(), Self> {
        let cpu = answer(self.registers(vcpu_of(thread)))?.cpu;
        answer(self.session.debug_memory.write(&cpu, VirtAddr(addr), bytes))?;
        // GDB writes nothing at first, to see whether the packet is known.
        bytes.iter().take(1).for_each(|_| self.note_change());
        Ok(())
    }

    fn list_active_threads(&mut self, list: &mut dyn FnMut(Tid)) -> Result<()> {
        (0..self.vcpus()).map(thread_of).for_each(list);
        Ok(())
    }

    supports! {
        support_resume: MultiThreadResumeOps<'_, Self>,
        support_single_register_access: SingleRegisterAccessOps<'_, Tid, Self>,
        support_thread_extra_info: ThreadExtraInfoOps<'_, Self>,
    }
}

impl SingleRegisterAccess<Tid> for Machine<'_> {
    fn read_register(&mut self, thread: Tid, number: Number, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        let registers = Some(answer(self.registers(vcpu_of(thread)))?).filter(|registers| !registers.are_lost);
        let bytes = registers.and_then(|registers| self.file.read(&registers, number.0));
        bytes.map(|bytes| fill(buffer, &bytes)).ok_or(TargetError::NonFatal)
    }

    fn write_register(&mut self, thread: Tid, number: Number, bytes: &[u8]) -> TargetResult<(), Self> {
        let memory = self.session.memory();
        answer(self.change_registers(thread, |registers| self.file.write(registers, number.0, bytes, &memory)))
    }
}

impl ThreadExtraInfo for Machine<'_> {
    fn thread_extra_info(&self, thread: Tid, buffer: &mut [u8]) -> Result<usize> {
        let (vcpu, registers) = (vcpu_of(thread), self.registers(vcpu_of(thread))?);
        let state = match registers.is_halted {
            _ if self.session.stops.has_ended(vcpu) => ", ended",
            true => ", halted",
            false => "",
        };
        Ok(fill(buffer, format!("vCPU {vcpu}{state}").as_bytes()))
    }
}

/// A guest has no signals to be given.
impl MultiThreadResume for Machine<'_> {
    fn clear_resume_actions(&mut self) -> Result<()> {
        self.actions = (vec![None; self.vcpus() as usize], Action::Continue);
        Ok(())
    }

    fn set_resume_action_continue(&mut self, thread: Tid, _: Option<Signal>) -> Result<()> {
        self.set_action(thread, Action::Continue)
    }

    fn resume(&mut self) -> Result<()> {
        self.is_resumed = true;
        Ok(())
    }

    supports! {
        support_single_step: MultiThreadSingleStepOps<'_, Self>,
        support_scheduler_locking: MultiThreadSchedulerLockingOps<'_, Self>,
    }
}

impl MultiThreadSingleStep for Machine<'_> {
    fn set_resume_action_step(&mut self, thread: Tid, _: Option<Signal>) -> Result<()> {
        if self.session.stops.has_ended(vcpu_of(thread)) && !self.session.vm.pause.has_ended() {
            bail!("the vCPU has ended");
        }
        self.set_action(thread, Action::Step)
    }
}

impl MultiThreadSchedulerLocking for Machine<'_> {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<()> {
        self.actions.1 = Action::Stay;
        Ok(())
    }
}

impl Breakpoints for Machine<'_> {
    supports! {
        support_sw_breakpoint: SwBreakpointOps<'_, Self>,
        support_hw_breakpoint: HwBreakpointOps<'_, Self>,
        support_hw_watchpoint: HwWatchpointOps<'_, Self>,
    }
}

impl SwBreakpoint for Machine<'_> {
    fn add_sw_breakpoint(&mut self, addr: u64, _: usize) -> TargetResult<bool, Self> {
        self.add_breakpoint(addr, 0)
    }

    fn remove_sw_breakpoint(&mut self, addr: u64, _: usize) -> TargetResult<bool, Self> {
        self.points.remove_breakpoint((VirtAddr(addr), 0));
        Ok(true)
    }
}

impl HwBreakpoint for Machine<'_> {
    fn add_hw_breakpoint(&mut self, addr: u64, _: usize) -> TargetResult<bool, Self> {
        self.add_breakpoint(addr, 1)
    }

    fn remove_hw_breakpoint(&mut self, addr: u64, _: usize) -> TargetResult<bool, Self> {
        self.points.remove_breakpoint((VirtAddr(addr), 1));
        Ok(true)
    }
}

impl HwWatchpoint for Machine<'_> {
    fn add_hw_watchpoint(&mut self, addr: u64, size: u64, kind: WatchKind) -> TargetResult<bool, Self> {
        let cpu = answer(self.registers(self.vcpu))?.cpu;
        answer(self.points.add_watchpoint(watchpoint(addr, size, kind), &cpu)).map(|()| true)
    }

    fn remove_hw_watchpoint(&mut self, addr: u64, size: u64, kind: WatchKind) -> TargetResult<bool, Self> {
        answer(self.points.remove_watchpoint(watchpoint(addr, size, kind))).map(|()| true)
    }
}

impl MonitorCmd for Machine<'_> {
    fn handle_monitor_cmd(&mut self, line: &[u8], mut out: ConsoleOutput<'_>) -> Result<()> {
        let shown = (self.monitor)(&String::from_utf8_lossy(line)).unwrap_or_else(|error| format!("error: {error}\n"));
        // Each piece is one packet.
        for piece in text::printable_lines(&shown).as_bytes().chunks(1024) {
            out.write_raw(piece);
            out.flush();
        }
        Ok(())
    }
}

impl TargetDescriptionXmlOverride for Machine<'_> {
    fn target_description_xml(
        &self,
        _: &[u8],
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let description = self.file.description();
        let rest = description.as_bytes().get(offset as usize..).unwrap_or_default();
        Ok(fill(buffer, &rest[..length.min(rest.len())]))
    }
}

impl HostInfo for Machine<'_> {
    fn host_info(&self, write: &mut dyn FnMut(&HostInfoResponse<'_>)) -> Result<()> {
        use HostInfoResponse as Item;
        let (triple, word) = self.triple();
        [Item::Triple(triple), Item::Endianness(Endianness::Little), Item::PointerSize(word)].iter().for_each(write);
        Ok(())
    }
}

impl ProcessInfo for Machine<'_> {
    fn process_info(&self, write: &mut dyn FnMut(&ProcessInfoResponse<'_>)) -> Result<()> {
        use ProcessInfoResponse as Item;
        let (triple, word) = self.triple();
        let items =
            [Item::Pid(Pid::MIN), Item::Triple(triple), Item::Endianness(Endianness::Little), Item::PointerSize(word)];
        items.iter().for_each(write);
        Ok(())
    }
}
