//! A worker, as the control thread sees it: commands go to its thread, and each is answered.
//!
//! Invariant: a command is sent only to a paused worker, and the control thread never waits for an
//! answer without a timeout.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::eventfd::EventFd;
use nix::unistd::Pid;

use super::event_loop::EventLoop;
use super::pair_config::PairConfig;
use super::settings::Settings;
use super::shared::{Shared, Status};
use crate::logging::LogLimiter;
use crate::stats::{DropReason, PairStats};
use crate::take_over::SavedPair;
use crate::tap_io::Uring;

/// A worker has ten seconds to answer. They are counted in steps, so that a time in which the
/// whole process was stopped counts as one.
const ANSWER_STEP: Duration = Duration::from_millis(100);
const ANSWER_STEPS: u32 = 100;

/// A worker has failed, and the backend cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the TAP was deleted; create it again and restart the backend")]
    TapDeleted,
    #[error("cannot run a worker on CPU {0}; give --cpus only CPUs that this process may use")]
    Cpu(usize),
    #[error("the worker of pair {0} failed: {1}")]
    Io(usize, io::Error),
    #[error("the worker of pair {0} panicked; this is a bug")]
    Panicked(usize),
    #[error("the worker of pair {0} does not answer")]
    Hung(usize),
}

/// Reports the end of the thread, however it comes.
struct EndGuard<'a>(&'a Shared);

impl Drop for EndGuard<'_> {
    fn drop(&mut self) {
        self.0.set_ended();
    }
}

/// Each but the last is answered when it is done.
enum Command {
    Run(Box<PairConfig>),
    Flush(DropReason),
    Drain,
    TakeSnapshot(Sender<SavedPair>),
    RestoreSnapshot(Box<SavedPair>),
    End,
}

pub struct Worker {
    pair: usize,
    shared: Arc<Shared>,
    commands: Sender<Command>,
    answers: Receiver<()>,
    running: bool,
    thread: Option<JoinHandle<Result<(), Error>>>,
}

impl Worker {
    /// Returns once the worker has set itself up. It starts paused.
    pub fn spawn(
        pair: usize,
        queue: Arc<File>,
        uring: Option<Uring>,
        settings: Settings,
        status_event: Arc<EventFd>,
    ) -> Result<Self, Error> {
        let failed = move |error| Error::Io(pair, error);
        let shared = Arc::new(Shared::new(status_event).map_err(failed)?);
        let (commands, their_commands) = mpsc::channel();
        let (their_answers, answers) = mpsc::channel();
        let theirs = shared.clone();
        let thread = thread::Builder::new().name(format!("vut-pair-{pair}")).spawn(move || {
            let _guard = EndGuard(&theirs);
            pin(pair, &settings.cpus)?;
            serve_commands(pair, queue, uring, &settings, &theirs, &their_commands, &their_answers)
                .map_err(|error| match error.raw_os_error() {
                    Some(libc::EBADFD) => Error::TapDeleted,
                    _ => failed(error),
                })
        });
        let thread = Some(thread.map_err(failed)?);
        let mut worker = Self { pair, shared, commands, answers, running: false, thread };
        worker.await_answer()?;
        Ok(worker)
    }

    pub fn stats(&self) -> &PairStats {
        &self.shared.stats
    }

    pub fn status(&self) -> Status {
        self.shared.status()
    }

    /// Whether the guest's last kick was for a ring that looks blank, as one in private memory does.
    pub fn kicked_blank_ring(&self) -> bool {
        self.shared.kicked_blank_ring.load(Relaxed)
    }

    /// Fails if the thread has ended.
    pub fn check(&mut self) -> Result<(), Error> {
        if self.shared.has_ended() { Err(self.exit_cause()) } else { Ok(()) }
    }

    /// Returns once the worker has finished its batch and let go of its rings.
    pub fn pause(&mut self) -> Result<(), Error> {
        if self.running {
            self.shared.request_pause();
            self.await_answer()?;
            self.running = false;
        }
        Ok(())
    }

    pub fn is_paused(&self) -> bool {
        !self.running
    }

