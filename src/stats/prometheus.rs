//! Reports in Prometheus's text format. The metric names must stay.

use std::fmt::{self, Display, Formatter, Write};

use super::counter::Counter;
use super::counters::{QueueStats, RxStats};
use super::delay::DelayHistogram;
use super::report::{DeviceStats, FilterStats, FrontEnd, LimitStats, Report};

/// A metric's name, its help text, and where its value is.
type Metric<T> = (&'static str, &'static str, fn(&T) -> &Counter);

const QUEUE: [Metric<QueueStats>; 8] = [
    ("taken_frames_total", "Frames taken from their source.", |queue| &queue.taken),
    ("frames_total", "Frames delivered.", |queue| &queue.frames),
    ("trips_total", "Reads or writes of the TAP.", |queue| &queue.trips),
    ("bytes_total", "Bytes delivered.", |queue| &queue.bytes),
    ("held_frames", "Frames waiting in the backend.", |queue| &queue.held),
    ("kicks_total", "Wake-ups by the guest.", |queue| &queue.kicks),
    ("interrupts_total", "Interrupts sent to the guest.", |queue| &queue.interrupts),
    ("ring_faults_total", "Times a ring was put out of service.", |queue| &queue.faults),
];

const RX: [Metric<RxStats>; 7] = [
    ("stops_total", "Times intake from the TAP stopped.", |rx| &rx.stops),
    ("wakes_total", "Times intake from the TAP woke.", |rx| &rx.wakes),
    ("rx_limit_frames", "The limit on frames in flight, or 0.", |rx| &rx.limit),
    ("stalls_total", "Times the stall timeout expired.", |rx| &rx.stalls),
    ("slow_spells_total", "Times the guest was too slow for backpressure.", |rx| &rx.slow_spells),
    ("ecn_marks_total", "Frames marked by the built-in queue.", |rx| &rx.ecn_marks),
    ("direct_frames_total", "Frames read straight into the guest.", |rx| &rx.direct_frames),
];

/// The metrics of any number of backends. The format wants the samples of each metric together.
#[derive(Default)]
pub struct Metrics {
    families: Vec<Family>,
    /// The metric being written, and the labels of the backend being added.
    current: usize,
    identity: Vec<String>,
}

struct Family {
    name: &'static str,
    help: &'static str,
    samples: String,
}

