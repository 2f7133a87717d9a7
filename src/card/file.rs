//! Reads a card's file: lines of `KEY=value`, with quotes, comments and continued lines as in
//! systemd's `EnvironmentFile`.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use ini::Ini;
use strum::VariantArray;

use super::settings::Card;
use super::values::{self, MTUS, Sources, VLANS};
use crate::guard::{Addresses, Guard};

/// Enough for 20,000 IPv6 addresses.
const MAX_BYTES: u64 = 1 << 20;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    VariantArray,
)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE", ascii_case_insensitive)]
enum Key {
    Bridge,
    Mac,
    Addresses,
    Mtu,
    Vlan,
    Isolated,
    Options,
    RustLog,
}

impl Key {
    fn nearest(text: &str) -> Self {
        let likeness = |key: &Self| strsim::jaro_winkler(&text.to_uppercase(), &key.to_string());
        let keys = Self::VARIANTS.iter().copied();
        keys.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).expect("there are keys")
    }
}

/// What is wrong with a card's file, and where.
#[derive(Debug, thiserror::Error)]
pub struct FileError {
    pub path: PathBuf,
    pub line: Option<usize>,
    pub cause: String,
}

impl Display for FileError {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self { path, line, cause } = self;
        match line {
            Some(line) => write!(out, "{}:{line}: {cause}", path.display()),
            None => write!(out, "{}: {cause}", path.display()),
        }
    }
}

/// The same, before the path is added.
#[derive(Debug, PartialEq, Eq)]
struct Fault {
    line: usize,
    cause: String,
}

struct Entry {
    line: usize,
    value: String,
}

struct Entries(BTreeMap<Key, Entry>);

impl Entries {
    fn parse(text: &str) -> Result<Self, Fault> {
        // A lone CR would let a comment swallow the file, and a pasted space may be a no-break one.
        let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
        let lines = joined(&text);
        let ini = Ini::load_from_str(&lines.join("\n")).map_err(|error| Fault {
            line: error.line.min(lines.len()),
            cause: format!("this is not KEY=value, or a quote is not closed: {}", error.msg),
        })?;
        // The parser does not say where an entry is, and gives them in their order.
        let mut numbered = lines.iter().zip(1..);
        let mut line_of = |start: &str| {
            numbered.find(|(line, _)| line.starts_with(start)).map_or(lines.len(), |(_, line)| line)
        };
        let mut entries = BTreeMap::new();
        for (name, value) in ini.general_section() {
            // A line without `=` has become the start of the next key.
            let first_line = name.lines().next().unwrap_or_default();
            let line = line_of(first_line);
            let Ok(key) = name.parse::<Key>() else {
                let cause = if name == first_line {
                    format!("there is no key {name}; the nearest is {}", Key::nearest(name))
                } else {
                    format!("'{first_line}' is not KEY=value")
                };
                return Err(Fault { line, cause });
            };
            // A comment may also follow a value directly. The options have rules of their own.
            let value =
                if key == Key::Options { value } else { value.split('#').next().unwrap_or("") };
            if let Some(earlier) = entries.insert(key, Entry { line, value: value.trim().into() }) {
                let cause = format!("{key} is given twice, first in line {}", earlier.line);
                return Err(Fault { line, cause });
            }
        }
        if ini.sections().any(|section| section.is_some()) {
            return Err(Fault {
                line: line_of("["),
                cause: "a card's file has no sections".into(),
            });
        }
        Ok(Self(entries))
    }

    /// An empty value counts as none.
    fn get<T>(
        &self,
        key: Key,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Fault> {
        match self.0.get(&key) {
            Some(Entry { value, .. }) if !value.is_empty() => {
                parse(value).map(Some).map_err(|cause| self.fault(key, &format!(": {cause}")))
            }
            _ => Ok(None),
        }
    }

    fn line(&self, key: Key) -> usize {
        self.0.get(&key).map_or(0, |entry| entry.line)
    }

    fn fault(&self, key: Key, rest: &str) -> Fault {
        Fault { line: self.line(key), cause: format!("{key}{rest}") }
    }
}

/// Moves each continued line up to its start, and leaves an empty one, so that the numbers hold. The
/// parser would read on past a comment in such a line, and take an indented comment for a key.
fn joined(text: &str) -> Vec<String> {
    let (mut lines, mut start) = (Vec::<String>::new(), 0);
    for line in text.lines() {
        // systemd continues a comment only before version 254, so here it takes an indented line.
        let continues = |first: &&mut String| {
            first.ends_with('\\')
                && (!first.starts_with(['#', ';']) || line.starts_with([' ', '\t']))
        };
        if let Some(first) = lines.get_mut(start).filter(continues) {
            first.pop();
            first.push_str(line);
            lines.push(String::new());
        } else {
            start = lines.len();
            lines.push(line.trim_start().into());
        }
    }
    lines
}

impl Card {
    /// With `may_be_missing`, a file that does not exist counts as an empty one.
    pub fn read(path: &Path, may_be_missing: bool) -> Result<Self, FileError> {
        let failed = |line, cause| FileError { path: path.into(), line, cause };
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && may_be_missing => {}
            Err(error) => return Err(failed(None, error.to_string())),
            Ok(len) if len as u64 > MAX_BYTES => {
                return Err(failed(None, "it has over 1 MiB".into()));
            }
            Ok(_) => {}
        }
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        Self::parse(&text).map_err(|Fault { line, cause }| failed(Some(line), cause))
    }

