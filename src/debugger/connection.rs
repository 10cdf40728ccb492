//! One debugger's connection: who answers each packet, and telling it when the guest stops.

use std::cell::RefCell;
use std::fs::File;
use std::io::Write;
use std::rc::Rc;
use std::sync::mpsc::Receiver;

use gdbstub::common::Signal;
use gdbstub::stub::state_machine::GdbStubStateMachine as Stub;
use gdbstub::stub::{DisconnectReason, GdbStub, MultiThreadStopReason as StopReason};
use gdbstub::target::ext::breakpoints::WatchKind;

use super::framing::{self, MAX_PACKET, Message};
use super::gdb_traces::{self, GdbTraces};
use super::history::History;
use super::lldb_traces;
use super::target::{Machine, thread_of};
use crate::error::{Error, Result};
use crate::probe::debug::{Action, Cause, Stops};
use crate::text;
use crate::tracer::Tracer;

const FEATURES: &str =
    "QStartNoAckMode+;vContSupported+;swbreak+;hwbreak+;qXfer:features:read+;ConditionalBreakpoints+";
const MALFORMED: &[u8] = b"E16";

pub(super) enum Input {
    Message(Message),
    /// A vCPU has stopped, or the run has ended.
    Wake,
    Closed,
}

/// Where `gdbstub` writes its replies.
#[derive(Clone, Default)]
struct Replies(Rc<RefCell<Vec<u8>>>);

impl gdbstub::conn::Connection for Replies {
    type Error = Error;

    fn write(&mut self, byte: u8) -> Result<()> {
        self.0.borrow_mut().push(byte);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(super) struct Connection<'a> {
    tracer: &'a Tracer,
    stops: &'a Stops,
    socket: &'a File,
    machine: Machine<'a>,
    /// `None` after a packet that it has refused.
    stub: Option<Stub<'static, Machine<'a>, Replies>>,
    replies: Replies,
    history: History<'a>,
    gdb_traces: GdbTraces,
    /// What the vCPUs were told to do, while the debugger waits for a stop.
    running: Option<Vec<Action>>,
    is_interrupted: bool,
    /// The vCPU that stopped the guest last, and the packet that said why.
    last_stop: (u32, Vec<u8>),
    /// The signal of the crash that has been shown.
    crashed_by: Option<Signal>,
    /// The last reply, until the debugger gives up acknowledgements.
    unacknowledged: Option<Vec<u8>>,
    pub is_debugger: bool,
}

impl<'a> Connection<'a> {
    /// The guest must have stopped.
    pub fn new(tracer: &'a Tracer, machine: Machine<'a>, socket: &'a File) -> Result<Self> {
        let mut connection = Self {
            tracer,
            stops: &tracer.session().stops,
            socket,
            machine,
            stub: None,
            replies: Replies::default(),
            history: History::new(tracer),
            gdb_traces: GdbTraces::default(),
            running: None,
            is_interrupted: false,
            last_stop: (0, stop_packet(0, Signal::SIGTRAP)),
            crashed_by: None,
            unacknowledged: Some(Vec::new()),
            is_debugger: false,
        };
        connection.start_stub().map(|()| connection)
    }

    /// Returns once the debugger has gone, or the guest.
    pub fn run(&mut self, inputs: Receiver<Input>) -> Result<()> {
        for input in inputs {
            match &input {
                Input::Message(Message::Packet(body)) => self.receive(body)?,
                Input::Message(Message::Damaged) if self.unacknowledged.is_some() => self.socket.write_all(b"-")?,
                Input::Message(Message::Damaged) if self.running.is_none() => self.reply(MALFORMED)?,
                Input::Message(Message::Resend) => {
                    self.socket.write_all(self.unacknowledged.as_deref().unwrap_or(&[]))?
                }
                Input::Message(Message::Interrupt) => self.is_interrupted = self.running.is_some(),
                Input::Message(Message::Damaged) | Input::Wake | Input::Closed => {}
            }
            self.report_stop()?;
            if matches!(input, Input::Closed) || matches!(self.stub, Some(Stub::Disconnected(_))) {
                break;
            }
        }
        Ok(())
    }

