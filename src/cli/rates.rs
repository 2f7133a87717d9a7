//! The limits on rates, as people type them.

use std::time::Duration;

use clap::Args;

use super::values;
use crate::rate_limit::{LimitChanges, Rate, RateSetting, Unit};

/// Enough to make up for a worker that wakes late.
const BURST: Duration = Duration::from_millis(10);
/// A longer one is surely a mistake in its unit.
const MAX_BURST: Duration = Duration::from_secs(3600);
const PREFIXES: [&str; 5] = ["", "k", "m", "g", "t"];

#[derive(Debug, Args)]
pub struct RateArgs {
    /// Limit what the guest gets: such as 100mbit, 50kpps, 1gbit:2mb with a burst, or off. A
    /// lasting excess is dropped, unless --aqm or --stall-timeout is off
    #[arg(long, value_name = "RATE[:BURST]", value_parser = parse)]
    rate_to_guest: Option<RateSetting>,
    /// Limit what the guest sends, likewise
    #[arg(long, value_name = "RATE[:BURST]", value_parser = parse)]
    rate_from_guest: Option<RateSetting>,
}

impl RateArgs {
    pub fn changes(&self) -> LimitChanges {
        LimitChanges { to_guest: self.rate_to_guest, from_guest: self.rate_from_guest }
    }
}

/// A number with one of `units`, each of whose prefixes multiplies it by `step`.
fn amount(text: &str, units: &[&str], step: f64) -> Option<u64> {
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let prefix = units.iter().find_map(|unit| suffix.strip_suffix(unit))?;
    let power = (0..).zip(PREFIXES).find(|(_, known)| *known == prefix)?.0;
    format!("{:.0}", number.trim().parse::<f64>().ok()? * step.powi(power)).parse().ok()
}

fn parse(text: &str) -> Result<RateSetting, String> {
    let text = text.trim().to_lowercase();
    if matches!(&*text, "off" | "none") {
        return Ok(RateSetting::Off);
    }
    let (rate, burst) =
        text.split_once(':').map_or((&*text, None), |(rate, burst)| (rate, Some(burst)));
    let rate = rate.trim().trim_end_matches("/s");
    let (unit, number) = match (amount(rate, &["bit", "bits"], 1e3), amount(rate, &["pps"], 1e3)) {
        (Some(bits), _) => (Unit::Bits, bits),
        (_, Some(frames)) => (Unit::Frames, frames),
        _ if amount(rate, &["bps", "b"], 1e3).is_some() => {
            return Err("that is bits to some and bytes to tc; give bits, as in 100mbit".into());
        }
        _ => {
            return Err(
                "expected bits or frames a second, such as 100mbit or 50kpps, or off".into()
            );
        }
    };
    let per_second = number
        .try_into()
        .map_err(|_| "a rate of zero would pass nothing; for no limit, pass off")?;
    let mut rate = Rate { unit, per_second, burst: BURST };
    if let Some(burst) = burst.map(str::trim) {
        let units = match unit {
            Unit::Bits => amount(burst, &["bit"], 1e3)
                .or_else(|| amount(burst, &["ib", "b"], 1024.0)?.checked_mul(8)),
            Unit::Frames => burst.parse().ok(),
        };
        // A bare `m` might be megabytes or minutes.
        let time = || values::duration(burst).ok().filter(|_| burst.ends_with('s'));
        rate.burst = units.map(|units| rate.time(units)).or_else(time).filter(|burst| *burst <= MAX_BURST).ok_or(
            "expected a burst of up to an hour: a time such as 20ms, bytes such as 64kb, or with pps a number",
        )?;
    }
    Ok(RateSetting::Limit(rate))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates() {
        for (text, shown) in [
            ("100mbit", "100mbit:10ms"),
            ("1.5 Gbit/s", "1500mbit:10ms"),
            ("50KPPS", "50kpps:10ms"),
            ("50kpps:100", "50kpps:2ms"),
            ("8192kbit:1KB", "8192kbit:1ms"),
            ("1mbit: 2s", "1mbit:2s"),
        ] {
            let Ok(RateSetting::Limit(rate)) = parse(text) else { panic!("{text}") };
            assert_eq!((&*rate.to_string(), parse(shown)), (shown, parse(text)));
        }
        assert_eq!(parse("Off"), Ok(RateSetting::Off));
        assert!(
            ["100mbps", "10MB/s"].iter().all(|text| parse(text).unwrap_err().contains("bytes"))
        );
        for bad in [
            "",
            "100",
            "0bit",
            "-1mbit",
            "1,5gbit",
            "1mbit:",
            "1mbit:1m",
            "1mbit:100",
            "1pps:1kb",
            "99999999999tbit",
        ] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
