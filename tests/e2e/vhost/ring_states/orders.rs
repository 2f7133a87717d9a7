//! Any legal order of messages ends in a working card, and any illegal one costs only its
//! connection. Each seed is one history. `VHOST_USER_TAP_SEED` repeats one, or tries another.

use std::os::fd::AsFd;

use fastrand::Rng;
use itertools::iproduct;
use nix::sys::eventfd::EventFd;
use rig::features::RING_PACKED;
use rig::frame::{self, Checker};
use rig::lab::scaled;
use rig::protocol::Request::{self, *};
use rig::protocol::{FrontEnd, state};
use rig::{Backend, Driver, Guest, Halt, Host, TAP, Wire};

use crate::support::common::{lossless, plug};
use crate::vhost::multiqueue::flows;

once!(any_legal_order_ends_in_a_working_card, an_illegal_message_costs_only_its_connection);

const PAIRS: usize = 3;
const OPTIONS: &str = "--queue-pairs 3";
const PARTS: [Request; 6] =
    [SetVringNum, SetVringAddr, SetVringBase, SetVringKick, SetVringCall, SetVringErr];
const HALTS: [Halt; 3] = [Halt::Stop, Halt::Disable, Halt::DisableAndStop];

#[derive(Clone, Copy, Debug)]
enum Step {
    Features,
    Memory,
    Ring(Request, usize),
    Halt(Halt, usize),
    /// One part of a ring that the driver does not have.
    Unused(Request, usize),
    TakeOver,
}

/// The guest ends before its backend.
struct History<'h> {
    guest: Guest,
    backend: Backend,
    wire: Wire,
    host: &'h Host,
    random: Rng,
    seed: u64,
    steps: Vec<Step>,
}

fn histories(host: &Host, count: u64) -> impl Iterator<Item = History<'_>> {
    let chosen = std::env::var("VHOST_USER_TAP_SEED").ok();
    let chosen = chosen.map(|seed| seed.trim().parse().expect("a number in VHOST_USER_TAP_SEED"));
    chosen.map_or(0..=scaled(count), |seed| seed..=seed).map(move |seed| {
        let mut random = Rng::with_seed(seed);
        let (backend, wire, guest) = plug(host, OPTIONS, any_driver(&mut random));
        History { guest, backend, wire, host, random, seed, steps: Vec::new() }
    })
}

fn any_driver(random: &mut Rng) -> Driver {
    let (pairs, ring_size) = (random.usize(1..=PAIRS), 8 << random.u16(..4));
    Driver { pairs, ring_size, refill_at: 1, ..Driver::default() }
}

