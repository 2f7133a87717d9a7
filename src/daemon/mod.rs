//! The running backend: set up, enter the sandbox, and serve one front end after another.

mod config;
mod control;
mod error;
mod sandbox;
mod setup;
mod socket;

pub use config::{Config, Endpoint, stats_path};
pub use error::Error;
pub use setup::serve;
