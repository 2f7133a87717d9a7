//! The host's end of the traffic with a real guest.

use std::net::{Shutdown, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rig::{Drops, Host, TIMEOUT, Wire, frame, wait_until};
use serde_json::Value;

use crate::stream::{self, Datagrams};
use crate::{GUEST, Vm};

/// The port of `agent echo`.
pub const ECHO_PORT: u16 = 7;
/// The UDP port of `agent reflect`.
pub const REFLECT_PORT: u16 = 8;
/// The TCP port of `agent sink`.
pub const REPORT_PORT: u16 = 9;

fn connect(address: &str, port: u16) -> TcpStream {
    let connection = TcpStream::connect((address, port)).unwrap();
    connection.set_read_timeout(Some(TIMEOUT)).unwrap();
    connection.set_write_timeout(Some(TIMEOUT)).unwrap();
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

/// Sends 4 MiB to `agent echo` and back over UDP. None may be lost.
pub fn echo_datagrams() {
    let socket = UdpSocket::bind(("0.0.0.0", 0)).unwrap();
    socket.connect((GUEST, ECHO_PORT)).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let (reader, (returned, returns)) = (Datagrams(&socket).reader(), mpsc::channel());
    thread::scope(|scope| {
        let read = scope.spawn(move || stream::check(reader, |_| returned.send(()).unwrap()));
        let more = |written| written == 0 || (returns.recv().is_ok() && written < 4 << 20);
        stream::write(Datagrams(&socket), more);
        socket.send(&[]).unwrap();
        assert_eq!(read.join().unwrap(), 4 << 20);
    });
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
    /// What has come since the last look.
    pub fn take() -> Self {
        let report: Value =
            serde_json::from_reader(std::io::BufReader::new(connect(GUEST, REPORT_PORT))).unwrap();
        Self {
            flows: report["flows"].as_array().unwrap().iter().filter_map(Value::as_u64).collect(),
            reordered: report["reordered"].as_u64().unwrap(),
        }
    }

    /// Collects until `count` frames have come.
    #[track_caller]
    pub fn collect(count: u64) -> Self {
        let mut sink = Self::default();
        wait_until("the guest has all frames", || {
            let more = Self::take();
            sink.flows.extend(more.flows);
            sink.reordered += more.reordered;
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

/// Lets pings pass a flood on `device`. fq_codel does that by itself, and a fifo needs HTB.
pub fn favour_sparse_flows(host: &Host, device: &str) {
    if host.qdisc(device).kind != "fq_codel" {
        prioritise(host, device);
    }
}

/// Floods `device` with the shortest frames, in HTB class 1:20, and returns how many were sent.
pub fn flood(device: &str, senders: u16, duration: Duration) -> u64 {
    thread::scope(|scope| {
        let flood = |flow| {
            scope.spawn(move || {
                Wire::sender(device).in_class(0x20).flood(flow, &[frame::MIN], None, duration)
            })
        };
        let senders: Vec<_> = (1..=senders).map(flood).collect();
        senders.into_iter().map(|sender| sender.join().unwrap()).sum()
    })
}

/// Runs `traffic`, and also returns how many frames the guest's driver took from it.
pub fn count<T>(vm: &mut Vm, traffic: impl FnOnce() -> T) -> (T, u64) {
    // Without a listener the guest would answer with ICMP. It drops what this one does not read.
    vm.sh("pidof agent || agent deaf");
    vm.count_on(0, traffic)
}

/// Returns once the guest's iperf3 server is ready for a client.
pub fn await_iperf(vm: &mut Vm) {
    vm.sh("until netstat -ltn | grep -q :5201 && ! netstat -tn | grep -q ESTABLISHED; do sleep 0.1; done");
}

/// The round trip in milliseconds of each ping to the guest, or nothing if it was lost.
pub fn ping(host: &Host, count: usize, interval: Duration) -> Vec<Option<f64>> {
    let (interval, wait) =
        (interval.as_secs_f64(), rig::lab::stretched(Duration::from_secs(1)).as_secs());
    let output = host.sh(&format!("ping -n -c {count} -i {interval:.3} -W {wait} {GUEST} || true"));
    let mut pings = vec![None; count];
    for line in output.lines() {
        let field = |name| line.split(' ').find_map(|word| word.strip_prefix(name));
        if let (Some(number), Some(time)) = (field("icmp_seq="), field("time=")) {
            pings[number.parse::<usize>().unwrap() - 1] = time.parse().ok();
        }
    }
    pings
}

/// A flood from one sender, with pings meanwhile.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The frames that the host sent, pings included.
    pub sent: u64,
    /// The frames that the guest's driver took.
    pub received: u64,
    /// Where the host dropped frames.
    pub drops: Drops,
    /// As [`ping`] returns them.
    pub pings: Vec<Option<f64>>,
}

impl Trial {
    /// How many pings are sent.
    pub const PINGS: usize = 100;

    /// Floods the guest through `device`.
    pub fn run(host: &Host, vm: &mut Vm, device: &str, duration: Duration) -> Self {
        // The guest learns the host's address now, since a flood can drop the answer to its ARP.
        host.sh(&format!("ping -n -c 1 -w 60 {GUEST}"));
        // The pings begin once the queues have filled, and end before the flood does.
        let pings = || {
            thread::sleep(duration / 10);
            ping(host, Self::PINGS, duration.mul_f64(0.7 / Self::PINGS as f64))
        };
        let before = host.drops(device);
        let ((sent, pings), received) = count(vm, || {
            thread::scope(|scope| {
                let pings = scope.spawn(pings);
                (flood(device, 1, duration), pings.join().unwrap())
            })
        });
        Self {
            sent: sent + Self::PINGS as u64,
            received,
            drops: host.drops(device) - before,
            pings,
        }
    }

    /// The frames that never reached the guest.
    pub fn lost(&self) -> u64 {
        self.sent.saturating_sub(self.received)
    }
}
