//! The card that `run` adds: its name and address, and its options for each version of QEMU.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use macaddr::MacAddr6;

use super::command_line::CommandLine;
use crate::vm_card::{CardName, stable_hash};

/// Each pair is a thread of the host, and more than these rarely add rate.
const MOST_PAIRS: u16 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    major: u32,
    minor: u32,
}

impl Version {
    /// Reads what `--version` prints.
    pub fn parse(output: &str) -> Option<Self> {
        let (_, rest) = output.split_once("QEMU emulator version ")?;
        let mut numbers = rest.split(|character: char| !character.is_ascii_digit());
        Some(Self { major: numbers.next()?.parse().ok()?, minor: numbers.next()?.parse().ok()? })
    }
}

/// What a VM is known by from one start to the next.
pub struct Identity {
    label: String,
    key: Vec<u8>,
}

impl Identity {
    /// The first that the command has of a UUID, a name, a disk, a kernel and a CD-ROM.
    pub fn of(command: &CommandLine) -> Self {
        let first = |name| command.values(&[name]).next().map(String::from);
        let image = command.first_disk().or_else(|| first("kernel")).or_else(|| first("cdrom"));
        let image = image.map(|path| fs::canonicalize(&path).unwrap_or(PathBuf::from(path)));
        let stem =
            image.as_deref().and_then(Path::file_stem).map(|stem| stem.to_string_lossy().into());
        let label = command.name().or(stem).unwrap_or_default();
        if let Some(uuid) = first("uuid") {
            return Self { label, key: uuid.to_lowercase().into() };
        }
        let own = command.name().map(OsString::from).or(image.map(Into::into));
        let own = own.unwrap_or_else(|| command.clone().into_words().join(" ".as_ref()));
        // Another host on the same network may have a VM of that name.
        let host = fs::read("/etc/machine-id").unwrap_or_default();
        Self { label, key: [host, own.into_vec()].concat() }
    }

    /// An address that the user has chosen tells two copies of one VM apart.
    pub fn card_name(&self, mac: MacAddr6) -> CardName {
        CardName::derive(&self.label, &[&self.key, mac.as_bytes()].concat())
    }

    /// One in QEMU's own range.
    pub fn mac(&self) -> MacAddr6 {
        let [a, b, c, d] = stable_hash(&self.key);
        MacAddr6::new(0x52, 0x54, 0, a ^ d, b, c)
    }
}

pub struct Nic {
    pub name: CardName,
    pub mac: MacAddr6,
    pub pairs: u16,
    pub mtu: Option<u16>,
}

impl Nic {
    pub fn usual_pairs(command: &CommandLine) -> u16 {
        command.cpus().clamp(1, MOST_PAIRS)
    }

    pub(super) fn add_to(&self, command: &mut CommandLine, version: Version) {
        let Self { name, mac, pairs, mtu } = self;
        let reconnect = if version >= (Version { major: 9, minor: 2 }) {
            "reconnect-ms=100"
        } else {
            "reconnect=1"
        };
        let socket = name.socket();
        command
            .push("chardev", format!("socket,id=vut-socket,path={},{reconnect}", socket.display()));
        command.push("netdev", format!("vhost-user,id=vut-net,chardev=vut-socket,queues={pairs}"));

        let has_pci =
            !command.machine().get("type").is_some_and(|kind| kind.starts_with("microvm"));
        let model = if has_pci { "virtio-net-pci" } else { "virtio-net-device" };
        let mac = mac.to_string().to_lowercase();
        // QEMU does not tell the backend when a guest turns its offloads off, so the guest may not.
        let mut device =
            format!("{model},id=vut-nic,netdev=vut-net,mac={mac},ctrl_guest_offloads=off");
        if *pairs > 1 {
            device += ",mq=on";
        }
        if let Some(mtu) = mtu {
            device += &format!(",host_mtu={mtu}");
        }
        if has_pci {
            // QEMU 7.2 crashes if an emulated guest uses MSI-X on a vhost-user card, and 10 does not.
            let may_crash = version.major < 10 && !command.uses_kvm();
            device += &format!(",vectors={}", if may_crash { 0 } else { 2 * pairs + 2 });
        }
        command.push("device", device);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_gets_its_own_spelling() {
        let nic = Nic { name: "a".parse().unwrap(), mac: MacAddr6::nil(), pairs: 2, mtu: None };
        for (version, options, reconnect, vectors) in [
            ("7.2.19 (Debian)", "-S", "reconnect=1 ", "vectors=0"),
            ("7.2.19", "-enable-kvm", "reconnect=1 ", "vectors=6"),
            ("9.1.0", "-accel kvm", "reconnect=1 ", "vectors=6"),
            ("9.2.0", "-accel tcg", "reconnect-ms=100 ", "vectors=0"),
            ("11.1.0", "-S", "reconnect-ms=100 ", "vectors=6"),
        ] {
            let mut command = CommandLine::of(&format!("qemu {options}"));
            nic.add_to(
                &mut command,
                Version::parse(&format!("QEMU emulator version {version}")).unwrap(),
            );
            let text = command.text();
            assert!(text.contains(reconnect) && text.ends_with(vectors), "{version}: {text}");
        }
    }

    #[test]
    fn the_address_follows_the_vm_and_not_its_other_options() {
        let mac = |options| Identity::of(&CommandLine::of(&format!("qemu {options}"))).mac();
        assert_eq!(mac("-m 1G /etc/passwd"), mac("-cdrom c -drive file=/etc/../etc/passwd -smp 2"));
        assert_eq!(mac("-name web a.img"), mac("-name guest=web b.img"));
        assert_ne!(mac("a.img"), mac("b.img"));
        assert_eq!(mac("-uuid AB -name web").to_string(), "52:54:00:D0:DC:D9");
    }
}
