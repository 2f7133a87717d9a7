//! The stops and wakes of intake and delivery, one by one.

use super::script::{Batch, Script, Sleep, delivered, starved};
use super::*;
use crate::rate_limit::{Rate, Unit};
use crate::rx_policy::intake::READ_DELAY;
use crate::rx_policy::timers::HOLD_DOWN;
use crate::stats::StopReason;

fn fair(limit: LimitMode) -> Rules {
    Rules { backlog: Backlog::FairQueue, ..rules(8, limit) }
}

#[test]
fn an_idle_policy_waits_for_the_tap_alone() {
    let mut script = Script::flooded(rules(8, LimitMode::Auto));
    script.batch(Batch { tap_empty: true, ..delivered(1) });
    assert_eq!(script.after(NOW), Err(Sleep { tap: true, ..Sleep::default() }));
}

#[test]
fn intake_wakes_after_half_its_places_are_free() {
    let mut script = Script::flooded(rules(8, LimitMode::Off));
    let stopped = Err(Sleep { kick_after: Some(1), ..Sleep::default() });
    for (batch, reads) in
        [(starved(0, 8), stopped), (starved(3, 5), stopped), (starved(1, 4), Ok(4))]
    {
        script.batch(batch);
        assert_eq!(script.after(NOW).map(|budget| budget.reads), reads);
    }
}

#[test]
fn delivery_wakes_after_a_quarter_of_the_limit_is_taken() {
    let mut script = Script::flooded(rules(64, fixed(16)));
    script.batch(delivered(16));
    let take = |frames| {
        let next = script.post(frames).after(NOW);
        next.map(|budget| (budget.reads, budget.frames)).map_err(|sleep| sleep.kick_after.unwrap())
    };
    assert_eq!([0, 3, 1].map(take), [Err(4), Err(1), Ok((4, 4))]);
}

#[test]
fn the_fair_queue_never_stops_intake() {
    let mut script = Script::flooded(fair(fixed(1)));
    script.batch(Batch { waiting: 5000, ..delivered(1) });
    let budget = script.after(NOW).unwrap();
    assert_eq!((budget.reads, budget.frames, budget.surplus), (8, 0, Surplus::Queue));
}

#[test]
fn reads_are_deferred_only_while_a_backlog_grows() {
    let mut script = Script::flooded(fair(LimitMode::Off));
    script.batch(Batch { read: 1, tap_empty: true, ..starved(0, 100) });
    let sleep = script.after(NOW).unwrap_err();
    assert_eq!((sleep.tap, sleep.timeout), (false, Some(READ_DELAY)));
    assert!(script.after(READ_DELAY).unwrap().reads > 0);
    script.batch(Batch { tap_empty: true, ..starved(0, 100) });
    let sleep = script.after(NOW).unwrap_err();
    assert_eq!((sleep.tap, sleep.timeout), (true, None));
}

#[test]
fn deferred_reads_come_before_the_next_delivery() {
    let mut script = Script::flooded(fair(LimitMode::Off));
    script.batch(Batch { read: 1, tap_empty: true, ..starved(0, 100) });
    script.after(NOW).unwrap_err();
    assert!(script.post(1).after(NOW).unwrap().reads > 0);
}

#[test]
fn the_limit_grows_for_a_fast_guest_that_is_never_quite_starved() {
    let mut script = Script::flooded(rules(64, LimitMode::Auto));
    script.batch(delivered(64));
    for _ in 0..1000 {
        let _ = script.after(NOW);
        let _ = script.post(33).after(MS / 30);
        script.batch(delivered(33));
    }
    assert!(script.policy.gauges().limit > Some(256));
}

#[test]
fn a_fixed_limit_that_has_grown_returns_once_the_guest_has_caught_up() {
    let mut script = Script::flooded(rules(64, fixed(8)));
    script.batch(delivered(8));
    script.first_budget().unwrap();
    assert_eq!(script.policy.gauges().limit, Some(12));
    script.view.caught_up = true;
    script.after(NOW).unwrap();
    assert_eq!(script.policy.gauges().limit, Some(8));
}

