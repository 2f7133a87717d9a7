//! What each side of a take-over does between the steps of [`crate::take_over`], which has the
//! overview.
//!
//! `requests` calls [`hand_over`] in the running backend, and `serve` calls [`take_over`] in its
//! successor.

use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use nix::sys::signalfd::SignalFd;

use super::card_setup::PlannedCard;
use super::config::Config;
use super::control::Control;
use super::error::Error;
use super::marker_file::MarkerFile;
use super::persist::{restore_rates, restore_tap, save_rates, save_tap};
use super::setup::{self, Parts};
use super::socket::Sockets;
use crate::admin::{self, Files};
use crate::rate_limit::{LimitChanges, Rates};
use crate::take_over::{
    ControlState, DataState, Predecessor, SavedCounters, SavedDevice, Successor,
};
use crate::tap::{Source, Tap};
use crate::vhost::{Connection, DeviceControl, MAX_REGIONS, Scope};

/// The running backend's side. After the inner error, which is the successor's, all runs as before.
///
/// The front end's messages wait meanwhile, so what was saved at first still holds at the end.
pub fn hand_over(
    control: &mut Control,
    successor: &Successor<'_>,
    pid: i32,
) -> Result<io::Result<()>, Error> {
    // The workers hold the locks of their rings, so they pause for as long as saving takes.
    control.device.pause(Scope::AllPairs)?;
    let saved = save(control);
    control.resume()?;
    let ready = saved.and_then(|(state, files)| successor.send_control_state(state, &files));
    if ready.is_err() {
        return Ok(ready);
    }

    let pairs = control.device.take_snapshot()?;
    let debts = control.device.limits.directions().map(|buckets| buckets.debts(Instant::now()));
    let leases = control.device.tenant.as_ref().map(|tenant| tenant.save_leases());
    let state = DataState { pairs, debts, leases: leases.unwrap_or_default() };
    if let Err(error) = successor.send_data_state(&state) {
        control.device.restore_snapshot(state.pairs)?;
        control.resume()?;
        return Ok(Err(error));
    }
    control.sockets.set_owns_files(false);
    control.sockets.manager.notify(&format!("MAINPID={pid}"));
    log::info!("process {pid} has taken over");
    Ok(Ok(()))
}

fn save(control: &Control) -> io::Result<(ControlState, Files)> {
    let mut files = Files::default();
    let connection = control.connection.as_ref();
    let state = ControlState {
        uptime: control.uptime(),
        sockets: control.sockets.save(&mut files)?,
        device: SavedDevice {
            tap: save_tap(control.device.tap(), &mut files)?,
            counters: SavedCounters::of(&control.device.control_stats()),
        },
        connection: connection.map(|connection| connection.save(&mut files)).transpose()?,
        limits: control.device.limits.directions().map(|buckets| save_rates(&buckets.rates())),
        rate_options: control.options.rates.directions().map(|option| option.map(save_rates)),
        card: Some(control.card_state.applied),
    };
    Ok((state, files))
}

