//! The `stats` command: prints the reports that `fleet` fetches, in one of the formats of `stats`.

use std::error::Error;
use std::fmt::{self, Write as _};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use serde::Serialize;

use super::args::StatsArgs;
use super::cards;
use super::fleet::{Fleet, Reports};
use crate::admin::stats_path;
use crate::logging::printable;
use crate::stats::Report;
use crate::stats::overview::{Card, Overview};
use crate::stats::prometheus::Metrics;
use crate::stats::table::Table;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const RATE_INTERVAL: Duration = Duration::from_millis(250);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// One line of JSON.
#[derive(Serialize)]
struct Line<'a> {
    socket: &'a str,
    up: bool,
    #[serde(flatten)]
    report: Option<&'a Report>,
}

impl StatsArgs {
    fn names_none(&self) -> bool {
        self.cards.is_empty() && self.socket_path.is_empty() && self.stats_socket.is_empty()
    }

    /// The backends, and whether the arguments may name several, of which some may be down.
    fn fleet(&self) -> Result<(Fleet, bool), Box<dyn Error>> {
        if self.names_none() {
            return Ok((cards::all(), true));
        }
        let mut fleet = Fleet::default();
        for name in &self.cards {
            cards::named(name)?.into_iter().for_each(|card| fleet.add_found(card.stats_socket));
        }
        self.stats_socket.iter().for_each(|path| fleet.add(path, path.clone()));
        for path in &self.socket_path {
            if path.is_dir() {
                fleet.add_directory(path)?;
            } else {
                fleet.add(path, stats_path(path));
            }
        }
        let several = fleet.len().max(self.socket_path.len() + self.stats_socket.len()) > 1
            || self.socket_path.iter().any(|path| path.is_dir());
        Ok((fleet, several))
    }

    /// Whether to ask once more before printing, since what is shown needs a rate.
    fn needs_rates(&self, reports: &Reports) -> bool {
        let mut answers = reports.values().flatten();
        if self.json || self.prometheus {
            false
        } else if self.watch {
            true
        } else if self.names_none() {
            answers.next().is_some()
        } else {
            answers.any(Report::has_qdisc_backlog)
        }
    }
}

pub fn show(args: &StatsArgs) -> Result<(), Box<dyn Error>> {
    let (mut out, mut earlier) = (io::stdout(), None);
    loop {
        let (fleet, several) = args.fleet()?;
        let reports = fleet.reports(several)?;
        if !several && let Some(Err(error)) = reports.values().next() {
            return Err(error.as_str().into());
        }
        if earlier.is_some() || !args.needs_rates(&reports) {
            for error in reports.values().filter_map(|report| report.as_ref().err()) {
                log::warn!("{error}");
            }
            let samples = Samples { now: &reports, earlier: &earlier.unwrap_or_default() };
            let text = if args.prometheus {
                metrics(&reports, several)?.to_string()
            } else if args.json {
                json(&reports, several || args.watch)?
            } else if args.names_none() {
                samples.overview(args.watch)
            } else {
                samples.tables(several, args.watch)?
            };
            if args.watch && !args.json {
                write!(out, "{}", if out.is_terminal() { CLEAR_SCREEN } else { "\n" })?;
            }
            write!(out, "{text}")?;
            if !args.watch {
                return Ok(());
            }
        }
        earlier = Some(reports);
        std::thread::sleep(if args.watch { WATCH_INTERVAL } else { RATE_INTERVAL });
    }
}

fn metrics(reports: &Reports, fleet: bool) -> Result<Metrics, fmt::Error> {
    let mut metrics = Metrics::default();
    for (socket, report) in reports {
        metrics.add_up(socket, report.is_ok())?;
        report.iter().try_for_each(|report| metrics.add(report, fleet.then_some(socket)))?;
    }
    Ok(metrics)
}

fn json(reports: &Reports, in_lines: bool) -> serde_json::Result<String> {
    let texts = reports.iter().map(|(socket, report)| {
        let line = Line { socket, up: report.is_ok(), report: report.as_ref().ok() };
        Ok(if in_lines {
            serde_json::to_string(&line)?
        } else {
            serde_json::to_string_pretty(&line)?
        } + "\n")
    });
    texts.collect()
}

/// The reports of now, and those from which rates follow.
struct Samples<'r> {
    now: &'r Reports,
    earlier: &'r Reports,
}

impl Samples<'_> {
    /// After a restart of the backend there is nothing to compare with.
    fn before(&self, socket: &str, report: &Report) -> Option<&Report> {
        let earlier = self.earlier.get(socket)?.as_ref().ok()?;
        (earlier.uptime_seconds < report.uptime_seconds).then_some(earlier)
    }

    fn tables(&self, several: bool, with_rates: bool) -> Result<String, fmt::Error> {
        let mut text = String::new();
        for (socket, report) in self.now {
            if several {
                let gap = if text.is_empty() { "" } else { "\n" };
                let state = if report.is_ok() { "" } else { ": down" };
                writeln!(text, "{gap}socket     {}{state}", printable(socket))?;
            }
            let Ok(report) = report else { continue };
            let before = self.before(socket, report);
            let qdisc_wait = before.and_then(|before| report.qdisc_wait(before));
            let table =
                Table { report, earlier: if with_rates { before } else { None }, qdisc_wait };
            table.to_string().lines().try_for_each(|line| writeln!(text, "{}", printable(line)))?;
        }
        Ok(text)
    }

    fn overview(&self, recent: bool) -> String {
        let cards = self.now.iter().map(|(socket, report)| {
            let report = report.as_ref().ok();
            Card {
                name: printable(report.map_or(socket, |report| &report.tap.name)).to_string(),
                vm: report.and_then(cards::vm_of).map(|vm| printable(&vm).to_string()),
                report,
                earlier: report.and_then(|report| self.before(socket, report)),
            }
        });
        Overview { cards: cards.collect(), recent }.to_string()
    }
}
