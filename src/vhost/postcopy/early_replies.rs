//! Keeps QEMU from hanging in a post-copy migration with several pairs.
//!
//! QEMU has a vhost device for each pair, and starts each with SET_FEATURES and then an ADD_MEM_REG
//! for each region, whose reply it awaits in post-copy. QEMU 10 and 11 send those only for the first
//! pair, and still await the replies for all (`send_add_regions` in `hw/virtio/vhost-user.c`). So
//! for each further pair the replies follow its SET_FEATURES, and a QEMU that does send the
//! requests, such as 7.2, gets no second ones.
//!
//! Only QEMU repeats POSTCOPY_ADVISE for each pair, so no other front end is concerned.

#[derive(Clone, Copy, Debug, Default)]
pub struct EarlyReplies {
    /// The pairs that have sent POSTCOPY_ADVISE, the one that is being started, and the last that has
    /// had its replies.
    pairs: usize,
    starting: usize,
    last_served: usize,
    /// The requests that may still come, although they have been answered.
    answered: usize,
}

impl EarlyReplies {
    pub fn with_another_pair(self) -> Self {
        Self { pairs: self.pairs.saturating_add(1), ..self }
    }

    /// Whether a SET_FEATURES is the first of a further pair. It is the first pair's if no ring is
    /// started, and otherwise the next one's, even if the guest has no rings for that.
    pub fn are_due(&mut self, is_first_pair: bool, regions: usize) -> bool {
        self.starting = if is_first_pair { 0 } else { self.starting.saturating_add(1) };
        let due = self.starting < self.pairs && self.starting > self.last_served;
        if due {
            (self.last_served, self.answered) = (self.starting, regions);
        }
        due
    }

    /// Whether an ADD_MEM_REG has had its reply.
    pub fn take(&mut self) -> bool {
        self.answered.checked_sub(1).map(|rest| self.answered = rest).is_some()
    }

    /// A ring is being set up, so no further such request will come.
    pub fn forget(&mut self) {
        self.answered = 0;
    }
}
