//! The `stats` command.

use std::error::Error;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use super::args::StatsArgs;
use crate::daemon::stats_path;
use crate::stats::Report;
use crate::stats::prometheus::Metrics;
use crate::stats::table::Table;

const PATIENCE: Duration = Duration::from_secs(15);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub fn show(args: &StatsArgs) -> Result<(), Box<dyn Error>> {
    let path = args
        .stats_socket
        .clone()
        .or(args.socket_path.as_deref().map(stats_path))
        .unwrap_or_default();
    let mut report = fetch(&path)?;
    let mut out = io::stdout();
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else if args.prometheus {
        write!(out, "{}", Metrics(&report))?;
    } else if args.watch {
        let separator = if out.is_terminal() { CLEAR_SCREEN } else { "\n" };
        loop {
            std::thread::sleep(WATCH_INTERVAL);
            let earlier = std::mem::replace(&mut report, fetch(&path)?);
            // After a restart of the backend there is nothing to compare with.
            let earlier =
                Some(&earlier).filter(|earlier| earlier.uptime_seconds < report.uptime_seconds);
            write!(out, "{separator}{}", Table { report: &report, earlier })?;
        }
    } else {
        write!(out, "{}", Table { report: &report, earlier: None })?;
    }
    Ok(())
}

fn fetch(path: &Path) -> Result<Report, String> {
    let shown = path.display();
    let mut socket = UnixStream::connect(path).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            format!("no permission for {shown}; run as the backend's user or in its --socket-group")
        }
        _ => format!(
            "no backend answers on {shown}: {error}; pass the --socket-path of one that runs"
        ),
    })?;
    let mut json = Vec::new();
    socket.set_read_timeout(Some(PATIENCE)).and_then(|()| socket.read_to_end(&mut json)).map_err(
        |error| format!("the backend on {shown} does not answer: {error}; is it stopped?"),
    )?;
    serde_json::from_slice(&json).map_err(|error| {
        format!("{shown} sent no statistics ({error}); is it a backend's statistics socket?")
    })
}