    pub fn resume(&mut self, config: PairConfig) -> Result<(), Error> {
        self.send(Command::Run(config.into()))?;
        self.running = true;
        Ok(())
    }

    /// Discards the frames that wait for the guest, in the backend and in the TAP, and pauses.
    pub fn flush(&mut self, reason: DropReason) -> Result<(), Error> {
        self.send(Command::Flush(reason))?;
        self.await_answer()
    }

    /// Reads the frames that wait in the TAP, as far as the backend has room for them, and pauses.
    pub fn drain(&mut self) -> Result<(), Error> {
        self.send(Command::Drain)?;
        self.await_answer()
    }

    /// Takes the waiting frames away, and pauses. They must be restored, here or elsewhere.
    pub fn take_snapshot(&mut self) -> Result<SavedPair, Error> {
        let (sender, snapshot) = mpsc::channel();
        self.send(Command::TakeSnapshot(sender))?;
        self.await_answer()?;
        snapshot.try_recv().map_err(|_| Error::Hung(self.pair))
    }

    pub fn restore_snapshot(&mut self, snapshot: SavedPair) -> Result<(), Error> {
        self.send(Command::RestoreSnapshot(snapshot.into()))?;
        self.await_answer()
    }

    fn send(&mut self, command: Command) -> Result<(), Error> {
        self.pause()?;
        self.commands.send(command).map_err(|_| self.exit_cause())
    }

    fn await_answer(&mut self) -> Result<(), Error> {
        for _ in 0..ANSWER_STEPS {
            match self.answers.recv_timeout(ANSWER_STEP) {
                Ok(()) => return Ok(()),
                Err(RecvTimeoutError::Disconnected) => return Err(self.exit_cause()),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        Err(Error::Hung(self.pair))
    }

    fn exit_cause(&mut self) -> Error {
        match self.thread.take().map(JoinHandle::join) {
            Some(Ok(Err(error))) => error,
            _ => Error::Panicked(self.pair),
        }
    }
}

impl Drop for Worker {
    /// Lets the thread close its TAP queue, unless it hangs.
    fn drop(&mut self) {
        if self.send(Command::End).is_ok() {
            drop(self.thread.take().map(JoinHandle::join));
        }
    }
}

/// Tries out the CPUs of `pairs` workers on the calling thread.
pub fn check_cpus(pairs: usize, cpus: &[usize]) -> Result<(), Error> {
    let own = sched_getaffinity(Pid::from_raw(0));
    let result = (0..pairs).try_for_each(|pair| pin(pair, cpus));
    // They were allowed a moment ago.
    let _ = own.and_then(|own| sched_setaffinity(Pid::from_raw(0), &own));
    result
}

fn pin(pair: usize, cpus: &[usize]) -> Result<(), Error> {
    let Some(&cpu) = cpus.iter().cycle().nth(pair) else { return Ok(()) };
    let mut set = CpuSet::new();
    set.set(cpu)
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
        .map_err(|_| Error::Cpu(cpu))
}

/// The thread's life.
fn serve_commands(
    pair: usize,
    queue: Arc<File>,
    uring: Option<Uring>,
    settings: &Settings,
    shared: &Shared,
    commands: &Receiver<Command>,
    answers: &Sender<()>,
) -> io::Result<()> {
    let warnings = LogLimiter::new(format!("pair {pair}"));
    let mut event_loop = EventLoop::new(pair, queue, uring, settings, shared, &warnings)?;
    while answers.send(()).is_ok() {
        match commands.recv() {
            Ok(Command::Run(config)) => event_loop.run(&config)?,
            Ok(Command::Flush(reason)) => event_loop.flush(reason)?,
            Ok(Command::Drain) => event_loop.drain()?,
            Ok(Command::TakeSnapshot(sender)) => drop(sender.send(event_loop.take_snapshot())),
            Ok(Command::RestoreSnapshot(snapshot)) => event_loop.restore_snapshot(&snapshot),
            Ok(Command::End) | Err(_) => break,
        }
    }
    Ok(())
}
