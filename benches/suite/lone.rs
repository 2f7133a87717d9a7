//! A lone request and its reply, which is what most cards carry most of the time.
//!
//! The guest sleeps on its interrupts, and asks for one on each ring as Linux's driver does. So
//! whatever moves the frames is woken twice, and signals twice, in each round trip.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, types};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Card, Driver, Host, TAP, TIMEOUT, Wire, frame};

use crate::Run;
use crate::contestant::Mover;
use crate::overhead::ROUND_TRIP;
use crate::results::median;
use crate::timing::{BARE, run_time, worker_cpu};

pub const CASE: &str = "lone round trip";
pub const CPU_TIME: &str = "CPU us";

const PAUSE: Duration = Duration::from_millis(1);
const WARM_UP: usize = 64;
const TRIPS: usize = 512;
const HEADER: usize = 12;
/// What has woken a loop.
const FRAME: u64 = 0;
const KICK: u64 = 1;

#[derive(Clone, Copy)]
pub enum Contestant {
    /// `epoll_wait`, `read`, a signal, `epoll_wait`, `write` and a signal, with no ring to serve.
    Epoll,
    /// The same, but each signal shares its entry into the kernel with the next wait.
    Uring,
    Card(Mover),
}

/// What a round trip takes.
pub struct Cost {
    /// The run time of the threads that move its frames.
    pub nanoseconds: f64,
    median: Duration,
}

/// A bare loop's part of a guest.
struct Events {
    kick: EventFd,
    rx_call: EventFd,
    tx_call: EventFd,
    done: AtomicBool,
}

fn await_interrupt(call: &EventFd) {
    let mut events = [PollFd::new(call.as_fd(), PollFlags::POLLIN)];
    assert_eq!(ppoll(&mut events, Some(TIMEOUT.into()), None), Ok(1), "no interrupt came");
    call.read().unwrap();
}

/// `guest` is called with a function that sends the request. It takes that, and sends a reply.
fn time(threads: &[u32], mut guest: impl FnMut(&dyn Fn())) -> Cost {
    sys::pin([0]);
    let (wire, request) = (Wire::duplex(TAP), frame::build(1, 0, frame::MIN));
    let mut trip = |_| {
        thread::sleep(PAUSE);
        let start = Instant::now();
        guest(&|| wire.send(&request));
        wire.try_receive(&mut [0; frame::MIN]).expect("the reply");
        start.elapsed().as_secs_f64()
    };
    (0..WARM_UP).for_each(|number| _ = trip(number));
    let before = run_time(threads);
    let times = Vec::from_iter((0..TRIPS).map(trip));
    let nanoseconds = (run_time(threads) - before) / TRIPS as f64;
    Cost { nanoseconds, median: Duration::from_secs_f64(median(&times)) }
}

fn through_card(card: &mut dyn Card) -> Cost {
    let reply = frame::build(2, 0, frame::MIN);
    // A backend signals each ring once as it starts that.
    _ = card.rx().queue.call.read();
    _ = card.tx().queue.call.read();
    time(&card.threads(), |send_request| {
        card.rx().queue.enable_interrupt();
        send_request();
        await_interrupt(&card.rx().queue.call);
        card.rx().try_receive().expect("the request");
        card.tx().queue.enable_interrupt();
        card.tx().send(&reply);
        await_interrupt(&card.tx().queue.call);
        card.tx().reclaim();
    })
}

/// Returns a function that moves a frame for what has woken a loop, and returns what to signal.
fn mover<'e>(mut tap: &'e File, events: &'e Events) -> impl FnMut(u64) -> &'e EventFd {
    let reply = [&[0; HEADER][..], &frame::build(2, 0, frame::MIN)].concat();
    let mut buffer = vec![0; 65_600];
    move |cause| {
        if cause == FRAME {
            assert_eq!(tap.read(&mut buffer).unwrap(), reply.len());
            &events.rx_call
        } else {
            assert_eq!(tap.write(&reply).unwrap(), reply.len());
            &events.tx_call
        }
    }
}

