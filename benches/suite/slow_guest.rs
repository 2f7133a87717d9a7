//! A part of `delay`: urgent frames behind TSO frames, for a guest that is slow by itself.

use std::thread;
use std::time::{Duration, Instant};

use rig::features::{GUEST_CSUM, GUEST_TSO4, MODERN};
use rig::packet::Packet;
use rig::{Driver, Host, TAP, Wire, frame, lab, sys};

use crate::Run;
use crate::contestant::Mover;
use crate::delay::{MEDIAN, delays, favour_probes};

pub const CASE: &str = "TSO, guest takes 100mbit";

/// The guest works for so long on each byte.
const BYTE_TIME: Duration = Duration::from_nanos(80);
const LEN: u32 = 64_000;
const WARM_UP: Duration = Duration::from_millis(1500);
const END: Duration = Duration::from_millis(2500);
const PROBE_FLOW: u16 = 2;

/// The guest has CPU 0, and is sent twice what it takes.
fn flood(host: &Host, name: &str, mover: Mover) -> Vec<(&'static str, f64)> {
    let [byte_time, warm_up, end] = [BYTE_TIME, WARM_UP, END].map(lab::stretched);
    let features = MODERN | GUEST_CSUM | GUEST_TSO4;
    sys::pin([1]);
    let mut card =
        mover.card(host, Driver { features, rx_layout: vec![4096], ..Driver::default() });
    sys::pin([1]);
    favour_probes(host, name, TAP);
    let payload = vec![0; LEN as usize];
    let large = Packet { tcp: true, flow: 1, segment: Some(1448), payload, ..Packet::default() };
    let (start, mut milliseconds, mut bytes) = (Instant::now(), Vec::new(), 0);
    let probes = thread::scope(|scope| {
        scope.spawn(|| {
            let (wire, large) =
                (Wire::sender(TAP).with_offloads().in_class(0x20), [large.with_header()]);
            while start.elapsed() < end {
                wire.send_all(&large);
                thread::sleep(byte_time * LEN / 2);
            }
        });
        let probes = scope.spawn(|| {
            let (wire, mut count) = (Wire::sender(TAP).in_class(0x10), 0);
            thread::sleep(warm_up);
            while start.elapsed() < end {
                wire.send_flow(PROBE_FLOW, count..count + 1, frame::MIN);
                count += 1;
                thread::sleep(lab::stretched(Duration::from_millis(10)));
            }
            usize::try_from(count).unwrap()
        });
        sys::pin([0]);
        let quiet = lab::stretched(Duration::from_millis(200));
        while let Some(received) = card.rx().receive_within(quiet) {
            let (taken, received) = (Instant::now(), received.frame());
            if frame::flow(received) == PROBE_FLOW {
                milliseconds.push(frame::age(received).as_secs_f64() * 1e3);
            }
            if (warm_up..end).contains(&(taken - start)) {
                bytes += received.len();
            }
            while taken.elapsed() < byte_time * u32::try_from(received.len()).unwrap() {}
        }
        probes.join().unwrap()
    });
    let rate = bytes as f64 * 8e-6 / (end - warm_up).as_secs_f64();
    [&delays(&milliseconds, probes)[..], &[("Mbit/s", rate)]].concat()
}

pub fn measure(run: &mut Run<'_>, movers: &[(&'static str, Mover)]) {
    for &(name, mover) in run.repeats(7).flat_map(|_| movers) {
        if run.fields(CASE, name, mover, MEDIAN) {
            run.record(CASE, name, &Host::isolated(|host| flood(host, name, mover)));
        }
    }
}
