//! The control thread's loop: signals, the front end, changes in the workers and the link, and
//! readers of statistics.
//!
//! Invariant: it waits only in `poll`, or for a bounded time, so no peer can keep it from the others.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::EventFd;
use nix::sys::signalfd::SignalFd;
use nix::unistd::Uid;

use super::error::Error;
use super::socket::{FrontEnds, Listener, Sockets};
use crate::rate_limit::{LimitChanges, Limits};
use crate::rx_policy::Rules;
use crate::stats::{Modes, Report};
use crate::vhost::{Connection, Device, Progress};

/// The time between looks at something that cannot be waited for: too short for a person to notice,
/// and long enough to cost nothing.
const RETRY_MS: u8 = 50;
/// The longest that a reader of statistics can hold up this thread with each write.
const STATS_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Control {
    pub device: Device,
    pub sockets: Sockets,
    pub connection: Option<Connection>,
    /// The process of the present or the last front end.
    last_front_end: Option<i32>,
    pub user: Uid,
    modes: Modes,
    rules: Rules,
    /// What the options said, whatever `set` has changed since.
    pub rate_options: LimitChanges,
    started: Instant,
    /// That of the backends whose counters this one carries on.
    pub earlier_uptime: Duration,
    signals: SignalFd,
    status_event: Arc<EventFd>,
    /// The vhost-user socket or another stays readable although nothing can be done.
    front_end_blocked: bool,
    listeners_blocked: bool,
    /// The connection wants another look even if nothing comes.
    settling: bool,
}

/// What has woken the control thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Source {
    Signal,
    Workers,
    Link,
    Stats,
    Admin,
    FrontEnd,
}

impl Control {
    pub fn new(
        device: Device,
        modes: Modes,
        rules: Rules,
        rate_options: LimitChanges,
        sockets: Sockets,
        signals: SignalFd,
        status_event: Arc<EventFd>,
    ) -> Self {
        Self {
            device,
            sockets,
            connection: None,
            last_front_end: None,
            user: Uid::effective(),
            modes,
            rules,
            rate_options,
            started: Instant::now(),
            earlier_uptime: Duration::ZERO,
            signals,
            status_event,
            front_end_blocked: false,
            listeners_blocked: false,
            settling: false,
        }
    }

    pub fn uptime(&self) -> Duration {
        self.earlier_uptime.saturating_add(self.started.elapsed())
    }

    pub fn set_connection(&mut self, connection: Option<Connection>) {
        self.last_front_end = connection.as_ref().and_then(Connection::pid).or(self.last_front_end);
        self.connection = connection;
    }

    /// Resumes the paused workers.
    pub fn resume(&mut self) -> Result<(), Error> {
        match &self.connection {
            Some(connection) => Ok(connection.resume(&mut self.device)?),
            None => Ok(self.device.disconnect()?),
        }
    }

    /// Returns a connection on the `.admin` socket, or nothing once the backend should end.
    pub fn run_until_request(&mut self) -> Result<Option<UnixStream>, Error> {
        self.update_link();
        loop {
            if self.connection.is_none() {
                self.connect();
            }
            if !self.serve_front_end()? {
                return Ok(None);
            }
            if let Some(connection) = &mut self.connection {
                connection.serve_rings(&mut self.device)?;
            }
            for source in self.wait()? {
                match source {
                    Source::Signal => return self.stop().map(|()| None),
                    Source::Workers => {
                        self.status_event.read().map_err(io::Error::from)?;
                        self.device.apply_worker_status()?;
                    }
                    Source::Link => self.update_link(),
                    Source::Stats => self.send_stats()?,
                    Source::Admin => {
                        if let request @ Some(_) = self.accept(|sockets| &sockets.admin) {
                            return Ok(request);
                        }
                    }
                    Source::FrontEnd => {}
                }
            }
        }
    }