fn epoll_loop(tap: &File, events: &Events) {
    let (epoll, mut move_frame) =
        (Epoll::new(EpollCreateFlags::empty()).unwrap(), mover(tap, events));
    epoll.add(tap, EpollEvent::new(EpollFlags::EPOLLIN, FRAME)).unwrap();
    let edge = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
    epoll.add(&events.kick, EpollEvent::new(edge, KICK)).unwrap();
    let mut ready = [EpollEvent::empty()];
    while !events.done.load(SeqCst) {
        epoll.wait(&mut ready, EpollTimeout::NONE).unwrap();
        move_frame(ready[0].data()).write(1).unwrap();
    }
}

fn uring_loop(tap: &File, events: &Events) {
    static ONE: [u8; 8] = 1_u64.to_ne_bytes();
    let mut uring: IoUring =
        IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(8).unwrap();
    let mut move_frame = mover(tap, events);
    let mut requests = Vec::from([(tap.as_raw_fd(), FRAME), (events.kick.as_raw_fd(), KICK)].map(
        |(fd, cause)| {
            let poll = opcode::PollAdd::new(types::Fd(fd), libc::POLLIN.unsigned_abs().into());
            poll.multi(true).build().user_data(cause)
        },
    ));
    while !events.done.load(SeqCst) {
        // SAFETY: the only memory that they name is static.
        unsafe { uring.submission().push_multiple(&requests) }.unwrap();
        uring.submit_and_wait(1).unwrap();
        let cause = uring.completion().next().unwrap().user_data();
        let signal = opcode::Write::new(types::Fd(move_frame(cause).as_raw_fd()), ONE.as_ptr(), 8);
        requests.clear();
        requests.push(signal.build().flags(io_uring::squeue::Flags::SKIP_SUCCESS));
    }
}

fn through_loop(host: &Host, serve: fn(&File, &Events)) -> Cost {
    let tap = sys::open_tap(TAP, TAP_FLAGS | IFF_BACKPRESSURE);
    sys::set_header_len(&tap, HEADER.try_into().unwrap());
    host.sh(&format!("ip link set {TAP} up"));
    let event = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).unwrap();
    let events = Events { kick: event(), rx_call: event(), tx_call: event(), done: false.into() };
    let (sender, id) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            sender.send(nix::unistd::gettid().as_raw().cast_unsigned()).unwrap();
            serve(&tap, &events);
        });
        let cost = time(&[id.recv().unwrap()], |send_request| {
            send_request();
            await_interrupt(&events.rx_call);
            events.kick.write(1).unwrap();
            await_interrupt(&events.tx_call);
        });
        events.done.store(true, SeqCst);
        events.kick.write(1).unwrap();
        cost
    })
}

impl Contestant {
    /// Those that are wanted, and that this kernel allows.
    pub fn all(run: &mut Run<'_>, metric: &str) -> Vec<(&'static str, Self)> {
        let mut movers =
            vec![("backend", Mover::Backend("")), ("vhost-net", Mover::VhostNet(true))];
        movers.extend(Mover::peer(run));
        movers.retain(|(name, mover)| run.fields(CASE, name, *mover, metric));
        let loops = [(BARE, Self::Epoll), ("bare io_uring", Self::Uring)];
        let loops = loops.into_iter().filter(|(name, _)| run.wants(CASE, name));
        movers.into_iter().map(|(name, mover)| (name, Self::Card(mover))).chain(loops).collect()
    }

    pub fn cost(self) -> Cost {
        Host::isolated(|host| {
            sys::pin([worker_cpu()]);
            match self {
                Self::Epoll => through_loop(host, epoll_loop),
                Self::Uring => through_loop(host, uring_loop),
                Self::Card(mover) => through_card(&mut *mover.card(host, Driver::default())),
            }
        })
    }
}

pub fn measure(run: &mut Run<'_>) {
    let contestants = Contestant::all(run, CPU_TIME);
    for (name, contestant) in run.repeats(11).flat_map(|_| &contestants) {
        let Cost { nanoseconds, median } = contestant.cost();
        let metrics = [(CPU_TIME, nanoseconds / 1e3), (ROUND_TRIP, median.as_secs_f64() * 1e6)];
        run.record(CASE, name, &metrics);
    }
}
