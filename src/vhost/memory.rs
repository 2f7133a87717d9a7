//! The guest's memory, as the front end shares it ("Memory access").
//!
//! Invariant: a region is mapped only if it lies within its file, and overlaps no other.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use nix::sys::statfs::{HUGETLBFS_MAGIC, fstatfs};
use vhost::vhost_user::message::{VhostUserMemory, VhostUserMemoryRegion, VhostUserMsgValidator};
use vm_memory::{
    ByteValued, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
    GuestRegionMmap, MmapRegion,
};

use super::error::ProtocolError;
use crate::sys;

/// The most regions: as many as QEMU uses.
pub const MAX_REGIONS: u16 = 512;

/// Where a region is for the guest and for the front end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub guest: u64,
    pub front_end: u64,
    size: u64,
}

impl From<&VhostUserMemoryRegion> for Placement {
    fn from(region: &VhostUserMemoryRegion) -> Self {
        Self {
            guest: region.guest_phys_addr,
            front_end: region.user_addr,
            size: region.memory_size,
        }
    }
}

#[derive(Default)]
pub struct MemoryTable {
    placements: Vec<Placement>,
    memory: Arc<GuestMemoryMmap>,
}

impl MemoryTable {
    pub fn memory(&self) -> Arc<GuestMemoryMmap> {
        self.memory.clone()
    }

    pub fn regions(&self) -> impl Iterator<Item = (Placement, &MmapRegion)> {
        let mapping =
            |placement: &Placement| self.memory.find_region(GuestAddress(placement.guest));
        self.placements
            .iter()
            .filter_map(move |placement| Some((*placement, &**mapping(placement)?)))
    }

    pub fn len(&self) -> usize {
        self.placements.len()
    }

    /// Adding a region again replaces it: QEMU 7.2 repeats each message for each pair.
    pub fn add(&mut self, region: &VhostUserMemoryRegion, file: File) -> Result<(), ProtocolError> {
        let placement = Placement::from(region);
        let mapping = map(file, region.mmap_offset, placement.size)?;
        let mapping = GuestRegionMmap::new(mapping, GuestAddress(placement.guest))
            .ok_or(ProtocolError::RegionLayout)?;
        self.remove(region);
        if self.placements.len() == usize::from(MAX_REGIONS) {
            return Err(ProtocolError::TooManyRegions(MAX_REGIONS));
        }
        self.memory = self
            .memory
            .insert_region(mapping.into())
            .map_err(|_| ProtocolError::RegionLayout)?
            .into();
        self.placements.push(placement);
        Ok(())
    }

    /// Removing a region that is not there does nothing, for the same reason.
    pub fn remove(&mut self, region: &VhostUserMemoryRegion) {
        let placement = Placement::from(region);
        if self.placements.contains(&placement)
            && let Ok((rest, _)) =
                self.memory.remove_region(GuestAddress(placement.guest), placement.size)
        {
            self.memory = rest.into();
            self.placements.retain(|other| *other != placement);
        }
    }

    pub fn contains(&self, region: &VhostUserMemoryRegion) -> bool {
        self.placements.contains(&region.into())
    }

    /// `region` with the backend's address for it, as a reply in a post-copy migration has it.
    pub fn as_mapped(&self, region: &VhostUserMemoryRegion) -> VhostUserMemoryRegion {
        let ours = self.memory.get_host_address(GuestAddress(region.guest_phys_addr));
        VhostUserMemoryRegion { user_addr: ours.map_or(0, |ours| ours.addr() as u64), ..*region }
    }

    /// The same for all, in the order of the guest's addresses.
    pub fn all_as_mapped(&self) -> impl ExactSizeIterator<Item = VhostUserMemoryRegion> {
        let describe = |region: &GuestRegionMmap| {
            let offset = region.file_offset().map_or(0, FileOffset::start);
            let region = VhostUserMemoryRegion::new(region.start_addr().0, region.len(), 0, offset);
            self.as_mapped(&region)
        };
        Vec::from_iter(self.memory.iter().map(describe)).into_iter()
    }

    /// The parts of a range of the front end's that are shared, each with the guest's address for it.
    pub fn shared_parts(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, u64)> {
        self.placements.iter().filter_map(move |Placement { guest, front_end, size }| {
            let part = range.start.max(*front_end)..range.end.min(front_end.saturating_add(*size));
            (!part.is_empty()).then(|| (part.clone(), guest + (part.start - front_end)))
        })
    }

    /// The guest's address for one of the front end's.
    pub fn translate(&self, address: u64) -> Option<u64> {
        self.shared_parts(address..address.saturating_add(1)).next().map(|(_, guest)| guest)
    }
}

/// The regions in the body of a SET_MEM_TABLE that has `files` descriptors. Unused ones may follow.
pub fn parse_table(body: &[u8], files: usize) -> Option<Vec<VhostUserMemoryRegion>> {
    let (header, regions) = body.split_at_checked(size_of::<VhostUserMemory>())?;
    let header = VhostUserMemory::from_slice(header).filter(|header| header.is_valid())?;
    let regions = regions.chunks(size_of::<VhostUserMemoryRegion>()).take(files);
    let valid = regions.map_while(|bytes| {
        VhostUserMemoryRegion::from_slice(bytes).copied().filter(VhostUserMsgValidator::is_valid)
    });
    Some(Vec::from_iter(valid))
        .filter(|regions| [regions.len(), header.num_regions as usize] == [files; 2])
}

/// A file's device and inode.
pub type FileId = [u64; 2];

pub fn file_id(mapping: &MmapRegion) -> Option<FileId> {
    let file = mapping.file_offset()?.file().metadata().ok()?;
    Some([file.dev(), file.ino()])
}

/// Maps part of a file. Touching a mapping beyond its file's end would kill the process.
pub fn map(file: File, offset: u64, size: u64) -> Result<MmapRegion, ProtocolError> {
    let failed = |error: &dyn std::error::Error| ProtocolError::Map(error.to_string());
    let metadata = file.metadata().map_err(|error| failed(&error))?;
    let end = offset.checked_add(size).ok_or(ProtocolError::RegionLayout)?;
    if metadata.is_file() && end > metadata.len() {
        return Err(ProtocolError::RegionBeyondFile { offset, size, file: metadata.len() });
    }
    let len = usize::try_from(size).map_err(|error| failed(&error))?;
    let huge = fstatfs(&file).ok().filter(|system| system.filesystem_type() == HUGETLBFS_MAGIC);
    let page = huge.and_then(|system| u64::try_from(system.block_size()).ok()).unwrap_or(1);
    if !size.is_multiple_of(page) || !offset.is_multiple_of(page) {
        return Err(ProtocolError::Map(format!(
            "{size} bytes at offset {offset} are not whole huge pages"
        )));
    }
    let mapping = MmapRegion::from_file(FileOffset::new(file, offset), len);
    let mapping = mapping.map_err(|error| failed(&error))?;
    sys::leave_out_of_core_dumps(&mapping).map_err(|error| failed(&error))?;
    Ok(mapping)
}
