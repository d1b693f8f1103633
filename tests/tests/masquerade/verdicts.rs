//! Which destinations the kernel masquerades.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6, UdpSocket};

use berth_tests::lab::{Capture, Family, Node, POLICY};
use berth_tests::masquerade::{Mode, Probe, Site};
use fastrand::Rng;
use ipnet::{IpAdd, IpNet, IpSub};
use serde_json::json;

use crate::support::{checked, ip};

in_both_modes!(
    the_longest_prefix_wins,
    a_list_of_65536_ranges_loads,
    exempting_everything_and_nothing_both_work,
    the_kernel_agrees_with_check_config_on_random_policies,
    the_defaults_apply_on_a_node_with_no_config_folder_and_no_ipv6,
);

#[track_caller]
fn assert_verdicts(site: &Site, masqueraded: &[&str], exempt: &[&str]) {
    for (addresses, expected) in [(masqueraded, true), (exempt, false)] {
        for address in addresses {
            assert_eq!(site.masquerades(ip(address)), expected, "{address}");
        }
    }
}

fn the_longest_prefix_wins(mode: Mode) {
    let site = Site::new(mode);
    site.apply(
        "nonMasqueradeCIDRs: [10.0.0.0/8, 10.1.2.0/24, 10.0.0.0/8, fd00::/16, fd00:1:2::/48]\n\
         masqueradeCIDRs: [10.1.0.0/16, 10.1.2.3/32, fd00:1::/32]",
    );
    let masqueraded = ["10.1.0.0", "10.1.2.3", "10.1.255.255", "fd00:1::1", "fd00:1:3::"];
    assert_verdicts(
        &site,
        &masqueraded,
        &["10.0.255.255", "10.1.2.2", "10.1.2.4", "10.2.0.0", "fd00::1", "fd00:1:2::1"],
    );
}

fn a_list_of_65536_ranges_loads(mode: Mode) {
    let site = Site::new(mode);
    let ranges = (0..32_768).map(|n| format!("- 10.{}.{}.0/25\n- fd01:{n:x}::/48\n", n >> 8, n & 255));
    site.apply(&format!("nonMasqueradeCIDRs:\n{}", ranges.collect::<String>()));
    let masqueraded = ["10.0.0.128", "10.128.0.1", "fd01:7fff:1::1", "fd01:8000::1"];
    assert_verdicts(&site, &masqueraded, &["10.0.0.1", "10.127.255.127", "fd01::1", "fd01:7fff::1"]);
    site.agent.wait_condition("Programmed", "True", "InSync");
}

fn exempting_everything_and_nothing_both_work(mode: Mode) {
    let site = Site::new(mode);
    let anywhere = ["10.99.0.1", "203.0.113.1", "240.0.0.1", "fd00:99::1", "2001:db8:ffff::1"];
    site.apply("nonMasqueradeCIDRs: [0.0.0.0/0, '::/0']");
    assert_verdicts(&site, &[], &anywhere);
    site.apply("nonMasqueradeCIDRs: []");
    assert_verdicts(&site, &anywhere, &["169.254.77.7"]);
    site.apply("nonMasqueradeCIDRs: []\nmasqLinkLocal: true\nmasqLinkLocalIPv6: true");
    assert_verdicts(&site, &["169.254.77.7"], &[]);
    site.agent.wait_condition("Programmed", "True", "InSync");
}

#[test]
fn ipv6_link_local_is_exempt_unless_the_config_says_otherwise() {
    // Such packets are never forwarded, so they come from the node itself.
    let site = Site::new(Mode::Only);
    let mut seen = Capture::start(&site.node.outside, "lan");
    site.node.outside.ip_batch("address add fe80::99/64 dev lan");
    let own = site.node.ip(Family::V6);
    let mut source = |port| {
        site.node.enter(|| {
            let link = nix::net::if_::if_nametoindex("eth0").unwrap();
            let target = SocketAddrV6::new("fe80::99".parse().unwrap(), port, 0, link);
            UdpSocket::bind((own, 0)).unwrap().send_to(b"probe", target).unwrap()
        });
        seen.wait_packet("the datagram", |packet| packet.destination.port() == port).source.ip()
    };
    assert_eq!(source(7), own);
    site.apply(&format!("{POLICY}masqLinkLocalIPv6: true"));
    assert_ne!(source(8), own);
}

/// A prefix in a small space, so that prefixes often nest and touch.
fn random_prefix(rng: &mut Rng) -> IpNet {
    let (address, length) = if rng.bool() {
        (IpAddr::from(Ipv4Addr::new(198, 18, rng.u8(..2), rng.u8(..))), rng.u8(22..=32))
    } else {
        (
            Ipv6Addr::new(0xfd01, 0, 0, rng.u16(..4), 0, 0, 0, rng.u16(..16)).into(),
            [61, 124][rng.usize(..2)] + rng.u8(..=4),
        )
    };
    IpNet::new_assert(address, length).trunc()
}

fn both_sides_of_both_edges(net: &IpNet) -> [IpAddr; 4] {
    let (before, after) = match net {
        IpNet::V4(net) => (net.network().saturating_sub(1).into(), net.broadcast().saturating_add(1).into()),
        IpNet::V6(net) => (net.network().saturating_sub(1).into(), net.broadcast().saturating_add(1).into()),
    };
    [before, net.network(), net.broadcast(), after]
}

fn the_kernel_agrees_with_check_config_on_random_policies(mode: Mode) {
    let site = Site::new(mode);
    let mut rng = Rng::with_seed(mode as u64);
    let mut counts = [0; 2];
    for _ in 0..20 {
        let [exempt, holes] =
            [12, 8].map(|most| (0..rng.usize(1..most)).map(|_| random_prefix(&mut rng)).collect::<Vec<_>>());
        let config = json!({"nonMasqueradeCIDRs": exempt, "masqueradeCIDRs": holes}).to_string();
        site.apply(&config);
        let edges: Vec<_> = exempt.iter().chain(&holes).flat_map(both_sides_of_both_edges).collect();
        let answer = checked(&config, edges.iter().map(|address| format!("--destination={address}")));
        for (index, &address) in edges.iter().enumerate() {
            let masquerade = site.masquerades(address);
            assert_eq!(answer["verdicts"][index]["masquerade"], masquerade, "{address} under {config}");
            counts[usize::from(masquerade)] += 1;
        }
    }
    assert!(counts.iter().all(|&count| count > 100), "the policies were one-sided: {counts:?}");
}

fn the_defaults_apply_on_a_node_with_no_config_folder_and_no_ipv6(mode: Mode) {
    let node = Node::new();
    fs::remove_dir_all(node.dir.join("config")).unwrap();
    let other_plugins = (mode == Mode::Only).then(|| mode.add_pod(&node));
    for scope in ["all", "default"] {
        node.set_sysctl(&format!("ipv6/conf/{scope}/disable_ipv6"), "1");
    }
    let blocks: &[&str] = if mode == Mode::Full { &["10.244.1.0/24"] } else { &[] };
    let agent = mode.agent(&node).blocks(blocks).start();
    let pod = other_plugins.unwrap_or_else(|| node.add_pod());
    let site = Site { agent, pod, probe: Probe::new(&node), node };

    assert_verdicts(&site, &["203.0.113.1", "100.64.0.1"], &["10.0.0.1", "172.31.0.1", "192.168.0.1", "169.254.77.7"]);
    assert_eq!(site.agent.wait_condition("PolicyValid", "True", "Defaults")["policy"]["source"], "defaults");
    site.agent.wait_condition("Programmed", "True", "InSync");
}
