//! What the log says as a guest falls behind and recovers.

use crate::logging::LogLimiter;
use crate::rx_policy::Health;

/// One pair's health, as far as it has been logged.
#[derive(Clone, Copy, Debug, Default)]
pub struct HealthLog {
    health: Health,
    /// The present stall has had a warning. One before the guest's driver has started gets none.
    warned: bool,
    /// What the kernel had shed when it began.
    shed_before: u64,
}

/// A change of health, and what the log needs to know about it.
pub struct Change {
    pub pair: usize,
    pub health: Health,
    /// No RX ring of this front end has run yet.
    pub booting: bool,
    /// All that the kernel has shed, and that the backend has discarded in this pair's stalls.
    pub shed: u64,
    pub discarded: u64,
}

impl HealthLog {
    pub fn health(&self) -> Health {
        self.health
    }

    pub fn update(&mut self, change: Change, warnings: &LogLimiter, notices: &LogLimiter) {
        let Change { pair, health, booting, shed, discarded } = change;
        let stall_warned = health == Health::Stalled && !booting;
        let now = Self { health, warned: stall_warned, shed_before: shed };
        let before = std::mem::replace(self, now);
        if before.warned {
            let shed = shed.saturating_sub(before.shed_before);
            warnings.warn(format_args!(
                "the guest takes frames on pair {pair} again; the kernel discarded {shed} meanwhile, \
                 and the backend {discarded} in all stalls of this pair"
            ));
        }
        match (before.health, health) {
            (_, Health::Stalled) if booting => {
                notices.info(format_args!("discarding frames until the guest's driver starts"));
            }
            (_, Health::Stalled) => warnings.warn(format_args!(
                "the guest takes no frames on pair {pair}; discarding them until it does"
            )),
            // A guest without a driver is late before it stalls.
            (_, Health::Slow) if booting => {}
            (_, Health::Slow) => warnings.warn(format_args!(
                "the guest is too slow on pair {pair} to hold senders back for it; dropping what \
                 it cannot take"
            )),
            (Health::Slow, Health::Normal) => warnings.warn(format_args!(
                "the guest keeps up on pair {pair} again; holding senders back for it as before"
            )),
            (_, Health::Normal) => {}
        }
    }
}
