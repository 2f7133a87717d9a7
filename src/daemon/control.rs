//! The control thread's loop: signals, the front end, news from workers, and statistics.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::EventFd;
use nix::sys::signalfd::SignalFd;

use super::Error;
use super::socket::{FrontEnds, Listener};
use crate::stats::{Modes, Report};
use crate::vhost::{Connection, Device, Progress};

/// The time between looks at something that cannot be waited for.
const RETRY_MS: u8 = 50;
/// The longest that a reader of statistics can hold up this thread with each write.
const STATS_PATIENCE: Duration = Duration::from_millis(200);

pub struct Control {
    device: Device,
    modes: Modes,
    started: Instant,
    front_ends: FrontEnds,
    connection: Option<Connection>,
    stats: Option<Listener>,
    signals: SignalFd,
    news: Arc<EventFd>,
    /// The vhost-user or the statistics socket stays readable although nothing can be done.
    front_end_blocked: bool,
    stats_blocked: bool,
    /// The connection wants another look even if nothing comes.
    settling: bool,
}

impl Control {
    pub fn new(
        device: Device,
        modes: Modes,
        front_ends: FrontEnds,
        stats: Option<Listener>,
        signals: SignalFd,
        news: Arc<EventFd>,
    ) -> Self {
        Self {
            device,
            modes,
            started: Instant::now(),
            front_ends,
            connection: None,
            stats,
            signals,
            news,
            front_end_blocked: false,
            stats_blocked: false,
            settling: false,
        }
    }

    pub fn run(mut self) -> Result<(), Error> {
        let result = self.serve();
        if result.is_ok() && self.connection.is_some() {
            self.device.follow_nobody()?;
        }
        result
    }

    fn serve(&mut self) -> Result<(), Error> {
        self.device.follow_link();
        loop {
            if self.connection.is_none() {
                self.connect();
            }
            if !self.serve_front_end()? {
                return Ok(());
            }
            if let Some(connection) = &mut self.connection {
                connection.serve_command(&mut self.device)?;
            }
            let [signalled, news, link, stats] = self.wait()?;
            if signalled {
                log::info!("stopping on a signal");
                return Ok(());
            }
            if news {
                self.news.read().map_err(io::Error::from)?;
                self.device.follow_workers()?;
            }
            if link {
                let link = self.device.follow_link();
                self.connection.iter().for_each(|connection| connection.follow_link(link));
            }
            if stats || self.stats_blocked {
                self.send_stats()?;
            }
        }
    }

    /// Sleeps, and returns whether a signal, a worker, the link or a reader of statistics has news.
    fn wait(&self) -> io::Result<[bool; 4]> {
        let front_end = match (&self.connection, &self.front_ends) {
            _ if self.front_end_blocked => None,
            (Some(connection), _) => Some(connection.as_fd()),
            (None, FrontEnds::Listening(listener)) => Some(listener.as_fd()),
            (None, _) => None,
        };
        let stats = self.stats.as_ref().filter(|_| !self.stats_blocked).map(AsFd::as_fd);
        let kick = self.connection.as_ref().and_then(Connection::command_kick);
        let [signals, news, link] =
            [self.signals.as_fd(), self.news.as_fd(), self.device.link_news()].map(Some);
        let sources = [signals, news, link, stats, front_end, kick.as_ref().map(AsFd::as_fd)];
        let mut polled: Vec<_> =
            sources.iter().flatten().map(|fd| PollFd::new(*fd, PollFlags::POLLIN)).collect();
        let retry = front_end.is_none() || self.stats_blocked || self.settling;
        match poll(&mut polled, if retry { RETRY_MS.into() } else { PollTimeout::NONE }) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let ready = |index: usize| polled[index].any().unwrap_or(false);
        Ok([ready(0), ready(1), ready(2), stats.is_some() && ready(3)])
    }

    fn connect(&mut self) {
        let session = |stream| Connection::new(stream, self.device.new_session());
        match self.front_ends.next().and_then(|stream| stream.map(session).transpose()) {
            Ok(connection) => {
                self.front_end_blocked = false;
                self.connection = connection;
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
        self.device.follow_nobody()?;
        self.connection = None;
        match (&self.front_ends, progress) {
            (FrontEnds::Once(_), Progress::Broken(_)) => Err(Error::FrontEnd),
            (FrontEnds::Once(_), _) => Ok(false),
            _ => Ok(true),
        }
    }

    fn send_stats(&mut self) -> Result<(), Error> {
        let accepted = self.stats.as_ref().map_or(Ok(None), Listener::accept);
        self.stats_blocked = accepted.is_err();
        let Ok(Some(mut reader)) = accepted else { return Ok(()) };
        let report = Report {
            uptime_seconds: self.started.elapsed().as_secs_f64(),
            modes: self.modes.clone(),
            front_end: self.connection.as_ref().map(Connection::summary),
            control: self.device.stats.clone(),
            tap: self.device.tap_stats()?,
            pairs: self.device.pair_stats(),
        };
        let json = serde_json::to_vec(&report).map_err(io::Error::from)?;
        if let Err(error) =
            reader.set_write_timeout(Some(STATS_PATIENCE)).and_then(|()| reader.write_all(&json))
        {
            log::debug!("cannot send statistics: {error}");
        }
        Ok(())
    }
}
