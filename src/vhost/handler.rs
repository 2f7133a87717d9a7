//! The messages that the `vhost` crate decodes ("Front-end message types"), applied to the session.
//! `requests` has the others.

use std::fs::File;

use vhost::VhostUserMemoryRegionBase as RegionBase;
use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserShMemConfig, VhostUserSharedMsg,
    VhostUserSingleMemoryRegion, VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{
    GpuBackend, Result, VhostUserBackendReqHandlerMut, VhostUserProtocolFeatures,
};

use super::error::ProtocolError;
use super::features::{Features, MAX_PAIRS};
use super::memory::{self, MAX_REGIONS, MemoryTable};
use super::offer::TABLE_REGIONS;
use super::rings::{Common, Rings, Vring};
use super::session::Session;
use crate::ring::DirtyLog;

type Checked<T> = std::result::Result<T, ProtocolError>;

fn unsupported<T>() -> Result<T> {
    Err(ProtocolError::Unsupported.into())
}

fn require_offered(bits: u64, offered: u64) -> Result<()> {
    match bits & !offered {
        0 => Ok(()),
        others => Err(ProtocolError::Features(others).into()),
    }
}

impl Session {
    fn change_ring<T>(
        &mut self,
        index: impl Into<u32>,
        change: impl FnOnce(&mut Vring) -> Checked<T>,
    ) -> Result<T> {
        self.change_rings(|rings, common| rings.change(index.into(), common, change))
    }

    fn memory_changed(&mut self) -> Result<()> {
        self.postcopy.memory_changed(&self.memory, self.rings.have_run())?;
        self.change_rings(Rings::memory_changed)
    }

    fn change_rings<T>(
        &mut self,
        change: impl FnOnce(&mut Rings, Common<'_>) -> Checked<T>,
    ) -> Result<T> {
        let (rings, common) = self.rings_mut();
        Ok(change(rings, common)?)
    }
}

impl VhostUserBackendReqHandlerMut for Session {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.rings.reset();
        Ok(())
    }

    /// libkrun asks only before it has negotiated, and QEMU again afterwards. Without `CONFIG`,
    /// libkrun's guest would read its configuration as zeros, and so find its link down.
    fn get_features(&mut self) -> Result<u64> {
        let has_config = self.offered_protocol().contains(VhostUserProtocolFeatures::CONFIG);
        if !has_config && self.protocol.is_empty() {
            return Ok((self.offered_features() - Features::WITH_CONFIG).bits());
        }
        Ok(self.offered_features().bits())
    }

    fn set_features(&mut self, bits: u64) -> Result<()> {
        require_offered(bits, self.offered_features().bits())?;
        self.features = Some(Features::from_bits_truncate(bits));
        self.change_rings(Rings::features_changed)
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(self.offered_protocol())
    }

    fn set_protocol_features(&mut self, bits: u64) -> Result<()> {
        require_offered(bits, self.offered_protocol().bits())?;
        self.protocol = VhostUserProtocolFeatures::from_bits_truncate(bits);
        Ok(())
    }

    /// Most front ends take this as a count of rings. QEMU takes it as one of pairs, and if it
    /// wants more, reconnects for ever without saying so. It is let go on to a ring that does not
    /// exist, so that the backend can name the mistake.
    fn get_queue_num(&mut self) -> Result<u64> {
        if self.is_qemu() {
            return Ok(MAX_PAIRS.into());
        }
        Ok(self.rings.iter().len() as u64)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _postcopy: Option<bool>,
    ) -> Result<Option<Vec<RegionBase>>> {
        let mut table = MemoryTable::default();
        regions.iter().zip(files).try_for_each(|(region, file)| table.add(region, file))?;
        self.memory = table;
        self.memory_changed()?;
        Ok(None)
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        if self.is_qemu() && self.card.qemu_regions > TABLE_REGIONS {
            return Ok(self.card.qemu_regions.into());
        }
        Ok(MAX_REGIONS.into())
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _postcopy: Option<bool>,
    ) -> Result<Option<RegionBase>> {
        self.memory.add(region, file)?;
        self.memory_changed()?;
        Ok(None)
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        self.memory.remove(region);
        Ok(self.postcopy.memory_changed(&self.memory, self.rings.have_run())?)
    }

    fn set_log_base(&mut self, log: &VhostUserLog, file: File) -> Result<()> {
        self.log = Some(DirtyLog::new(memory::map(file, log.mmap_offset, log.mmap_size)?).into());
        self.change_rings(Rings::advance)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        self.change_ring(index, |ring| ring.set_size(size))
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        flags: VhostUserVringAddrFlags,
        table: u64,
        used: u64,
        avail: u64,
        log: u64,
    ) -> Result<()> {
        let log = flags.contains(VhostUserVringAddrFlags::VHOST_VRING_F_LOG).then_some(log);
        self.change_ring(index, |ring| {
            ring.set_addresses([table, avail, used], log);
            Ok(())
        })
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.change_ring(index, |ring| ring.set_base(base))
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let base = self.change_ring(index, |ring| Ok(ring.stop()))?;
        // QEMU frees its log when the device stops, and sends a new one at the next start. Until
        // then it also sends no invalidations.
        if self.rings.are_stopped() {
            self.log = None;
            self.iotlb.invalidate(0..u64::MAX);
        }
        Ok(VhostUserVringState::new(index, base.into()))
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.change_ring(index, |ring| ring.set_kick(file))
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.change_ring(index, |ring| ring.set_call(file))
    }

    fn set_vring_err(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.change_ring(index, |ring| ring.set_error_fd(file))
    }

    fn set_vring_enable(&mut self, index: u32, enable: bool) -> Result<()> {
        self.change_rings(|rings, common| rings.enable(index, enable, common))
    }

    fn get_config(&mut self, offset: u32, len: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let driver_runs = self.driver_runs();
        Ok(self.config.read(offset as usize, len as usize, driver_runs))
    }

    fn set_config(&mut self, offset: u32, bytes: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        self.config.write(offset as usize, bytes);
        Ok(())
    }

    fn reset_device(&mut self) -> Result<()> {
        unsupported()
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        unsupported()
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        unsupported()
    }

    fn get_inflight_fd(&mut self, _: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        unsupported()
    }

    fn set_inflight_fd(&mut self, _: &VhostUserInflight, _: File) -> Result<()> {
        unsupported()
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        unsupported()
    }

    fn check_device_state(&mut self) -> Result<()> {
        unsupported()
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        unsupported()
    }
}
