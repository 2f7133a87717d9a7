//! When a guest is slow or has stalled, and when it is well again.

use super::script::{Batch, Script, Sleep, delivered, starved};
use super::*;
use crate::stats::DropReason;

fn timed(timeout: Duration) -> Rules {
    Rules { stall_timeout: Some(timeout), ..rules(8, LimitMode::Off) }
}

#[test]
fn a_guest_that_takes_nothing_stalls_until_it_posts_a_buffer() {
    let mut script = Script::flooded(timed(2 * SECOND));
    script.batch(starved(0, 8));
    let (budget, slept) = script.first_budget().unwrap();
    assert_eq!((budget.surplus, slept), (Surplus::Discard(DropReason::Stalled), 2 * SECOND));
    script.batch(Batch { tap_empty: true, ..Batch::default() });
    assert_eq!(script.after(NOW), Err(Sleep { tap: true, kick_after: Some(1), timeout: None }));
    script.post(1).after(NOW).unwrap_err();
    assert_eq!(script.policy.health(), Health::Normal);
}

#[test]
fn a_guest_that_dies_in_the_middle_of_a_burst_is_not_slow_before_it_stalls() {
    let mut script = Script::flooded(timed(2 * SECOND));
    script.batch(starved(0, 8));
    script.after(NOW).unwrap_err();
    script.post(1).after(10 * MS).unwrap();
    script.batch(starved(1, 8));
    assert_eq!(script.first_budget().unwrap().0.surplus, Surplus::Discard(DropReason::Stalled));
}

#[test]
fn a_stalled_guest_is_offered_frames_beyond_its_limit() {
    let mut script = Script::flooded(Rules { limit: fixed(1), ..timed(MS) });
    script.batch(Batch { waiting: 1, ..delivered(1) });
    let (budget, _) = script.first_budget().unwrap();
    assert_eq!((budget.surplus, budget.frames), (Surplus::Discard(DropReason::Stalled), 8));
}

#[test]
fn without_a_timeout_frames_wait_for_ever() {
    let mut script = Script::flooded(rules(8, LimitMode::Off));
    script.batch(starved(0, 8));
    script.after(NOW).unwrap_err();
    assert_eq!(script.after(1_000_000 * SECOND).unwrap_err().timeout, None);
}

/// It takes so many frames of this length at the start of each period.
type Pace = (usize, usize, Duration);

/// Runs a guest under an endless flood. Returns when its health first was `awaited`.
fn time_until(
    awaited: Health,
    script: &mut Script,
    (frames, len, period): Pace,
) -> Option<Duration> {
    let (start, batch) = (script.now, |delivered| Batch { read: 1, len, ..starved(delivered, 8) });
    while script.now - start < 60 * SECOND {
        let _ = script.post(frames).after(NOW);
        script.batch(batch(frames));
        let end = script.now + period;
        while script.now < end {
            let sleep = match script.after(NOW) {
                Ok(_) => {
                    script.batch(batch(0));
                    MS
                }
                Err(sleep) => sleep.timeout.unwrap_or(period),
            };
            if script.policy.health() == awaited {
                return Some(script.now - start);
            }
            script.now = end.min(script.now + sleep);
        }
    }
    None
}

const OVERLOADED: Pace = (500, 60, Duration::from_millis(25));

#[test]
fn a_guest_that_crawls_or_runs_in_fits_is_slow_until_it_keeps_up() {
    for (frames, period) in [(1, 1900), (1, 10), (5, 20), (5000, 990), (5000, 200)] {
        let (script, crawl) = (&mut Script::flooded(timed(2 * SECOND)), (frames, 60, period * MS));
        let slow = time_until(Health::Slow, script, crawl).unwrap();
        assert!((2000 * MS..2200 * MS).contains(&slow), "{crawl:?}: {slow:?}");
        assert_eq!(time_until(Health::Normal, script, crawl), None);

        let well = time_until(Health::Normal, script, OVERLOADED).unwrap();
        assert!(well < 2200 * MS, "{crawl:?}: {well:?}");
        let relapse = time_until(Health::Slow, script, crawl).unwrap();
        assert!(relapse < 700 * MS, "{crawl:?}: {relapse:?}");
    }
}

#[test]
fn a_busy_guest_is_not_slow() {
    for guest in [OVERLOADED, (33, 60, 33 * MS), (64, 60, 120 * MS), (1, 65_000, 20 * MS)] {
        let script = &mut Script::flooded(timed(2 * SECOND));
        assert_eq!(time_until(Health::Slow, script, guest), None, "{guest:?}");
    }
}

#[test]
fn a_guest_that_holds_no_sender_is_never_slow() {
    for backlog in [Backlog::TapRing, Backlog::FairQueue] {
        let script = &mut Script::flooded(Rules { backlog, ..timed(2 * SECOND) });
        assert_eq!(time_until(Health::Slow, script, (1, 60, SECOND)), None);
    }
}

#[test]
fn a_successor_with_other_options_keeps_only_what_still_holds() {
    let mut script = Script::flooded(timed(SECOND));
    time_until(Health::Slow, &mut script, (1, 60, 100 * MS)).unwrap();
    let saved = script.policy.save(script.now);
    let under = |rules| Policy::restore(&saved, rules, Time::START).gauges();
    assert_eq!(under(Rules { batch: 4, ..timed(2 * SECOND) }).health, Health::Slow);
    assert_eq!(under(Rules { backlog: Backlog::TapRing, ..timed(SECOND) }).health, Health::Normal);
    let gauges = under(rules(8, fixed(12)));
    assert_eq!((gauges.health, gauges.limit), (Health::Normal, Some(12)));
}
