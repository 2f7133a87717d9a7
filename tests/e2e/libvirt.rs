//! Domains under a real libvirtd, which runs in namespaces of the test's.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::mpsc;

use qemu_guest::{Config, GUEST, Qemu};
use rig::protocol::FrontEnd;
use rig::{Backend, Driver, Guest, Host, TIMEOUT, Wire, frame, wait_until};
use serde_json::Value;

use crate::manual::reader::Reader;
use crate::support::tools::Tool::{Libvirt as Libvirtd, RealGuest, Sudo};

once!(
    a_converted_domain_keeps_its_limits_and_its_filter[Libvirtd, RealGuest, Sudo],
    its_card_follows_it_through_a_save_and_a_migration[Libvirtd, RealGuest, Sudo],
    a_card_is_plugged_in[Libvirtd, RealGuest, Sudo],
    the_output_fits_libvirts_schema_and_a_refusal_has_none[Libvirtd],
    the_hook_touches_only_the_cards_of_its_domain,
    a_restored_guest_keeps_the_lease_that_libvirt_gave_it,
);

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
const VIRSH: &str = "sudo virsh --quiet";
const SHELL: &str = "/run/web/shell";

const FILTER: &str =
    "<filterref filter='clean-traffic'><parameter name='IP' value='192.0.2.2'/></filterref>";

fn make_bridge(host: &Host) {
    host.sh("ip link add br0 address 52:54:00:00:00:01 up type bridge; ip address add 192.0.2.1/24 dev br0");
}

fn leftovers(host: &Host) -> String {
    host.sh("ls -A /run/vhost-user-tap 2> /dev/null || true; ip -o link show type tun")
}

/// A host with the bridge `br0`, which is also the network `lan`.
struct Libvirt<'h> {
    host: &'h Host,
    reader: Reader<'h>,
}

impl<'h> Libvirt<'h> {
    /// QEMU's user is in no group that could open a card's socket.
    fn start(host: &'h Host, number: u8) -> Self {
        let reader = Reader::new(host);
        make_bridge(host);
        let mut libvirt = Self { host, reader };
        let directory = host.path("").display().to_string();
        host.sh(&format!(
            r#"id libvirt-qemu || useradd --user-group libvirt-qemu
            rm -rf /etc/libvirt /var/lib/libvirt
            mkdir -p /etc/libvirt /var/lib/libvirt /var/log/libvirt; mkdir -m 777 /run/web
            ln -sf /usr/local/bin/vhost-user-tap /usr/bin
            install -D {PROJECT}/packaging/libvirt-hook /etc/libvirt/hooks/qemu.d/vhost-user-tap
            printf '%s\n' 'security_driver="none"' 'cgroup_controllers=[]' 'namespaces=[]' 'remember_owner=0' \
                'stdio_handler="file"' 'user="nobody"' 'group="+65534"' > /etc/libvirt/qemu.conf
            printf '%s\n' 'host_uuid="7c1f0e52-3d6a-4b1c-8e0f-00000000000{number}"' 'auth_unix_rw="none"' > /etc/libvirt/libvirtd.conf
            echo "<network><name>lan</name><forward mode='bridge'/><bridge name='br0'/></network>" > {directory}lan.xml"#
        ));
        libvirt.reader.sh("[ ! -e /dev/kvm ] || sudo mount --bind /dev/null /dev/kvm");
        libvirt.start_daemon(number);
        libvirt.virsh("net-create lan.xml");
        libvirt
    }

    fn start_daemon(&mut self, number: u8) {
        self.reader
            .sh(&format!("sudo unshare --uts sh -c 'hostname host{number}; libvirtd --daemon'"));
    }

    fn virsh(&mut self, args: &str) -> String {
        self.reader.sh(&format!("{VIRSH} {args}"))
    }

