//! Timelines in the JSON trace format, which Perfetto opens.

use serde_json::{Value, json};

use crate::Timeline;

/// Each timeline is a process, with a track for each of its parts.
pub fn trace(timelines: &[(String, Timeline)]) -> Value {
    let mut events = Vec::new();
    for ((title, timeline), run) in timelines.iter().zip(1..) {
        let (pid, mut tid) = (100 * run, 100 * run);
        events.push(
            json!({ "ph": "M", "pid": pid, "name": "process_name", "args": { "name": title } }),
        );
        for (name, series) in [
            ("qdisc's backlog", &timeline.backlog),
            ("TAP's ring", &timeline.ring),
            ("in-flight limit", &timeline.limit),
        ] {
            let counter = |(time, frames): &(f64, i64)| json!({ "ph": "C", "pid": pid, "name": name, "ts": time * 1e6, "args": { "frames": frames } });
            events.extend(series.iter().map(counter));
        }
        let mut track = |name: &str, slices: &mut dyn Iterator<Item = (f64, f64, String)>| {
            tid += 1;
            events.push(json!({ "ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": { "name": name } }));
            events.extend(slices.map(|(start, end, name)| {
                json!({ "ph": "X", "pid": pid, "tid": tid, "name": name, "ts": start * 1e6, "dur": (end - start) * 1e6 })
            }));
        };
        for (name, spans) in [
            ("queue stopped, until woken by", &timeline.stops),
            ("delivery", &timeline.delivery),
            ("intake", &timeline.intake_stops),
        ] {
            track(name, &mut spans.iter().map(|span| (span.start, span.end, span.label.clone())));
        }
        for (name, series) in
            [("batches", &timeline.batches), ("guest's refills", &timeline.refills)]
        {
            track(
                name,
                &mut series.iter().map(|(time, frames)| (*time, *time, format!("{frames} frames"))),
            );
        }
        for (name, times) in [
            ("dropped by the TAP", &timeline.tap_drops),
            ("dropped by the qdisc", &timeline.qdisc_drops),
        ] {
            track(name, &mut times.iter().map(|time| (*time, *time, "drop".into())));
        }
    }
    json!({ "traceEvents": events })
}
