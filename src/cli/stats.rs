//! The `stats` command: prints the reports that `fleet` fetches, in one of the formats of `stats`.

use std::error::Error;
use std::fmt::{self, Write as _};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use serde::Serialize;

use super::args::StatsArgs;
use super::fleet::Reports;
use crate::logging::printable;
use crate::stats::Report;
use crate::stats::prometheus::Metrics;
use crate::stats::table::Table;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// One line of JSON.
#[derive(Serialize)]
struct Line<'a> {
    socket: &'a str,
    up: bool,
    #[serde(flatten)]
    report: Option<&'a Report>,
}

pub fn show(args: &StatsArgs) -> Result<(), Box<dyn Error>> {
    let (mut out, mut earlier, fleet) = (io::stdout(), None, args.is_fleet());
    loop {
        let reports = args.reports()?;
        for error in reports.values().filter_map(|report| report.as_ref().err()) {
            if !fleet {
                return Err(error.as_str().into());
            }
            log::warn!("{error}");
        }
        if args.prometheus {
            write!(out, "{}", metrics(&reports, fleet)?)?;
        } else if args.json {
            write!(out, "{}", json(&reports, fleet || args.watch)?)?;
        } else if let Some(earlier) = &earlier {
            let separator = if out.is_terminal() { CLEAR_SCREEN } else { "\n" };
            write!(out, "{separator}{}", tables(&reports, earlier, fleet)?)?;
        } else if !args.watch {
            write!(out, "{}", tables(&reports, &Reports::new(), fleet)?)?;
        }
        if !args.watch {
            return Ok(());
        }
        earlier = Some(reports);
        std::thread::sleep(WATCH_INTERVAL);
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

fn tables(reports: &Reports, earlier: &Reports, fleet: bool) -> Result<String, fmt::Error> {
    let mut text = String::new();
    for (socket, report) in reports {
        if fleet {
            let gap = if text.is_empty() { "" } else { "\n" };
            writeln!(
                text,
                "{gap}socket     {}{}",
                printable(socket),
                if report.is_ok() { "" } else { ": down" }
            )?;
        }
        let Ok(report) = report else { continue };
        // After a restart of the backend there is nothing to compare with.
        let earlier = earlier.get(socket).and_then(|earlier| earlier.as_ref().ok());
        let earlier = earlier.filter(|earlier| earlier.uptime_seconds < report.uptime_seconds);
        Table { report, earlier }
            .to_string()
            .lines()
            .try_for_each(|line| writeln!(text, "{}", printable(line)))?;
    }
    Ok(text)
}
