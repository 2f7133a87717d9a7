//! One line for each card of the host.

use std::fmt::{self, Display, Formatter};

use super::counters::{PairStats, QueueStats};
use super::report::Report;
use super::table::{columns, shown};

const HEADINGS: [&str; 11] = [
    "card", "vm", "state", "rx/s", "rx bit/s", "tx/s", "tx bit/s", "drops", "median", "99%",
    "qdisc",
];

pub struct Card<'a> {
    pub name: String,
    pub vm: Option<String>,
    /// There is none if its backend does not answer.
    pub report: Option<&'a Report>,
    pub earlier: Option<&'a Report>,
}

/// Its rates are those since the earlier reports.
pub struct Overview<'a> {
    pub cards: Vec<Card<'a>>,
    /// Drops and delays are those since then too, and not since the start.
    pub recent: bool,
}

fn state(report: &Report) -> &'static str {
    let Some(front_end) = &report.front_end else { return "no-vm" };
    if front_end.active_pairs.is_empty() {
        "no-driver"
    } else if !report.tap.stalled_pairs.is_empty() {
        "stalled"
    } else if !report.tap.slow_pairs.is_empty() {
        "slow"
    } else {
        "running"
    }
}

/// Wherever they happened: in the qdisc, the TAP or the backend.
fn drops(report: &Report) -> u64 {
    let queues = report.pairs.iter().flat_map(PairStats::queues);
    let own: u64 = queues.map(|(_, queue)| queue.total_drops()).sum();
    let device = report.tap.device.iter();
    own + device
        .map(|tap| tap.tx_dropped.saturating_sub(tap.tx_dropped_earlier) + tap.qdisc.drops)
        .sum::<u64>()
}

fn with_prefix(value: f64) -> String {
    let prefixes = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    match prefixes.into_iter().find(|(unit, _)| value >= *unit) {
        Some((unit, prefix)) => format!("{:.1}{prefix}", value / unit),
        None => format!("{value:.0}"),
    }
}

impl Overview<'_> {
    fn row(&self, card: &Card<'_>) -> Vec<String> {
        let mut row = vec![card.name.clone(), card.vm.clone().unwrap_or("-".into())];
        let Some(report) = card.report else {
            row.push("down".into());
            return row;
        };
        let rate = |side: usize, count: fn(&QueueStats) -> u64| {
            let total = |report: &Report| -> u64 {
                report.pairs.iter().map(|pair| count(pair.queues()[side].1)).sum()
            };
            let Some(earlier) = card.earlier else { return "-".into() };
            let seconds = report.uptime_seconds - earlier.uptime_seconds;
            with_prefix(total(report).saturating_sub(total(earlier)) as f64 / seconds)
        };
        row.push(state(report).into());
        for side in [0, 1] {
            row.push(rate(side, |queue| queue.frames.get()));
            row.push(rate(side, |queue| queue.bytes.get().wrapping_mul(8)));
        }
        let since = if self.recent { card.earlier } else { None };
        row.push(drops(report).saturating_sub(since.map_or(0, drops)).to_string());
        row.extend([0.5, 0.99].map(|share| shown(report.delays(since).quantile(share))));
        row.push(shown(card.earlier.and_then(|earlier| report.qdisc_wait(earlier))));
        row
    }
}

impl Display for Overview<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut rows = vec![HEADINGS.map(String::from).to_vec()];
        rows.extend(self.cards.iter().map(|card| self.row(card)));
        columns(out, &rows, 3)
    }
}
