//! Carries out what is asked on the `.admin` socket. `serve` calls it between two runs of the
//! control thread's loop.
//!
//! Invariant: after a request that fails, the backend runs as before.

use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;

use super::control::Control;
use super::error::Error;
use super::take_over::hand_over;
use crate::admin::{self, Answer, Request};
use crate::take_over::Successor;
use crate::vhost::{DeviceControl, Scope};

/// Serves the request on `socket`. Breaks if a successor has taken over.
pub fn serve(control: &mut Control, socket: &UnixStream) -> Result<ControlFlow<()>, Error> {
    let answer: Answer<()> = match admin::read_request(socket, control.user) {
        Ok((Request::Set(changes), _)) => {
            control.device.pause(Scope::AllPairs)?;
            changes.apply(&mut control.device.limits);
            Ok(control.resume()?)
        }
        Ok((Request::TakeOver { version }, pid)) => match Successor::accept(socket, version) {
            Ok(successor) => match hand_over(control, &successor, pid)? {
                Ok(()) => return Ok(ControlFlow::Break(())),
                Err(error) => Err(format!("the take-over failed: {error}")),
            },
            Err(refusal) => Err(refusal),
        },
        Err(error) => Err(error.to_string()),
    };
    if let Err(cause) = &answer {
        let warnings = &control.device.warnings;
        warnings.warn(format_args!("carrying on after a request that failed: {cause}"));
    }
    admin::answer(socket, &answer);
    Ok(ControlFlow::Continue(()))
}
