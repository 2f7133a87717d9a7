//! The samples of a run, and their tables.

use itertools::Itertools;
use qemu_guest::Accelerator;
pub use rig::figures::{figure, median, percentile};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::origin::{Origin, sender};

/// The samples of one measurement. None means that it is not available on this machine.
#[derive(Clone, Deserialize)]
pub struct Row {
    pub scenario: String,
    pub case: String,
    pub contestant: String,
    pub metric: String,
    pub samples: Vec<f64>,
}

#[derive(Default)]
pub struct Results(pub Vec<Row>);

/// The median's confidence interval of 95%, by the sign test. It needs six samples.
pub fn interval(samples: &[f64]) -> Option<[f64; 2]> {
    let sorted = Vec::from_iter(samples.iter().copied().sorted_by(f64::total_cmp));
    let (count, mut outside) = (sorted.len(), 0);
    // The chance that exactly `outside` samples lie below the median, and that at most so many do.
    let mut chance = 0.5_f64.powf(count as f64);
    let mut tail = chance;
    while tail <= 0.025 {
        outside += 1;
        chance *= (count + 1 - outside) as f64 / outside as f64;
        tail += chance;
    }
    Some([sorted[outside.checked_sub(1)?], sorted[count - outside]])
}

/// The median, with the least and the greatest sample.
pub fn summary(samples: &[f64]) -> String {
    let [least, median, most] = [0, 50, 100].map(|percent| figure(percentile(samples, percent)));
    match samples {
        [] => "not available".into(),
        _ if least == most => median,
        _ => format!("{median} ({least}-{most})"),
    }
}

/// Whether an emulator sets a scenario's pace: the lab's, or that of the guest in `coupling`.
fn is_emulated(scenario: &str) -> bool {
    rig::lab::is_emulated() || (scenario == "coupling" && Accelerator::best() == Accelerator::Tcg)
}

impl Results {
    fn position(&self, key: [&str; 4]) -> Option<usize> {
        self.0
            .iter()
            .position(|row| [&row.scenario, &row.case, &row.contestant, &row.metric] == key)
    }

    pub fn row(
        &mut self,
        scenario: &str,
        case: &str,
        contestant: &str,
        metric: &str,
    ) -> &mut Vec<f64> {
        let key = [scenario, case, contestant, metric];
        let index = self.position(key).unwrap_or_else(|| {
            let [scenario, case, contestant, metric] = key.map(String::from);
            self.0.push(Row { scenario, case, contestant, metric, samples: Vec::new() });
            self.0.len() - 1
        });
        &mut self.0[index].samples
    }

    /// By scenario, case, contestant and metric.
    pub fn samples(&self, key: [&str; 4]) -> &[f64] {
        self.position(key).map_or(&[], |index| &self.0[index].samples)
    }

    /// The ratio in each repeat.
    pub fn ratios(&self, above: [&str; 4], below: [&str; 4]) -> Vec<f64> {
        self.samples(above)
            .iter()
            .zip(self.samples(below))
            .map(|(above, below)| above / below)
            .collect()
    }

    /// A Markdown table for each scenario.
    pub fn tables(&self) -> String {
        let mut text = String::new();
        for scenario in self.0.iter().map(|row| &row.scenario).unique() {
            let rows = || self.0.iter().filter(|row| row.scenario == *scenario);
            let metrics = rows().map(|row| row.metric.as_str()).unique().collect_vec();
            let mut lines = vec![
                [&["case", "contestant"], &metrics[..]]
                    .concat()
                    .into_iter()
                    .map(String::from)
                    .collect(),
            ];
            for case in rows().map(|row| &row.case).unique() {
                for contestant in
                    rows().filter(|row| row.case == *case).map(|row| &row.contestant).unique()
                {
                    let cell = |metric: &&str| {
                        self.position([scenario, case, contestant, metric])
                            .map(|index| summary(&self.0[index].samples))
                    };
                    let cells = metrics.iter().map(|metric| cell(metric).unwrap_or_default());
                    lines.push(
                        [case.clone(), contestant.clone()].into_iter().chain(cells).collect(),
                    );
                }
            }
            text += &markdown(scenario, &lines);
        }
        text
    }

    pub fn json(&self, origin: &Origin) -> Value {
        let row = |row: &Row| {
            let mut json = json!({
                "scenario": row.scenario, "case": row.case, "contestant": row.contestant, "metric": row.metric,
                "median": median(&row.samples), "samples": row.samples, "emulated": is_emulated(&row.scenario),
                "sender": sender(&row.scenario, &row.case),
            });
            json!(origin)
                .as_object()
                .into_iter()
                .flatten()
                .for_each(|(key, value)| json[key] = value.clone());
            json
        };
        self.0.iter().map(row).collect()
    }
}

/// A table whose first line is its heading.
pub fn markdown(title: &str, lines: &[Vec<String>]) -> String {
    let widths: Vec<_> = (0..lines[0].len())
        .filter_map(|column| lines.iter().map(|line| line[column].len()).max())
        .collect();
    let rule = widths.iter().map(|width| "-".repeat(*width)).collect();
    let line = |cells: &Vec<String>| {
        let cells: Vec<_> =
            cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let label = if is_emulated(title) { " (emulated)" } else { "" };
    format!(
        "## {title}{label}\n\n{}\n",
        [&lines[0], &rule].into_iter().chain(&lines[1..]).map(line).collect::<String>()
    )
}
