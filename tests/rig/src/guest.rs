//! A software front end with its virtio-net driver: much faster than a VM, and free to misbehave.

use std::cell::Cell;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::eventfd::EventFd;

use crate::backend::GuestCounts;
use crate::features::{ACCESS_PLATFORM, EVENT_IDX, IN_ORDER, MQ, PROTOCOL_FEATURES};
use crate::frame::{self, Checker};
use crate::protocol::{FrontEnd, Request, state};
use crate::relay::Relay;
use crate::{Backend, Control, Driver, Halt, Iommu, Memory, Queue, Rx, Tx, Vmm, Wire, wait_for};

/// When it is dropped, it disconnects and reports what it saw to its backend's final check.
#[allow(missing_docs)]
pub struct Guest {
    pub front_end: FrontEnd,
    pub memory: Arc<Memory>,
    pub driver: Driver,
    pub rx: Vec<Rx>,
    pub tx: Vec<Tx>,
    /// With some VMMs, the control ring, and the end on which the backend's requests come.
    pub control: Option<Control>,
    pub requests: Option<UnixStream>,
    /// With `ACCESS_PLATFORM`.
    iommu: Option<Iommu>,
    vmm: Vmm,
    /// What it has last sent with SET_FEATURES, on this connection.
    features_sent: Cell<Option<u64>>,
    /// The features that were offered to a VMM that asks before it negotiates, and never again.
    first_offer: Option<u64>,
    /// The rings between those in use and the control ring.
    idle_rings: Vec<Queue>,
    relay: Option<Relay>,
    counts: Option<Arc<GuestCounts>>,
}

impl Guest {
    /// Connects with the default driver.
    pub fn connect(backend: &Backend) -> Self {
        Self::with(backend, Driver::default())
    }

    /// Connects, and starts and enables all pairs.
    pub fn with(backend: &Backend, driver: Driver) -> Self {
        backend.counts.kept.store(true, Relaxed);
        let mut guest = Self::as_vmm(backend.vmm, FrontEnd::connect(&backend.socket), driver);
        guest.counts = Some(backend.counts.clone());
        guest
    }

    /// Like `with`, for a connection to any backend.
    pub fn over(front_end: FrontEnd, driver: Driver) -> Self {
        Self::as_vmm(Vmm::Qemu, front_end, driver)
    }

    /// The same as another VMM.
    pub fn as_vmm(vmm: Vmm, front_end: FrontEnd, driver: Driver) -> Self {
        let mut guest = Self {
            front_end,
            memory: Arc::new(
                Memory::new(16 << 30).behind_iommu(driver.features & ACCESS_PLATFORM != 0),
            ),
            driver,
            rx: Vec::new(),
            tx: Vec::new(),
            control: None,
            requests: None,
            iommu: None,
            vmm,
            features_sent: Cell::default(),
            first_offer: None,
            idle_rings: Vec::new(),
            relay: None,
            counts: None,
        };
        guest.greet(false);
        guest.load_driver();
        guest
    }

    fn greet(&mut self, returned: bool) {
        let negotiates = self.driver.features & PROTOCOL_FEATURES != 0;
        for &request in self.vmm.greeting(returned) {
            match request {
                Request::GetFeatures => {
                    self.first_offer =
                        Some(self.front_end.get_asking(request, self.vmm == Vmm::Alioth));
                }
                Request::SetOwner => self.front_end.set(request, &[], &[]),
                _ if !negotiates => {}
                Request::SetProtocolFeatures => {
                    self.front_end.negotiate(self.driver.protocol & self.vmm.protocol_features());
                    self.front_end.acknowledged &= self.vmm != Vmm::Crosvm;
                }
                Request::SetVringEnable if self.driver.protocol != u64::MAX => {}
                Request::SetVringEnable => self.enable(self.driver.pairs),
                Request::GetQueueNum => {
                    let rings = 2 * self.driver.pairs + usize::from(self.vmm.passes_control_ring());
                    assert!(self.front_end.get(request, &[]) >= rings as u64, "too few rings");
                }
                Request::SetBackendReqFd => {
                    let (ours, theirs) = UnixStream::pair().unwrap();
                    self.front_end.set(request, &[], &[theirs.as_fd()]);
                    self.requests = Some(ours);
                }
                Request::SetVringErr => {
                    for ring in 0..self.front_end.get(Request::GetQueueNum, &[]) {
                        self.front_end.set(request, &[ring], &[EventFd::new().unwrap().as_fd()]);
                    }
                }
                Request::AddMemReg => {
                    let region = [0, 0, self.memory.size(), Memory::FRONT_END_BASE, 0];
                    self.front_end.set(request, &region, &[self.memory.file.as_fd()]);
                }
                _ => drop(self.front_end.config::<17>(0)),
            }
        }
        if self.driver.features & ACCESS_PLATFORM != 0 {
            self.iommu = Some(Iommu::start(&self.front_end, self.memory.clone()));
        }
    }

    /// The IOMMU of a driver with `ACCESS_PLATFORM`.
    pub fn iommu(&self) -> &Iommu {
        self.iommu.as_ref().expect("ACCESS_PLATFORM")
    }

