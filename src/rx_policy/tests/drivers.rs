//! The policy against simulated drivers, on a simulated clock, under an endless flood.

use proptest::prelude::*;

use super::*;
use crate::rx_policy::drain_rate::LONGEST_GAP;
use crate::testing::seeded;

const TICK: Duration = Duration::from_micros(20);
const RING: u16 = 256;

#[derive(Clone, Debug)]
struct Driver {
    /// How many buffers it owns.
    buffers: u16,
    /// It refills once this many are free.
    refill_at: u16,
    /// It kicks once it has posted this many, or else only when it has emptied the ring.
    kick_at: Option<u16>,
    buffers_per_frame: u16,
    ticks_per_frame: u32,
    /// Whether it shows through `used_event` that it has caught up.
    interrupts: bool,
}

const LINUX: Driver = Driver {
    buffers: RING,
    refill_at: 33,
    kick_at: Some(1),
    buffers_per_frame: 1,
    ticks_per_frame: 1,
    interrupts: true,
};

const FREEBSD: Driver = Driver { refill_at: 1, kick_at: None, ..LINUX };
const WINDOWS: Driver = Driver { refill_at: 1, kick_at: Some(RING / 4 + 1), ..LINUX };

/// A backend that looks at the ring only when it is kicked or its deadline passes.
struct Simulation {
    driver: Driver,
    policy: Policy,
    waiting: usize,
    now: Time,
    avail_index: u16,
    posted: u16,
    free: u16,
    in_ring: usize,
    /// Buffers still to be posted before the backend wants a kick, and those since the driver last
    /// thought of one.
    kick_in: u16,
    unannounced: u16,
    kicked: bool,
    wake_ups: u32,
    deadline: Option<Time>,
}

impl Simulation {
    fn new(mode: LimitMode, driver: Driver) -> Self {
        let (avail_index, mut policy) = (65_000, Policy::new(rules(64, mode)));
        let event_idx = driver.interrupts;
        policy.on_ring_started(NewRing {
            size: RING,
            event_idx,
            next_avail: avail_index,
            unused: true,
        });
        policy.on_tap_readable();
        Self {
            policy,
            waiting: 0,
            now: Time::START,
            avail_index,
            posted: driver.buffers,
            free: 0,
            in_ring: 0,
            kick_in: 0,
            unannounced: 0,
            kicked: true,
            wake_ups: 0,
            deadline: None,
            driver,
        }
    }

    fn backend(&mut self) {
        let need = self.driver.buffers_per_frame;
        loop {
            let caught_up = self.driver.interrupts && self.in_ring == 0;
            self.policy
                .on_ring_seen(self.now, RingView { avail_index: self.avail_index, caught_up });
            let Some(budget) = self.policy.decide(self.now, Ok(Traffic::UNLIMITED)) else { break };
            let offered = budget.frames.min(self.waiting + budget.reads);
            let delivered = offered.min((self.posted / need).into());
            self.posted -= need * u16::try_from(delivered).unwrap();
            self.in_ring += delivered;
            self.waiting = self.waiting + budget.reads - delivered;
            let outcome = BatchOutcome {
                read: traffic(budget.reads, 0),
                delivered: traffic(delivered, 0),
                buffers: &vec![need; delivered],
                shortage: (delivered < offered).then_some(Shortage::NoBuffer),
                waiting: WaitingReport { frames: self.waiting, ..WaitingReport::default() },
                ..BatchOutcome::default()
            };
            self.policy.on_batch(self.now, &outcome);
        }
        let wait = self.policy.wait();
        self.kick_in = wait.kick.unwrap().buffers;
        self.deadline = wait.deadline;
        self.kicked = false;
        self.wake_ups += 1;
    }

    fn limit(&self) -> usize {
        self.policy.gauges().limit.unwrap()
    }

    /// Returns the frames that the driver took.
    fn run(&mut self, ticks: u32) -> u32 {
        let mut consumed = 0;
        for tick in 0..ticks {
            self.now = self.now + TICK;
            if self.kicked || self.deadline.is_some_and(|deadline| self.now >= deadline) {
                self.backend();
            }
            if tick % self.driver.ticks_per_frame == 0 && self.in_ring > 0 {
                self.in_ring -= 1;
                self.free += self.driver.buffers_per_frame;
                consumed += 1;
            }
            if self.free >= self.driver.refill_at {
                self.avail_index = self.avail_index.wrapping_add(self.free);
                self.posted += self.free;
                self.kick_in = self.kick_in.saturating_sub(self.free);
                self.unannounced = self.unannounced.saturating_add(std::mem::take(&mut self.free));
            }
            let due = self.driver.kick_at.map_or(self.in_ring == 0, |at| self.unannounced >= at);
            if due && std::mem::take(&mut self.unannounced) > 0 {
                self.kicked |= self.kick_in == 0;
            }
        }
        consumed
    }
}

