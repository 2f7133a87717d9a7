//! What happened to one queue, worked out from perf's events.
//!
//! The kernel has no tracepoint for a stop or a wake, and kprobes cannot see the stop, which is
//! inlined. But a wake raises the softirq NET_TX from within the TAP's driver, and a stopped queue
//! takes no frame. So each such softirq ends a stop that began with the last frame before it.

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;

use crate::frames::{self, Frame};
use crate::perf::Event;

/// The states of delivery, by their numbers in the probe `gate`.
pub const STATES: [&str; 8] = [
    "open",
    "at the limit",
    "out of buffers",
    "at the rate",
    "no ring",
    "slow",
    "stalled",
    "blocked",
];

/// Values, each with its time in seconds since the start.
pub type Series = Vec<(f64, i64)>;

/// A time for which something held.
#[derive(Clone, Debug)]
pub struct Span {
    pub start: f64,
    pub end: f64,
    pub label: String,
}

#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct Timeline {
    pub duration: f64,
    /// The frames in the qdisc and in the TAP's ring, and the in-flight limit, at each change.
    pub backlog: Series,
    pub ring: Series,
    pub limit: Series,
    /// When the kernel's queue was stopped, and who woke it.
    pub stops: Vec<Span>,
    pub delivery: Vec<Span>,
    pub intake_stops: Vec<Span>,
    /// The frames of each batch, and those that the guest had taken at each refill.
    pub batches: Series,
    pub refills: Series,
    /// The times of single frames.
    pub reads: Vec<f64>,
    pub tap_drops: Vec<f64>,
    pub qdisc_drops: Vec<f64>,
    /// What could not be recorded, and why.
    pub missing: Vec<String>,
}

/// How many of the stays overlap. One that lacks a start or an end lies partly outside the
/// recording.
fn level(stays: impl Iterator<Item = (Option<f64>, Option<f64>)>, start: f64) -> Series {
    let steps = stays
        .flat_map(|(from, to)| [Some((from.unwrap_or(start), 1)), to.map(|to| (to, -1))])
        .flatten();
    let steps = steps.sorted_by(|one, other| one.0.total_cmp(&other.0));
    let levels = steps.scan(0, |level, (time, step)| {
        *level += step;
        Some((time - start, *level))
    });
    [(0.0, 0)]
        .into_iter()
        .chain(levels)
        .coalesce(|one, next| if one.0 == next.0 { Ok(next) } else { Err((one, next)) })
        .collect()
}

