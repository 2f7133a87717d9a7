//! The limits on rates and on the send buffer, as people type them.

use std::ops::RangeInclusive;
use std::time::Duration;

use clap::Args;

use super::values;
use crate::rate_limit::{LimitChanges, Rate, Rates, Unit};

/// Enough to make up for a worker that wakes late.
const BURST: Duration = Duration::from_millis(10);
/// A longer one is surely a mistake in its unit.
const MAX_BURST: Duration = Duration::from_secs(3600);
/// Enough for a peak and an average in each unit, and each costs every batch a little.
const MAX_RATES: usize = 6;
/// A smaller send buffer is surely a mistake in its unit, and the kernel takes the size as an int.
const SNDBUF: RangeInclusive<u64> = 4 << 10..=1 << 30;
const PREFIXES: [&str; 5] = ["", "k", "m", "g", "t"];

#[derive(Debug, Args)]
pub struct RateArgs {
    /// Limit what the guest gets: such as 100mbit, 50kpps, 80kseg, 1gbit:2mb with a burst, a list of those, or off. A
    /// lasting excess is dropped, unless --aqm or --stall-timeout is off
    #[arg(long, value_name = "RATE[:BURST],...", value_parser = parse)]
    rate_to_guest: Option<Rates>,
    /// Limit what the guest sends, with the same syntax. The excess waits in the guest
    #[arg(long, value_name = "RATE[:BURST],...", value_parser = parse)]
    rate_from_guest: Option<Rates>,
}

impl RateArgs {
    pub fn changes(self) -> LimitChanges {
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

fn bytes(text: &str) -> Option<u64> {
    amount(text, &["ib", "b"], 1024.0)
}

/// The value of `--sndbuf`, in bytes, or none for `off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sndbuf(pub Option<u32>);

pub fn sndbuf(text: &str) -> Result<Sndbuf, String> {
    let text = text.trim().to_lowercase();
    if matches!(&*text, "off" | "none") {
        return Ok(Sndbuf(None));
    }
    let size = bytes(&text).or_else(|| amount(&text, &[""], 1024.0));
    let size = size.filter(|size| SNDBUF.contains(size)).and_then(|size| size.try_into().ok());
    Ok(Sndbuf(Some(size.ok_or("expected a size from 4kb to 1gb, such as 256kb, or off")?)))
}

fn parse(text: &str) -> Result<Rates, String> {
    let text = text.trim().to_lowercase();
    match (&*text, text.split(',').count()) {
        ("off" | "none", _) => Ok(Rates::default()),
        (_, ..=MAX_RATES) => text.split(',').map(parse_one).collect::<Result<_, _>>().map(Rates),
        _ => Err(format!("a direction takes up to {MAX_RATES} limits")),
    }
}

fn parse_one(text: &str) -> Result<Rate, String> {
    let (rate, burst) =
        text.split_once(':').map_or((text, None), |(rate, burst)| (rate, Some(burst)));
    let rate = rate.trim().trim_end_matches("/s");
    let names: [(Unit, &[&str]); 3] = [
        (Unit::Bits, &["bit", "bits"]),
        (Unit::Frames, &["pps"]),
        (Unit::Segments, &["seg", "segs", "segments"]),
    ];
    let known = names.into_iter().find_map(|(unit, names)| Some((unit, amount(rate, names, 1e3)?)));
    let (unit, number) = known.ok_or(match amount(rate, &["bps", "b"], 1e3) {
        Some(_) => "that is bits to some and bytes to tc; give bits, as in 100mbit",
        None => {
            "expected bits, frames or segments a second, such as 100mbit, 50kpps or 80kseg; or off"
        }
    })?;
    let per_second = number
        .try_into()
        .map_err(|_| "a rate of zero would pass nothing; for no limit, pass off")?;
    let mut rate = Rate { unit, per_second, burst: BURST };
    if let Some(burst) = burst.map(str::trim) {
        let units = match unit {
            Unit::Bits => amount(burst, &["bit"], 1e3).or_else(|| bytes(burst)?.checked_mul(8)),
            Unit::Frames | Unit::Segments => burst.parse().ok(),
        };
        // A bare `m` might be megabytes or minutes.
        let time = || values::duration(burst).ok().filter(|_| burst.ends_with('s'));
        rate.burst = units.map(|units| rate.time(units)).or_else(time).filter(|burst| *burst <= MAX_BURST).ok_or(
            "expected a burst of up to an hour: a time such as 20ms, bytes such as 64kb, or with pps or seg a number",
        )?;
    }
    Ok(rate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in ["256kb", "256 KiB", "256k", "0.25MB", "262144"] {
            assert_eq!(sndbuf(text), Ok(Sndbuf(Some(256 << 10))), "{text}");
        }
        assert_eq!(sndbuf("OFF"), Ok(Sndbuf(None)));
        assert!(["0", "256", "2gb", "256kbit", ""].iter().all(|text| sndbuf(text).is_err()));
    }

    #[test]
    fn rates() {
        for (text, shown) in [
            ("100mbit", "100mbit:10ms"),
            ("1.5 Gbit/s", "1500mbit:10ms"),
            ("50KPPS", "50kpps:10ms"),
            ("50kpps:100", "50kpps:2ms"),
            ("8192kbit:1KB", "8192kbit:1ms"),
            ("4mbit, 1 KSEG/s:20,1kpps", "4mbit:10ms,1kseg:20ms,1kpps:10ms"),
            ("1mbit: 2s", "1mbit:2s"),
        ] {
            let rate = parse(text).unwrap();
            assert_eq!((&*rate.to_string(), parse(shown)), (shown, parse(text)));
        }
        assert_eq!(parse("Off"), Ok(Rates::default()));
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
            "1mbit,",
            "1mbit,off",
            "1mbit:1m",
            "1mbit:100",
            "1pps:1kb",
            "99999999999tbit",
        ] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
