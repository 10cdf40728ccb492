//! Where debuggers connect: a socket that is its owner's alone, or a port of the loopback address.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::net;

use crate::control::Socket;
use crate::error::{Context, Result, bail};

pub(super) enum Listener {
    Port(TcpListener),
    Socket(Socket),
}

impl Listener {
    /// Also gives its address, as a debugger takes it.
    pub fn bind(address: &str) -> Result<(Self, String)> {
        let (host, port) = address.trim().rsplit_once(':').unwrap_or(("", address.trim()));
        if host.contains('/') || !port.bytes().all(|byte| byte.is_ascii_digit()) {
            return Ok((Self::Socket(Socket::bind(Path::new(address), "--gdb")?), address.into()));
        } else if !matches!(host.trim_start_matches("tcp:"), "" | "localhost" | "127.0.0.1") {
            bail!(
                "a debugger controls the guest, so its port is on the loopback address alone; give --gdb {port}, and forward it with ssh -L"
            );
        }
        let Ok(port) = port.parse::<u16>() else {
            bail!("`{port}` is no port; give --gdb a number up to 65535, or a path")
        };
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, port)).context(format_args!("cannot listen at port {port}"))?;
        let address = listener.local_addr()?.to_string();
        Ok((Self::Port(listener), address))
    }

    /// The function waits for a connection, and fails once this has been dropped.
    pub fn acceptor(&self) -> io::Result<impl Fn() -> io::Result<OwnedFd> + use<>> {
        let listener: OwnedFd = match self {
            Self::Port(listener) => listener.try_clone()?.into(),
            Self::Socket(socket) => socket.listener.try_clone()?.into(),
        };
        Ok(move || {
            let connection = net::accept_with(&listener, net::SocketFlags::CLOEXEC)?;
            // A Unix socket has no delay to turn off.
            let _ = net::sockopt::set_tcp_nodelay(&connection, true);
            Ok(connection)
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Port(listener) = self {
            let _ = net::shutdown(listener, net::Shutdown::Read);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_on_the_loopback_address_alone() {
        for address in ["0", ":0", " localhost:0", "tcp::0"] {
            assert!(Listener::bind(address).unwrap().1.starts_with("127.0.0.1:"));
        }
        for (address, cause) in [("0.0.0.0:1234", "loopback"), ("[::]:1234", "loopback"), ("70000", "65535")] {
            assert!(Listener::bind(address).err().unwrap().to_string().contains(cause));
        }
    }
}
