//! A TAP under test, and its readers.

use std::fs::{self, File};
use std::thread;
use std::time::{Duration, Instant};

use rig::frame::{self, Checker};
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Backend, Card, Driver, Guest, Host, TAP, VhostNet, VhostUser, Wire};

/// After this long, a queue counts as stuck.
const STUCK: Duration = Duration::from_secs(10);
/// The most frames that either reader takes at once.
pub const MAX_BATCH: u16 = 64;

/// The way in which frames leave the TAP's ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Reader {
    /// The backend.
    Read,
    VhostNet,
}

/// Waits for something that the kernel owes.
#[track_caller]
pub fn expect(complaint: &str, condition: impl FnMut() -> bool) {
    assert!(rig::holds_within(STUCK, condition), "{complaint}");
}

/// A multiqueue TAP with one queue, behind a qdisc that drops nothing.
pub struct Subject<'h> {
    pub host: &'h Host,
    pub queue: File,
    reader: Reader,
    /// It never blocks.
    wire: Wire,
}

impl<'h> Subject<'h> {
    pub const FLAGS: i32 = TAP_FLAGS | libc::IFF_MULTI_QUEUE | IFF_BACKPRESSURE;

    pub fn new(host: &'h Host, reader: Reader, ring: u64) -> Self {
        Self::with(host, reader, ring, Self::FLAGS, "pfifo limit 100000")
    }

    pub fn with(host: &'h Host, reader: Reader, ring: u64, flags: i32, qdisc: &str) -> Self {
        let queue = sys::open_tap(TAP, flags);
        host.sh(&format!("tc qdisc replace dev {TAP} root {qdisc}; ip link set {TAP} up"));
        let subject = Self { host, queue, reader, wire: Wire::sender(TAP).unlimited() };
        subject.resize(ring);
        subject
    }

    pub fn resize(&self, ring: u64) {
        fs::write(format!("/sys/class/net/{TAP}/tx_queue_len"), ring.to_string()).unwrap();
    }

    /// A reader whose guest takes all that comes.
    pub fn reader(&self) -> Box<dyn Card> {
        self.reader_with(MAX_BATCH, Driver::default())
    }

    /// A reader that holds one batch, and takes the next when the guest posts its `batch` buffers.
    pub fn stepping_reader(&self, batch: u16) -> Box<dyn Card> {
        let driver =
            Driver { rx_buffers: batch, refill_at: batch, prefilled: false, ..Driver::default() };
        self.reader_with(batch, driver)
    }

    fn reader_with(&self, batch: u16, driver: Driver) -> Box<dyn Card> {
        if self.reader == Reader::VhostNet {
            return Box::new(VhostNet::start(&self.queue, &driver));
        }
        let options = format!("--batch {batch} --rx-limit off --aqm off --stall-timeout off");
        let backend = Backend::start_on_queues(self.host, [&self.queue], &options);
        Box::new(VhostUser { guest: Guest::with(&backend, driver), backend })
    }

    /// Sends `count` frames, numbered from 0.
    pub fn send(&self, flow: u16, count: u64) {
        self.wire.send_flow(flow, 0..count, frame::MIN);
    }

    /// A measure of the frames from `send` that are still in the qdisc.
    pub fn backlog(&self) -> u64 {
        self.wire.unsent_bytes()
    }

    pub fn dropped(&self) -> u64 {
        self.host.link(TAP, "statistics/tx_dropped")
    }

    /// Sends `extra` frames more than the ring holds to a paused reader, which stops the queue.
    /// Returns the backlog.
    #[track_caller]
    pub fn fill(&self, flow: u16, ring: u64, extra: u64) -> u64 {
        let dropped = self.dropped();
        self.send(flow, ring + extra);
        assert_eq!(self.dropped(), dropped, "a full ring of {ring} dropped frames");
        assert!(self.backlog() > 0, "a full ring of {ring} did not stop the queue");
        self.backlog()
    }

    /// Receives until each of `sent` frames has arrived or been counted as dropped since
    /// `dropped_before`, and returns how many were dropped. Each flow must be in order.
    #[track_caller]
    pub fn account(&self, card: &mut dyn Card, sent: u64, dropped_before: u64) -> u64 {
        let (mut checker, mut progress) = (Checker::default(), Instant::now());
        loop {
            while checker.frames < sent {
                let Some(received) = card.rx().receive_within(Duration::from_millis(20)) else {
                    break;
                };
                checker.check(received.frame());
                progress = Instant::now();
            }
            let dropped = self.dropped() - dropped_before;
            if checker.frames + dropped == sent {
                return dropped;
            }
            if progress.elapsed() > STUCK {
                // That frees the senders.
                self.host.sh(&format!("ip link set {TAP} down"));
                panic!(
                    "of {sent} frames, {} arrived and {dropped} were dropped; the rest are stuck, or \
                     were lost uncounted",
                    checker.frames
                );
            }
        }
    }

    /// Floods `card` from sockets that block, and returns how many frames were dropped.
    #[track_caller]
    pub fn flood(&self, card: &mut dyn Card, senders: u16, each: u64) -> u64 {
        let dropped = self.dropped();
        thread::scope(|scope| {
            for flow in 0..senders {
                scope.spawn(move || Wire::sender(TAP).send_flow(flow, 0..each, frame::MIN));
            }
            self.account(card, u64::from(senders) * each, dropped)
        })
    }

    /// Frames that are sent from now on must arrive, behind any that are left over.
    #[track_caller]
    pub fn expect_traffic(&self, card: &mut dyn Card) {
        const FLOW: u16 = 999;
        const FRAMES: u64 = 300;
        self.send(FLOW, FRAMES);
        loop {
            let frame = card.rx().receive_within(STUCK).expect("the queue stays stopped").frame();
            if (frame::flow(frame), frame::number(frame)) == (FLOW, FRAMES - 1) {
                return;
            }
        }
    }
}
