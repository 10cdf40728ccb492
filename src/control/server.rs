//! Answering requests while the guest runs.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::Duration;

use super::actions::Actions;
use super::{Reply, Socket};
use crate::error::{Context, Result};

/// How long a client may take to say, or to read, the next part of a message.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it closes the socket, and waits for the requests that are under way.
pub(crate) struct Server {
    _socket: Socket,
    /// Each request holds it for reading until it has been answered.
    busy: Arc<RwLock<()>>,
}

impl Server {
    pub fn start(socket: Socket, actions: Arc<Actions>) -> Result<Self> {
        const ATTEMPT: &str = "cannot serve the control socket";
        let listener = socket.listener.try_clone().context(ATTEMPT)?;
        let server = Self { _socket: socket, busy: Arc::default() };
        let busy = server.busy.clone();
        let serve = move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let (actions, busy) = (actions.clone(), busy.clone());
                // A thread each, so that no silent client or slow request stands in the way of `stop`.
                let _ = thread::Builder::new().spawn(move || answer(&stream, &actions, &busy));
            }
        };
        thread::Builder::new().name("control".into()).spawn(serve).context(ATTEMPT)?;
        Ok(server)
    }
}

fn answer(stream: &UnixStream, actions: &Actions, busy: &RwLock<()>) -> Result<()> {
    stream.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    stream.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let request = super::receive(stream);
    let _busy = busy.read();
    let reply = request.and_then(|request| actions.carry_out(request));
    super::send(stream, &reply.unwrap_or_else(|error| Reply::Refused(error.to_string())))
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.busy.write());
    }
}
