//! Everything that needs privileges, in order, and then their surrender.

use std::io;
use std::sync::Arc;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use sd_notify::NotifyState;

use super::control::Control;
use super::socket::{FrontEnds, Listener};
use super::{Config, Endpoint, Error, sandbox, stats_path};
use crate::flow::{Backlog, LimitMode, Rules};
use crate::inherited::Inherited;
use crate::offload::Coalescing;
use crate::stats::Modes;
use crate::tap::diagnosis::{self, Severity};
use crate::tap::{Backpressure, Engine, Offloads, Source, Tap};
use crate::vhost::{Card, Device, OffloadSet};
use crate::worker::{Settings, Worker};

/// Runs the backend until it is told to stop.
pub fn serve(config: &Config) -> Result<(), Error> {
    let mut inherited = Inherited::claim(config.descriptors());
    let signals = take_signals()?;
    raise_descriptor_limit();
    let front_ends = FrontEnds::open(&config.endpoint, config.socket_group, &mut inherited)?;
    let stats_socket =
        config.stats_socket.clone().or_else(|| front_ends.path().as_deref().map(stats_path));
    let stats = stats_socket.map(|path| Listener::bind(&path, config.socket_group)).transpose()?;

    let mut tap = Tap::open(&config.tap, config.backpressure, &mut inherited)?;
    let (settings, card) = (settings(config, &tap)?, card(config, &tap)?);
    let backpressure = tap.backpressure() == Backpressure::On;
    tap.configure(
        &config.queueing,
        settings.rules.backlog == Backlog::Qdisc,
        matches!(config.tap, Source::Named { .. }),
    )?;
    let modes = modes(config, &settings, backpressure);
    log_start(&tap, &modes)?;

    // Capabilities belong to threads, and the workers inherit these.
    let dials = matches!(config.endpoint, Endpoint::Connect(_));
    if config.sandbox {
        sandbox::drop_capabilities(dials).map_err(Error::Sandbox)?;
    }
    let news = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC).map_err(io::Error::from)?);
    let queues = tap.queues().iter().enumerate();
    let workers = queues
        .map(|(pair, queue)| Worker::spawn(pair, queue.clone(), settings.clone(), news.clone()));
    let workers = workers.collect::<Result<_, _>>()?;
    let device = Device::new(tap, card, workers, settings.coalescing)?;
    if let Err(error) = sd_notify::notify(false, &[NotifyState::Ready]) {
        log::warn!("cannot tell the service manager that the backend is ready: {error}");
    }
    if config.sandbox {
        sandbox::restrict_system_calls(dials).map_err(Error::Sandbox)?;
    }
    log::info!("ready");
    Control::new(device, modes, front_ends, stats, signals, news).run()
}

/// Signals then arrive as data, also if they come during set-up.
fn take_signals() -> io::Result<SignalFd> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?)
}

/// A pair takes about fifteen descriptors and a memory region one, so the usual 1024 can be too few.
fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // If this fails, running out of descriptors is reported when it happens.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Resolves each `auto`.
fn settings(config: &Config, tap: &Tap) -> Result<Settings, Error> {
    let engine = match config.engine {
        Some(Engine::Plain) => Engine::Plain,
        wanted => match Engine::probe_uring(tap.queues().first()) {
            Ok(()) => Engine::Uring,
            Err(error) if wanted.is_some() => return Err(Error::NoUring(error)),
            Err(error) => {
                log::info!("{}", diagnosis::no_uring(&error));
                Engine::Plain
            }
        },
    };
    let backlog = match (config.fair_queue, tap.backpressure()) {
        (Some(true), _) => Backlog::FairQueue,
        (_, Backpressure::On) => Backlog::Qdisc,
        (Some(false), _) | (None, Backpressure::Declined) => Backlog::TapRing,
        (None, _) => Backlog::FairQueue,
    };
    let coalescing =
        if config.coalesce { Coalescing::on(tap.supported_offloads()) } else { Coalescing::OFF };
    if config.coalesce && !coalescing.covers(Offloads::USO) {
        log::info!("coalescing TCP alone: UDP needs the TAP's USO, from Linux 6.2");
    }
    Ok(Settings {
        engine,
        coalescing,
        rules: Rules {
            batch: config.batch,
            limit: config.limit,
            backlog,
            stall_timeout: config.stall_timeout,
        },
        busy_poll: config.busy_poll,
        cpus: config.cpus.clone(),
    })
}

fn card(config: &Config, tap: &Tap) -> Result<Card, Error> {
    let offloads = config.offloads.unwrap_or(OffloadSet::both(tap.supported_offloads()));
    let lacking = (offloads.to_guest | offloads.from_guest) - tap.supported_offloads();
    if let Some((name, _)) = lacking.iter_names().next() {
        return Err(Error::NoOffload(name.to_lowercase()));
    }
    Ok(Card { pairs: tap.queues().len().try_into().unwrap_or(u16::MAX), offloads, mac: config.mac })
}

fn modes(config: &Config, settings: &Settings, backpressure: bool) -> Modes {
    Modes {
        backpressure,
        aqm: if settings.rules.backlog == Backlog::FairQueue { "fq-codel" } else { "off" }.into(),
        rx_limit: match settings.rules.limit {
            LimitMode::Auto => "auto".into(),
            LimitMode::Off => "off".into(),
            LimitMode::Fixed(frames) => frames.to_string(),
        },
        io: settings.engine.to_string(),
        batch: settings.rules.batch(),
        sandbox: config.sandbox,
        coalesce: config.coalesce,
    }
}

fn log_start(tap: &Tap, modes: &Modes) -> io::Result<()> {
    let Modes { backpressure, aqm, rx_limit, io, .. } = modes;
    let (name, pairs) = (tap.name(), tap.queues().len());
    let state = if *backpressure { "on" } else { "off" };
    log::info!("{name}: backpressure is {state}: {}", tap.backpressure());
    log::info!("{name}: {pairs} queue pair(s), io {io}, rx-limit {rx_limit}, aqm {aqm}");
    for finding in tap.diagnose()? {
        match finding.severity {
            Severity::Problem => log::warn!("{finding}"),
            Severity::Advice => log::info!("{finding}"),
        }
    }
    Ok(())
}