fn label(name: &str, text: &str) -> String {
    format!("{name}=\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

impl Display for Metrics {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        for Family { name, help, samples } in &self.families {
            let kind = match *name {
                "batch_frames" | "delay_seconds" => "histogram",
                _ if name.ends_with("_total") => "counter",
                _ => "gauge",
            };
            writeln!(out, "# HELP vhost_user_tap_{name} {help}")?;
            write!(out, "# TYPE vhost_user_tap_{name} {kind}\n{samples}")?;
        }
        Ok(())
    }
}

impl Metrics {
    /// Says whether the backend on `socket` has answered.
    pub fn add_up(&mut self, socket: &str, up: bool) -> fmt::Result {
        self.identity = vec![label("socket", socket)];
        self.metric("up", "Whether the backend answered.");
        self.sample("", &[], u8::from(up))
    }

    /// In a fleet the `socket` tells backends apart, since each namespace may have a `tap0`.
    pub fn add(&mut self, report: &Report, socket: Option<&str>) -> fmt::Result {
        self.identity = vec![label("tap", &report.tap.name)];
        self.identity.extend(socket.map(|socket| label("socket", socket)));
        self.backend(report)?;
        report.tap.device.iter().try_for_each(|device| self.device(device))?;
        self.queues(report)?;
        self.intake(report)?;
        self.delays(report)?;
        self.send_buffers(report)?;
        self.memory(report)?;
        self.tenant(report)?;
        self.busy_polls(report)
    }

    fn metric(&mut self, name: &'static str, help: &'static str) {
        self.current =
            self.families.iter().position(|family| family.name == name).unwrap_or_else(|| {
                self.families.push(Family { name, help, samples: String::new() });
                self.families.len() - 1
            });
    }

    fn sample(
        &mut self,
        suffix: &str,
        labels: &[(&str, &dyn Display)],
        value: impl Display,
    ) -> fmt::Result {
        let own = labels.iter().map(|(name, text)| label(name, &text.to_string()));
        let labels = Vec::from_iter(self.identity.iter().cloned().chain(own)).join(",");
        let Family { name, samples, .. } = &mut self.families[self.current];
        writeln!(samples, "vhost_user_tap_{name}{suffix}{{{labels}}} {value}")
    }

    fn backend(&mut self, report: &Report) -> fmt::Result {
        let Report { version, modes, front_end, control, tap, .. } = report;
        self.metric("info", "The version, and the modes in effect.");
        let labels: [(&str, &dyn Display); 5] = [
            ("version", version),
            ("aqm", &modes.aqm),
            ("rx_limit", &modes.rx_limit),
            ("io", &modes.io),
            ("qdisc", &tap.device.as_ref().map_or("", |device| &device.qdisc.kind)),
        ];
        self.sample("", &labels, 1)?;
        self.metric("feature", "The negotiated virtio features.");
        for feature in front_end.iter().flat_map(|front_end| &front_end.features) {
            self.sample("", &[("name", feature)], 1)?;
        }
        for (name, help, value) in [
            ("backpressure", "Whether IFF_BACKPRESSURE is set.", modes.backpressure.into()),
            ("coalesce", "Whether frames are merged and split.", modes.coalesce.into()),
            (
                "coalescing_paused",
                "Whether a slow guest pauses splitting.",
                tap.coalescing_paused.into(),
            ),
            ("connected", "Whether a front end is connected.", front_end.is_some().into()),
            ("connections_total", "Front ends served.", control.connections),
            (
                "protocol_errors_total",
                "Connections closed for a bad message.",
                control.protocol_errors,
            ),
            ("announcements_total", "RARP frames sent.", control.announcements),
            ("stalled_pairs", "Pairs whose guest has stalled.", tap.stalled_pairs.len() as u64),
            ("slow_pairs", "Pairs whose guest is too slow.", tap.slow_pairs.len() as u64),
            (
                "thinned_flows",
                "Flows of which the TAP drops a share early.",
                tap.thinned_flows as u64,
            ),
            ("take_overs_total", "Times one backend replaced another.", control.take_overs),
            ("log_lines_lost_total", "Log lines that were lost.", control.log_lines_lost),
        ] {
            self.metric(name, help);
            self.sample("", &[], value)?;
        }
        Ok(())
    }

    fn device(&mut self, tap: &DeviceStats) -> fmt::Result {
        for (name, help, value) in [
            ("device_ring_frames", "The TAP's txqueuelen.", tap.txqueuelen.into()),
            ("device_tx_frames_total", "Frames read from the TAP.", tap.tx_packets),
            (
                "device_tx_dropped_total",
                "Frames for the guest that the TAP dropped.",
                tap.tx_dropped,
            ),
            ("device_rx_frames_total", "Frames written to the TAP.", tap.rx_packets),
            (
                "device_rx_dropped_total",
                "Frames from the guest that the host dropped.",
                tap.rx_dropped,
            ),
            ("device_shed_total", "Frames that the TAP dropped for the backend.", tap.shed),
            ("qdisc_backlog_frames", "Frames waiting in the qdisc.", tap.qdisc.backlog_frames),
            ("qdisc_backlog_bytes", "Bytes waiting in the qdisc.", tap.qdisc.backlog_bytes),
            ("qdisc_dropped_total", "Frames that the qdisc dropped.", tap.qdisc.drops),
            ("qdisc_requeued_total", "Frames that the qdisc took back.", tap.qdisc.requeues),
            (
                "device_tx_dropped_earlier",
                "Those dropped before this backend started.",
                tap.tx_dropped_earlier,
            ),
            (
                "device_rx_dropped_earlier",
                "Those dropped before this backend started.",
                tap.rx_dropped_earlier,
            ),
        ] {
            self.metric(name, help);
            self.sample("", &[], value)?;
        }
        let link = tap.link.as_ref();
        let forwarding = link.and_then(|link| Some(link.port_state.as_ref()? == "forwarding"));
        for (name, help, value) in [
            ("qdisc_overflows_total", "Frames that fq_codel had no room for.", tap.qdisc.overflows),
            ("qdisc_marked_total", "Frames that fq_codel marked.", tap.qdisc.marks),
            ("link_up", "Whether the TAP is up.", link.map(|link| link.up.into())),
            (
                "link_carrier",
                "Whether the TAP has a carrier.",
                link.map(|link| link.carrier.into()),
            ),
            ("link_mtu_bytes", "The TAP's MTU.", link.map(|link| link.mtu.into())),
            (
                "link_forwarding",
                "Whether the TAP's bridge port forwards.",
                forwarding.map(u64::from),
            ),
        ] {
            if let Some(value) = value {
                self.metric(name, help);
                self.sample("", &[], value)?;
            }
        }
        Ok(())
    }

    fn queues(&mut self, report: &Report) -> fmt::Result {
        let queues = || {
            let pairs = report.pairs.iter().enumerate();
            pairs.flat_map(|(pair, stats)| {
                stats.queues().map(|(direction, queue)| (pair, direction, queue))
            })
        };
        for (name, help, counter) in QUEUE {
            self.metric(name, help);
            for (pair, direction, queue) in queues() {
                self.sample(
                    "",
                    &[("pair", &pair), ("direction", &direction)],
                    counter(queue).get(),
                )?;
            }
        }
        self.metric("dropped_frames_total", "Frames that the backend dropped.");
        for (pair, direction, queue) in queues() {
            for (reason, count) in &queue.drops {
                self.sample(
                    "",
                    &[("pair", &pair), ("direction", &direction), ("reason", reason)],
                    count.get(),
                )?;
            }
        }
        self.metric("batch_frames", "Frames per batch.");
        for (pair, direction, queue) in queues() {
            let [pair, direction]: [(&str, &dyn Display); 2] =
                [("pair", &pair), ("direction", &direction)];
            let mut batches = 0;
            for (bucket, count) in queue.batch_sizes.iter().enumerate() {
                batches += count.get();
                self.sample("_bucket", &[pair, direction, ("le", &(1 << bucket))], batches)?;
            }
            self.sample("_bucket", &[pair, direction, ("le", &"+Inf")], batches)?;
            self.sample("_sum", &[pair, direction], queue.batched())?;
            self.sample("_count", &[pair, direction], batches)?;
        }
        Ok(())
    }

    fn delays(&mut self, report: &Report) -> fmt::Result {
        self.metric("delay_seconds", "Time from a frame's read until the guest took it.");
        for (pair, stats) in report.pairs.iter().enumerate() {
            let (histogram, mut frames) = (&stats.rx.delay, 0);
            for (bucket, count) in histogram.delay_buckets.iter().enumerate() {
                frames += count.get();
                let bound = DelayHistogram::bound(bucket)
                    .map_or("+Inf".into(), |bound| format!("{:.6}", bound.as_secs_f64()));
                self.sample("_bucket", &[("pair", &pair), ("le", &bound)], frames)?;
            }
            self.sample("_sum", &[("pair", &pair)], histogram.delay_ns.get() as f64 / 1e9)?;
            self.sample("_count", &[("pair", &pair)], frames)?;
        }
        Ok(())
    }

    fn send_buffers(&mut self, report: &Report) -> fmt::Result {
        for (pair, stats) in report.pairs.iter().enumerate() {
            self.metric("sndbuf_waits_total", "Times the TAP's send buffer was full.");
            self.sample("", &[("pair", &pair)], stats.tx.sndbuf_waits.get())?;
            self.metric("sndbuf_wait_seconds_total", "Time for which the send buffer was full.");
            self.sample("", &[("pair", &pair)], stats.tx.sndbuf_wait_ns.get() as f64 / 1e9)?;
        }
        Ok(())
    }

    fn memory(&mut self, Report { front_end, control, pairs, .. }: &Report) -> fmt::Result {
        let FrontEnd { iotlb_mappings, postcopy, .. } = front_end.clone().unwrap_or_default();
        for (name, help, value) in [
            ("iotlb_mappings", "Mappings in the IOTLB.", iotlb_mappings.unwrap_or(0) as u64),
            ("iotlb_misses_total", "Translations asked for.", control.iotlb_misses),
            ("iotlb_updates_total", "Translations received.", control.iotlb_updates),
            ("iotlb_invalidations_total", "Invalidations received.", control.iotlb_invalidations),
            ("postcopy", "Whether a post-copy migration is under way.", postcopy.into()),
            ("page_faults_total", "Missing pages asked for in post-copy.", control.page_faults),
        ] {
            self.metric(name, help);
            self.sample("", &[], value)?;
        }
        self.metric("blocked_seconds_total", "Time spent waiting for translations or pages.");
        pairs.iter().enumerate().try_for_each(|(pair, stats)| {
            self.sample("", &[("pair", &pair)], stats.blocked_ns.get() as f64 / 1e9)
        })
    }

    fn tenant(&mut self, Report { filter, limits, .. }: &Report) -> fmt::Result {
        let FilterStats { leases, refused } = filter.clone().unwrap_or_default();
        for (name, help, value) in [
            ("filtered", "Whether the card has a tenant's filter.", filter.is_some().into()),
            ("leases", "Addresses that DHCP servers have leased to the tenant.", leases.len()),
            ("refused_addresses", "Addresses that the tenant claims in vain.", refused.len()),
        ] {
            self.metric(name, help);
            self.sample("", &[], value)?;
        }
        // Two limits of a direction may have the same unit, and even the same rate.
        for (number, LimitStats { direction, unit, per_second, burst_seconds }) in
            limits.iter().enumerate()
        {
            let index = limits[..number].iter().filter(|it| it.direction == *direction).count();
            let labels: [(&str, &dyn Display); 3] =
                [("direction", direction), ("unit", unit), ("limit", &index)];
            self.metric("rate_limit_per_second", "A limit on the rate, in its unit.");
            self.sample("", &labels, per_second)?;
            self.metric("rate_limit_burst_seconds", "The time that a limit lets the card save up.");
            self.sample("", &labels, burst_seconds)?;
        }
        Ok(())
    }

    fn busy_polls(&mut self, report: &Report) -> fmt::Result {
        for (pair, stats) in report.pairs.iter().enumerate() {
            self.metric("busy_poll_hits_total", "Busy polls that found work.");
            self.sample("", &[("pair", &pair)], stats.busy_poll.hits.get())?;
            self.metric("busy_poll_misses_total", "Busy polls that ended without work.");
            self.sample("", &[("pair", &pair)], stats.busy_poll.misses.get())?;
        }
        Ok(())
    }

    fn intake(&mut self, report: &Report) -> fmt::Result {
        for (name, help, counter) in RX {
            self.metric(name, help);
            for (pair, stats) in report.pairs.iter().enumerate() {
                self.sample("", &[("pair", &pair)], counter(&stats.rx).get())?;
            }
        }
        self.metric("stopped_seconds_total", "Time for which intake from the TAP was stopped.");
        for (pair, stats) in report.pairs.iter().enumerate() {
            self.sample("", &[("pair", &pair)], stats.rx.stopped_ns.get() as f64 / 1e9)?;
        }
        self.metric("stop_reason_seconds_total", "Time for which frames waited, by the reason.");
        for (pair, stats) in report.pairs.iter().enumerate() {
            for (reason, time) in &stats.rx.stop_reasons_ns {
                self.sample("", &[("pair", &pair), ("reason", reason)], time.get() as f64 / 1e9)?;
            }
        }
        Ok(())
    }
}
