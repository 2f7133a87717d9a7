//! A software guest's card, whether a vhost-user backend or the kernel's vhost-net is behind it.

use std::borrow::Borrow;
use std::fs::{self, DirEntry, File};
use std::sync::Arc;

use nix::sys::signal::SIGCONT;
use vhost::net::VhostNet as _;
use vhost::vhost_kern::net::Net;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::features::PROTOCOL_FEATURES;
use crate::{Driver, Guest, Memory, Process, Rx, Tx, sys};

/// One queue pair, and whatever moves its frames to and from a TAP.
pub trait Card {
    /// The receive queue.
    fn rx(&mut self) -> &mut Rx;
    /// The transmit queue.
    fn tx(&mut self) -> &mut Tx;
    /// Returns once no more frames are moved.
    fn pause(&self);
    /// Ends a pause.
    fn resume(&self);
    /// The ids of the threads that serve it.
    fn threads(&self) -> Vec<u32>;
}

/// A guest, and the process of its vhost-user backend.
#[allow(missing_docs)]
pub struct VhostUser<P> {
    pub guest: Guest,
    pub backend: P,
}

impl<P: Borrow<Process>> Card for VhostUser<P> {
    fn rx(&mut self) -> &mut Rx {
        &mut self.guest.rx[0]
    }

    fn tx(&mut self) -> &mut Tx {
        &mut self.guest.tx[0]
    }

    fn pause(&self) {
        self.backend.borrow().freeze();
    }

    fn resume(&self) {
        self.backend.borrow().signal(SIGCONT);
    }

    fn threads(&self) -> Vec<u32> {
        threads_named(self.backend.borrow().pid(), "")
    }
}

/// The kernel's vhost-net, on rings in this process's memory.
pub struct VhostNet {
    device: Net<Arc<GuestMemoryMmap>>,
    tap: File,
    rx: Rx,
    tx: Tx,
}

impl VhostNet {
    /// Starts it on a queue of a TAP. Its worker gets the CPUs of the calling thread.
    pub fn start(tap: &File, driver: &Driver) -> Self {
        let memory = Arc::new(Memory::new(1 << 30));
        let file = FileOffset::new(memory.file.try_clone().unwrap(), 0);
        let region = (GuestAddress(0), memory.size().try_into().unwrap(), Some(file));
        let mapping = Arc::new(GuestMemoryMmap::from_ranges_with_files([region]).unwrap());
        let region = VhostUserMemoryRegionInfo {
            memory_size: memory.size(),
            userspace_addr: mapping.get_host_address(GuestAddress(0)).unwrap().addr() as u64,
            ..Default::default()
        };
        let device = Net::new(mapping).unwrap();
        device.set_owner().unwrap();
        device.set_features(driver.features & !PROTOCOL_FEATURES).unwrap();
        device.set_mem_table(&[region]).unwrap();
        sys::set_header_len(tap, driver.header_len().try_into().unwrap());

        let (mut rx, tx) = (Rx::new(memory.clone(), driver), Tx::new(memory, driver));
        if driver.prefilled {
            rx.refill();
        }
        for (ring, queue) in [&rx.queue, &tx.queue].into_iter().enumerate() {
            let areas = VringConfigData {
                queue_max_size: queue.size,
                queue_size: queue.size,
                desc_table_addr: queue.table,
                avail_ring_addr: queue.avail,
                used_ring_addr: queue.used,
                ..Default::default()
            };
            device.set_vring_num(ring, queue.size).unwrap();
            device.set_vring_base(ring, 0).unwrap();
            device.set_vring_addr(ring, &areas).unwrap();
            device.set_vring_kick(ring, &sys::share_event(&queue.kick)).unwrap();
            device.set_vring_call(ring, &sys::share_event(&queue.call)).unwrap();
        }
        let card = Self { device, tap: tap.try_clone().unwrap(), rx, tx };
        card.resume();
        card
    }
}

impl Card for VhostNet {
    fn rx(&mut self) -> &mut Rx {
        &mut self.rx
    }

    fn tx(&mut self) -> &mut Tx {
        &mut self.tx
    }

    fn pause(&self) {
        (0..2).for_each(|ring| self.device.set_backend(ring, None).unwrap());
    }

    fn resume(&self) {
        (0..2).for_each(|ring| self.device.set_backend(ring, Some(&self.tap)).unwrap());
    }

    /// Since Linux 6.4 its worker is a thread of its owner.
    fn threads(&self) -> Vec<u32> {
        threads_named(std::process::id(), "vhost-")
    }
}

fn threads_named(process: u32, prefix: &str) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap().map(Result::unwrap);
    let name = |thread: &DirEntry| fs::read_to_string(thread.path().join("comm"));
    let threads = threads.filter(|thread| name(thread).is_ok_and(|name| name.starts_with(prefix)));
    threads.map(|thread| thread.file_name().to_str().unwrap().parse().unwrap()).collect()
}
