//! Counters in the stored state: each by its path in `stats --json`, such as `/rx/frames`.
//!
//! So a new counter needs no new version. It starts at zero after a take-over from a backend that
//! lacked it.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SavedCounters(BTreeMap<String, u64>);

impl SavedCounters {
    pub fn of(counters: &impl Serialize) -> Self {
        let mut saved = Self::default();
        saved.add(String::new(), &serde_json::to_value(counters).unwrap_or_default());
        saved
    }

    fn add(&mut self, path: String, value: &Value) {
        match value {
            Value::Object(fields) => {
                for (name, field) in fields {
                    self.add(format!("{path}/{name}"), field);
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.add(format!("{path}/{index}"), item);
                }
            }
            _ => self.0.extend(value.as_u64().map(|count| (path, count))),
        }
    }

    pub fn restore<T: Default + Serialize + DeserializeOwned>(&self) -> T {
        let mut counters = serde_json::to_value(T::default()).unwrap_or_default();
        for (path, count) in &self.0 {
            if let Some(counter @ Value::Number(_)) = counters.pointer_mut(path) {
                *counter = (*count).into();
            }
        }
        serde_json::from_value(counters).unwrap_or_default()
    }
}
