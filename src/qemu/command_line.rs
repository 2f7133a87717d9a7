//! A QEMU command line, as far as `run` has to understand it.

use std::ffi::OsString;
use std::path::Path;

use serde_json::Value;

/// The options without a value, from `qemu-options.hx` of QEMU 7.2 to 11.
const FLAGS: &str = "S alt-grab ctrl-grab curses daemonize enable-fips enable-kvm enable-sync-profile \
    full-screen h help jitdump mem-prealloc no-acpi no-fd-bootchk no-hpet no-reboot no-shutdown \
    no-user-config nodefaults nographic old-param only-migratable perfmap portrait preconfig s sdl \
    semihosting singlestep snapshot usb version win2k-hack xen-attach xen-domid-restrict";

/// The value of an option, in QEMU's form `first,key=value,...` or as JSON.
#[derive(Clone, Debug, Default)]
pub struct Properties(Vec<(String, String)>);

impl Properties {
    /// A first item without a key has the `implied` one. Two commas stand for one in a value.
    pub fn parse(text: &str, implied: &str) -> Self {
        if let Ok(Value::Object(fields)) = serde_json::from_str(text) {
            let plain = |value: Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
            return Self(fields.into_iter().map(|(key, value)| (key, plain(value))).collect());
        }
        let text = text.replace(",,", "\0");
        let item = |(index, item): (usize, &str)| {
            let (key, value) = match item.split_once('=') {
                Some(pair) => pair,
                None if index == 0 => (implied, item),
                None => (item, "on"),
            };
            (key.replace('_', "-"), value.replace('\0', ","))
        };
        Self(text.split(',').enumerate().map(item).collect())
    }

    /// The last one counts.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rfind(|(known, _)| known == key).map(|(_, value)| &**value)
    }

    pub fn switch(&self, key: &str) -> Option<bool> {
        self.get(key).map(|value| matches!(value, "on" | "yes" | "true" | "y"))
    }
}

/// An option, or with an empty name a disk image.
#[derive(Clone, Debug)]
struct Item {
    name: String,
    value: String,
    words: Vec<OsString>,
}

#[derive(Clone, Debug)]
pub struct CommandLine {
    /// QEMU, and what starts it, such as `taskset -c 1`.
    pub program: Vec<OsString>,
    items: Vec<Item>,
}

