//! Where log lines go. Once the backend serves, a thread of its own writes them, so that no other
//! ever waits for standard error. Lines for which it has no room are lost, and counted.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// The lines that may wait for standard error: the bursts of 25 limiters at once.
const LINES: usize = 256;
/// How long the last lines may hold up the end of the process.
const TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Entry>> = OnceLock::new();
static LOST: AtomicU64 = AtomicU64::new(0);
/// What is to be said about suppressed lines, and when.
static REMINDERS: Mutex<Vec<(Instant, Arc<Suppressed>)>> = Mutex::new(Vec::new());

enum Entry {
    Line(Vec<u8>),
    Reminder,
    Flush(SyncSender<()>),
}

/// The lines about one subject that were left out, and whose number has not been logged yet.
#[derive(Debug)]
pub struct Suppressed {
    pub subject: String,
    pub count: AtomicU64,
}

/// Each write is one line.
pub struct LogWriter;

impl LogWriter {
    pub fn start_thread() -> io::Result<()> {
        let (queue, entries) = mpsc::sync_channel(LINES);
        thread::Builder::new().name("vut-log".into()).spawn(move || write_entries(&entries))?;
        QUEUE.get_or_init(|| queue);
        // The thread must be past its own set-up before the sandbox closes.
        Self::drain();
        Ok(())
    }

    pub fn lost_lines() -> u64 {
        LOST.load(Relaxed)
    }

    pub fn remind(at: Instant, suppressed: Arc<Suppressed>) {
        REMINDERS.lock().unwrap_or_else(PoisonError::into_inner).push((at, suppressed));
        // With a full queue, the thread will look anyway.
        drop(QUEUE.get().map(|queue| queue.try_send(Entry::Reminder)));
    }

    /// Waits a moment for all lines to be written, also those that are not yet due.
    pub fn drain() {
        report_suppressed(|_| true);
        let (done, written) = mpsc::sync_channel(1);
        if QUEUE.get().is_some_and(|queue| queue.try_send(Entry::Flush(done)).is_ok()) {
            let _ = written.recv_timeout(TIMEOUT);
        }
    }
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let taken = match QUEUE.get() {
            Some(queue) => queue.try_send(Entry::Line(line.into())).is_ok(),
            None => io::stderr().write_all(line).is_ok(),
        };
        LOST.fetch_add((!taken).into(), Relaxed);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Logs the reminders that are `due`, and returns the time of the next.
fn report_suppressed(due: impl Fn(Instant) -> bool) -> Option<Instant> {
    let mut reminders = REMINDERS.lock().unwrap_or_else(PoisonError::into_inner);
    for (_, suppressed) in reminders.extract_if(.., |(at, _)| due(*at)) {
        if let count @ 1.. = suppressed.count.swap(0, Relaxed) {
            log::warn!("{}: {count} lines suppressed", suppressed.subject);
        }
    }
    reminders.iter().map(|(at, _)| *at).min()
}

fn write_entries(entries: &Receiver<Entry>) {
    let mut reported = 0;
    loop {
        let next = report_suppressed(|at| at <= Instant::now());
        let entry = entries.try_recv().or_else(|_| {
            let lost = LOST.load(Relaxed);
            if lost > reported {
                let line = format!(
                    "{}: warn: {} log lines were lost",
                    env!("CARGO_PKG_NAME"),
                    lost - reported
                );
                reported = writeln!(io::stderr(), "{line}").map_or(reported, |()| lost);
            }
            entries.recv_timeout(next.map_or(Duration::MAX, |at| at - Instant::now()))
        });
        match entry {
            Ok(Entry::Line(line)) => {
                _ = LOST.fetch_add(io::stderr().write_all(&line).is_err().into(), Relaxed)
            }
            Ok(Entry::Flush(done)) => _ = done.send(()),
            Ok(Entry::Reminder) | Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