    fn receive(&mut self, body: &[u8]) -> Result<()> {
        if self.unacknowledged.is_some() {
            self.socket.write_all(b"+")?;
        }
        // Binary data follows the part that is looked at here.
        let packet = &*String::from_utf8_lossy(body);
        tracing::trace!(target: "guestflow::packets", "<- {}", text::printable(packet));
        self.is_debugger |= packet.starts_with(['?', 'c', 'C', 's', 'D']) || packet.starts_with("vCont;");
        if self.running.is_some() {
            return Ok(());
        } else if let Some(thread) = packet.strip_prefix("qThreadStopInfo") {
            return self.send(self.stop_of(thread).unwrap_or_else(|| framing::frame(MALFORMED)));
        } else if let Some(reply) = self.own_reply(packet) {
            self.reply(&reply)?;
            self.unacknowledged.take_if(|_| packet == "QStartNoAckMode");
            return Ok(());
        }
        match self.for_stub(packet) {
            Some(simpler) => self.ask_stub(simpler.as_ref().map_or(body, String::as_bytes))?,
            None => self.reply(MALFORMED)?,
        }
        if matches!(&self.stub, Some(Stub::Disconnected(it)) if it.get_reason() == DisconnectReason::Kill) {
            self.tracer.stop();
            return self.reply(if packet == "k" { b"X09" } else { b"OK" });
        }
        self.machine.take_actions().map_or(Ok(()), |actions| self.resume(actions))
    }

    /// Unless it hears that a thread has no reason to stop, LLDB steps it past a breakpoint that it has yet to hit.
    fn stop_of(&self, thread: &str) -> Option<Vec<u8>> {
        let (vcpu, (stopped, packet)) = (self.machine.vcpu_numbered(framing::number(thread)?)?, &self.last_stop);
        Some(if vcpu == *stopped { packet.clone() } else { stop_packet(vcpu, Signal::SIGZERO) })
    }

    /// The answer to a packet that `gdbstub` does not know, or would answer otherwise.
    fn own_reply(&mut self, packet: &str) -> Option<Vec<u8>> {
        Some(match packet {
            "QStartNoAckMode" | "QEnableErrorStrings" => b"OK".into(),
            "qC" => format!("QC{:x}", thread_of(self.machine.vcpu)).into(),
            _ if packet.starts_with("qSupported") => {
                format!("PacketSize={MAX_PACKET:x};{FEATURES};{}", gdb_traces::FEATURES).into()
            }
            _ if packet.starts_with("jLLDBTrace") => lldb_traces::answer(packet, &mut self.history),
            _ => self.gdb_traces.answer(packet, self.machine.vcpu, &mut self.history)?,
        })
    }

    /// Takes what `gdbstub` would drop from `packet`, and gives any other packet that it is to get. `None` for a bad one.
    fn for_stub(&mut self, packet: &str) -> Option<Option<String>> {
        Some(match packet.split_at_checked(1).unwrap_or_default() {
            // It takes a plain `c` for the last thread that stopped, and LLDB means all.
            ("c", "") | ("C", _) => Some("vCont;c".into()),
            ("s", "") => Some(format!("vCont;s:{:x}", thread_of(self.machine.vcpu))),
            ("m", range) => (framing::number(range.split_once(',')?.1)? <= MAX_PACKET as u64).then_some(None)?,
            ("Z", _) => {
                let (point, conditions) = packet.split_once(';').unwrap_or((packet, ""));
                self.machine.points.expect_conditions(conditions)?;
                Some(point.into())
            }
            ("H", thread) if let Some(thread @ 1..) = thread.strip_prefix('g').and_then(framing::number) => {
                self.machine.vcpu = self.machine.vcpu_numbered(thread)?;
                None
            }
            _ => None,
        })
    }

    fn start_stub(&mut self) -> Result<()> {
        let stub = GdbStub::builder(self.replies.clone()).packet_buffer_size(4 * MAX_PACKET).build();
        let stub = stub.map_err(|error| Error::new(error.to_string()))?.run_state_machine(&mut self.machine);
        self.stub = Some(stub.map_err(|error| Error::new(error.to_string()))?);
        for packet in ["QStartNoAckMode".into(), format!("Hg{:x}", thread_of(self.machine.vcpu))] {
            self.feed_stub(packet.as_bytes());
        }
        self.replies.0.take();
        Ok(())
    }

    fn feed_stub(&mut self, body: &[u8]) {
        self.stub = framing::frame(body).into_iter().fold(self.stub.take(), |stub, byte| match stub? {
            Stub::Idle(idle) => idle.incoming_data(&mut self.machine, byte).ok(),
            other => Some(other),
        });
    }

    fn ask_stub(&mut self, body: &[u8]) -> Result<()> {
        self.feed_stub(body);
        if self.stub.is_some() {
            return self.send(self.replies.0.take());
        }
        // It ends a session at any packet that it cannot parse, where a debugger only needs an error.
        self.start_stub().and_then(|()| self.reply(MALFORMED))
    }

