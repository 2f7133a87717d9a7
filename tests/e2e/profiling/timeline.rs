//! What `benches/trace` works out, against what the kernel and the backend must have done.

use std::time::Duration;

use rig::KernelFeature::{Backpressure, Uprobes, VhostNet};
use rig::{Host, lab};
use timeline::scenario::{GuestKind, Reader, Scenario};
use timeline::{Timeline, perfetto, picture};

use crate::support::tools::Tool;

once!(the_backend_wakes_the_queue_after_half_the_ring[Backpressure, Uprobes, Tool::Perf], vhost_net_wakes_it_for_a_batch[Backpressure, Uprobes, VhostNet, Tool::Perf]);

fn trace(host: &Host, reader: Reader, backpressure: bool) -> Timeline {
    let _turn = super::turn_with_perf();
    let (duration, data) = (lab::stretched(Duration::from_millis(300)), &host.path("perf.data"));
    let options = "--stall-timeout off";
    Scenario { guest: GuestKind::Paced, reader, backpressure, options, duration, data }
        .trace(host)
        .unwrap()
}

/// The frames in the ring at each stop, in rising order.
fn ring_at_stops(timeline: &Timeline) -> Vec<i64> {
    let level = |time| timeline.ring[timeline.ring.partition_point(|(at, _)| *at <= time) - 1].1;
    itertools::sorted(timeline.stops.iter().map(|stop| level(stop.start))).collect()
}

fn the_backend_wakes_the_queue_after_half_the_ring(host: &Host) {
    let off = trace(host, Reader::Backend, false);
    assert!(off.stops.is_empty() && off.tap_drops.len() > off.reads.len() / 10, "{off}");

    let on = trace(host, Reader::Backend, true);
    assert!(on.missing.is_empty() && on.tap_drops.is_empty() && on.stops.len() > 3, "{on}");
    assert!(on.stops.iter().any(|stop| stop.label == "vut-pair-0, in a read"), "{on}");
    // The kernel frees the ring's slots in groups, so it can be full before it holds 64.
    assert!(
        (49..=65).contains(&ring_at_stops(&on)[on.stops.len() / 2]),
        "{:?}",
        ring_at_stops(&on)
    );
    let reads = on
        .stops
        .iter()
        .map(|stop| on.reads.iter().filter(|read| (stop.start..stop.end).contains(read)).count());
    assert!((30..=33).contains(&itertools::sorted(reads).nth(on.stops.len() / 2).unwrap()), "{on}");
    let batched: i64 = on.batches.iter().map(|(_, frames)| frames).sum();
    assert!(
        batched.abs_diff(on.reads.len().try_into().unwrap()) < on.reads.len() as u64 / 5,
        "{batched}: {on}"
    );
    assert!(on.backlog.iter().any(|(_, frames)| *frames > 100) && !on.refills.is_empty());
    assert!(
        on.delivery.iter().any(|span| span.label == "at the limit")
            && on.limit.iter().all(|(_, limit)| *limit > 0)
    );

    let (stops, runs) = (on.stops.len(), [("on".to_owned(), on)]);
    let json = perfetto::trace(&runs);
    let woken = |event: &&serde_json::Value| {
        event["ph"] == "X" && event["name"].as_str().unwrap().contains(", in ")
    };
    assert_eq!(json["traceEvents"].as_array().unwrap().iter().filter(woken).count(), stops);
    picture::draw(&runs, Duration::from_secs(2), &host.path("picture.svg")).unwrap();
    assert!(
        std::fs::read_to_string(host.path("picture.svg")).unwrap().contains("woken by vut-pair-0")
    );
}

fn vhost_net_wakes_it_for_a_batch(host: &Host) {
    let on = trace(host, Reader::VhostNet, true);
    assert!(on.stops.iter().any(|stop| stop.label.ends_with("vhost-net's batch")), "{on}");
    assert!(
        on.frames_per_wake() > Some(31.0) && on.missing[0].contains("only this backend"),
        "{on}"
    );
}
