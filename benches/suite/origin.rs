//! What a result depends on, besides its scenario.

use qemu_guest::Accelerator;
use rig::{kernel_release, lab};
use serde::{Deserialize, Serialize};

/// Older results lack it.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    kernel: String,
    commit: String,
    cpu: String,
    /// That of the real guests, and of the lab if it ran there.
    accelerator: String,
    lab: bool,
}

impl Origin {
    pub fn here(commit: &str) -> Self {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap();
        let field = |name| {
            let mut fields = info.lines().filter_map(|line| line.split_once(':'));
            fields.find(|(key, _)| key.trim() == name).map_or("unknown", |(_, value)| value.trim())
        };
        let other_build =
            std::env::var("VHOST_USER_TAP").map(|program| format!("{commit}, with {program}"));
        Self {
            kernel: kernel_release(),
            commit: other_build.unwrap_or(commit.into()),
            cpu: format!(
                "{} (family {}, model {})",
                field("model name"),
                field("cpu family"),
                field("model")
            ),
            accelerator: Accelerator::best().to_string(),
            lab: lab::is_inside(),
        }
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { kernel, commit, cpu, accelerator, lab } = self;
        let place = if *lab { " in the lab" } else { "" };
        match *self == Self::default() {
            true => write!(out, "a run that does not say where it is from"),
            false => write!(
                out,
                "commit {commit} on Linux {kernel}{place}, {cpu}, with guests on {accelerator}"
            ),
        }
    }
}

/// What makes the frames of a measurement.
pub fn sender(scenario: &str, case: &str) -> &'static str {
    match scenario {
        "coupling" => "pktgen",
        "tcp" => "iperf3",
        "shaping" if case.starts_with("download") => "iperf3",
        "fleet" => "none",
        "neighbour" => "UDP socket",
        _ if case.starts_with("TX") || case == "from-guest" => "software guest",
        _ if case.starts_with("RX UDP") => "UDP socket",
        _ => "packet socket",
    }
}
