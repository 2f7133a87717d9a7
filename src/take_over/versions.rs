//! Reads the state of each release. Nothing else knows that there is more than one version.
//!
//! Each older version has one function, which rewrites its CBOR as that of the next. A new version
//! adds such a function, and a sample in `tests/samples`.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use ciborium::Value;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::counters::SavedCounters;
use super::state::*;

/// The version of the types in `state`. A backend hands over only to a successor that reads it.
pub const VERSION: u32 = 3;

/// The two halves of the state come in separate messages.
#[derive(Clone, Copy)]
pub enum Half {
    Control,
    Data,
}

/// Reads one half of a state that was written as `version`.
pub fn read<T: DeserializeOwned>(version: u32, half: Half, mut state: Value) -> io::Result<T> {
    if !(1..=VERSION).contains(&version) {
        return Err(io::Error::other(format!("its state has the unknown version {version}")));
    }
    if version <= 1 {
        from_version_1(half, &mut state)?;
    }
    if version <= 2 {
        from_version_2(half, &mut state)?;
    }
    decode(&state)
}

/// The first half names it.
pub fn version_of(control: &mut Value) -> io::Result<u32> {
    decode(field(control, "version")?)
}

/// Version 1 has no policy, no debts and no options. Its stopped rings keep their layout.
fn from_version_1(half: Half, state: &mut Value) -> io::Result<()> {
    const VHOST_USER_F_PROTOCOL_FEATURES: u64 = 1 << 30;
    const VHOST_USER_PROTOCOL_F_CONFIG: u64 = 1 << 9;

    if let Half::Data = half {
        return set(state, "debts", [[(); 0]; 2]);
    }
    let connection = field(state, "connection")?;
    if connection.is_null() {
        return Ok(());
    }
    let session = field(connection, "session")?;
    if field(session, "config_mtu_was_read")?.is_null() {
        // The front ends that pass on the control ring also pass on the configuration.
        let protocol: u64 = decode(field(session, "protocol")?)?;
        let has_control_ring = !field(session, "choices")?.is_null();
        let was_read = has_control_ring && protocol & VHOST_USER_PROTOCOL_F_CONFIG != 0;
        set(session, "config_mtu_was_read", was_read)?;
    }
    let features: Option<u64> = decode(field(session, "features")?)?;
    let enables_all = features.is_some_and(|bits| bits & VHOST_USER_F_PROTOCOL_FEATURES == 0);
    for ring in items(field(session, "rings")?)? {
        if field(ring, "enablement")?.as_text() == Some("undecided") {
            set(ring, "enablement", if enables_all { "enabled" } else { "parked" })?;
        }
        if field(ring, "stopped")?.is_null() {
            let mut layout = [Value::Null, Value::Null];
            if field(ring, "kick")?.is_null() {
                layout = [take(ring, "size")?, take(ring, "addresses")?];
            }
            set(ring, "stopped", layout)?;
        }
        if field(ring, "unchecked")?.is_null() {
            set(ring, "unchecked", false)?;
        }
    }
    Ok(())
}

/// Version 2 has its program's own types for counters, rates and the policy. It has no card.
fn from_version_2(half: Half, state: &mut Value) -> io::Result<()> {
    if let Half::Data = half {
        for pair in items(field(state, "pairs")?)? {
            let counters = SavedCounters::of(&take(pair, "stats")?);
            set(pair, "counters", counters)?;
            let policy: Option<PolicyState2> = decode(&take(pair, "policy_state")?)?;
            set(pair, "policy", policy.map(SavedPolicy::from).unwrap_or_default())?;
        }
        return set(state, "leases", [(); 0]);
    }

    let limits: Limits2 = decode(&take(state, "limits")?)?;
    set(state, "limits", limits.directions().map(Option::unwrap_or_default))?;
    let options: Option<Limits2> = decode(&take(state, "rate_options")?)?;
    set(state, "rate_options", options.map(Limits2::directions).unwrap_or_default())?;

    let device = field(state, "device")?;
    let counters = SavedCounters::of(&take(device, "stats")?);
    set(device, "counters", counters)?;
    let tap = field(device, "tap")?;
    let mut shed = take(tap, "shed")?;
    set(tap, "past_early_drops", take(&mut shed, "in_past_spells")?)?;
    set(tap, "drops_before_filter", take(&mut shed, "drops_before")?)?;
    let mut earlier = take(tap, "earlier_drops")?;
    set(tap, "earlier_tx_drops", take(&mut earlier, "tx")?)?;
    set(tap, "earlier_rx_drops", take(&mut earlier, "rx")?)?;

    let connection = field(state, "connection")?;
    if connection.is_null() {
        return Ok(());
    }
    let session = field(connection, "session")?;
    set(session, "withheld", 0)?;
    let driver_settings = take(session, "choices")?;
    set(session, "driver_settings", driver_settings)?;
    for ring in items(field(session, "rings")?)? {
        if field(ring, "enablement")?.as_text() == Some("parked") {
            set(ring, "enablement", "suspended")?;
        }
    }
    Ok(())
}