fn file_name(word: &OsString) -> String {
    Path::new(word).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn is_qemu(word: &OsString) -> bool {
    let name = file_name(word);
    name == "kvm" || name.starts_with("qemu-system-") || name.starts_with("qemu-kvm")
}

impl CommandLine {
    pub fn parse(words: &[OsString]) -> Self {
        // `kvm` is also the value of `-accel`.
        let is_program = |index: &usize| {
            is_qemu(&words[*index])
                && words[..*index]
                    .last()
                    .is_none_or(|word| !word.to_string_lossy().ends_with("-accel"))
        };
        let len = (0..words.len()).find(is_program).map_or(1, |index| index + 1).min(words.len());
        let (mut rest, mut items) = (words[len..].iter(), Vec::new());
        while let Some(word) = rest.next() {
            let text = word.to_string_lossy();
            let mut item =
                Item { name: String::new(), value: String::new(), words: vec![word.clone()] };
            if text.starts_with('-') {
                item.name = text.trim_start_matches('-').into();
                if !FLAGS.split_whitespace().any(|flag| flag == item.name)
                    && let Some(value) = rest.next()
                {
                    item.value = value.to_string_lossy().into();
                    item.words.push(value.clone());
                }
            } else {
                item.value = text.into();
            }
            items.push(item);
        }
        Self { program: words[..len].to_vec(), items }
    }

    /// The values of the options that have one of the `names`, in their order.
    pub fn values<'c>(&'c self, names: &'c [&str]) -> impl Iterator<Item = &'c str> {
        let named = self.items.iter().filter(|item| names.contains(&&*item.name));
        named.map(|item| &*item.value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.values(&[name]).next().is_some()
    }

    /// The properties of each option `name`.
    pub fn each(&self, name: &str, implied: &str) -> Vec<Properties> {
        self.values(&[name]).map(|value| Properties::parse(value, implied)).collect()
    }

    /// Those of an option that QEMU merges if it is repeated.
    pub fn merged(&self, names: &[&str], implied: &str) -> Properties {
        Properties(
            self.values(names).flat_map(|value| Properties::parse(value, implied).0).collect(),
        )
    }

    pub fn machine(&self) -> Properties {
        self.merged(&["machine", "M"], "type")
    }

    /// The VM's `-name`.
    pub fn name(&self) -> Option<String> {
        self.merged(&["name"], "guest").get("guest").map(Into::into)
    }

    pub fn cpus(&self) -> u16 {
        let smp = self.merged(&["smp"], "cpus");
        let count = |key| smp.get(key)?.parse::<u16>().ok();
        let levels =
            ["drawers", "books", "sockets", "dies", "clusters", "modules", "cores", "threads"];
        let topology = levels.into_iter().filter_map(count).fold(1, u16::saturating_mul);
        count("cpus").or(count("maxcpus")).unwrap_or(topology)
    }

    /// Whether the guest is sure to run under KVM, or QEMU will fail.
    pub fn uses_kvm(&self) -> bool {
        let machine = self.machine();
        let listed =
            machine.get("accel").into_iter().flat_map(|list| list.split(':').map(String::from));
        let given = self
            .each("accel", "accel")
            .into_iter()
            .filter_map(|it| it.get("accel").map(String::from));
        match &Vec::from_iter(listed.chain(given))[..] {
            [] => {
                self.has("enable-kvm")
                    || self.program.last().is_some_and(|name| file_name(name).ends_with("kvm"))
            }
            [only] => only == "kvm",
            [first, ..] => first == "kvm" && Path::new("/dev/kvm").exists(),
        }
    }

    /// The first image that is no CD-ROM or firmware.
    pub fn first_disk(&self) -> Option<String> {
        self.items.iter().find_map(|item| {
            let properties = Properties::parse(&item.value, "");
            let is_other = properties.get("media") == Some("cdrom")
                || properties.get("if") == Some("pflash")
                || properties.switch("readonly").or(properties.switch("read-only")) == Some(true);
            match &*item.name {
                "" | "hda" | "hdb" | "hdc" | "hdd" => Some(item.value.clone()),
                "drive" | "blockdev" if !is_other => {
                    let keys = ["file.filename", "filename", "file"];
                    keys.into_iter().find_map(|key| properties.get(key)).map(Into::into)
                }
                _ => None,
            }
        })
    }

    pub fn push(&mut self, name: &str, value: String) {
        let words = vec![format!("-{name}").into(), value.clone().into()];
        self.items.push(Item { name: name.into(), value, words });
    }

    pub fn remove(&mut self, name: &str) {
        self.items.retain(|item| item.name != name);
    }

    pub fn into_words(self) -> Vec<OsString> {
        self.program.into_iter().chain(self.items.into_iter().flat_map(|item| item.words)).collect()
    }

    #[cfg(test)]
    pub fn of(line: &str) -> Self {
        Self::parse(&Vec::from_iter(line.split(' ').map(OsString::from)))
    }

    #[cfg(test)]
    pub fn text(self) -> String {
        self.into_words().join(" ".as_ref()).into_string().unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_not_taken_for_an_option() {
        let command =
            CommandLine::of("taskset -c 1 /bin/qemu-system-arm -append -m --snapshot a.img");
        assert_eq!((command.program.len(), command.has("m")), (4, false));
        assert_eq!(command.first_disk().as_deref(), Some("a.img"));
    }

    #[test]
    fn each_spelling_is_understood() {
        let of = |options| CommandLine::of(&format!("qemu {options}"));
        for options in
            ["-smp 4", "--smp cpus=4,maxcpus=8", "-smp sockets=2,cores=2", "-smp 2 -smp 4"]
        {
            assert_eq!(of(options).cpus(), 4, "{options}");
        }
        for options in ["-enable-kvm", "-accel kvm", "-accel accel=kvm", "-M q35,accel=kvm"] {
            assert!(of(options).uses_kvm(), "{options}");
        }
        assert!(!of("-accel tcg -accel kvm").uses_kvm() && !of("-S").uses_kvm());
        for options in ["-name a,,b", "-name guest=a,,b,debug-threads=on"] {
            assert_eq!(of(options).name().as_deref(), Some("a,b"));
        }
        let drives =
            "-drive file=c.iso,media=cdrom -drive if=pflash,file=f -drive file=d,if=virtio";
        for options in [drives, r#"-blockdev {"driver":"file","filename":"d"}"#] {
            assert_eq!(of(options).first_disk().as_deref(), Some("d"));
        }
    }
}
