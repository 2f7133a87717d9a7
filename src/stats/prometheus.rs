//! A report in Prometheus's text format. The metric names must stay.

use std::fmt::{self, Display, Formatter};

use super::{Counter, QueueStats, Report, RxStats};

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

/// Displays a report as metrics.
pub struct Metrics<'a>(pub &'a Report);

struct Writer<'a, 'f> {
    out: &'a mut Formatter<'f>,
    tap: &'a str,
    name: &'static str,
}

impl Writer<'_, '_> {
    /// Starts a metric, whose type follows from its name.
    fn metric(&mut self, name: &'static str, help: &str) -> fmt::Result {
        let kind = match name {
            "batch_frames" => "histogram",
            _ if name.ends_with("_total") => "counter",
            _ => "gauge",
        };
        self.name = name;
        writeln!(self.out, "# HELP vhost_user_tap_{name} {help}")?;
        writeln!(self.out, "# TYPE vhost_user_tap_{name} {kind}")
    }

    fn sample(
        &mut self,
        suffix: &str,
        labels: &[(&str, &dyn Display)],
        value: impl Display,
    ) -> fmt::Result {
        write!(self.out, "vhost_user_tap_{}{suffix}{{tap=\"{}\"", self.name, escape(self.tap))?;
        for (label, text) in labels {
            write!(self.out, ",{label}=\"{}\"", escape(&text.to_string()))?;
        }
        writeln!(self.out, "}} {value}")
    }
}

fn escape(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

impl Display for Metrics<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut writer = Writer { out, tap: &self.0.tap.name, name: "" };
        self.backend(&mut writer)?;
        self.device(&mut writer)?;
        self.queues(&mut writer)?;
        self.intake(&mut writer)
    }
}

impl Metrics<'_> {
    fn backend(&self, out: &mut Writer<'_, '_>) -> fmt::Result {
        let Report { modes, front_end, control, tap, .. } = self.0;
        out.metric("info", "The modes in effect.")?;
        let labels: [(&str, &dyn Display); 4] = [
            ("aqm", &modes.aqm),
            ("rx_limit", &modes.rx_limit),
            ("io", &modes.io),
            ("qdisc", &tap.device.as_ref().map_or("", |device| &device.qdisc.kind)),
        ];
        out.sample("", &labels, 1)?;
        out.metric("feature", "The negotiated virtio features.")?;
        for feature in front_end.iter().flat_map(|front_end| &front_end.features) {
            out.sample("", &[("name", feature)], 1)?;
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
            ("thinned_flows", "Floods that the TAP thins.", tap.thinned_flows as u64),
            ("take_overs_total", "Times one backend replaced another.", control.take_overs),
            ("log_lines_lost_total", "Log lines that were lost.", control.log_lines_lost),
        ] {
            out.metric(name, help)?;
            out.sample("", &[], value)?;
        }
        Ok(())
    }

    fn device(&self, out: &mut Writer<'_, '_>) -> fmt::Result {
        let Some(tap) = &self.0.tap.device else { return Ok(()) };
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
        ] {
            out.metric(name, help)?;
            out.sample("", &[], value)?;
        }
        Ok(())
    }

    fn queues(&self, out: &mut Writer<'_, '_>) -> fmt::Result {
        let queues = || {
            let pairs = self.0.pairs.iter().enumerate();
            pairs.flat_map(|(pair, stats)| {
                stats.queues().map(|(direction, queue)| (pair, direction, queue))
            })
        };
        for (name, help, counter) in QUEUE {
            out.metric(name, help)?;
            for (pair, direction, queue) in queues() {
                out.sample(
                    "",
                    &[("pair", &pair), ("direction", &direction)],
                    counter(queue).get(),
                )?;
            }
        }
        out.metric("dropped_frames_total", "Frames that the backend dropped.")?;
        for (pair, direction, queue) in queues() {
            for (reason, count) in &queue.drops {
                out.sample(
                    "",
                    &[("pair", &pair), ("direction", &direction), ("reason", reason)],
                    count.get(),
                )?;
            }
        }
        out.metric("batch_frames", "Frames per batch.")?;
        for (pair, direction, queue) in queues() {
            let [pair, direction]: [(&str, &dyn Display); 2] =
                [("pair", &pair), ("direction", &direction)];
            let mut batches = 0;
            for (bucket, count) in queue.batch_sizes.iter().enumerate() {
                batches += count.get();
                out.sample("_bucket", &[pair, direction, ("le", &(1 << bucket))], batches)?;
            }
            out.sample("_bucket", &[pair, direction, ("le", &"+Inf")], batches)?;
            out.sample("_sum", &[pair, direction], queue.batched())?;
            out.sample("_count", &[pair, direction], batches)?;
        }
        Ok(())
    }

    fn intake(&self, out: &mut Writer<'_, '_>) -> fmt::Result {
        for (name, help, counter) in RX {
            out.metric(name, help)?;
            for (pair, stats) in self.0.pairs.iter().enumerate() {
                out.sample("", &[("pair", &pair)], counter(&stats.rx).get())?;
            }
        }
        out.metric("stopped_seconds_total", "Time for which intake from the TAP was stopped.")?;
        for (pair, stats) in self.0.pairs.iter().enumerate() {
            out.sample("", &[("pair", &pair)], stats.rx.stopped_ns.get() as f64 / 1e9)?;
        }
        Ok(())
    }
}
