//! The fuzz target for the take-over state: a sample of it, with the changes that the input makes.

use std::sync::LazyLock;
use std::time::Instant;

use arbitrary::Unstructured;
use ciborium::Value;

use super::persist::restore_rates;
use crate::admin::Answer;
use crate::fuzzing::{Number, next};
use crate::rate_limit::{LimitChanges, Limits, TokenCache};
use crate::take_over::{self, ControlState, DataState, Half};
use crate::{vhost, worker};

type Sample = (Value, Answer<Value>, Value, Value, Value);

/// Variants of the state's enums.
const NAMES: [&str; 14] = [
    "Stopped",
    "Slow",
    "Stalled",
    "Off",
    "slow",
    "stalled",
    "frames",
    "segments",
    "off",
    "suspended",
    "enabled",
    "disabled",
    "parked",
    "undecided",
];

static SAMPLES: LazyLock<[Value; 3]> = LazyLock::new(|| {
    let samples: [&[u8]; _] = [
        include_bytes!("../../tests/samples/take-over-1.cbor"),
        include_bytes!("../../tests/samples/take-over-2.cbor"),
        include_bytes!("../../tests/samples/take-over-3.cbor"),
    ];
    samples.map(|bytes| ciborium::from_reader(bytes).unwrap())
});

/// The value that has `skip` others before it in the tree.
fn nth<'v>(value: &'v mut Value, skip: &mut usize) -> Option<&'v mut Value> {
    let Some(rest) = skip.checked_sub(1) else { return Some(value) };
    *skip = rest;
    match value {
        Value::Array(items) => items.iter_mut().find_map(|item| nth(item, skip)),
        Value::Map(fields) => fields.iter_mut().find_map(|(_, field)| nth(field, skip)),
        _ => None,
    }
}

/// Sets each number in a tree.
fn fill(value: &mut Value, number: u64) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| fill(item, number)),
        Value::Map(fields) => fields.iter_mut().for_each(|(_, field)| fill(field, number)),
        Value::Integer(_) => *value = number.into(),
        _ => {}
    }
}

fn change(sample: &mut Value, input: &mut Unstructured<'_>) {
    let Some(value) = nth(sample, &mut usize::from(next::<u16>(input) % 512)) else { return };
    let (choice, index) = (next::<u8>(input), usize::from(next::<u8>(input)));
    match value {
        _ if choice == 255 => *value = Value::Null,
        _ if choice >= 128 => fill(value, next::<Number>(input).into()),
        Value::Array(items) if index < items.len() => drop(items.remove(index)),
        Value::Array(items) if items.len() < 64 => items.extend(items.last().cloned()),
        Value::Map(fields) if index < fields.len() => drop(fields.remove(index)),
        Value::Bool(flag) => *flag = !*flag,
        Value::Bytes(bytes) if choice < 100 && index < bytes.len() => bytes[index] = next(input),
        Value::Bytes(bytes) => bytes.resize(usize::from(next::<u16>(input)) << (choice % 2), 0),
        Value::Text(text) => *text = NAMES[index % NAMES.len()].into(),
        _ => *value = u64::from(next::<Number>(input)).into(),
    }
}

/// A successor may refuse the state, but nothing may panic or hang, then or later.
pub fn take_over(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let choice = next::<u8>(&mut input);
    let (mut sample, mut bytes) = (SAMPLES[usize::from(choice % 3)].clone(), Vec::new());
    (0..choice / 3 % 4).for_each(|_| change(&mut sample, &mut input));
    ciborium::into_writer(&sample, &mut bytes).unwrap();
    if choice >= 224 {
        let at = usize::from(next::<u16>(&mut input)) % bytes.len();
        bytes[at] = next(&mut input);
    }
    resume(&bytes, &mut input);
}

fn read(bytes: &[u8]) -> Option<(ControlState, DataState)> {
    let (_, control, _, data, _): Sample = ciborium::from_reader(bytes).ok()?;
    let mut control = control.ok()?;
    let version = take_over::version_of(&mut control).ok()?;
    let control = take_over::read(version, Half::Control, control).ok()?;
    Some((control, take_over::read(version, Half::Data, data).ok()?))
}

fn resume(bytes: &[u8], input: &mut Unstructured<'_>) {
    let Some((control, data)) = read(bytes) else { return };

    let (mut limits, now) = (Limits::default(), Instant::now());
    let [to_guest, from_guest] = control.limits.map(|rates| Some(restore_rates(&rates)));
    LimitChanges { to_guest, from_guest }.apply(&mut limits);
    for (buckets, debts) in limits.directions().into_iter().zip(&data.debts) {
        buckets.add_debts(debts, now);
        let _ = (buckets.rates().to_string(), TokenCache::new(buckets, now).quota(now));
    }
    match (control.connection, data.pairs.into_iter().next()) {
        (Some(connection), _) if next(input) => vhost::fuzz::resume(&connection, input),
        (_, Some(snapshot)) => worker::fuzz::resume(&snapshot, input),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::HEADER_LEN;

    /// Such numbers overflowed the policy's arithmetic.
    #[test]
    fn no_extreme_number_in_the_state_makes_a_worker_panic() {
        let numbers = [0, u16::MAX.into(), u32::MAX.into(), u64::MAX];
        for (sample, node, number) in itertools::iproduct!(&SAMPLES[1..], 0..512, numbers) {
            let (mut sample, mut bytes) = (sample.clone(), Vec::new());
            nth(&mut sample, &mut { node }).into_iter().for_each(|value| fill(value, number));
            ciborium::into_writer(&sample, &mut bytes).unwrap();
            resume(&bytes, &mut Unstructured::new(&[]));
        }
    }

    /// The fair queue took the header's length from such a frame's.
    #[test]
    fn a_state_with_a_frame_that_lacks_its_header_is_refused() {
        let (.., data, _): Sample = SAMPLES[2].deserialized().unwrap();
        let mut data: DataState = data.deserialized().unwrap();
        let mut read_with = |len| {
            data.pairs[0].frames = vec![vec![0; len].into()];
            Value::serialized(&data).unwrap().deserialized::<DataState>()
        };
        assert_eq!(read_with(HEADER_LEN).unwrap().pairs[0].frames.len(), 1);
        let error = read_with(HEADER_LEN - 1).unwrap_err().to_string();
        assert!(error.contains("virtio-net header"), "{error}");
    }
}