    /// Defines the domain `web` with one `interface`, and converts it as the manual says.
    fn define(&mut self, interface: &str) {
        let config = Config::from(Qemu::System);
        config.write_initramfs(&self.host.path("initrd"));
        fs::copy(config.kernel_path(), self.host.path("kernel")).unwrap();
        let directory = self.host.path("").display().to_string();
        // Emulated, and so without MSI-X, on which QEMU 7.2 would crash.
        let domain = format!(
            "<domain type='qemu'><name>web</name><memory unit='MiB'>384</memory><features><acpi/></features>
             <os><type arch='x86_64' machine='pc'>hvm</type>
               <kernel>{directory}kernel</kernel><initrd>{directory}initrd</initrd>
               <cmdline>quiet rdinit=/opt/init no_timer_check mitigations=off pci=nomsi</cmdline></os>
             <devices>
               <controller type='usb' model='none'/><memballoon model='none'/><serial type='null'/>
               <serial type='unix'><source mode='bind' path='{SHELL}'/></serial>
               {interface}<mac address='52:54:00:00:00:02'/><model type='virtio'/><rom enabled='no'/></interface>
             </devices></domain>"
        );
        fs::write(self.host.path("original.xml"), domain).unwrap();
        self.virsh("define original.xml");
        self.reader.sh("sudo virsh dumpxml --inactive web > original.dump");
        self.reader.follow("docs/libvirt.md#convert-a-domain");
        self.ping();
    }

    fn ping(&self) {
        self.host.sh(&format!("ping -q -c 2 -i 0.2 -w 80 {GUEST}"));
    }

    fn stats(&mut self) -> Value {
        serde_json::from_str(&self.reader.sh("sudo vhost-user-tap stats web --json")).unwrap()
    }

    fn expect_nothing_left(&self) {
        wait_until("the card has gone", || leftovers(self.host).is_empty());
    }
}

/// Runs a line in the guest, and returns its output.
fn in_guest(line: &str) -> String {
    let mut shell = UnixStream::connect(SHELL).unwrap();
    shell.set_read_timeout(Some(TIMEOUT)).unwrap();
    // What comes before the guest has opened its port is lost.
    let mut lines = BufReader::new(shell.try_clone().unwrap()).lines();
    shell.set_read_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
    wait_until("the shell answers", || {
        writeln!(shell, "echo ready").unwrap();
        lines.by_ref().map_while(Result::ok).any(|line| line == "ready")
    });
    shell.set_read_timeout(Some(TIMEOUT)).unwrap();
    writeln!(shell, "echo begin; {line}; echo end").unwrap();
    let lines = lines.map(Result::unwrap).skip_while(|line| line != "begin").skip(1);
    Vec::from_iter(lines.take_while(|line| line != "end" && !line.starts_with("@@"))).join("\n")
}

fn a_converted_domain_keeps_its_limits_and_its_filter(host: &Host) {
    let mut libvirt = Libvirt::start(host, 1);
    let bandwidth = "<bandwidth><inbound average='1250'/></bandwidth>";
    libvirt.define(&format!("<interface type='bridge'><source bridge='br0'/>{bandwidth}{FILTER}<mtu size='1400'/><driver queues='2'/>"));
    let stats = libvirt.stats();
    assert_eq!(
        (stats["pairs"].as_array().unwrap().len(), &stats["tap"]["link"]["mtu"]),
        (2, &1400.into())
    );
    // Bit 2 is VIRTIO_NET_F_CTRL_GUEST_OFFLOADS.
    assert_eq!(
        in_guest(
            "cd /sys/class/net/eth0; cat mtu; cut -c3 device/features; iperf3 --server --daemon"
        ),
        "1400\n0"
    );

    let iperf = rig::wait_for("iperf3 runs", || {
        let output = host.sh(&format!("iperf3 --json --client {GUEST} --time 2 || true"));
        serde_json::from_str::<Value>(&output).ok()?["end"]["sum_received"]["bits_per_second"]
            .as_f64()
    });
    assert!((1e5..11e6).contains(&iperf), "{iperf} bit/s");
    let forged = in_guest(
        "ip address add 192.0.2.9/32 dev eth0; ping -c 1 -W 1 -I 192.0.2.9 192.0.2.1 || true",
    );
    assert!(forged.contains("100% packet loss"), "{forged}");
    assert!(libvirt.reader.sh("sudo vhost-user-tap stats web").contains("refused    192.0.2.9"));
    assert!(libvirt.reader.sh("sudo vhost-user-tap stats").contains(" web "));

    libvirt.reader.sh("pid=$(cat /run/libvirtd.pid); sudo kill $pid; while [ -e /run/libvirtd.pid ]; do sleep 0.1; done");
    libvirt.start_daemon(1);
    assert_eq!(libvirt.virsh("domstate web").trim(), "running");
    libvirt.ping();
    libvirt.virsh("destroy web");
    assert_eq!(leftovers(host), "");

    libvirt.virsh("start web --paused");
    libvirt.reader.sh("sudo sh -c 'kill -KILL $(cat /run/libvirt/qemu/web.pid)'");
    libvirt.expect_nothing_left();

    host.sh("ip link delete br0");
    let refusal = libvirt.virsh("start web || true");
    assert!(refusal.contains("there is no bridge br0") && leftovers(host).is_empty(), "{refusal}");

    libvirt.reader.follow("docs/libvirt.md#go-back");
    libvirt.reader.sh("sudo virsh dumpxml --inactive web | diff - original.dump");
}