/// The successor's side. It returns with the workers running.
pub fn take_over(config: &Config, path: &Path, signals: SignalFd) -> Result<Control, Error> {
    // The running backend would not wait for that.
    let bridge = config.card.await_bridge()?;
    let (predecessor, state, mut files) = Predecessor::ask(path)?;
    let marker =
        MarkerFile::beside([path].into_iter().chain(config.stats_socket.as_deref()), false)?;
    let sockets = Sockets::restore(&state.sockets, &mut files, path, predecessor.user, marker)
        .map_err(admin::Error::Io)?;
    let mut tap = restore_tap(&state.device.tap, &mut files, config.backpressure)?;
    check_same_device(config, &tap)?;
    let planned = PlannedCard::new(config, bridge, &tap, Some(path), state.card)?;
    let (settings, card) = setup::resolve(config, &tap, setup::engine(config, &tap)?)?;
    // The one change before `Go`. The running backend gains by it too.
    let repaired = setup::repair_qdisc(config, &mut tap);
    if !repaired && (config.queueing.txqueuelen.is_some() || config.queueing.qdisc.is_some()) {
        log::info!("the TAP's ring and qdisc stay as they are; only a restart changes them");
    }
    let rates = choose_rates(config, &state);
    let (card_state, port) = planned.defer()?;
    let parts = Parts { sockets, tap, card, card_state, settings, rates };
    let mut control = setup::assemble(config, parts, signals)?;
    let restore = |saved| Connection::restore(saved, &mut files, control.device.new_session());
    let connection = state.connection.as_ref().map(restore).transpose();
    control.set_connection(connection.map_err(admin::Error::Io)?);
    if let Some(regions) = control.connection.as_ref().and_then(Connection::excess_regions) {
        log::warn!(
            "this VM has {regions} memory regions, and keeps them; at its next start, or the \
             backend's, it needs --memory-regions {MAX_REGIONS}"
        );
    }
    setup::close_sandbox(config, &control)?;

    // From here to `resume`, no frame moves.
    let mut data = predecessor.receive_data_state()?;
    let leases = std::mem::take(&mut data.leases);
    restore_data(&mut control, data, &state)?;
    // Later, a signal would end the only backend that is left.
    if control.has_signal() {
        return Err(Error::Interrupted);
    }
    predecessor.commit()?;
    control.sockets.set_owns_files(true);
    port.apply();
    control.card_state.write_record(&leases);
    control.earlier_uptime = state.uptime;
    control.device.take_ownership(state.device.counters.restore(), config.sndbuf);
    control.resume()?;
    // There need not be anyone who reads it.
    let _ = writeln!(io::stdout(), "{}", std::process::id());
    Ok(control)
}

fn check_same_device(config: &Config, tap: &Tap) -> Result<(), Error> {
    let pairs = tap.queues().len();
    match &config.tap {
        Source::Named { name, queues, .. }
            if name == tap.name() && usize::from(*queues) == pairs =>
        {
            Ok(())
        }
        _ => Err(Error::OtherDevice { tap: tap.name().into(), pairs }),
    }
}

/// The limits in force stay, since `set` may have chosen them. Only an option that differs from the
/// predecessor's own replaces them, or one that a card's file no longer has.
fn choose_rates(config: &Config, state: &ControlState) -> LimitChanges {
    let choose = |direction: usize, name: &str| {
        let in_force = restore_rates(&state.limits[direction]);
        let earlier = state.rate_options[direction].as_deref().map(restore_rates);
        match config.rates.directions()[direction] {
            Some(option) if *option == in_force => {}
            Some(option) if Some(option) != earlier.as_ref() => {
                log::info!("{name} {option} is new, and replaces the limit {in_force}");
                return option.clone();
            }
            Some(option) => {
                log::info!("the limit {in_force} from `set` stays, since {name} is still {option}")
            }
            None if in_force == Rates::default() => {}
            None if config.has_card && earlier.is_some() => {
                log::info!("{name} has gone, and so has the limit {in_force}");
                return Rates::default();
            }
            None => log::info!("the limit {in_force} stays, since there is no {name}"),
        }
        in_force
    };
    let (to_guest, from_guest) = (choose(0, "--rate-to-guest"), choose(1, "--rate-from-guest"));
    LimitChanges { to_guest: Some(to_guest), from_guest: Some(from_guest) }
}

/// As with `set`, another rate than the predecessor's starts without a debt.
fn restore_data(control: &mut Control, data: DataState, state: &ControlState) -> Result<(), Error> {
    control.device.restore_snapshot(data.pairs)?;
    for (direction, buckets) in control.device.limits.directions().into_iter().enumerate() {
        if restore_rates(&state.limits[direction]) == buckets.rates() {
            buckets.add_debts(&data.debts[direction], Instant::now());
        }
    }
    Ok(())
}
