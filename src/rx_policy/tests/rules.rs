//! The policy's rules, one by one.

use super::*;
use crate::rate_limit::{Rate, Unit};

const NOW: Duration = Duration::ZERO;
const QUIET: Progress =
    Progress { consumed: 0, refilled: false, caught_up: false, replenished: false };
const REFILL: Progress = Progress { refilled: true, ..QUIET };

/// A policy with a ring, and a TAP that has frames.
fn flooded(rules: Rules) -> Policy {
    let mut policy = Policy::new(rules);
    policy.set_ring(RingState::Running { size: 256, event_idx: true });
    policy.decide(Observation { tap_readable: true, ..after(NOW, QUIET) });
    // Its batches have grown to their full size.
    (0..8).for_each(|_| policy.complete(BatchOutcome { read: 1, ..BatchOutcome::default() }));
    policy
}

fn timed(timeout: Duration) -> Rules {
    Rules { stall_timeout: Some(timeout), ..rules(8, LimitMode::Off) }
}

/// A batch after which `waiting` frames lack buffers.
fn starved(delivered: usize, waiting: usize) -> BatchOutcome {
    BatchOutcome {
        delivered,
        waiting,
        shortage: Some(Shortage::NoBuffer),
        ..BatchOutcome::default()
    }
}

fn next(policy: &mut Policy, seen: Observation) -> Result<Budget, Wait> {
    let decision = policy.decide(seen);
    decision.budget.ok_or(decision.wait)
}

fn at_once(policy: &mut Policy) -> Result<Budget, Wait> {
    next(policy, after(NOW, QUIET))
}

#[test]
fn an_idle_policy_waits_for_the_tap_alone() {
    let mut policy = flooded(rules(8, LimitMode::Auto));
    policy.complete(BatchOutcome { tap_empty: true, delivered: 1, ..BatchOutcome::default() });
    assert_eq!(at_once(&mut policy), Err(Wait { tap: true, kick: None, timeout: None }));
}

#[test]
fn intake_wakes_after_half_its_places_are_free() {
    let mut policy = flooded(rules(8, LimitMode::Off));
    let stopped = Err(Wait { tap: false, kick: Some(Kick::NextBuffer), timeout: None });
    for (batch, reads) in
        [(starved(0, 8), stopped), (starved(3, 5), stopped), (starved(1, 4), Ok(4))]
    {
        policy.complete(batch);
        assert_eq!(at_once(&mut policy).map(|budget| budget.reads), reads);
    }
}

#[test]
fn delivery_wakes_after_a_quarter_of_the_limit_is_taken() {
    let mut policy = flooded(rules(64, fixed(16)));
    policy.complete(BatchOutcome { delivered: 16, ..BatchOutcome::default() });
    let mut take = |consumed| {
        let next = next(&mut policy, after(NOW, Progress { consumed, ..REFILL }));
        next.map(|budget| (budget.reads, budget.frames)).map_err(|wait| wait.kick.unwrap())
    };
    assert_eq!(
        [0, 3, 1].map(&mut take),
        [Err(Kick::Consumed(4)), Err(Kick::Consumed(1)), Ok((4, 4))]
    );
}

#[test]
fn the_fair_queue_never_stops_intake() {
    let mut policy = flooded(Rules { backlog: Backlog::FairQueue, ..rules(8, fixed(1)) });
    policy.complete(BatchOutcome { delivered: 1, waiting: 5000, ..BatchOutcome::default() });
    let budget = at_once(&mut policy).unwrap();
    assert_eq!((budget.reads, budget.frames, budget.surplus), (8, 0, Surplus::Queue));
}

#[test]
fn reads_are_deferred_only_while_a_backlog_grows() {
    let mut policy = flooded(Rules { backlog: Backlog::FairQueue, ..rules(8, LimitMode::Off) });
    let waits = [1, 0].map(|read| {
        policy.complete(BatchOutcome { read, tap_empty: true, ..starved(0, 100) });
        at_once(&mut policy).map_err(|wait| (wait.tap, wait.timeout))
    });
    assert_eq!(waits, [Err((false, Some(READ_DELAY))), Err((true, None))]);
}

#[test]
fn deferred_reads_come_before_the_next_delivery() {
    let mut policy = flooded(Rules { backlog: Backlog::FairQueue, ..rules(8, LimitMode::Off) });
    policy.complete(BatchOutcome { read: 1, tap_empty: true, ..starved(0, 100) });
    at_once(&mut policy).unwrap_err();
    assert!(next(&mut policy, after(NOW, REFILL)).unwrap().reads > 0);
}

