//! The fuzz target for the take-over state: a sample of it, with the changes that the input makes.

use std::sync::LazyLock;
use std::time::Instant;

use arbitrary::Unstructured;
use ciborium::Value;

use crate::admin::Answer;
use crate::fuzzing::{Number, next};
use crate::rate_limit::{Limits, TokenCache};
use crate::take_over::{ControlState, DataState};
use crate::{vhost, worker};

type Sample = (Value, Answer<ControlState>, Value, DataState, Value);

static SAMPLES: LazyLock<[Value; 2]> = LazyLock::new(|| {
    let samples: [&[u8]; _] = [
        include_bytes!("../../tests/samples/take-over-1.cbor"),
        include_bytes!("../../tests/samples/take-over-2.cbor"),
    ];
    samples.map(|bytes| ciborium::from_reader(bytes).unwrap())
});

/// Goes down the tree by the input's choices, and changes what it ends at.
fn change(value: &mut Value, input: &mut Unstructured<'_>) {
    let (choice, index) = (next::<u8>(input), usize::from(next::<u8>(input)));
    match value {
        Value::Array(items) if !items.is_empty() => {
            let index = index % items.len();
            match choice {
                255 => drop(items.remove(index)),
                254 if items.len() < 64 => items.push(items[index].clone()),
                _ => change(&mut items[index], input),
            }
        }
        Value::Map(fields) if !fields.is_empty() => {
            let index = index % fields.len();
            match choice {
                255 => drop(fields.remove(index)),
                254 => fields[index].1 = Value::Null,
                _ => change(&mut fields[index].1, input),
            }
        }
        Value::Bool(flag) => *flag = !*flag,
        Value::Bytes(bytes) if choice < 200 && index < bytes.len() => bytes[index] = next(input),
        Value::Bytes(bytes) => bytes.resize(usize::from(next::<u16>(input)) << (choice % 2), 0),
        Value::Text(text) => *text = next(input),
        _ => *value = u64::from(next::<Number>(input)).into(),
    }
}

/// A successor may refuse the state, but nothing may panic or hang, then or later.
pub fn take_over(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let choice = next::<u8>(&mut input);
    let (mut sample, mut bytes) = (SAMPLES[usize::from(choice % 2)].clone(), Vec::new());
    (0..choice / 2 % 16).for_each(|_| change(&mut sample, &mut input));
    ciborium::into_writer(&sample, &mut bytes).unwrap();
    if choice >= 224 {
        let at = usize::from(next::<u16>(&mut input)) % bytes.len();
        bytes[at] = next(&mut input);
    }
    let Ok((_, Ok(control), _, data, _)) = ciborium::from_reader::<Sample, _>(&bytes[..]) else {
        return;
    };

    let (mut limits, now) = (Limits::default(), Instant::now());
    control.limits.apply(&mut limits);
    for (buckets, debts) in limits.directions().into_iter().zip(&data.debts) {
        buckets.add_debts(debts, now);
        let _ = (buckets.rates().to_string(), TokenCache::new(buckets, now).quota(now));
    }
    match (control.connection, data.pairs.into_iter().next()) {
        (Some(connection), _) if next(&mut input) => vhost::fuzz::resume(&connection, &mut input),
        (_, Some(snapshot)) => worker::fuzz::resume(snapshot, &mut input),
        _ => {}
    }
}
