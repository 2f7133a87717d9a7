//! The frame that tells the network where a migrated guest now is.

/// A broadcast RARP request (RFC 903) from `mac` about itself, padded to the shortest frame.
pub fn rarp(mac: [u8; 6]) -> Vec<u8> {
    const BROADCAST: [u8; 6] = [0xff; 6];
    const RARP: [u8; 2] = [0x80, 0x35];
    /// Ethernet, IPv4, their address lengths, and "request reverse".
    const REQUEST: [u8; 8] = [0, 1, 0x08, 0, 6, 4, 0, 3];
    const NO_ADDRESS: [u8; 4] = [0; 4];

    let mut frame =
        [&BROADCAST[..], &mac, &RARP, &REQUEST, &mac, &NO_ADDRESS, &mac, &NO_ADDRESS].concat();
    frame.resize(60, 0);
    frame
}
