//! The running backend: it sets itself up, enters the sandbox, and serves one front end after
//! another.
//!
//! `cli` calls [`serve`], whose thread becomes the control thread. That owns the sockets and the
//! device's settings, and never touches a frame's payload.
//!
//! Invariant: all that needs privileges happens before the sandbox closes, and no front end is
//! served before that.

mod card_setup;
mod config;
mod control;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod marker_file;
mod persist;
mod report;
mod requests;
mod sandbox;
mod service_manager;
mod setup;
mod socket;
mod take_over;

pub use config::{Config, Endpoint};
pub use error::Error;

use crate::sys::Inherited;

/// Runs the backend until it is told to stop, or is replaced.
pub fn serve(config: &Config) -> Result<(), Error> {
    let inherited = Inherited::claim(config.descriptors());
    let signals = setup::take_signals()?;
    setup::raise_descriptor_limit();
    let mut control = match &config.endpoint {
        Endpoint::Listen(path) | Endpoint::Connect(path) if config.take_over => {
            take_over::take_over(config, path, signals)?
        }
        _ => setup::start(config, inherited, signals)?,
    };
    log::info!("ready");
    while let Some(socket) = control.run_until_request()? {
        if requests::serve(&mut control, &socket)?.is_break() {
            break;
        }
    }
    Ok(())
}
