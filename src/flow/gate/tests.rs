//! The gate's rules, one by one.

use std::num::{NonZeroU8, NonZeroU16};
use std::time::Duration;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

pub fn rules(batch: u8, limit: LimitMode) -> Rules {
    Rules { batch: NonZeroU8::new(batch).unwrap(), limit, fair_queue: false, stall_timeout: None }
}

pub fn fixed(frames: u16) -> LimitMode {
    LimitMode::Fixed(NonZeroU16::new(frames).unwrap())
}

/// A gate with a ring, and a TAP that has frames.
fn flooded(rules: Rules, now: Instant) -> Gate {
    let mut gate = Gate::new(rules, now);
    gate.ring_started(256, now);
    gate.tap_became_readable();
    gate
}

/// A batch after which `waiting` frames lack buffers.
fn starved(delivered: usize, waiting: usize) -> Batch {
    Batch { delivered, waiting, shortage: Some(Shortage::NoBuffer), ..Batch::default() }
}

const REFILL: Progress =
    Progress { taken: 0, refilled: true, caught_up: false, replenished: false };

#[test]
fn an_idle_gate_waits_for_the_tap_alone() {
    let now = Instant::now();
    let mut gate = flooded(rules(8, LimitMode::Auto), now);
    gate.after_batch(Batch { drained: true, delivered: 1, ..Batch::default() }, now);
    assert_eq!(gate.grant(now), Err(Wait { tap: true, kick: None, deadline: None }));
}

#[test]
fn intake_wakes_after_half_its_places_are_free() {
    let now = Instant::now();
    let mut gate = flooded(rules(8, LimitMode::Off), now);
    gate.after_batch(starved(0, 8), now);
    let stopped = Err(Wait { tap: false, kick: Some(Kick::NextBuffer), deadline: None });
    assert_eq!(gate.grant(now), stopped);
    gate.after_batch(starved(3, 5), now);
    assert_eq!(gate.grant(now), stopped);
    gate.after_batch(starved(1, 4), now);
    assert_eq!(gate.grant(now).unwrap().intake, 4);
}

#[test]
fn delivery_wakes_after_a_quarter_of_the_limit_is_taken() {
    let now = Instant::now();
    let mut gate = flooded(rules(64, fixed(16)), now);
    gate.after_batch(Batch { delivered: 16, ..Batch::default() }, now);
    assert_eq!(gate.grant(now).unwrap_err().kick, Some(Kick::Taken(4)));
    gate.after_progress(Progress { taken: 3, ..REFILL }, now);
    assert_eq!(gate.grant(now).unwrap_err().kick, Some(Kick::Taken(1)));
    gate.after_progress(Progress { taken: 1, ..REFILL }, now);
    assert_eq!(gate.grant(now).map(|grant| (grant.intake, grant.delivery)), Ok((4, 4)));
}

#[test]
fn the_fair_queue_never_stops_intake() {
    let now = Instant::now();
    let mut gate = flooded(Rules { fair_queue: true, ..rules(8, fixed(1)) }, now);
    gate.after_batch(Batch { delivered: 1, waiting: 5000, ..Batch::default() }, now);
    let grant = gate.grant(now).unwrap();
    assert_eq!((grant.intake, grant.delivery, grant.surplus), (8, 0, Surplus::Queue));
}

#[test]
fn a_guest_that_takes_nothing_stalls_until_it_posts_a_buffer() {
    let start = Instant::now();
    let timed = Rules { stall_timeout: Some(2 * SECOND), ..rules(8, LimitMode::Off) };
    let mut gate = flooded(timed, start);
    gate.after_batch(starved(0, 8), start);
    assert_eq!(gate.grant(start).unwrap_err().deadline, Some(start + 2 * SECOND));
    let now = start + 2 * SECOND;
    assert_eq!(gate.grant(now).unwrap().surplus, Surplus::Discard);
    gate.after_batch(Batch { drained: true, ..Batch::default() }, now);
    assert_eq!(
        gate.grant(now),
        Err(Wait { tap: true, kick: Some(Kick::NextBuffer), deadline: None })
    );
    gate.after_progress(REFILL, now);
    assert_eq!(gate.health(), Health::Well);
}

#[test]
fn without_a_timeout_frames_wait_for_ever() {
    let start = Instant::now();
    let mut gate = flooded(rules(8, LimitMode::Off), start);
    gate.after_batch(starved(0, 8), start);
    assert_eq!(gate.grant(start + 1_000_000 * SECOND).unwrap_err().deadline, None);
}
