//! What a worker sleeps on: an epoll set with its kicks, its TAP queue, a timer, and the eventfd
//! with which the control thread pauses it.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use epoll::ControlOptions::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};
use epoll::{Event, Events};
use vmm_sys_util::timerfd::TimerFd;

bitflags::bitflags! {
    /// What has happened.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Ready: u64 {
        const PAUSE = 1 << 0;
        const RX_KICK = 1 << 1;
        const TX_KICK = 1 << 2;
        const TIMER = 1 << 3;
        const TAP_READABLE = 1 << 4;
        const TAP_WRITABLE = 1 << 5;
        const TAP_GONE = 1 << 6;
    }
}

/// An eventfd or timerfd wakes its pollers on each event, so it need not be read.
const EDGE: Events = Events::EPOLLIN.union(Events::EPOLLET);
/// The token of the TAP, whose events say the rest.
const TAP: Ready = Ready::empty();
/// How long the TAP may go unused and unwatched, which is how late its deletion may be noticed. See
/// `watch_tap`.
const UNWATCHED_TIME: Duration = Duration::from_millis(100);

pub struct Poller {
    epoll: RawFd,
    tap: RawFd,
    tap_interest: Events,
    /// Since when the TAP has been neither used nor watched for frames.
    ignored_since: Option<Instant>,
    timer: TimerFd,
    armed: Option<Instant>,
}

impl Poller {
    pub fn new(tap: RawFd, pause_event: RawFd) -> io::Result<Self> {
        let timer = TimerFd::new()?;
        let poller = Self {
            epoll: epoll::create(true)?,
            tap,
            tap_interest: Events::EPOLLIN,
            ignored_since: None,
            timer,
            armed: None,
        };
        epoll::ctl(poller.epoll, EPOLL_CTL_ADD, tap, Event::new(poller.tap_interest, TAP.bits()))?;
        poller.add(pause_event, Ready::PAUSE)?;
        poller.add(poller.timer.as_raw_fd(), Ready::TIMER)?;
        Ok(poller)
    }

    pub fn add(&self, eventfd: RawFd, meaning: Ready) -> io::Result<()> {
        epoll::ctl(self.epoll, EPOLL_CTL_ADD, eventfd, Event::new(EDGE, meaning.bits()))
    }

    pub fn remove(&self, eventfd: RawFd) -> io::Result<()> {
        epoll::ctl(self.epoll, EPOLL_CTL_DEL, eventfd, Event::new(Events::empty(), 0))
    }

    /// A TAP that is readable but not read must not wake the worker.
    ///
    /// Its deletion must, but the kernel announces that like a frame, as `EPOLLIN | EPOLLPRI`.
    /// Asking for the second gets the one and not the other, though each frame then costs a trip
    /// through the scheduler. So that is left until the worker has been idle for a while.
    pub fn watch_tap(&mut self, readable: bool, writable: bool) -> io::Result<()> {
        let mut interest = Events::empty();
        interest.set(Events::EPOLLIN, readable);
        interest.set(Events::EPOLLOUT, writable);
        self.ignored_since = (!readable).then(|| self.ignored_since.unwrap_or_else(Instant::now));
        match self.ignored_since.map(|since| since + UNWATCHED_TIME) {
            Some(end) if Instant::now() < end => self.wake_by(end)?,
            end => interest.set(Events::EPOLLPRI, end.is_some()),
        }
        if interest != self.tap_interest {
            epoll::ctl(self.epoll, EPOLL_CTL_MOD, self.tap, Event::new(interest, TAP.bits()))?;
            self.tap_interest = interest;
        }
        Ok(())
    }

    /// A read or a write would have shown that the TAP is gone.
    pub fn tap_was_used(&mut self) {
        self.ignored_since = None;
    }

    /// Wakes the worker no later than `deadline`. Deadlines mostly move away, and waking too early
    /// now and then is cheaper than moving the timer each time.
    pub fn wake_by(&mut self, deadline: Instant) -> io::Result<()> {
        if self.armed.is_none_or(|armed| deadline < armed) {
            let delay = deadline.saturating_duration_since(Instant::now());
            self.timer.reset(delay.max(Duration::from_nanos(1)), None)?;
            self.armed = Some(deadline);
        }
        Ok(())
    }

    pub fn wait(&mut self, sleep: bool) -> io::Result<Ready> {
        let mut events = [Event::new(Events::empty(), 0); 5];
        let count = match epoll::wait(self.epoll, if sleep { -1 } else { 0 }, &mut events) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
            result => result?,
        };
        let mut ready = Ready::empty();
        for event in &events[..count] {
            let (token, events) =
                (Ready::from_bits_retain(event.data), Events::from_bits_retain(event.events));
            ready |= token;
            if token == TAP {
                ready.set(Ready::TAP_READABLE, events.contains(Events::EPOLLIN));
                ready.set(Ready::TAP_WRITABLE, events.contains(Events::EPOLLOUT));
                ready.set(Ready::TAP_GONE, events.intersects(Events::EPOLLERR | Events::EPOLLHUP));
            }
        }
        if ready.contains(Ready::TIMER) {
            self.armed = None;
        }
        Ok(ready)
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        // Closing an epoll descriptor has nothing to report.
        let _ = epoll::close(self.epoll);
    }
}
