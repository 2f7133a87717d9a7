//! What one front end has set up. It is plain state: messages change it while the workers
//! concerned are paused, and the device then follows it.

use std::sync::Arc;

use vhost::vhost_user::VhostUserProtocolFeatures;

use super::error::Violation;
use super::features::Features;
use super::memory::MemoryTable;
use super::vring::Vring;
use crate::ring::DirtyLog;
use crate::stats::FrontEnd;
use crate::tap::Offloads;
use crate::worker::Plan;

pub struct Session {
    pub offered: Features,
    /// `None` until the front end has chosen.
    pub features: Option<Features>,
    pub protocol: VhostUserProtocolFeatures,
    pub memory: MemoryTable,
    pub log: Option<Arc<DirtyLog>>,
    pub mtu: Option<u16>,
    /// RX and TX of each pair in turn.
    pub rings: Vec<Vring>,
}

impl Session {
    pub fn new(pairs: usize, supported: Offloads) -> Self {
        Self {
            offered: Features::offered(supported),
            features: None,
            protocol: VhostUserProtocolFeatures::empty(),
            memory: MemoryTable::default(),
            log: None,
            mtu: None,
            rings: (0..2 * pairs).map(|_| Vring::default()).collect(),
        }
    }

    pub fn ring(&mut self, index: impl Into<u32>) -> Result<&mut Vring, Violation> {
        let index = index.into();
        self.rings.get_mut(index as usize).ok_or(Violation::NoSuchRing(index))
    }

    pub fn offloads(&self) -> Offloads {
        self.features.unwrap_or_default().offloads()
    }

    /// Whether the guest receives on a pair, or will as soon as its ring starts.
    pub fn receives_on(&self, pair: usize) -> bool {
        self.is_enabled(&self.rings[2 * pair]) == Some(true)
    }

    /// Without protocol features, a ring is enabled by being started.
    fn is_enabled(&self, ring: &Vring) -> Option<bool> {
        let implicit =
            self.features.is_some_and(|features| !features.contains(Features::PROTOCOL_FEATURES));
        ring.enabled.or((implicit && ring.is_started()).then_some(true))
    }

    /// What the worker of `pair` may do now. It must be paused.
    pub fn plan(&self, pair: usize) -> Plan {
        let features = self.features.unwrap_or_default();
        let log = self.log.as_ref().filter(|_| features.contains(Features::LOG_ALL));
        // When rings start during a migration, the log comes after them. They must wait for it.
        if features.contains(Features::LOG_ALL) && log.is_none() {
            return Plan::default();
        }
        let (rx, tx) = (&self.rings[2 * pair], &self.rings[2 * pair + 1]);
        let plan = |ring: &Vring| ring.plan(features.contains(Features::EVENT_IDX), log);
        Plan {
            memory: self.memory.memory(),
            format: features.format(self.mtu),
            rx: plan(rx).filter(|_| self.receives_on(pair)),
            // QEMU enables a ring just after starting it, so frames wait until it has had its say.
            tx: plan(tx).filter(|_| self.is_enabled(tx).is_some()),
            discard_rx: self.is_enabled(rx) == Some(false),
            discard_tx: self.is_enabled(tx) == Some(false),
        }
    }

    pub fn summary(&self) -> FrontEnd {
        let active = |ring: &Vring| ring.is_started() && self.is_enabled(ring) == Some(true);
        let pairs = self.rings.chunks(2).enumerate();
        FrontEnd {
            features: self
                .features
                .unwrap_or_default()
                .iter_names()
                .map(|(name, _)| name.into())
                .collect(),
            active_pairs: pairs
                .filter(|(_, rings)| rings.iter().all(active))
                .map(|(pair, _)| pair)
                .collect(),
        }
    }
}
