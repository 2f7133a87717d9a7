//! The words with which the device and the driver wake each other, and the barriers around them
//! (virtio 1.2, 2.7.7 and 2.7.10).
//!
//! Both decisions are the store-buffering pattern: each side writes its own word, issues a full
//! barrier, and reads the other's. At least one of the two then sees the other's write. The code is
//! generic over the word so that the tests can run it under loom.

use std::sync::atomic::{self, AtomicU16, Ordering};

/// `VIRTQ_AVAIL_F_NO_INTERRUPT` and `VIRTQ_USED_F_NO_NOTIFY`.
const SUPPRESS: u16 = 1;

/// A 16-bit word shared with the driver.
pub trait Word {
    fn load(&self, order: Ordering) -> u16;
    fn store(&self, value: u16, order: Ordering);
    fn full_barrier();
}

impl Word for &AtomicU16 {
    fn load(&self, order: Ordering) -> u16 {
        AtomicU16::load(self, order)
    }

    fn store(&self, value: u16, order: Ordering) {
        AtomicU16::store(self, value, order);
    }

    fn full_barrier() {
        atomic::fence(Ordering::SeqCst);
    }
}

/// The three control words of the available ring or of the used ring.
#[derive(Clone)]
pub struct Words<W> {
    pub flags: W,
    pub index: W,
    /// The index in the other ring after which this side wants to be notified.
    pub event: W,
}

#[derive(Clone)]
pub struct Notifications<W> {
    pub avail: Words<W>,
    pub used: Words<W>,
    pub event_idx: bool,
}

impl<W: Word> Notifications<W> {
    /// Pairs with the driver's write barrier between filling its ring and moving the index.
    pub fn avail_index(&self) -> u16 {
        self.avail.index.load(Ordering::Acquire)
    }

    /// Asks for a kick once `count` buffers follow index `seen`, and then checks the index again.
    /// Returns true if they are there already; the kick may then never come.
    pub fn request_kick(&self, seen: u16, count: u16) -> bool {
        if self.event_idx {
            self.used.event.store(seen.wrapping_add(count - 1), Ordering::Relaxed);
        }
        self.used.flags.store(0, Ordering::Relaxed);
        // Pairs with the driver's barrier between moving its index and reading these words.
        W::full_barrier();
        self.avail_index().wrapping_sub(seen) >= count
    }

    /// With `EVENT_IDX` there is nothing to do: the event index is left behind.
    pub fn suppress_kicks(&self) {
        if !self.event_idx {
            self.used.flags.store(SUPPRESS, Ordering::Relaxed);
        }
    }

    /// Moves the used index from `old` to `new`, and returns whether to interrupt the driver.
    pub fn publish(&self, old: u16, new: u16) -> bool {
        // Pairs with the driver's read barrier between the index and the entries.
        self.used.index.store(new, Ordering::Release);
        // Pairs with the driver's barrier between enabling interrupts and reading the index.
        W::full_barrier();
        if self.event_idx {
            crossed(self.avail.event.load(Ordering::Relaxed), old, new)
        } else {
            self.avail.flags.load(Ordering::Relaxed) & SUPPRESS == 0
        }
    }

    /// Whether the driver waits for the entry after `published`, and so has seen all before it.
    /// The buffers that it posted before it began to wait are then visible.
    pub fn caught_up(&self, published: u16) -> bool {
        self.event_idx && self.avail.event.load(Ordering::Acquire) == published
    }
}

/// Whether `event` is in `old..new`, modulo 2^16: the specification's `virtq_need_event`.
fn crossed(event: u16, old: u16, new: u16) -> bool {
    event.wrapping_sub(old) < new.wrapping_sub(old)
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;
    use loom::sync::atomic::{AtomicU16, fence};

    use super::*;

    /// A word under loom. `FENCE` is whether the device's barrier is there.
    #[derive(Clone)]
    struct Modelled<const FENCE: bool>(Arc<AtomicU16>);

    impl<const FENCE: bool> Word for Modelled<FENCE> {
        fn load(&self, order: Ordering) -> u16 {
            self.0.load(order)
        }

        fn store(&self, value: u16, order: Ordering) {
            self.0.store(value, order);
        }

        fn full_barrier() {
            if FENCE {
                fence(Ordering::SeqCst);
            }
        }
    }

    /// A ring at index 0 on which both sides have suppressed notifications.
    fn suppressed<const FENCE: bool>(event_idx: bool) -> Notifications<Modelled<FENCE>> {
        let word = |value| Modelled(Arc::new(AtomicU16::new(value)));
        let words = || Words { flags: word(SUPPRESS), index: word(0), event: word(u16::MAX) };
        Notifications { avail: words(), used: words(), event_idx }
    }

    /// The device asks for a kick and goes to sleep while the guest posts two buffers, one by one.
    fn sleep_against_a_refill<const FENCE: bool>(event_idx: bool, count: u16) {
        loom::model(move || {
            let device = suppressed::<FENCE>(event_idx);
            let guest = device.clone();
            let guest = loom::thread::spawn(move || {
                let kicks = (0..2).filter(|old| {
                    guest.avail.index.store(old + 1, Ordering::Release);
                    fence(Ordering::SeqCst);
                    match event_idx {
                        true => crossed(guest.used.event.load(Ordering::Relaxed), *old, old + 1),
                        false => guest.used.flags.load(Ordering::Relaxed) & SUPPRESS == 0,
                    }
                });
                kicks.count() > 0
            });

            let found = device.request_kick(0, count);
            assert!(guest.join().unwrap() || found, "lost wake-up");
        });
    }

    /// The device publishes a frame while the guest enables interrupts and goes to sleep.
    fn publish_against_sleep<const FENCE: bool>(event_idx: bool) {
        loom::model(move || {
            let device = suppressed::<FENCE>(event_idx);
            let guest = device.clone();
            let guest = loom::thread::spawn(move || {
                if event_idx { &guest.avail.event } else { &guest.avail.flags }
                    .store(0, Ordering::Relaxed);
                fence(Ordering::SeqCst);
                guest.used.index.load(Ordering::Acquire) == 1
            });
            let interrupted = device.publish(0, 1);
            assert!(guest.join().unwrap() || interrupted, "lost wake-up");
        });
    }

    #[test]
    fn no_wake_up_is_lost() {
        for event_idx in [true, false] {
            sleep_against_a_refill::<true>(event_idx, 1);
            sleep_against_a_refill::<true>(event_idx, 2);
            publish_against_sleep::<true>(event_idx);
        }
    }

    #[test]
    #[should_panic(expected = "lost wake-up")]
    fn a_kick_is_lost_without_the_fence() {
        sleep_against_a_refill::<false>(true, 1);
    }

    #[test]
    #[should_panic(expected = "lost wake-up")]
    fn an_interrupt_is_lost_without_the_fence() {
        publish_against_sleep::<false>(true);
    }

    #[test]
    fn events_are_found_across_the_wrap() {
        assert!(crossed(u16::MAX, u16::MAX - 1, 2) && crossed(1, u16::MAX, 2));
        assert!(!crossed(2, u16::MAX, 2) && !crossed(u16::MAX - 1, u16::MAX, 2));
    }
}
