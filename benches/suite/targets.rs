//! The ratios that the project is judged by.

use crate::results::{Results, figure, interval, markdown, median, summary};
use crate::timing::{BARE, TIME};
use crate::{
    bridge, coalesce, cost, delay, fleet, flood, instructions, lone, neighbour, overhead, polling,
    rate, shaping, sharing, slow_guest, tcp, upgrade,
};

#[derive(Clone, Copy)]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

use Bound::*;

struct Table<'a> {
    results: &'a Results,
    lines: Vec<Vec<String>>,
    missed: usize,
}

impl Table<'_> {
    fn line(&mut self, label: String, samples: &[f64], bound: Bound) {
        let (target, met) = match bound {
            AtMost(most) => (format!("{most} or less"), median(samples) <= most),
            AtLeast(least) => (format!("{least} or more"), median(samples) >= least),
        };
        if !samples.is_empty() {
            self.missed += usize::from(!met);
            self.lines.push(vec![
                label,
                summary(samples),
                interval(samples).map(|ends| ends.map(figure).join("-")).unwrap_or_default(),
                target,
                if met { "met" } else { "MISSED" }.into(),
            ]);
        }
    }

    fn ratio(
        &mut self,
        [scenario, case, metric]: [&str; 3],
        above: &str,
        below: &str,
        bound: Bound,
    ) {
        let ratios =
            self.results.ratios([scenario, case, above, metric], [scenario, case, below, metric]);
        self.line(format!("{case}, {metric}: {above} / {below}"), &ratios, bound);
    }

    fn value(&mut self, [scenario, case, metric]: [&str; 3], contestant: &str, bound: Bound) {
        self.line(
            format!("{case}, {metric}: {contestant}"),
            self.results.samples([scenario, case, contestant, metric]),
            bound,
        );
    }
}

