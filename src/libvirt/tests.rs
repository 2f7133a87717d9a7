use super::{Network, domain, hook, revert, xml};

const ORIGINAL: &str = include_str!("../../tests/samples/libvirt-original.xml");
const CONVERTED: &str = include_str!("../../tests/samples/libvirt-converted-1.xml");

fn network(name: &str) -> Result<Network, String> {
    Network::parse(match name {
        "default" => {
            "<networkstatus><network><bridge name='virbr0'/><port isolated='yes'/></network></networkstatus>"
        }
        "macvtap" => "<network><forward mode='bridge'><interface dev='eth0'/></forward></network>",
        "ovs" => "<network><bridge name='ovs0'/><virtualport type='openvswitch'/></network>",
        _ => return Err("there is no such network".into()),
    })
}

fn convert(text: &str) -> Result<String, String> {
    super::convert(text, &network)
}

/// The card's file of each converted interface.
fn files(text: &str) -> Result<Vec<String>, String> {
    let document = xml::parse(text)?;
    let root = document.root_element();
    let file = |card| Ok(hook::settings(root, card, network)?.unwrap().to_string());
    domain::cards(root)?.iter().map(file).collect()
}

#[test]
fn the_sample_is_converted_once_and_reverted() {
    assert_eq!(convert(ORIGINAL).unwrap(), CONVERTED);
    assert_eq!(convert(CONVERTED).unwrap(), CONVERTED);
    assert_eq!(revert(CONVERTED).unwrap(), ORIGINAL);
    assert_eq!(revert(ORIGINAL).unwrap(), ORIGINAL);
}

#[test]
fn the_stored_metadata_gives_each_card_its_file() {
    assert_eq!(
        files(CONVERTED).unwrap(),
        [
            "BRIDGE=br0\nMAC=52:54:00:00:00:02\nADDRESSES=ipv4-only 192.0.2.2 192.0.2.3\nMTU=9000\nVLAN=7\n\
             ISOLATED=yes\nOPTIONS=--queue-pairs 4 --rate-to-guest 10000kbit:1024kb,40000kbit \
             --rate-from-guest 1024kbit --sndbuf 262144\n",
            "BRIDGE=virbr0\nMAC=52:54:00:00:00:03\nADDRESSES=ipv4-only dhcp\nISOLATED=yes\nOPTIONS=\n"
        ]
    );
}

#[test]
fn a_filter_or_a_limit_is_never_wider_than_libvirts() {
    let narrow = CONVERTED
        .replace("name='IP' value='192.0.2.3'", "name='MAC' value='02:00:00:00:00:09'")
        .replace("peak='5000'", "peak='10'");
    let file = &files(&narrow).unwrap()[0];
    assert!(file.contains("\nMAC=02:00:00:00:00:09\n") && file.contains(",80kbit "), "{file}");
}

#[test]
fn files_as_people_save_them_give_the_same_cards() {
    let one_line = String::from_iter(ORIGINAL.lines().map(str::trim));
    for typed in [ORIGINAL.replace('\n', "\r\n"), ORIGINAL.replace("  ", "\t"), one_line] {
        let converted = convert(&typed).unwrap();
        assert_eq!(files(&converted), files(CONVERTED));
        assert_eq!(convert(&revert(&converted).unwrap()).unwrap(), converted);
    }
    let windows = ORIGINAL.replace('\n', "\r\n");
    assert_eq!(revert(&convert(&windows).unwrap()).unwrap(), windows);
}