#[test]
fn the_limit_grows_for_a_fast_guest_that_is_never_quite_starved() {
    let mut policy = flooded(rules(64, LimitMode::Auto));
    policy.complete(BatchOutcome { delivered: 64, ..BatchOutcome::default() });
    for _ in 0..1000 {
        policy.decide(after(NOW, QUIET));
        policy.decide(after(MS / 30, Progress { consumed: 33, ..REFILL }));
        policy.complete(BatchOutcome { delivered: 33, ..BatchOutcome::default() });
    }
    assert!(policy.gauges().limit > Some(256));
}

#[test]
fn a_limit_on_the_rate_stops_intake_until_its_time() {
    let mut policy = flooded(rules(8, LimitMode::Off));
    let wait = next(&mut policy, Observation { quota: Err(SECOND), ..after(NOW, QUIET) });
    assert_eq!(wait, Err(Wait { tap: false, kick: None, timeout: Some(SECOND) }));
    let Gauges { stop, intake_stopped, .. } = policy.gauges();
    assert_eq!((stop, intake_stopped), (Some(StopReason::RateLimit), true));

    let quota = Ok(Traffic { frames: 3, bytes: 1000, segments: 3 });
    let budget = next(&mut policy, Observation { quota, ..after(SECOND, QUIET) }).unwrap();
    assert_eq!((budget.reads, budget.frames, budget.quota.bytes), (3, 3, 1000));
}

#[test]
fn no_more_is_read_than_the_rate_lets_through() {
    let mut policy = flooded(rules(64, LimitMode::Off));
    (0..64).for_each(|_| {
        policy.complete(BatchOutcome { read: 1, read_bytes: 1500, ..BatchOutcome::default() })
    });
    let quota = Ok(Traffic { bytes: 4500, ..Traffic::UNLIMITED });
    assert_eq!(next(&mut policy, Observation { quota, ..after(NOW, QUIET) }).unwrap().reads, 3);
}

#[test]
fn large_frames_stay_in_the_tap_until_they_can_go_straight_to_the_guest() {
    let mut policy = flooded(rules(64, LimitMode::Off));
    (0..8).for_each(|_| {
        policy.complete(BatchOutcome { read: 1, read_bytes: 65_000, ..BatchOutcome::default() })
    });
    let budget = at_once(&mut policy).unwrap();
    assert_eq!((budget.direct, budget.reads), (64, 1));
    policy.complete(starved(5, 1));
    assert!(at_once(&mut policy).is_err() && policy.gauges().intake_stopped);
}

#[test]
fn a_lone_frame_is_followed_by_a_short_batch() {
    let mut policy = flooded(rules(64, LimitMode::Off));
    policy.complete(BatchOutcome {
        read: 1,
        delivered: 1,
        tap_empty: true,
        ..BatchOutcome::default()
    });
    let seen = Observation { tap_readable: true, ..after(NOW, QUIET) };
    assert_eq!(next(&mut policy, seen).unwrap().reads, 1);
}

#[test]
fn the_fair_queue_has_the_backlog_only_while_the_rate_is_its_cause() {
    let mut policy = flooded(Rules { queue_at_rate: true, ..rules(8, LimitMode::Off) });
    let (free, limited) = (Ok(Traffic::UNLIMITED), Err(MS));
    let surpluses = [(NOW, free), (NOW, limited), (HOLD_DOWN / 2, free), (HOLD_DOWN / 2, free)]
        .map(|(elapsed, quota)| {
            next(&mut policy, Observation { quota, ..after(elapsed, QUIET) }).unwrap().surplus
        });
    assert_eq!(surpluses, [Surplus::Hold, Surplus::Queue, Surplus::Queue, Surplus::Hold]);
}

