//! The figures of two kernels side by side, and the verdict on them.

use rig::Shift;
use rig::figures::median;
use serde::Serialize;
use strum::IntoEnumIterator;

use crate::measured::Measured;
use crate::names::{self, Flag, Load, Reader};
use crate::profile::{self, Change};

/// The cases of the scenario `coupling`, each with its name in the table.
pub const RATE_CASES: [(&str, &str); 2] =
    [("1 thread, start_xmit", "1 sender"), ("2 threads, start_xmit", "2 senders")];
const RATE_READERS: [&str; 3] = ["QEMU tap", "vhost-net", "backend"];
/// With fewer boots of each kernel, chance alone too often puts all of one below all of the other.
pub const TURNS_FOR_A_VERDICT: usize = 6;

#[derive(Clone, Copy)]
enum Better {
    Less,
    More,
}

/// Each counted figure: its title, where the benchmarks have it, and which way it improves.
const FIGURES: [(&str, Load, &str, Better); 8] = [
    ("Sender at rest, instructions per frame", Load::Rest, names::SENDER, Better::Less),
    ("Reader at rest, instructions per frame", Load::Rest, names::READER, Better::Less),
    ("Frames lost at rest, %", Load::Rest, names::LOST, Better::Less),
    ("Sender under a backlog, instructions per frame", Load::Backlog, names::SENDER, Better::Less),
    ("Reader under a backlog, instructions per frame", Load::Backlog, names::READER, Better::Less),
    ("Frames per wake", Load::Backlog, names::FRAMES_PER_WAKE, Better::More),
    ("Frames lost under a backlog, %", Load::Backlog, names::LOST, Better::Less),
    ("Delay of an urgent frame, in frames ahead of it", Load::Backlog, names::DELAY, Better::Less),
];

/// The change that is still accepted, in percent of the old figure.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Tolerance(pub f64);

impl std::str::FromStr for Tolerance {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().trim_end_matches('%').trim_end().parse() {
            Ok(percent) if (0.0..=100.0).contains(&percent) => Ok(Self(percent)),
            _ => Err("expected a percentage from 0 to 100, such as 2 or 0.5%"),
        }
    }
}

impl Tolerance {
    fn is_exceeded(self, old: f64, new: f64, better: Better) -> bool {
        let worsening = match better {
            Better::Less => new - old,
            Better::More => old - new,
        };
        worsening > old * self.0 / 100.0
    }
}

/// One counted figure. A kernel has none if it lacks the reader, or never wakes a queue.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct Count {
    pub figure: &'static str,
    pub reader: String,
    pub flag: Flag,
    pub old: Option<f64>,
    pub new: Option<f64>,
    pub worse: bool,
}

/// One kernel's side of a [`Rate`], with a sample for each boot.
#[derive(Debug, Serialize)]
pub struct Flood {
    /// In thousands of frames a second.
    pub received: Vec<f64>,
    /// In frames a second.
    pub lost: Vec<f64>,
}

/// One row of the authors' table.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct Rate {
    pub senders: &'static str,
    pub reader: &'static str,
    pub flag: Flag,
    pub old: Flood,
    pub new: Flood,
    /// The change of the frames received, in percent, and its 95% interval.
    pub change: Option<f64>,
    pub interval: Option<[f64; 2]>,
    pub worse: bool,
}

/// Its values are the exit statuses that `git bisect run` expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Verdict {
    NotWorse = 0,
    Worse = 1,
    CannotJudge = 125,
}

/// All that is printed, and written as JSON.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct Comparison {
    pub old: String,
    pub new: String,
    pub tolerance: Tolerance,
    pub verdict: Verdict,
    pub counts: Vec<Count>,
    /// `None` unless both kernels have symbols.
    pub functions: Option<Vec<Change>>,
    pub rates: Vec<Rate>,
    pub rates_are_emulated: bool,
}

impl Comparison {
    /// Judges `new` against `old`.
    pub fn of(old: &Measured, new: &Measured, tolerance: Tolerance) -> Self {
        let emulated = old.rates.iter().chain(&new.rates).any(|row| row.emulated);
        let counts = counts(old, new, tolerance);
        let mut rates = rates(old, new, tolerance);
        if emulated {
            rates.iter_mut().for_each(|rate| rate.worse = false);
        }
        let verdict = if counts.iter().any(|one| one.worse) || rates.iter().any(|one| one.worse) {
            Verdict::Worse
        } else if !has_all_readers(old) || !has_all_readers(new) {
            Verdict::CannotJudge
        } else {
            Verdict::NotWorse
        };
        let have_symbols = !old.profiles.is_empty() && !new.profiles.is_empty();
        Self {
            old: old.release().into(),
            new: new.release().into(),
            tolerance,
            verdict,
            counts,
            functions: have_symbols.then(|| profile::changes(&old.profiles, &new.profiles)),
            rates,
            rates_are_emulated: emulated,
        }
    }
}

fn has_all_readers(kernel: &Measured) -> bool {
    itertools::iproduct!(Load::iter(), Reader::iter(), Flag::iter()).all(|(load, reader, flag)| {
        !kernel.samples(&load.to_string(), &reader.with(flag), names::READER).is_empty()
    })
}

fn counts(old: &Measured, new: &Measured, tolerance: Tolerance) -> Vec<Count> {
    let mut counts = Vec::new();
    for ((figure, load, metric, better), reader, flag) in
        itertools::iproduct!(FIGURES, Reader::iter(), Flag::iter())
    {
        let [old, new] = [old, new]
            .map(|kernel| kernel.samples(&load.to_string(), &reader.with(flag), metric).pop());
        let worse = old.zip(new).is_some_and(|(old, new)| tolerance.is_exceeded(old, new, better));
        counts.push(Count { figure, reader: reader.to_string(), flag, old, new, worse });
    }
    counts
}

