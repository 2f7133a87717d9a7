//! A sender, a TAP's reader and a guest that take turns on one CPU.
//!
//! All have the same real-time priority, so each runs until it sleeps or yields. The calling thread
//! is both the sender and the guest. The time for which it has yielded is the reader's.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::thread;
use std::time::{Duration, Instant};

use compare::names::{Flag, Load, Reader};
use compare::profile::Mark;
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{
    Backend, Card, Driver, Guest, Host, KernelFeature, TAP, VhostNet, VhostUser, Wire, frame,
};

use super::marks;

pub const PRIORITY: i32 = 1;
/// The frames of one `sendmmsg`.
const BURST: u64 = 32;
/// The most frames that the guest takes in a turn.
const BUFFERS: u16 = 64;
/// Linux's default. A socket that blocks would wait while its queued frames take more.
const SEND_BUFFER: u64 = 212_992;
const HEADER: usize = 12;
const BULK_FLOW: u16 = 1;
const URGENT_FLOW: u16 = 2;
/// So often that urgent frames meet the ring at every level between a wake and a stop.
const TURNS_PER_URGENT_FRAME: u64 = 3;
/// The kernel throttles real-time threads that never sleep, and its own threads need the CPU too.
const TURNS_PER_SLEEP: u64 = 20;
const SLEEP: Duration = Duration::from_millis(5);

/// What some turns came to.
#[derive(Default)]
pub struct Counts {
    /// The instructions of the sender, and of the reader.
    pub sender: u64,
    pub reader: u64,
    pub sent: u64,
    pub received: u64,
    /// The urgent frames that arrived, and the frames that the guest took while those waited.
    pub urgent: u64,
    pub ahead_of_urgent: u64,
}

/// Runs `work`, and adds its instructions to `count`.
fn counted<T>(whose: Mark, count: &mut u64, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    marks::pass(whose);
    let result = work();
    marks::pass(Mark::Pause);
    *count += u64::try_from(start.elapsed().as_nanos()).unwrap();
    result
}

/// The runs of the softirq that a wake raises.
fn transmit_softirqs() -> u64 {
    let softirqs = fs::read_to_string("/proc/softirqs").unwrap();
    let (_, counts) = softirqs.split_once("NET_TX:").unwrap();
    counts.split_whitespace().next().unwrap().parse().unwrap()
}

type Frame = [u8; frame::MIN];

enum Consumer {
    Read(File),
    Card(Box<dyn Card>),
}

impl Consumer {
    fn start(host: &Host, reader: Reader, queue: File) -> Self {
        let driver = Driver { rx_buffers: BUFFERS, ..Driver::default() };
        match reader {
            Reader::Read => {
                sys::set_header_len(&queue, HEADER.try_into().unwrap());
                Self::Read(queue)
            }
            Reader::VhostNet => Self::Card(Box::new(VhostNet::start(&queue, &driver))),
            Reader::Backend => {
                // All that the backend decides by the clock is off, or two kernels would get
                // different loads.
                let io = if KernelFeature::IoUring.is_present() { "uring" } else { "plain" };
                let options = format!(
                    "--io {io} --busy-poll off --rx-limit off --aqm off --stall-timeout off"
                );
                let backend = Backend::start_on_queues(host, [&queue], &options);
                let guest = Guest::with(&backend, driver);
                Self::Card(Box::new(VhostUser { guest, backend }))
            }
        }
    }

    /// The reader's turn and then the guest's. The reader's instructions are added to `count`.
    fn take(&mut self, count: &mut u64) -> Vec<Frame> {
        let mut frames = Vec::with_capacity(BUFFERS.into());
        match self {
            Self::Read(queue) => counted(Mark::Reader, count, || {
                let mut buffer = [0; HEADER + frame::MIN];
                while frames.len() < BUFFERS.into() && queue.read(&mut buffer).is_ok() {
                    frames.push(*buffer.last_chunk().unwrap());
                }
            }),
            Self::Card(card) => {
                counted(Mark::Reader, count, thread::yield_now);
                while let Some(received) = card.rx().take() {
                    frames.push(*received.frame().first_chunk().unwrap());
                }
                card.rx().refill();
                counted(Mark::Reader, count, thread::yield_now);
            }
        }
        frames
    }
}

pub struct Turns {
    consumer: Consumer,
    load: Load,
    bulk: Wire,
    burst: Vec<Vec<u8>>,
    urgent: Wire,
    turn: u64,
    sent: u64,
    received: u64,
    /// For each urgent frame on its way, by its number: `received` when it was sent.
    waiting: HashMap<u64, u64>,
}

