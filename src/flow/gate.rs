//! The stop/wake gate in front of the staging ring.
//!
//! It follows the rule of the kernel's `IFF_BACKPRESSURE`. Intake stops when it finds the ring
//! full. The consumer reports its count after each batch, and intake wakes once half the ring has
//! been consumed since the stop, or the ring is empty. Waiting for half keeps batches large.
//!
//! One thread is both producer and consumer, so the gate has no barrier. What races with a stop is
//! the guest adding buffers, and the second look for that is `Signals::request_kick`.

/// A ring without slots could never wake.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a staging ring needs at least one slot")]
pub struct ZeroSize;

/// Counts the frames in a ring and decides whether more may enter.
#[derive(Debug)]
pub struct Gate {
    size: usize,
    held: usize,
    /// While stopped, the frames consumed since the stop.
    stopped: Option<usize>,
}

impl Gate {
    pub fn new(size: usize) -> Result<Self, ZeroSize> {
        let mut gate = Self { size: 0, held: 0, stopped: None };
        gate.resize(size)?;
        Ok(gate)
    }

    /// How many frames may enter now. Finding the ring full stops the gate.
    pub fn admit(&mut self) -> usize {
        if self.held >= self.size {
            self.stopped.get_or_insert(0);
        }
        match self.stopped {
            Some(_) => 0,
            None => self.size - self.held,
        }
    }

    pub fn produced(&mut self, frames: usize) {
        self.held += frames;
    }

    /// The queue-wake logic, run once after each batch.
    pub fn consumed(&mut self, frames: usize) {
        self.held -= frames;
        if let Some(consumed) = &mut self.stopped {
            *consumed += frames;
            if *consumed >= self.size.div_ceil(2) || self.held == 0 {
                self.wake();
            }
        }
    }

    /// The ring was emptied without being consumed.
    pub fn purge(&mut self) {
        self.held = 0;
        self.wake();
    }

    /// Frames beyond a smaller size stay until they are consumed.
    pub fn resize(&mut self, size: usize) -> Result<(), ZeroSize> {
        if size == 0 {
            return Err(ZeroSize);
        }
        self.size = size;
        self.wake();
        Ok(())
    }

    /// Forgets a stop, as when the consumer restarts. `admit` stops again if the ring is full.
    pub fn wake(&mut self) {
        self.stopped = None;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn stopped(size: usize) -> Gate {
        let mut gate = Gate::new(size).unwrap();
        gate.produced(size);
        assert_eq!(gate.admit(), 0);
        gate
    }

    #[test]
    fn wakes_after_half_the_ring_is_consumed() {
        let mut gate = stopped(8);
        gate.consumed(3);
        assert_eq!(gate.admit(), 0);
        gate.consumed(1);
        assert_eq!(gate.admit(), 4);
    }

    #[test]
    fn purge_resize_and_restart_wake() {
        let mut gate = stopped(8);
        gate.purge();
        assert_eq!(gate.admit(), 8);

        let mut gate = stopped(8);
        gate.resize(9).unwrap();
        assert_eq!(gate.admit(), 1);

        let mut gate = stopped(8);
        gate.consumed(1);
        gate.wake();
        assert_eq!(gate.admit(), 1);
    }

    #[test]
    fn a_size_of_zero_is_refused() {
        assert_eq!(Gate::new(0).unwrap_err(), ZeroSize);
        let mut gate = Gate::new(4).unwrap();
        assert_eq!(gate.resize(0), Err(ZeroSize));
        assert_eq!(gate.admit(), 4);
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn never_stays_stopped_with_room(
            mut size in 1..70_usize,
            steps in prop::collection::vec((0..12_u8, 1..70_usize), 0..200),
        ) {
            let mut gate = Gate::new(size).unwrap();
            let mut held = 0;
            for (operation, count) in steps {
                match operation {
                    0..=4 => {
                        let count = count.min(gate.admit());
                        gate.produced(count);
                        held += count;
                    }
                    5..=8 => {
                        let count = (count / 4).min(held);
                        gate.consumed(count);
                        held -= count;
                    }
                    9 => {
                        gate.purge();
                        held = 0;
                    }
                    10 => {
                        size = count;
                        gate.resize(size).unwrap();
                    }
                    _ => gate.wake(),
                }
                let room = gate.admit();
                prop_assert!(room <= size.saturating_sub(held));
                prop_assert!(room > 0 || held > size / 2, "stopped at {held} of {size}");
            }
        }
    }
}
