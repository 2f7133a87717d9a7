//! What the service manager is told, by systemd's `sd_notify` protocol.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

/// A busy service manager gets this long to take a message.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Its socket is connected at the start, since the sandbox would not allow that.
#[derive(Default)]
pub struct ServiceManager(pub Option<UnixDatagram>);

impl ServiceManager {
    pub fn connect() -> Self {
        let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return Self(None) };
        let connect = || {
            let address = match name.as_bytes().strip_prefix(b"@") {
                Some(name) => SocketAddr::from_abstract_name(name),
                None => SocketAddr::from_pathname(&name),
            };
            let socket = UnixDatagram::unbound()?;
            socket.connect_addr(&address?)?;
            socket.set_write_timeout(Some(TIMEOUT))?;
            Ok(socket)
        };
        Self(connect().inspect_err(warn).ok())
    }

    pub fn notify(&self, state: &str) {
        if let Some(Err(error)) =
            self.0.as_ref().map(|socket| socket.send(format!("{state}\n").as_bytes()))
        {
            warn(&error);
        }
    }
}

fn warn(error: &io::Error) {
    log::warn!("cannot reach the service manager: {error}");
}
