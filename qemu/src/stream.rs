//! A pseudo-random byte stream that both ends can make and check.

use std::io::{self, BufReader, Read, Write};
use std::net::UdpSocket;

const BLOCK: usize = 1 << 16;

struct Blocks(u64);

impl Blocks {
    fn fill(&mut self, block: &mut [u8]) {
        for word in block.chunks_exact_mut(8) {
            self.0 ^= self.0 << 13;
            self.0 ^= self.0 >> 7;
            self.0 ^= self.0 << 17;
            word.copy_from_slice(&self.0.to_le_bytes());
        }
    }
}

/// Writes blocks of 64 KiB for as long as `more` says so, given the bytes written. Returns those.
pub fn write(mut to: impl Write, mut more: impl FnMut(u64) -> bool) -> u64 {
    let (mut blocks, mut block, mut written) = (Blocks(1), vec![0; BLOCK], 0);
    while more(written) {
        blocks.fill(&mut block);
        to.write_all(&block).unwrap();
        written += BLOCK as u64;
    }
    written
}

/// Reads to the end, checks each byte, shows each block to `checked`, and returns the length.
pub fn check(mut from: impl Read, mut checked: impl FnMut(&[u8])) -> u64 {
    let (mut blocks, mut expected, mut block, mut read) =
        (Blocks(1), vec![0; BLOCK], Vec::new(), 0);
    loop {
        block.clear();
        if from.by_ref().take(BLOCK as u64).read_to_end(&mut block).unwrap() == 0 {
            return read;
        }
        blocks.fill(&mut expected);
        assert!(block == expected, "the stream is corrupt after {read} bytes");
        checked(&block);
        read += BLOCK as u64;
    }
}

/// A connected UDP socket that carries a stream, in runs of datagrams from one send each. An empty
/// datagram ends it. Nothing is sent again, so each side has one block on its way at most.
pub struct Datagrams<'s>(pub &'s UdpSocket);

impl Datagrams<'_> {
    const LEN: usize = 1024;

    /// What reads the stream.
    pub fn reader(self) -> impl Read {
        rig::sys::set_option(self.0, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, 1 << 20);
        BufReader::new(self)
    }
}

impl Read for Datagrams<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.recv(buffer)
    }
}

impl Write for Datagrams<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        rig::sys::set_option(
            self.0,
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            Self::LEN.try_into().unwrap(),
        );
        self.0.send(&bytes[..bytes.len().min(32 * Self::LEN)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