#[test]
fn the_kernel_segments_all_under_a_low_rate_of_bits() {
    let gso = |(unit, per_second): (Unit, u64)| {
        let rate =
            Rate { unit, per_second: per_second.try_into().unwrap(), burst: MS }.bits_per_second();
        flooded(rules(8, LimitMode::Off)).decide(Observation { rate, ..after(NOW, QUIET) }).gso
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
fn gso_after(policy: &mut Policy, millis: u32, frames: usize, segments: usize) -> Gso {
    for _ in 0..millis {
        policy.decide(after(MS, Progress { consumed: frames, ..REFILL }));
        policy.complete(BatchOutcome { read: 1, added: segments - 1, ..starved(frames, 8) });
        policy.decide(after(NOW, QUIET));
    }
    policy.decide(after(NOW, QUIET)).gso
}

#[test]
fn the_kernel_segments_for_as_long_as_a_slow_guest_has_a_standing_backlog() {
    let fresh = || flooded(rules(8, LimitMode::Off));
    for (millis, frames, segments) in [(15, 50, 44), (50, 1000, 44), (50, 50, 1)] {
        assert_eq!(gso_after(&mut fresh(), millis, frames, segments), Gso::All);
    }
    let policy = &mut fresh();
    let phases = [(50, 50, 44), (5000, 50, 1), (900, 1000, 1), (200, 1000, 1)];
    let gso = phases.map(|(millis, frames, segments)| gso_after(policy, millis, frames, segments));
    assert_eq!(gso, [Gso::Accepted, Gso::Accepted, Gso::Accepted, Gso::All]);
}

#[test]
fn a_guest_that_takes_nothing_stalls_until_it_posts_a_buffer() {
    let mut policy = flooded(timed(2 * SECOND));
    policy.complete(starved(0, 8));
    let (budget, slept) = first_budget(&mut policy, QUIET, 60 * SECOND).unwrap();
    assert_eq!((budget.surplus, slept), (Surplus::Discard(DropReason::Stalled), 2 * SECOND));
    policy.complete(BatchOutcome { tap_empty: true, ..BatchOutcome::default() });
    let wait = Wait { tap: true, kick: Some(Kick::NextBuffer), timeout: None };
    assert_eq!(at_once(&mut policy), Err(wait));
    assert_eq!(policy.decide(after(NOW, REFILL)).gauges.health, Health::Normal);
}

#[test]
fn a_stalled_guest_is_offered_frames_beyond_its_limit() {
    let mut policy = flooded(Rules { limit: fixed(1), ..timed(MS) });
    policy.complete(BatchOutcome { delivered: 1, waiting: 1, ..BatchOutcome::default() });
    let (budget, _) = first_budget(&mut policy, QUIET, SECOND).unwrap();
    assert_eq!((budget.surplus, budget.frames), (Surplus::Discard(DropReason::Stalled), 8));
}

#[test]
fn a_fixed_limit_that_has_grown_returns_once_the_guest_has_caught_up() {
    let mut policy = flooded(rules(64, fixed(8)));
    policy.complete(BatchOutcome { delivered: 8, ..BatchOutcome::default() });
    first_budget(&mut policy, QUIET, SECOND).unwrap();
    let grown = policy.gauges().limit;
    policy.decide(after(NOW, Progress { consumed: 8, caught_up: true, ..REFILL }));
    assert_eq!([grown, policy.gauges().limit], [Some(12), Some(8)]);
}

#[test]
fn polls_that_find_nothing_get_rarer() {
    let mut timer = PollTimer::default();
    timer.found_progress(true);
    timer.start(NOW);
    timer.advance(MS);
    assert_eq!(timer.next(DrainRate::default()), MS / 4);
}

#[test]
fn without_a_timeout_frames_wait_for_ever() {
    let mut policy = flooded(rules(8, LimitMode::Off));
    policy.complete(starved(0, 8));
    at_once(&mut policy).unwrap_err();
    assert_eq!(next(&mut policy, after(1_000_000 * SECOND, QUIET)).unwrap_err().timeout, None);
}

/// The budget after sleeping for up to `most`, with `progress` at each look, and the time slept.
fn first_budget(
    policy: &mut Policy,
    progress: Progress,
    most: Duration,
) -> Option<(Budget, Duration)> {
    let (mut elapsed, mut slept) = (NOW, NOW);
    while slept <= most {
        match next(policy, after(elapsed, progress)) {
            Ok(budget) => return Some((budget, slept)),
            Err(wait) => elapsed = wait.timeout?,
        }
        slept += elapsed;
    }
    None
}

#[test]
fn an_oversize_frame_is_given_up_only_if_no_buffer_will_come() {
    let (caught_up, replenished) =
        (Progress { caught_up: true, ..QUIET }, Progress { replenished: true, ..QUIET });
    let too_few = Shortage::TooFew(OversizeRule::Keep);
    for (event_idx, progress, shortage, expected) in [
        (false, replenished, too_few, Some((OversizeRule::Drop, 100 * MS))),
        (true, caught_up, too_few, Some((OversizeRule::Drop, 100 * MS))),
        (false, replenished, Shortage::NoBuffer, None),
        // It would show that it has caught up, so it is busy or paused.
        (true, QUIET, too_few, None),
        (false, QUIET, too_few, Some((OversizeRule::DropIfInTheWay, 1500 * MS))),
    ] {
        let mut policy = flooded(rules(8, LimitMode::Off));
        policy.set_ring(RingState::Running { size: 256, event_idx });
        policy.complete(BatchOutcome { shortage: Some(shortage), ..starved(0, 8) });
        let first = first_budget(&mut policy, progress, 60 * SECOND);
        assert_eq!(first.map(|(budget, slept)| (budget.oversize, slept)), expected);
    }
}

/// Runs a guest that takes `frames` of `len` bytes at the start of each `period`, under an endless
/// flood. Returns when its health first was `awaited`.
fn time_until(
    awaited: Health,
    policy: &mut Policy,
    guest: (usize, usize, Duration),
) -> Option<Duration> {
    let ((frames, len, period), mut now, mut elapsed) = (guest, NOW, NOW);
    let batch = |delivered| BatchOutcome { read: 1, read_bytes: len, ..starved(delivered, 8) };
    while now < 60 * SECOND {
        policy.decide(after(std::mem::take(&mut elapsed), Progress { consumed: frames, ..REFILL }));
        policy.complete(batch(frames));
        let end = now + period;
        while now < end {
            let sleep = match next(policy, after(elapsed, QUIET)) {
                Ok(_) => {
                    policy.complete(batch(0));
                    MS
                }
                Err(wait) => wait.timeout.unwrap_or(period),
            };
            if policy.gauges().health == awaited {
                return Some(now);
            }
            elapsed = sleep.min(end - now);
            now += elapsed;
        }
    }
    None
}

const OVERLOADED: (usize, usize, Duration) = (500, 60, Duration::from_millis(25));

#[test]
fn a_guest_that_crawls_or_runs_in_fits_is_slow_until_it_keeps_up() {
    for (frames, period) in [(1, 1900), (1, 10), (5, 20), (5000, 990), (5000, 200)] {
        let (policy, crawl) = (&mut flooded(timed(2 * SECOND)), (frames, 60, period * MS));
        let slow = time_until(Health::Slow, policy, crawl).unwrap();
        assert!((2000 * MS..2500 * MS).contains(&slow), "{crawl:?}: {slow:?}");
        assert_eq!(time_until(Health::Normal, policy, crawl), None);

        let well = time_until(Health::Normal, policy, OVERLOADED).unwrap();
        assert!(well < 2200 * MS, "{crawl:?}: {well:?}");
        let relapse = time_until(Health::Slow, policy, crawl).unwrap();
        assert!(relapse < 1500 * MS, "{crawl:?}: {relapse:?}");
    }
}

#[test]
fn a_busy_guest_is_not_slow() {
    for guest in [OVERLOADED, (33, 60, 33 * MS), (64, 60, 120 * MS), (1, 65_000, 20 * MS)] {
        assert_eq!(
            time_until(Health::Slow, &mut flooded(timed(2 * SECOND)), guest),
            None,
            "{guest:?}"
        );
    }
}

#[test]
fn a_guest_that_holds_no_sender_is_never_slow() {
    for backlog in [Backlog::TapRing, Backlog::FairQueue] {
        let policy = &mut flooded(Rules { backlog, ..timed(2 * SECOND) });
        assert_eq!(time_until(Health::Slow, policy, (1, 60, SECOND)), None);
    }
}

#[test]
fn time_in_which_the_backend_did_not_run_is_not_held_against_the_guest() {
    let mut policy = flooded(timed(SECOND));
    for _ in 0..10 {
        policy.complete(starved(8, 8));
        at_once(&mut policy).unwrap_err();
        next(&mut policy, after(200 * MS, QUIET)).unwrap_err();
        assert_eq!(next(&mut policy, after(9 * SECOND, REFILL)).unwrap().surplus, Surplus::Hold);
        policy.complete(BatchOutcome { delivered: 8, ..BatchOutcome::default() });
        next(&mut policy, after(NOW, QUIET)).unwrap();
        next(&mut policy, after(SECOND / 2, QUIET)).unwrap();
    }
}

#[test]
fn a_successor_with_other_options_keeps_only_what_still_holds() {
    let mut policy = flooded(timed(SECOND));
    policy.complete(starved(10, 8));
    first_budget(&mut policy, QUIET, 2 * SECOND).unwrap();
    let under = |rules| policy.clone().with_rules(rules);
    assert_eq!(under(Rules { batch: 4, ..timed(SECOND) }).gauges().health, Health::Stalled);
    let budget = next(&mut under(rules(8, fixed(12))), after(NOW, REFILL)).unwrap();
    assert_eq!((budget.surplus, budget.frames), (Surplus::Hold, 2));
}
