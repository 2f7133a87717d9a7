//! The queue that stands in for the qdisc: frames in, and the one whose turn it is out.

use std::time::Instant;

use super::classify::Classifier;
use super::fq_codel::{FqCodel, Losses};

pub struct FairQueue {
    /// The bytes in front of each frame's Ethernet header.
    prefix: usize,
    classifier: Classifier,
    flows: FqCodel,
    /// The frame that has had its turn, and waits only for the guest's buffers.
    front: Option<usize>,
    front_bytes: Vec<u8>,
}

impl FairQueue {
    pub fn new(prefix: usize) -> Self {
        Self {
            prefix,
            classifier: Classifier::default(),
            flows: FqCodel::new(prefix),
            front: None,
            front_bytes: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.flows.len() + usize::from(self.front.is_some())
    }

    pub fn push(&mut self, frame: &[u8], now: Instant) {
        if self.front_bytes.len() < frame.len() {
            self.front_bytes.resize(frame.len(), 0);
        }
        let flow = self.classifier.flow(frame.get(self.prefix..).unwrap_or_default());
        self.flows.enqueue(flow, frame, now);
    }

    /// The frame whose turn it is. It stays the same until `pop`.
    pub fn front(&mut self, now: Instant) -> Option<&mut [u8]> {
        self.front = self.front.or_else(|| self.flows.dequeue(&mut self.front_bytes, now));
        self.front.map(|len| &mut self.front_bytes[..len])
    }

    pub fn pop(&mut self) {
        self.front = None;
    }

    /// The losses since the last call.
    pub fn take_losses(&mut self) -> Losses {
        self.flows.take_losses()
    }
}
