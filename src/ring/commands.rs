//! The control ring (virtio 1.2, 5.1.6.5): each chain holds a command, and then a byte for the
//! answer. `vhost::commands` knows what the commands mean.
//!
//! It is served one command at a time, from its used index, so it has no state of its own.

use std::sync::atomic::Ordering;

use vhost_user_backend::{VringMutex, VringT};
use virtio_bindings::virtio_net::{VIRTIO_NET_ERR, VIRTIO_NET_OK};
use virtio_queue::{Error, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::chain::MAX_DESCRIPTORS;
use super::dirty::DirtyLog;

/// The longest command that is understood: a class, a number, and 64 bits.
const LONGEST: usize = 10;

/// A chain that has been read and not yet answered.
pub struct Command {
    /// Empty if the chain is malformed or too long.
    pub bytes: Vec<u8>,
    head: u16,
    answer_at: Option<GuestAddress>,
}

/// After an error the ring is out of service.
pub struct CommandRing<'a> {
    pub vring: &'a VringMutex,
    pub memory: &'a GuestMemoryMmap,
    /// The dirty log, and the address under which the used ring appears in it.
    pub log: Option<(&'a DirtyLog, u64)>,
}

impl CommandRing<'_> {
    /// Whether no command has ever been answered on it.
    pub fn is_new(&self) -> bool {
        let used = self.vring.get_ref().get_queue().used_idx(self.memory, Ordering::Acquire);
        used.is_ok_and(|used| used.0 == 0)
    }

    /// The oldest command without an answer. If there is none, the guest will kick for the next.
    pub fn next(&self) -> Result<Option<Command>, Error> {
        let mut state = self.vring.get_mut();
        let queue = state.get_queue_mut();
        if !queue.ready() {
            return Ok(None);
        }
        let command = self.read(queue).inspect_err(|_| queue.set_ready(false));
        self.mark_used_ring(queue);
        command
    }

    fn read(&self, queue: &mut virtio_queue::Queue) -> Result<Option<Command>, Error> {
        let used = queue.used_idx(self.memory, Ordering::Acquire)?.0;
        queue.set_next_avail(used);
        queue.set_next_used(used);
        queue.enable_notification(self.memory)?;
        let Some(chain) = queue.iter(self.memory)?.next() else { return Ok(None) };
        queue.go_to_previous_position();
        let (head, mut bytes, mut answer_at) = (chain.head_index(), Some(Vec::new()), None);
        for descriptor in chain.take(MAX_DESCRIPTORS).filter(|descriptor| descriptor.len() > 0) {
            if descriptor.is_write_only() {
                answer_at = Some(descriptor.addr());
                break;
            }
            bytes = bytes.and_then(|mut bytes| {
                let (start, end) = (bytes.len(), bytes.len() + descriptor.len() as usize);
                bytes.resize(Some(end).filter(|end| *end <= LONGEST)?, 0);
                self.memory.read_slice(&mut bytes[start..], descriptor.addr()).ok().map(|()| bytes)
            });
        }
        let bytes = answer_at.and(bytes).unwrap_or_default();
        Ok(Some(Command { bytes, head, answer_at }))
    }

    pub fn answer(&self, command: &Command, success: bool) -> Result<(), Error> {
        let status = if success { VIRTIO_NET_OK } else { VIRTIO_NET_ERR }.to_le_bytes()[0];
        let written = command.answer_at.filter(|at| self.memory.write_obj(status, *at).is_ok());
        self.log.zip(written).into_iter().for_each(|((log, _), at)| log.mark(at.0, 1));

        let mut state = self.vring.get_mut();
        let queue = state.get_queue_mut();
        let interrupt = queue
            .add_used(self.memory, command.head, written.is_some().into())
            .and_then(|()| queue.needs_notification(self.memory))
            .inspect_err(|_| queue.set_ready(false))?;
        queue.set_next_avail(queue.next_used());
        self.mark_used_ring(queue);
        if interrupt {
            // A descriptor that is full has an interrupt pending.
            let _ = state.signal_used_queue();
        }
        Ok(())
    }

    fn mark_used_ring(&self, queue: &impl QueueT) {
        if let Some((log, address)) = self.log {
            log.mark(address, super::layout::used_ring_len(queue.size()));
        }
    }
}
