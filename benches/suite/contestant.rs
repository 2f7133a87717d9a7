//! What moves a guest's frames, and real guests behind several of those in one namespace.

use std::fs::File;

use qemu_guest::{Config, GUEST, Nic, Vm};
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Backend, Card, Driver, Guest, Host, KernelFeature, Process, TAP, VhostNet, VhostUser};
use serde_json::json;

use crate::{passt, timing};

#[derive(Clone, Copy)]
pub enum Mover {
    Backend(&'static str),
    /// QEMU's own, or the kernel's; with or without `IFF_BACKPRESSURE`.
    QemuTap(bool),
    VhostNet(bool),
    /// For TCP alone.
    Passt,
    /// The command of `--peer`.
    Peer(&'static str),
}

impl Mover {
    /// The one of `--peer`, if that was given.
    pub fn peer(run: &crate::Run<'_>) -> Option<(&'static str, Self)> {
        Some(("peer", Self::Peer(format!("exec {}", run.options.peer.as_ref()?).leak())))
    }

    /// Whether this kernel can do what it stands for.
    pub fn is_available(self) -> bool {
        !matches!(self, Self::VhostNet(_)) || KernelFeature::VhostNet.is_present()
    }

    /// A software guest on [`TAP`].
    pub fn card(self, host: &Host, driver: Driver) -> Box<dyn Card> {
        match self {
            Self::Backend(options) => {
                let backend = Backend::start(host, options);
                Box::new(VhostUser { guest: Guest::with(&backend, driver), backend })
            }
            Self::VhostNet(flag) => {
                let card = VhostNet::start(&open_queue(TAP, flag), &driver);
                host.sh(&format!("ip link set {TAP} up"));
                Box::new(card)
            }
            Self::Peer(command) => Box::new(timing::peer_card(host, command, driver)),
            Self::QemuTap(_) | Self::Passt => unreachable!("it serves only a real guest"),
        }
    }
}

fn open_queue(device: &str, flag: bool) -> File {
    sys::open_tap(device, TAP_FLAGS | if flag { IFF_BACKPRESSURE } else { 0 })
}

/// A guest that is paused except during its turn. That of passt idles instead, since passt exits if
/// it has a frame for a paused guest.
pub struct Contestant {
    pub name: &'static str,
    pub device: String,
    /// Where the host reaches the guest.
    pub address: &'static str,
    mover: Mover,
    vm: Vm,
    pub backend: Option<Backend>,
    _peer: Option<Process>,
}

impl Contestant {
    fn boot(host: &Host, config: &Config, index: usize, name: &'static str, mover: Mover) -> Self {
        let device = format!("tap{index}");
        let boot = |nic: Nic<'_>| Vm::boot(host, config, &[nic]);
        let mut peer = None;
        let (mut vm, backend) = match mover {
            Mover::Peer(command) => {
                let (process, socket) = timing::start_peer(host, command, &device);
                peer = Some(process);
                (boot(Nic::Connect(&socket)), None)
            }
            Mover::Passt => {
                let (process, socket) = passt::start(host);
                peer = Some(process);
                (boot(Nic::Connect(&socket)), None)
            }
            Mover::Backend(options) => {
                let backend = Backend::start_on(host, &device, options);
                (boot(Nic::Connect(&backend.socket)), Some(backend))
            }
            Mover::QemuTap(flag) => (boot(Nic::Tap(&open_queue(&device, flag))), None),
            Mover::VhostNet(flag) => (boot(Nic::VhostNet(&open_queue(&device, flag))), None),
        };
        vm.sh("iperf3 --server --daemon");
        let address = if matches!(mover, Mover::Passt) {
            passt::configure(&mut vm);
            passt::ADDRESS
        } else {
            qemu_guest::address_host(host, &device);
            vm.execute("stop", json!({}));
            GUEST
        };
        Self { name, device, address, mover, vm, backend, _peer: peer }
    }

    /// All guests behind a TAP have the same address, so the route says whose turn it is.
    pub fn turn<T>(&mut self, host: &Host, measure: impl FnOnce(&mut Vm, &str) -> T) -> T {
        if matches!(self.mover, Mover::Passt) {
            return measure(&mut self.vm, &self.device);
        }
        host.sh(&format!("ip route replace {GUEST} dev {}", self.device));
        self.vm.execute("cont", json!({}));
        let result = measure(&mut self.vm, &self.device);
        self.vm.execute("stop", json!({}));
        result
    }
}

impl crate::Run<'_> {
    /// Whether a measurement is wanted, and this kernel allows it. If only the first, it says so.
    pub fn fields(&mut self, case: &str, name: &str, mover: Mover, metric: &str) -> bool {
        if self.wants(case, name) {
            self.unavailable(case, name, metric);
        }
        self.wants(case, name) && mover.is_available()
    }

    /// Boots those of `movers` that are wanted in any of `cases`.
    pub fn boot(
        &mut self,
        host: &Host,
        config: &Config,
        cases: &[impl AsRef<str>],
        metric: &str,
        movers: &[(&'static str, Mover)],
    ) -> Vec<Contestant> {
        let mut contestants = Vec::new();
        for (index, &(name, mover)) in movers.iter().enumerate() {
            let fielded =
                cases.iter().filter(|case| self.fields(case.as_ref(), name, mover, metric));
            if fielded.count() > 0 {
                eprintln!("{}: booting a guest for {name}", self.scenario);
                contestants.push(Contestant::boot(host, config, index, name, mover));
            }
        }
        contestants
    }
}
