//! Asks perf for all that this kernel and the reader can show.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fmt, fs};

use serde_json::Value;

use crate::perf::{self, Probe};
use crate::{Result, Timeline};

/// One queue of a TAP in this network namespace.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    /// The TAP's name.
    pub tap: &'a str,
    /// The queue's number.
    pub queue: u16,
    /// A `vhost-user-tap`, whose `check` finds the TAP's backend.
    pub checker: &'a Path,
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}, queue {}", self.tap, self.queue)
    }
}

const PROBES: [(&str, &str); 5] = [
    ("rx_batch", "the batches"),
    ("gate", "the state of delivery and the in-flight limit"),
    ("stop", "the stops of intake"),
    ("wake", "the wakes of intake"),
    ("refill", "the guest's refills"),
];

impl Subject<'_> {
    /// Each tracepoint, with its filter and with what it is needed for.
    fn tracepoints(self) -> Result<[(&'static str, Option<String>, &'static str); 6]> {
        let Self { tap, queue, .. } = self;
        let index = fs::read_to_string(format!("/sys/class/net/{tap}/ifindex"))
            .map_err(|error| format!("there is no device {tap} here: {error}"))?;
        if !fs::exists(format!("/sys/class/net/{tap}/queues/tx-{queue}"))? {
            return Err(format!("{tap} has no queue {queue}; the first is 0").into());
        }
        let device = Some(format!("ifindex == {}", index.trim()));
        Ok([
            ("qdisc:qdisc_enqueue", device.clone(), "the qdisc's backlog"),
            ("qdisc:qdisc_dequeue", device, "the qdisc's backlog"),
            (
                "net:net_dev_start_xmit",
                Some(format!("name == {tap:?} && queue_mapping == {queue}")),
                "the ring and the stops",
            ),
            ("skb:skb_copy_datagram_iovec", None, "the reads"),
            ("skb:kfree_skb", None, "the drops"),
            ("irq:softirq_raise/call-graph=fp/", Some("vec == 2".into()), "the stops and wakes"),
        ])
    }

    /// The program of the backend that has the TAP open, if one has.
    fn backend(self) -> Result<Option<PathBuf>> {
        let report = Command::new(self.checker)
            .args(["check", "--json", "--tap", self.tap])
            .output()
            .map_err(|error| format!("cannot run {}: {error}", self.checker.display()))?;
        let pid = serde_json::from_slice::<Value>(&report.stdout)?["backend_pid"].as_u64();
        Ok(pid.map(|pid| fs::read_link(format!("/proc/{pid}/exe"))).transpose()?)
    }
}

/// Gets ready, and hands `during` what makes the recording, to call once the traffic flows.
pub fn record(
    subject: Subject<'_>,
    duration: Duration,
    data: &Path,
    during: impl FnOnce(&mut dyn FnMut()),
) -> Result<Timeline> {
    let (mut args, mut missing) = (Vec::<String>::new(), Vec::new());
    let tracepoints = subject.tracepoints()?;
    let [known, _] = perf::run(&["list", "--raw-dump", "tracepoint"])?;
    for (event, filter, purpose) in tracepoints {
        let name = event.split('/').next().unwrap_or(event);
        if known.split_whitespace().any(|other| other == name) {
            args.push(format!("--event={event}"));
            args.extend(filter.map(|filter| format!("--filter={filter}")));
        } else {
            missing.push(format!("{purpose}, since this kernel has no tracepoint {name}"));
        }
    }
    let mut probes = Vec::new();
    match subject.backend()? {
        None => missing.push(
            "the batches, the stops of delivery and the refills, which only this backend shows"
                .into(),
        ),
        Some(program) => {
            for (name, purpose) in PROBES {
                match Probe::add(&program, name) {
                    Ok(probe) => probes.push(probe),
                    Err(error) => missing.push(format!(
                        "{purpose}, since there is no probe {name} ({})",
                        error.to_string().lines().next().unwrap_or_default()
                    )),
                }
            }
        }
    }
    args.extend(probes.iter().map(|probe| format!("--event={}", probe.0)));
    if args.is_empty() {
        return Err(format!("nothing can be recorded; missing: {}", missing.join("; ")).into());
    }

    let (output, seconds) =
        (format!("--output={}", data.display()), duration.as_secs_f64().to_string());
    let options =
        ["record", "--all-cpus", "--mmap-pages=32M", "--no-buildid", "--no-bpf-event", &output];
    let words = Vec::from_iter(
        options.into_iter().chain(args.iter().map(String::as_str)).chain(["--", "sleep", &seconds]),
    );
    let mut outcome = Err("the traffic did not start".into());
    during(&mut || outcome = perf::run(&words));
    if outcome?[1].contains("lost") {
        missing.push("some events, which perf could not keep up with".into());
    }
    let mut timeline = Timeline::of(&perf::events(&perf::script(data)?), subject.queue);
    timeline.missing.extend(missing);
    Ok(timeline)
}
