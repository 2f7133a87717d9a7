//! The rings of a connection. [`state`] has the life cycle of one, and [`vring`] its parts. This
//! file has the rules that concern several at once: whether a disabled ring is one of a paused
//! device, and when it no longer is.
//!
//! The session calls it for each message, while the workers concerned are paused. Quoted names are
//! sections of the vhost-user specification.

mod persist;
mod state;
mod vring;

use std::ops::Index;

use state::Event;
pub use state::State;
pub use vring::{Common, Part, Vring};

use super::error::ProtocolError;

/// The RX and the TX ring of the first pair. No driver goes without them (virtio 1.2, 5.1.2), so
/// they stand for the whole device.
pub const FIRST_PAIR: std::ops::Range<usize> = 0..2;

/// RX and TX of each pair in turn, and one more for the control ring.
pub struct Rings {
    rings: Vec<Vring>,
    /// Where the first ring last ran. A driver whose first ring is elsewhere is a new one.
    driver: Option<[u64; 3]>,
}

impl Rings {
    pub fn new(pairs: u16) -> Self {
        (0..=2 * pairs).map(|_| Vring::default()).collect()
    }

    pub fn pairs(&self) -> usize {
        self.rings.len() / 2
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Vring> {
        self.rings.iter()
    }

    /// Whether the front end has started none, or has stopped all again.
    pub fn are_stopped(&self) -> bool {
        self.rings.iter().all(|ring| ring.kick().is_none())
    }

    pub fn have_run(&self) -> bool {
        self.driver.is_some()
    }

    /// Applies a message about one ring.
    pub fn change<T>(
        &mut self,
        index: u32,
        common: Common<'_>,
        change: impl FnOnce(&mut Vring) -> Result<T, ProtocolError>,
    ) -> Result<T, ProtocolError> {
        let pairs = self.pairs();
        let ring = self.rings.get_mut(index as usize);
        let ring = ring.ok_or(ProtocolError::NoSuchRing { ring: index, pairs })?;
        let result = change(ring)?;
        ring.advance(common)?;
        self.note_new_driver();
        Ok(result)
    }

    /// SET_VRING_ENABLE. From the moment that the first pair is not enabled, the device is pausing.
    pub fn enable(
        &mut self,
        index: u32,
        on: bool,
        common: Common<'_>,
    ) -> Result<(), ProtocolError> {
        self.change(index, common, |ring| {
            ring.unchecked |= on && !ring.state().is_enabled();
            if on {
                ring.enable()
            } else {
                ring.apply(Event::Disable)
            }
            Ok(())
        })?;
        if !on && !self.rings[FIRST_PAIR].iter().all(|ring| ring.state().is_enabled()) {
            // The first pair takes with it the rings that were disabled before it.
            let index = index as usize;
            let reach =
                if FIRST_PAIR.contains(&index) { 0..self.rings.len() } else { index..index + 1 };
            let disabled = self.rings[reach].iter_mut().filter(|ring| ring.state().is_disabled());
            disabled.for_each(|ring| ring.apply(Event::Suspend));
        }
        Ok(())
    }

    /// RESET_OWNER, for which the specification suggests disabling all rings.
    pub fn reset(&mut self) {
        self.rings.iter_mut().for_each(|ring| ring.apply(Event::Suspend));
    }

    /// SET_FEATURES. That may be a new driver's, so no stopped ring resumes where it was.
    pub fn features_changed(&mut self, common: Common<'_>) -> Result<(), ProtocolError> {
        for ring in &mut self.rings {
            if common.enables_all_rings() {
                // One that was disabled is of the last driver, which could enable rings.
                if ring.started.is_some() && !ring.state().is_enabled() {
                    ring.stop();
                }
                ring.enable();
            }
            ring.forget_stopped_layout();
        }
        self.advance(common)
    }

    /// A ring that failed for want of memory may work now.
    pub fn memory_changed(&mut self, common: Common<'_>) -> Result<(), ProtocolError> {
        self.rings.iter().for_each(Vring::clear_fault);
        self.advance(common)
    }

    /// Starts and stops the rings after a change to what they have in common.
    pub fn advance(&mut self, common: Common<'_>) -> Result<(), ProtocolError> {
        self.rings.iter_mut().try_for_each(|ring| ring.advance(common))?;
        self.note_new_driver();
        Ok(())
    }

    /// The pairs of the last driver that a new one has not enabled yet get no more frames.
    fn note_new_driver(&mut self) {
        let first = &self.rings[0];
        if let Some(location) = first.location().filter(|_| first.state() == State::Running)
            && self.driver.replace(location).is_some_and(|last| last != location)
        {
            self.disable_suspended_receivers();
        }
    }

    /// Whether the device runs, and a ring of a pair is as in a pause all the same.
    pub fn is_partly_suspended(&self) -> bool {
        let mut receivers = self.rings[..2 * self.pairs()].iter().step_by(2);
        receivers.any(|ring| ring.state() == State::Suspended)
            && self.rings.iter().any(|ring| ring.state() == State::Running)
    }

    /// Ends the wait of the frames for suspended rings. TX rings stay as they are, untouched.
    pub fn disable_suspended_receivers(&mut self) {
        let receivers = self.rings.iter_mut().step_by(2);
        let suspended = receivers.filter(|ring| ring.state() == State::Suspended);
        suspended.for_each(|ring| ring.apply(Event::Disable));
    }

    /// The enabled rings that the front end has worked on since the last call and left incomplete,
    /// with what they lack.
    pub fn take_incomplete(&mut self, common: Common<'_>) -> Vec<(usize, Vec<Part>)> {
        let incomplete = |(index, ring): (usize, &mut Vring)| {
            // QEMU enables its rings when it connects, long before the guest has a driver.
            let awaits_driver = common.features.is_none() && ring.is_blank();
            (std::mem::take(&mut ring.unchecked) && ring.state() == State::Waiting)
                .then(|| (index, ring.missing(common)))
                .filter(|_| !awaits_driver)
        };
        self.rings.iter_mut().enumerate().filter_map(incomplete).collect()
    }
}

impl FromIterator<Vring> for Rings {
    fn from_iter<I: IntoIterator<Item = Vring>>(rings: I) -> Self {
        let rings = Vec::from_iter(rings);
        Self { driver: rings.first().and_then(Vring::location), rings }
    }
}

impl Index<usize> for Rings {
    type Output = Vring;

    fn index(&self, ring: usize) -> &Vring {
        &self.rings[ring]
    }
}
