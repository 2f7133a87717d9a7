//! A software front end with its virtio-net driver: much faster than a VM, and free to misbehave.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::backend::Ledger;
use crate::features::PROTOCOL_FEATURES;
use crate::frame::{self, Checker};
use crate::protocol::{FrontEnd, Request, state};
use crate::{Backend, Driver, Memory, Queue, Rx, Tx, Wire};

/// When it is dropped, it disconnects and reports what it saw to its backend's final check.
#[allow(missing_docs)]
pub struct Guest {
    pub front_end: FrontEnd,
    pub memory: Arc<Memory>,
    pub driver: Driver,
    pub rx: Vec<Rx>,
    pub tx: Vec<Tx>,
    ledger: Option<Arc<Ledger>>,
}

impl Guest {
    /// Connects with the default driver.
    pub fn connect(backend: &Backend) -> Self {
        Self::with(backend, Driver::default())
    }

    /// Connects, and starts and enables all pairs.
    pub fn with(backend: &Backend, driver: Driver) -> Self {
        backend.ledger.kept.store(true, Relaxed);
        let mut guest = Self::over(FrontEnd::connect(&backend.socket), driver);
        guest.ledger = Some(backend.ledger.clone());
        guest
    }

    /// Like `with`, for a connection to any backend.
    pub fn over(front_end: FrontEnd, driver: Driver) -> Self {
        let memory = Arc::new(Memory::new(16 << 30));
        let mut guest =
            Self { front_end, memory, driver, rx: Vec::new(), tx: Vec::new(), ledger: None };
        guest.greet();
        guest.load_driver();
        guest
    }

    /// Like QEMU, it enables the rings before it sets the features.
    fn greet(&mut self) {
        if self.driver.features & PROTOCOL_FEATURES != 0 {
            self.front_end.negotiate(self.driver.protocol);
        }
        self.front_end.set(Request::SetOwner, &[], &[]);
        if self.driver.features & PROTOCOL_FEATURES != 0 && self.driver.protocol == u64::MAX {
            self.enable(self.driver.pairs);
        }
    }

    fn load_driver(&mut self) {
        self.rx =
            (0..self.driver.pairs).map(|_| Rx::new(self.memory.clone(), &self.driver)).collect();
        self.tx =
            (0..self.driver.pairs).map(|_| Tx::new(self.memory.clone(), &self.driver)).collect();
        self.rx.iter_mut().filter(|_| self.driver.prefilled).for_each(Rx::refill);
        self.start();
        if self.driver.features & PROTOCOL_FEATURES != 0 {
            self.enable(self.driver.pairs);
        }
    }

    fn queues(&self) -> impl Iterator<Item = (usize, &Queue)> {
        self.rx.iter().zip(&self.tx).flat_map(|(rx, tx)| [&rx.queue, &tx.queue]).enumerate()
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
        for (ring, queue) in self.queues() {
            let [table, used, avail] = [queue.table, queue.used, queue.avail]
                .map(|address| Memory::FRONT_END_BASE + address);
            self.front_end.set(
                Request::SetVringAddr,
                &[state(ring, logged.into()), table, used, avail, queue.used],
                &[],
            );
        }
    }

    /// Starts all rings at their used indices.
    pub fn start(&self) {
        let front_end = &self.front_end;
        front_end.set(Request::SetFeatures, &[self.driver.features], &[]);
        self.share_memory(&[]);
        for (ring, queue) in self.queues() {
            front_end.set(Request::SetVringNum, &[state(ring, queue.size.into())], &[]);
            front_end.set(Request::SetVringBase, &[state(ring, queue.used_index().into())], &[]);
        }
        self.send_addresses(false);
        for (ring, queue) in self.queues() {
            front_end.set(Request::SetVringErr, &[ring as u64], &[queue.error.as_fd()]);
            front_end.set(Request::SetVringKick, &[ring as u64], &[queue.kick.as_fd()]);
            front_end.set(Request::SetVringCall, &[ring as u64], &[queue.call.as_fd()]);
        }
        front_end.sync();
    }

    /// Stops all rings. The backend must hand back each buffer that it has not used.
    #[track_caller]
    pub fn stop(&self) {
        for (ring, queue) in self.queues() {
            let base = self.front_end.get(Request::GetVringBase, &[state(ring, 0)]);
            assert_eq!(base, state(ring, queue.used_index().into()), "the base of ring {ring}");
        }
    }

    /// Enables the first `pairs` pairs, and disables the others.
    pub fn enable(&self, pairs: usize) {
        for ring in 0..2 * self.driver.pairs {
            self.front_end.set(
                Request::SetVringEnable,
                &[state(ring, (ring / 2 < pairs).into())],
                &[],
            );
        }
        self.front_end.sync();
    }

    /// Resets the device and loads another driver, on the same connection.
    pub fn reset(&mut self, driver: Driver) {
        self.stop();
        self.settle();
        self.driver = driver;
        self.load_driver();
    }

    /// Goes on with the same rings on a new connection, as QEMU does when a backend has restarted.
    pub fn reconnect(&mut self, front_end: FrontEnd) {
        self.front_end = front_end;
        self.greet();
        self.start();
    }

    /// Ends the connection, and waits until the backend has let go of the rings.
    pub fn disconnect(&self) {
        // The backend may have closed it first.
        let _ = self.front_end.socket.shutdown(Shutdown::Write);
        self.front_end.expect_close();
    }

    /// Checks that a frame of `len` bytes crosses the first pair intact in each direction.
    #[track_caller]
    pub fn exchange(&mut self, wire: &Wire, len: usize) {
        let frame = frame::build(1, len as u64, len);
        wire.send(&frame);
        assert!(self.rx[0].receive().frame() == frame, "{len} bytes to the guest");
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
        let Some(ledger) = self.ledger.as_ref().filter(|ledger| ledger.kept.load(Relaxed)) else {
            return;
        };
        for (rx, tx) in self.rx.iter_mut().zip(&mut self.tx) {
            while rx.take().is_some() {}
            ledger.received.fetch_add(rx.frames, Relaxed);
            ledger.sent.fetch_add(tx.completed(), Relaxed);
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if !std::thread::panicking() && self.ledger.is_some() {
            self.disconnect();
            self.settle();
        }
    }
}
