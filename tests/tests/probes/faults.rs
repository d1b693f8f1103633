//! Paths between nodes that berth cannot mend.

use berth_tests::lab::Family;

use crate::support::{DROP_PODS, FALLBACK, REACHABLE, Site};

const WALL: &str = "table inet wall { chain gate { type filter hook forward priority 0; RULE; }; }";

#[test]
fn a_firewall_on_the_node_itself_is_named_until_it_goes() {
    let site = Site::new(&[]);
    site.nodes[0].nft(&WALL.replace("RULE", "drop"));
    assert!(site.wait_fault("LocalFirewall").contains("forward chains"));
    site.nodes[0].nft("delete table inet wall");
    site.wait_healthy();
    let events = site.agents[0].status()["events"].to_string();
    assert!(events.contains("Recovered") && events.contains(REACHABLE), "{events}");
}

#[test]
fn a_firewall_that_rejects_is_named_by_its_address() {
    let site = Site::new(&[]);
    site.nodes[1].nft(&WALL.replace("RULE", "reject with icmpx admin-prohibited"));
    assert!(site.wait_fault("PeerFirewall").contains("a firewall at 192.0.2.12"));
}

#[test]
fn one_family_that_the_link_drops_is_named_where_the_tunnel_is_forbidden() {
    let site = Site::new(&["--tunnel=never"]);
    site.filter_link("ip6 saddr fd00:244::/32 drop");
    let message = site.wait_fault("PodAddressesDropped");
    assert!(message.contains("IPv6") && message.contains("--tunnel auto"), "{message}");
    assert_eq!(site.agents[0].status().condition(FALLBACK), ("", ""));
}

#[test]
fn a_blocked_tunnel_is_named_with_its_port() {
    let site = Site::new(&["--tunnel=always"]);
    site.filter_link("udp dport 4789 drop");
    assert!(site.wait_fault("TunnelBlocked").contains("UDP port 4789"));
    site.filter_link("");
    site.wait_healthy();
}

#[test]
fn nodes_stay_off_a_tunnel_that_is_blocked_too() {
    let site = Site::new(&[]);
    site.filter_link(&format!("{DROP_PODS}; udp dport 4789 drop"));
    site.wait_fault("PodAddressesDropped");
    assert!(!site.nodes[0].sh(&format!("ip route show {}", site.nodes[1].block(Family::V4))).contains("vx-berth"));
    site.filter_link(DROP_PODS);
    site.assert_pods_meet();
    site.wait_healthy();
}

#[test]
fn a_link_that_loses_large_packets_in_silence_is_named() {
    let site = Site::new(&[]);
    site.filter_link("meta length > 1400 drop");
    assert!(site.wait_fault("PacketTooBig").contains("1500 bytes"));
}