/// The table, and how many of its targets were missed.
pub fn table(results: &Results) -> (String, usize) {
    let mut table = Table {
        results,
        missed: 0,
        lines: vec![
            ["measure", "measured", "95% interval", "target", ""].map(String::from).to_vec(),
        ],
    };
    for (case, baseline, most) in [
        ("RX 60", BARE, 1.0),
        ("RX 1514", BARE, 1.0),
        ("RX 65000", cost::MANY_BUFFERS, 1.05),
        ("TX 60", BARE, 0.85),
        ("TX 1514", BARE, 0.85),
        ("TX 65000", cost::MANY_BUFFERS, 1.05),
    ] {
        table.ratio(["cost", case, TIME], "backend", baseline, AtMost(most));
        let most = if case.ends_with(" 60") { 1.0 } else { 1.05 };
        table.ratio(["cost", case, TIME], "backend", "peer", AtMost(most));
        table.ratio(["cost", case, TIME], "backend", coalesce::OFF.0, AtMost(1.03));
    }
    for (case, most) in [("RX 60", 1.25), ("TX 60", 1.45)] {
        table.ratio(
            ["instructions", case, instructions::COUNT],
            "backend",
            "vhost-net",
            AtMost(most),
        );
    }
    for case in ["RX 60", "RX 1514", "TX 60", "TX 1514"] {
        let count = ["instructions", case, instructions::COUNT];
        table.ratio(count, instructions::FILTERED, "backend", AtMost(1.10));
    }
    for (load, most) in coalesce::MERGEABLE {
        if let Some(most) = most {
            table.ratio(["coalesce", load.name, TIME], "backend", BARE, AtMost(most));
        }
        table.ratio(["coalesce", load.name, TIME], "backend", coalesce::ON, AtMost(1.1));
    }
    for load in coalesce::UNMERGEABLE {
        table.ratio(["coalesce", load.name, TIME], "backend", coalesce::OFF.0, AtMost(1.03));
    }
    for load in coalesce::STREAMS {
        let count = ["instructions", load.name, instructions::COUNT];
        table.ratio(count, "backend", "vhost-net", AtMost(1.0));
    }
    table.ratio(["instructions", lone::CASE, instructions::COUNT], "backend", BARE, AtMost(1.25));
    table.ratio(["lone", lone::CASE, lone::CPU_TIME], "backend", BARE, AtMost(1.1));
    table.value(["delay", slow_guest::CASE, delay::MEDIAN], "backend", AtMost(25.0));
    table.ratio(["overhead", "idle", overhead::ROUND_TRIP], coalesce::ON, "backend", AtMost(1.05));
    table.ratio(["delay", delay::LARGE, delay::MEDIAN], "backend", coalesce::OFF.0, AtMost(1.2));
    table.ratio(["cost", "RX 60", TIME], "rx-limit off", "backend", AtLeast(0.95));
    for case in [
        "software guest, 1 sender",
        "software guest, 2 senders",
        "real guest, 1 sender",
        "real guest, 2 senders",
    ] {
        table.ratio(["flood", case, flood::RECEIVED], "backend", "backend, off", AtLeast(0.95));
        if case.ends_with("1 sender") {
            table.value(["flood", case, flood::TAP_DROPS], "backend", AtMost(0.0));
            table.value(["flood", case, flood::LOST], "qdisc pfifo", AtMost(0.0));
            table.ratio(["flood", case, flood::RECEIVED], "backend", "rx-limit off", AtLeast(0.95));
        }
    }
    let one_sender = ["flood", "software guest, 1 sender", flood::RECEIVED];
    table.ratio(one_sender, "flag alone", "backend, off", AtLeast(0.95));
    for case in ["in, 1 stream", "in, 8 streams", "out, 1 stream", "out, 8 streams"] {
        table.ratio(["tcp", case, tcp::RATE], "backend", "QEMU tap", AtLeast(1.2));
        table.ratio(["tcp", case, tcp::RATE], "backend", "passt", AtLeast(1.0));
        table.ratio(["tcp", case, tcp::RATE], "backend", coalesce::OFF.0, AtLeast(0.97));
        table.ratio(["tcp", case, tcp::RATE], "backend", "backend, off", AtLeast(0.95));
        table.ratio(["tcp", case, tcp::RATE], "pinned", "pinned, off", AtLeast(0.95));
    }
    for way in ["in", "out"] {
        let loaded = format!("{way}, 1 stream{}", tcp::LOADED);
        table.ratio(["tcp", &loaded, tcp::RATE], "backend", "QEMU tap", AtLeast(1.0));
        table.ratio(["tcp", &loaded, tcp::RATE], "backend", "passt", AtLeast(1.0));
        let plain = format!("{way}, 1 stream, no offloads");
        table.ratio(["tcp", &plain, tcp::RATE], "backend", "QEMU tap", AtLeast(1.2));
        table.ratio(["tcp", &plain, tcp::RATE], "backend", coalesce::OFF.0, AtLeast(0.97));
    }
    table.ratio(["overhead", "idle", overhead::ROUND_TRIP], "backend", "io plain", AtMost(1.1));
    for (case, metric, baseline, most) in [
        (polling::DENSE, overhead::ROUND_TRIP, polling::SPINNING, 1.15),
        (polling::DENSE, overhead::ROUND_TRIP, polling::SLEEPING, 1.0),
        (polling::THINKING, overhead::ROUND_TRIP, polling::SPINNING, 1.15),
        (polling::SPARSE, polling::CPU, polling::SLEEPING, 1.05),
        (polling::SPARSE_BOTH_WAYS, polling::CPU, polling::SLEEPING, 1.05),
        (polling::CROWDED, polling::MEAN, polling::SLEEPING, 1.0),
    ] {
        table.ratio(["polling", case, metric], polling::AUTO, baseline, AtMost(most));
    }
    table.value(["polling", polling::IDLE, polling::CPU], polling::AUTO, AtMost(0.0));
    table.value(["overhead", "4 busy pairs", overhead::MEMORY], "backend", AtMost(8.0));
    // The fair queue's 32 MiB come on top.
    table.value(["overhead", "4 busy pairs", overhead::MEMORY], "aqm", AtMost(40.0));

    let paced = |metric| ["delay", delay::PACED, metric];
    for (contestant, least) in [("backend", 10.0), ("txqueuelen 16", 18.0)] {
        table.ratio(paced(delay::MEDIAN), "stock", contestant, AtLeast(least));
        table.ratio(paced(delay::RATE), contestant, "stock", AtLeast(0.95));
        table.value(paced(flood::TAP_DROPS), contestant, AtMost(0.0));
        table.value(paced(delay::PROBES), contestant, AtLeast(100.0));
    }
    table.value(paced(delay::LOST), "qdisc pfifo", AtMost(0.0));
    table.ratio(paced(delay::MEDIAN), "stock", "aqm", AtLeast(10.0));
    table.value(paced(delay::PROBES), "aqm", AtLeast(99.0));
    table.ratio(paced(delay::MEDIAN), "mixed sizes", "backend", AtMost(1.2));
    for (case, _) in delay::other_drivers() {
        table.ratio(["delay", case, delay::RATE], "backend", "rx-limit off", AtLeast(0.95));
        table.ratio(["delay", case, delay::MEDIAN], "backend", "rx-limit off", AtMost(0.5));
    }
    let real = |metric| ["delay", delay::REAL, metric];
    table.ratio(real(delay::RATE), "aqm", "stock", AtLeast(0.95));
    for case in sharing::CASES {
        table.ratio(["sharing", case.name, delay::RATE], "aqm", "stock", AtLeast(0.95));
    }
    for contestant in ["backend", "aqm"] {
        table.ratio(real(delay::MEDIAN), "stock", contestant, AtLeast(5.0));
    }
    table.value(real(delay::PROBES), "aqm", AtLeast(99.0));
    for (case, _) in neighbour::BEHAVIOURS {
        table.value(["neighbour", case, neighbour::THROUGH], "backend", AtLeast(99.0));
    }
    table.value(["bridge", bridge::UDP, bridge::LOST], bridge::SNDBUF, AtMost(0.0));
    for (case, _) in bridge::RECEIVERS {
        table.value(["bridge", case, bridge::HELD], bridge::SNDBUF, AtMost(4.0));
    }
    for case in ["TX 60", "TX 1514", "TX 65000"] {
        table.ratio(["cost", case, TIME], cost::SNDBUF, "backend", AtMost(1.03));
    }
    for (direction, (limit, _)) in itertools::iproduct!(rate::DIRECTIONS, rate::LIMITS) {
        table.value(["rate", direction, rate::ERROR], limit, AtMost(2.0));
    }
    for ((limit, _, most), contestant) in
        itertools::iproduct!(shaping::DOWNLOADS, shaping::DEFAULTS)
    {
        let download = |metric| ["shaping", limit, metric];
        table.value(download(delay::MEDIAN), contestant, AtMost(most));
        table.value(download(shaping::EARLY), contestant, AtMost(most));
        table.value(download(shaping::SHARE), contestant, AtLeast(0.93));
        table.value(download(shaping::BLAME), contestant, AtMost(0.0));
    }
    for ((case, ..), contestant) in itertools::iproduct!(shaping::FLOODS, shaping::DEFAULTS) {
        table.value(["shaping", case, delay::MEDIAN], contestant, AtMost(25.0));
        table.value(["shaping", case, shaping::BLAME], contestant, AtMost(0.0));
    }
    table.ratio(paced(delay::MEDIAN), "backend", "peer", AtMost(1.05));
    let drops = |contestant| {
        results.samples(["coupling", "2 threads, queue_xmit", contestant, flood::TAP_DROPS])
    };
    let excess = Vec::from_iter(
        drops("backend").iter().zip(drops("vhost-net")).map(|(ours, theirs)| ours - theirs),
    );
    table.line(
        "2 threads, queue_xmit, TAP dropped/s: backend - vhost-net".into(),
        &excess,
        AtMost(0.0),
    );
    for (case, _) in upgrade::CASES {
        table.value(["upgrade", case, upgrade::PAUSE], "take-over", AtMost(10.0));
    }
    for state in fleet::STATES {
        table.value(["fleet", fleet::CASE, fleet::TIME], state, AtMost(1000.0));
    }
    (
        if table.lines.len() > 1 { markdown("targets", &table.lines) } else { String::new() },
        table.missed,
    )
}
