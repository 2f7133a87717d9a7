//! What each side of a take-over does between the steps of [`crate::take_over`], which has the
//! overview.
//!
//! `requests` calls [`hand_over`] in the running backend, and `serve` calls [`take_over`] in its
//! successor.

use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use nix::sys::signalfd::SignalFd;

use super::config::Config;
use super::control::Control;
use super::error::Error;
use super::setup;
use super::socket::Sockets;
use crate::admin::{self, Files};
use crate::rate_limit::{Bucket, LimitChanges, RateSetting};
use crate::take_over::{ControlState, DataState, Predecessor, Successor, VERSION};
use crate::tap::{Source, Tap};
use crate::vhost::{Connection, DeviceControl, Scope};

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
    let debt = |bucket: Option<&Bucket>| Some(bucket?.debt(Instant::now()));
    let debts = control.device.limits.buckets().map(|bucket| debt(bucket).unwrap_or_default());
    let state = DataState { pairs, debts };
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
    let [to_guest, from_guest] =
        control.device.limits.rates().map(|rate| rate.map(RateSetting::Limit));
    let connection = control.connection.as_ref();
    let state = ControlState {
        version: VERSION,
        uptime: control.uptime(),
        sockets: control.sockets.save(&mut files)?,
        device: control.device.save(&mut files)?,
        connection: connection.map(|connection| connection.save(&mut files)).transpose()?,
        limits: LimitChanges { to_guest, from_guest },
    };
    Ok((state, files))
}

/// The successor's side. It returns with the workers running.
pub fn take_over(config: &Config, path: &Path, signals: SignalFd) -> Result<Control, Error> {
    let (predecessor, state, mut files) = Predecessor::ask(path, config.stats_socket.as_deref())?;
    let sockets = Sockets::restore(&state.sockets, &mut files, path, predecessor.user)
        .map_err(admin::Error::Io)?;
    let tap = Tap::restore(&state.device.tap, &mut files, config.backpressure)?;
    check_same_device(config, &tap)?;
    if config.queueing.txqueuelen.is_some() || config.queueing.qdisc.is_some() {
        log::info!("the TAP's ring and qdisc stay as they are; only a restart changes them");
    }
    let (settings, card) = setup::resolve(config, &tap, setup::engine(config, &tap)?)?;
    let mut control =
        setup::assemble(config, sockets, tap, card, &settings, signals, Some(state.limits))?;
    let restore = |saved| Connection::restore(saved, &mut files, control.device.new_session());
    control.connection =
        state.connection.as_ref().map(restore).transpose().map_err(admin::Error::Io)?;
    setup::close_sandbox(config, &control)?;

    // From here to `resume`, no frame moves.
    restore_data(&mut control, predecessor.receive_data_state()?, state.limits)?;
    // Later, a signal would end the only backend that is left.
    if control.has_signal() {
        return Err(Error::Interrupted);
    }
    predecessor.commit()?;
    control.sockets.set_owns_files(true);
    control.earlier_uptime = state.uptime;
    control.device.take_ownership(state.device)?;
    control.resume()?;
    // There need not be anyone who reads it.
    let _ = writeln!(io::stdout(), "{}", std::process::id());
    Ok(control)
}

fn check_same_device(config: &Config, tap: &Tap) -> Result<(), Error> {
    let pairs = tap.queues().len();
    match &config.tap {
        Source::Named { name, queues } if name == tap.name() && usize::from(*queues) == pairs => {
            Ok(())
        }
        _ => Err(Error::OtherDevice { tap: tap.name().into(), pairs }),
    }
}

/// `limits` are the predecessor's. As with `set`, another rate starts without a debt.
fn restore_data(
    control: &mut Control,
    state: DataState,
    limits: LimitChanges,
) -> Result<(), Error> {
    control.device.restore_snapshot(state.pairs)?;
    let earlier = [limits.to_guest, limits.from_guest].into_iter().zip(state.debts);
    for (bucket, (setting, debt)) in control.device.limits.buckets().into_iter().zip(earlier) {
        if let Some(same) = bucket.filter(|new| setting == Some(RateSetting::Limit(new.rate))) {
            same.reserve(debt, Instant::now());
        }
    }
    Ok(())
}
