//! Picks the flows that overflow the fair queue, and says how far the kernel should thin each.
//!
//! Reading a frame only to drop it costs as much as delivering it, and a reader that falls behind
//! lets the TAP's ring drop blindly. So a flood is cut, before that ring, to a little more than the
//! guest takes of it.

use std::time::{Duration, Instant};

use super::dissect::Signature;
use super::fq_codel::FqCodel;

const MAX_FLOODS: usize = 8;
/// The time between two reviews. Each may replace the kernel's filter.
const PERIOD: Duration = Duration::from_millis(20);
/// A flow that needs no more thinning is still counted for this long.
const MEMORY: Duration = Duration::from_secs(1);
/// However slow the guest is, this many frames may pass in a period.
const LEAST_FRAMES: u64 = 16;

/// A flow, of which the kernel should keep only a part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Thinning {
    pub signature: Signature,
    /// Out of [`Thinning::ALL`].
    pub keep: u32,
}

impl Thinning {
    pub const ALL: u32 = 1 << 16;
}

struct Flood {
    flow: u64,
    rule: Thinning,
    /// The frames that have come in this period, and all that had been served before it.
    arrived: u64,
    served: u64,
    /// The most that the guest has lately taken in a period.
    peak: u64,
    last_thinned: Instant,
}

impl Flood {
    fn review(&mut self, queue: &mut FqCodel, elapsed: Duration, now: Instant) {
        let per_period = |frames: u64| {
            let scaled = u128::from(frames) * PERIOD.as_micros() / elapsed.as_micros();
            u64::try_from(scaled).unwrap_or(frames)
        };
        let served = queue.served(self.flow);
        let taken = per_period(served - std::mem::replace(&mut self.served, served));
        self.peak = taken.max(self.peak * 7 / 8);
        let wanted = (self.peak * 6 / 5).max(LEAST_FRAMES);

        let (old, arrived) = (self.rule.keep, per_period(std::mem::take(&mut self.arrived)));
        let fitting = u32::try_from(u64::from(old) * wanted / arrived.max(1)).unwrap_or(u32::MAX);
        // Without a backlog, the guest has not shown how much it can take.
        let least = if queue.backlog(self.flow) == 0 { 2 * old } else { 1 };
        let new = fitting.clamp(least, 4 * old).min(Thinning::ALL);
        if new == Thinning::ALL || new.abs_diff(old) > old.min(new) / 5 {
            self.rule.keep = new;
        }
        if self.rule.keep < Thinning::ALL {
            self.last_thinned = now;
            queue.trim(self.flow, 2 * wanted);
        }
    }
}

#[derive(Default)]
pub struct Thinner {
    floods: Vec<Flood>,
    /// While there are floods, the start of this period.
    reviewed: Option<Instant>,
    rules: Vec<Thinning>,
}

impl Thinner {
    pub fn arrived(&mut self, flow: u64) {
        self.floods.iter_mut().for_each(|flood| flood.arrived += u64::from(flood.flow == flow));
    }

    /// The flow of `frame` has filled the queue.
    pub fn accuse(&mut self, flow: u64, frame: &[u8], queue: &FqCodel, now: Instant) {
        if self.floods.len() < MAX_FLOODS && self.floods.iter().all(|flood| flood.flow != flow) {
            self.reviewed.get_or_insert(now);
            self.floods.push(Flood {
                flow,
                rule: Thinning { signature: Signature::of(frame), keep: Thinning::ALL },
                arrived: 0,
                served: queue.served(flow),
                peak: 0,
                last_thinned: now,
            });
        }
    }

    /// When the next review is due, if any flow is being counted.
    pub fn deadline(&self) -> Option<Instant> {
        Some(self.reviewed? + PERIOD)
    }

    pub fn review(&mut self, queue: &mut FqCodel, now: Instant) {
        let Some(start) = self.reviewed.filter(|start| now >= *start + PERIOD) else { return };
        self.floods.iter_mut().for_each(|flood| flood.review(queue, now - start, now));
        self.floods.retain(|flood| now < flood.last_thinned + MEMORY);
        self.reviewed = (!self.floods.is_empty()).then_some(now);
        let rules = self.floods.iter().map(|flood| &flood.rule);
        self.rules = rules.filter(|rule| rule.keep < Thinning::ALL).cloned().collect();
    }

    pub fn rules(&self) -> &[Thinning] {
        &self.rules
    }
}
