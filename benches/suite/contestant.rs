//! Real guests behind different backends, side by side in one namespace.

use std::path::Path;

use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Backend, Host};
use serde_json::json;
use vm::{GUEST, Nic, Qemu, Vm};

/// What moves a real guest's frames.
#[derive(Clone, Copy)]
pub enum Mover {
    Backend(&'static str),
    /// QEMU's own, or the kernel's; with or without `IFF_BACKPRESSURE`.
    QemuTap(bool),
    VhostNet(bool),
}

/// A guest that is paused except during its turn.
pub struct Contestant {
    pub name: &'static str,
    pub device: String,
    vm: Vm,
    _backend: Option<Backend>,
}

impl Contestant {
    /// Returns `None` if this machine lacks the mover.
    pub fn boot(host: &Host, index: usize, name: &'static str, mover: Mover) -> Option<Self> {
        let device = format!("tap{index}");
        let boot = |nic: Nic<'_>| Vm::boot(host, &Qemu::Ten.into(), &nic);
        let queue =
            |flag| sys::open_tap(&device, TAP_FLAGS | if flag { IFF_BACKPRESSURE } else { 0 });
        let (mut vm, backend) = match mover {
            Mover::Backend(options) => {
                let backend = Backend::start_on(host, &device, options);
                (boot(Nic::Connect(&backend.socket)), Some(backend))
            }
            Mover::VhostNet(_) if !Path::new("/dev/vhost-net").exists() => return None,
            Mover::VhostNet(flag) | Mover::QemuTap(flag) => {
                let queue = queue(flag);
                (
                    boot(if matches!(mover, Mover::QemuTap(_)) {
                        Nic::Tap(&queue)
                    } else {
                        Nic::VhostNet(&queue)
                    }),
                    None,
                )
            }
        };
        vm::address_host(host, &device);
        vm.sh("iperf3 --server --daemon");
        vm.execute("stop", json!({}));
        Some(Self { name, device, vm, _backend: backend })
    }

    /// All guests have the same address, so the route says whose turn it is.
    pub fn turn<T>(&mut self, host: &Host, measure: impl FnOnce(&mut Vm, &str) -> T) -> T {
        host.sh(&format!("ip route replace {GUEST} dev {}", self.device));
        self.vm.execute("cont", json!({}));
        let result = measure(&mut self.vm, &self.device);
        self.vm.execute("stop", json!({}));
        result
    }
}

impl crate::Run<'_> {
    /// Boots those of `movers` that are wanted in any of `cases`.
    pub fn boot(
        &mut self,
        host: &Host,
        cases: &[impl AsRef<str>],
        metric: &str,
        movers: &[(&'static str, Mover)],
    ) -> Vec<Contestant> {
        let mut contestants = Vec::new();
        for (index, &(name, mover)) in movers.iter().enumerate() {
            let cases: Vec<_> =
                cases.iter().map(AsRef::as_ref).filter(|case| self.wants(case, name)).collect();
            if !cases.is_empty() {
                eprintln!("{}: booting a guest for {name}", self.scenario);
                contestants.extend(Contestant::boot(host, index, name, mover));
                cases.iter().for_each(|case| self.unavailable(case, name, metric));
            }
        }
        contestants
    }
}
