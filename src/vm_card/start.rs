//! Waits for a backend to start, and to end.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;

use super::name::CardName;
use crate::admin::{self, stats_path};
use crate::netlink::{Kind, Netlink};
use crate::tap::Holders;

/// A backend takes milliseconds to start or end, and on an emulated host seconds.
const TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);

/// A backend would wait for a bridge that is missing, as it must at boot.
pub fn check_bridge(name: &str) -> Result<(), String> {
    match Netlink::open().and_then(|netlink| netlink.link_named(name)) {
        Ok(Some(link)) if link.kind == Kind::Bridge => Ok(()),
        Ok(Some(link)) => Err(format!("{name} is no Linux bridge, but of the kind {}", link.kind)),
        Ok(None) => Err(format!("there is no bridge {name}")),
        Err(error) => Err(format!("cannot look for the bridge {name}: {error}")),
    }
}

/// Returns false if the `backend` has ended instead, or had to be ended.
pub fn await_ready(name: &CardName, backend: &mut Child) -> bool {
    let start = Instant::now();
    while start.elapsed() < TIMEOUT && matches!(backend.try_wait(), Ok(None)) {
        // It answers only once it has set everything up.
        if let Ok(mut socket) = UnixStream::connect(stats_path(&name.socket()))
            && admin::peer(&socket).is_ok_and(|peer| peer.pid().cast_unsigned() == backend.id())
            && socket.set_read_timeout(Some(TIMEOUT)).is_ok()
            && matches!(socket.read_to_end(&mut Vec::new()), Ok(1..))
        {
            return true;
        }
        thread::sleep(POLL);
    }
    let _ = backend.kill();
    let _ = backend.wait();
    false
}

/// Ends the backend that has the card's TAP. After an upgrade that is not the one that was started.
pub fn stop(name: &CardName) {
    let Some(pid) = Holders::of(name.as_str()).backend_pid() else { return };
    let Ok(process) = Process::new(pid) else { return };
    let start = Instant::now();
    let _ = kill(Pid::from_raw(pid), Signal::SIGTERM);
    while process.stat().is_ok_and(|stat| stat.state != 'Z' || stat.num_threads > 1) {
        if start.elapsed() > TIMEOUT {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            return;
        }
        thread::sleep(POLL);
    }
}
