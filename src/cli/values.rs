//! The values of options, as people type them.

use std::num::NonZeroU8;
use std::time::Duration;

use ipnet::IpNet;
use macaddr::MacAddr6;
use nix::sched::CpuSet;
use nix::unistd::{Gid, Group};

use crate::rx_policy::LimitMode;
use crate::tap_io::MAX_BATCH;
use crate::worker::BusyPoll;

/// With more, a few stray frames would keep a CPU busy for good.
const MAX_BUSY_POLL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuList(pub Vec<usize>);

/// A duration, or none for `off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(pub Option<Duration>);

pub fn duration(text: &str) -> Result<Duration, String> {
    // The parser panics on a sum of just over 2^64 seconds, which needs long numbers.
    let modest = text.len() <= 64
        && text.split(|c: char| !c.is_ascii_digit() && c != ' ').all(|digits| digits.len() <= 10);
    if !modest {
        return Err("it is too long".into());
    }
    // To the parser, `M` alone is a month.
    humantime::parse_duration(&text.to_lowercase())
        .map_err(|_| "expected a number with a unit, such as 50us, 500ms or 2s".into())
}

pub fn timeout(text: &str) -> Result<Timeout, String> {
    match &*text.to_lowercase() {
        "off" => Ok(Timeout(None)),
        _ => match duration(text).map_err(|expected| expected + ", or off")? {
            Duration::ZERO => Err(
                "a timeout of zero would discard every frame that waits; to have none, pass off"
                    .into(),
            ),
            duration => Ok(Timeout(Some(duration))),
        },
    }
}

pub fn busy_poll(text: &str) -> Result<BusyPoll, String> {
    match &*text.to_lowercase() {
        "auto" => Ok(BusyPoll::Auto),
        "off" => Ok(BusyPoll::Off),
        _ => match duration(text).map_err(|expected| expected + ", or auto or off")? {
            Duration::ZERO => Ok(BusyPoll::Off),
            window if window <= MAX_BUSY_POLL => Ok(BusyPoll::Fixed(window)),
            _ => Err("the most is 1s".into()),
        },
    }
}

pub fn limit(text: &str) -> Result<LimitMode, String> {
    match &*text.to_lowercase() {
        "auto" => Ok(LimitMode::Auto),
        "off" => Ok(LimitMode::Off),
        _ => text
            .parse()
            .map(LimitMode::Fixed)
            .map_err(|_| "expected auto, off, or a number from 1 to 65535".into()),
    }
}

pub fn batch(text: &str) -> Result<NonZeroU8, String> {
    let frames = text.parse().ok().filter(|frames: &NonZeroU8| frames.get() <= MAX_BATCH);
    frames.ok_or(format!("expected a number from 1 to {MAX_BATCH}"))
}

pub fn cpus(text: &str) -> Result<CpuList, String> {
    let cpu = |text: &str| text.trim().parse::<usize>().ok().filter(|cpu| *cpu < CpuSet::count());
    let mut list = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (cpu(first), cpu(last)) {
            (Some(first), Some(last)) if first <= last => list.extend(first..=last),
            _ => {
                return Err(format!(
                    "'{part}' is not a CPU or a rising range; expected a list such as 0,2-3"
                ));
            }
        }
    }
    Ok(CpuList(list))
}

/// The kernel's rules, and no `%`, which it would replace with a number.
pub fn device_name(text: &str) -> Result<String, String> {
    let forbidden = |character: char| "/:%".contains(character) || character.is_whitespace();
    if (1..libc::IFNAMSIZ).contains(&text.len())
        && !text.contains(forbidden)
        && !matches!(text, "." | "..")
    {
        Ok(text.into())
    } else {
        Err("a device's name has 1 to 15 bytes, and no space, '/', ':' or '%'".into())
    }
}

pub fn qdisc_kind(text: &str) -> Result<String, String> {
    let allowed = |character: char| character.is_ascii_alphanumeric() || "_-".contains(character);
    if (1..libc::IFNAMSIZ).contains(&text.len()) && text.chars().all(allowed) {
        Ok(text.replace('-', "_").to_lowercase())
    } else {
        Err("expected a kind alone, such as fq_codel or pfifo; set its parameters with tc".into())
    }
}

pub fn mac(text: &str) -> Result<MacAddr6, String> {
    match text.trim().parse::<MacAddr6>() {
        Ok(mac) if mac.is_unicast() && !mac.is_nil() => Ok(mac),
        Ok(_) => Err("a card's address is not zero, and its first byte is even".into()),
        Err(_) => Err("expected six bytes in hexadecimal, such as 52:54:00:12:34:56".into()),
    }
}

pub fn host_address(text: &str) -> Result<IpNet, String> {
    text.trim().parse().map_err(|_| {
        "expected an address with the length of its prefix, such as 192.0.2.1/24".into()
    })
}

pub fn group(text: &str) -> Result<Gid, String> {
    let named = Group::from_name(text).ok().flatten().map(|group| group.gid);
    named
        .or(text.parse().ok().map(Gid::from_raw))
        .ok_or("there is no such group; give a name or a number".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists() {
        assert_eq!(cpus("0,2-3"), Ok(CpuList(vec![0, 2, 3])));
        assert_eq!(cpus("5, 1"), Ok(CpuList(vec![5, 1])));
        for bad in ["", "1,", "3-2", "a", "1-2-3", "-1", "0-99999999"] {
            assert!(cpus(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn durations() {
        for (text, micros) in [
            ("500ms", 500_000),
            ("2s", 2_000_000),
            ("20MS", 20_000),
            ("1.5s", 1_500_000),
            ("50us", 50),
            ("50µs", 50),
            ("1 min", 60_000_000),
        ] {
            assert_eq!(timeout(text), Ok(Timeout(Some(Duration::from_micros(micros)))));
        }
        assert_eq!(timeout("off"), Ok(Timeout(None)));
        for bad in ["", "2", "0", "0s", "-1s", "soon", "18446744073709551615s 1000ms"] {
            assert!(timeout(bad).is_err(), "{bad}");
        }
        assert!(busy_poll("1s").is_ok() && busy_poll("1001ms").is_err());
        let modes = [BusyPoll::Auto, BusyPoll::Off, BusyPoll::Off];
        assert_eq!(["Auto", "OFF", "0us"].map(busy_poll), modes.map(Ok));
    }
}
