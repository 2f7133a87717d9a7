//! A comparison as plain text for a cover letter, at most 72 columns wide.

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;
use rig::figures::{figure, median};

use crate::comparison::{Comparison, Count, Verdict};
use crate::profile::{Change, LEAST_CHANGE};

/// So many functions are shown, and as many more of the drivers, where a patch most likely is.
const FUNCTIONS_SHOWN: usize = 8;

fn mark(worse: bool) -> &'static str {
    if worse { "!" } else { "" }
}

fn value(value: Option<f64>) -> String {
    value.map_or("-".into(), figure)
}

fn middle(samples: &[f64], scale: f64) -> String {
    // More decimals would not fit.
    match samples {
        [] => "-".into(),
        _ if median(samples) * scale < 100.0 => format!("{:.1}", median(samples) * scale),
        _ => format!("{:.0}", median(samples) * scale),
    }
}

fn percent(change: f64) -> String {
    if change.abs() < 0.05 {
        "0.0%".into()
    } else if change.abs() < 100.0 {
        format!("{change:+.1}%")
    } else {
        format!("{change:+.0}%")
    }
}

impl Count {
    /// Its three columns, and its mark.
    fn cells(&self) -> String {
        let change = match self.old.zip(self.new) {
            Some((old, new)) if old > 0.0 => percent(100.0 * (new - old) / old),
            _ => String::new(),
        };
        let [old, new] = [self.old, self.new].map(value);
        format!("{old:>9}{new:>9}{change:>9} {:1}", mark(self.worse))
    }

    fn is_nothing(&self) -> bool {
        self.old.unwrap_or(0.0) == 0.0 && self.new.unwrap_or(0.0) == 0.0
    }
}

impl Comparison {
    fn count_lines(&self) -> Vec<String> {
        let columns = format!("{:>9}{:>9}{:>9}  ", "old", "new", "change");
        let mut lines = vec![
            format!("{:16}{:^25}{:4}{:^25}", "", "IFF_BACKPRESSURE off", "", "IFF_BACKPRESSURE on"),
            format!("{:12}{columns}{columns}", ""),
        ];
        for counts in self.counts.chunk_by(|one, other| one.figure == other.figure) {
            if counts.iter().all(Count::is_nothing) {
                lines.push(format!("{}: none", counts[0].figure));
                continue;
            }
            lines.push(counts[0].figure.into());
            for (off, on) in counts.iter().tuples() {
                lines.push(format!("  {:10}{}{}", off.reader, off.cells(), on.cells()));
            }
        }
        lines
    }

    fn function_lines(&self) -> Vec<String> {
        let Some(changes) = &self.functions else {
            return vec!["No functions are named: a kernel lacks CONFIG_KALLSYMS.".into()];
        };
        if changes.is_empty() {
            return vec![format!("No function changed by {LEAST_CHANGE} instructions per frame.")];
        }
        let line = |[function, old, new, change, case]: [&str; 5]| {
            format!("{function:29.29}{old:>6}{new:>6}{change:>6}  {case}")
        };
        let mut lines = vec![
            "Functions that changed most, instructions per frame".into(),
            line(["", "old", "new", "diff", "where most"]),
        ];
        let row = |change: &Change| {
            line([
                &format!("  {}", change.function),
                &format!("{:.0}", change.old),
                &format!("{:.0}", change.new),
                &format!("{:+.0}", change.new - change.old),
                &change.case,
            ])
        };
        lines.extend(changes.iter().take(FUNCTIONS_SHOWN).map(row));
        let rest = changes.iter().skip(FUNCTIONS_SHOWN);
        let in_drivers = Vec::from_iter(rest.filter(|change| change.is_in_a_driver()));
        if !in_drivers.is_empty() {
            lines.push("Others in tun and vhost".into());
            lines.extend(in_drivers.into_iter().take(FUNCTIONS_SHOWN).map(row));
        }
        lines
    }

