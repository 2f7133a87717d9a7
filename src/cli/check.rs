//! The `check` command.

use std::io::{self, Write};
use std::process::ExitCode;

use super::args::CheckArgs;
use crate::tap::diagnosis::{self, Severity};

/// Fails only where backpressure cannot work.
pub fn show(args: &CheckArgs) -> io::Result<ExitCode> {
    let findings = diagnosis::of_name(&args.tap)?;
    let works = findings.iter().all(|finding| finding.severity != Severity::Problem);
    let mut text = String::new();
    if args.json {
        text = format!(
            "{:#}\n",
            serde_json::json!({ "tap": args.tap, "works": works, "findings": findings })
        );
    } else {
        for finding in &findings {
            text +=
                &format!("{}: {}\n    fix: {}\n", finding.severity, finding.message, finding.fix);
        }
        text += &format!(
            "{}: backpressure {}\n",
            args.tap,
            if works { "works" } else { "cannot work" }
        );
    }
    match io::stdout().write_all(text.as_bytes()) {
        // A reader that has seen enough does not change the verdict.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
        _ => Ok(if works { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
    }
}
