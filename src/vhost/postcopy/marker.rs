//! The file that tells a backend of a post-copy migration which began under an earlier one. QEMU
//! does not, when it reconnects.
//!
//! The file is one [`Record`] as little-endian words, and all zeros while no migration runs. Another
//! release may be the one that reads it, so that stays as it is.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use crate::vhost::memory::{MemoryTable, file_id};

/// Whether a migration runs, the front end's process, and a [`Memory`] or zeros.
type Words = [[u8; 8]; 5];

/// The device and the inode of a file of the guest's memory, and where the front end has mapped it.
/// The next VM may use the same file, and a process in another PID namespace has no id here.
type Memory = [u64; 3];

/// The VM that is migrating here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    process: u64,
    /// There is none until the card has started.
    memory: Option<Memory>,
}

impl Record {
    pub fn new(process: i32, table: &MemoryTable) -> Self {
        Self { process: process.cast_unsigned().into(), memory: memories(table).next() }
    }

    pub fn is_of(&self, process: i32) -> bool {
        self.process == u64::from(process.cast_unsigned())
    }

    /// Whether it is about the front end `process`, which has shared `table`.
    pub fn is_about(&self, process: i32, table: &MemoryTable) -> bool {
        self.is_of(process)
            && memories(table).any(|memory| self.memory.is_none_or(|own| own == memory))
    }
}

fn memories(table: &MemoryTable) -> impl Iterator<Item = Memory> {
    table.regions().filter_map(|(placement, region)| {
        let [device, inode] = file_id(region)?;
        Some([device, inode, placement.front_end.wrapping_sub(region.file_offset()?.start())])
    })
}

/// It is opened at the start, since the sandbox would not allow that.
#[derive(Clone)]
pub struct Marker(Arc<File>);

impl Marker {
    /// Makes the file if there is none, with room for a record. Any other file is refused.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let marker = Self(options.open(path)?.into());
        let file = marker.0.metadata()?;
        if !file.is_file() || ![0, size_of::<Words>() as u64].contains(&file.len()) {
            return Err(io::Error::other("it is some other file"));
        }
        if file.len() == 0 {
            marker.write(None)?;
        }
        Ok(marker)
    }

    pub fn read(&self) -> io::Result<Option<Record>> {
        let mut words = Words::default();
        self.0.read_exact_at(words.as_flattened_mut(), 0)?;
        let [runs, process, memory @ ..] = words.map(u64::from_le_bytes);
        let memory = (memory != Memory::default()).then_some(memory);
        Ok((runs != 0).then_some(Record { process, memory }))
    }

    /// It takes one call, so a backend that is killed leaves a whole record.
    pub fn write(&self, record: Option<Record>) -> io::Result<()> {
        let mut words = Words::default();
        if let Some(Record { process, memory }) = record {
            let [device, inode, address] = memory.unwrap_or_default();
            words = [1, process, device, inode, address].map(u64::to_le_bytes);
        }
        self.0.write_all_at(words.as_flattened(), 0)
    }
}
