//! Which way of reading and writing works on this host, and which is quicker. `daemon::setup` asks.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use vm_memory::VolatileSlice;

use super::queue::QueueIo;
use super::request::MAX_BATCH;
use super::uring::Uring;

/// Each engine's time is the least of so many batches, since noise only ever adds to it.
const TRIALS: usize = 16;

/// How batches reach the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Engine {
    Uring,
    Plain,
}

impl Engine {
    /// What a [`QueueIo`] needs to run on it.
    pub fn ring(self) -> io::Result<Option<Uring>> {
        (self == Self::Uring).then(Uring::new).transpose()
    }

    /// io_uring saves the entry into the kernel for each frame, and adds its own work for each
    /// request. This measures which is more. It fails if io_uring cannot be used.
    pub fn quickest(queue: &Arc<File>) -> io::Result<Self> {
        let [uring, plain] = [Self::Uring, Self::Plain].map(|engine| engine.overhead(queue));
        Ok(Self::for_overheads(uring?, plain?))
    }

    /// A near tie goes to io_uring, which gains more on real frames than on empty reads.
    fn for_overheads(uring: Duration, plain: Duration) -> Self {
        if plain < uring * 3 / 4 { Self::Plain } else { Self::Uring }
    }

    /// The time for a batch of empty reads, which take no frame. Older kernels refuse `RWF_NOWAIT`
    /// on a TAP.
    fn overhead(self, queue: &Arc<File>) -> io::Result<Duration> {
        let mut io = QueueIo::new(queue.clone(), self.ring()?, &mut [])?;
        (0..TRIALS).try_fold(Duration::MAX, |least, _| {
            let (start, mut batch) = (Instant::now(), io.batch());
            batch.push_each((0..MAX_BATCH).map(|_| VolatileSlice::from(&mut [][..])));
            match batch.read()?[0] {
                Ok(_) | Err(Errno::EAGAIN) => Ok(least.min(start.elapsed())),
                Err(errno) => Err(errno.into()),
            }
        })
    }
}
