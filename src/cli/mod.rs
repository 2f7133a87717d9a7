//! The command line: arguments in, an exit code out.
//!
//! `main` calls [`run`], which starts the `daemon` or carries out one of the other commands.
//!
//! Invariant: every value is checked here, so that a bad command line changes nothing and exits
//! with 2. Options, their defaults and the exit codes are stable.

mod args;
mod check;
mod detach;
mod fleet;
mod offloads;
mod rates;
mod stats;
mod values;

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::card::{Card, FileError};
use crate::logging::{LogWriter, printable};
use crate::{admin, daemon};
use args::{Artefact, Cli, Command, ServeArgs};

const NAME: &str = env!("CARGO_PKG_NAME");
const USAGE_ERROR: u8 = 2;

/// Runs the `vhost-user-tap` program with `args`, of which the first is its own name.
///
/// It takes over the process: it handles signals, sets the logger, and enters a sandbox that cannot
/// be left. Call it from `main`, before any thread is started.
///
/// The exit code is 0 on success, 1 on failure, and 2 for a bad command line.
pub fn run(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let args: Vec<OsString> = args.into_iter().collect();
    // By QEMU's conventions, this option overrides all others, even unknown ones.
    let outcome = if args.iter().skip(1).any(|arg| arg == "--print-capabilities") {
        writeln!(io::stdout(), "{}", serde_json::json!({ "type": "net", "features": [] }))
            .map_err(Into::into)
            .map(|()| ExitCode::SUCCESS)
    } else {
        Cli::try_parse_from(&args).map_err(Into::into).and_then(|cli| execute(cli, &args))
    };
    let code = outcome.unwrap_or_else(report);
    LogWriter::drain();
    code
}

fn execute(cli: Cli, args: &[OsString]) -> Result<ExitCode, Box<dyn Error>> {
    let Some(command) = cli.command else { return serve(cli.serve, args) };
    start_logging(None);
    match command {
        Command::Stats(args) => stats::show(&args)?,
        Command::Set(args) => admin::set_limits(&args.socket_path, args.rates.changes())?,
        Command::Check(args) => return Ok(check::show(&args)?),
        Command::Generate { artefact } => generate(artefact)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn serve(mut options: ServeArgs, args: &[OsString]) -> Result<ExitCode, Box<dyn Error>> {
    let mut card = Card::default();
    if let Some(path) = options.card.clone() {
        card = Card::read(&path, options.card_optional)?;
        let all = args.iter().cloned().chain(card.options.iter().map(Into::into));
        let cli = Cli::try_parse_from(all).map_err(|error| FileError {
            path,
            line: Some(card.options_line),
            cause: format!("OPTIONS: {}", one_line(&error)),
        });
        options = cli?.serve;
    }
    start_logging(card.log_filter.as_deref());
    // A daemon's exit code is lost, so a bad command line must show before there is one.
    let (detaches, config) = (options.detach, options.into_config(card)?);
    if detaches {
        return Ok(detach::run(args)?);
    }
    daemon::serve(&config)?;
    Ok(ExitCode::SUCCESS)
}

fn report(error: Box<dyn Error>) -> ExitCode {
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let (line, code) = match error.downcast::<clap::Error>() {
        Ok(help) if !help.use_stderr() => {
            return help.print().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
        }
        Ok(usage) => (format!("{}; see --help", one_line(&usage)), USAGE_ERROR.into()),
        Err(error) if error.is::<FileError>() => (error.to_string(), USAGE_ERROR.into()),
        Err(error) => (error.to_string(), ExitCode::FAILURE),
    };
    // There is nowhere left to report a failure of this.
    let _ = LogWriter.write_all(format!("{NAME}: {}\n", printable(&line)).as_bytes());
    code
}

/// Clap's message and its tips, without the usage.
fn one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let relevant =
        paragraphs.take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
    relevant
        .map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect::<Vec<_>>()
        .join("; ")
}

fn start_logging(filter: Option<&str>) {
    // virtio-queue logs what a guest does wrong without a limit; the backend reports it itself.
    let _ = env_logger::Builder::new()
        .filter_level(log::LevelFilter::Info)
        .parse_env(env_logger::Env::new().default_filter_or(filter.unwrap_or("info")))
        .filter_module("virtio_queue", log::LevelFilter::Off)
        .format(|out, record| {
            let level = record.level().as_str().to_lowercase();
            writeln!(out, "{NAME}: {level}: {}", printable(&record.args().to_string()))
        })
        .target(env_logger::Target::Pipe(Box::new(LogWriter)))
        .try_init();
}

fn generate(artefact: Artefact) -> io::Result<()> {
    let mut text = Vec::new();
    let shell = match artefact {
        Artefact::Man => return man_page(),
        Artefact::Bash => clap_complete::Shell::Bash,
        Artefact::Zsh => clap_complete::Shell::Zsh,
        Artefact::Fish => clap_complete::Shell::Fish,
    };
    clap_complete::generate(shell, &mut Cli::command(), NAME, &mut text);
    io::stdout().write_all(&text)
}

/// One page, with a section for the options of each subcommand.
fn man_page() -> io::Result<()> {
    let mut out = io::stdout();
    let page = clap_mangen::Man::new(Cli::command());
    page.render_title(&mut out)?;
    page.render_name_section(&mut out)?;
    page.render_synopsis_section(&mut out)?;
    page.render_description_section(&mut out)?;
    page.render_options_section(&mut out)?;
    for command in Cli::command().get_subcommands() {
        let mut options = Vec::new();
        clap_mangen::Man::new(command.clone()).render_options_section(&mut options)?;
        let heading = format!(
            ".SH \"{NAME} {}\"\n{}",
            command.get_name(),
            command.get_about().unwrap_or_default()
        );
        out.write_all(
            String::from_utf8_lossy(&options).replace(".SH OPTIONS", &heading).as_bytes(),
        )?;
    }
    writeln!(
        out,
        ".SH NOTES\n.nf\n{}\n.fi",
        args::EXAMPLES.replace('\\', "\\e").replace('-', "\\-")
    )
}
