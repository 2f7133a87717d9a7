//! The changes since an earlier run.

use std::error::Error;
use std::fs;

use itertools::Itertools;
use rig::Shift;

use crate::origin::Origin;
use crate::results::{Results, Row, figure, markdown, median, summary};

/// The rows of a `results.json`.
#[derive(Clone)]
pub struct Earlier(Vec<(Row, Origin)>);

impl Earlier {
    pub fn read(path: &str) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let rows: Vec<serde_json::Value> = serde_json::from_slice(&fs::read(path)?)?;
        let parse = |row: serde_json::Value| {
            Ok((serde_json::from_value(row.clone())?, serde_json::from_value(row)?))
        };
        rows.into_iter().map(parse).collect::<Result<_, _>>().map(Self)
    }

    /// A table of the measurements that both have, if there is one.
    pub fn changes(&self, results: &Results) -> Option<String> {
        let lines = self.0.iter().filter_map(|(old, _)| {
            let new = results.samples([&old.scenario, &old.case, &old.contestant, &old.metric]);
            let (shift, base) = (Shift::between(&old.samples, new)?, median(&old.samples));
            let show = |change: f64| {
                if base == 0.0 { figure(change) } else { format!("{:+.1}%", 100.0 * change / base) }
            };
            let verdict = match shift.is_noise() {
                None => "too few repeats",
                Some(true) => "within noise",
                Some(false) if shift.estimate > 0.0 => "HIGHER",
                Some(false) => "LOWER",
            };
            Some(vec![
                format!("{}: {}/{}, {}", old.scenario, old.case, old.contestant, old.metric),
                summary(&old.samples),
                summary(new),
                show(shift.estimate),
                shift.interval.iter().flatten().copied().map(show).join(" to "),
                verdict.into(),
            ])
        });
        let heading =
            ["measure", "before", "now", "change", "95% interval", ""].map(String::from).to_vec();
        let lines = [heading].into_iter().chain(lines).collect_vec();
        let origins = self.0.iter().map(|(_, origin)| origin).unique().join("; ");
        (lines.len() > 1).then(|| markdown(&format!("changes since {origins}"), &lines))
    }
}
