//! A front end that someone else wrote: DPDK's `virtio_user` driver, which polls and refills late.

use std::process::{Command, Stdio};

use rig::frame::{self, Checker};
use rig::{Backend, Host, Process, TAP, Wire, wait_until};

use crate::support::common::lossless;
use crate::support::tools::Tool;

on_both_engines!(testpmd_returns_every_frame[Tool::Dpdk],);

fn testpmd_returns_every_frame(host: &Host) {
    for (options, driver) in [("", ""), ("--rx-limit 4", ",mrg_rxbuf=0,in_order=0")] {
        let backend = Backend::start(host, &lossless(options));
        let device = format!(
            "--vdev=virtio_user0,path={},queue_size=1024{driver}",
            backend.socket.display()
        );
        let mut command = Command::new("dpdk-testpmd");
        // Or else it keeps its files under /run.
        command.env("RUNTIME_DIRECTORY", host.path(""));
        command.args([
            "--no-pci",
            "--no-huge",
            "--no-shconf",
            "-m",
            "256",
            "--lcores",
            "0@0,1@0",
            &device,
        ]);
        command.args([
            "--",
            "--total-num-mbufs=8192",
            "--no-mlockall",
            "--no-flush-rx",
            "--port-topology=loop",
            "--txd=1024",
        ]);
        let _testpmd = Process::spawn(command.stdin(Stdio::piped()), host.path("testpmd.log"));
        backend.wait_until("testpmd is ready", |stats| stats.active_pairs() == 1);
        let wire = Wire::duplex(TAP);
        let frame = frame::build(2, 0, 60);
        wait_until("testpmd forwards", || {
            wire.send(&frame);
            wire.try_receive(&mut [0; 60]).is_some()
        });

        // No more at once than its TX ring holds, since it drops what does not fit.
        let mut checker = Checker::default();
        for start in (0..20_000).step_by(400) {
            wire.send_flow(1, start..start + 400, 1000);
            while checker.frames < start + 400 {
                let frame = wire.receive();
                if frame::flow(&frame) == 1 {
                    checker.check(&frame);
                }
            }
        }
        assert_eq!((checker.gaps, backend.stats().losses()), (0, 0));
    }
}
