//! Single values: ranges, limits, durations, addresses and ports.

use std::time::Duration;

use super::*;
use crate::masquerade::{PortRanges, duration};

fn listing(item: &str) -> String {
    format!("nonMasqueradeCIDRs:\n- '{item}'\n")
}

#[test]
fn a_bad_range_is_refused_with_its_cure() {
    for (item, cure) in [
        ("172.16.5.4/12", "172.16.0.0/12"),
        ("fd00::1/8", "fd00::/8"),
        ("192.0.2.9", "192.0.2.9/32"),
        ("fd00::9", "fd00::9/128"),
        ("10.0.0.0/33", "0 to 32"),
        ("10.0.0.0/+8", "0 to 32"),
        ("fd00::/129", "0 to 128"),
        ("10.0.0.0/255.255.0.0", "10.0.0.0/16"),
        ("10.0.256.0/24", "over 255"),
        ("10.01.0.0/16", "10.1.0.0"),
        (" 10.0.0.0/8,", "stray characters"),
        ("10.0.0.0/8\u{200b}", "\\u{200b}"),
        ("10.0.0.0/8, 11.0.0.0/8", "several ranges"),
        ("10/8", "not a CIDR"),
        ("fe80::%eth0/64", "not a CIDR"),
        ("::ffff:0:0/96", "every IPv4 address"),
    ] {
        assert_refused(listing(item), &["line 2", cure]);
    }
}

#[test]
fn odd_ranges_that_go_accepts_are_read_as_go_does_with_a_warning() {
    for item in ["10.0.0.0/008", "::ffff:10.0.0.0/104", "::FFFF:a00:0/104"] {
        assert_eq!(exempt(listing(item)), "10.0.0.0/8");
        assert_warns(&listing(item), &["is read as 10.0.0.0/8"]);
    }
    assert_eq!(read(listing("FD00:0000::/8")).unwrap().warnings, [""; 0]);
}

#[test]
fn ipv6_values_need_the_flag() {
    for text in [&listing("fd00::/8"), "masqueradeCIDRs: [fd00::/8]", "snatAddresses: [fd00::1]"] {
        let error = parse(&[(String::new(), text.into())], &Options::default()).unwrap_err();
        assert_mentions(&error.to_string(), &["--enable-ipv6"]);
    }
}

#[test]
fn an_empty_or_null_list_replaces_the_defaults() {
    assert_eq!(exempt("nonMasqueradeCIDRs: []"), "");
    assert_eq!(exempt("nonMasqueradeCIDRs:"), "");
    assert_warns("nonMasqueradeCIDRs:", &["is empty"]);
}

#[test]
fn an_empty_item_keeps_the_default_in_its_place_as_in_go() {
    let text = "nonMasqueradeCIDRs:\n- 100.64.0.0/10\n-\n";
    assert_eq!(exempt(text), "100.64.0.0/10 172.16.0.0/12");
    assert_warns(text, &["line 3", "172.16.0.0/12"]);
    assert_refused("nonMasqueradeCIDRs: [1.0.0.0/8, 2.0.0.0/8, 3.0.0.0/8, ~]", &["is empty"]);
}

#[test]
fn every_bad_value_is_named_at_once() {
    let text = "nonMasqueradeCIDRs:\n- RANGE\n- 5\nmasqLinkLocal: 'true'\nresyncInterval: 45\ncidrLimit: 1.5\n";
    assert_refused(text, &["line 2: \"RANGE\"", "line 3", "line 4", "without quotes", "write 45s", "line 6"]);
}

#[test]
fn cidr_limit_takes_yaml_numbers_and_counts_repeats_and_defaults() {
    let nine = format!("nonMasqueradeCIDRs: [{}]\n", "10.0.0.0/8,".repeat(9));
    for limit in
        ["9", "+9", "011", "09", "0x9", "0X9", "9_", "0o11", "0b1001", "1_0", "9.0", "1e3", ".9e1", "!!int '9'", "~"]
    {
        assert_eq!(exempt(format!("{nine}cidrLimit: {limit}")), "10.0.0.0/8", "{limit}");
    }
    for limit in ["8", "010", "-9", "'9'", "9.5", "1e19", "1:00", ".inf", "!!str 9", "0x-9"] {
        assert_refused(format!("{nine}cidrLimit: {limit}"), &["line 2", "cidrLimit"]);
    }
    assert_refused("cidrLimit: 2", &["has 3"]);
    assert_eq!(exempt("cidrLimit: 0\nnonMasqueradeCIDRs: []"), "");
}

