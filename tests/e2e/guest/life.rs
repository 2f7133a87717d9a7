//! What happens to a VM in its life.

use nix::sys::signal::{SIGKILL, SIGTERM};
use rig::{Backend, Host, TAP, wait_until};
use serde_json::json;
use vm::traffic::{self, Echo};
use vm::{Config, GUEST, Lab, Nic, Qemu, Vm};

on_each_qemu!(
    traffic_returns_after_reboots_reloads_and_replugs,
    memory_is_hotplugged_under_load,
    huge_pages_work,
    the_next_qemu_is_served,
    a_stream_survives_a_killed_backend,
);

fn traffic_returns_after_reboots_reloads_and_replugs(host: &Host, qemu: Qemu) {
    let config = Config { pairs: 2, ..qemu.into() };
    let mut lab = Lab::start(host, config.clone(), "--queue-pairs 2");
    for orderly in [true, false] {
        lab.ping(host);
        if orderly {
            lab.vm.start("reboot -f")
        } else {
            drop(lab.vm.execute("system_reset", json!({})))
        }
        lab.vm.finish();
    }
    lab.ping(host);
    lab.vm.sh("rmmod virtio_net; insmod /modules/virtio_net.ko; nic-up");
    lab.ping(host);

    lab.vm.execute("device_del", json!({ "id": "nic" }));
    wait_until("the card is gone", || {
        !lab.vm.monitor("info network").contains("model=virtio-net-pci")
    });
    assert_eq!(lab.vm.monitor(&format!("device_add {}", config.card())), "");
    lab.vm.sh("nic-up; agent echo");
    lab.recount();
    traffic::echo(GUEST);
}

fn memory_is_hotplugged_under_load(host: &Host, qemu: Qemu) {
    let mut lab = Lab::start(host, Config { pairs: 2, ..qemu.into() }, "--queue-pairs 2");
    lab.vm.sh("agent echo");
    let (stream, mappings) = (Echo::start(GUEST, 0), lab.backend.resources()[2]);
    for slot in 1..=2 {
        stream.expect_progress();
        assert_eq!(
            lab.vm
                .monitor(&format!("object_add memory-backend-memfd,id=m{slot},size=128M,share=on")),
            ""
        );
        assert_eq!(lab.vm.monitor(&format!("device_add pc-dimm,memdev=m{slot}")), "");
        wait_until("the backend has mapped it", || lab.backend.resources()[2] == mappings + slot);
    }
    wait_until("the guest uses it", || {
        let total: u32 = lab.vm.sh("awk '/MemTotal/ { print $2 }' /proc/meminfo").parse().unwrap();
        total >> 10 > Config::MEMORY_MIB + 128
    });
    stream.expect_progress();
    stream.finish();
    assert_eq!(lab.backend.stats().sum("rx/faults") + lab.backend.stats().sum("tx/drops"), 0);
}

fn huge_pages_work(host: &Host, qemu: Qemu) {
    // `tests/run` lets the kernel hand out huge pages on demand while the tests run.
    let allowed = std::fs::read_to_string("/proc/sys/vm/nr_overcommit_hugepages");
    if allowed.is_err() && host.skip("huge pages") {
        return;
    }
    let mut lab = Lab::start(host, Config { memory: "share=on,hugetlb=on", ..qemu.into() }, "");
    lab.vm.sh("agent echo");
    traffic::echo(GUEST);
    assert_ne!(lab.backend.status("HugetlbPages"), "0 kB");
}

fn the_next_qemu_is_served(host: &Host, qemu: Qemu) {
    for (options, signals) in [("", &[SIGKILL, SIGTERM][..]), ("--client", &[SIGKILL])] {
        let backend = Backend::start(host, options);
        vm::address_host(host, TAP);
        let nic = if options.is_empty() {
            Nic::Connect(&backend.socket)
        } else {
            Nic::Listen(&backend.socket)
        };
        for signal in signals {
            let mut vm = Vm::boot(host, &qemu.into(), &nic);
            vm.sh("ping -c 1 -W 60 192.0.2.1");
            vm.process.signal(*signal);
            wait_until("the TAP has no carrier", || host.link(TAP, "carrier") == 0);
        }
    }
}

fn a_stream_survives_a_killed_backend(host: &Host, qemu: Qemu) {
    host.sh("ip tuntap add tap0 mode tap");
    let mut lab = Lab::start(host, qemu, "");
    lab.vm.sh("agent echo");
    let stream = Echo::start(GUEST, 0);
    for _ in 0..3 {
        stream.expect_progress();
        lab.backend.kill();
        lab.backend = Backend::start(host, "");
        lab.backend.wait_until("QEMU is back", |stats| stats.active_pairs() == 1);
        vm::address_host(host, TAP);
    }
    stream.expect_progress();
    stream.finish();
    lab.recount();
    lab.ping(host);
}
