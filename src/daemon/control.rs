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

use super::card_setup::CardState;
use super::error::Error;
use super::socket::{FrontEnds, Listener, Sockets};
use crate::diagnosis;
use crate::rate_limit::LimitChanges;
use crate::stats::{Mistake, Modes};
use crate::vhost::{Connection, Device, DeviceControl, Progress, Scope};
use crate::worker::Settings;

/// The time between looks at something that cannot be waited for: too short for a person to notice,
/// and long enough to cost nothing.
const RETRY: Duration = Duration::from_millis(50);
/// A QEMU that is refused while it starts connects again at once, and for ever.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(500);
/// The longest that a reader of statistics can hold up this thread with each write.
const STATS_TIMEOUT: Duration = Duration::from_millis(200);

/// What the options have come to.
pub struct Options {
    pub modes: Modes,
    pub settings: Settings,
    /// As they were given, whatever `set` has changed since.
    pub rates: LimitChanges,
}

pub struct Control {
    pub device: Device,
    pub sockets: Sockets,
    pub connection: Option<Connection>,
    /// The process of the present or the last front end.
    last_front_end: Option<i32>,
    /// Why that front end was refused, if it was, and until when none is accepted.
    refusal: Option<Mistake>,
    refusing_until: Option<Instant>,
    pub user: Uid,
    pub options: Options,
    pub card_state: CardState,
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
    /// Another front end has connected while one is served, or has given up waiting.
    SecondFrontEnd,
}

