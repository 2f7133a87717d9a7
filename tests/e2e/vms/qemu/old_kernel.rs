//! The backend on Linux 6.1, which has no backpressure. This test program runs inside the guest.

use qemu_guest::{Config, Qemu, Vm};
use rig::frame::Checker;
use rig::packet::Packet;
use rig::{Backend, Guest, Host, TAP, Wire};

use crate::support::tools::Tool;

/// Set for the part that runs inside the guest.
pub const INSIDE: &str = "VHOST_USER_TAP_OLD_KERNEL";

once!(auto_falls_back_to_what_works_there [Tool::RealGuest, Tool::OldKernel]);

fn auto_falls_back_to_what_works_there(host: &Host) {
    if std::env::var_os(INSIDE).is_some() {
        return inside(host);
    }
    let tests = std::env::current_exe().unwrap();
    let programs = vec![
        tests.clone(),
        Backend::command().get_program().into(),
        host.sh("command -v tc").trim().into(),
    ];
    let mut vm = Vm::boot(host, &Config { kernel: "6.1", programs, ..Qemu::System.into() }, &[]);
    // The root of an initramfs cannot be made private, as the rig does with the root.
    let output = vm.sh(&format!(
        "mkdir /root2; mount --rbind / /root2; {INSIDE}=1 VHOST_USER_TAP=/opt/vhost-user-tap chroot /root2 /opt/{} old_kernel",
        tests.file_name().unwrap().display()
    ));
    assert!(output.contains("1 passed"), "{output}");
}

fn inside(host: &Host) {
    assert!(host.sh("uname -r").starts_with("6.1."));
    let on = "--socket-path s --tap tap0 --backpressure on";
    crate::cli::start_up::refuses(
        host,
        &mut Backend::command(),
        on,
        1,
        &["this kernel has no IFF_BACKPRESSURE", "7.3"],
    );
    let (code, findings) = crate::cli::check::check(Backend::command(), TAP);
    assert_eq!((code, findings[0].0.as_str()), (1, "kernel_lacks_flag"));

    let backend =
        Backend::start(host, "--qdisc fq_codel --queue-pairs 2 --stall-timeout off --coalesce on");
    assert_eq!(backend.log().matches("merging TCP alone").count(), 1);
    backend.expect_log("backpressure is off: this kernel has no IFF_BACKPRESSURE");
    let stats = backend.stats();
    assert!(
        stats.0["modes"]["aqm"] == "fq-codel" && stats.0["modes"]["io"] == "plain",
        "{}",
        stats.0
    );
    assert_eq!(stats.get("/tap/txqueuelen"), 1000);
    assert_eq!(host.sh("/opt/tc qdisc show dev tap0 | grep -c fq_codel"), "2\n");

    let (wire, mut guest) = (Wire::duplex(TAP), Guest::connect(&backend));
    guest.exchange(&wire, 1514);
    let packet =
        |tcp, sequence| Packet { tcp, sequence, payload: vec![0; 100], ..Packet::default() };
    for (header, frame) in itertools::iproduct!([true, false], [0, 100])
        .map(|(tcp, sequence)| packet(tcp, sequence).build())
    {
        guest.tx[0].push(header, &frame);
    }
    guest.tx[0].drain();
    assert_eq!([(); 3].map(|()| wire.receive().len()), [254, 142, 142]);
    // More than the TAP's ring holds, with the guest taking none: the built-in queue has them.
    for burst in 1..=4 {
        wire.send_flow(1, 500 * (burst - 1)..500 * burst, 100);
        backend.wait_until("the TAP is empty", |stats| stats.sum("rx/taken") == 1 + 500 * burst);
    }
    let mut checker = Checker::default();
    while checker.frames + checker.gaps < 2000 {
        checker.check(guest.rx[0].receive().frame());
    }
    let stats = backend.stats();
    assert_eq!((stats.sum("rx/drops/aqm_delay"), stats.get("/tap/tx_dropped")), (checker.gaps, 0));
}
