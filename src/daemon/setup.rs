//! The start of a backend: the sockets, the TAP, the workers, and then the sandbox. A successor in
//! a take-over shares its later steps.
//!
//! Invariant: a start that fails leaves an existing TAP's link and qdiscs as they were.

use std::io;
use std::sync::Arc;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use procfs::KernelVersion;

use super::card_setup::{CardState, PlannedCard};
use super::config::Config;
use super::control::{Control, Options};
use super::error::Error;
use super::report::modes_under;
use super::sandbox;
use super::socket::{FrontEnds, Sockets};
use crate::diagnosis::{self, Severity};
use crate::logging::LogWriter;
use crate::offload::Coalescing;
use crate::packet::Offloads;
use crate::rate_limit::{LimitChanges, Limits};
use crate::rx_policy::{Backlog, LimitMode, Rules};
use crate::stats::Modes;
use crate::sys::{Inherited, Userfault};
use crate::tap::{Backpressure, Source, Tap};
use crate::tap_io::Engine;
use crate::vhost::{Card, Device, OffloadSet, PostcopySupport};
use crate::worker::{self, Settings, Worker};

/// All that can fail is tried before the TAP's link and qdisc are changed.
pub fn start(
    config: &Config,
    mut inherited: Inherited,
    signals: SignalFd,
) -> Result<Control, Error> {
    let sockets = Sockets::open(config, &mut inherited)?;
    let bridge = config.card.await_bridge()?;
    let mut tap = Tap::open(&config.tap, config.backpressure, &mut inherited)?;
    let socket = sockets.front_ends.path();
    let planned = PlannedCard::new(config, bridge, &tap, socket.as_deref(), None)?;
    worker::check_cpus(tap.queues().len(), &config.cpus)?;
    tap.dry_run(&config.queueing)?;
    let engine = engine(config, &tap)?;
    tap.prepare(config.sndbuf)?;
    let (settings, card) = resolve(config, &tap, engine)?;
    let (short_ring, bring_up) =
        (settings.rules.backlog == Backlog::Qdisc, matches!(config.tap, Source::Named { .. }));
    tap.configure(&config.queueing, short_ring, bring_up)?;
    let card_state = planned.apply()?;
    if config.card.owns_tap() {
        repair_qdisc(config, &mut tap);
        if !config.transient {
            tap.make_persistent()?;
        }
    }

    let parts = Parts { sockets, tap, card, card_state, settings, rates: config.rates.clone() };
    let mut control = assemble(config, parts, signals)?;
    control.resume()?;
    close_sandbox(config, &control)?;
    control.sockets.manager.notify("READY=1");
    Ok(control)
}

/// Returns whether it had to. The fair queue stands in for a qdisc that cannot be repaired.
pub fn repair_qdisc(config: &Config, tap: &mut Tap) -> bool {
    let repaired = tap.repair_qdisc(&config.queueing);
    match &repaired {
        Ok(true) => {
            log::info!("replaced the qdisc of {}, which could not hold a backlog", tap.name())
        }
        Ok(false) => {}
        Err(error) => log::warn!("{error}"),
    }
    repaired.unwrap_or(false)
}

fn connects(sockets: &Sockets) -> bool {
    matches!(sockets.front_ends, FrontEnds::Connecting(_))
}

/// What a start has opened, or a successor has been given.
pub struct Parts {
    pub sockets: Sockets,
    pub tap: Tap,
    pub card: Card,
    pub card_state: CardState,
    pub settings: Settings,
    pub rates: LimitChanges,
}

/// Starts all threads. Capabilities belong to threads, so it gives those up first.
pub fn assemble(config: &Config, parts: Parts, signals: SignalFd) -> Result<Control, Error> {
    let Parts { sockets, tap, card, card_state, settings, rates } = parts;
    let mut limits = Limits::default();
    rates.apply(&mut limits);
    let modes = modes(config, &settings, tap.backpressure() == Backpressure::On);
    log_start(
        &tap,
        settings.rules.backlog,
        &modes_under(&modes, settings.rules(tap.has_short_qdisc()), &limits),
    )?;
    let rings: Vec<_> =
        tap.queues().iter().map(|_| settings.engine.ring()).collect::<io::Result<_>>()?;
    if config.sandbox {
        sandbox::drop_capabilities(connects(&sockets)).map_err(Error::Sandbox)?;
    }
    LogWriter::start_thread()?;
    let status_event =
        Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC).map_err(io::Error::from)?);
    let queues = tap.queues().iter().zip(rings).enumerate();
    let workers = queues.map(|(pair, (queue, uring))| {
        Worker::spawn(pair, queue.clone(), uring, settings.clone(), status_event.clone())
    });
    let workers = workers.collect::<Result<_, _>>()?;
    let (postcopy, tenant) = (postcopy_support(&sockets)?, card_state.tenant.clone());
    let device = Device::new(tap, card, workers, postcopy, settings.coalescing, limits, tenant);
    let options = Options { modes, settings, rates: config.rates.clone() };
    Ok(Control::new(device, options, card_state, sockets, signals, status_event))
}

/// Post-copy is offered only where a restart of the backend would be safe in it.
fn postcopy_support(sockets: &Sockets) -> io::Result<PostcopySupport> {
    let marker = sockets.marker.as_ref().map(|file| file.marker.clone());
    let mut is_offered = false;
    if let Err(error) = Userfault::probe() {
        log::info!("{}", diagnosis::no_userfaultfd(&error));
    } else if marker.is_none() && !matches!(sockets.front_ends, FrontEnds::Once(_)) {
        log::info!(
            "the backend cannot make a file beside its socket, so post-copy migration is not \
             offered; fix: pass a --stats-socket in a directory that this user may write to"
        );
    } else {
        is_offered = true;
    }
    PostcopySupport::new(is_offered, marker)
}

