//! The TAP and the limits on rates in the stored state. Their own modules know nothing of that.

use std::io;

use super::error::Error;
use crate::admin::{self, Files};
use crate::packet::Offloads;
use crate::rate_limit::{Rate, Rates, Unit};
use crate::take_over::{SavedRate, SavedTap, SavedUnit};
use crate::tap::{DropsAtStart, EarlyDrops, History, Tap};

pub fn save_tap(tap: &Tap, files: &mut Files) -> io::Result<SavedTap> {
    let History { attached, supported, early_drops, earlier_drops, found_sndbuf } = tap.history();
    Ok(SavedTap {
        queues: tap.queues().iter().map(|queue| files.put(queue)).collect::<io::Result<_>>()?,
        attached,
        supported: supported.bits(),
        past_early_drops: early_drops.past,
        drops_before_filter: early_drops.drops_before,
        earlier_tx_drops: earlier_drops.tx,
        earlier_rx_drops: earlier_drops.rx,
        found_sndbuf,
    })
}

/// The predecessor still uses the queues.
pub fn restore_tap(
    saved: &SavedTap,
    files: &mut Files,
    backpressure: Option<bool>,
) -> Result<Tap, Error> {
    let queues = saved.queues.iter().map(|queue| files.take(*queue)).collect::<io::Result<_>>();
    let history = History {
        attached: saved.attached.clone(),
        supported: Offloads::from_bits_truncate(saved.supported),
        early_drops: EarlyDrops {
            past: saved.past_early_drops,
            drops_before: saved.drops_before_filter,
        },
        earlier_drops: DropsAtStart { tx: saved.earlier_tx_drops, rx: saved.earlier_rx_drops },
        found_sndbuf: saved.found_sndbuf,
    };
    Ok(Tap::adopt(queues.map_err(admin::Error::Io)?, history, backpressure)?)
}

pub fn save_rates(rates: &Rates) -> Vec<SavedRate> {
    let save = |&Rate { unit, per_second, burst }| {
        let unit = match unit {
            Unit::Bits => SavedUnit::Bits,
            Unit::Frames => SavedUnit::Frames,
            Unit::Segments => SavedUnit::Segments,
        };
        SavedRate { unit, per_second, burst }
    };
    rates.0.iter().map(save).collect()
}

pub fn restore_rates(saved: &[SavedRate]) -> Rates {
    let restore = |&SavedRate { unit, per_second, burst }| {
        let unit = match unit {
            SavedUnit::Bits => Unit::Bits,
            SavedUnit::Frames => Unit::Frames,
            SavedUnit::Segments => Unit::Segments,
        };
        Rate { unit, per_second, burst }
    };
    Rates(saved.iter().map(restore).collect())
}
