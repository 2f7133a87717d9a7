//! Saves a session for a take-over, and restores it.

use std::io;
use std::sync::Arc;

use vhost::vhost_user::VhostUserProtocolFeatures;
use vhost::vhost_user::message::VhostUserMemoryRegion;

use super::commands::DriverSettings;
use super::features::{Features, PROTOCOL};
use super::memory::{self, Placement};
use super::rings::Vring;
use super::session::Session;
use crate::admin::Files;
use crate::ring::DirtyLog;
use crate::take_over::{Mapping, Region, SavedDriverSettings, SavedSession};

fn save_mapping(region: &vm_memory::MmapRegion, files: &mut Files) -> io::Result<Mapping> {
    let source = region.file_offset().ok_or(io::ErrorKind::InvalidInput)?;
    let (offset, size) = (source.start(), region.size() as u64);
    Ok(Mapping { file: files.put(source.file())?, offset, size })
}

fn unknown() -> io::Error {
    io::Error::other("the front end uses a feature that this release lacks")
}

impl Session {
    /// All workers must be paused. The IOTLB is not saved, since a successor can ask again.
    pub fn save(&self, files: &mut Files) -> io::Result<SavedSession> {
        // A ring that has run without post-copy shows that the migration has ended without.
        let may_turn = self.postcopy.is_advised() && !self.rings.have_run();
        if self.postcopy.pages_may_be_missing() || may_turn {
            return Err(io::Error::other(
                "a guest is migrating here with post-copy, and its page faults cannot pass to \
                 another process; try again when the migration has ended",
            ));
        }
        let regions = self.memory.regions().map(|(Placement { guest, front_end, .. }, region)| {
            Ok(Region { guest, front_end, mapping: save_mapping(region, files)? })
        });
        Ok(SavedSession {
            regions: regions.collect::<io::Result<_>>()?,
            offered: self.offered.bits(),
            features: self.features.map(|features| features.bits()),
            protocol: self.protocol.bits(),
            withheld: self.withheld.map(|withheld| withheld.bits()),
            log: self.log.as_ref().map(|log| save_mapping(log.bitmap(), files)).transpose()?,
            mtu: self.mtu,
            config_mac: self.config.mac,
            config_mtu: self.config.mtu,
            config_mtu_was_read: self.config.mtu_was_read,
            channel: files.put_any(self.channel.0.as_ref())?,
            rings: self.rings.iter().map(|ring| ring.save(files)).collect::<io::Result<_>>()?,
            driver_settings: self.driver_settings.map(|DriverSettings { pairs, suspended }| {
                SavedDriverSettings { pairs, suspended: suspended.bits() }
            }),
        })
    }

    /// Fills a new session. Neither the guest's memory nor any descriptor is touched.
    pub fn restore(&mut self, saved: &SavedSession, files: &mut Files) -> io::Result<()> {
        let features = |bits| Features::from_bits(bits).ok_or_else(unknown);
        self.offered = features(saved.offered)?;
        self.features = saved.features.map(features).transpose()?;
        let protocol = VhostUserProtocolFeatures::from_bits(saved.protocol);
        self.protocol =
            protocol.filter(|protocol| PROTOCOL.contains(*protocol)).ok_or_else(unknown)?;
        self.withheld = saved.withheld.map(VhostUserProtocolFeatures::from_bits_truncate);
        for Region { guest, front_end, mapping } in &saved.regions {
            let region =
                VhostUserMemoryRegion::new(*guest, mapping.size, *front_end, mapping.offset);
            self.memory.add(&region, files.take(mapping.file)?).map_err(io::Error::other)?;
        }
        if let Some(Mapping { file, offset, size }) = saved.log {
            let bitmap = memory::map(files.take(file)?, offset, size).map_err(io::Error::other)?;
            self.log = Some(Arc::new(DirtyLog::new(bitmap)));
        }
        self.mtu = saved.mtu;
        self.config.mac = saved.config_mac;
        self.config.mtu = saved.config_mtu;
        self.config.mtu_was_read = saved.config_mtu_was_read;
        self.channel.0 = files.take_any(saved.channel)?;
        if let Some(SavedDriverSettings { pairs, suspended }) = saved.driver_settings {
            self.driver_settings = Some(DriverSettings { pairs, suspended: features(suspended)? });
        }
        if saved.rings.len() != self.rings.iter().len() {
            return Err(io::Error::other("the front end has another number of rings"));
        }
        let rings = saved.rings.iter().map(|ring| Vring::restore(ring, files, self.common()));
        self.rings = rings.collect::<io::Result<_>>()?;
        Ok(())
    }
}
