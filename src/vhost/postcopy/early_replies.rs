//! Keeps QEMU from hanging in a post-copy migration with several pairs.
//!
//! QEMU has a vhost device for each pair. Each starts with SET_FEATURES, and then shares the
//! memory, and in post-copy awaits a reply to that. But only the first pair really sends
//! SET_MEM_TABLE (`vhost_user_write` in `hw/virtio/vhost-user.c`). So each further pair gets the
//! reply unasked: after its SET_FEATURES, and after each change of the memory.
//!
//! With `CONFIGURE_MEM_SLOTS` the same holds for ADD_MEM_REG in QEMU 10 and 11, but only for a pair's
//! first start. A QEMU that does send those requests, such as 7.2, gets no second replies.
//!
//! Only QEMU repeats POSTCOPY_ADVISE for each pair, so no other front end is concerned.

#[derive(Clone, Debug, Default)]
pub struct EarlyReplies {
    /// The pairs that have sent POSTCOPY_ADVISE, and the one that was last started.
    pairs: usize,
    started: usize,
    /// The reply to the last SET_MEM_TABLE, if that is how the memory comes.
    table: Option<Vec<u8>>,
    /// The last pair that has had its replies to ADD_MEM_REG.
    last_served: usize,
    /// The ADD_MEM_REG that may still come, although they have been answered.
    answered: usize,
}

impl EarlyReplies {
    pub fn add_pair(&mut self, most: usize) {
        self.pairs = most.min(self.pairs + 1);
    }

    /// Returns what must follow a SET_FEATURES, given the replies for all `regions`. It is the first
    /// pair's if no ring is started, and otherwise the next one's, even if the guest has no rings
    /// for that.
    pub fn after_features(&mut self, is_first_pair: bool, regions: Vec<Vec<u8>>) -> Vec<u8> {
        self.started = if is_first_pair { 0 } else { self.started.saturating_add(1) };
        if is_first_pair || self.started >= self.pairs {
            return Vec::new();
        }
        if let Some(table) = &self.table {
            return table.clone();
        }
        if self.started <= self.last_served {
            return Vec::new();
        }
        self.last_served = self.started;
        self.answered = regions.len();
        regions.concat()
    }

    /// Takes the `reply` to a SET_MEM_TABLE, and returns how many further pairs await it too.
    pub fn after_table(&mut self, reply: &[u8]) -> usize {
        self.table = Some(reply.into());
        self.started.min(self.pairs.saturating_sub(1))
    }

    /// Whether an ADD_MEM_REG has had its reply.
    pub fn take(&mut self) -> bool {
        let answered = self.answered > 0;
        self.answered = self.answered.saturating_sub(1);
        answered
    }

    /// A ring is being set up, so no further such request will come.
    pub fn forget(&mut self) {
        self.answered = 0;
    }
}
