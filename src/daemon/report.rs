//! Makes the [`Report`] that a reader of the `.stats` socket gets.

use super::control::Control;
use crate::rate_limit::{Limits, Rate};
use crate::rx_policy::Rules;
use crate::stats::{LimitStats, Modes, Report};
use crate::vhost::Connection;

impl Control {
    pub fn report(&self) -> Report {
        let (device, options) = (&self.device, &self.options);
        let rules = options.settings.rules(device.tap().has_short_qdisc());
        Report {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.uptime().as_secs_f64(),
            modes: modes_under(&options.modes, rules, &device.limits),
            front_end: self.connection.as_ref().map(Connection::summary),
            mistakes: self.mistakes(),
            filter: device.tenant.as_ref().map(|tenant| tenant.stats()),
            limits: limit_stats(&device.limits),
            control: device.control_stats(),
            tap: device.tap_stats(),
            pairs: device.pair_stats(),
        }
    }
}

fn limit_stats(limits: &Limits) -> Vec<LimitStats> {
    let mut all = Vec::new();
    for (direction, buckets) in [("rx", &limits.to_guest), ("tx", &limits.from_guest)] {
        all.extend(buckets.rates().0.into_iter().map(|Rate { unit, per_second, burst }| {
            LimitStats {
                direction: direction.into(),
                unit: unit.to_string(),
                per_second: per_second.get(),
                burst_seconds: burst.as_secs_f64(),
            }
        }));
    }
    all
}

/// Adds to `modes` those that follow the limits on rates.
pub fn modes_under(modes: &Modes, rules: Rules, limits: &Limits) -> Modes {
    let rates = limits.directions().map(|buckets| buckets.rates());
    let [rate_to_guest, rate_from_guest] =
        rates.map(|rates| rates.0.first().map(|_| rates.to_string()));
    let aqm = if rules.queues(rate_to_guest.is_some()) { "fq-codel" } else { "off" }.into();
    Modes { aqm, rate_to_guest, rate_from_guest, ..modes.clone() }
}
