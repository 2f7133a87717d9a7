//! Running perf, and reading what it has recorded.

use std::path::Path;
use std::process::Command;

use crate::Result;

/// The group of the backend's static probes.
pub const GROUP: &str = "sdt_vhost_user_tap";

/// Runs perf to its end, and returns its output, and then what it said besides.
pub fn run(args: &[&str]) -> Result<[String; 2]> {
    let output = Command::new("perf")
        .args(args)
        .output()
        .map_err(|error| format!("cannot run perf, which Debian has in linux-perf: {error}"))?;
    let texts =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    if output.status.success() {
        Ok(texts)
    } else {
        Err(format!("perf {}: {}", args[0], texts[1].trim()).into())
    }
}

/// A static probe that perf can record for as long as this lives.
pub struct Probe(pub String);

impl Probe {
    /// Fails if the kernel has no uprobes, or `program` no such probe.
    pub fn add(program: &Path, name: &str) -> Result<Self> {
        // A probe that is compiled in twice gets a second name, with a number.
        let probe = Self(format!("{GROUP}:{name}*"));
        // An interrupted run leaves its probes behind.
        probe.remove();
        run(&[
            "probe",
            "--exec",
            &program.to_string_lossy(),
            "--add",
            &format!("%{GROUP}:{name}"),
        ])?;
        Ok(probe)
    }

    fn remove(&self) {
        let _ = run(&["probe", "--del", &self.0]);
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.remove();
    }
}

/// A tracepoint, a probe or a sample.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct Event<'a> {
    pub thread: &'a str,
    pub pid: u32,
    pub tid: u32,
    pub cpu: u32,
    /// In seconds.
    pub time: f64,
    /// Without its group.
    pub name: &'a str,
    fields: &'a str,
    /// The innermost function comes first.
    pub stack: Vec<&'a str>,
}

impl<'a> Event<'a> {
    /// The value of one of a tracepoint's `key=value`.
    pub fn field(&self, key: &str) -> Option<&'a str> {
        self.fields.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    /// A probe's argument, counted from 1.
    pub fn argument(&self, number: u8) -> Option<i64> {
        self.field(&format!("arg{number}"))?.parse().ok()
    }

    fn parse(line: &'a str) -> Option<Self> {
        // A thread's name may have anything in it, so the line is read from its time outwards.
        line.match_indices(": ").find_map(|(at, _)| {
            let (rest, time) = line[..at].rsplit_once(' ')?;
            let (rest, cpu) = rest.trim_end().strip_suffix(']')?.rsplit_once(" [")?;
            let (thread, ids) = rest.trim_end().rsplit_once(' ')?;
            let (pid, tid) = ids.split_once('/')?;
            let what = line[at + 1..].trim_start();
            let (name, fields) = what.split_once(' ').unwrap_or((what, ""));
            Some(Self {
                thread: thread.trim(),
                pid: pid.parse().ok()?,
                tid: tid.parse().ok()?,
                cpu: cpu.parse().ok()?,
                time: time.parse().ok()?,
                name: name.trim_end_matches(':').rsplit(':').next()?,
                fields,
                stack: Vec::new(),
            })
        })
    }
}

/// The text of a recording, for [`events`].
pub fn script(data: &Path) -> Result<String> {
    let fields = "comm,pid,tid,cpu,time,event,trace,ip,sym";
    let [text, _] = run(&[
        "script",
        "--ns",
        "--no-inline",
        "--fields",
        fields,
        "--input",
        &data.to_string_lossy(),
    ])?;
    Ok(text)
}

/// The events, in their order.
pub fn events(script: &str) -> Vec<Event<'_>> {
    let mut events: Vec<Event<'_>> = Vec::new();
    for line in script.lines() {
        match (line.strip_prefix('\t'), events.last_mut()) {
            (Some(frame), Some(event)) => {
                event.stack.extend(frame.trim().split_once(' ').map(|(_, function)| function))
            }
            _ => events.extend(Event::parse(line)),
        }
    }
    events
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_threads_name_may_look_like_anything() {
        let script = "CPU 0/TCG: [1]  7/9    [001]  12.500000000:   irq:softirq_raise: vec=2 [action=NET_TX]\n\
                      \tffffffff8137cc14 __netif_schedule\n\tffffffff81ca74a1 tun_do_read\n\n";
        let [event] = &super::events(script)[..] else { panic!("not one event") };
        assert_eq!((event.thread, event.pid, event.tid, event.cpu), ("CPU 0/TCG: [1]", 7, 9, 1));
        assert_eq!(
            (event.time, event.name, event.field("vec")),
            (12.5, "softirq_raise", Some("2"))
        );
        assert_eq!(event.stack, ["__netif_schedule", "tun_do_read"]);
    }
}
