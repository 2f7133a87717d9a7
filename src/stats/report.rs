//! Everything that the running backend knows about itself. The field names are those of
//! `stats --json`, and so must stay.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::counters::PairStats;
use super::delay::Delays;
use super::mistake::Mistake;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub version: String,
    pub uptime_seconds: f64,
    pub modes: Modes,
    /// The connected front end, if any.
    pub front_end: Option<FrontEnd>,
    pub mistakes: Vec<Mistake>,
    /// There is none unless the card is a tenant's.
    pub filter: Option<FilterStats>,
    pub limits: Vec<LimitStats>,
    pub control: ControlStats,
    pub tap: TapStats,
    pub pairs: Vec<PairStats>,
}

impl Report {
    /// Those since an `earlier` report, or else since the counters began.
    pub fn delays(&self, earlier: Option<&Self>) -> Delays {
        let all = |report: &Self| Delays::of(report.pairs.iter().map(|pair| &pair.rx.delay));
        all(self).since(earlier.map(all).unwrap_or_default())
    }

    pub fn has_qdisc_backlog(&self) -> bool {
        self.tap.device.as_ref().is_some_and(|device| device.qdisc.backlog_frames > 0)
    }

    /// The time that the qdisc's backlog takes at the rate since an `earlier` report, by Little's
    /// law. It is unknown if no frame has been read since.
    pub fn qdisc_wait(&self, earlier: &Self) -> Option<Duration> {
        let (now, then) = (self.tap.device.as_ref()?, earlier.tap.device.as_ref()?);
        if now.qdisc.backlog_frames == 0 {
            return Some(Duration::ZERO);
        }
        let rate = now.tx_packets.checked_sub(then.tx_packets)? as f64
            / (self.uptime_seconds - earlier.uptime_seconds);
        Duration::try_from_secs_f64(now.qdisc.backlog_frames as f64 / rate).ok()
    }
}

/// The modes in effect, with every `auto` resolved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Modes {
    pub backpressure: bool,
    pub aqm: String,
    pub rx_limit: String,
    pub io: String,
    pub batch: usize,
    pub sandbox: bool,
    pub coalesce: bool,
    /// The limits on rates, as the options take them.
    pub rate_to_guest: Option<String>,
    pub rate_from_guest: Option<String>,
    /// The value of `--sndbuf`, in bytes.
    pub sndbuf: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FrontEnd {
    /// Its process, unless that is in another PID namespace.
    pub pid: Option<i32>,
    /// The negotiated virtio features, by their names in the specification.
    pub features: Vec<String>,
    /// The pairs whose rings are started and enabled.
    pub active_pairs: Vec<usize>,
    /// The mappings in the IOTLB, if the card is behind an IOMMU.
    pub iotlb_mappings: Option<usize>,
    /// A post-copy migration is still bringing the guest's memory.
    pub postcopy: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ControlStats {
    pub connections: u64,
    /// Connections that the backend closed because of a bad message.
    pub protocol_errors: u64,
    /// RARP frames sent for a migrated guest.
    pub announcements: u64,
    /// How often one backend has replaced another since the counters began.
    pub take_overs: u64,
    /// Lines for which standard error had no room.
    pub log_lines_lost: u64,
    /// The IOTLB messages that were sent to the front end, and the two kinds that came from it.
    pub iotlb_misses: u64,
    pub iotlb_updates: u64,
    pub iotlb_invalidations: u64,
    /// The missing pages that the backend has asked for in post-copy migrations.
    pub page_faults: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FilterStats {
    pub leases: Vec<LeaseStats>,
    /// The last address of each kind that the guest has claimed in vain, while that matters.
    pub refused: Vec<RefusedAddress>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeaseStats {
    pub mac: String,
    pub address: String,
    pub seconds_left: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RefusedAddress {
    pub address: String,
    pub seconds_ago: u64,
}

/// One limit on a rate.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LimitStats {
    /// `rx` or `tx`.
    pub direction: String,
    /// `bit`, `pps` or `seg`.
    pub unit: String,
    pub per_second: u64,
    pub burst_seconds: f64,
}

/// The kernel's view of the device. Its "tx" is the guest's "rx".
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DeviceStats {
    pub txqueuelen: u32,
    pub tx_packets: u64,
    pub tx_dropped: u64,
    pub rx_packets: u64,
    pub rx_dropped: u64,
    /// The part of `tx_dropped` that fell while the backend had the kernel discard frames.
    pub shed: u64,
    /// The parts of `tx_dropped` and `rx_dropped` that are older than this backend.
    pub tx_dropped_earlier: u64,
    pub rx_dropped_earlier: u64,
    pub qdisc: QdiscStats,
    pub link: Option<LinkStats>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LinkStats {
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    /// The bridge or other device that it is a port of, and on a bridge the port's state.
    pub bridge: Option<String>,
    pub port_state: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TapStats {
    pub name: String,
    /// Unknown while the TAP is in another network namespace, or netlink fails.
    #[serde(flatten)]
    pub device: Option<DeviceStats>,
    /// The pairs whose frames the kernel is discarding because their guest has stalled.
    pub stalled_pairs: Vec<usize>,
    /// The pairs whose guest is too slow for backpressure, and which use the fair queue instead.
    pub slow_pairs: Vec<usize>,
    /// The flows under early drop.
    pub thinned_flows: usize,
    /// The guest is the bottleneck, so the kernel segments large frames in front of the TAP's ring.
    pub coalescing_paused: bool,
}

/// The root qdisc, with its children summed up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QdiscStats {
    pub kind: String,
    pub backlog_frames: u64,
    pub backlog_bytes: u64,
    pub drops: u64,
    /// The part of `drops` that fq_codel had no room for, and the frames that it marked.
    pub overflows: Option<u64>,
    pub marks: Option<u64>,
    pub requeues: u64,
}
