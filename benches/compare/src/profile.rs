//! The instructions of each function of a kernel, and which of those counts changed.
//!
//! QEMU's plugin in `benches/counter` counts by address. The scenario `readers` tells it whose turn
//! it is, and writes down the kernel's symbols and the frames of each case.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoEnumIterator};

/// Less than so many instructions for each frame is no change: timers and the allocator move a
/// count by that much from one boot to the next.
pub const LEAST_CHANGE: f64 = 2.0;

/// What the guest tells the plugin, by calling [`Mark::address`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter)]
pub enum Mark {
    /// What follows is the sender's.
    Sender,
    /// What follows is the reader's.
    Reader,
    /// What follows is not counted.
    Pause,
    /// Forget the counts.
    Discard,
    /// Write the counts as one line, and forget them.
    Write,
}

impl Mark {
    /// A page in user space, far from where Linux maps anything by itself.
    pub const PAGE: u64 = 0x1234_5678_9000;

    /// Where the guest has a `ret` for it.
    pub fn address(self) -> u64 {
        Self::PAGE + self as u64
    }

    /// The mark with this address.
    pub fn at(address: u64) -> Option<Self> {
        Self::iter().find(|mark| mark.address() == address)
    }
}

/// The instructions that ran in one block of code.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct BlockCount {
    pub address: u64,
    pub sender: u64,
    pub reader: u64,
}

/// The frames that go with one line of the plugin's counts.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Case {
    pub name: String,
    pub sent: u64,
    pub received: u64,
}

/// A kernel's functions, by their addresses.
pub struct Symbols(BTreeMap<u64, String>);

/// The instructions for each frame, by function.
pub type Profile = BTreeMap<String, f64>;
/// By the name of the case.
pub type Profiles = BTreeMap<String, Profile>;

impl Symbols {
    /// Reads the text of `/proc/kallsyms`.
    pub fn parse(kallsyms: &str) -> Self {
        let function = |line: &str| {
            let (address, kind, name) = line.split_whitespace().next_tuple()?;
            // Compilers number the parts and copies of a function, as in `tun_do_read.isra.0`.
            let name = name.split('.').next()?;
            let address = u64::from_str_radix(address, 16).ok()?;
            ["t", "T", "w", "W"].contains(&kind).then(|| (address, name.to_owned()))
        };
        Self(kallsyms.lines().filter_map(function).collect())
    }

    /// The sender's instructions count for each frame that it sent, and the reader's for each that
    /// arrived.
    pub fn profile(&self, case: &Case, blocks: &[BlockCount]) -> Profile {
        let each = |instructions: u64, frames: u64| instructions as f64 / frames.max(1) as f64;
        let mut profile = Profile::new();
        for block in blocks {
            // An address in user space lies below all symbols.
            if let Some((_, function)) = self.0.range(..=block.address).next_back() {
                *profile.entry(function.clone()).or_default() +=
                    each(block.sender, case.sent) + each(block.reader, case.received);
            }
        }
        profile
    }
}

/// A function's instructions for each frame, in the case where they changed most.
#[derive(Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Change {
    pub function: String,
    pub case: String,
    pub old: f64,
    pub new: f64,
}

impl Change {
    fn size(&self) -> f64 {
        (self.new - self.old).abs()
    }

    /// Whether the function is one of the TAP's driver or of vhost, by its name.
    pub fn is_in_a_driver(&self) -> bool {
        let name = self.function.trim_start_matches('_');
        ["tun_", "vhost_", "handle_rx"].iter().any(|prefix| name.starts_with(prefix))
    }
}

/// The functions that changed, with the greatest change first.
pub fn changes(old: &Profiles, new: &Profiles) -> Vec<Change> {
    let mut changes = Vec::new();
    for (case, old) in old {
        let Some(new) = new.get(case) else { continue };
        for function in BTreeSet::from_iter(old.keys().chain(new.keys())) {
            let [old, new] = [old, new].map(|one| one.get(function).copied().unwrap_or(0.0));
            changes.push(Change { function: function.clone(), case: case.clone(), old, new });
        }
    }
    changes.retain(|change| change.size() >= LEAST_CHANGE);
    changes.sort_by(|one, other| other.size().total_cmp(&one.size()));
    changes.into_iter().unique_by(|change| change.function.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(counts: &[(&str, f64)]) -> Profile {
        counts.iter().map(|(name, count)| (name.to_string(), *count)).collect()
    }

    #[test]
    fn a_function_has_the_blocks_of_all_its_parts_for_each_frame() {
        let symbols = Symbols::parse(
            "0000000000000000 A fixed_percpu_data\n\
             ffffffff81000100 T kfree\n\
             ffffffffc0000000 t tun_do_read.isra.0\t[tun]\n\
             ffffffffc0000800 t tun_do_read.cold\t[tun]\n",
        );
        let blocks = [
            (0x5555_0000_0000, 999, 999),
            (0xffff_ffff_8100_0140, 200, 50),
            (0xffff_ffff_c000_0000, 0, 300),
            (0xffff_ffff_c000_0810, 0, 10),
        ]
        .map(|(address, sender, reader)| BlockCount { address, sender, reader });
        let case = Case { name: String::new(), sent: 20, received: 10 };
        let expected = profile(&[("kfree", 15.0), ("tun_do_read", 31.0)]);
        assert_eq!(symbols.profile(&case, &blocks), expected);
    }

    #[test]
    fn each_function_is_named_once_where_it_changed_most() {
        let cases = |a, b| Profiles::from([("a".into(), profile(a)), ("b".into(), profile(b))]);
        let old = cases(&[("wake", 100.0), ("gone", 90.0), ("steady", 40.0)], &[]);
        let new = cases(&[("wake", 300.0), ("steady", 41.0)], &[("wake", 500.0)]);
        let found = changes(&old, &new);
        let found = found.iter().map(|change| (&*change.function, &*change.case, change.new));
        assert_eq!(Vec::from_iter(found), [("wake", "b", 500.0), ("gone", "a", 0.0)]);
    }
}