fn its_card_follows_it_through_a_save_and_a_migration(host: &Host) {
    let ((ready, socket), (migrated, has_migrated)) = (mpsc::channel(), mpsc::channel());
    // It must not inherit this host's mounts.
    let target = std::thread::spawn(move || {
        let other = Host::new("auto");
        let mut libvirt = Libvirt::start(&other, 2);
        // Its socket is in its own `/run`.
        let daemon = other.sh("grep -sl libvirtd /proc/[0-9]*/comm | cut -d/ -f3 | while read -r pid; do
            [ \"$(readlink /proc/$pid/ns/net)\" != \"$(readlink /proc/self/ns/net)\" ] || echo $pid; done");
        ready.send(format!("/proc/{}/root/run/libvirt/libvirt-sock", daemon.trim())).unwrap();
        has_migrated.recv().unwrap();
        libvirt.ping();
        assert!(libvirt.stats()["filter"].is_object());
        libvirt.virsh("destroy web");
        assert_eq!(leftovers(&other), "");
    });
    let socket = socket.recv().unwrap();
    let mut libvirt = Libvirt::start(host, 1);
    libvirt.define(&format!("<interface type='network'><source network='lan'/>{FILTER}"));
    in_guest("touch /tmp/mark");

    libvirt.virsh("managedsave web");
    assert_eq!(leftovers(host), "");
    libvirt.virsh("start web");
    libvirt.ping();
    assert_eq!(in_guest("ls /tmp/mark"), "/tmp/mark");

    let stream = host.path("migration");
    host.sh(&format!(
        "virsh migrate web 'qemu+unix:///system?socket={socket}' --migrateuri unix://{}",
        stream.display()
    ));
    libvirt.expect_nothing_left();
    migrated.send(()).unwrap();
    target.join().unwrap();
}

fn a_card_is_plugged_in(host: &Host) {
    let mut libvirt = Libvirt::start(host, 1);
    libvirt.define("<interface type='bridge'><source bridge='br0'/>");
    libvirt.reader.follow("docs/libvirt.md#plug-in-a-card");
    in_guest(
        "await-card eth1 60; ip address flush dev eth0; ip address add 192.0.2.3/24 dev eth1; ip link set eth1 up",
    );
    host.sh("ping -q -c 2 -i 0.2 -w 80 192.0.2.3");
    assert_eq!(libvirt.reader.sh("sudo vhost-user-tap stats").matches(" running ").count(), 2);

    // The hook finds both cards in the running domain's XML, as it would on another host.
    libvirt.virsh("managedsave web");
    assert_eq!(leftovers(host), "");
    libvirt.virsh("start web");
    host.sh("ping -q -c 2 -i 0.2 -w 80 192.0.2.3");
}

/// Runs a `libvirt` command on `input`. Returns its exit code, its output and its complaint.
fn filter(args: &str, input: &[u8]) -> (i32, String, String) {
    let mut command = Backend::command();
    command.arg("libvirt").args(args.split(' '));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    let [said, complained] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), said, complained)
}

fn the_output_fits_libvirts_schema_and_a_refusal_has_none(host: &Host) {
    host.sh(&format!("virt-xml-validate {PROJECT}/tests/samples/libvirt-converted-1.xml domain"));
    let original = domain("web", FILTER);
    let converted = filter("convert", original.as_bytes());
    assert_eq!(filter("convert", format!("\u{feff}{original}").as_bytes()), converted);
    fs::write(host.path("web.xml"), converted.1).unwrap();
    host.sh("virt-xml-validate web.xml domain");
    let (code, output, complaint) =
        filter("convert", original.replace("clean-traffic", "mine").as_bytes());
    assert!(
        (code, &*output) == (1, "") && complaint.contains("<filterref filter='mine'>"),
        "{complaint}"
    );
}