#[test]
fn polls_that_find_nothing_get_rarer() {
    let mut script = Script::flooded(rules(8, LimitMode::Off));
    script.batch(Batch { shortage: Some(Shortage::TooFew(OversizeRule::Keep)), ..starved(0, 8) });
    let timeouts = [NOW, MS, 39 * MS].map(|time| script.after(time).unwrap_err().timeout.unwrap());
    assert_eq!(timeouts, [MS / 10, MS / 4, 10 * MS]);
}

#[test]
fn a_limit_on_the_rate_stops_intake_until_its_time() {
    let mut script = Script::flooded(rules(8, LimitMode::Off));
    script.quota = Err(script.now + SECOND);
    assert_eq!(script.after(NOW), Err(Sleep { timeout: Some(SECOND), ..Sleep::default() }));
    let Gauges { stop, intake_stopped, .. } = script.policy.gauges();
    assert_eq!((stop, intake_stopped), (Some(StopReason::RateLimit), true));

    script.quota = Ok(Traffic { frames: 3, bytes: 1000, segments: 3 });
    let budget = script.after(SECOND).unwrap();
    assert_eq!((budget.reads, budget.frames, budget.quota.bytes), (3, 3, 1000));
}

#[test]
fn no_more_is_read_than_the_rate_lets_through() {
    let mut script = Script::flooded(rules(64, LimitMode::Off));
    (0..64).for_each(|_| script.batch(Batch { read: 1, len: 1500, ..Batch::default() }));
    script.quota = Ok(Traffic { bytes: 4500, ..Traffic::UNLIMITED });
    assert_eq!(script.after(NOW).unwrap().reads, 3);
}

#[test]
fn large_frames_stay_in_the_tap_until_they_can_go_straight_to_the_guest() {
    let mut script = Script::flooded(rules(64, LimitMode::Off));
    (0..8).for_each(|_| script.batch(Batch { read: 1, len: 65_000, ..Batch::default() }));
    let budget = script.after(NOW).unwrap();
    assert_eq!((budget.direct, budget.reads), (64, 1));
    script.batch(starved(5, 1));
    assert!(script.after(NOW).is_err() && script.policy.gauges().intake_stopped);
}

#[test]
fn a_lone_frame_is_followed_by_a_short_batch() {
    let mut script = Script::flooded(rules(64, LimitMode::Off));
    script.batch(Batch { read: 1, tap_empty: true, ..delivered(1) });
    script.policy.on_tap_readable();
    assert_eq!(script.after(NOW).unwrap().reads, 1);
}

#[test]
fn lone_frames_are_rarely_followed_by_a_read_in_vain() {
    let mut script = Script::flooded(rules(64, LimitMode::Off));
    script.batch(Batch { tap_empty: true, ..Batch::default() });
    let reads_again = |script: &mut Script| {
        script.policy.on_tap_readable();
        assert_eq!(script.after(MS).unwrap().reads, 1);
        script.batch(Batch { read: 1, ..delivered(1) });
        let again = script.after(NOW).is_ok();
        if again {
            script.batch(Batch { tap_empty: true, ..Batch::default() });
        }
        again
    };
    let checked = (0..40).filter(|_| reads_again(&mut script));
    assert_eq!(Vec::from_iter(checked), [0, 16, 32]);
    script.policy.on_resumed();
    assert!(reads_again(&mut script));
}

#[test]
fn the_fair_queue_has_the_backlog_only_while_the_rate_is_its_cause() {
    let mut script = Script::flooded(Rules { queue_at_rate: true, ..rules(8, LimitMode::Off) });
    let (free, limited) = (Ok(Traffic::UNLIMITED), Err(Time::START + MS));
    let history = [(NOW, free), (NOW, limited), (HOLD_DOWN / 2, free), (HOLD_DOWN / 2, free)];
    let surpluses = history.map(|(time, quota)| {
        script.quota = quota;
        script.after(time).unwrap().surplus
    });
    assert_eq!(surpluses, [Surplus::Hold, Surplus::Queue, Surplus::Queue, Surplus::Hold]);
}

#[test]
fn the_limit_does_not_grow_for_a_guest_whose_rate_is_unknown() {
    let mut script = Script::flooded(rules(64, LimitMode::Auto));
    script.quota = Err(Time::START + SECOND);
    script.batch(delivered(64));
    for _ in 0..15 {
        let _ = script.after(MS);
        script.post(1);
    }
    assert!(script.policy.gauges().limit.unwrap() <= 64);
}

