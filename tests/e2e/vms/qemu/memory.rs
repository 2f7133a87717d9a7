//! The guest's memory, as it comes and goes.

use qemu_guest::traffic::{self, Echo};
use qemu_guest::{Config, GUEST, Qemu, Testbed, Vm};
use rig::KernelFeature::HugePages;
use rig::{Host, wait_until};
use serde_json::json;

use crate::support::tools::Tool::RealGuest;

on_each_qemu!(memory_is_hotplugged_under_load);

on_oldest_and_newest_qemu!(
    a_dimm_is_unplugged_while_the_card_is_stopped,
    over_eight_regions_need_the_option,
);

once!(huge_pages_work[RealGuest, HugePages]);

fn memory_is_hotplugged_under_load(host: &Host, qemu: Qemu) {
    let mut bed = Testbed::start(host, Config { pairs: 2, ..qemu.into() }, "--queue-pairs 2");
    bed.vm.sh("agent echo");
    let (stream, mappings) = (Echo::start(GUEST, 0), bed.backend.resources()[2]);
    for slot in 1..=2 {
        stream.expect_progress();
        assert_eq!(bed.vm.plug_dimm(&format!("dimm{slot}")), "");
        wait_until("the backend has mapped it", || bed.backend.resources()[2] == mappings + slot);
    }
    wait_until("the guest uses it", || {
        let total: u32 = bed.vm.sh("awk '/MemTotal/ { print $2 }' /proc/meminfo").parse().unwrap();
        total >> 10 > Config::MEMORY_MIB + 128
    });
    stream.expect_progress();
    stream.finish();
    assert_eq!(bed.backend.stats().sum("rx/faults") + bed.backend.stats().sum("tx/drops"), 0);
}

fn huge_pages_work(host: &Host) {
    let mut bed =
        Testbed::start(host, Config { memory: "share=on,hugetlb=on", ..Qemu::System.into() }, "");
    bed.vm.sh("agent echo");
    traffic::echo(GUEST);
    assert_ne!(bed.backend.status("HugetlbPages"), "0 kB");
}

fn a_dimm_is_unplugged_while_the_card_is_stopped(host: &Host, qemu: Qemu) {
    let config = Config { kernel_options: "memhp_default_state=online_movable", ..qemu.into() };
    let mut bed = Testbed::start(host, config, "");
    let total = |vm: &mut Vm| vm.sh("grep MemTotal /proc/meminfo");
    let before = total(&mut bed.vm);
    assert_eq!(bed.vm.plug_dimm("dimm"), "");
    wait_until("the guest uses it", || total(&mut bed.vm) != before);
    bed.vm.sh("rmmod virtio_net");
    bed.vm.execute("device_del", json!({ "id": "dimm" }));
    wait_until("it is gone", || bed.vm.execute("query-memory-devices", json!({})) == json!([]));
    wait_until("its memory is freed", || bed.vm.monitor("object_del dimm-memory").is_empty());
    bed.vm.sh("insmod /modules/virtio_net.ko; nic-up");
    bed.recount();
    bed.ping(host);
}

fn over_eight_regions_need_the_option(host: &Host, qemu: Qemu) {
    let plug_nine = |vm: &mut Vm| String::from_iter((0..9).map(|n| vm.plug_dimm(&format!("d{n}"))));
    {
        let mut bed = Testbed::start(host, qemu, "");
        let complaints = plug_nine(&mut bed.vm);
        assert!(complaints.contains("memory slots"), "{complaints}");
        bed.ping(host);
    }
    let mut bed = Testbed::start(host, qemu, "--memory-regions 16");
    assert_eq!(plug_nine(&mut bed.vm), "");
    bed.backend.upgrade(host, "--memory-regions 16");
    assert!(!bed.backend.log().contains("--memory-regions"));
    bed.backend.upgrade(host, "");
    bed.backend.expect_log("it needs --memory-regions");
    assert_eq!(bed.vm.plug_dimm("tenth"), "");
    bed.ping(host);
}
