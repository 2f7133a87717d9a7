//! What the benchmarks have measured on one kernel.

use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::profile::{BlockCount, Case, Profiles, Symbols};
use crate::{Result, names};

/// One measurement of a `results.json`.
#[derive(Clone, Debug, Default, Deserialize)]
#[allow(missing_docs)]
pub struct Row {
    pub case: String,
    pub contestant: String,
    pub metric: String,
    pub samples: Vec<f64>,
    pub kernel: String,
    pub emulated: bool,
}

/// The results of all boots of one kernel.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Measured {
    pub counts: Vec<Row>,
    pub profiles: Profiles,
    pub rates: Vec<Row>,
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let json = fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
    Ok(serde_json::from_slice(&json)?)
}

fn profiles(directory: &Path) -> Result<Profiles> {
    let mut profiles = Profiles::new();
    let Ok(kallsyms) = fs::read_to_string(directory.join(names::SYMBOLS)) else {
        return Ok(profiles);
    };
    let symbols = Symbols::parse(&kallsyms);
    let cases: Vec<Case> = read(&directory.join(names::CASES))?;
    let blocks = fs::read_to_string(directory.join(names::BLOCKS))?;
    if blocks.lines().count() != cases.len() {
        return Err("QEMU's plugin has not counted each case".into());
    }
    for (case, line) in cases.iter().zip(blocks.lines()) {
        let blocks: Vec<BlockCount> = serde_json::from_str(line)?;
        profiles.insert(case.name.clone(), symbols.profile(case, &blocks));
    }
    Ok(profiles)
}

impl Measured {
    /// Reads what the scenario `readers` wrote to `directory`.
    pub fn from_counts(directory: &Path) -> Result<Self> {
        Ok(Self {
            counts: read(&directory.join("results.json"))?,
            profiles: profiles(directory)?,
            rates: Vec::new(),
        })
    }

    /// Adds what the scenario `coupling` wrote there.
    pub fn add_rates(&mut self, directory: &Path) -> Result<()> {
        self.rates.extend(read::<Vec<Row>>(&directory.join("results.json"))?);
        Ok(())
    }

    /// The kernel's release.
    pub fn release(&self) -> &str {
        self.counts.first().map_or("unknown", |row| &row.kernel)
    }

    /// The samples of a measurement, from all boots.
    pub fn samples(&self, case: &str, contestant: &str, metric: &str) -> Vec<f64> {
        let rows = self.counts.iter().chain(&self.rates);
        rows.filter(|row| [&row.case, &row.contestant, &row.metric] == [case, contestant, metric])
            .flat_map(|row| row.samples.iter().copied())
            .collect()
    }
}