#[derive(Deserialize)]
struct Limits2 {
    to_guest: Option<Rates2>,
    from_guest: Option<Rates2>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Rates2 {
    Off,
    Limit(SavedRate),
    Limits(Vec<SavedRate>),
}

impl Limits2 {
    fn directions(self) -> [Option<Vec<SavedRate>>; 2] {
        [self.to_guest, self.from_guest].map(|rates| match rates? {
            Rates2::Off => Some(Vec::new()),
            Rates2::Limit(rate) => Some(vec![rate]),
            Rates2::Limits(rates) => Some(rates),
        })
    }
}

/// The part of the policy of version 2 that a successor does not find out again at once.
#[derive(Deserialize)]
struct PolicyState2 {
    policy: Policy2,
    in_flight: Option<InFlight2>,
}

#[derive(Deserialize)]
struct Policy2 {
    intake: Value,
    shaping: Duration,
    drain_rate: DrainRate2,
    batch_size: SavedBatchSize,
    dql: Dql2,
    poll_timer: PollTimer2,
    oversize: Oversize2,
    watchdog: Watchdog2,
    gso_fallback: GsoFallback2,
    floods: Floods2,
}

#[derive(Deserialize)]
struct InFlight2 {
    ring_size: u16,
    ends: VecDeque<u64>,
    used: u64,
    replaced: u64,
    seen: u16,
    exact: bool,
}

#[derive(Deserialize)]
struct DrainRate2 {
    interval_ns: u64,
    milliframes: u32,
}

#[derive(Deserialize)]
struct Dql2 {
    mode: Value,
    limit: u32,
}

#[derive(Deserialize)]
struct PollTimer2 {
    kicks_to_confirm: u8,
}

#[derive(Deserialize)]
struct Oversize2 {
    event_idx: bool,
    filled: bool,
}

#[derive(Deserialize)]
struct Watchdog2 {
    health: Health2,
    unserved: Duration,
    paused: Duration,
    lateness: Duration,
}

#[derive(Deserialize)]
enum Health2 {
    Normal,
    Slow,
    Stalled,
}

#[derive(Deserialize)]
struct GsoFallback2 {
    hold_down: Duration,
    segments: u32,
}

#[derive(Deserialize)]
struct Floods2 {
    list: Vec<Flood2>,
}

#[derive(Deserialize)]
struct Flood2 {
    sampling: Sampling2,
    served: u32,
}

#[derive(Deserialize)]
struct Sampling2 {
    signature: Signature2,
    keep: u32,
}

#[derive(Deserialize)]
struct Signature2 {
    lens: std::ops::RangeInclusive<u32>,
    checks: Vec<SavedCheck>,
}

impl From<PolicyState2> for SavedPolicy {
    fn from(PolicyState2 { policy, in_flight }: PolicyState2) -> Self {
        let if_running = |time: Duration| (!time.is_zero()).then_some(time);
        let Watchdog2 { health, unserved, paused, lateness } = policy.watchdog;
        let flood = |Flood2 { sampling: Sampling2 { signature, keep }, served }| SavedFlood {
            lens: [*signature.lens.start(), *signature.lens.end()],
            checks: signature.checks,
            keep,
            served,
        };
        let ring = |ring: InFlight2| {
            let unreplaced =
                |end: u64| end.saturating_sub(ring.replaced).try_into().unwrap_or(u32::MAX);
            SavedDelivery {
                size: ring.ring_size,
                event_idx: policy.oversize.event_idx,
                avail_index: ring.seen,
                unreplaced: unreplaced(ring.used),
                unreplaced_is_exact: ring.exact,
                frame_ends: ring.ends.iter().copied().map(unreplaced).collect(),
                auto_limit: (policy.dql.mode.as_text() == Some("Auto")).then_some(policy.dql.limit),
                drain_interval: Duration::from_nanos(policy.drain_rate.interval_ns),
                drain_milliframes: policy.drain_rate.milliframes,
                kicks_to_confirm: policy.poll_timer.kicks_to_confirm,
                filled: policy.oversize.filled,
            }
        };
        Self {
            intake_stopped: policy.intake.as_text() == Some("Stopped"),
            batch_size: policy.batch_size,
            watchdog: SavedWatchdog {
                health: match health {
                    Health2::Normal => SavedHealth::Normal,
                    Health2::Slow => SavedHealth::Slow,
                    Health2::Stalled => SavedHealth::Stalled,
                },
                without_progress: if_running(unserved.max(paused)),
                lateness,
                unsettled: Duration::ZERO,
                owed_frames: None,
            },
            shaping_left: if_running(policy.shaping),
            gso_fallback_left: if_running(policy.gso_fallback.hold_down),
            gso_segments: policy.gso_fallback.segments,
            ring: in_flight.map(ring),
            floods: policy.floods.list.into_iter().map(flood).collect(),
        }
    }
}

fn decode<T: DeserializeOwned>(value: &Value) -> io::Result<T> {
    value.deserialized().map_err(io::Error::other)
}

/// A field that is missing is added as null, which is how an `Option` reads either.
fn field<'v>(map: &'v mut Value, name: &str) -> io::Result<&'v mut Value> {
    let fields = map.as_map_mut().ok_or_else(|| io::Error::other(format!("{name} is missing")))?;
    let position = fields.iter().position(|(key, _)| key.as_text() == Some(name));
    let position = position.unwrap_or_else(|| {
        fields.push((name.into(), Value::Null));
        fields.len() - 1
    });
    Ok(&mut fields[position].1)
}

fn take(map: &mut Value, name: &str) -> io::Result<Value> {
    Ok(std::mem::replace(field(map, name)?, Value::Null))
}

fn set(map: &mut Value, name: &str, value: impl Serialize) -> io::Result<()> {
    *field(map, name)? = Value::serialized(&value).map_err(io::Error::other)?;
    Ok(())
}

fn items(array: &mut Value) -> io::Result<&mut Vec<Value>> {
    array.as_array_mut().ok_or_else(|| io::Error::other("a list is missing"))
}
