//! The stored format: all that passes from a backend to its successor, in CBOR.
//!
//! These are plain types, which include none of the program's own, so those change freely. A change
//! here needs a new version, and a conversion in `versions`.

use std::num::NonZeroU64;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_bytes::ByteBuf;

use super::counters::SavedCounters;
use crate::admin::FileRef;
use crate::packet::HEADER_LEN;

/// Towards the guest, and from it.
pub type Directions<T> = [T; 2];

/// The first half: all that only the control thread changes. The descriptors come with it.
#[derive(Debug, Serialize, Deserialize)]
pub struct ControlState {
    pub uptime: Duration,
    pub sockets: SavedSockets,
    pub device: SavedDevice,
    pub connection: Option<SavedConnection>,
    /// The limits in force, and those that the backend's own options gave.
    pub limits: Directions<Vec<SavedRate>>,
    pub rate_options: Directions<Option<Vec<SavedRate>>>,
    /// Without it, the card's record and the TAP itself say what has been set.
    pub card: Option<SavedCard>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedRate {
    pub unit: SavedUnit,
    pub per_second: NonZeroU64,
    pub burst: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SavedUnit {
    Bits,
    Frames,
    Segments,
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
    pub pairs: Vec<SavedPair>,
    /// What the card owes each of its limits on rates.
    pub debts: Directions<Vec<Duration>>,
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
    pub counters: SavedCounters,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedTap {
    pub queues: Vec<FileRef>,
    /// The attached pairs, in the kernel's order.
    pub attached: Vec<usize>,
    /// The kernel's offloads, as `TUN_F_*`.
    pub supported: u32,
    /// The frames that the kernel has dropped under filters that have been removed again.
    pub past_early_drops: u64,
    /// The device's count of drops when the present filter came.
    pub drops_before_filter: Option<u64>,
    /// Its counts when the first backend started.
    pub earlier_tx_drops: u64,
    pub earlier_rx_drops: u64,
    /// The send buffer that the queues had before `--sndbuf`.
    pub found_sndbuf: Option<i32>,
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
    /// The protocol features that the front end is not offered, once it has sent a message.
    pub withheld: Option<u64>,
    pub regions: Vec<Region>,
    pub log: Option<Mapping>,
    pub mtu: Option<u16>,
    pub config_mac: [u8; 6],
    pub config_mtu: u16,
    pub config_mtu_was_read: bool,
    pub channel: Option<FileRef>,
    pub rings: Vec<SavedRing>,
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

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedRing {
    pub size: Option<u16>,
    /// As the device sees them.
    pub addresses: Option<Addresses>,
    /// In the front end's, if they could not be translated yet, and then that in the log.
    pub untranslated: Option<([u64; 3], Option<u64>)>,
    /// The size and the addresses that it had when it was stopped.
    pub stopped: (Option<u16>, Option<Addresses>),
    /// A running ring needs none, since it goes on at its used index.
    pub base: u16,
    pub enablement: Enablement,
    pub kick: Option<FileRef>,
    pub call: Option<FileRef>,
    pub error: Option<FileRef>,
    /// It is started, and has had no fault.
    pub in_service: bool,
    pub unchecked: bool,
}

/// A ring's state, apart from whether it is started, which follows from its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Enablement {
    Enabled,
    Disabled,
    /// Not to be touched before it is enabled.
    Suspended,
}

/// What one worker holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedPair {
    pub counters: SavedCounters,
    /// The frames that wait for the guest, oldest first, each behind the TAP's header.
    #[serde(deserialize_with = "frames_with_headers")]
    pub frames: Vec<ByteBuf>,
    pub policy: SavedPolicy,
}

/// A read from the TAP always gives the header, and the receive path relies on that.
fn frames_with_headers<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<ByteBuf>, D::Error> {
    let frames = Vec::<ByteBuf>::deserialize(from)?;
    match frames.iter().find(|frame| frame.len() < HEADER_LEN) {
        Some(short) => Err(Error::invalid_length(short.len(), &"a frame with a virtio-net header")),
        None => Ok(frames),
    }
}

/// What the receive policy has learnt about the guest. The default has learnt nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedPolicy {
    pub intake_stopped: bool,
    pub batch_size: SavedBatchSize,
    pub watchdog: SavedWatchdog,
    /// For how much longer the limit on the rate counts as the bottleneck.
    pub shaping_left: Option<Duration>,
    /// For how much longer the kernel segments, and the segments that a frame had before.
    pub gso_fallback_left: Option<Duration>,
    pub gso_segments: u32,
    pub floods: Vec<SavedFlood>,
    /// The RX ring, if that runs.
    pub ring: Option<SavedDelivery>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedBatchSize {
    /// The frames in the next batch, and the usual length of one.
    pub next: u32,
    pub len: u32,
    /// Moving sums: the frames that segmenting has added, and those read meanwhile.
    pub added: u32,
    pub read: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedWatchdog {
    pub health: SavedHealth,
    /// How long frames have waited since the guest's last progress, if any wait.
    pub without_progress: Option<Duration>,
    /// The lateness, without the last `unsettled` time.
    pub lateness: Duration,
    pub unsettled: Duration,
    /// What is missing from the burst that the guest has owed in that time.
    pub owed_frames: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SavedHealth {
    #[default]
    Normal,
    Slow,
    Stalled,
}

/// A flow under early drop.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedFlood {
    /// Its shortest and its longest frame, and what the bytes of its frames have in common.
    pub lens: [u32; 2],
    pub checks: Vec<SavedCheck>,
    /// The share that the kernel keeps, out of 65,536.
    pub keep: u32,
    /// The frames that the guest took of it in the last 20 ms.
    pub served: u32,
}

/// Whether the bits in `mask` of the big-endian word at `offset` are `equal` to `value`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedCheck {
    pub offset: u32,
    pub mask: u32,
    pub value: u32,
    pub equal: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedDelivery {
    pub size: u16,
    pub event_idx: bool,
    /// As it was at the last look.
    pub avail_index: u16,
    /// The used buffers that the guest has yet to replace. Only a count from the ring's first use
    /// is exact.
    pub unreplaced: u32,
    pub unreplaced_is_exact: bool,
    /// For each frame in flight, how many of those it takes to replace its last buffer.
    pub frame_ends: Vec<u32>,
    /// The limit on frames in flight, with `--rx-limit auto`.
    pub auto_limit: Option<u32>,
    /// The usual time between two signs of progress, and the thousandths of frames in each.
    pub drain_interval: Duration,
    pub drain_milliframes: u32,
    /// The kicks that must still come in time before the ring is no longer polled.
    pub kicks_to_confirm: u8,
    /// The driver has posted all the buffers that it owns.
    pub filled: bool,
}