    fn reply(&mut self, body: &[u8]) -> Result<()> {
        self.send(framing::frame(body))
    }

    fn send(&mut self, packets: Vec<u8>) -> Result<()> {
        tracing::trace!(target: "guestflow::packets", "-> {}", text::printable(&String::from_utf8_lossy(&packets)));
        self.socket.write_all(&packets)?;
        self.unacknowledged = self.unacknowledged.take().map(|_| packets);
        Ok(())
    }

    /// Shows `notice` in the debugger, which must be waiting for a stop.
    fn say(&mut self, notice: &str) -> Result<()> {
        let line = format!("guestflow: {}\n", text::printable_lines(notice));
        self.reply(format!("O{}", text::hex(line.as_bytes())).as_bytes())
    }

    fn resume(&mut self, actions: Vec<Action>) -> Result<()> {
        self.machine.points.take_notices().iter().try_for_each(|notice| self.say(notice))?;
        self.history.forget_copies();
        // A vCPU may have stopped at the same time as the last one, and the debugger has yet to hear of that.
        self.stops.drop_causes(|cause| matches!(cause, Cause::Watchpoint(it) if !self.machine.points.has(it)));
        if !self.stops.has_cause(|vcpu| actions[vcpu as usize] != Action::Stay) {
            self.machine.resume(&actions)?;
        }
        self.running = Some(actions);
        Ok(())
    }

    /// Tells the debugger of the stop that it waits for, if there is one.
    fn report_stop(&mut self) -> Result<()> {
        let Some(actions) = self.running.clone() else { return Ok(()) };
        let is_resumed = |vcpu: u32| actions[vcpu as usize] != Action::Stay;
        let reason = if let Some(code) = self.stops.exit_code() {
            self.crashed_by.map_or(StopReason::Exited(code), StopReason::Terminated)
        } else if self.is_interrupted || self.stops.has_cause(is_resumed) {
            self.stops.stop_all();
            if self.tracer.has_ended() {
                return Ok(());
            }
            let cause = self.stops.take_cause(is_resumed);
            let first_resumed =
                (0..self.machine.vcpus()).find(|vcpu| is_resumed(*vcpu) && !self.stops.has_ended(*vcpu));
            let interrupted = first_resumed.filter(|_| !is_resumed(self.machine.vcpu)).unwrap_or(self.machine.vcpu);
            self.machine.vcpu = cause.as_ref().map_or(interrupted, |(vcpu, _)| *vcpu);
            self.machine.mode_warning().map_or(Ok(()), |warning| self.say(warning))?;
            self.explain(cause.map(|(_, cause)| cause))?
        } else {
            return Ok(());
        };
        (self.running, self.is_interrupted) = (None, false);
        if let Some(Stub::Running(stub)) = self.stub.take() {
            self.stub =
                Some(stub.report_stop(&mut self.machine, reason).map_err(|error| Error::new(error.to_string()))?);
        }
        self.last_stop = (self.machine.vcpu, self.replies.0.take());
        self.send(self.last_stop.1.clone())
    }

    /// Without a `cause`, the user has interrupted the guest.
    fn explain(&mut self, cause: Option<Cause>) -> Result<StopReason<u64>> {
        let tid = thread_of(self.machine.vcpu);
        let signal = match cause {
            Some(Cause::Breakpoint) => return Ok(StopReason::SwBreak(tid)),
            Some(Cause::Watchpoint(watchpoint)) => {
                let kind = match (watchpoint.sees_reads, watchpoint.sees_writes) {
                    (true, true) => WatchKind::ReadWrite,
                    (true, false) => WatchKind::Read,
                    (false, _) => WatchKind::Write,
                };
                return Ok(StopReason::Watch { tid, kind, addr: watchpoint.addr.0 });
            }
            Some(Cause::Stepped) => Signal::SIGTRAP,
            Some(Cause::Notice(notice)) => self.say(&notice).map(|()| Signal::SIGTRAP)?,
            Some(Cause::Crash(crash)) => {
                self.say(&format!("vCPU {} crashed: {}", crash.vcpu, crash.cause))?;
                *self.crashed_by.insert(Signal(crash.signal as u8))
            }
            None => Signal::SIGINT,
        };
        Ok(StopReason::SignalWithThread { tid, signal })
    }
}

fn stop_packet(vcpu: u32, signal: Signal) -> Vec<u8> {
    framing::frame(format!("T{:02x}thread:{:x};", signal.0, thread_of(vcpu)).as_bytes())
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        self.stops.stop_all();
        let outcome = self.history.stop_all().and(self.machine.remove_points());
        outcome.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}
