//! The guest's end of the traffic. It returns once it listens, and goes on in the background.
//!
//! ```text
//! agent echo        checks the stream of each TCP connection and one of UDP, and sends it back
//! agent reflect     sends each datagram back as it is
//! agent sink        counts test frames, and reports and resets the counts for each TCP connection
//! agent send COUNT  sends test frames to 192.0.2.2 from a socket that blocks, and returns then
//! agent deaf        listens for test frames and reads none
//! agent xdp-drop    has each card drop all frames in XDP
//! agent xdp-pass    has each card pass all frames through XDP
//! ```

use std::collections::BTreeMap;
use std::io::Write;
use std::net::{TcpListener, UdpSocket};
use std::process::{Command, Stdio};

use qemu_guest::stream::{self, Datagrams};
use qemu_guest::traffic::{ECHO_PORT, REFLECT_PORT, REPORT_PORT};
use rig::sys::Xdp;
use serde_json::json;

fn main() {
    let args: Vec<String> = std::env::args().collect();
    let serve: fn() = match args.get(1).map(String::as_str) {
        Some("send") => return send(args[2].parse().unwrap()),
        Some("echo") => echo,
        Some("reflect") => reflect,
        Some("sink") => sink,
        Some("deaf") => deaf,
        Some("xdp-drop") => || xdp(Xdp::Drop),
        Some("xdp-pass") => || xdp(Xdp::Pass),
        _ => panic!("usage: agent echo|reflect|sink|send COUNT|deaf|xdp-drop|xdp-pass"),
    };
    if args.len() > 2 {
        return serve();
    }
    let mut child = Command::new(&args[0]);
    child
        .args([&args[1], "background"])
        .stdout(Stdio::piped())
        .stderr(std::fs::File::create("/dev/console").unwrap());
    let mut output = child.spawn().map(|child| child.stdout).unwrap().unwrap();
    std::io::Read::read_exact(&mut output, &mut [0]).unwrap();
}

fn listen(port: u16) -> TcpListener {
    let listener = TcpListener::bind(("::", port)).unwrap();
    println!();
    listener
}

fn echo() {
    let socket = UdpSocket::bind(("::", ECHO_PORT)).unwrap();
    std::thread::spawn(move || {
        let reader = Datagrams(&socket).reader();
        socket.connect(socket.peek_from(&mut [0]).unwrap().1).unwrap();
        stream::check(reader, |block| Datagrams(&socket).write_all(block).unwrap());
        socket.send(&[]).unwrap();
    });
    for connection in listen(ECHO_PORT).incoming().flatten() {
        std::thread::spawn(move || {
            stream::check(&connection, |block| (&connection).write_all(block).unwrap())
        });
    }
}

fn reflect() {
    let (socket, mut datagram) = (UdpSocket::bind(("0.0.0.0", REFLECT_PORT)).unwrap(), [0; 1500]);
    println!();
    while let Ok((len, from)) = socket.recv_from(&mut datagram) {
        socket.send_to(&datagram[..len], from).unwrap();
    }
}

fn send(count: u64) {
    let socket = UdpSocket::bind(("0.0.0.0", 0)).unwrap();
    socket.connect((qemu_guest::GUEST, rig::frame::PORT)).unwrap();
    (0..count).for_each(|number| _ = socket.send(&number.to_le_bytes()).unwrap());
}

fn deaf() {
    let _socket = UdpSocket::bind(("0.0.0.0", rig::frame::PORT)).unwrap();
    listen(REPORT_PORT).incoming().for_each(drop);
}

fn xdp(verdict: Xdp) {
    let cards = (0..).map(|card| format!("eth{card}"));
    let cards = cards.take_while(|card| std::fs::exists(format!("/sys/class/net/{card}")).unwrap());
    let _programs: Vec<_> = cards.map(|card| rig::sys::attach_xdp(&card, verdict)).collect();
    listen(REPORT_PORT).incoming().for_each(drop);
}

/// It reads only when asked, from a buffer that holds a whole flood. So the guest's pace is that of
/// its kernel, and no frame is lost behind the driver.
fn sink() {
    std::fs::write("/proc/sys/net/ipv4/udp_mem", "50000 50000 50000").unwrap();
    let socket = UdpSocket::bind(("0.0.0.0", rig::frame::PORT)).unwrap();
    rig::sys::set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, 100 << 20);
    socket.set_nonblocking(true).unwrap();
    for mut connection in listen(REPORT_PORT).incoming().flatten() {
        let (mut next, mut order, mut reordered) = (BTreeMap::new(), Vec::new(), 0);
        let mut number = [0; 8];
        while let Ok((_, from)) = socket.recv_from(&mut number) {
            let number = u64::from_le_bytes(number);
            reordered +=
                u64::from(next.insert(from.port(), number + 1).is_some_and(|next| number < next));
            order.push(from.port());
        }
        connection
            .write_all(json!({ "flows": order, "reordered": reordered }).to_string().as_bytes())
            .unwrap();
    }
}