fn rates(old: &Measured, new: &Measured, tolerance: Tolerance) -> Vec<Rate> {
    let mut rates = Vec::new();
    for ((case, senders), reader, flag) in
        itertools::iproduct!(RATE_CASES, RATE_READERS, Flag::iter())
    {
        let contestant = if flag == Flag::On { reader.into() } else { format!("{reader}, off") };
        let [old, new] = [old, new].map(|kernel| Flood {
            received: kernel.samples(case, &contestant, names::RECEIVED),
            lost: kernel.samples(case, &contestant, names::LOST_EACH_SECOND),
        });
        if old.received.is_empty() && new.received.is_empty() {
            continue;
        }
        let shift = Shift::between(&old.received, &new.received);
        let percent = |change: f64| 100.0 * change / median(&old.received);
        // Among twelve rows, an interval alone would often blame a kernel for noise.
        let worse = old.received.len().min(new.received.len()) >= TURNS_FOR_A_VERDICT
            && itertools::iproduct!(&old.received, &new.received)
                .all(|(old, new)| tolerance.is_exceeded(*old, *new, Better::More));
        let change = shift.map(|shift| percent(shift.estimate));
        let interval = shift.and_then(|shift| shift.interval).map(|ends| ends.map(percent));
        rates.push(Rate { senders, reader, flag, old, new, change, interval, worse });
    }
    rates
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::measured::Row;

    /// A kernel that loses nothing, and whose other figures are all 1,000.
    pub fn kernel() -> Measured {
        let row = |((_, load, metric, _), reader, flag): ((_, Load, &str, _), Reader, _)| Row {
            case: load.to_string(),
            contestant: reader.with(flag),
            metric: metric.into(),
            samples: vec![if metric == names::LOST { 0.0 } else { 1000.0 }],
            ..Row::default()
        };
        let counts = itertools::iproduct!(FIGURES, Reader::iter(), Flag::iter()).map(row).collect();
        Measured { counts, ..Measured::default() }
    }

    pub fn with_count(metric: &str, value: f64) -> Measured {
        let mut kernel = kernel();
        kernel.counts.iter_mut().rfind(|row| row.metric == metric).unwrap().samples = vec![value];
        kernel
    }

    pub fn with_rates(received: &[f64], emulated: bool) -> Measured {
        let row = |(received, metric): (&f64, &str)| Row {
            case: RATE_CASES[1].0.into(),
            contestant: "vhost-net, off".into(),
            metric: metric.into(),
            samples: vec![*received],
            emulated,
            ..Row::default()
        };
        let rows = itertools::iproduct!(received, [names::RECEIVED, names::LOST_EACH_SECOND]);
        Measured { rates: rows.map(row).collect(), ..kernel() }
    }

    fn verdict(old: &Measured, new: &Measured) -> Verdict {
        Comparison::of(old, new, Tolerance(2.0)).verdict
    }

    #[test]
    fn a_count_is_worse_only_beyond_the_tolerance_and_in_its_own_direction() {
        for (metric, value, expected) in [
            (names::SENDER, 1019.0, Verdict::NotWorse),
            (names::SENDER, 1021.0, Verdict::Worse),
            (names::READER, 500.0, Verdict::NotWorse),
            (names::READER, 1021.0, Verdict::Worse),
            (names::DELAY, 1021.0, Verdict::Worse),
            (names::FRAMES_PER_WAKE, 2000.0, Verdict::NotWorse),
            (names::FRAMES_PER_WAKE, 979.0, Verdict::Worse),
            (names::LOST, 0.002, Verdict::Worse),
        ] {
            assert_eq!(
                verdict(&kernel(), &with_count(metric, value)),
                expected,
                "{metric} {value}"
            );
        }
    }

    #[test]
    fn a_missing_reader_prevents_a_good_verdict_and_not_a_bad_one() {
        let without_vhost = |mut kernel: Measured| {
            kernel.counts.retain(|row| !row.contestant.starts_with("vhost-net"));
            kernel
        };
        assert_eq!(verdict(&kernel(), &without_vhost(kernel())), Verdict::CannotJudge);
        assert_eq!(verdict(&without_vhost(kernel()), &kernel()), Verdict::CannotJudge);
        let lossy = without_vhost(with_count(names::LOST, 50.0));
        assert_eq!(verdict(&kernel(), &lossy), Verdict::Worse);
    }

    #[test]
    fn a_rate_is_worse_only_if_each_of_six_real_boots_is() {
        let old = with_rates(&[100.0, 101.0, 102.0, 103.0, 104.0, 105.0], false);
        let slower = [90.0, 91.0, 92.0, 93.0, 94.0, 95.0];
        assert_eq!(verdict(&old, &with_rates(&slower, false)), Verdict::Worse);
        assert_eq!(verdict(&old, &with_rates(&slower, true)), Verdict::NotWorse);
        assert_eq!(verdict(&old, &with_rates(&slower[1..], false)), Verdict::NotWorse);
        let overlapping = [90.0, 91.0, 92.0, 93.0, 94.0, 99.0];
        assert_eq!(verdict(&old, &with_rates(&overlapping, false)), Verdict::NotWorse);
    }

    #[test]
    fn a_tolerance_is_a_percentage() {
        for text in ["2", "2%", " 2.0 % "] {
            assert_eq!(text.parse(), Ok(Tolerance(2.0)));
        }
        for text in ["", "-1", "2,5", "nan", "101"] {
            assert!(text.parse::<Tolerance>().is_err(), "{text}");
        }
    }
}