#[test]
fn settles_just_above_the_refill_threshold_at_full_rate() {
    let mut simulation = Simulation::new(LimitMode::Auto, LINUX);
    simulation.run(20_000);
    assert_eq!(simulation.run(20_000), 20_000);
    assert!((34..=58).contains(&simulation.limit()), "{}", simulation.limit());
}

#[test]
fn grows_for_a_starved_guest_and_shrinks_again() {
    let mut simulation = Simulation::new(LimitMode::Auto, Driver { refill_at: 150, ..LINUX });
    simulation.run(20_000);
    assert!(simulation.limit() > 150);
    simulation.driver.refill_at = 8;
    simulation.run(20_000);
    assert!(simulation.limit() < 40, "{}", simulation.limit());
}

#[test]
fn a_fixed_limit_holds_below_the_refill_threshold() {
    let mut simulation = Simulation::new(fixed(8), LINUX);
    let mut consumed = 0;
    for _ in 0..10_000 {
        consumed += simulation.run(1);
        assert!(simulation.in_ring <= 8);
    }
    assert!(consumed > 5000, "{consumed}");
}

#[test]
fn a_driver_that_kicks_late_keeps_its_rate_with_a_short_ring() {
    for driver in [FREEBSD, WINDOWS, Driver { refill_at: 32, interrupts: false, ..LINUX }] {
        let mut simulation = Simulation::new(LimitMode::Auto, driver.clone());
        simulation.run(40_000);
        assert!(simulation.run(20_000) >= 19_900, "{driver:?}");
        assert!(simulation.limit() < 100, "{driver:?}: {}", simulation.limit());
    }
}

#[test]
fn a_driver_that_kicks_in_time_costs_no_other_wake_ups() {
    let mut simulation = Simulation::new(LimitMode::Auto, LINUX);
    simulation.run(40_000);
    simulation.wake_ups = 0;
    assert!(simulation.run(33_000) / 32 > simulation.wake_ups, "{}", simulation.wake_ups);
}

#[test]
fn a_fixed_limit_does_not_poll_a_slow_guest() {
    let mut simulation = Simulation::new(fixed(8), Driver { ticks_per_frame: 1000, ..LINUX });
    simulation.run(250_000);
    simulation.wake_ups = 0;
    assert_eq!(simulation.run(250_000), 250);
    assert!(simulation.wake_ups < 500, "{} in 5 s", simulation.wake_ups);
}

#[test]
fn off_fills_the_ring() {
    let mut simulation = Simulation::new(LimitMode::Off, LINUX);
    simulation.backend();
    assert_eq!(simulation.in_ring, usize::from(RING));
}

fn drivers() -> impl Strategy<Value = Driver> {
    (1..=RING, 1..=RING, 1..=45_u16, 1..20_u32, any::<bool>()).prop_map(
        |(buffers, refill_at, per_frame, ticks_per_frame, interrupts)| {
            let buffers_per_frame = per_frame.min(buffers);
            // A driver must refill by the time that its ring can take no further frame.
            let refill_at = refill_at.min(buffers - buffers % buffers_per_frame);
            Driver { buffers, refill_at, buffers_per_frame, ticks_per_frame, interrupts, ..LINUX }
        },
    )
}

fn single_buffer_drivers() -> impl Strategy<Value = Driver> {
    drivers().prop_map(|driver| Driver { buffers_per_frame: 1, ..driver })
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn never_stalls_a_driver(
        driver in prop_oneof![drivers(), single_buffer_drivers()],
        mode in prop_oneof![Just(LimitMode::Auto), (1..300_u16).prop_map(fixed)],
    ) {
        let mut simulation = Simulation::new(mode, driver);
        let longest_wait = u32::try_from(LONGEST_GAP.as_micros() / TICK.as_micros()).unwrap();
        for _ in 0..10 {
            prop_assert!(simulation.run(longest_wait + 50) > 0);
        }
    }

    #[test]
    fn auto_keeps_the_rate_of_no_limit(driver in prop_oneof![drivers(), single_buffer_drivers()]) {
        let [auto, off] = [LimitMode::Auto, LimitMode::Off].map(|mode| {
            let mut simulation = Simulation::new(mode, driver.clone());
            simulation.run(20_000);
            simulation.run(40_000)
        });
        prop_assert!(auto * 100 >= off * 95, "{auto} against {off}");
    }
}
