//! The backend's statistics, as JSON.

use serde_json::Value;

/// One report. Paths are JSON pointers.
#[derive(Clone, Debug)]
pub struct Stats(pub Value);

impl Stats {
    /// A number, such as `/tap/tx_dropped`.
    #[track_caller]
    pub fn get(&self, path: &str) -> u64 {
        self.0
            .pointer(path)
            .and_then(Value::as_u64)
            .unwrap_or_else(|| panic!("no {path} in {}", self.0))
    }

    /// A counter summed over the pairs, such as `rx/frames`; or a group of them, such as
    /// `rx/drops`.
    #[track_caller]
    pub fn sum(&self, path: &str) -> u64 {
        let pairs = self.0["pairs"].as_array().unwrap().iter();
        let values = pairs
            .map(|pair| pair.pointer(&format!("/{path}")).unwrap_or_else(|| panic!("no {path}")));
        values
            .map(|value| match value {
                Value::Object(group) => group.values().filter_map(Value::as_u64).sum(),
                number => number.as_u64().unwrap(),
            })
            .sum()
    }

    /// The frames that the kernel has handed over for `"rx"`, or taken for `"tx"`.
    pub fn trips(&self, direction: &str) -> u64 {
        let merged = self.0["modes"]["coalesce"] == true || self.get("/control/take_overs") > 0;
        match direction {
            "rx" => self.sum("rx/taken") - self.sum("rx/segments_added"),
            _ if merged => self.sum("tx/trips"),
            _ => self.sum("tx/frames"),
        }
    }

    /// The frames for the guest that the qdisc, the TAP and the backend have dropped.
    pub fn losses(&self) -> u64 {
        self.get("/tap/qdisc/drops") + self.get("/tap/tx_dropped") + self.sum("rx/drops")
    }

    /// Whether the front end has accepted a feature.
    pub fn has_feature(&self, name: &str) -> bool {
        self.0["front_end"]["features"]
            .as_array()
            .is_some_and(|names| names.iter().any(|other| other == name))
    }

    /// How many pairs are started and enabled.
    pub fn active_pairs(&self) -> usize {
        self.0["front_end"]["active_pairs"].as_array().map_or(0, Vec::len)
    }

    /// Whether a guest is too slow for backpressure.
    pub fn is_slow(&self) -> bool {
        !self.0["tap"]["slow_pairs"].as_array().unwrap().is_empty()
    }

    /// Whether the kernel discards frames for a stalled guest.
    pub fn is_stalled(&self) -> bool {
        !self.0["tap"]["stalled_pairs"].as_array().unwrap().is_empty()
    }
}
