//! The front end's side of a post-copy migration, in which a test says when each page comes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::protocol::Request::{self, *};
use crate::{Guest, Memory, sys, wait_for};

/// A page that is missing must not be touched by the guest's driver.
pub struct Postcopy {
    memory: Arc<Memory>,
    userfault: File,
    /// For the start of each region, the backend's address.
    bases: BTreeMap<u64, u64>,
    /// What is still at the source, by the guest's own address.
    missing: BTreeMap<u64, Vec<u8>>,
}

impl Postcopy {
    /// Announces a migration to a guest that has been stopped, and takes away the pages of `ranges`.
    pub fn advise(guest: &Guest, ranges: &[Range<u64>]) -> Self {
        guest.front_end.send(PostcopyAdvise, &[], &[]);
        let (len, userfault) = guest.front_end.socket.recv_with_fd(&mut [0; 20]).unwrap();
        assert_eq!(len, 12);
        let memory = guest.memory.clone();
        // A page that nothing has touched yet would count as missing too.
        memory.snapshot();
        let pages = ranges
            .iter()
            .flat_map(|range| range.start / Memory::PAGE..range.end.div_ceil(Memory::PAGE));
        let take = |page: u64| {
            let (address, mut bytes) = (memory.physical(page * Memory::PAGE), vec![0; 4096]);
            memory.file.read_exact_at(&mut bytes, address).unwrap();
            let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            fallocate(&memory.file, hole, address.cast_signed(), 4096).unwrap();
            (address, bytes)
        };
        let missing = pages.map(take).collect();
        Self { memory, userfault: userfault.unwrap(), bases: BTreeMap::new(), missing }
    }

    /// Turns to post-copy, shares the memory as two regions that meet at `cut`, and resumes the rings.
    pub fn listen(&mut self, guest: &Guest, cut: u64, by: Request) {
        let (front_end, file) = (&guest.front_end, self.memory.file.as_fd());
        front_end.set(PostcopyListen, &[], &[]);
        let regions = [0..cut, cut..self.memory.size()].map(|Range { start, end }| {
            [start, end - start, Memory::FRONT_END_BASE + start, start]
        });
        let mut replies = Vec::new();
        if let SetMemTable = by {
            front_end.send(by, &[&[2], regions.as_flattened()].concat(), &[file; 2]);
            replies.extend(front_end.reply_body(by).split_off(8));
        } else {
            front_end.set(RemMemReg, &[0, 0, self.memory.size(), Memory::FRONT_END_BASE, 0], &[]);
            for region in regions {
                front_end.send(by, &[&[0], &region[..]].concat(), &[file]);
                replies.extend(front_end.reply_body(by).split_off(8));
            }
        }
        let words = Vec::from_iter(replies.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        self.bases = words.chunks(4).map(|region| (region[0], region[2])).collect();
        front_end.send(by, &[0], &[]);
        (0..2 * guest.driver.pairs).for_each(|ring| guest.send_part(SetVringKick, ring));
    }

    /// Waits until the backend faults, and returns the guest's own address of that page.
    #[track_caller]
    pub fn next_fault(&self) -> u64 {
        wait_for("the backend faults", || self.fault())
    }

    fn fault(&self) -> Option<u64> {
        let mut message = [[0; 8]; 4];
        (&self.userfault).read_exact(message.as_flattened_mut()).ok()?;
        let address = u64::from_ne_bytes(message[2]);
        let below = self.bases.iter().filter(|(_, base)| **base <= address);
        let (start, base) = below.max_by_key(|(_, base)| **base).unwrap();
        Some(start + address - base)
    }

    /// Brings one page.
    #[track_caller]
    pub fn supply(&mut self, page: u64) {
        self.bring(page);
        let (start, base) = self.bases.range(..=page).next_back().unwrap();
        sys::wake_faults(&self.userfault, base + page - start, Memory::PAGE);
    }

    /// Brings one page as the migration would by itself, unasked and without a wake-up.
    #[track_caller]
    pub fn bring(&mut self, page: u64) {
        assert!(!self.has_contents(page), "the backend has filled the missing page at {page:#x}");
        self.memory.file.write_all_at(&self.missing.remove(&page).unwrap(), page).unwrap();
    }

    /// The same for all that are missing.
    #[track_caller]
    pub fn bring_all(&mut self) {
        Vec::from_iter(self.missing.keys().copied()).into_iter().for_each(|page| self.bring(page));
    }

    /// Brings each page that the backend faults on, until it is `done`.
    #[track_caller]
    pub fn serve_until(&mut self, mut done: impl FnMut() -> bool) {
        while let Some(page) =
            wait_for("it is done", || self.fault().map(Some).or(done().then_some(None)))
        {
            self.supply(page);
        }
    }

    fn has_contents(&self, page: u64) -> bool {
        lseek(&self.memory.file, page.cast_signed(), Whence::SeekData) == Ok(page.cast_signed())
    }

    /// Whether each page that has not been brought is still a hole in the guest's memory.
    pub fn missing_pages_are_untouched(&self) -> bool {
        !self.missing.keys().any(|page| self.has_contents(*page))
    }

    /// Brings all other pages, and ends the migration.
    #[track_caller]
    pub fn end(mut self, guest: &Guest) {
        Vec::from_iter(self.missing.keys().copied()).into_iter().for_each(|page| self.supply(page));
        assert_eq!(guest.front_end.get(PostcopyEnd, &[]), 0);
    }
}
