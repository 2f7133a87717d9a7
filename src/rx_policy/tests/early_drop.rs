//! Early drop, with the real fair queue behind a simulated kernel.

use std::time::Instant;

use etherparse::IpEcn;

use super::*;
use crate::aqm::FairQueue;
use crate::packet::{Sampling, Signature, udp};
use crate::rx_policy::early_drop::Floods;
use crate::rx_policy::timers::TimerTable;

/// Its clock ticks in milliseconds.
struct Simulation {
    queue: FairQueue,
    floods: Floods,
    timers: TimerTable,
    /// The same time, for the queue and for the policy.
    now: Instant,
    time: Time,
    dice: fastrand::Rng,
}

impl Simulation {
    fn new() -> Self {
        let (queue, floods) = (FairQueue::new(0), Floods::default());
        Self {
            queue,
            floods,
            timers: TimerTable::default(),
            now: Instant::now(),
            time: Time::START,
            dice: fastrand::Rng::with_seed(1),
        }
    }

    fn dropping(&self) -> usize {
        self.floods.list().iter().filter(|flood| flood.sampling.drops()).count()
    }

    /// Flow N offers `offered[N]` frames a tick. Returns the frames read, and those delivered.
    fn run(&mut self, ticks: u32, offered: &[u32], capacity: u32) -> (u32, u32) {
        let (mut read, mut delivered) = (0, 0);
        for _ in 0..ticks {
            self.now += MS;
            self.time = self.time + MS;
            if self.timers.pop_expired(self.time).is_some() {
                self.floods.review(self.time, &mut self.timers);
            }
            for (port, count) in (0..).zip(offered) {
                let frame = udp(true, 1, port, IpEcn::ZERO, b"");
                let mut flows = self.floods.list().iter().map(|flood| &flood.sampling);
                let flow = flows.find(|flow| flow.signature == Signature::of(&frame));
                let keep = flow.map_or(Sampling::ALL, |flow| flow.keep);
                for _ in (0..*count).filter(|_| self.dice.u32(..Sampling::ALL) < keep) {
                    self.queue.push(&frame, self.now);
                    read += 1;
                }
            }
            for _ in 0..capacity {
                delivered += u32::from(self.queue.front(true, self.now).is_some());
                self.queue.pop();
            }
            let loads = self.queue.count(self.floods.list().iter().map(Flood::watch));
            let overflowed = self.queue.take_overflowed();
            let report = WaitingReport { floods: loads, overflowed, ..WaitingReport::default() };
            self.floods.on_report(self.time, &report, &mut self.timers);
        }
        (read, delivered)
    }
}

#[test]
fn floods_are_cut_to_little_more_than_the_guest_takes() {
    for offered in [&[500, 1][..], &[5000, 1], &[400, 300, 200, 1]] {
        let mut simulation = Simulation::new();
        simulation.run(300, offered, 50);
        let (read, delivered) = simulation.run(1000, offered, 50);
        assert!(delivered == 50_000 && read < 75_000, "{delivered} of {read}");
        assert_eq!(simulation.dropping(), offered.len() - 1);
        assert!(simulation.queue.len() < 3000, "{}", simulation.queue.len());
    }
}

#[test]
fn it_ends_when_the_guest_keeps_up() {
    let mut simulation = Simulation::new();
    simulation.run(500, &[500], 1);
    assert_eq!(simulation.dropping(), 1);
    simulation.run(300, &[500], 1000);
    assert_eq!(simulation.run(100, &[500], 1000), (50_000, 50_000));
    simulation.run(1000, &[], 0);
    assert!(simulation.queue.is_idle() && simulation.timers.next_wake_up().is_none());
}

#[test]
fn a_burst_that_fits_is_left_alone() {
    let mut simulation = Simulation::new();
    assert_eq!(simulation.run(100, &[100], 0), (10_000, 0));
    assert_eq!((simulation.queue.len(), simulation.dropping()), (10_000, 0));
}
