//! The host's end of the traffic with a real guest.

use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rig::{Host, PATIENCE, Wire, frame, wait_until};
use serde_json::Value;

use crate::{GUEST, Vm, stream};

/// The TCP port of `agent echo`.
pub const ECHO_PORT: u16 = 7;
/// The TCP port of `agent sink`.
pub const REPORT_PORT: u16 = 9;

fn connect(address: &str, port: u16) -> TcpStream {
    let connection = TcpStream::connect((address, port)).unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    connection.set_write_timeout(Some(PATIENCE)).unwrap();
    connection
}

/// A TCP stream to `agent echo` and back, which both ends check byte for byte.
pub struct Echo {
    stop: Arc<AtomicBool>,
    returned: Arc<AtomicU64>,
    threads: [JoinHandle<u64>; 2],
}

impl Echo {
    /// The stream runs until `finish`, for at least `bytes` and at most 4 GiB.
    pub fn start(address: &str, bytes: u64) -> Self {
        let sending = connect(address, ECHO_PORT);
        let receiving = sending.try_clone().unwrap();
        let (stop, returned) = (Arc::<AtomicBool>::default(), Arc::<AtomicU64>::default());
        let (stopped, count) = (stop.clone(), returned.clone());
        let threads = [
            thread::spawn(move || {
                let written = stream::write(&sending, |written| {
                    written < bytes || (!stopped.load(Relaxed) && written < 4 << 30)
                });
                sending.shutdown(Shutdown::Write).unwrap();
                written
            }),
            thread::spawn(move || {
                stream::check(&receiving, |block| _ = count.fetch_add(block.len() as u64, Relaxed))
            }),
        ];
        Self { stop, returned, threads }
    }

    /// Waits until more has come back than the buffers on the way can hold.
    #[track_caller]
    pub fn expect_progress(&self) {
        let goal = self.returned.load(Relaxed) + (2 << 20);
        wait_until("the stream moves", || {
            assert!(!self.threads[1].is_finished(), "the stream has ended");
            self.returned.load(Relaxed) >= goal
        });
    }

    /// Ends the stream. All of it must come back.
    #[track_caller]
    pub fn finish(self) {
        self.stop.store(true, Relaxed);
        let [written, read] = self.threads.map(|thread| thread.join().unwrap());
        assert_eq!(written, read);
    }
}

/// Sends 8 MiB to `agent echo` and back.
#[track_caller]
pub fn echo(address: &str) {
    Echo::start(address, 8 << 20).finish();
}

/// What `agent sink` has received.
#[derive(Debug, Default)]
pub struct Sink {
    /// The flow of each frame, in the order of arrival.
    pub flows: Vec<u64>,
    /// The frames that came after a later one of their flow.
    pub reordered: u64,
}

impl Sink {
    /// Collects until `count` frames have come.
    #[track_caller]
    pub fn collect(count: u64) -> Self {
        let mut sink = Self::default();
        wait_until("the guest has all frames", || {
            let report: Value =
                serde_json::from_reader(std::io::BufReader::new(connect(GUEST, REPORT_PORT)))
                    .unwrap();
            sink.flows.extend(report["flows"].as_array().unwrap().iter().filter_map(Value::as_u64));
            sink.reordered += report["reordered"].as_u64().unwrap();
            sink.flows.len() as u64 >= count
        });
        assert_eq!(sink.flows.len() as u64, count);
        sink
    }
}

/// Gives `device` an HTB qdisc that limits no rate. Class 1:10, the default, goes before 1:20.
pub fn prioritise(host: &Host, device: &str) {
    let class = |minor, priority| {
        format!(
            "tc class add dev {device} parent 1: classid 1:{minor} htb rate 100gbit burst 10m cburst 10m quantum 1514 prio {priority}
             tc qdisc add dev {device} parent 1:{minor} pfifo limit 10000\n"
        )
    };
    host.sh(&format!(
        "tc qdisc replace dev {device} root handle 1: htb default 10\n{}{}",
        class(10, 0),
        class(20, 1)
    ));
}

/// The outcome of a flood.
#[derive(Clone, Debug)]
pub struct Flood {
    /// The frames that the host sent.
    pub sent: u64,
    /// The frames that the guest's driver took.
    pub received: u64,
    /// The round trips of the pings that came back meanwhile, in rising order.
    pub pings: Vec<Duration>,
}

/// Floods the guest through `device` from `senders` threads, and pings it `pings` times meanwhile.
/// The pings have the HTB class 1:10 and the flood 1:20, if there are such classes.
pub fn flood(
    host: &Host,
    vm: &mut Vm,
    device: &str,
    senders: u16,
    pings: u32,
    duration: Duration,
) -> Flood {
    // Without a listener the guest would answer with ICMP. It drops what this one does not read.
    vm.sh(&format!("pidof nc || {{ nc -u -l -p {} -e sleep 1d > /dev/null 2>&1 & }}", frame::PORT));
    let before = vm.frames()[0];
    let (sent, pings) = thread::scope(|scope| {
        let flood = |flow| {
            scope.spawn(move || {
                Wire::sender(device).in_class(0x20).flood(flow, &[frame::MIN], None, duration)
            })
        };
        let senders: Vec<_> = (1..=senders).map(flood).collect();
        let pings = if pings > 0 { ping(host, pings, duration) } else { Vec::new() };
        (senders.into_iter().map(|sender| sender.join().unwrap()).sum(), pings)
    });
    let mut after = 0;
    wait_until("the flood has drained", || std::mem::replace(&mut after, vm.frames()[0]) == after);
    Flood { sent, received: (after - before).saturating_sub(pings.len() as u64), pings }
}

/// Pings the guest `count` times over most of `duration`, and returns the round trips in order.
pub fn ping(host: &Host, count: u32, duration: Duration) -> Vec<Duration> {
    let interval = (duration * 9 / 10 / count).as_secs_f64();
    let output = host.sh(&format!("ping -n -c {count} -i {interval:.3} -W 1 {GUEST} || true"));
    let milliseconds = output
        .lines()
        .filter_map(|line| line.split_once("time=")?.1.strip_suffix(" ms")?.parse::<f64>().ok());
    let mut times: Vec<_> = milliseconds.map(|ms| Duration::from_secs_f64(ms / 1e3)).collect();
    times.sort();
    times
}
