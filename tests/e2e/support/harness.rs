//! Runs each test whose needs this machine meets, and reports each other one as ignored.
//!
//! `tests/run` asks what the tests need, installs that, and takes those whose needs the kernel does
//! not meet to the lab. There it passes `--include-ignored`, with which an unmet need is a failure.
//! The exception is a program that `tests/run` cannot install: without it, its tests stay ignored.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::sync::mpsc;

use clap::{Parser, ValueEnum};
use itertools::Itertools;
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use rig::{Alarm, Host, KernelFeature, Vmm};

/// Something without which a test cannot run.
pub trait Need: Display + Sync {
    fn is_met(&self) -> bool;

    /// What the user must do, if it is not met and `tests/run` cannot meet it.
    fn excuse(&self) -> Option<String> {
        None
    }
}

impl Need for KernelFeature {
    fn is_met(&self) -> bool {
        self.is_present()
    }
}

pub struct Test {
    /// The path, with this crate's name in front.
    pub path: &'static str,
    pub needs: &'static [&'static dyn Need],
    /// The `--io` of its backends.
    pub engine: &'static str,
    pub vmm: Vmm,
    pub body: fn(&Host),
}

inventory::collect!(Test);

/// Registers one test.
macro_rules! register {
    ($test:ident, $variant:literal, $engine:literal, [$($need:expr),*], $body:expr) => {
        register!($test, $variant, $engine, [$($need),*], $body, Qemu);
    };
    ($test:ident, $variant:literal, $engine:literal, [$($need:expr),*], $body:expr, $vmm:ident) => {
        inventory::submit!(crate::support::harness::Test {
            path: concat!(module_path!(), "::", stringify!($test), $variant),
            needs: &[$(&$need),*],
            engine: $engine,
            vmm: rig::Vmm::$vmm,
            body: $body,
        });
    };
}

/// Runs each `fn(&Host)` once. What it needs follows its name, in brackets.
macro_rules! once {
    ($($test:ident $([$($need:expr),*])?),* $(,)?) => {$(
        register!($test, "", "auto", [$($($need),*)?], $test);
    )*};
}

/// Like `once`, with io_uring and again with plain system calls.
macro_rules! on_both_engines {
    ($($test:ident $([$($need:expr),*])?),* $(,)?) => {$(
        register!($test, "::uring", "uring", [rig::KernelFeature::IoUring $($(, $need)*)?], $test);
        register!($test, "::plain", "plain", [$($($need),*)?], $test);
    )*};
}

impl Test {
    fn name(&self) -> &'static str {
        self.path.trim_start_matches(concat!(env!("CARGO_CRATE_NAME"), "::"))
    }

    /// Why it runs nowhere, and may.
    fn excuse(&self) -> Option<String> {
        self.needs.iter().find_map(|need| Some(format!("needs {need}: {}", need.excuse()?)))
    }

    fn has_need(&self, name: &String) -> bool {
        self.needs.iter().any(|need| need.to_string() == *name)
    }

    /// Why it cannot run here.
    fn obstacle(&self) -> Option<String> {
        if !nix::unistd::geteuid().is_root() {
            return Some("needs root".into());
        }
        let unmet = self.needs.iter().filter(|need| !need.is_met()).join(", ");
        (!unmet.is_empty()).then(|| format!("needs {unmet}"))
    }

    fn trial(&'static self, required: bool) -> Trial {
        Trial::ignorable_test(self.name(), move || {
            match self.excuse().or_else(|| self.obstacle()) {
                Some(obstacle) if required && self.excuse().is_none() => {
                    Err(format!("it ran nowhere: it {obstacle}").into())
                }
                Some(obstacle) => Ok(Completion::ignored_with(obstacle)),
                None => self.run().map(|()| Completion::Completed),
            }
        })
    }

    /// A namespace belongs to a thread, and so do the processes that it starts.
    fn run(&'static self) -> Result<(), Failed> {
        verdict(self.name(), self.engine, |host| {
            host.vmm = self.vmm;
            (self.body)(host);
        })
        .map_err(Into::into)
    }
}

/// Runs `body` on a new host, until it ends or the host's alarm is raised. After an alarm it is
/// left to fail by itself, without its files.
pub fn verdict(
    name: &str,
    engine: &'static str,
    body: impl FnOnce(&mut Host) + Send + 'static,
) -> Result<(), String> {
    let (sender, verdicts) = mpsc::channel();
    let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
        let ended = std::panic::catch_unwind(AssertUnwindSafe(|| {
            let mut host = Host::new(engine);
            let (sender, directory) = (sender.clone(), host.path(""));
            host.alarm = Alarm::new(move |reason| {
                let _ = std::fs::remove_dir_all(&directory);
                let _ = sender.send(Err(reason));
            });
            body(&mut host);
        }));
        let _ = sender.send(ended.map_err(|_| "its panic is printed above".into()));
    });
    thread.map_err(|error| error.to_string())?;
    verdicts.recv().map_err(|error| error.to_string())?
}

/// The tests at these places in the list, from 0.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Half {
    Even,
    Odd,
}

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    libtest: Arguments,
    /// More filters. A test runs if any of them matches
    #[arg(value_name = "FILTER")]
    more_filters: Vec<String>,
    /// Leave out the tests that have this need
    #[arg(long, value_name = "NEED")]
    without: Vec<String>,
    /// Leave out the tests that do not have this need
    #[arg(long, value_name = "NEED")]
    with: Vec<String>,
    /// Of the tests that remain, run only every other one
    #[arg(long)]
    half: Option<Half>,
    /// Print what the tests need, and run none
    #[arg(long)]
    list_needs: bool,
    /// Print the tests that cannot run here, and run none
    #[arg(long)]
    list_unmet: bool,
}

impl Options {
    fn selects(&self, test: &'static Test) -> bool {
        let matches = |filter: Option<&String>| {
            let arguments = Arguments { filter: filter.cloned(), ..self.libtest.clone() };
            !arguments.is_filtered_out(&test.trial(false))
        };
        (matches(self.libtest.filter.as_ref()) || self.more_filters.iter().map(Some).any(matches))
            && !self.without.iter().any(|need| test.has_need(need))
            && self.with.iter().all(|need| test.has_need(need))
    }
}

pub fn main() -> ExitCode {
    let options = Options::parse();
    let mut halves = [Half::Even, Half::Odd].into_iter().cycle();
    let mut is_in_half = || options.half.is_none() || options.half == halves.next();
    let (tests, left_out): (Vec<_>, Vec<_>) = inventory::iter::<Test>()
        .sorted_by_key(|test| test.path)
        .partition(|test| options.selects(test) && is_in_half());
    let due = tests.iter().filter(|test| test.excuse().is_none() && !options.libtest.list);
    if options.list_needs {
        let needs = due.flat_map(|test| test.needs).map(ToString::to_string);
        needs.unique().for_each(|need| println!("{need}"));
    } else if options.list_unmet {
        let unmet = due.filter(|test| test.obstacle().is_some());
        unmet.for_each(|test| println!("{}", test.name()));
    } else {
        let required = options.libtest.include_ignored;
        let trials = tests.iter().chain(&left_out).map(|test| test.trial(required)).collect();
        // The library takes one filter, so it is told which tests to skip instead.
        let skip = left_out.iter().map(|test| test.name().into()).collect();
        let arguments = Arguments { filter: None, skip, exact: true, ..options.libtest };
        return libtest_mimic::run(&arguments, trials).exit_code();
    }
    ExitCode::SUCCESS
}