    pub fn has_signal(&self) -> bool {
        poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO)
            == Ok(1)
    }

    fn stop(&mut self) -> Result<(), Error> {
        log::info!("stopping on a signal");
        if self.connection.is_some() {
            self.device.disconnect()?;
        }
        Ok(())
    }

    fn update_link(&mut self) {
        let link = self.device.update_link();
        self.connection.iter().for_each(|connection| connection.update_link(link));
    }

    fn wait(&mut self) -> io::Result<Vec<Source>> {
        let listening = !std::mem::take(&mut self.listeners_blocked);
        let front_end = match (&self.connection, &self.sockets.front_ends) {
            _ if self.front_end_blocked => None,
            (Some(connection), _) => Some(connection.as_fd()),
            (None, FrontEnds::Listening(listener)) => Some(listener.as_fd()),
            (None, _) => None,
        };
        let kick = self.connection.as_ref().and_then(Connection::command_kick);
        let Sockets { stats, admin, .. } = &self.sockets;
        let sources = [
            (Source::Signal, Some(self.signals.as_fd())),
            (Source::Workers, Some(self.status_event.as_fd())),
            (Source::Link, Some(self.device.link_events())),
            (Source::Stats, stats.as_ref().filter(|_| listening).map(AsFd::as_fd)),
            // A request would resume the workers.
            (
                Source::Admin,
                admin.as_ref().filter(|_| listening && !self.settling).map(AsFd::as_fd),
            ),
            (Source::FrontEnd, front_end),
            (Source::FrontEnd, kick.as_ref().map(AsFd::as_fd)),
        ];
        let watched = sources
            .into_iter()
            .filter_map(|(source, fd)| Some((source, PollFd::new(fd?, PollFlags::POLLIN))));
        let (sources, mut polled): (Vec<_>, Vec<_>) = watched.unzip();
        let retry = front_end.is_none() || !listening || self.settling;
        let timeout = match self.connection.as_ref().and_then(Connection::review_at) {
            _ if retry => RETRY_MS.into(),
            // `poll` would round down, and return just too early.
            Some(at) => (at.saturating_duration_since(Instant::now()) + Duration::from_millis(1))
                .try_into()
                .unwrap_or(PollTimeout::MAX),
            None => PollTimeout::NONE,
        };
        match poll(&mut polled, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let ready = sources.into_iter().zip(polled).filter(|(_, fd)| fd.any().unwrap_or(false));
        Ok(ready.map(|(source, _)| source).collect())
    }

    fn connect(&mut self) {
        let session = |stream| Connection::new(stream, self.device.new_session());
        match self.sockets.front_ends.next().and_then(|stream| stream.map(session).transpose()) {
            Ok(connection) => {
                self.front_end_blocked = false;
                let last = self.last_front_end;
                self.set_connection(connection);
                // A guest can make its front end reconnect, and must gain nothing by that.
                if self.last_front_end != last {
                    self.device.forget_debts();
                }
                if self.connection.is_some() {
                    self.device.stats.connections += 1;
                    self.device.notices.info(format_args!("a front end connected"));
                }
            }
            Err(error) => {
                self.front_end_blocked = true;
                self.device
                    .warnings
                    .warn(format_args!("cannot get a front end, and will try again: {error}"));
            }
        }
    }

    /// Handles one message. Returns false if there will be no further front end.
    fn serve_front_end(&mut self) -> Result<bool, Error> {
        let Some(connection) = &mut self.connection else { return Ok(true) };
        let progress = connection.serve(&mut self.device)?;
        self.front_end_blocked = matches!(progress, Progress::Waiting);
        self.settling = matches!(progress, Progress::Settling);
        match &progress {
            Progress::Served | Progress::Settling | Progress::Waiting => return Ok(true),
            Progress::Closed => {
                self.device.notices.info(format_args!("the front end disconnected"))
            }
            Progress::Broken(cause) => {
                self.device.stats.protocol_errors += 1;
                self.device
                    .warnings
                    .warn(format_args!("closed the front end's connection: {cause}"));
            }
        }
        // The workers let go of the guest's memory before the front end sees the socket close.
        self.device.disconnect()?;
        self.connection = None;
        match (&self.sockets.front_ends, progress) {
            (FrontEnds::Once(_), Progress::Broken(_)) => Err(Error::FrontEnd),
            (FrontEnds::Once(_), _) => Ok(false),
            _ => Ok(true),
        }
    }

    /// A listener that fails stays readable, so the next wait leaves the listeners out.
    fn accept(&mut self, listener: fn(&Sockets) -> &Option<Listener>) -> Option<UnixStream> {
        let accepted = listener(&self.sockets).as_ref()?.accept();
        self.listeners_blocked |= accepted.is_err();
        accepted.ok()?
    }

    fn send_stats(&mut self) -> Result<(), Error> {
        let Some(mut reader) = self.accept(|sockets| &sockets.stats) else { return Ok(()) };
        let report = Report {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.uptime().as_secs_f64(),
            modes: modes_under(&self.modes, self.rules, &self.device.limits),
            front_end: self.connection.as_ref().map(Connection::summary),
            control: self.device.control_stats(),
            tap: self.device.tap_stats(),
            pairs: self.device.pair_stats(),
        };
        let json = serde_json::to_vec(&report).map_err(io::Error::from)?;
        if let Err(error) =
            reader.set_write_timeout(Some(STATS_TIMEOUT)).and_then(|()| reader.write_all(&json))
        {
            log::debug!("cannot send statistics: {error}");
        }
        Ok(())
    }
}

/// Adds to `modes` those that follow the limits on rates.
pub fn modes_under(modes: &Modes, rules: Rules, limits: &Limits) -> Modes {
    let rates = limits.directions().map(|buckets| buckets.rates());
    let [rate_to_guest, rate_from_guest] =
        rates.map(|rates| rates.0.first().map(|_| rates.to_string()));
    let aqm = if rules.queues(rate_to_guest.is_some()) { "fq-codel" } else { "off" }.into();
    Modes { aqm, rate_to_guest, rate_from_guest, ..modes.clone() }
}
