//! The queue that stands in for the qdisc: frames in, and the one whose turn it is out.

use std::time::{Duration, Instant};

use super::dissect::Classifier;
use super::fq_codel::{FqCodel, Losses};
use super::thinning::{Thinner, Thinning};

/// A queue that has been empty for this long is no longer worth its memory.
const LINGER: Duration = Duration::from_secs(1);

pub struct FairQueue {
    /// The bytes in front of each frame's Ethernet header.
    prefix: usize,
    classifier: Classifier,
    flows: FqCodel,
    thinner: Thinner,
    /// The frame that has had its turn, and waits only for the guest's buffers.
    front: Option<usize>,
    front_bytes: Vec<u8>,
    last_used: Instant,
}

impl FairQueue {
    pub fn new(prefix: usize, now: Instant) -> Self {
        Self {
            prefix,
            classifier: Classifier::default(),
            flows: FqCodel::new(prefix),
            thinner: Thinner::default(),
            front: None,
            front_bytes: Vec::new(),
            last_used: now,
        }
    }

    pub fn len(&self) -> usize {
        self.flows.len() + usize::from(self.front.is_some())
    }

    /// Whether `count` more frames of up to `len` bytes would push none out.
    pub fn has_room(&self, count: usize, len: usize) -> bool {
        self.flows.has_room(count, len)
    }

    /// Whether new frames may pass it by: it has none, and counts no flow.
    pub fn is_idle(&self) -> bool {
        self.len() == 0 && self.thinner.deadline().is_none()
    }

    pub fn push(&mut self, frame: &[u8], now: Instant) {
        if self.front_bytes.len() < frame.len() {
            self.front_bytes.resize(frame.len(), 0);
        }
        let ethernet = frame.get(self.prefix..).unwrap_or_default();
        let flow = self.classifier.flow(ethernet);
        self.thinner.arrived(flow);
        self.flows.enqueue(flow, frame, now);
        if self.flows.take_blame(flow) {
            self.thinner.accuse(flow, ethernet, &self.flows, now);
        }
    }

    /// The frame whose turn it is. It stays the same until `pop`. With `managed`, CoDel drops or
    /// marks the frames that have waited too long.
    pub fn front(&mut self, managed: bool, now: Instant) -> Option<&mut [u8]> {
        self.last_used = now;
        self.front = self
            .front
            .or_else(|| self.flows.dequeue(&mut self.front_bytes, managed.then_some(now)));
        self.front.map(|len| &mut self.front_bytes[..len])
    }

    pub fn pop(&mut self) {
        self.front = None;
    }

    /// Does what is due by now. Returns false if the queue should be dropped.
    pub fn tend(&mut self, now: Instant) -> bool {
        self.thinner.review(&mut self.flows, now);
        !self.is_idle() || now < self.last_used + LINGER
    }

    /// When `tend` has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        self.thinner.deadline().or((self.len() == 0).then(|| self.last_used + LINGER))
    }

    /// The flows that the kernel should thin.
    pub fn thinning(&self) -> &[Thinning] {
        self.thinner.rules()
    }

    /// The losses since the last call.
    pub fn take_losses(&mut self) -> Losses {
        self.flows.take_losses()
    }
}

#[cfg(test)]
mod tests {
    use etherparse::IpEcn;

    use super::*;
    use crate::flow::dissect::Signature;
    use crate::flow::ecn::tests::udp;

    /// A queue behind a kernel that thins as it is told to, on a clock that ticks in milliseconds.
    struct Simulation {
        queue: FairQueue,
        now: Instant,
        dice: fastrand::Rng,
    }

    impl Simulation {
        fn new() -> Self {
            let now = Instant::now();
            Self { queue: FairQueue::new(0, now), now, dice: fastrand::Rng::with_seed(1) }
        }

        /// Flow N offers `offered[N]` frames a tick. Returns the frames read, and those delivered.
        fn run(&mut self, ticks: u32, offered: &[u32], capacity: u32) -> (u32, u32) {
            let (mut read, mut delivered) = (0, 0);
            for _ in 0..ticks {
                self.now += Duration::from_millis(1);
                for (port, count) in (0..).zip(offered) {
                    let frame = udp(true, 1, port, IpEcn::ZERO, b"");
                    let (signature, mut rules) =
                        (Signature::of(&frame), self.queue.thinning().iter());
                    let rule = rules.find(|rule| rule.signature == signature);
                    let keep = rule.map_or(Thinning::ALL, |rule| rule.keep);
                    for _ in (0..*count).filter(|_| self.dice.u32(..Thinning::ALL) < keep) {
                        self.queue.push(&frame, self.now);
                        read += 1;
                    }
                }
                for _ in 0..capacity {
                    delivered += u32::from(self.queue.front(true, self.now).is_some());
                    self.queue.pop();
                }
                self.queue.tend(self.now);
            }
            (read, delivered)
        }
    }

    #[test]
    fn floods_are_thinned_to_little_more_than_the_guest_takes() {
        for offered in [&[500, 1][..], &[5000, 1], &[400, 300, 200, 1]] {
            let mut simulation = Simulation::new();
            simulation.run(300, offered, 50);
            let (read, delivered) = simulation.run(1000, offered, 50);
            assert!(delivered == 50_000 && read < 75_000, "{delivered} of {read}");
            assert_eq!(simulation.queue.thinning().len(), offered.len() - 1);
        }
    }

    #[test]
    fn thinning_ends_when_the_guest_keeps_up_and_then_the_queue_goes() {
        let mut simulation = Simulation::new();
        simulation.run(500, &[500], 1);
        assert_eq!(simulation.queue.thinning().len(), 1);
        simulation.run(300, &[500], 1000);
        assert_eq!(simulation.run(100, &[500], 1000), (50_000, 50_000));
        simulation.run(1000, &[], 0);
        assert!(!simulation.queue.tend(simulation.now));
    }

    #[test]
    fn a_burst_that_fits_is_not_thinned() {
        let mut simulation = Simulation::new();
        assert_eq!(simulation.run(100, &[100], 0), (10_000, 0));
        assert_eq!((simulation.queue.len(), simulation.queue.thinning()), (10_000, &[][..]));
    }
}