    fn rate_lines(&self) -> Vec<String> {
        let Some(first) = self.rates.first() else {
            return vec!["No rates were measured; they need a working KVM.".into()];
        };
        let mut lines = vec![format!(
            "pktgen into a guest that drops in XDP, kpps, median of {} boot(s)",
            first.old.received.len()
        )];
        if self.rates_are_emulated {
            lines.push("EMULATED: these rank only roughly, and are not judged".into());
        }
        let line = |[name, old, new, change, interval, old_lost, new_lost, mark]: [&str; 8]| {
            format!(
                "{name:16}{old:>7}{new:>7}{change:>8}{interval:>18}{old_lost:>7}{new_lost:>7} {mark}"
            )
        };
        lines.push(format!("{:22}received{:34}lost", "", ""));
        lines.push(line(["", "old", "new", "change", "95% interval", "old", "new", ""]));
        for rates in self.rates.chunk_by(|one, other| one.senders == other.senders) {
            lines.push(rates[0].senders.into());
            for rate in rates {
                lines.push(line([
                    &format!("  {}, {}", rate.reader, rate.flag),
                    &middle(&rate.old.received, 1.0),
                    &middle(&rate.new.received, 1.0),
                    &rate.change.map(percent).unwrap_or_default(),
                    &rate.interval.map(|ends| ends.map(percent).join("..")).unwrap_or_default(),
                    &middle(&rate.old.lost, 1e-3),
                    &middle(&rate.new.lost, 1e-3),
                    mark(rate.worse),
                ]));
            }
        }
        lines
    }

    fn verdict_line(&self) -> String {
        let tolerance = self.tolerance.0;
        match self.verdict {
            Verdict::NotWorse => format!("Nothing got worse by more than {tolerance}%."),
            Verdict::Worse => format!("The figures marked ! got worse by more than {tolerance}%."),
            Verdict::CannotJudge => "No verdict: a kernel lacks vhost-net.".into(),
        }
    }
}

impl Display for Comparison {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let heading = vec![
            format!("old: {}", self.old),
            format!("new: {}", self.new),
            "60-byte frames through pfifo_fast and a TAP's ring of 1000, on one CPU".into(),
        ];
        let parts = [
            heading,
            self.count_lines(),
            self.function_lines(),
            self.rate_lines(),
            vec![self.verdict_line()],
        ];
        let part = |lines: &Vec<String>| lines.iter().map(|line| line.trim_end()).join("\n");
        writeln!(out, "{}", parts.iter().map(part).join("\n\n"))
    }
}

#[cfg(test)]
mod tests {
    use crate::comparison::tests::{kernel, with_count, with_rates};
    use crate::comparison::{Comparison, Tolerance};
    use crate::names;
    use crate::profile::Change;

    #[test]
    fn the_widest_figures_fit_72_columns() {
        let old = with_rates(&[14_880.0, 14_881.0, 14_882.0, 14_883.0, 14_884.0, 14_885.0], false);
        let mut new = with_rates(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], false);
        new.counts = with_count(names::READER, 999_999.0).counts;
        let mut comparison = Comparison::of(&old, &new, Tolerance(2.0));
        let case = "vhost-net, off, backlog".into();
        let change = Change { function: "f".repeat(80), case, old: 0.0, new: 12_345.0 };
        comparison.functions = Some(vec![change]);
        let text = comparison.to_string();
        assert!(text.is_ascii() && text.lines().all(|line| line.len() <= 72), "{text}");
        assert!(text.contains("999999  +99900% !") && text.contains("-100.0%..-100.0%"), "{text}");
    }

    #[test]
    fn emulated_rates_are_labelled() {
        let rates = with_rates(&[5.0], true);
        assert!(Comparison::of(&rates, &rates, Tolerance(2.0)).to_string().contains("EMULATED"));
        let text = Comparison::of(&kernel(), &kernel(), Tolerance(2.0)).to_string();
        assert!(text.contains("No rates were measured") && !text.contains('!'), "{text}");
    }
}