    fn load_driver(&mut self) {
        self.make_rings();
        self.activate(false);
        if self.driver.features & PROTOCOL_FEATURES != 0 {
            self.enable(self.driver.pairs);
        }
    }

    fn make_rings(&mut self) {
        if self.vmm != Vmm::Qemu {
            let ask = || self.front_end.get(Request::GetFeatures, &[]);
            let offered = self.first_offer.unwrap_or_else(ask);
            self.driver.features = self.vmm.features(self.driver.features, offered);
        }
        let (memory, driver) = (&self.memory, &self.driver);
        self.rx = (0..driver.pairs).map(|_| Rx::new(memory.clone(), driver)).collect();
        self.tx = (0..driver.pairs).map(|_| Tx::new(memory.clone(), driver)).collect();
        self.rx.iter_mut().filter(|_| driver.prefilled).for_each(Rx::refill);
        if self.vmm.passes_control_ring() {
            // Linux reads the number of pairs, and the MTU after it.
            let mut pairs = 1;
            if driver.features & MQ != 0 {
                let [count @ .., _, _] = self.front_end.config::<4>(8);
                pairs = usize::from(u16::from_le_bytes(count));
            }
            let event_idx = driver.features & EVENT_IDX != 0;
            let idle =
                (2 * driver.pairs..2 * pairs).map(|_| Queue::new(memory.clone(), 8, event_idx));
            self.idle_rings = idle.collect();
            self.control =
                Some(Control::new(memory.clone(), event_idx, !self.vmm.interrupts_for_commands()));
        }
        self.relay =
            (self.vmm == Vmm::Libkrun).then(|| Relay::start(self.queues().map(|ring| ring.1)));
    }

    fn queues(&self) -> impl Iterator<Item = (usize, &Queue)> {
        let used = self.rx.iter().zip(&self.tx).flat_map(|(rx, tx)| [&rx.queue, &tx.queue]);
        used.chain(&self.idle_rings)
            .chain(self.control.iter().map(|control| &control.queue))
            .enumerate()
    }

    /// Sends the memory table, as regions that meet at the given addresses.
    pub fn share_memory(&self, cuts: &[u64]) {
        let bounds = [&[0], cuts, &[self.memory.size()]].concat();
        let mut body = vec![bounds.len() as u64 - 1];
        for bound in bounds.windows(2) {
            body.extend([
                bound[0],
                bound[1] - bound[0],
                Memory::FRONT_END_BASE + bound[0],
                bound[0],
            ]);
        }
        self.front_end.set(
            Request::SetMemTable,
            &body,
            &vec![self.memory.file.as_fd(); bounds.len() - 1],
        );
    }

    /// Sends the rings' addresses, with or without the flag that has the used rings logged.
    pub fn send_addresses(&self, logged: bool) {
        self.queues().for_each(|(ring, queue)| self.send_address(ring, queue, logged));
    }

    fn send_address(&self, ring: usize, queue: &Queue, logged: bool) {
        let base = if self.iommu.is_some() { 0 } else { Memory::FRONT_END_BASE };
        let [table, used, avail] =
            [queue.table, queue.used, queue.avail].map(|address| base + address);
        let body = [state(ring, logged.into()), table, used, avail, queue.used];
        self.front_end.set(Request::SetVringAddr, &body, &[]);
    }

    /// Starts all rings as they are.
    pub fn start(&self) {
        self.activate(true);
    }

    fn activate(&self, again: bool) {
        let (once, groups) = self.vmm.activation();
        for &request in once {
            match request {
                Request::SetFeatures => {
                    let features = self.driver.features;
                    let changed = self.features_sent.replace(Some(features)) != Some(features);
                    if changed || self.vmm.repeats_features() {
                        self.front_end.set(request, &[features], &[]);
                    }
                }
                Request::SetMemTable => self.share_memory(&[]),
                _ => self.front_end.set(request, &[], &[]),
            }
        }
        for group in groups {
            for (ring, queue) in self.queues() {
                group.iter().for_each(|request| self.set_up(*request, ring, queue, again));
            }
        }
        self.front_end.sync();
    }

    /// Sends one of the messages that start a ring.
    pub fn send_part(&self, request: Request, ring: usize) {
        self.set_up(request, ring, self.queues().nth(ring).unwrap().1, true);
    }

    fn set_up(&self, request: Request, ring: usize, queue: &Queue, again: bool) {
        let value = |value: u16| self.front_end.set(request, &[state(ring, value.into())], &[]);
        let descriptor = |fd| self.front_end.set(request, &[ring as u64], &[fd]);
        match request {
            Request::SetVringNum => value(queue.size),
            Request::SetVringBase => {
                value(self.vmm.base(queue, again && self.driver.features & IN_ORDER != 0))
            }
            Request::SetVringAddr => self.send_address(ring, queue, false),
            Request::SetVringErr => descriptor(queue.error.as_fd()),
            Request::SetVringKick => descriptor(queue.kick.as_fd()),
            Request::SetVringCall
                if self.control.as_ref().is_some_and(|control| {
                    control.polls && std::ptr::eq(queue, &control.queue)
                }) => {}
            Request::SetVringCall => {
                descriptor(self.relay.as_ref().map_or(queue.call.as_fd(), AsFd::as_fd))
            }
            _ => value(1),
        }
    }