impl Turns {
    /// The TAP has the kernel's own ring and qdisc. A kernel that lacks the flag ignores it.
    pub fn start(host: &Host, reader: Reader, flag: Flag, load: Load) -> Self {
        let flags = if flag == Flag::On { TAP_FLAGS | IFF_BACKPRESSURE } else { TAP_FLAGS };
        let queue = sys::open_tap(TAP, flags);
        host.sh(&format!(
            "tc qdisc replace dev {TAP} root pfifo_fast; ip link set {TAP} txqueuelen 1000 up"
        ));
        sys::set_fifo_priority(0, PRIORITY);
        Self {
            consumer: Consumer::start(host, reader, queue),
            load,
            bulk: Wire::sender(TAP).unlimited(),
            burst: (0..BURST).map(|number| frame::build(BULK_FLOW, number, frame::MIN)).collect(),
            urgent: Wire::sender(TAP).unlimited().interactive(),
            turn: 0,
            sent: 0,
            received: 0,
            waiting: HashMap::new(),
        }
    }

    /// Takes as many turns as bring `frames` to the guest, if no queue is stuck.
    pub fn run(&mut self, frames: u64) -> Counts {
        let mut counts = Counts::default();
        for _ in 0..self.turns_for(frames) {
            self.begin_turn();
            self.send(&mut counts);
            self.receive(&mut counts);
        }
        counts
    }

    /// The same, for the mean of the frames from one wake to the next. `None` without wakes.
    pub fn frames_per_wake(&mut self, frames: u64) -> Option<f64> {
        let mut counts = Counts::default();
        // For each turn that had wakes: the frames so far, and its wakes.
        let mut turns = Vec::new();
        for _ in 0..self.turns_for(frames) {
            self.begin_turn();
            self.send(&mut counts);
            // The sender raises the same softirq when the qdisc takes a frame back.
            let before = transmit_softirqs();
            self.receive(&mut counts);
            let wakes = transmit_softirqs() - before;
            if wakes > 0 {
                turns.push((counts.received, wakes));
            }
        }
        let ((first, _), later) = turns.split_first()?;
        let (last, _) = later.last()?;
        let wakes: u64 = later.iter().map(|(_, wakes)| wakes).sum();
        Some((last - first) as f64 / wakes as f64)
    }

    fn turns_for(&self, frames: u64) -> u64 {
        frames / if self.load == Load::Rest { BURST } else { BUFFERS.into() }
    }

    fn begin_turn(&mut self) {
        self.turn += 1;
        if self.turn.is_multiple_of(TURNS_PER_SLEEP) {
            thread::sleep(SLEEP);
        }
    }

    /// Under a backlog it offers twice what the guest takes, unless its socket is full.
    fn send(&mut self, counts: &mut Counts) {
        let (sent_before, mut bursts) = (counts.sent, 1);
        if self.load == Load::Backlog {
            bursts = 2 * u64::from(BUFFERS) / BURST;
            if self.turn.is_multiple_of(TURNS_PER_URGENT_FRAME) {
                let frame = [frame::build(URGENT_FLOW, self.turn, frame::MIN)];
                counted(Mark::Sender, &mut counts.sender, || self.urgent.send_all(&frame));
                self.waiting.insert(self.turn, self.received);
                counts.sent += 1;
            }
        }
        for _ in 0..bursts {
            if self.bulk.unsent_bytes() >= SEND_BUFFER {
                break;
            }
            counted(Mark::Sender, &mut counts.sender, || self.bulk.send_all(&self.burst));
            counts.sent += BURST;
        }
        self.sent += counts.sent - sent_before;
    }

    fn receive(&mut self, counts: &mut Counts) {
        for received in self.consumer.take(&mut counts.reader) {
            if frame::flow(&received) == URGENT_FLOW {
                let received_then = self.waiting.remove(&frame::number(&received)).unwrap();
                counts.ahead_of_urgent += self.received - received_then;
                counts.urgent += 1;
            }
            self.received += 1;
            counts.received += 1;
        }
    }

    /// Drains the queues, and says what share of all frames never came.
    pub fn percent_lost(mut self) -> f64 {
        loop {
            let mut counts = Counts::default();
            thread::sleep(SLEEP);
            self.receive(&mut counts);
            if counts.received == 0 {
                return 100.0 * (self.sent - self.received) as f64 / self.sent as f64;
            }
        }
    }
}