#[test]
fn the_kernel_segments_all_under_a_low_rate_of_bits() {
    let gso = |(unit, per_second): (Unit, u64)| {
        let rate = Rate { unit, per_second: per_second.try_into().unwrap(), burst: MS };
        Policy::new(rules(8, LimitMode::Off)).gso(rate.bits_per_second())
    };
    let rates = [
        (Unit::Bits, 100_000_000),
        (Unit::Bits, 1_000_000_000),
        (Unit::Frames, 1000),
        (Unit::Segments, 1000),
    ];
    assert_eq!(rates.map(gso), [Gso::None, Gso::All, Gso::All, Gso::None]);
}

/// Each millisecond the guest takes `frames`, which came as frames of so many `segments`.
fn gso_after(script: &mut Script, millis: u32, frames: usize, segments: usize) -> Gso {
    for _ in 0..millis {
        script.batch(Batch { read: 1, added: segments - 1, ..starved(frames, 8) });
        let _ = script.after(NOW);
        let _ = script.post(frames).after(MS);
    }
    script.policy.gso(None)
}

#[test]
fn the_kernel_segments_for_as_long_as_a_slow_guest_has_a_standing_backlog() {
    let fresh = || Script::flooded(rules(8, LimitMode::Off));
    for (millis, frames, segments) in [(15, 50, 44), (50, 1000, 44), (50, 50, 1)] {
        assert_eq!(gso_after(&mut fresh(), millis, frames, segments), Gso::All);
    }
    let script = &mut fresh();
    let phases = [(50, 50, 44), (5000, 50, 1), (900, 1000, 1), (200, 1000, 1)];
    let gso = phases.map(|(millis, frames, segments)| gso_after(script, millis, frames, segments));
    assert_eq!(gso, [Gso::Accepted, Gso::Accepted, Gso::Accepted, Gso::All]);
}

#[test]
fn the_kernel_segments_tso_frames_only_for_a_guest_that_is_slow_for_long() {
    // The guest takes one frame of `len` bytes in each `time`.
    let gso_after = |script: &mut Script, (frames, len, time)| {
        for _ in 0..frames {
            script.batch(Batch { read: 1, len, ..starved(1, 1) });
            let _ = script.after(NOW);
            let _ = script.post(1).after(time);
        }
        script.policy.gso(None)
    };
    let fresh = || Script::flooded(rules(8, LimitMode::Off));
    for load in [(2000, 64_000, MS / 2), (50, 64_000, 5 * MS), (2000, 1514, MS)] {
        assert_eq!(gso_after(&mut fresh(), load), Gso::All, "{load:?}");
    }
    let script = &mut fresh();
    let phases = [(100, 64_000, 5 * MS), (20_000, 1514, MS / 8), (60_000, 1514, MS / 50)];
    assert_eq!(phases.map(|load| gso_after(script, load)), [Gso::None, Gso::None, Gso::All]);
}

#[test]
fn an_oversize_frame_is_given_up_only_if_no_buffer_will_come() {
    enum Driver {
        Busy,
        CaughtUp,
        Replenished,
    }
    let too_few = Shortage::TooFew(OversizeRule::Keep);
    for (event_idx, driver, shortage, expected) in [
        (false, Driver::Replenished, too_few, Some((OversizeRule::Drop, 100 * MS))),
        (true, Driver::CaughtUp, too_few, Some((OversizeRule::Drop, 100 * MS))),
        (false, Driver::Replenished, Shortage::NoBuffer, None),
        // It would show that it has caught up, so it is busy or paused.
        (true, Driver::Busy, too_few, None),
        (false, Driver::Busy, too_few, Some((OversizeRule::DropIfInTheWay, 1500 * MS))),
    ] {
        let mut script = Script::flooded(rules(8, LimitMode::Off));
        script.start_ring(event_idx, matches!(driver, Driver::Replenished));
        script.view.caught_up = matches!(driver, Driver::CaughtUp);
        script.batch(Batch { shortage: Some(shortage), ..starved(0, 8) });
        assert_eq!(script.first_budget().map(|(budget, slept)| (budget.oversize, slept)), expected);
    }
}