impl History<'_> {
    fn rings(&self) -> std::ops::Range<usize> {
        0..2 * self.guest.driver.pairs
    }

    fn for_each_ring(&self, requests: &[Request]) -> Vec<Step> {
        iproduct!(requests, self.rings())
            .map(|(request, ring)| Step::Ring(*request, ring))
            .collect()
    }

    fn take(&mut self, step: Step) {
        self.steps.push(step);
        let (guest, front_end) = (&self.guest, &self.guest.front_end);
        match step {
            Step::Features => front_end.set(SetFeatures, &[guest.driver.features], &[]),
            Step::Memory => guest.share_memory(&[]),
            Step::Ring(request, ring) => guest.send_part(request, ring),
            Step::Halt(how, ring) => guest.halt_ring(ring, how),
            Step::Unused(SetVringNum, ring) => front_end.set(SetVringNum, &[state(ring, 8)], &[]),
            Step::Unused(request, ring) => {
                front_end.set(request, &[ring as u64], &[EventFd::new().unwrap().as_fd()]);
            }
            Step::TakeOver => self.backend.upgrade(self.host, &lossless(OPTIONS)),
        }
    }

    /// Takes the steps in any order, and may have a take-over among them.
    fn shuffle(&mut self, mut steps: Vec<Step>) {
        steps.extend(self.random.bool().then_some(Step::TakeOver));
        self.random.shuffle(&mut steps);
        steps.into_iter().for_each(|step| self.take(step));
    }

    /// A pair that is disabled while the first is enabled gives up its queue, so one of the first
    /// pair's rings leads.
    fn halt(&mut self, how: Halt) {
        let first = self.random.usize(..2);
        self.take(Step::Halt(how, first));
        let others = self.rings().filter(|ring| *ring != first);
        self.shuffle(others.map(|ring| Step::Halt(how, ring)).collect());
    }

    /// All that a new connection needs.
    fn set_up(&mut self) -> Vec<Step> {
        let mut steps = vec![Step::Features, Step::Memory];
        steps.extend(self.for_each_ring(&PARTS));
        steps.extend(self.for_each_ring(&[SetVringEnable]));
        let unused =
            iproduct!([SetVringNum, SetVringKick, SetVringCall], self.rings().end..=2 * PAIRS);
        let unused = unused.filter(|_| self.random.bool());
        steps.extend(unused.map(|(request, ring)| Step::Unused(request, ring)));
        steps
    }

    /// Frames from before the pause and from within it arrive in order.
    fn pause(&mut self) {
        let (how, flows) = (self.random.choice(HALTS).unwrap(), flows(&self.wire, &mut self.guest));
        let sender = Wire::sender(TAP).unlimited();
        flows.iter().for_each(|flow| sender.send_flow(*flow, 0..100, 60));
        self.halt(how);
        flows.iter().for_each(|flow| sender.send_flow(*flow, 100..120, 60));

        let mut steps = Vec::new();
        if how != Halt::Stop {
            steps.extend(self.for_each_ring(&[SetVringEnable]));
        }
        if how != Halt::Disable {
            steps.extend([Step::Features, Step::Memory].into_iter().filter(|_| self.random.bool()));
            steps.extend(self.for_each_ring(&PARTS));
        }
        self.shuffle(steps);
        self.guest.rx.iter_mut().for_each(|rx| rx.expect(&mut Checker::default(), 120));
    }

    /// The old driver's memory has another use by the time that the new one starts.
    fn reset(&mut self) {
        let (how, old_rings) = (self.random.choice(HALTS).unwrap(), self.rings());
        self.halt(how);
        if how != Halt::Disable {
            for ring in old_rings.end..=2 * PAIRS {
                self.guest.front_end.get(GetVringBase, &[state(ring, 0)]);
            }
        }
        let reused = vec![7; self.guest.memory.snapshot().len()];
        self.guest.load_silently(any_driver(&mut self.random));
        self.guest.memory.write(0, &reused);
        // Frames that would be written into the old rings.
        (0..20).for_each(|flow| self.wire.send_flow(flow, 0..1, 60));
        for ring in self.rings().end..old_rings.end {
            self.guest.front_end.set(SetVringEnable, &[state(ring, 0)], &[]);
        }

        // A driver begins with the features. To enable a ring that was not stopped would resume it.
        self.take(Step::Features);
        let (enables, rest): (Vec<_>, _) = (self.set_up().into_iter()).partition(|step| {
            how == Halt::Disable && matches!(step, Step::Ring(SetVringEnable, _))
        });
        self.shuffle(rest);
        self.shuffle(enables);
        self.await_rest();
        assert!(self.guest.memory.snapshot()[..reused.len()] == reused, "it wrote to an old ring");
    }

    /// Each frame that the backend can get has been delivered or counted.
    fn await_rest(&mut self) {
        let guest = &mut self.guest;
        self.backend.wait_until("no frame waits", |stats| {
            guest.collect(&mut Checker::default());
            let received: u64 = stats.sum("rx/frames") + stats.sum("rx/drops");
            received == stats.get("/tap/tx_packets") && stats.sum("rx/held") == 0
        });
        guest.collect(&mut Checker::default());
    }

    fn reconnect(&mut self) {
        self.guest.disconnect();
        self.guest.front_end = FrontEnd::connect(&self.backend.socket);
        self.guest.front_end.negotiate(u64::MAX);
    }

    fn expect_a_working_card(&mut self) {
        self.guest.front_end.sync();
        assert_eq!(self.backend.stats().active_pairs(), self.guest.driver.pairs);
        let flows = flows(&self.wire, &mut self.guest);
        for (tx, flow) in self.guest.tx.iter_mut().zip(flows) {
            let frame = frame::build(flow, 0, 100);
            tx.send(&frame);
            assert_eq!(self.wire.receive(), frame);
        }
        let stats = self.backend.stats();
        assert_eq!(stats.sum("rx/faults") + stats.sum("tx/faults") + stats.sum("tx/drops"), 0);
    }

    fn break_the_protocol(&mut self) {
        let (front_end, ring) = (&self.guest.front_end, self.random.usize(..=2 * PAIRS));
        match self.random.u8(..6) {
            0 => front_end.send(SetVringNum, &[state(ring, 3 << self.random.u32(..14))], &[]),
            1 => front_end.send(SetVringBase, &[state(ring, self.random.u32(1 << 16..))], &[]),
            2 => front_end.send(SetVringEnable, &[state(ring, self.random.u32(2..))], &[]),
            3 => front_end.send(SetVringEnable, &[state(2 * PAIRS + 1 + ring, 1)], &[]),
            4 => front_end.send(SetVringKick, &[ring as u64], &[]),
            _ => front_end.send(SetFeatures, &[RING_PACKED], &[]),
        }
        front_end.expect_close();
    }
}

impl Drop for History<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("VHOST_USER_TAP_SEED={} took these steps: {:?}", self.seed, self.steps);
        }
    }
}

fn any_legal_order_ends_in_a_working_card(host: &Host) {
    for mut history in histories(host, 30) {
        for _ in 0..6 {
            match history.random.u8(..3) {
                0 => history.pause(),
                1 => history.reset(),
                _ => {
                    history.reconnect();
                    let steps = history.set_up();
                    history.shuffle(steps);
                }
            }
            history.expect_a_working_card();
        }
        assert_eq!(history.backend.stats().get("/control/protocol_errors"), 0);
    }
}

fn an_illegal_message_costs_only_its_connection(host: &Host) {
    for mut history in histories(host, 30) {
        history.reconnect();
        let mut steps = history.set_up();
        history.random.shuffle(&mut steps);
        steps.truncate(history.random.usize(..=steps.len()));
        history.shuffle(steps);
        history.break_the_protocol();

        history.reconnect();
        let steps = history.set_up();
        history.shuffle(steps);
        history.expect_a_working_card();
        assert_eq!(history.backend.stats().get("/control/protocol_errors"), 1);
    }
}
