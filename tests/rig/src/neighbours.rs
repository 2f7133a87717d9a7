//! Two guests that one UDP socket sends to, of which one is dead or slow.

use std::net::UdpSocket;
use std::thread;
use std::time::{Duration, Instant};

use crate::{Backend, Driver, Guest, Host};

/// What is wrong with a guest.
#[derive(Clone, Copy, Debug)]
pub enum Behaviour {
    /// It takes no frame.
    Dead,
    /// It takes one frame each time that this has passed.
    Crawls(Duration),
    /// It runs for 10 ms each time that this has passed.
    Bursts(Duration),
    /// It takes frames as they come.
    Healthy,
}

/// The first of each two is the dead or slow one.
#[allow(missing_docs)]
pub struct Neighbours {
    pub guests: [Guest; 2],
    pub backends: [Backend; 2],
    socket: UdpSocket,
    /// When the ailing guest last woke.
    woke: Instant,
}

impl Neighbours {
    /// Starts both backends with `options`.
    pub fn start(host: &Host, options: &str) -> Self {
        let backends = [0, 1].map(|index| {
            let backend = Backend::start_on(host, &format!("tap{index}"), options);
            host.sh(&format!(
                "ip address add 10.0.{index}.1/24 dev tap{index}
                 ip neighbour add 10.0.{index}.2 lladdr 52:54:00:00:00:02 dev tap{index}"
            ));
            backend
        });
        let driver = Driver { refill_at: 1, ..Driver::default() };
        let guests = backends.each_ref().map(|backend| Guest::with(backend, driver.clone()));
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        Self { guests, backends, socket, woke: Instant::now() }
    }

    /// Offers each guest `count` datagrams, one every millisecond. Returns how many the socket took
    /// for the healthy one, which has then received them.
    pub fn run(&mut self, behaviour: Behaviour, count: u32) -> u32 {
        let (start, mut through) = (Instant::now(), 0);
        for round in 1..=count {
            let _ = self.socket.send_to(&[0; 100], "10.0.0.2:9");
            if self.socket.send_to(&[0; 100], "10.0.1.2:9").is_ok() {
                self.guests[1].rx[0].receive();
                through += 1;
            }
            self.live(behaviour);
            thread::sleep(Duration::from_millis(round.into()).saturating_sub(start.elapsed()));
        }
        through
    }

    fn live(&mut self, behaviour: Behaviour) {
        let rx = &mut self.guests[0].rx[0];
        match behaviour {
            Behaviour::Crawls(period) if self.woke.elapsed() >= period => {
                rx.try_receive();
                self.woke += period;
            }
            Behaviour::Bursts(period) if self.woke.elapsed() >= period => {
                while rx.try_receive().is_some() {}
                self.woke = Instant::now();
            }
            Behaviour::Bursts(_) if self.woke.elapsed() < Duration::from_millis(10) => {
                while rx.try_receive().is_some() {}
            }
            Behaviour::Healthy => while rx.try_receive().is_some() {},
            Behaviour::Dead | Behaviour::Crawls(_) | Behaviour::Bursts(_) => {}
        }
    }
}
