//! What one front end has set up. It is plain state: messages change it while the workers concerned
//! are paused, and the device is then configured from it.

use std::sync::Arc;

use vhost::vhost_user::VhostUserProtocolFeatures;
use vhost::vhost_user::message::BackendReq;

use super::channel::Channel;
use super::commands::DriverSettings;
use super::config_space::ConfigSpace;
use super::features::{Card, Features, IOMMU_NEEDS, PROTOCOL};
use super::memory::MemoryTable;
use super::message::Message;
use super::offer;
use super::postcopy::{Postcopy, PostcopySupport};
use super::rings::{Common, Part, Rings, State, Vring};
use crate::packet::Offloads;
use crate::ring::{DeviceMemory, DirtyLog, Iotlb};
use crate::stats::FrontEnd;
use crate::tap::LinkState;
use crate::worker::{Format, PairConfig, RingConfig};

/// What becomes of a pair's queue of the TAP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueUse {
    Attach,
    /// As in a pause: a queue that is attached keeps its flows, and their frames wait.
    Keep,
    Detach,
}

pub struct Session {
    pub card: Card,
    pub offered: Features,
    /// The protocol features that this front end is not offered. `None` until its first message.
    pub withheld: Option<VhostUserProtocolFeatures>,
    /// `None` until the front end has chosen.
    pub features: Option<Features>,
    pub protocol: VhostUserProtocolFeatures,
    pub memory: MemoryTable,
    pub iotlb: Arc<Iotlb>,
    pub postcopy: Postcopy,
    pub channel: Channel,
    pub log: Option<Arc<DirtyLog>>,
    /// What NET_SET_MTU has said.
    pub mtu: Option<u16>,
    pub config: ConfigSpace,
    pub rings: Rings,
    /// `None` unless the front end has passed on the control ring.
    pub driver_settings: Option<DriverSettings>,
}

impl Session {
    pub fn new(card: &Card, link: LinkState, support: PostcopySupport) -> Self {
        Self {
            card: *card,
            offered: card.features(),
            withheld: None,
            features: None,
            protocol: VhostUserProtocolFeatures::empty(),
            memory: MemoryTable::default(),
            iotlb: Arc::default(),
            postcopy: Postcopy::new(support),
            channel: Channel::default(),
            log: None,
            mtu: None,
            config: ConfigSpace::new(card.mac.unwrap_or_default(), card.pairs, link),
            rings: Rings::new(card.pairs),
            driver_settings: None,
        }
    }

    pub fn pairs(&self) -> usize {
        self.rings.pairs()
    }

    /// An IOMMU is offered only to a front end that has negotiated what it needs. Those that have
    /// none ask before that, and some would let their guest accept the feature all the same.
    pub fn offered_features(&self) -> Features {
        let has_means = self.protocol.contains(IOMMU_NEEDS);
        if has_means { self.offered } else { self.offered - Features::ACCESS_PLATFORM }
    }

    pub fn offered_protocol(&self) -> VhostUserProtocolFeatures {
        let mut offered = PROTOCOL - self.withheld.unwrap_or(VhostUserProtocolFeatures::empty());
        offered.set(VhostUserProtocolFeatures::PAGEFAULT, self.postcopy.is_offered());
        offered
    }

    /// The front end's first message decides what it is offered.
    pub fn note_message(&mut self, message: &Message) {
        self.withheld.get_or_insert_with(|| offer::withheld(message, &self.card));
    }

    pub fn is_qemu(&self) -> bool {
        offer::is_qemu(self.protocol)
    }

    /// Whether the front end has tried to start the card, and shared no memory for its rings.
    pub fn lacks_shared_memory(&self) -> bool {
        let lacks = |ring: &Vring| {
            ring.state() == State::Waiting && ring.missing(self.common()).contains(&Part::Memory)
        };
        // QEMU gives up before it sends any address, if it has no region to share.
        let has_none = self.is_qemu() && self.features.is_some() && self.memory.len() == 0;
        has_none || self.rings.iter().any(lacks)
    }

    pub fn device_memory(&self) -> DeviceMemory {
        DeviceMemory {
            regions: self.memory.memory(),
            iotlb: self.accepted().contains(Features::ACCESS_PLATFORM).then(|| self.iotlb.clone()),
            postcopy: self.postcopy.pages_may_be_missing(),
        }
    }

