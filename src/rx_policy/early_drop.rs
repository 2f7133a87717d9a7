//! Says how much of each flow that overflows the fair queue the kernel should drop early.
//!
//! Reading a frame only to drop it costs as much as delivering it, and a reader that falls behind
//! lets the TAP's ring drop blindly. So a flood is reduced, before that ring, to a little more than
//! the guest takes of it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::bounds;
use super::hold_down::HOLD_DOWN;
use crate::aqm::{FlowLoad, FlowLoads};
use crate::packet::{Sampling, Signature};

/// The time between two reviews. Each may replace the kernel's filter.
const PERIOD: Duration = Duration::from_millis(20);
/// However slow the guest is, this many frames may pass in a period: enough to measure a rate.
const LEAST_FRAMES: u64 = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Flood {
    pub sampling: Sampling,
    /// In this period.
    load: FlowLoad,
    /// What the guest took of it in the last period.
    served: u64,
    /// For how much longer it is counted if none of it is dropped.
    hold_down: Duration,
}

impl Flood {
    /// Its flow, and the most of its frames that should stay in the fair queue.
    pub fn watch(&self) -> (&Signature, u64) {
        (&self.sampling.signature, if self.sampling.drops() { 2 * self.wanted() } else { u64::MAX })
    }

    fn wanted(&self) -> u64 {
        (self.served * 6 / 5).max(LEAST_FRAMES)
    }

    fn review(&mut self, elapsed: Duration) {
        let per_period = |frames: u64| {
            let scaled = u128::from(frames) * PERIOD.as_micros() / elapsed.as_micros();
            u64::try_from(scaled).unwrap_or(frames)
        };
        let FlowLoad { arrived, served, backlog } = self.load;
        self.load = FlowLoad { backlog, ..FlowLoad::default() };
        self.served = per_period(served);

        let old = self.sampling.keep;
        let fitting = u64::from(old) * self.wanted() / per_period(arrived).max(1);
        // Without a backlog, the guest has not shown how much it can take.
        let least = if backlog == 0 { 2 * old } else { 1 };
        self.sampling.keep =
            u32::try_from(fitting).unwrap_or(u32::MAX).clamp(least, 4 * old).min(Sampling::ALL);
        self.hold_down =
            if self.sampling.drops() { HOLD_DOWN } else { self.hold_down.saturating_sub(elapsed) };
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Floods {
    list: Vec<Flood>,
    since_review: Duration,
}

impl Floods {
    pub fn is_plausible(&self) -> bool {
        let is_plausible = |Flood { sampling, load, served, .. }: &Flood| {
            (1..=Sampling::ALL).contains(&sampling.keep)
                && bounds::counts([load.arrived, load.served, *served])
        };
        self.list.len() <= FlowLoads::default().len()
            && self.list.iter().all(is_plausible)
            && bounds::times([self.since_review])
    }

    pub fn list(&self) -> &[Flood] {
        &self.list
    }

    pub fn complete(&mut self, loads: &FlowLoads, overflowed: Option<Signature>) {
        for (Flood { load, .. }, new) in self.list.iter_mut().zip(loads) {
            let (arrived, served) = (load.arrived + new.arrived, load.served + new.served);
            *load = FlowLoad { arrived, served, backlog: new.backlog };
        }
        if let Some(signature) = overflowed.filter(|_| self.list.len() < loads.len())
            && self.list.iter().all(|flood| flood.sampling.signature != signature)
        {
            let (sampling, load) =
                (Sampling { signature, keep: Sampling::ALL }, FlowLoad::default());
            self.list.push(Flood { sampling, load, served: 0, hold_down: HOLD_DOWN });
        }
    }

    pub fn advance(&mut self, elapsed: Duration) {
        self.since_review += if self.list.is_empty() { Duration::ZERO } else { elapsed };
        if self.since_review >= PERIOD {
            let elapsed = std::mem::take(&mut self.since_review);
            self.list.iter_mut().for_each(|flood| flood.review(elapsed));
            self.list.retain(|flood| !flood.hold_down.is_zero());
        }
    }

    /// The time until the next review.
    pub fn next(&self) -> Option<Duration> {
        (!self.list.is_empty()).then(|| PERIOD.saturating_sub(self.since_review))
    }
}