impl Control {
    pub fn new(
        device: Device,
        options: Options,
        card_state: CardState,
        sockets: Sockets,
        signals: SignalFd,
        status_event: Arc<EventFd>,
    ) -> Self {
        Self {
            device,
            sockets,
            connection: None,
            last_front_end: None,
            refusal: None,
            refusing_until: None,
            user: Uid::effective(),
            options,
            card_state,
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
        self.update_link()?;
        loop {
            let held_until = self.front_end_held_until();
            if held_until.is_none() {
                if self.connection.is_none() {
                    self.connect();
                }
                if !self.serve_front_end()? {
                    return Ok(None);
                }
                if let Some(connection) = &mut self.connection {
                    connection.serve_rings(&mut self.device)?;
                }
            }
            self.device.apply_worker_status();
            if !self.settling && self.device.take_retry() {
                self.reconfigure()?;
            }
            for source in self.wait(held_until)? {
                match source {
                    Source::Signal => return self.stop().map(|()| None),
                    Source::Workers => {
                        self.status_event.read().map_err(io::Error::from)?;
                        self.device.note_worker_status()?;
                    }
                    Source::Link => self.update_link()?,
                    Source::Stats => self.send_stats()?,
                    Source::Admin => {
                        if let request @ Some(_) = self.accept(|sockets| &sockets.admin) {
                            return Ok(request);
                        }
                    }
                    Source::FrontEnd => {}
                    Source::SecondFrontEnd => self.handle_second_front_end(),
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

    /// Gives the TAP and the workers their settings anew.
    pub fn reconfigure(&mut self) -> Result<(), Error> {
        self.device.pause(Scope::AllPairs)?;
        self.resume()
    }

    fn update_link(&mut self) -> Result<(), Error> {
        let was_short = self.device.tap().has_short_qdisc();
        self.device.handle_link_events();
        let tap = self.device.tap();
        self.connection.iter().for_each(|connection| connection.update_link(tap.link_state()));
        if tap.has_short_qdisc() == was_short {
            return Ok(());
        }
        if was_short {
            self.device.notices.info(format_args!("the qdisc can hold a backlog again"));
        } else if self.options.settings.queues_for_short_qdisc {
            let finding = diagnosis::short_qdisc(tap);
            self.device.warnings.warn(format_args!("using the fair queue, since {finding}"));
        } else {
            self.device.warnings.warn(format_args!("{}", diagnosis::short_qdisc(tap)));
        }
        // Workers that wait for the rest of the memory are resumed when that has come.
        if self.settling { Ok(()) } else { self.reconfigure() }
    }

    /// Until then, no front end is accepted or listened to.
    fn front_end_held_until(&self) -> Option<Instant> {
        let end = self.refusing_until.max(self.device.front_end_paced())?;
        (Instant::now() < end).then_some(end)
    }

    /// When there is work even if nothing comes.
    fn deadline(&self, held_until: Option<Instant>) -> Option<Instant> {
        let front_end = held_until.or_else(|| self.connection.as_ref()?.review_at());
        let must_connect = self.connection.is_none()
            && !matches!(self.sockets.front_ends, FrontEnds::Listening(_));
        if must_connect || self.front_end_blocked || self.listeners_blocked || self.settling {
            return Some(Instant::now() + RETRY);
        }
        if self.connection.is_none() && self.sockets.waiting.is_some() {
            return front_end.or(Some(Instant::now()));
        }
        front_end.into_iter().chain(self.device.due()).min()
    }

    fn wait(&mut self, held_until: Option<Instant>) -> io::Result<Vec<Source>> {
        // `poll` would round down, and return just too early.
        let timeout = self.deadline(held_until).map_or(PollTimeout::NONE, |at| {
            let left = at.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
            left.try_into().unwrap_or(PollTimeout::MAX)
        });
        let listening = !std::mem::take(&mut self.listeners_blocked);
        let kick = self.connection.as_ref().and_then(Connection::command_kick);
        let Sockets { front_ends, waiting, stats, admin, .. } = &self.sockets;
        let listener =
            if let FrontEnds::Listening(it) = front_ends { Some(it.as_fd()) } else { None };

        let (mut sources, mut polled) = (Vec::new(), Vec::new());
        let mut watch = |source, fd, events| {
            if let Some(fd) = fd {
                sources.push(source);
                polled.push(PollFd::new(fd, events));
            }
        };
        let readable = PollFlags::POLLIN;
        watch(Source::Signal, Some(self.signals.as_fd()), readable);
        watch(Source::Workers, Some(self.status_event.as_fd()), readable);
        watch(Source::Link, Some(self.device.tap().link_events()), readable);
        if let Some(waiting) = waiting {
            // Its messages stay unread, so only a hang-up is of interest.
            watch(Source::SecondFrontEnd, Some(waiting.as_fd()), PollFlags::empty());
        } else if listening && self.connection.is_some() {
            watch(Source::SecondFrontEnd, listener, readable);
        }
        if listening {
            watch(Source::Stats, stats.as_ref().map(AsFd::as_fd), readable);
        }
        // A request would resume the workers.
        if listening && !self.settling {
            watch(Source::Admin, admin.as_ref().map(AsFd::as_fd), readable);
        }
        if held_until.is_none() {
            if !self.front_end_blocked {
                let connection = self.connection.as_ref().map(AsFd::as_fd);
                watch(Source::FrontEnd, connection.or(listener), readable);
            }
            watch(Source::FrontEnd, kick.as_ref().map(AsFd::as_fd), readable);
        }
        match poll(&mut polled, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let ready = sources.into_iter().zip(polled).filter(|(_, fd)| fd.any().unwrap_or(false));
        Ok(ready.map(|(source, _)| source).collect())
    }

    fn connect(&mut self) {
        let session = |stream| Connection::new(stream, self.device.new_session());
        let waiting = self.sockets.waiting.take();
        let next = if waiting.is_some() { Ok(waiting) } else { self.sockets.front_ends.next() };
        match next.and_then(|stream| stream.map(session).transpose()) {
            Ok(connection) => {
                self.front_end_blocked = false;
                let last = self.last_front_end;
                self.set_connection(connection);
                // A guest can make its front end reconnect, and must gain nothing by that.
                if self.last_front_end != last {
                    self.device.forget_debts();
                    self.refusal = None;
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
        // A front end may come back with another card, and keep its process.
        self.refusal.take_if(|_| !connection.summary().active_pairs.is_empty());
        match &progress {
            Progress::Served | Progress::Settling | Progress::Waiting => return Ok(true),
            Progress::Closed => {
                connection.note_hang_up();
                self.device.notices.info(format_args!("the front end disconnected"))
            }
            Progress::Broken(cause) | Progress::Refused(cause, _) => {
                self.device.stats.protocol_errors += 1;
                self.device
                    .warnings
                    .warn(format_args!("closed the front end's connection: {cause}"));
            }
        }
        if let Progress::Refused(_, mistake) = progress {
            self.refusal = Some(mistake);
            self.refusing_until = Some(Instant::now() + PAUSE_AFTER_REFUSAL);
        }
        // The workers let go of the guest's memory before the front end sees the socket close.
        self.device.disconnect()?;
        self.connection = None;
        match (&self.sockets.front_ends, progress) {
            (FrontEnds::Once(_), Progress::Closed) => Ok(false),
            (FrontEnds::Once(_), _) => Err(Error::FrontEnd),
            _ => Ok(true),
        }
    }

    /// It is kept waiting, since a VM may be started just before the last has ended. Any further
    /// one waits in the listener's backlog.
    fn handle_second_front_end(&mut self) {
        if self.sockets.waiting.take().is_some() {
            return;
        }
        let accepted = self.sockets.front_ends.next();
        self.listeners_blocked |= accepted.is_err();
        self.sockets.waiting = accepted.unwrap_or_default();
        if self.card_is_contested() {
            self.device.warnings.warn(format_args!("{}", Mistake::CardInUse));
        }
    }

    fn card_is_contested(&self) -> bool {
        self.sockets.waiting.is_some() && self.connection.as_ref().is_some_and(Connection::is_open)
    }

    pub fn mistakes(&self) -> Vec<Mistake> {
        let connection = self.connection.as_ref();
        let mut mistakes = Vec::from_iter(self.refusal);
        if connection.is_some_and(Connection::lacks_shared_memory)
            || self.device.kicks_blank_rings()
        {
            mistakes.push(Mistake::MemoryNotShared);
        }
        if self.card_is_contested() {
            mistakes.push(Mistake::CardInUse);
        }
        mistakes
    }

    /// A listener that fails stays readable, so the next wait leaves the listeners out.
    fn accept(&mut self, listener: fn(&Sockets) -> &Option<Listener>) -> Option<UnixStream> {
        let accepted = listener(&self.sockets).as_ref()?.accept();
        self.listeners_blocked |= accepted.is_err();
        accepted.ok()?
    }

    fn send_stats(&mut self) -> Result<(), Error> {
        let Some(mut reader) = self.accept(|sockets| &sockets.stats) else { return Ok(()) };
        let json = serde_json::to_vec(&self.report()).map_err(io::Error::from)?;
        if let Err(error) =
            reader.set_write_timeout(Some(STATS_TIMEOUT)).and_then(|()| reader.write_all(&json))
        {
            log::debug!("cannot send statistics: {error}");
        }
        Ok(())
    }
}
