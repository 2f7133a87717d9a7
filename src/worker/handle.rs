//! A worker, as the control thread sees it.

use std::fs::File;
use std::io;
use std::num::NonZeroU8;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::unistd::Pid;

use super::Plan;
use super::event_loop::EventLoop;
use crate::flow::LimitMode;
use crate::stats::{DropReason, PairStats, Throttle};
use crate::tap::Engine;

/// A worker has ten seconds to answer. They are counted in steps, so that a time in which the
/// whole process was stopped counts as one.
const ANSWER_STEP: Duration = Duration::from_millis(100);
const ANSWER_STEPS: u32 = 100;

/// How the workers work.
#[derive(Clone, Debug)]
pub struct Settings {
    pub engine: Engine,
    pub batch: NonZeroU8,
    pub limit: LimitMode,
    pub fair_queue: bool,
    pub stall_timeout: Option<Duration>,
    pub busy_poll: Option<Duration>,
    /// Handed to the workers in turn; empty for no pinning.
    pub cpus: Vec<usize>,
}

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

/// What a worker and the control thread both see.
pub struct Shared {
    pub stats: PairStats,
    pub doorbell: EventFd,
    /// Tells the control thread to look at `stalled` and `ended`.
    attention: Arc<EventFd>,
    stalled: AtomicBool,
    ended: AtomicBool,
}

impl Shared {
    pub fn set_stalled(&self, stalled: bool) {
        if self.stalled.load(Ordering::Relaxed) != stalled {
            self.report(&self.stalled, stalled);
        }
    }

    fn report(&self, flag: &AtomicBool, value: bool) {
        flag.store(value, Ordering::Release);
        ring(&self.attention);
    }
}

fn ring(bell: &EventFd) {
    bell.write(1).expect("an eventfd of ours is far from full");
}

/// Reports the end of the thread, however it comes.
struct EndGuard<'a>(&'a Shared);

impl Drop for EndGuard<'_> {
    fn drop(&mut self) {
        self.0.report(&self.0.ended, true);
    }
}

/// Each but the last is answered when it is done.
enum Command {
    Run(Plan),
    Flush(DropReason),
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
        settings: Settings,
        attention: Arc<EventFd>,
    ) -> Result<Self, Error> {
        let failed = move |error| Error::Io(pair, error);
        let shared = Arc::new(Shared {
            stats: PairStats::default(),
            doorbell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)
                .map_err(|errno| failed(errno.into()))?,
            attention,
            stalled: AtomicBool::new(false),
            ended: AtomicBool::new(false),
        });
        let (commands, inbox) = mpsc::channel();
        let (outbox, answers) = mpsc::channel();
        let theirs = shared.clone();
        let thread = thread::Builder::new().name(format!("vut-pair-{pair}")).spawn(move || {
            let _guard = EndGuard(&theirs);
            pin(pair, &settings.cpus)?;
            obey(pair, queue, &settings, &theirs, &inbox, &outbox).map_err(|error| {
                match error.raw_os_error() {
                    Some(libc::EBADFD) => Error::TapDeleted,
                    _ => failed(error),
                }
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

    pub fn is_stalled(&self) -> bool {
        self.shared.stalled.load(Ordering::Acquire)
    }

    /// Fails if the thread has ended.
    pub fn check(&mut self) -> Result<(), Error> {
        if self.shared.ended.load(Ordering::Acquire) { Err(self.cause_of_death()) } else { Ok(()) }
    }

    /// Returns once the worker has finished its batch and let go of its plan.
    pub fn pause(&mut self) -> Result<(), Error> {
        if self.running {
            ring(&self.shared.doorbell);
            self.await_answer()?;
            self.running = false;
        }
        Ok(())
    }

    pub fn is_paused(&self) -> bool {
        !self.running
    }

    pub fn resume(&mut self, plan: Plan) -> Result<(), Error> {
        self.send(Command::Run(plan))?;
        self.running = true;
        Ok(())
    }

    /// Discards the frames that wait for the guest, in the backend and in the TAP, and pauses.
    pub fn flush(&mut self, reason: DropReason) -> Result<(), Error> {
        self.send(Command::Flush(reason))?;
        self.await_answer()
    }

    fn send(&mut self, command: Command) -> Result<(), Error> {
        self.pause()?;
        self.commands.send(command).map_err(|_| self.cause_of_death())
    }

    fn await_answer(&mut self) -> Result<(), Error> {
        for _ in 0..ANSWER_STEPS {
            match self.answers.recv_timeout(ANSWER_STEP) {
                Ok(()) => return Ok(()),
                Err(RecvTimeoutError::Disconnected) => return Err(self.cause_of_death()),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        Err(Error::Hung(self.pair))
    }

    fn cause_of_death(&mut self) -> Error {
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

fn pin(pair: usize, cpus: &[usize]) -> Result<(), Error> {
    let Some(&cpu) = cpus.iter().cycle().nth(pair) else { return Ok(()) };
    let mut set = CpuSet::new();
    set.set(cpu)
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
        .map_err(|_| Error::Cpu(cpu))
}

/// The thread's life.
fn obey(
    pair: usize,
    queue: Arc<File>,
    settings: &Settings,
    shared: &Shared,
    commands: &Receiver<Command>,
    answers: &Sender<()>,
) -> io::Result<()> {
    let warnings = Throttle::new(format!("pair {pair}"));
    let mut event_loop = EventLoop::new(pair, queue, settings, shared, &warnings)?;
    while answers.send(()).is_ok() {
        match commands.recv() {
            Ok(Command::Run(plan)) => event_loop.run(&plan)?,
            Ok(Command::Flush(reason)) => event_loop.flush(reason)?,
            Ok(Command::End) | Err(_) => break,
        }
    }
    Ok(())
}