/// The way in which the TAP's driver has raised a softirq, if it has.
fn wake_path(event: &Event<'_>) -> Option<&'static str> {
    let on_the_way = |function: &&str| {
        ["softirq", "netif_", "trace_"].iter().any(|part| function.contains(part))
    };
    let callers = event.stack.iter().copied().skip_while(on_the_way);
    let driver = callers
        .take_while(|function| function.trim_start_matches('_').starts_with("tun_"))
        .last()?;
    Some(match driver.split('.').next()? {
        "tun_net_xmit" => SECOND_LOOK,
        "tun_wake_queue" => "vhost-net's batch",
        "tun_chr_read_iter" | "tun_recvmsg" | "tun_do_read" => "a read",
        _ => "a change of the device",
    })
}

const SECOND_LOOK: &str = "the sender's second look";

fn stops(
    events: &[Event<'_>],
    frames: &[Frame<'_>],
    reader: Option<(u32, u32)>,
    start: f64,
) -> Vec<Span> {
    let sent = frames
        .iter()
        .filter_map(|frame| frame.sent)
        .sorted_by(|one, other| one.0.total_cmp(&other.0))
        .collect_vec();
    let wakes = events.iter().filter(|event| event.name == "softirq_raise").filter_map(|event| {
        let path = wake_path(event)?;
        let (stopped, cpu) = sent[..sent.partition_point(|(time, _)| *time < event.time)].last()?;
        let ours = if path == SECOND_LOOK {
            *cpu == event.cpu
        } else {
            reader == Some((event.pid, event.tid))
        };
        ours.then(|| Span {
            start: stopped - start,
            end: event.time - start,
            label: format!("{}, in {path}", event.thread),
        })
    });
    wakes.dedup_by(|one, next| one.start == next.start).collect()
}

impl Timeline {
    /// `events` are in order, and those of the TAP's transmissions are only of `queue`.
    pub fn of(events: &[Event<'_>], queue: u16) -> Self {
        let (frames, reader) = frames::follow(events);
        let (start, end) = events
            .first()
            .zip(events.last())
            .map_or((0.0, 0.0), |(first, last)| (first.time, last.time));
        let times = |time: fn(&Frame<'_>) -> Option<f64>| {
            frames
                .iter()
                .filter_map(time)
                .map(|time| time - start)
                .sorted_by(f64::total_cmp)
                .collect()
        };
        let queued = frames.iter().filter(|frame| frame.enqueued.or(frame.dequeued).is_some());
        let in_ring = frames.iter().filter(|frame| {
            frame.read.is_some() || (frame.sent.is_some() && frame.dropped.is_none())
        });
        let mut timeline = Self {
            duration: end - start,
            backlog: level(
                queued.map(|frame| {
                    (
                        frame.enqueued,
                        frame.dequeued.or(frame.sent.map(|sent| sent.0)).or(frame.dropped),
                    )
                }),
                start,
            ),
            ring: level(in_ring.map(|frame| (frame.sent.map(|sent| sent.0), frame.read)), start),
            stops: stops(events, &frames, reader, start),
            reads: times(|frame| frame.read),
            tap_drops: times(|frame| frame.sent.and(frame.dropped)),
            qdisc_drops: times(|frame| frame.dropped.filter(|_| frame.sent.is_none())),
            ..Self::default()
        };
        if events.iter().any(|event| event.stack.first() == Some(&"[unknown]")) {
            timeline.missing.push("the stops and wakes, since the kernel hides its symbols".into());
        }
        let probes = events.iter().filter(|event| {
            reader.is_some_and(|reader| reader.0 == event.pid)
                && event.argument(1) == Some(queue.into())
        });
        probes.for_each(|event| _ = timeline.add_probe(event, event.time - start));
        timeline
    }

    fn add_probe(&mut self, event: &Event<'_>, time: f64) -> Option<()> {
        let (value, end) = (event.argument(2)?, self.duration);
        let begin = |spans: &mut Vec<Span>, label: &str| {
            spans.push(Span { start: time, end, label: label.into() })
        };
        match event.name.trim_end_matches(|letter: char| letter == '_' || letter.is_ascii_digit()) {
            "rx_batch" if value > 0 => self.batches.push((time, value)),
            "refill" => self.refills.push((time, value)),
            "stop" => begin(&mut self.intake_stops, "stopped"),
            "wake" => self.intake_stops.last_mut()?.end = time,
            "gate" => {
                let (state, limit) =
                    (STATES.get(usize::try_from(value).ok()?)?, event.argument(3)?);
                if self.limit.last().is_none_or(|last| last.1 != limit) {
                    self.limit.push((time, limit));
                }
                if self.delivery.last().is_none_or(|last| last.label != *state) {
                    self.delivery.last_mut().into_iter().for_each(|last| last.end = time);
                    begin(&mut self.delivery, state);
                }
            }
            _ => {}
        }
        Some(())
    }

    /// The frames read for each wake of the kernel's queue.
    pub fn frames_per_wake(&self) -> Option<f64> {
        (!self.stops.is_empty()).then(|| self.reads.len() as f64 / self.stops.len() as f64)
    }
}

impl Display for Timeline {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let rate = |count: usize| if count == 0 { 0.0 } else { count as f64 / self.duration };
        let stopped =
            self.stops.iter().fold(0.0, |sum, stop| sum + (stop.end - stop.start) / self.duration);
        let [reads, tap, qdisc] =
            [&self.reads, &self.tap_drops, &self.qdisc_drops].map(|frames| rate(frames.len()));
        writeln!(
            out,
            "  frames a second  {reads:.0} read, {tap:.0} dropped by the TAP, {qdisc:.0} by the qdisc"
        )?;
        writeln!(out, "  stops a second   {:.0}", rate(self.stops.len()))?;
        writeln!(
            out,
            "  time stopped     {:.1}% of {:.0} ms",
            100.0 * stopped,
            1e3 * self.duration
        )?;
        self.frames_per_wake()
            .iter()
            .try_for_each(|frames| writeln!(out, "  frames per wake  {frames:.1}"))?;
        for (waker, count) in
            self.stops.iter().map(|stop| &stop.label).counts().into_iter().sorted()
        {
            writeln!(out, "  woken by         {}: {count}", waker.replace(char::is_control, "?"))?;
        }
        self.missing.iter().try_for_each(|what| writeln!(out, "  missing          {what}"))
    }
}