/// One whose card is `tap0`.
fn domain(name: &str, elements: &str) -> String {
    format!(
        "<domain type='qemu'><name>{name}</name><memory>1</memory><os><type>hvm</type></os><devices>
         <interface type='bridge'><mac address='52:54:00:00:00:02'/><source bridge='br0'/><target dev='tap0'/>
         <model type='virtio'/>{elements}</interface></devices></domain>"
    )
}

/// A domain's card, for which the test plays libvirt.
struct Hooked(String);

impl Hooked {
    fn new(name: &str, elements: &str) -> Self {
        Self(filter("convert", domain(name, elements).as_bytes()).1)
    }

    fn call(&self, operation: &str) -> (i32, String, String) {
        filter(&format!("hook -- -web {operation} begin -"), self.0.as_bytes())
    }
}

impl Drop for Hooked {
    fn drop(&mut self) {
        self.call("release");
    }
}

fn connect() -> Guest {
    let guest =
        Guest::over(FrontEnd::connect("/run/vhost-user-tap/tap0.sock".as_ref()), Driver::default());
    wait_until("there is a carrier", || {
        fs::read_to_string("/sys/class/net/tap0/operstate").unwrap() == "up\n"
    });
    guest
}

fn the_hook_touches_only_the_cards_of_its_domain(host: &Host) {
    host.sh("mount -t tmpfs none /run; ip link add br0 up type bridge mcast_snooping 0");
    let silent = (0, String::new(), String::new());
    for (input, operation) in itertools::iproduct!(
        [domain("other", ""), "<broken".into()],
        ["prepare", "migrate", "release"]
    ) {
        assert_eq!(Hooked(input).call(operation), silent);
    }
    assert!(!fs::exists("/run/vhost-user-tap").unwrap());

    let failure = Hooked::new("web", "<vlan><tag id='7'/></vlan>").call("prepare");
    assert!(
        failure.0 == 1 && failure.2.contains("vlan_filtering") && leftovers(host).is_empty(),
        "{failure:?}"
    );

    let web = Hooked::new("web", &FILTER.replace(".2'", ".1'"));
    assert_eq!(web.call("prepare"), silent);
    let (mut guest, wire) = (connect(), Wire::duplex("tap0"));
    assert!(Hooked::new("clone", "").call("prepare").2.contains("another domain"));
    assert_eq!(web.call("prepare"), silent);

    // As clean-traffic does, it passes no IPv6 in either direction.
    let ipv6 =
        |from_guest| rig::packet::Packet { ipv6: true, from_guest, ..Default::default() }.build().1;
    guest.tx[0].send(&ipv6(true));
    guest.tx[0].drain();
    let ipv4 = frame::build(1, 0, 60);
    wire.send_all(&[ipv6(false), ipv4.clone()]);
    assert_eq!(guest.rx[0].receive().frame(), ipv4);
    let table = crate::support::common::run(&mut Backend::command(), "stats tap0").1;
    assert!(
        ["rx", "tx"]
            .iter()
            .all(|side| table.contains(&format!("{side}0 dropped 1: other_protocol"))),
        "{table}"
    );
    drop(web);
    assert_eq!(leftovers(host), "");
}

fn a_restored_guest_keeps_the_lease_that_libvirt_gave_it(host: &Host) {
    host.sh(r#"mount -t tmpfs none /run; mount -t tmpfs none /var/lib; ip link add br0 up type bridge
        mkdir -p /var/lib/libvirt/dnsmasq; end=$(($(date +%s) + 3600))
        lease() { echo "{\"ip-address\": \"$1\", \"mac-address\": \"52:54:00:00:00:$2\", \"expiry-time\": $end}"; }
        echo "[$(lease 192.0.2.7 01), $(lease 192.0.2.8 02)]" > /var/lib/libvirt/dnsmasq/br0.status"#);
    let web = Hooked::new("web", "<filterref filter='clean-traffic'/>");
    assert_eq!(web.call("prepare").0, 0);
    let table = crate::support::common::run(&mut Backend::command(), "stats tap0").1;
    assert!(table.contains("lease      192.0.2.8 ") && !table.contains("192.0.2.7"), "{table}");
}
