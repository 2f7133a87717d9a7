//! What the command line asks for, once `cli` has checked it. `setup` resolves each `auto` in it.

use std::num::NonZeroU8;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::Gid;

use crate::card::Card;
use crate::rate_limit::LimitChanges;
use crate::rx_policy::LimitMode;
use crate::tap::{Queueing, Source};
use crate::tap_io::Engine;
use crate::vhost::OffloadSet;
use crate::worker::BusyPoll;

/// Where front ends come from.
#[derive(Clone, Debug)]
pub enum Endpoint {
    Listen(PathBuf),
    Connect(PathBuf),
    /// A listening socket, or a connected one that is served once.
    Inherited(RawFd),
}

/// `None` stands for `auto` in `backpressure`, `fair_queue`, `engine` and `coalesce`.
#[derive(Clone, Debug)]
pub struct Config {
    pub endpoint: Endpoint,
    pub stats_socket: Option<PathBuf>,
    pub socket_group: Option<Gid>,
    pub tap: Source,
    /// Without `--card`, that of an empty file.
    pub card: Card,
    pub has_card: bool,
    /// Whatever the card says, its TAP and its record go with the backend.
    pub transient: bool,
    pub queueing: Queueing,
    pub backpressure: Option<bool>,
    pub fair_queue: Option<bool>,
    pub limit: LimitMode,
    pub stall_timeout: Option<Duration>,
    pub engine: Option<Engine>,
    pub batch: NonZeroU8,
    pub coalesce: Option<bool>,
    /// `None` for all that the kernel has.
    pub offloads: Option<OffloadSet>,
    pub mac: Option<[u8; 6]>,
    pub memory_regions: u16,
    pub busy_poll: BusyPoll,
    pub cpus: Vec<usize>,
    pub sandbox: bool,
    pub take_over: bool,
    pub rates: LimitChanges,
    pub sndbuf: Option<u32>,
}

impl Config {
    /// The descriptors that the parent process must have left open.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let socket = if let Endpoint::Inherited(fd) = self.endpoint { Some(fd) } else { None };
        let queues = if let Source::Inherited(fds) = &self.tap { &fds[..] } else { &[] };
        socket.into_iter().chain(queues.iter().copied())
    }
}