    fn parse(text: &str) -> Result<Self, Fault> {
        let entries = Entries::parse(text)?;
        let macs = entries.get(Key::Mac, values::macs)?.unwrap_or_default();
        let sources = entries.get(Key::Addresses, values::sources)?;
        let split = |text: &str| shell_words::split(text).map_err(|error| error.to_string());
        let card = Self {
            bridge: entries.get(Key::Bridge, values::device)?,
            mtu: entries.get(Key::Mtu, |text| values::number(text, MTUS))?,
            vlan: entries.get(Key::Vlan, |text| values::number(text, VLANS))?,
            isolated: entries.get(Key::Isolated, values::switch)?,
            first_mac: macs.first().copied(),
            has_addresses: sources.is_some(),
            guard: guard(&entries, &macs, sources)?,
            options: entries.get(Key::Options, split)?.unwrap_or_default(),
            options_line: entries.line(Key::Options),
            log_filter: entries.get(Key::RustLog, |text| Ok(text.into()))?,
        };
        if card.bridge.is_none() && card.vlan.is_some() {
            return Err(entries.fault(Key::Vlan, " needs a BRIDGE"));
        }
        if card.bridge.is_none() && card.isolated == Some(true) {
            return Err(entries.fault(Key::Isolated, " needs a BRIDGE"));
        }
        Ok(card)
    }
}

