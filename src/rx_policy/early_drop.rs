//! Says how much of each flow that overflows the fair queue the kernel should drop early.
//!
//! Reading a frame only to drop it costs as much as delivering it, and a reader that falls behind
//! lets the TAP's ring drop blindly. So a flood is reduced, before that ring, to a little more than
//! the guest takes of it.

use std::time::Duration;

use super::timers::{HOLD_DOWN, Time, Timer, TimerTable};
use super::types::WaitingReport;
use crate::aqm::{FlowLoad, FlowLoads};
use crate::packet::{Sampling, Signature};

/// The time between two reviews. Each may replace the kernel's filter.
const PERIOD: Duration = Duration::from_millis(20);
/// However slow the guest is, this many frames may pass in a period: enough to measure a rate.
const LEAST_FRAMES: u64 = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Flood {
    pub sampling: Sampling,
    /// In this period.
    load: FlowLoad,
    /// What the guest took of it in the last period.
    pub(super) served: u64,
    /// When it was found, or last had frames dropped. It is watched for [`HOLD_DOWN`] after that.
    active_at: Time,
}

impl Flood {
    pub(super) fn new(now: Time, sampling: Sampling, served: u64) -> Self {
        Self { sampling, load: FlowLoad::default(), served, active_at: now }
    }

    /// Its flow, and the most of its frames that should stay in the fair queue.
    pub fn watch(&self) -> (&Signature, u64) {
        (&self.sampling.signature, if self.sampling.drops() { 2 * self.wanted() } else { u64::MAX })
    }

    fn wanted(&self) -> u64 {
        (self.served * 6 / 5).max(LEAST_FRAMES)
    }

    fn review(&mut self, now: Time, elapsed: Duration) {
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
        if self.sampling.drops() {
            self.active_at = now;
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Floods {
    list: Vec<Flood>,
    period_start: Time,
}

impl Floods {
    pub fn list(&self) -> &[Flood] {
        &self.list
    }

    /// Watches one more flow, if it is new and the fair queue can count it.
    pub fn add(&mut self, now: Time, flood: Flood, timers: &mut TimerTable) {
        let signature = &flood.sampling.signature;
        let is_known = self.list.iter().any(|known| known.sampling.signature == *signature);
        if is_known || self.list.len() == FlowLoads::default().len() {
            return;
        }
        if self.list.is_empty() {
            self.begin_period(now, timers);
        }
        self.list.push(flood);
    }

    pub fn on_report(&mut self, now: Time, report: &WaitingReport, timers: &mut TimerTable) {
        for (flood, new) in self.list.iter_mut().zip(&report.floods) {
            flood.load.arrived += new.arrived;
            flood.load.served += new.served;
            flood.load.backlog = new.backlog;
        }
        if let Some(signature) = report.overflowed.clone() {
            self.add(now, Flood::new(now, Sampling { signature, keep: Sampling::ALL }, 0), timers);
        }
    }

    /// [`Timer::FloodReview`] has expired.
    pub fn review(&mut self, now: Time, timers: &mut TimerTable) {
        for flood in &mut self.list {
            flood.review(now, now - self.period_start);
        }
        self.list.retain(|flood| now - flood.active_at < HOLD_DOWN);
        if !self.list.is_empty() {
            self.begin_period(now, timers);
        }
    }

    fn begin_period(&mut self, now: Time, timers: &mut TimerTable) {
        self.period_start = now;
        timers.set(Timer::FloodReview, now + PERIOD);
    }
}
