//! The gate's rules, one by one.

use std::num::{NonZeroU8, NonZeroU16};
use std::time::Duration;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

pub fn rules(batch: u8, limit: LimitMode) -> Rules {
    Rules {
        batch: NonZeroU8::new(batch).unwrap(),
        limit,
        backlog: Backlog::Qdisc,
        stall_timeout: None,
    }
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
    let mut gate = flooded(Rules { backlog: Backlog::FairQueue, ..rules(8, fixed(1)) }, now);
    gate.after_batch(Batch { delivered: 1, waiting: 5000, ..Batch::default() }, now);
    let grant = gate.grant(now).unwrap();
    assert_eq!((grant.intake, grant.delivery, grant.surplus), (8, 0, Surplus::Queue));
}

#[test]
fn reads_are_gathered_only_while_a_backlog_grows() {
    let now = Instant::now();
    let mut gate = flooded(Rules { backlog: Backlog::FairQueue, ..rules(8, LimitMode::Off) }, now);
    let mut wait_after = |read| {
        gate.after_batch(Batch { read, drained: true, ..starved(0, 100) }, now);
        gate.grant(now).map_err(|wait| (wait.tap, wait.deadline))
    };
    assert_eq!(
        [wait_after(1), wait_after(0)],
        [Err((false, Some(now + GATHERING))), Err((true, None))]
    );
}

#[test]
fn a_limit_on_the_rate_stops_intake_until_its_time() {
    let (start, quota) = (Instant::now(), Quota { frames: 3, bytes: 1000 });
    let mut gate = flooded(rules(8, LimitMode::Off), start);
    gate.set_quota(Err(start + SECOND), start);
    assert_eq!(
        gate.grant(start),
        Err(Wait { tap: false, kick: None, deadline: Some(start + SECOND) })
    );
    assert_eq!((gate.is_stopped(), gate.state()), (true, State::AtRate));

    let now = start + SECOND;
    gate.set_quota(Ok(quota), now);
    let grant = gate.grant(now).unwrap();
    assert_eq!((grant.intake, grant.delivery, grant.bytes), (3, 3, 1000));
}

#[test]
fn a_guest_that_takes_nothing_stalls_until_it_posts_a_buffer() {
    let start = Instant::now();
    let timed = Rules { stall_timeout: Some(2 * SECOND), ..rules(8, LimitMode::Off) };
    let mut gate = flooded(timed, start);
    gate.after_batch(starved(0, 8), start);
    assert_eq!(gate.grant(start).unwrap_err().deadline, Some(start + 2 * SECOND));
    let now = start + 2 * SECOND;
    assert_eq!(gate.grant(now).unwrap().surplus, Surplus::Discard(DropReason::Stalled));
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

/// What the gate grants once it has slept until `until`, with `progress` at each look.
fn first_grant(
    gate: &mut Gate,
    progress: Progress,
    from: Instant,
    until: Instant,
) -> Option<Grant> {
    let mut now = from;
    while now <= until {
        gate.after_progress(progress, now);
        match gate.grant(now) {
            Ok(grant) => return Some(grant),
            Err(wait) => now = wait.deadline?,
        }
    }
    None
}

#[test]
fn a_misfit_is_given_up_only_if_no_buffer_will_come() {
    let (quiet, start) = (Progress::default(), Instant::now());
    let (caught_up, replenished) =
        (Progress { caught_up: true, ..quiet }, Progress { replenished: true, ..quiet });
    for (earlier, progress, shortage, expected) in [
        (quiet, replenished, Shortage::TooFew, true),
        (quiet, caught_up, Shortage::TooFew, true),
        (quiet, replenished, Shortage::NoBuffer, false),
        // It shows when it has caught up, and has not: it is busy or paused.
        (caught_up, quiet, Shortage::InTheWay, false),
        (quiet, quiet, Shortage::InTheWay, true),
        (quiet, quiet, Shortage::TooFew, false),
    ] {
        let mut gate = flooded(rules(8, LimitMode::Off), start);
        gate.after_progress(earlier, start);
        gate.after_batch(Batch { shortage: Some(shortage), ..starved(0, 8) }, start);
        assert_eq!(first_grant(&mut gate.clone(), progress, start, start + SECOND / 20), None);
        let grant = first_grant(&mut gate, progress, start, start + 60 * SECOND);
        assert_eq!(grant.map(|grant| grant.skip_misfits), expected.then_some(true));
    }
}

/// Runs a guest that takes `frames` at the start of each `period`, under an endless flood.
/// Returns when its health first was `awaited`.
fn time_until(
    awaited: Health,
    gate: &mut Gate,
    now: &mut Instant,
    (frames, period): (usize, Duration),
) -> Option<Duration> {
    let start = *now;
    while *now < start + 60 * SECOND {
        gate.after_progress(Progress { taken: frames, ..REFILL }, *now);
        assert!(gate.grant(*now).is_ok());
        gate.after_batch(starved(frames, 8), *now);
        let end = *now + period;
        while *now < end {
            let next = match gate.grant(*now) {
                Ok(_) => {
                    gate.after_batch(Batch { drained: true, ..starved(0, 8) }, *now);
                    *now + Duration::from_millis(1)
                }
                Err(wait) => wait.deadline.unwrap_or(end),
            };
            if gate.health() == awaited {
                return Some(*now - start);
            }
            *now = next.min(end);
        }
    }
    None
}

#[test]
fn a_guest_is_judged_by_how_long_frames_wait() {
    let ms = Duration::from_millis;
    let timed = Rules { stall_timeout: Some(2 * SECOND), ..rules(8, LimitMode::Off) };
    let overloaded = (500, ms(25));
    for crawl in [(1, ms(1900)), (33, ms(33)), (5000, ms(990)), (5000, ms(200))] {
        let mut now = Instant::now();
        let mut gate = flooded(timed, now);
        assert_eq!(time_until(Health::Slow, &mut gate, &mut now, overloaded), None);
        let slow = time_until(Health::Slow, &mut gate, &mut now, crawl).unwrap();
        assert!((ms(2000)..ms(2500)).contains(&slow), "{crawl:?}: {slow:?}");
        assert_eq!(time_until(Health::Well, &mut gate, &mut now, crawl), None);

        let well = time_until(Health::Well, &mut gate, &mut now, overloaded).unwrap();
        assert!(well < ms(2100), "{crawl:?}: {well:?}");
        let relapse = time_until(Health::Slow, &mut gate, &mut now, crawl).unwrap();
        assert!(relapse < ms(400), "{crawl:?}: {relapse:?}");
    }
}

#[test]
fn a_guest_that_holds_no_sender_is_never_slow() {
    for backlog in [Backlog::TapRing, Backlog::FairQueue] {
        let mut now = Instant::now();
        let timed = Rules { stall_timeout: Some(2 * SECOND), backlog, ..rules(8, LimitMode::Off) };
        assert_eq!(time_until(Health::Slow, &mut flooded(timed, now), &mut now, (1, SECOND)), None);
    }
}

#[test]
fn time_in_which_the_backend_did_not_run_is_not_held_against_the_guest() {
    let start = Instant::now();
    let mut gate =
        flooded(Rules { stall_timeout: Some(SECOND), ..rules(8, LimitMode::Off) }, start);
    gate.after_batch(starved(0, 8), start);
    gate.grant(start).unwrap_err();
    gate.after_progress(REFILL, start + 9 * SECOND);
    assert_eq!(gate.grant(start + 9 * SECOND).unwrap().surplus, Surplus::Hold);
}