#[test]
fn durations_are_read_as_go_reads_them() {
    for (text, millis) in [
        ("1h30m", 5_400_000),
        ("1.5h", 5_400_000),
        ("+.5s", 500),
        ("2.s1s", 3000),
        ("1000us1000\u{b5}s1000\u{3bc}s1000000ns", 4),
        ("1.0000000000000000000000009s", 1000),
        ("-0", 0),
        ("-5m", 0),
    ] {
        assert_eq!(duration::parse(text), Some(Duration::from_millis(millis)), "{text}");
    }
    for text in
        ["", "-", "s", ".s", "00", "60", "1d", "1s0", "++1s", "1S", "1 s", "1m-1s", "1.2.3s", "1e3s", "2562048h"]
    {
        assert_eq!(duration::parse(text), None, "{text}");
    }
}

#[test]
fn a_resync_interval_under_a_second_is_raised_and_a_missing_value_refused() {
    for text in ["resyncInterval: 0s", "resyncInterval: '0'", "resyncInterval: -1h", "resyncInterval: 5ms"] {
        assert_eq!(read(text).unwrap().policy.resync_interval, Duration::from_secs(1));
        assert_warns(text, &["raised to 1s"]);
    }
    assert_refused("resyncInterval:", &["is empty", "60s"]);
    assert_refused("resyncInterval: 0", &["write 0s"]);
}

#[test]
fn there_is_one_usable_snat_address_per_family() {
    let policy = read("snatAddresses: [2001:db8::1, 192.0.2.1, 192.0.2.1]").unwrap().policy;
    assert_eq!(words(&policy.snat), "192.0.2.1 2001:db8::1");
    assert_refused("snatAddresses: [192.0.2.1, 192.0.2.2]", &["one per family"]);
    assert_refused("snatAddresses: [192.0.2.1/32]", &["is a range"]);
    for address in ["0.0.0.0", "127.0.0.1", "224.0.0.1", "255.255.255.255", "::"] {
        assert_refused(format!("snatAddresses: ['{address}']"), &["cannot be a packet's source"]);
    }
}

#[test]
fn the_longest_prefix_decides_and_a_hole_wins_a_tie() {
    let text = "nonMasqueradeCIDRs: [10.0.0.0/8, 10.1.2.0/24, 11.0.0.0/8]\n\
                masqueradeCIDRs: [10.1.0.0/16, 11.0.0.0/8, 169.254.7.7/32]";
    assert_warns(text, &["11.0.0.0/8 is in both lists"]);
    let policy = read(text).unwrap().policy;
    for (address, masquerade, rule) in [
        ("10.0.0.1", false, "nonMasqueradeCIDRs 10.0.0.0/8"),
        ("10.1.0.1", true, "masqueradeCIDRs 10.1.0.0/16"),
        ("10.1.2.1", false, "nonMasqueradeCIDRs 10.1.2.0/24"),
        ("11.0.0.1", true, "masqueradeCIDRs 11.0.0.0/8"),
        ("169.254.7.7", true, "masqueradeCIDRs 169.254.7.7/32"),
        ("fe80::1", false, "link-local fe80::/10"),
        ("2001:db8::1", true, "in no listed range"),
    ] {
        let verdict = policy.verdict(address.parse().unwrap());
        assert_eq!((verdict.masquerade, verdict.rule.to_string().as_str()), (masquerade, rule));
    }
}

#[test]
fn port_ranges_are_numbers_or_ordered_pairs() {
    assert_eq!("".parse(), Ok(PortRanges::default()));
    assert_eq!("1024-29999,+080".parse(), Ok(PortRanges(vec![(1024, 29999), (80, 80)])));
    assert_mentions(&"9-1".parse::<PortRanges>().unwrap_err(), &["write 1-9"]);
    for text in ["1,", "-1", "1-2-3", "65536", "http", "1:2", &["1"; 257].join(",")] {
        assert!(text.parse::<PortRanges>().is_err(), "{text}");
    }
}
