//! The habits of a virtio-net driver.

use std::time::Duration;

use crate::Queue;
use crate::features::{EVENT_IDX, INDIRECT_DESC, MODERN, MRG_RXBUF, VERSION_1};

/// When a driver that has posted RX buffers looks whether the device wants a kick.
#[derive(Clone, Copy, Debug)]
pub struct Kicks {
    /// Once it has posted this many.
    pub after: u16,
    /// Also when it has emptied the ring.
    pub when_empty: bool,
}

/// How the driver behaves.
#[derive(Clone, Debug)]
pub struct Driver {
    /// The features that it accepts. With `INDIRECT_DESC`, all its chains are indirect.
    pub features: u64,
    /// The protocol features that it accepts, of those offered.
    pub protocol: u64,
    /// Its queue pairs.
    pub pairs: usize,
    /// The entries of each ring.
    pub ring_size: u16,
    /// The lengths of the descriptors of each RX buffer.
    pub rx_layout: Vec<u32>,
    /// The most RX buffers that it has.
    pub rx_buffers: u16,
    /// It refills once this many RX buffers are free.
    pub refill_at: u16,
    /// When it then kicks.
    pub kicks: Kicks,
    /// Whether it posts RX buffers when it starts, or only when told to.
    pub prefilled: bool,
    /// The offsets at which it cuts a TX frame, header included, into descriptors.
    pub tx_cuts: Vec<u32>,
    /// The longest frame that it sends.
    pub tx_len: usize,
    /// Whether it spins rather than waits for interrupts.
    pub polls: bool,
    /// How much of each frame, header included, it copies out.
    pub copied: usize,
}

impl Default for Driver {
    /// Much like Linux's.
    fn default() -> Self {
        Self {
            features: MODERN,
            protocol: u64::MAX,
            pairs: 1,
            ring_size: 256,
            rx_layout: vec![1536],
            rx_buffers: u16::MAX,
            refill_at: 33,
            kicks: Kicks { after: 1, when_empty: false },
            prefilled: true,
            tx_cuts: Vec::new(),
            tx_len: 2048,
            polls: false,
            copied: usize::MAX,
        }
    }
}

impl Driver {
    /// FreeBSD's posts each buffer again at once, and kicks when it has emptied the ring or done
    /// its budget.
    pub fn freebsd() -> Self {
        Self { refill_at: 1, kicks: Kicks { after: 1024, when_empty: true }, ..Self::default() }
    }

    /// Windows's does the same, but kicks after a quarter of its buffers.
    pub fn windows() -> Self {
        Self { refill_at: 1, kicks: Kicks { after: 65, when_empty: false }, ..Self::default() }
    }

    /// One like DPDK's, which never asks for an interrupt and refills after each burst.
    pub fn polling() -> Self {
        Self { features: MODERN - EVENT_IDX, refill_at: 32, polls: true, ..Self::default() }
    }

    pub(crate) fn header_len(&self) -> usize {
        if self.features & (VERSION_1 | MRG_RXBUF) == 0 { 10 } else { 12 }
    }

    pub(crate) fn is_indirect(&self) -> bool {
        self.features & INDIRECT_DESC != 0
    }

    pub(crate) fn wait(&self, queue: &Queue, timeout: Duration) -> bool {
        if self.polls { queue.spin(timeout) } else { queue.sleep(timeout) }
    }
}
