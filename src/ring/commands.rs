//! The control ring (virtio 1.2, 5.1.6.5): each chain holds a command, and then a byte for the
//! answer. `vhost::commands` knows what the commands mean.
//!
//! It is opened anew for each step, at its used index, so it has no state of its own.

use virtio_bindings::virtio_net::{VIRTIO_NET_ERR, VIRTIO_NET_OK};

use super::queue::Ring;

/// The longest command that is understood: a class, a number, and 64 bits.
const LONGEST: usize = 10;

/// Its ring has [`Access::Both`](super::Access::Both).
pub struct CommandRing<'a>(pub Ring<'a>);

impl CommandRing<'_> {
    /// Whether no command has ever been answered on it.
    pub fn is_new(&self) -> bool {
        self.0.is_unused()
    }

    /// The oldest command without an answer, which is empty if its chain is malformed or too long.
    /// If there is none, a kick will come for the next.
    pub fn command(&mut self) -> Option<Vec<u8>> {
        self.0.request_kick(self.0.next_avail(), 1);
        self.0.refresh();
        let answer_at = self.pop()?;
        let readable = self.0.slices().take(self.0.chains()[0].readable.into());
        let len = readable.map(|slice| slice.len()).sum();
        let mut bytes = vec![0; if len <= LONGEST && answer_at.is_some() { len } else { 0 }];
        self.0.copy_out(0, 0, &mut bytes);
        Some(bytes)
    }

    /// Completes that command.
    pub fn answer(&mut self, success: bool) {
        let status = if success { VIRTIO_NET_OK } else { VIRTIO_NET_ERR }.to_le_bytes()[0];
        if let Some(answer_at) = self.pop() {
            answer_at.iter().for_each(|slice| self.0.store(*slice, status));
            self.0.complete(answer_at.is_some().into());
        }
    }

    /// Takes the next chain, and returns which of its slices is for the answer, if any.
    fn pop(&mut self) -> Option<Option<usize>> {
        self.0.pop(self.0.chains().is_empty().into());
        let chain = self.0.chains().front()?;
        Some((chain.readable.into()..chain.slices).find(|slice| !self.0.slice(*slice).is_empty()))
    }
}
