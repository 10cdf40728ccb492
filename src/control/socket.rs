//! A listening socket for its owner alone.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::error::{Context, Result, bail};

const BACKLOG: i32 = 64;

/// Dropping it removes its file.
pub(crate) struct Socket {
    pub listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Socket {
    /// Takes the place of a socket that a killed run left behind, and of nothing else. Messages name its `flag`.
    pub fn bind(path: &Path, flag: &str) -> Result<Self> {
        let name = path.display();
        let Ok(address) = SocketAddrUnix::new(path) else {
            bail!("cannot listen at {name}: a socket's path has at most 107 bytes; choose a shorter one");
        };
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.file_type().is_socket() {
                bail!("{name} exists and is not a socket; choose another name for {flag}");
            } else if !UnixStream::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
                bail!("something listens at {name} already; choose another name for {flag}");
            }
            fs::remove_file(path).context(format_args!("cannot replace {name}"))?;
        }
        let listen = || -> io::Result<Self> {
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            // The name gets the socket's mode, so there is no moment in which others could connect.
            rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
            net::bind(&socket, &address)?;
            net::listen(&socket, BACKLOG)?;
            Ok(Self { listener: socket.into(), path: path.into(), inode: fs::symlink_metadata(path)?.ino() })
        };
        listen().context(format_args!("cannot listen at {name}"))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Wakes the thread that waits for a connection.
        let _ = net::shutdown(&self.listener, net::Shutdown::Read);
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_is_private_and_replaces_only_a_dead_one() {
        let folder = tempfile::tempdir().unwrap();
        let [dead, file] = ["dead", "file"].map(|name| folder.path().join(name));
        drop(UnixListener::bind(&dead).unwrap());
        let socket = Socket::bind(&dead, "--control").unwrap();
        assert_eq!(fs::metadata(&dead).unwrap().mode() & 0o777, 0o600);
        assert!(Socket::bind(&dead, "--control").err().unwrap().to_string().contains("listens"));
        drop(socket);
        assert!(!dead.exists());

        fs::write(&file, "precious").unwrap();
        assert!(Socket::bind(&file, "--control").err().unwrap().to_string().contains("not a socket"));
        assert_eq!(fs::read_to_string(&file).unwrap(), "precious");
    }
}
