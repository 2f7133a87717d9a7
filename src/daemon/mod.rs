//! The running backend: set up, enter the sandbox, and serve one front end after another.

mod admin;
mod config;
mod control;
mod error;
mod hand_over;
mod manager;
mod sandbox;
mod setup;
mod socket;

pub use admin::{LimitChanges, RateSetting, set_limits};
use config::admin_path;
pub use config::{Config, Endpoint, stats_path};
pub use error::Error;
pub use setup::serve;
