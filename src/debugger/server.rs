//! Letting debuggers attach, one at a time.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::net::{self, sockopt};

use super::connection::{Connection, Input};
use super::framing::{self, Message};
use super::listener::Listener;
use super::target::{Machine, Monitor};
use crate::config::CpuMode;
use crate::error::{Context, Result, bail};
use crate::probe::debug::Action;
use crate::sync::lock;
use crate::tracer::Tracer;

/// How long a debugger may take to read a reply.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a new debugger waits for the last one to be gone.
const HANDOVER: Duration = Duration::from_secs(2);

/// A stub for GDB and LLDB. Dropping it detaches the debugger, and lets the guest run on.
///
/// ```no_run
/// use guestflow::{Config, GdbServer, Guest, Tracer};
///
/// let mut server = GdbServer::bind("1234")?;
/// let tracer = std::sync::Arc::new(Tracer::new(&Config::new(Guest::new("kernel.elf")))?);
/// server.serve(tracer.clone())?;
/// tracer.run()?;
/// # Ok::<(), guestflow::Error>(())
/// ```
pub struct GdbServer {
    listener: Listener,
    address: String,
    shared: Option<Arc<Shared>>,
}

struct Shared {
    tracer: Arc<Tracer>,
    mode: Option<CpuMode>,
    monitor: Monitor,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The connection of the present debugger.
    attached: Option<Arc<File>>,
    /// Until one has, the guest waits at its first instruction.
    has_had_debugger: bool,
    is_closed: bool,
}

impl GdbServer {
    /// Listens at a port of the loopback address, where 0 takes any that is free, or at the path of a Unix socket.
    pub fn bind(address: &str) -> Result<Self> {
        Listener::bind(address).map(|(listener, address)| Self { listener, address, shared: None })
    }

    /// What to give GDB's `target remote`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Makes the guest of `tracer` wait for a debugger, and answers it on other threads.
    pub fn serve(&mut self, tracer: Arc<Tracer>) -> Result<()> {
        self.serve_with(tracer, None, Box::new(|_| bail!("only `guestflow run` has monitor commands")))
    }

    /// `mode` chooses the registers that a debugger gets.
    pub(crate) fn serve_with(&mut self, tracer: Arc<Tracer>, mode: Option<CpuMode>, monitor: Monitor) -> Result<()> {
        const ATTEMPT: &str = "cannot serve a debugger";
        if self.shared.is_some() {
            bail!("a server serves one tracer; bind another");
        }
        let accept = self.listener.acceptor().context(ATTEMPT)?;
        tracer.session().stops.detach(Action::Stay);
        if tracer.has_started() {
            tracer.session().stops.mark_running();
        }
        let shared = Arc::new(Shared { tracer, mode, monitor, state: Mutex::default(), changed: Condvar::new() });
        self.shared = Some(shared.clone());
        let serve = move || {
            while let Ok(connection) = accept() {
                let shared = shared.clone();
                // A thread each, so that a silent client stands in no debugger's way.
                let _ = thread::Builder::new().spawn(move || shared.answer(connection));
            }
        };
        thread::Builder::new().name("debugger".into()).spawn(serve).map(drop).context(ATTEMPT)
    }
}

impl Shared {
    fn answer(&self, socket: OwnedFd) -> Result<()> {
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(WRITE_TIMEOUT))
            .map_err(std::io::Error::from)?;
        let socket = Arc::new(File::from(socket));
        let mut reader = BufReader::new(&*socket);
        // Any web page can make a browser send a request to a loopback port, with packets in its body.
        if !reader.fill_buf()?.first().is_some_and(|first| b"+-$\x03".contains(first)) {
            return Ok(());
        }
        let Some(first) = framing::receive(&mut reader).filter(|_| self.claim(&socket)) else { return Ok(()) };
        let (inputs, received) = mpsc::sync_channel(16);
        let mut attachment = Attachment { shared: self, is_debugger: false };
        let (stops, wake) = (&self.tracer.session().stops, inputs.clone());
        // A full channel wakes its reader as well.
        stops.attach(move || _ = wake.try_send(Input::Wake));
        stops.stop_all();
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, || forward(first, reader, inputs))?;
            let _ends_reader = Closing(&socket);
            let mut connection =
                Connection::new(&self.tracer, Machine::new(self.tracer.session(), self.mode, &self.monitor), &socket)?;
            let outcome = connection.run(received);
            attachment.is_debugger = connection.is_debugger;
            outcome
        })
    }

    fn claim(&self, socket: &Arc<File>) -> bool {
        let waited = self.changed.wait_timeout_while(lock(&self.state), HANDOVER, |state| state.attached.is_some());
        let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
        let is_free = state.attached.is_none() && !state.is_closed;
        state.attached = state.attached.take().or(is_free.then(|| socket.clone()));
        is_free
    }
}

fn forward(first: Message, mut reader: impl BufRead, inputs: SyncSender<Input>) {
    let messages = [first].into_iter().chain(std::iter::from_fn(|| framing::receive(&mut reader)));
    let _ = messages.map(Input::Message).chain([Input::Closed]).try_for_each(|input| inputs.send(input));
}

struct Closing<'a>(&'a File);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        let _ = net::shutdown(self.0, net::Shutdown::Read);
    }
}

/// However a connection ends, the guest is left as if it had never been.
struct Attachment<'a> {
    shared: &'a Shared,
    /// False for a client that never asked why the guest has stopped, as every debugger does.
    is_debugger: bool,
}

impl Drop for Attachment<'_> {
    fn drop(&mut self) {
        let state = &mut *lock(&self.shared.state);
        state.has_had_debugger |= self.is_debugger;
        let action = if state.has_had_debugger { Action::Continue } else { Action::Stay };
        self.shared.tracer.session().stops.detach(action);
        state.attached = None;
        self.shared.changed.notify_all();
    }
}

impl Drop for GdbServer {
    fn drop(&mut self) {
        let Some(shared) = &self.shared else { return };
        let mut state = lock(&shared.state);
        state.is_closed = true;
        drop(state.attached.as_deref().map(Closing));
        // Before its run has started, a connection waits for vCPUs that may never come.
        drop(shared.changed.wait_while(state, |state| state.attached.is_some() && shared.tracer.has_started()));
        shared.tracer.session().stops.detach(Action::Continue);
    }
}
