//! The names under which the benchmarks record what is compared.

use serde::Serialize;
use strum::{Display, EnumIter};

/// The sender's instructions for each frame that it offers.
pub const SENDER: &str = "sender instructions/frame";
/// The reader's instructions for each frame that it delivers, with the work of its wakes.
pub const READER: &str = "reader instructions/frame";
/// The frames that are delivered between two wakes of the queue.
pub const FRAMES_PER_WAKE: &str = "frames/wake";
/// The share of the frames offered that never arrive.
pub const LOST: &str = "% lost";
/// The frames that the guest takes while an urgent one waits.
pub const DELAY: &str = "frames ahead of an urgent one";
/// The frames that reach a real guest in a second, in thousands.
pub const RECEIVED: &str = "k received/s";
/// The frames for it that are lost in a second.
pub const LOST_EACH_SECOND: &str = "lost/s";
/// The file beside `results.json` that lists each [`crate::profile::Case`].
pub const CASES: &str = "cases.json";
/// The file there with the plugin's counts, a line for each case.
pub const BLOCKS: &str = "blocks.jsonl";
/// The file there with the kernel's symbols, if it has any.
pub const SYMBOLS: &str = "kallsyms";

/// What takes the frames from the TAP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Reader {
    Read,
    VhostNet,
    Backend,
}

impl Reader {
    /// Its name as a contestant.
    pub fn with(self, flag: Flag) -> String {
        format!("{self}, {flag}")
    }
}

/// Whether the TAP is opened with `IFF_BACKPRESSURE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter, Serialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Flag {
    Off,
    On,
}

/// How fast the sender is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter)]
pub enum Load {
    /// The reader empties the ring after each burst.
    #[strum(to_string = "at rest")]
    Rest,
    /// The sender offers twice what the guest takes.
    #[strum(to_string = "backlog")]
    Backlog,
}
