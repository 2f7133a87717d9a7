//! The thread that waits for missing pages, so that no other has to. It touches each, the front end
//! sees that fault and fetches the page, and the ring that missed it is then woken.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::ring::{Miss, Misses};

/// The most pages that wait for their turn. Others stay with their rings meanwhile.
const QUEUE: usize = 256;

struct Fetch {
    memory: Arc<GuestMemoryMmap>,
    address: u64,
    misses: Arc<Misses>,
}

#[derive(Clone)]
pub struct Pager(SyncSender<Fetch>);

impl Pager {
    /// Returns once the thread is past its own set-up, which the sandbox would not allow.
    pub fn spawn() -> io::Result<Self> {
        let (sender, fetches) = mpsc::sync_channel(QUEUE);
        let (started, start) = mpsc::channel::<()>();
        thread::Builder::new().name("vut-pager".into()).spawn(move || {
            drop(started);
            for Fetch { memory, address, misses } in fetches {
                // If its region has gone, the ring finds that out itself.
                let _ = memory.read_obj::<u8>(GuestAddress(address));
                misses.resolve(|miss| miss == Miss::Page(address));
            }
        })?;
        let _ = start.recv();
        Ok(Self(sender))
    }

    /// Returns false if it has no room.
    pub fn fetch(&self, memory: Arc<GuestMemoryMmap>, address: u64, misses: Arc<Misses>) -> bool {
        self.0.try_send(Fetch { memory, address, misses }).is_ok()
    }
}
