//! The sample of each version is read whole. A sample is an array of the five values of a real
//! take-over, each with frames that wait for a guest without buffers.

use std::time::Duration;

use ciborium::Value;

use super::versions::VERSION;
use super::*;
use crate::admin::Answer;
use crate::stats::{ControlStats, DropReason, PairStats, StopReason};

/// Its two halves, as they were sent.
fn sample(version: u32) -> [Value; 2] {
    let path = format!("{}/tests/samples/take-over-{version}.cbor", env!("CARGO_MANIFEST_DIR"));
    let (_, control, _, data, _): (Value, Answer<Value>, Value, Value, Value) =
        ciborium::from_reader(&std::fs::read(path).unwrap()[..]).unwrap();
    [control.unwrap(), data]
}

fn convert([mut control, data]: [Value; 2]) -> (ControlState, DataState) {
    let version = version_of(&mut control).unwrap();
    (read(version, Half::Control, control).unwrap(), read(version, Half::Data, data).unwrap())
}

/// The value at a path of names and indices.
fn at<'v>(value: &'v mut Value, path: &str) -> &'v mut Value {
    path.split('/').fold(value, |value, step| match value {
        Value::Array(items) => &mut items[step.parse::<usize>().unwrap()],
        Value::Map(fields) => {
            &mut fields.iter_mut().find(|(key, _)| key.as_text() == Some(step)).unwrap().1
        }
        _ => panic!("no {step} in {path}"),
    })
}

fn change(value: &mut Value, path: &str, to: impl serde::Serialize) {
    *at(value, path) = Value::serialized(&to).unwrap();
}

/// Whether `new` has all that `old` has. It may have more fields.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Map(new), Value::Map(old)) => old
            .iter()
            .all(|(key, old)| new.iter().any(|(other, new)| other == key && keeps(new, old))),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn each_version_keeps_its_sockets_memory_rings_frames_and_counters() {
    for version in 1..=2 {
        let [mut old_control, mut old_data] = sample(version);
        let (control, data) = convert(sample(version));
        let counters: ControlStats = control.device.counters.restore();
        assert!(keeps(
            &Value::serialized(&counters).unwrap(),
            at(&mut old_control, "device/stats")
        ));
        for (index, pair) in data.pairs.iter().enumerate() {
            let old = at(&mut old_data, &format!("pairs/{index}"));
            let counters: PairStats = pair.counters.restore();
            assert!(keeps(&Value::serialized(&counters).unwrap(), at(old, "stats")));
            assert_eq!(Value::serialized(&pair.frames).unwrap(), *at(old, "frames"));
        }
        let mut new = Value::serialized(&control).unwrap();
        let session =
            "offered features protocol regions log mtu config_mac channel rings/0 rings/1";
        let session = session.split(' ').map(|field| format!("connection/session/{field}"));
        let others = "uptime sockets device/tap/queues device/tap/attached device/tap/supported";
        for path in session.chain(others.split(' ').map(String::from)) {
            assert!(keeps(at(&mut new, &path), at(&mut old_control, &path)), "{path}");
        }
    }
}

#[test]
fn the_present_version_is_what_its_sample_says() {
    let [mut old_control, old_data] = sample(VERSION);
    let (control, data) = convert(sample(VERSION));
    old_control.as_map_mut().unwrap().retain(|(key, _)| key.as_text() != Some("version"));
    assert_eq!(Value::serialized(&control).unwrap(), old_control);
    assert_eq!(Value::serialized(&data).unwrap(), old_data);
    assert!(control.card.is_some_and(|card| card.filtered) && data.leases.len() == 1);
}

#[test]
fn version_1_has_limits_and_no_policy() {
    let (control, data) = convert(sample(1));
    let rates = control.limits.map(|rates| (rates[0].unit, rates[0].per_second.get()));
    assert_eq!(rates, [(SavedUnit::Bits, 100_000_000), (SavedUnit::Frames, 50_000)]);
    assert_eq!((control.rate_options, &data.pairs[0].policy), ([None, None], &Default::default()));
    let counters: PairStats = data.pairs[0].counters.restore();
    assert_eq!(counters.tx.queue.drops[&DropReason::Runt].get(), 1);
    assert_eq!(counters.rx.stop_reasons_ns[&StopReason::Blocked].get(), 0);
}

#[test]
fn a_ring_of_version_1_that_has_no_kick_is_stopped() {
    for (protocol_features, enablement) in [(0, Enablement::Enabled), (1, Enablement::Suspended)] {
        let [mut control, data] = sample(1);
        change(&mut control, "connection/session/features", protocol_features << 30);
        change(&mut control, "connection/session/rings/0/kick", ());
        change(&mut control, "connection/session/rings/0/enablement", "undecided");
        let ring = &convert([control, data]).0.connection.unwrap().session.rings[0];
        assert_eq!((ring.size, ring.addresses, ring.enablement), (None, None, enablement));
        assert_eq!(ring.stopped, (Some(256), Some([4096, 12288, 16384, 16384])));
    }
}

#[test]
fn version_2_keeps_its_options_and_what_its_policy_has_learnt() {
    let [mut control, mut data] = sample(2);
    change(&mut control, "device/tap/shed/in_past_spells", 7);
    let state = at(&mut data, "pairs/0/policy_state");
    change(state, "policy/intake", "Stopped");
    change(state, "policy/dql/limit", 55);
    change(state, "policy/watchdog/health", "Slow");
    change(state, "policy/watchdog/unserved", Duration::from_secs(1));
    change(state, "in_flight/ends", [12, 15]);
    change(state, "in_flight/used", 15);
    change(state, "in_flight/replaced", 10);
    let flood = serde_json::json!({
        "sampling": {
            "signature": {
                "lens": { "start": 14, "end": 99 },
                "checks": [{ "offset": 12, "mask": 1, "value": 1, "equal": true }],
            },
            "keep": 100,
        },
        "served": 9,
    });
    change(state, "policy/floods/list", [flood]);

    let (control, data) = convert([control, data]);
    assert_eq!(control.device.tap.past_early_drops, 7);
    assert_eq!(control.rate_options, [Some(control.limits[0].clone()), None]);
    assert_eq!((control.limits[0].len(), control.limits[1].len(), data.debts[0].len()), (1, 0, 1));
    let SavedPolicy { intake_stopped, watchdog, floods, ring, .. } = &data.pairs[0].policy;
    assert_eq!((*intake_stopped, watchdog.health), (true, SavedHealth::Slow));
    assert_eq!(watchdog.without_progress, Some(Duration::from_secs(1)));
    assert_eq!((floods[0].lens, floods[0].checks.len(), floods[0].keep), ([14, 99], 1, 100));
    let ring = ring.as_ref().unwrap();
    assert_eq!((ring.size, ring.auto_limit, ring.unreplaced), (256, Some(55), 5));
    assert_eq!((&ring.frame_ends[..], &data.pairs[1].policy.ring), (&[2, 5][..], &None));
}

#[test]
fn a_later_version_is_refused() {
    let [control, _] = sample(VERSION);
    let error = read::<ControlState>(VERSION + 1, Half::Control, control).unwrap_err();
    assert!(error.to_string().contains("unknown version"), "{error}");
}