/// A card that is on a bridge, or names either kind of address, must say all that it may send from.
fn guard(
    entries: &Entries,
    macs: &[[u8; 6]],
    sources: Option<Sources>,
) -> Result<Option<Guard>, Fault> {
    match sources {
        None => {
            let given = [Key::Addresses, Key::Mac, Key::Bridge]
                .into_iter()
                .find(|key| entries.0.contains_key(key));
            let cause = "the card has no ADDRESSES; list the tenant's, or write ADDRESSES=any";
            given
                .map_or(Ok(None), |key| Err(Fault { line: entries.line(key), cause: cause.into() }))
        }
        Some(Sources::Any) if macs.is_empty() => Ok(None),
        Some(Sources::Any) => Ok(Some(Guard::new(macs, None))),
        Some(Sources::Listed { .. }) if macs.is_empty() => {
            Err(entries.fault(Key::Addresses, " needs the tenant's MAC, and the card has no MAC"))
        }
        Some(Sources::Listed { networks, dhcp, ipv4_only }) => {
            let mut addresses = Addresses::new(&networks, macs, dhcp);
            addresses.ipv4_only = ipv4_only;
            Ok(Some(Guard::new(macs, Some(addresses))))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::Address;

    const CLEAN: &str = "BRIDGE=br0\nMAC=52:54:00:ab:00:02\nADDRESSES=192.0.2.2 2001:db8:a::/64\n\
                         OPTIONS=--queue-pairs 2 --stats-socket '/run/a b'\n";

    fn parse(text: &str) -> Result<Card, Fault> {
        Card::parse(text).map(|card| Card { options_line: 0, ..card })
    }

    #[test]
    fn a_file_gives_its_card() {
        let card =
            parse(&format!("{CLEAN}MTU=9000\nVLAN=7\nISOLATED=yes\nRUST_LOG=debug")).unwrap();
        assert_eq!(
            (card.bridge.as_deref(), card.mtu, card.vlan),
            (Some("br0"), Some(9000), Some(7))
        );
        assert_eq!((card.isolated, card.log_filter.as_deref()), (Some(true), Some("debug")));
        assert_eq!(card.options, ["--queue-pairs", "2", "--stats-socket", "/run/a b"]);
        let allows = |text: &str| {
            card.guard.as_ref().unwrap().allows(Address::Ipv6(text.parse().unwrap()), &[])
        };
        let sources = ["2001:db8:a::7", "fe80::5054:ff:feab:2", "2001:db8:b::7"];
        assert_eq!(sources.map(allows), [true, true, false]);
    }

    #[test]
    fn files_as_people_type_them_give_the_same_card() {
        let options = "OPTIONS=--queue-pairs 2 --stats-socket '/run/a b'";
        for typed in [
            CLEAN.replace('\n', "\r\n"),
            format!("# note\n{CLEAN}").replace('\n', "\r"),
            CLEAN.replace("pairs ", "pairs\u{a0}"),
            CLEAN.replace('=', " = "),
            CLEAN.replace('\n', "  \n\n  # it's a \"note\": a=b\n; another\n\t"),
            CLEAN.replace("2.2 ", "2.2\\\r\n  "),
            CLEAN.replace("2.2 ", "2.2 \\\n  ").replace("/64", "/64 # web"),
            CLEAN.replace("/64", "/64 \\\n  # 192.0.2.3 \\\n  192.0.2.4"),
            format!("#OPTIONS=--batch 4 \\\n  --qdisc pfifo\n# C:\\\n{CLEAN}"),
            CLEAN.replace(options, "OPTIONS=\"--queue-pairs 2\n  --stats-socket '/run/a b'\""),
            format!(
                "bridge='br0' \nMac=\"52-54-00-AB-00-02\"\naddresses=2001:DB8:A:0::/64, 192.0.2.2/32,\n{options} # x"
            ),
            format!(
                "BRIDGE=br0 # lan\nMAC=5254.00ab.0002#x\nADDRESSES=192.0.2.2\t2001:db8:a::/64 2001:db8:a::1\nVLAN=\n{options}"
            ),
        ] {
            assert_eq!(parse(&typed), parse(CLEAN), "{typed}");
        }
    }

    #[test]
    fn each_file_of_an_earlier_release_loads() {
        let read = |name| {
            let path =
                format!("{}/tests/samples/card-0.2.0-{name}.conf", env!("CARGO_MANIFEST_DIR"));
            Card::read(Path::new(&path), false).unwrap()
        };
        let [tenant, quoted, any, plain] = ["tenant", "quoted", "any", "plain"].map(read);
        assert_eq!(Card { options_line: tenant.options_line, ..quoted }, tenant);
        assert!(tenant.guard.is_some() && tenant.options.len() == 6);
        assert!(any.guard.is_none() && any.owns_tap() && any.bridge == tenant.bridge);
        assert!(!plain.owns_tap() && plain.options == ["--queue-pairs", "2"]);
    }

    #[test]
    fn each_mistake_is_named_with_its_line() {
        const MAC: &str = "MAC=02:00:00:00:00:01";
        for (file, line, words) in [
            ("BRIDGE=br0".into(), 1, "no ADDRESSES"),
            (format!("{MAC}\nADDRESSES="), 2, "no ADDRESSES"),
            ("BRIDGE=br0\nADDRESSES=192.0.2.2".into(), 2, "no MAC"),
            ("# x\n\nMACADDR=02:00:00:00:00:01".into(), 3, "no key MACADDR; the nearest is MAC"),
            (format!("{MAC}\nADDRESS=192.0.2.2"), 2, "the nearest is ADDRESSES"),
            ("ADDRESSES=any\nMAC=01:00:00:00:00:01".into(), 2, "not a card's address"),
            (format!("{MAC}\nADDRESSES=192.0.2.2/24"), 2, "or 192.0.2.0/24 for the whole"),
            (format!("{MAC}\nADDRESSES=192.0.2.2 any"), 2, "must stand alone"),
            (format!("ADDRESSES=192.0.2.2\n{MAC}\naddresses=any"), 3, "twice, first in line 1"),
            (format!("ADDRESSES=192.0.2.2\n  192.0.2.3\n{MAC}"), 2, "'192.0.2.3' is not KEY=value"),
            (format!("{MAC}\nADDRESSES=192.0.2.2\n  192.0.2.3"), 3, "not KEY=value"),
            (format!("ADDRESSES=any\n[card]\n{MAC}"), 2, "no sections"),
            ("ADDRESSES=any\nVLAN=7".into(), 2, "VLAN needs a BRIDGE"),
            ("ADDRESSES=any\nBRIDGE=br0\nVLAN=4095".into(), 3, "from 1 to 4094"),
            (format!("{MAC}\nADDRESSES=IPv4-only 2001:db8::1"), 2, "contradicts ipv4-only"),
            ("ISOLATED=maybe".into(), 1, "neither yes nor no"),
            ("MTU=9k".into(), 1, "from 68 to 65521"),
            ("OPTIONS=--qdisc 'pfifo".into(), 1, "quote"),
        ] {
            let fault = parse(&file).unwrap_err();
            assert!(fault.line == line && fault.cause.contains(words), "{file}: {fault:?}");
        }
    }
}