#[test]
fn each_kind_of_memory_is_shared_and_given_back() {
    let cells = |count| {
        let cell = "<cell memory='1' memAccess='private'/>".repeat(count);
        format!("<cpu><numa>{cell}</numa></cpu>")
    };
    for (memory, has, lacks) in [
        ("<memoryBacking><hugepages/></memoryBacking>".into(), "<access mode='shared'/>", "memfd"),
        (
            "<memoryBacking><source type='file'/><access mode='private'/></memoryBacking>".into(),
            "'file'/><access mode='shared'",
            "memfd",
        ),
        (
            "<memoryBacking><source type='anonymous'/></memoryBacking>".into(),
            "type='memfd'",
            "type='anonymous'",
        ),
        (
            "<memoryBacking><hugepages><page size='2048' nodeset='0'/></hugepages></memoryBacking>"
                .into(),
            "memfd",
            "private",
        ),
        (cells(2), "memAccess='shared'", "memAccess='private'"),
    ] {
        let original = ORIGINAL.replace("<os>", &format!("{memory}<os>"));
        let converted = convert(&original).unwrap();
        assert!(converted.contains(has) && !converted.contains(lacks), "{converted}");
        assert_eq!(revert(&converted).unwrap(), original);
    }
    let asks_for_regions = |count| {
        let converted = convert(&ORIGINAL.replace("<os>", &format!("{}<os>", cells(count))));
        files(&converted.unwrap()).unwrap()[0].contains("--memory-regions 512")
    };
    assert_eq!([6, 7].map(asks_for_regions), [false, true]);
}

#[test]
fn the_users_own_metadata_and_overrides_stay() {
    let overrides = "<q:override xmlns:q='http://libvirt.org/schemas/domain/qemu/1.0'><q:device alias='ua-mine'>\
        <q:frontend><q:property name='x' type='remove'/></q:frontend></q:device></q:override></domain>";
    let original = ORIGINAL
        .replace("</domain>", overrides)
        .replace("<os>", "<metadata><a:b xmlns:a='urn:a'/></metadata><os>");
    let converted = convert(&original).unwrap();
    assert_eq!(
        [converted.matches("<q:device").count(), converted.matches("<metadata").count()],
        [2, 1]
    );
    assert_eq!(revert(&converted).unwrap(), original);
}

#[test]
fn a_domain_without_such_an_interface_is_left_as_it_is() {
    let other = ORIGINAL.replace("'virtio'", "'rtl8139'");
    assert_eq!(convert(&other).unwrap(), other);
}

#[test]
fn what_has_no_equivalent_is_refused_by_its_name() {
    let extra = |element: &str| format!("{element}<driver queues");
    for (old, new, words) in [
        ("filter='clean-traffic'", "filter='mine'".into(), "<filterref filter='mine'>"),
        ("name='IP'", "name='DHCPSERVER'".into(), "DHCPSERVER of <filterref>"),
        ("'192.0.2.3'", "'any&#10;ADDRESSES=any'".into(), "no IPv4 address"),
        ("value='dhcp'", "value='none'".into(), "<filterref> has no IP"),
        ("burst=", "floor=".into(), "<inbound floor="),
        ("<vlan>", "<vlan trunk='yes'>".into(), "<vlan> that is a trunk"),
        ("id='7'", "id='7' nativeMode='tagged'".into(), "<tag nativeMode="),
        ("queues='4'", "rss='on'".into(), "<driver rss='on'>"),
        ("network='default'", "network='ovs'".into(), "network's <virtualport>"),
        ("network='default'", "network='default' portgroup='a'".into(), "<source portgroup="),
        ("dev='web1'", "dev='../a'".into(), "<target>"),
        ("<driver queues", extra("<link state='down'/>"), "<link state='down'>"),
        ("<driver queues", extra("<script path='/a'/>"), "<script>"),
        ("<driver queues", extra("<virtualport type='openvswitch'/>"), "<virtualport>"),
        ("<devices>", "<devices><memory model='nvdimm'/>".into(), "<memory model='nvdimm'>"),
        ("domain", "network".into(), "no <domain>"),
        ("</devices>", String::new(), "well-formed"),
    ] {
        let cause = convert(&ORIGINAL.replace(old, &new)).unwrap_err();
        assert!(cause.contains(words), "{new}: {cause}");
    }
}

#[test]
fn the_hook_refuses_what_was_added_later_and_would_have_no_effect() {
    for (old, new, words) in [
        ("<driver queues", "<bandwidth/><driver queues", "has a <bandwidth>"),
        ("filter='clean-traffic'", "filter='mine'", "<filterref filter='mine'>"),
        ("size='9000'", "size='1500'", "host_mtu 9000"),
        ("<tune>", "<bandwith/><tune>", "<bandwith>"),
        ("name='web1'", "name='../../etc/x'", "is not up to 15 letters"),
    ] {
        let cause = files(&CONVERTED.replace(old, new)).unwrap_err();
        assert!(cause.contains(words), "{new}: {cause}");
    }
}
