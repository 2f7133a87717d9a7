//! The fair queue as `worker::rx` uses it: frames go in, and the one whose turn it is comes out.
//!
//! It adds to `fq_codel` the classification of frames, a place for the frame that waits for the
//! guest's buffers, and the counts by flow that early drop needs.

use std::time::Instant;

use super::fq_codel::{FqCodel, Losses};
use crate::packet::{Classifier, Signature};

/// The frames of one flow that have come and have had their turn, and those that wait now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FlowLoad {
    pub arrived: u64,
    pub served: u64,
    pub backlog: u64,
}

/// Only so many flows are counted, since each frame is compared with each of them.
pub type FlowLoads = [FlowLoad; 8];

struct Counted {
    flow: u64,
    arrived: u64,
    served_before: u64,
}

pub struct FairQueue {
    /// The bytes in front of each frame's Ethernet header.
    prefix: usize,
    classifier: Classifier,
    flows: FqCodel,
    counted: Vec<Counted>,
    overflowed: Option<Signature>,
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
            counted: Vec::new(),
            overflowed: None,
            front: None,
            front_bytes: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.flows.len() + usize::from(self.front.is_some())
    }

    /// The lengths of the frames behind the front one, in no order.
    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.flows.lens()
    }

    /// Whether `count` more frames of up to `len` bytes would push none out.
    pub fn has_room(&self, count: usize, len: usize) -> bool {
        self.flows.has_room(count, len)
    }

    /// Whether new frames may pass it by: it has none, and counts no flow.
    pub fn is_idle(&self) -> bool {
        self.len() == 0 && self.counted.is_empty()
    }

    pub fn push(&mut self, frame: &[u8], now: Instant) {
        if self.front_bytes.len() < frame.len() {
            self.front_bytes.resize(frame.len(), 0);
        }
        let ethernet = frame.get(self.prefix..).unwrap_or_default();
        let flow = self.classifier.flow(ethernet);
        let counted = self.counted.iter_mut().find(|counted| counted.flow == flow);
        self.flows.enqueue(flow, frame, now);
        match (self.flows.take_overflowed(flow), counted) {
            (_, Some(counted)) => counted.arrived += 1,
            (true, None) => self.overflowed = Some(Signature::of(ethernet)),
            (false, None) => {}
        }
    }

    /// The frame whose turn it is. It stays the same until `pop`. With `managed`, CoDel drops or
    /// marks the frames that have waited too long.
    pub fn front(&mut self, managed: bool, now: Instant) -> Option<&mut [u8]> {
        self.front = self
            .front
            .or_else(|| self.flows.dequeue(&mut self.front_bytes, managed.then_some(now)));
        self.front.map(|len| &mut self.front_bytes[..len])
    }

    /// When that frame came.
    pub fn front_arrival(&self) -> Option<Instant> {
        self.front.and(self.flows.last_arrival)
    }

    pub fn pop(&mut self) {
        self.front = None;
    }

    /// Counts these flows from now on, and trims each to its limit. Returns their load since the
    /// last call.
    pub fn count<'s>(&mut self, flows: impl Iterator<Item = (&'s Signature, u64)>) -> FlowLoads {
        let (mut loads, before) = (FlowLoads::default(), self.counted.len());
        for (load, (signature, limit)) in loads.iter_mut().zip(flows) {
            let flow = self.classifier.flow_of(signature);
            self.flows.trim(flow, limit);
            let served = self.flows.served(flow);
            if let Some(old) = self.counted[..before].iter().find(|old| old.flow == flow) {
                (load.arrived, load.served) = (old.arrived, served - old.served_before);
            }
            load.backlog = self.flows.backlog(flow);
            self.counted.push(Counted { flow, arrived: 0, served_before: served });
        }
        self.counted.drain(..before);
        loads
    }

    /// A flow that is not counted, and has paid for an overflow since the last call.
    pub fn take_overflowed(&mut self) -> Option<Signature> {
        self.overflowed.take()
    }

    /// The losses since the last call.
    pub fn take_losses(&mut self) -> Losses {
        self.flows.take_losses()
    }
}
