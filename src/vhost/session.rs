//! What one front end has set up. It is plain state: messages change it while the workers
//! concerned are paused, and the device then follows it.

use std::sync::Arc;

use vhost::vhost_user::VhostUserProtocolFeatures;

use super::commands::Choices;
use super::config_space::ConfigSpace;
use super::error::Violation;
use super::features::{Card, Features};
use super::memory::MemoryTable;
use super::vring::{Enablement, Vring};
use crate::ring::DirtyLog;
use crate::stats::FrontEnd;
use crate::tap::{LinkState, Offloads};
use crate::worker::{Plan, RingPlan};

pub struct Session {
    pub offered: Features,
    /// `None` until the front end has chosen.
    pub features: Option<Features>,
    pub protocol: VhostUserProtocolFeatures,
    pub memory: MemoryTable,
    pub log: Option<Arc<DirtyLog>>,
    pub mtu: Option<u16>,
    pub config: ConfigSpace,
    /// RX and TX of each pair in turn, and one more for the control ring.
    pub rings: Vec<Vring>,
    /// `None` unless the front end has passed on the control ring.
    pub choices: Option<Choices>,
}

impl Session {
    pub fn new(card: &Card, link: LinkState) -> Self {
        Self {
            offered: card.features(),
            features: None,
            protocol: VhostUserProtocolFeatures::empty(),
            memory: MemoryTable::default(),
            log: None,
            mtu: None,
            config: ConfigSpace::new(card.mac.unwrap_or_default(), card.pairs, link),
            rings: (0..=2 * card.pairs).map(|_| Vring::default()).collect(),
            choices: None,
        }
    }

    pub fn pairs(&self) -> usize {
        self.rings.len() / 2
    }

    pub fn accepted(&self) -> Features {
        self.features.unwrap_or_default()
    }

    pub fn ring(&mut self, index: impl Into<u32>) -> Result<&mut Vring, Violation> {
        let (ring, pairs) = (index.into(), self.pairs());
        self.rings.get_mut(ring as usize).ok_or(Violation::NoSuchRing { ring, pairs })
    }

    /// The pairs that the driver has. Its control ring comes after them.
    fn driver_pairs(&self) -> usize {
        let numbering = self.accepted() & (Features::CTRL_VQ | Features::MQ);
        if numbering == Features::CTRL_VQ { 1 } else { self.pairs() }
    }

    /// The driver's choices, if it has a control ring here.
    fn valid_choices(&self) -> Option<Choices> {
        self.choices.filter(|_| self.accepted().contains(Features::CTRL_VQ))
    }

    /// The features, without the offloads that the driver has turned off.
    fn in_use(&self) -> Features {
        self.accepted() - self.valid_choices().unwrap_or_default().suspended
    }

    pub fn offloads(&self) -> Offloads {
        self.in_use().offloads()
    }

    pub fn enable(&mut self, index: u32, enabled: bool) -> Result<(), Violation> {
        self.ring(index)?.enablement =
            if enabled { Enablement::Enabled } else { Enablement::Disabled };
        // No driver goes without its first TX ring, so that stands for the whole device.
        if matches!(self.rings[1].enablement, Enablement::Disabled | Enablement::Parked) {
            let rings = self.rings.iter_mut().map(|ring| &mut ring.enablement);
            rings
                .filter(|state| **state == Enablement::Disabled)
                .for_each(|state| *state = Enablement::Parked);
        }
        Ok(())
    }

    /// Without protocol features, a ring is enabled by being started.
    fn enablement(&self, ring: usize) -> Enablement {
        let implicit =
            self.features.is_some_and(|features| !features.contains(Features::PROTOCOL_FEATURES));
        match self.rings[ring].enablement {
            Enablement::Undecided if implicit && self.rings[ring].is_started() => {
                Enablement::Enabled
            }
            said => said,
        }
    }

    fn runs(&self, ring: usize) -> bool {
        self.rings[ring].is_started() && self.enablement(ring) == Enablement::Enabled
    }

    pub fn driver_runs(&self) -> bool {
        self.runs(0)
    }

    /// Whether the guest receives on a pair, or will as soon as its ring starts.
    pub fn receives_on(&self, pair: usize) -> bool {
        let chosen = self.valid_choices().map_or(usize::MAX, |choices| choices.pairs);
        pair < chosen.min(self.driver_pairs()) && self.enablement(2 * pair) == Enablement::Enabled
    }

    /// When rings start during a migration, the log comes after them. They must wait for it.
    fn ring_plan(&self, ring: usize) -> Option<RingPlan> {
        let features = self.accepted();
        let log =
            if features.contains(Features::LOG_ALL) { Some(self.log.as_ref()?) } else { None };
        self.rings[ring].plan(features.contains(Features::EVENT_IDX), log)
    }

    /// The control ring, if it runs here.
    pub fn control_ring(&self) -> Option<(&Vring, RingPlan)> {
        let ring = 2 * self.driver_pairs();
        let runs = self.accepted().contains(Features::CTRL_VQ) && self.runs(ring);
        Some((&self.rings[ring], runs.then(|| self.ring_plan(ring))??))
    }

    /// What the worker of `pair` may do now. It must be paused.
    pub fn plan(&self, pair: usize) -> Plan {
        if pair >= self.driver_pairs() {
            return Plan { discard_rx: true, ..Plan::default() };
        }
        let (rx, tx) = (2 * pair, 2 * pair + 1);
        let sends = matches!(self.enablement(tx), Enablement::Enabled | Enablement::Disabled);
        Plan {
            memory: self.memory.memory(),
            format: self.in_use().format(self.mtu),
            rx: self.ring_plan(rx).filter(|_| self.receives_on(pair)),
            tx: self.ring_plan(tx).filter(|_| sends),
            discard_rx: !self.receives_on(pair) && self.enablement(rx) != Enablement::Undecided,
            discard_tx: self.enablement(tx) == Enablement::Disabled,
            ..Plan::default()
        }
    }

    pub fn follow_link(&mut self, link: LinkState) {
        if self.config.follow(link) && self.protocol.contains(VhostUserProtocolFeatures::CONFIG) {
            self.config.announce_change();
        }
    }

    pub fn summary(&self) -> FrontEnd {
        let active = |pair: &usize| {
            self.receives_on(*pair) && self.runs(2 * pair) && self.runs(2 * pair + 1)
        };
        FrontEnd {
            features: self.accepted().iter_names().map(|(name, _)| name.into()).collect(),
            active_pairs: (0..self.pairs()).filter(active).collect(),
        }
    }
}
