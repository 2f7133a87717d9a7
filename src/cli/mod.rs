//! The command line: arguments in, an exit code out.
//!
//! `main` calls [`run`], which starts the `daemon` or carries out one of the other commands.
//!
//! Invariant: every value is checked here, so that a bad command line changes nothing and exits
//! with 2. Options, their defaults and the exit codes are stable.

mod args;
mod cards;
mod check;
mod detach;
mod fleet;
mod libvirt;
mod offloads;
mod rates;
mod run;
mod stats;
mod values;

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::card::FileError;
use crate::logging::{LogWriter, printable};
use crate::{admin, daemon};
use args::{Artefact, Cli, Command, ServeArgs, one_line};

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
    let mut own = args.iter().skip(1).take_while(|arg| *arg != "--");
    // By QEMU's conventions, this option overrides all others, even unknown ones.
    let outcome = if own.any(|arg| arg == "--print-capabilities") {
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
        Command::Run(options) => return run::start(&options, args),
        Command::Libvirt(command) => libvirt::execute(&command)?,
        Command::Stats(args) => stats::show(&args)?,
        Command::Set(args) => {
            let named = args.card.as_deref().map(cards::socket_of).transpose()?;
            admin::set_limits(
                &named.or(args.socket_path).unwrap_or_default(),
                args.rates.changes(),
            )?;
        }
        Command::Check(args) => return check::show(&args),
        Command::Generate { artefact } => generate(artefact)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn serve(options: ServeArgs, args: &[OsString]) -> Result<ExitCode, Box<dyn Error>> {
    let (options, card) = options.with_card(args)?;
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
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    for command in cli
        .get_subcommands()
        .flat_map(|outer| std::iter::once(outer).chain(outer.get_subcommands()))
    {
        let mut options = Vec::new();
        clap_mangen::Man::new(command.clone()).render_options_section(&mut options)?;
        let heading = format!(
            ".SH \"{}\"\n{}",
            command.get_bin_name().unwrap_or(NAME),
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
