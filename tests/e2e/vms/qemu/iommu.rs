//! A card with `iommu_platform=on`.

use qemu_guest::traffic::{self, Echo};
use qemu_guest::{Config, GUEST, Iommu, Qemu, Testbed};
use rig::{Backend, Host};
use serde_json::json;

use super::migration::pair;
use crate::support::tools::Tool::{QemuTen, RealGuest};

on_each_qemu!(a_stream_behind_a_strict_iommu_survives_all);

once!(it_works_without_an_iommu_and_with_static_mappings[RealGuest, QemuTen]);

fn it_works_without_an_iommu_and_with_static_mappings(host: &Host) {
    for (iommu, qemu) in
        [(Iommu::Absent, Qemu::System), (Iommu::Absent, Qemu::Ten), (Iommu::Static, Qemu::Ten)]
    {
        let mut bed = Testbed::start(host, Config { iommu, ..qemu.into() }, "");
        assert_eq!(bed.vm.sh("cut -c34 /sys/class/net/eth0/device/features"), "1");
        bed.vm.sh("agent echo");
        traffic::echo(GUEST);
        let misses = bed.backend.stats().get("/control/iotlb_misses");
        assert_eq!(misses > 0, iommu == Iommu::Static);
    }
}

fn a_stream_behind_a_strict_iommu_survives_all(host: &Host, qemu: Qemu) {
    host.sh("ip tuntap add tap0 mode tap multi_queue");
    let config = Config { iommu: Iommu::Strict, pairs: 2, cpus: 2, ..qemu.into() };
    let [(mut source, mut old), (mut target, new)] = pair(host, config);
    source.sh("rmmod virtio_net; insmod /modules/virtio_net.ko; nic-up; agent echo");
    let stream = Echo::start(GUEST, 0);
    stream.expect_progress();
    let stats = old.stats();
    assert!(stats.has_feature("GUEST_TSO4") && stats.active_pairs() == 2);
    assert!(
        stats.get("/control/iotlb_misses").min(stats.get("/control/iotlb_invalidations")) > 100
    );

    old.upgrade(host, "--queue-pairs 2");
    stream.expect_progress();
    source.execute("stop", json!({}));
    source.execute("cont", json!({}));
    stream.expect_progress();
    old.kill();
    old = Backend::start(host, "--queue-pairs 2");
    stream.expect_progress();

    source.migrate_slowly(host, &mut target);
    old.wait_until("logging is on", |stats| stats.has_feature("LOG_ALL"));
    stream.expect_progress();
    source.finish_migration(&mut target);
    stream.expect_progress();
    stream.finish();
    for stats in [old.stats(), new.stats()] {
        assert_eq!(["rx/faults", "tx/faults", "tx/drops"].map(|path| stats.sum(path)), [0; 3]);
    }
}
