//! The `check` command: prints what `diagnosis` finds, and a verdict.

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use serde_json::json;

use super::args::CheckArgs;
use super::{cards, fleet};
use crate::diagnosis::{self, Finding, Severity};
use crate::logging::printable;
use crate::netlink::Netlink;
use crate::tap::Holders;

/// Fails where backpressure cannot work, and with `--strict` wherever the card is not healthy.
pub fn show(args: &CheckArgs) -> Result<ExitCode, Box<dyn Error>> {
    let tap = match &args.card {
        // A card whose backend has died is worth a check too.
        Some(name) if Netlink::open()?.link_named(name).is_ok_and(|link| link.is_some()) => {
            name.clone()
        }
        Some(name) => cards::only_one(name)?.tap,
        None => args.tap.clone().unwrap_or_default(),
    };
    let mut findings = diagnosis::of_name(&tap, |socket| fleet::fetch(socket, fleet::TIMEOUT / 5))?;
    let pid = Holders::of(&tap).backend_pid();
    if args.strict && pid.is_none() {
        findings.push(diagnosis::no_backend(&tap));
    }
    let healthy = findings.iter().all(|finding| finding.harmless);
    let works = findings.iter().all(|finding| finding.severity != Severity::Problem);
    let mut text = String::new();
    if args.json {
        let json = json!({ "tap": tap, "works": works, "backend_pid": pid, "findings": findings });
        text = format!("{json:#}\n");
    } else {
        for Finding { severity, message, fix, .. } in &findings {
            text += &format!("{severity}: {}\n    fix: {}\n", printable(message), printable(fix));
        }
        let verdict = match works {
            true if findings.iter().any(|finding| finding.blocks_traffic) => {
                "works, but frames do not reach a guest"
            }
            true => "works",
            false => "cannot work",
        };
        text += &format!("{}: backpressure {verdict}\n", tap);
        if args.strict {
            text += &format!("{}: {}healthy\n", tap, if healthy { "" } else { "not " });
        }
    }
    let passes = if args.strict { healthy } else { works };
    match io::stdout().write_all(text.as_bytes()) {
        // A reader that has seen enough does not change the verdict.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(if passes { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
    }
}
