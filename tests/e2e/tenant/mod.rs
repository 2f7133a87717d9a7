//! A card's file, and a tenant's filter.

mod card_file;
mod forgery;
pub mod frames;
mod last_release;
mod leases;
mod real_guest;

use rig::{Backend, Driver, Guest, Host, Stats, Wire, bridge};

use self::frames::ethernet;

const ADDRESSES: &str = "192.0.2.2 198.51.100.8/29 2001:db8::2 2001:db8:0:1::/64";

/// Writes the card's file, and returns the option that names it.
pub fn card(host: &Host, text: &str) -> String {
    let path = host.path("card.conf");
    std::fs::write(&path, text).unwrap();
    format!("--card {}", path.display())
}

/// The same for the software guest, as a tenant on `br0`.
fn tenant(host: &Host, addresses: &str) -> String {
    card(host, &format!("BRIDGE=br0\nMAC=52:54:00:00:00:02\nADDRESSES={addresses}\n"))
}

/// The frames from the guest that have been dropped, for each reason that has any.
fn refused(stats: &Stats) -> Vec<(String, u64)> {
    let reasons = stats.0["pairs"][0]["tx"]["drops"].as_object().unwrap().keys();
    let counts = reasons.map(|reason| (reason.clone(), stats.sum(&format!("tx/drops/{reason}"))));
    counts.filter(|(_, count)| *count > 0).collect()
}

/// A tenant, and the far end of another port of its bridge.
struct Network {
    guest: Guest,
    backend: Backend,
    far_end: Wire,
}

/// Makes `br0`, with a port whose far end is `far`.
fn lan(host: &Host) {
    host.sh("ip link add port up type veth peer far; ip link set far up");
    bridge(host, &["port"]);
}

impl Network {
    fn new(host: &Host, addresses: &str, options: &str, driver: Driver) -> Self {
        lan(host);
        // A veth keeps the order only of what one CPU sends.
        let options = format!("--cpus 0 {options} {}", tenant(host, addresses));
        Self::around(Backend::start(host, &options), driver)
    }

    fn around(backend: Backend, driver: Driver) -> Self {
        let network =
            Self { guest: Guest::with(&backend, driver), backend, far_end: Wire::duplex("far") };
        network.await_forwarding();
        network
    }

    fn await_forwarding(&self) {
        self.backend.wait_until("it forwards", |stats| {
            stats.0["tap"]["link"]["port_state"] == "forwarding"
        });
    }

    fn passes(&mut self, frame: &[u8]) -> bool {
        self.passes_on(0, frame)
    }

    fn passes_on(&mut self, pair: usize, frame: &[u8]) -> bool {
        let last = ethernet(0x8035, &[7; 46]);
        self.guest.tx[pair].send(frame);
        self.guest.tx[pair].send(&last);
        // The counters are up to date once the buffers are back.
        self.guest.tx[pair].drain();
        std::iter::repeat_with(|| self.far_end.receive()).take_while(|seen| *seen != last).count()
            > 0
    }
}
