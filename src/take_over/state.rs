//! The stored format: all that passes from a backend to its successor, in CBOR.
//!
//! Every later release must read it, so no field is ever renamed or removed, and a new one has a
//! default. That also holds for the types of other modules that it includes. `tests/samples` has a
//! sample of each version.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_bytes::ByteBuf;

use crate::admin::FileRef;
use crate::packet::HEADER_LEN;
use crate::rate_limit::LimitChanges;
use crate::rx_policy::{InFlight, Policy};
use crate::stats::{ControlStats, PairStats};

/// A backend hands over only to a successor that reads this version. A new field needs a new one
/// only if a successor must not go without it.
pub const VERSION: u32 = 3;

/// The first half: all that only the control thread changes. The descriptors come with it.
#[derive(Debug, Serialize, Deserialize)]
pub struct ControlState {
    pub version: u32,
    pub uptime: Duration,
    pub sockets: SavedSockets,
    pub device: SavedDevice,
    pub connection: Option<SavedConnection>,
    /// The limits in force, and from version 2 on those that the backend's own options gave.
    pub limits: LimitChanges,
    #[serde(default)]
    pub rate_options: Option<LimitChanges>,
    /// From version 3 on.
    #[serde(default)]
    pub card: Option<SavedCard>,
}

/// What a card's file has set on its TAP, and the next card must undo if it lacks that line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedCard {
    /// The TAP's index.
    pub tap: u32,
    pub filtered: bool,
    pub bridge: bool,
    pub vlan: bool,
    pub isolated: bool,
    /// With `MTU`, the one that the TAP would have without.
    pub default_mtu: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedLease {
    pub client: [u8; 6],
    pub address: [u8; 4],
    /// In seconds since 1970.
    pub end: u64,
}

/// The second half: all that changes while frames move.
#[derive(Debug, Serialize, Deserialize)]
pub struct DataState {
    pub pairs: Vec<WorkerSnapshot>,
    /// From version 2 on: what the card owes its limits on rates, towards the guest and from it.
    #[serde(default)]
    pub debts: [Vec<Duration>; 2],
    /// From version 3 on.
    #[serde(default)]
    pub leases: Vec<SavedLease>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedSockets {
    /// Without it, the backend connects to its socket's path.
    pub front_ends: Option<SavedListener>,
    pub stats: Option<SavedListener>,
    pub admin: Option<SavedListener>,
    pub manager: Option<FileRef>,
    /// A second front end, which waits for the card.
    #[serde(default)]
    pub waiting: Option<FileRef>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedListener {
    pub socket: FileRef,
    /// The path and the inode, if the backend made the file.
    pub file: Option<(ByteBuf, u64)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedDevice {
    pub tap: SavedTap,
    pub stats: ControlStats,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedTap {
    pub queues: Vec<FileRef>,
    /// The attached pairs, in the kernel's order.
    pub attached: Vec<usize>,
    /// The kernel's offloads, as `TUN_F_*`.
    pub supported: u32,
    #[serde(rename = "shed")]
    pub early_drops: EarlyDrops,
    pub earlier_drops: DropsAtStart,
    /// From version 2 on: the send buffer that the queues had before `--sndbuf`.
    #[serde(default)]
    pub found_sndbuf: Option<i32>,
}

/// The frames that the kernel has dropped while the backend had a filter on the TAP.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct EarlyDrops {
    /// Under the filters that have been removed again.
    #[serde(rename = "in_past_spells")]
    pub past: u64,
    /// The device's count of drops when the present filter came, if that could be learnt.
    pub drops_before: Option<u64>,
}

/// The device's counts when the backend started, or the first of its predecessors.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DropsAtStart {
    pub tx: u64,
    pub rx: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedConnection {
    pub socket: FileRef,
    pub session: SavedSession,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedSession {
    pub offered: u64,
    pub features: Option<u64>,
    pub protocol: u64,
    /// The front end has sent nothing yet.
    #[serde(default)]
    pub is_new: bool,
    /// The protocol features that it is not offered.
    #[serde(default)]
    pub withheld: u64,
    pub regions: Vec<Region>,
    pub log: Option<Mapping>,
    pub mtu: Option<u16>,
    pub config_mac: [u8; 6],
    pub config_mtu: u16,
    /// Version 1 may lack it.
    #[serde(default)]
    pub config_mtu_was_read: Option<bool>,
    pub channel: Option<FileRef>,
    pub rings: Vec<SavedRing>,
    #[serde(rename = "choices")]
    pub driver_settings: Option<SavedDriverSettings>,
}

/// A region of the guest's memory, with its address for the guest and for the front end.
#[derive(Debug, Serialize, Deserialize)]
pub struct Region {
    pub guest: u64,
    pub front_end: u64,
    pub mapping: Mapping,
}

/// A part of a file.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mapping {
    pub file: FileRef,
    pub offset: u64,
    pub size: u64,
}

/// What the driver has set on the control ring.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedDriverSettings {
    pub pairs: usize,
    pub suspended: u64,
}

/// The descriptor table, the available ring, the used ring, and that in the dirty log.
pub type Addresses = [u64; 4];

/// Version 1 may lack the fields that have a default.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedRing {
    pub size: Option<u16>,
    /// As the device sees them.
    pub addresses: Option<Addresses>,
    /// In the front end's, if they could not be translated yet, and then that in the log.
    #[serde(default)]
    pub untranslated: Option<([u64; 3], Option<u64>)>,
    /// The size and the addresses that it had when it was stopped.
    #[serde(default)]
    pub stopped: Option<(Option<u16>, Option<Addresses>)>,
    /// A running ring needs none, since it goes on at its used index.
    pub base: u16,
    pub enablement: Enablement,
    pub kick: Option<FileRef>,
    pub call: Option<FileRef>,
    pub error: Option<FileRef>,
    /// It is started, and has had no fault.
    pub in_service: bool,
    #[serde(default)]
    pub unchecked: bool,
}

/// A ring's state, apart from whether it is started, which follows from its parts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Enablement {
    /// Only in version 1: suspended, or enabled if the front end cannot enable rings.
    Undecided,
    Enabled,
    Disabled,
    /// Not to be touched before it is enabled.
    #[serde(rename = "parked")]
    Suspended,
}

/// What one worker holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerSnapshot {
    pub stats: PairStats,
    /// The frames that wait for the guest, oldest first, each behind the TAP's header.
    #[serde(deserialize_with = "frames_with_headers")]
    pub frames: Vec<ByteBuf>,
    /// From version 2 on.
    #[serde(default)]
    pub policy_state: Option<PolicyState>,
}

/// A read from the TAP always gives the header, and the receive path relies on that.
fn frames_with_headers<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<ByteBuf>, D::Error> {
    let frames = Vec::<ByteBuf>::deserialize(from)?;
    match frames.iter().find(|frame| frame.len() < HEADER_LEN) {
        Some(short) => Err(Error::invalid_length(short.len(), &"a frame with a virtio-net header")),
        None => Ok(frames),
    }
}

/// What the receive policy has learnt about the guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyState {
    pub policy: Policy,
    /// The time since the policy's last decision.
    pub elapsed: Duration,
    /// Of the RX ring, if that runs.
    pub in_flight: Option<InFlight>,
}

impl PolicyState {
    pub fn is_plausible(&self) -> bool {
        let times_fit = self.elapsed.as_secs() <= u32::MAX.into();
        times_fit
            && self.policy.is_plausible()
            && self.in_flight.as_ref().is_none_or(InFlight::is_plausible)
    }
}