pub fn close_sandbox(config: &Config, control: &Control) -> Result<(), Error> {
    if config.sandbox {
        sandbox::restrict_system_calls(connects(&control.sockets)).map_err(Error::Sandbox)?;
    }
    Ok(())
}

/// Signals then arrive as data, also if they come during set-up. With SIGXFSZ blocked, a log that
/// has reached `RLIMIT_FSIZE` only loses lines.
pub fn take_signals() -> io::Result<SignalFd> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    (signals | Signal::SIGXFSZ).thread_block()?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?)
}

/// A pair takes about fifteen descriptors and a memory region one, so the usual 1024 can be too
/// few.
pub fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // If this fails, running out of descriptors is reported when it happens.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

pub fn engine(config: &Config, tap: &Tap) -> Result<Engine, Error> {
    if config.engine == Some(Engine::Plain) {
        return Ok(Engine::Plain);
    }
    match (Engine::quickest(&tap.queues()[0]), config.engine) {
        (Ok(quickest), wanted) => Ok(wanted.unwrap_or(quickest)),
        (Err(error), Some(_)) => Err(Error::NoUring(error)),
        (Err(error), None) => {
            log::info!("{}", diagnosis::no_uring(&error));
            Ok(Engine::Plain)
        }
    }
}

/// Resolves each other `auto`.
pub fn resolve(config: &Config, tap: &Tap, engine: Engine) -> Result<(Settings, Card), Error> {
    let card = card(config, tap)?;
    Ok((settings(config, tap, &card, engine), card))
}

fn settings(config: &Config, tap: &Tap, card: &Card, engine: Engine) -> Settings {
    let backlog = match (config.fair_queue, tap.backpressure()) {
        (Some(true), _) => Backlog::FairQueue,
        // With backpressure, a tenant could slow a server of the host for everyone.
        (None, _) if config.card.guard.is_some() => Backlog::FairQueue,
        (_, Backpressure::On) => Backlog::Qdisc,
        (Some(false), _) | (None, Backpressure::Declined) => Backlog::TapRing,
        (None, _) => Backlog::FairQueue,
    };
    Settings {
        engine,
        coalescing: coalescing(config, tap, card.offloads),
        rules: Rules {
            batch: config.batch.get().into(),
            limit: config.limit,
            backlog,
            queue_at_rate: config.fair_queue.is_none() && config.stall_timeout.is_some(),
            stall_timeout: config.stall_timeout,
            reads_at_once: false,
        },
        queues_for_short_qdisc: config.fair_queue != Some(false),
        busy_poll: config.busy_poll,
        cpus: config.cpus.clone(),
    }
}

fn coalescing(config: &Config, tap: &Tap, offered: OffloadSet) -> Coalescing {
    let wanted = match config.coalesce {
        None => Coalescing::auto(offered.to_guest, offered.from_guest),
        Some(true) => Coalescing::on(tap.supported_offloads()),
        Some(false) => Coalescing::OFF,
    };
    let kernel = KernelVersion::current().unwrap_or(KernelVersion::new(0, 0, 0));
    let coalescing = wanted.for_kernel(kernel.major, kernel.minor);
    if config.coalesce == Some(true) && !coalescing.merges(Offloads::USO) {
        log::info!("merging TCP alone: UDP needs Linux 6.9");
    }
    coalescing
}

fn card(config: &Config, tap: &Tap) -> Result<Card, Error> {
    let offloads = config.offloads.unwrap_or(OffloadSet::both(tap.supported_offloads()));
    let lacking = (offloads.to_guest | offloads.from_guest) - tap.supported_offloads();
    if let Some((name, _)) = lacking.iter_names().next() {
        return Err(Error::NoOffload(name.to_lowercase()));
    }
    Ok(Card {
        pairs: tap.queues().len().try_into().unwrap_or(u16::MAX),
        offloads,
        mac: config.mac,
        qemu_regions: config.memory_regions,
    })
}

fn modes(config: &Config, settings: &Settings, backpressure: bool) -> Modes {
    Modes {
        backpressure,
        rx_limit: match settings.rules.limit {
            LimitMode::Auto => "auto".into(),
            LimitMode::Off => "off".into(),
            LimitMode::Fixed(frames) => frames.to_string(),
        },
        io: settings.engine.to_string(),
        batch: settings.rules.batch,
        sandbox: config.sandbox,
        coalesce: settings.coalescing.is_on(),
        sndbuf: config.sndbuf,
        ..Modes::default()
    }
}

fn log_start(tap: &Tap, backlog: Backlog, modes: &Modes) -> io::Result<()> {
    let Modes { backpressure, aqm, rx_limit, io, .. } = modes;
    let (name, pairs) = (tap.name(), tap.queues().len());
    let state = if *backpressure { "on" } else { "off" };
    log::info!("{name}: backpressure is {state}: {}", tap.backpressure());
    log::info!("{name}: {pairs} queue pair(s), io {io}, rx-limit {rx_limit}, aqm {aqm}");
    for finding in diagnosis::of_open_device(tap)? {
        if backlog != Backlog::Qdisc && finding.assumes_backlog_in_qdisc() {
            continue;
        }
        match finding.severity {
            Severity::Problem => log::warn!("{finding}"),
            Severity::Advice => log::info!("{finding}"),
        }
    }
    Ok(())
}
