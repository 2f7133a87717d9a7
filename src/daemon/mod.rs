//! x

mod config;
mod control;
mod error;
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
