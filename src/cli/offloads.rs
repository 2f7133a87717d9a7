//! The value of `--offloads`. The names are those of QEMU's options.

use crate::packet::Offloads;
use crate::vhost::OffloadSet;

const TSO: Offloads = Offloads::TSO4.union(Offloads::TSO6);

/// `None` stands for all that the kernel has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffloadList(pub Option<OffloadSet>);

pub fn parse(text: &str) -> Result<OffloadList, String> {
    let (text, mut set) = (text.to_uppercase().replace('-', "_"), OffloadSet::default());
    match text.trim() {
        "ALL" => return Ok(OffloadList(None)),
        "NONE" | "OFF" => return Ok(OffloadList(Some(set))),
        _ => {}
    }
    for word in text.split(',').map(str::trim) {
        let (guest, host) = (word.strip_prefix("GUEST_"), word.strip_prefix("HOST_"));
        let name = guest.or(host).unwrap_or(word);
        let offload = Offloads::from_name(name).or((name == "TSO").then_some(TSO)).ok_or_else(|| {
            let word = word.to_lowercase();
            format!("'{word}' is not an offload; expected none, or a list of csum, tso, tso4, tso6, ecn, ufo and uso")
        })?;
        set.to_guest.extend(host.is_none().then_some(offload));
        set.from_guest.extend(guest.is_none().then_some(offload));
    }
    for offloads in [set.to_guest, set.from_guest] {
        if !offloads.is_empty() && !offloads.contains(Offloads::CSUM) {
            return Err("the other offloads need csum in the same direction".into());
        } else if offloads.contains(Offloads::ECN) && !offloads.intersects(TSO) {
            return Err("ecn needs tso4 or tso6 in the same direction".into());
        }
    }
    Ok(OffloadList(Some(set)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists() {
        let set = |to_guest, from_guest| Ok(OffloadList(Some(OffloadSet { to_guest, from_guest })));
        assert_eq!(parse("None"), set(Offloads::empty(), Offloads::empty()));
        assert_eq!(parse("CSUM, host-tso"), set(Offloads::CSUM, Offloads::CSUM | TSO));
        assert_eq!(
            parse("guest_uso,guest_csum"),
            set(Offloads::CSUM | Offloads::USO, Offloads::empty())
        );
        for bad in ["", "csum,", "gro", "tso", "host_csum,tso4", "csum,ecn", "none,csum"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