    /// Halts all rings, as its VMM does for a reset.
    #[track_caller]
    pub fn stop(&self) {
        self.halt(self.vmm.reset());
    }

    /// Halts all rings, as its VMM does when the VM is paused.
    #[track_caller]
    pub fn pause(&self) {
        self.halt(self.vmm.pause().expect("a VMM that can pause"));
    }

    /// Ends a pause.
    pub fn resume(&self) {
        if self.vmm.pause() != Some(Halt::Disable) {
            return self.start();
        }
        self.queues().for_each(|(ring, _)| self.send_part(Request::SetVringEnable, ring));
        self.front_end.sync();
    }

    #[track_caller]
    fn halt(&self, how: Halt) {
        self.queues().for_each(|(ring, _)| self.halt_ring(ring, how));
        self.front_end.sync();
    }

    /// Halts one ring. At a stop, the backend must hand back each buffer that it has not used.
    #[track_caller]
    pub fn halt_ring(&self, ring: usize, how: Halt) {
        if how != Halt::Stop {
            self.front_end.set(Request::SetVringEnable, &[state(ring, 0)], &[]);
        }
        if how != Halt::Disable {
            let base = self.front_end.get(Request::GetVringBase, &[state(ring, 0)]);
            let used = self.queues().nth(ring).unwrap().1.used_index();
            assert_eq!(base, state(ring, used.into()), "the base of ring {ring}");
        }
    }

    /// Has the driver use the first `pairs` pairs. Cloud Hypervisor tells the backend nothing.
    pub fn enable(&mut self, pairs: usize) {
        if let Some(control) = &mut self.control {
            assert!(self.driver.features & MQ == 0 || control.set_pairs(pairs));
        } else if self.vmm == Vmm::Qemu {
            for ring in 0..2 * self.driver.pairs {
                let body = state(ring, (ring / 2 < pairs).into());
                self.front_end.set(Request::SetVringEnable, &[body], &[]);
            }
            self.front_end.sync();
        }
    }

    /// Resets the device and loads another driver, on the same connection.
    pub fn reset(&mut self, driver: Driver) {
        self.stop();
        self.load(driver);
    }

    /// Loads another driver into a device that has been stopped.
    pub fn load(&mut self, driver: Driver) {
        self.settle();
        self.driver = driver;
        self.load_driver();
    }

    /// Like `load`, and leaves it to the caller to tell the backend.
    pub fn load_silently(&mut self, driver: Driver) {
        self.settle();
        self.driver = driver;
        self.make_rings();
    }

    /// Goes on with the same rings on a new connection, as QEMU does when a backend has restarted.
    pub fn reconnect(&mut self, front_end: FrontEnd) {
        self.front_end = front_end;
        self.features_sent.set(None);
        self.greet(true);
        self.start();
        self.enable(self.driver.pairs);
    }

    /// Ends the connection, and waits until the backend has let go of the rings.
    pub fn disconnect(&self) {
        // The backend may have closed it first.
        let _ = self.front_end.socket.shutdown(Shutdown::Write);
        self.front_end.expect_close();
    }

    /// The next frame, on whichever pair it comes. The kernel's hash of a flow, and so its pair,
    /// differs from one boot to the next.
    #[track_caller]
    pub fn receive(&mut self) -> Vec<u8> {
        if let [only] = &mut self.rx[..] {
            return only.receive().frame().into();
        }
        let take = |rx: &mut Rx| Some(rx.try_receive()?.frame().into());
        wait_for("a frame comes", || self.rx.iter_mut().find_map(take))
    }

    /// Checks that a frame of `len` bytes reaches the guest intact, and leaves by its first pair.
    #[track_caller]
    pub fn exchange(&mut self, wire: &Wire, len: usize) {
        let frame = frame::build(1, len as u64, len);
        wire.send(&frame);
        assert!(self.receive() == frame, "{len} bytes to the guest");
        self.tx[0].send(&frame);
        assert!(wire.receive() == frame, "{len} bytes from the guest");
    }

    /// Takes what has arrived on all pairs, and returns how many frames that was.
    pub fn collect(&mut self, checker: &mut Checker) -> u64 {
        let before = checker.frames;
        for rx in &mut self.rx {
            while let Some(received) = rx.try_receive() {
                checker.check(received.frame());
            }
        }
        checker.frames - before
    }

    fn settle(&mut self) {
        let Some(counts) = self.counts.as_ref().filter(|counts| counts.kept.load(Relaxed)) else {
            return;
        };
        for (rx, tx) in self.rx.iter_mut().zip(&mut self.tx) {
            while rx.take().is_some() {}
            counts.received.fetch_add(rx.frames, Relaxed);
            counts.sent.fetch_add(tx.completed(), Relaxed);
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if !std::thread::panicking() && self.counts.is_some() {
            self.disconnect();
            self.settle();
        }
    }
}
