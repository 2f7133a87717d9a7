//! The usual arrangement: a backend on its TAP, with a guest behind it.

use rig::{Backend, Host, TAP, wait_until};

use crate::{Config, Nic, Vm};

/// The guest's IP address.
pub const GUEST: &str = "192.0.2.2";

/// Gives the host its addresses on `device`, and spares it the need to ask for the guest's.
pub fn address_host(host: &Host, device: &str) {
    host.sh(&format!(
        "ip link set {device} address 52:54:00:00:00:01 up
         ip address replace 192.0.2.1/24 dev {device}
         ip neighbour replace {GUEST} lladdr 52:54:00:00:00:02 dev {device}"
    ));
}

/// When it is dropped, the guest's counters must agree with the backend's.
#[allow(missing_docs)]
pub struct Testbed {
    pub vm: Vm,
    pub backend: Backend,
    /// How far the backend's counts of frames received and sent are ahead of the guest's.
    lead: [i64; 2],
}

impl Testbed {
    /// Starts a backend with `options`, and boots a guest on it.
    pub fn start(host: &Host, config: impl Into<Config>, options: &str) -> Self {
        let backend = Backend::start(host, options);
        address_host(host, TAP);
        let vm = Vm::boot(host, &config.into(), &[Nic::Connect(&backend.socket)]);
        Self::new(vm, backend)
    }

    /// A guest and a backend that have both counted from their start.
    pub fn new(vm: Vm, backend: Backend) -> Self {
        Self { vm, backend, lead: [0; 2] }
    }

    /// Starts the comparison anew, after one side has lost its counters. There must be no traffic.
    pub fn recount(&mut self) {
        let mut last = None;
        wait_until("the counters rest", || {
            let now = (self.vm.frames(), self.current_lead());
            self.lead = now.1;
            last.replace(now) == Some(now)
        });
    }

    /// The guest must answer three pings.
    #[track_caller]
    pub fn ping(&self, host: &Host) {
        host.sh(&format!("ping -q -c 3 -i 0.02 -w 60 {GUEST}"));
    }

    fn current_lead(&mut self) -> [i64; 2] {
        let stats = self.backend.stats();
        let [received, sent] = self.vm.frames().map(u64::cast_signed);
        [
            stats.sum("rx/frames").cast_signed() - received,
            stats.sum("tx/taken").cast_signed() - sent,
        ]
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        if !std::thread::panicking() && !self.vm.process.was_reaped() {
            wait_until("the guest has counted what the backend has", || {
                self.current_lead() == self.lead
            });
        }
    }
}
