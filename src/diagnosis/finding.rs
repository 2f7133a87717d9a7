//! One result of the diagnosis: what is wrong, and the command that fixes it.
//!
//! Invariant: a name from outside is quoted wherever it goes into a command.

use std::fmt::{self, Display, Formatter};

use caps::{CapSet, Capability};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// Backpressure cannot work.
    Problem,
    Advice,
}

/// The fields and each `id` are those of `check --json`, and so must stay.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub id: &'static str,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
    pub blocks_traffic: bool,
    /// The card and its backpressure work all the same, so `check --strict` passes.
    pub harmless: bool,
}

impl Finding {
    /// The fair queue keeps the TAP's ring empty, however long that is.
    pub fn assumes_backlog_in_qdisc(&self) -> bool {
        self.id == "long_ring"
    }
}

impl Display for Finding {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "{}; fix: {}", self.message, self.fix)
    }
}

pub fn problem(id: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding {
        id,
        severity: Severity::Problem,
        message: message.into(),
        fix: fix.into(),
        blocks_traffic: false,
        harmless: false,
    }
}

pub fn advice(id: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { severity: Severity::Advice, ..problem(id, message, fix) }
}

/// Advice about something that costs only delay, CPU time or a feature that few need.
pub fn tuning(id: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { harmless: true, ..advice(id, message, fix) }
}

/// Advice about something that lets no frame through.
pub fn obstacle(id: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { blocks_traffic: true, ..advice(id, message, fix) }
}

/// A device's name as one word of a command.
pub fn quoted(name: &str) -> String {
    shell_words::quote(name).into()
}

pub fn is_privileged() -> bool {
    caps::has_cap(None, CapSet::Effective, Capability::CAP_NET_ADMIN).unwrap_or(false)
}
