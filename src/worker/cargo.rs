//! What passes from a worker to its successor in a take-over. It is a stored format.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::stats::PairStats;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cargo {
    pub stats: PairStats,
    /// The frames that wait for the guest, oldest first, each behind the TAP's header.
    pub frames: Vec<ByteBuf>,
}
