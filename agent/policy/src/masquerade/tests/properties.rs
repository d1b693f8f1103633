//! Seeded random policies and damaged files.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpAdd, IpNet, IpSub};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};

use super::*;
use crate::masquerade::{Policy, files_in_manifest};

/// Prefixes near a few addresses, so that they often nest, touch, and reach the ends of the address space.
fn prefix() -> impl Strategy<Value = IpNet> {
    let v4 = (select(&[0, 0xa9fe_0000, u32::MAX]), 0..4u32, 0..31u32, 0..=32u8)
        .prop_map(|(base, flip, shift, length)| (IpAddr::from(Ipv4Addr::from(base ^ (flip << shift))), length));
    let v6 = (select(&[0, 0xfe80 << 112, u128::MAX]), 0..4u128, 0..127u32, 0..=128u8)
        .prop_map(|(base, flip, shift, length)| (IpAddr::from(Ipv6Addr::from(base ^ (flip << shift))), length));
    prop_oneof![v4, v6].prop_map(|(address, length)| IpNet::new_assert(address, length).trunc())
}

fn policy() -> impl Strategy<Value = Policy> {
    (vec(prefix(), 0..24), vec(prefix(), 0..24), any::<[bool; 2]>()).prop_map(|(non_masquerade, masquerade, link)| {
        Policy {
            non_masquerade,
            masquerade,
            masq_link_local: link[0],
            masq_link_local_ipv6: link[1],
            ..Policy::default()
        }
    })
}

fn with_neighbours(address: IpAddr) -> [IpAddr; 3] {
    match address {
        IpAddr::V4(a) => [a.saturating_sub(1), a, a.saturating_add(1)].map(IpAddr::from),
        IpAddr::V6(a) => [a.saturating_sub(1), a, a.saturating_add(1)].map(IpAddr::from),
    }
}

const SAMPLES: &[&str] = &[
    "nonMasqueradeCIDRs:\n  - 10.0.0.0/8 # a\n  - \"fd00::/8\"\ncidrLimit: 0x10\nresyncInterval: 1m30.5s\n",
    "base: &b\n  masqLinkLocal: !!bool yes\n<<: [*b]\nmasqueradeCIDRs: ['10.1.0.0/16']\nsnatAddresses:\n- >-\n  192.0.2.1\n",
    "{\"nonMasqueradeCIDRs\": [\"::ffff:10.0.0.0/104\", null],\r\n \"cidrLimit\": 64, \"x\": {\"y\": [1.5e3]}}",
    "apiVersion: v1\nkind: ConfigMap\ndata:\n  config: |\n    masqLinkLocal: on\nbinaryData: {ip-masq: e30=}\n",
];
const SPLINTERS: &[&[u8]] = &[
    b"",
    b"\n",
    b"\r",
    b"\t",
    b" ",
    b": ",
    b"- ",
    b"? ",
    b"[",
    b"]",
    b"{",
    b"}",
    b",",
    b"\"",
    b"'",
    b"\\",
    b"\\u",
    b"#",
    b"&b ",
    b"*b",
    b"!",
    b"!!",
    b"!<%c3",
    b"|",
    b">9",
    b"<<",
    b"\n---\n",
    b"\n...\n",
    b"%TAG ",
    b"~",
    b"0",
    b".",
    b"/",
    b"99999999999999999999",
    b"\0",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b"\xc2\x85",
    b"\xe2\x80\xa8",
    b"\xc3",
];

fn damaged_file() -> impl Strategy<Value = Vec<u8>> {
    (select(SAMPLES), vec((any::<Index>(), 0..4usize, select(SPLINTERS)), 1..5)).prop_map(|(sample, edits)| {
        let mut bytes = Vec::from(sample);
        for (place, removed, inserted) in edits {
            let start = place.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + removed), inserted.iter().copied());
        }
        bytes
    })
}

proptest! {
    #![proptest_config(berth_proto::seeded())]

    #[test]
    fn ranges_agree_with_the_verdict_on_both_sides_of_every_edge(policy in policy()) {
        let ranges = policy.exempt_ranges();
        let listed = policy.non_masquerade.iter().chain(&policy.masquerade).copied().chain(policy.exempt_link_local());
        let edges = listed.map(|net| (net.network(), net.broadcast())).chain(ranges.iter().copied());
        for address in edges.flat_map(<[_; 2]>::from).flat_map(with_neighbours) {
            let exempt = ranges.iter().any(|&(first, last)| (first..=last).contains(&address));
            prop_assert_eq!(exempt, !policy.verdict(address).masquerade, "{}", address);
        }
    }

    #[test]
    fn ranges_are_sorted_and_neither_touch_nor_span_families(policy in policy()) {
        let ranges = policy.exempt_ranges();
        prop_assert!(ranges.iter().all(|(first, last)| first <= last && first.is_ipv4() == last.is_ipv4()));
        prop_assert!(ranges.windows(2).all(|pair| with_neighbours(pair[0].1)[2] < pair[1].0));
    }

    #[test]
    fn a_policy_written_as_json_or_yaml_reads_back(policy in policy()) {
        let json = serde_json::json!({
            "nonMasqueradeCIDRs": policy.non_masquerade, "masqueradeCIDRs": policy.masquerade,
            "masqLinkLocal": policy.masq_link_local, "masqLinkLocalIPv6": policy.masq_link_local_ipv6,
        });
        for text in [json.to_string(), format!("---\n{json:#}")] {
            prop_assert_eq!(read(text).unwrap().policy.exempt_ranges(), policy.exempt_ranges());
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 10_000, ..berth_proto::seeded() })]

    #[test]
    fn a_damaged_file_gives_a_policy_or_one_short_line(bytes in damaged_file()) {
        let unwrapped = files_in_manifest("config", &bytes).and_then(|files| parse(&files.unwrap_or_default(), &DUAL_STACK));
        for outcome in [read(&bytes), unwrapped] {
            for message in outcome.map_or_else(|error| vec![error.to_string()], |parsed| parsed.warnings) {
                prop_assert!(message.starts_with("config") && message.contains("; "), "{}", message);
                prop_assert!(message.len() < 3000 && !message.contains(char::is_control), "{}", message);
            }
        }
    }
}
