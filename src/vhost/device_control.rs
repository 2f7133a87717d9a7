//! What a connection needs of the TAP and its workers. `device` has that, and the fuzzer a stand-in.

use super::error::Fatal;
use super::message::Scope;
use super::session::Session;
use crate::logging::LogLimiter;
use crate::stats::ControlStats;

pub trait DeviceControl {
    fn pause(&mut self, scope: Scope) -> Result<(), Fatal>;
    /// Brings the TAP in line with `session`, and resumes the paused workers.
    fn apply_session(&mut self, session: &Session) -> Result<(), Fatal>;
    fn announce(&mut self, frame: &[u8]);
    fn check_mtu(&mut self, mtu: u16);
    fn warnings(&self) -> &LogLimiter;
    fn stats(&mut self) -> &mut ControlStats;
}
