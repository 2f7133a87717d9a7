//! Storage for queued frames: linked chunks of one allocation, so that a small frame costs little
//! and no frame costs an allocation. A chunk takes memory only once it has been needed.

/// A small frame takes one chunk, and a full one six, of which little is wasted.
const CHUNK: usize = 256;

/// A frame in the pool. It is not `Copy`, so that it is freed once.
#[derive(Debug)]
pub struct Stored {
    first: usize,
    len: usize,
}

impl Stored {
    pub fn len(&self) -> usize {
        self.len
    }
}

#[derive(Debug)]
pub struct Pool {
    bytes: Vec<u8>,
    /// For each chunk that has been used, the next one of its frame or of the free list. That list
    /// ends in the first unused chunk.
    next: Vec<usize>,
    first_free: usize,
    free: usize,
}

impl Pool {
    pub fn new(bytes: usize) -> Self {
        let chunks = bytes / CHUNK;
        Self {
            bytes: vec![0; chunks * CHUNK],
            next: Vec::with_capacity(chunks),
            first_free: 0,
            free: chunks,
        }
    }

    pub fn fits(&self, count: usize, len: usize) -> bool {
        count * len.div_ceil(CHUNK) <= self.free
    }

    pub fn store(&mut self, frame: &[u8]) -> Option<Stored> {
        if !self.fits(1, frame.len()) {
            return None;
        }
        let stored = Stored { first: self.first_free, len: frame.len() };
        for part in frame.chunks(CHUNK) {
            if self.first_free == self.next.len() {
                self.next.push(self.first_free + 1);
            }
            self.bytes[self.first_free * CHUNK..][..part.len()].copy_from_slice(part);
            self.first_free = self.next[self.first_free];
            self.free -= 1;
        }
        Some(stored)
    }

    /// Copies the frame to the start of `buffer`.
    pub fn load(&self, stored: &Stored, buffer: &mut [u8]) {
        let mut chunk = stored.first;
        for part in buffer[..stored.len].chunks_mut(CHUNK) {
            part.copy_from_slice(&self.bytes[chunk * CHUNK..][..part.len()]);
            chunk = self.next[chunk];
        }
    }

    pub fn free(&mut self, stored: Stored) {
        let mut chunk = stored.first;
        for _ in 0..stored.len.div_ceil(CHUNK) {
            let next = std::mem::replace(&mut self.next[chunk], self.first_free);
            self.first_free = chunk;
            self.free += 1;
            chunk = next;
        }
    }
}
