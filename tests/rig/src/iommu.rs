//! A front end's IOMMU. It answers each IOTLB miss with one page, as QEMU does, unless a test has
//! unmapped that.

use std::io::Read;
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use crate::Memory;
use crate::protocol::{FrontEnd, Request};

const MISS: u64 = 1 << 8;
const UPDATE: u64 = 2 << 8;
const INVALIDATE: u64 = 3 << 8;

struct State {
    front_end: FrontEnd,
    memory: Arc<Memory>,
    /// The addresses that have fewer permissions than both, and those that they have.
    restricted: Vec<(Range<u64>, u64)>,
    /// The address and the access of each miss that could not be answered.
    unanswered: Vec<(u64, u64)>,
}

impl State {
    fn answer(&mut self, address: u64, access: u64) {
        let restriction = self.restricted.iter().find(|(range, _)| range.contains(&address));
        let allowed = restriction.map_or(Iommu::READ | Iommu::WRITE, |(_, allowed)| *allowed);
        if access & !allowed != 0 {
            self.unanswered.push((address, access));
        }
        if allowed == 0 {
            return;
        }
        let page = address - address % Memory::PAGE;
        let target = Memory::FRONT_END_BASE + self.memory.physical(page);
        self.front_end.try_set(Request::IotlbMsg, &[page, Memory::PAGE, target, UPDATE | allowed]);
    }
}

/// It lives as long as its connection.
pub struct Iommu {
    state: Arc<Mutex<State>>,
    channel: UnixStream,
}

impl Iommu {
    /// The permission to read.
    pub const READ: u64 = 1;
    /// The permission to write.
    pub const WRITE: u64 = 2;

    pub(crate) fn start(front_end: &FrontEnd, memory: Arc<Memory>) -> Self {
        let (channel, theirs) = UnixStream::pair().unwrap();
        front_end.set(Request::SetBackendReqFd, &[], &[theirs.as_fd()]);
        let (restricted, unanswered) = Default::default();
        let state = State { front_end: front_end.share(), memory, restricted, unanswered };
        let new = Self { state: Arc::new(Mutex::new(state)), channel };
        let (state, mut channel) = (new.state.clone(), new.channel.try_clone().unwrap());
        thread::spawn(move || {
            let (mut header, mut body) = ([[0; 4]; 3], [[0; 8]; 4]);
            while channel.read_exact(header.as_flattened_mut()).is_ok() {
                // The other request is for a change of the configuration, and has no body.
                if header.map(u32::from_ne_bytes) == [1, 1, 32] {
                    channel.read_exact(body.as_flattened_mut()).unwrap();
                    let [address, _, _, rest] = body.map(u64::from_ne_bytes);
                    assert_eq!(rest & !0xff, MISS);
                    state.lock().unwrap().answer(address, rest & 0xff);
                }
            }
        });
        new
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Returns once the backend has acknowledged it.
    #[track_caller]
    pub fn invalidate(&self, range: Range<u64>) {
        let body = [range.start, range.end - range.start, 0, INVALIDATE];
        assert!(self.state().front_end.try_set(Request::IotlbMsg, &body));
    }

    /// Leaves some pages only the `allowed` permissions, and invalidates them.
    #[track_caller]
    pub fn restrict(&self, range: Range<u64>, allowed: u64) {
        self.state().restricted.push((range.clone(), allowed));
        self.invalidate(range);
    }

    /// Maps all pages again, and answers the misses that have come for them.
    pub fn allow_all(&self) {
        self.allow_below(u64::MAX);
    }

    /// The same for the pages below `end`.
    pub fn allow_below(&self, end: u64) {
        let mut state = self.state();
        state.restricted.retain_mut(|(range, _)| {
            range.start = range.start.max(end);
            !range.is_empty()
        });
        for (address, access) in std::mem::take(&mut state.unanswered) {
            state.answer(address, access);
        }
    }

    /// The address and the access of each miss that waits.
    pub fn unanswered(&self) -> Vec<(u64, u64)> {
        self.state().unanswered.clone()
    }

    /// Maps a page unasked.
    #[track_caller]
    pub fn update(&self, address: u64, physical: u64) {
        let body = [address, Memory::PAGE, Memory::FRONT_END_BASE + physical, UPDATE | Self::READ];
        assert!(self.state().front_end.try_set(Request::IotlbMsg, &body));
    }
}

impl Drop for Iommu {
    fn drop(&mut self) {
        let _ = self.channel.shutdown(Shutdown::Both);
    }
}