    pub fn accepted(&self) -> Features {
        self.features.unwrap_or_default()
    }

    pub fn common(&self) -> Common<'_> {
        Common { features: self.features, memory: &self.memory, log: self.log.as_ref() }
    }

    /// The rings for a change, and what they have in common.
    pub fn rings_mut(&mut self) -> (&mut Rings, Common<'_>) {
        let Self { rings, features, memory, log, .. } = self;
        (rings, Common { features: *features, memory, log: log.as_ref() })
    }

    /// The pairs that the driver has. Its control ring comes after them.
    fn driver_pairs(&self) -> usize {
        let numbering = self.accepted() & (Features::CTRL_VQ | Features::MQ);
        if numbering == Features::CTRL_VQ { 1 } else { self.pairs() }
    }

    /// The driver's settings, if it has a control ring here.
    fn valid_driver_settings(&self) -> Option<DriverSettings> {
        self.driver_settings.filter(|_| self.accepted().contains(Features::CTRL_VQ))
    }

    /// The features, without the offloads that the driver has turned off.
    fn in_use(&self) -> Features {
        self.accepted() - self.valid_driver_settings().unwrap_or_default().suspended
    }

    pub fn offloads(&self) -> Offloads {
        self.in_use().offloads()
    }

    /// Virtio 1.2, 5.1.4.1: no frame may be longer than the MTU that the driver has been given.
    pub fn format(&self) -> Format {
        self.in_use().format(self.mtu.or(self.config.mtu_given()))
    }

    fn runs(&self, ring: usize) -> bool {
        self.rings[ring].state() == State::Running
    }

    pub fn driver_runs(&self) -> bool {
        self.runs(0)
    }

    pub fn queue_use(&self, pair: usize) -> QueueUse {
        let chosen = self.valid_driver_settings().map_or(usize::MAX, |settings| settings.pairs);
        match self.rings[2 * pair].state() {
            _ if pair >= chosen.min(self.driver_pairs()) => QueueUse::Detach,
            State::Running => QueueUse::Attach,
            // A front end that cannot disable a pair does not start it.
            State::Waiting if self.common().enables_all_rings() && self.driver_runs() => {
                QueueUse::Detach
            }
            State::Suspended | State::Waiting => QueueUse::Keep,
            State::Discarding | State::Disabled => QueueUse::Detach,
        }
    }

    /// The control ring, if it runs here.
    pub fn control_ring(&self) -> Option<(&Vring, RingConfig)> {
        let index = 2 * self.driver_pairs();
        let runs = self.accepted().contains(Features::CTRL_VQ) && self.runs(index);
        let ring = runs.then(|| &self.rings[index])?;
        Some((ring, ring.config(self.common())?))
    }

    /// What the worker of `pair` may do now. It must be paused.
    pub fn pair_config(&self, pair: usize) -> PairConfig {
        if pair >= self.driver_pairs() {
            return PairConfig { discard_rx: true, ..PairConfig::default() };
        }
        let (rx, tx) = (&self.rings[2 * pair], &self.rings[2 * pair + 1]);
        let queue = self.queue_use(pair);
        PairConfig {
            memory: self.device_memory(),
            format: self.format(),
            rx: rx.config(self.common()).filter(|_| queue == QueueUse::Attach),
            tx: tx.config(self.common()),
            discard_rx: queue == QueueUse::Detach,
            discard_tx: tx.state() == State::Discarding,
            ..PairConfig::default()
        }
    }

    pub fn update_link(&mut self, link: LinkState) {
        if self.config.set_link(link) && self.protocol.contains(VhostUserProtocolFeatures::CONFIG) {
            // A channel that is full has woken the front end already.
            self.channel.send(BackendReq::CONFIG_CHANGE_MSG, &[]);
        }
    }

    pub fn summary(&self) -> FrontEnd {
        let active =
            |pair: &usize| self.queue_use(*pair) == QueueUse::Attach && self.runs(2 * pair + 1);
        FrontEnd {
            pid: None,
            features: self.accepted().iter_names().map(|(name, _)| name.into()).collect(),
            active_pairs: (0..self.pairs()).filter(active).collect(),
            iotlb_mappings: self.device_memory().iotlb.map(|iotlb| iotlb.len()),
            postcopy: self.postcopy.pages_may_be_missing(),
        }
    }
}
