//! Everything that must go through the stack does so unchanged, even beside a live lease.

use std::ops::Range;

use berth_tests::lab::{Crafted, Family, Protocol};
use fastrand::Rng;

use crate::rig::{Context, FROM_NET, FROM_POD, NEXT, REDIRECT, TO_NET, TO_POD, Terms, each_leased};

const IP: usize = Crafted::IP;

/// Where a frame holds its addresses and ports.
fn tuple_bytes(packet: &Crafted) -> Range<usize> {
    packet.transport_at() - packet.address_bytes().len()..packet.transport_at() + 4
}

fn patched(packet: &Crafted, at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut frame = packet.frame();
    frame[at..][..bytes.len()].copy_from_slice(bytes);
    frame
}

#[test]
fn a_packet_that_differs_in_any_byte_of_its_tuple_passes() {
    each_leased(|rig, from, _| {
        for at in tuple_bytes(from) {
            rig.assert_passes(&format!("a change of byte {at}"), &patched(from, at, &[from.frame()[at] ^ 1]));
        }
    });
}

#[test]
fn a_lease_serves_one_protocol_on_one_device() {
    each_leased(|rig, from, to| {
        rig.set_epoch(from.checksum_at() as u64);
        rig.lease(from, to, Terms::default());
        let protocol = if from.protocol == Protocol::Tcp { Protocol::Udp } else { Protocol::Tcp };
        rig.assert_passes("the other protocol", &Crafted { protocol, ..from.clone() }.frame());
        rig.lease(from, to, Terms { device: 2, ..Terms::default() });
        rig.assert_passes("another device's lease", &from.frame());
    });
}

#[test]
fn an_expired_torn_or_outdated_lease_is_not_used() {
    each_leased(|rig, from, to| {
        rig.lease(from, to, Terms { seconds_left: 0, ..Terms::default() });
        rig.assert_passes("an expired lease", &from.frame());
        rig.lease(from, to, Terms { torn: true, ..Terms::default() });
        rig.assert_passes("a torn lease", &from.frame());
        rig.lease(from, to, Terms::default());
        // Enough epochs that some put the flow in the same bucket, where only the seal tells.
        for epoch in 1..400 {
            rig.set_epoch(epoch << 8 | from.checksum_at() as u64);
            rig.assert_passes("a lease of another epoch", &from.frame());
        }
        rig.set_epoch(0);
    });
}

#[test]
fn segments_that_change_a_connections_state_pass() {
    each_leased(|rig, from, to| {
        let plain = |flags: &u8| flags & (Crafted::SYN | Crafted::FIN | Crafted::RST | Crafted::ACK) == Crafted::ACK;
        for tcp_flags in (0..=255).filter(|flags| from.protocol == Protocol::Tcp && !plain(flags)) {
            rig.lease(from, to, Terms::default());
            rig.assert_passes(&format!("flags {tcp_flags:#04x}"), &Crafted { tcp_flags, ..from.clone() }.frame());
        }
    });
}

#[test]
fn another_ttl_or_dscp_passes() {
    each_leased(|rig, from, _| {
        for ttl in [0, 1, 63, 65, 255] {
            rig.assert_passes("another TTL", &Crafted { ttl, ..from.clone() }.frame());
        }
        for bit in 2..8 {
            rig.assert_passes("another DSCP", &Crafted { tos: 1 << bit, ..from.clone() }.frame());
        }
    });
}

#[test]
fn a_packet_larger_than_the_stack_has_forwarded_passes() {
    each_leased(|rig, from, to| {
        let length = (from.frame().len() - IP) as u16;
        rig.lease(from, to, Terms { max_len: length, ..Terms::default() });
        rig.assert_repeats(&from.frame(), &to.frame());
        rig.lease(from, to, Terms { max_len: length - 1, ..Terms::default() });
        rig.assert_passes("one byte too many", &from.frame());
    });
}

#[test]
fn fragments_options_extension_headers_and_other_protocols_pass() {
    each_leased(|rig, from, _| {
        let cases: &[(&str, usize, &[u8])] = match from.family() {
            Family::V4 => &[
                ("a first fragment", IP + 6, &[0x20, 0]),
                ("a last fragment", IP + 6, &[0, 1]),
                ("a far fragment", IP + 6, &[0x10, 0]),
                ("options", IP, &[0x46]),
                ("a short header", IP, &[0x44]),
                ("another version", IP, &[0x65]),
                ("a length below the headers", IP + 2, &[0, 27]),
            ],
            Family::V6 => &[("another version", IP, &[0x40]), ("a jumbogram's length", IP + 4, &[0, 0])],
        };
        for (what, at, bytes) in cases {
            rig.assert_passes(what, &patched(from, *at, bytes));
        }
        for protocol in (0..=255).filter(|protocol| ![6, 17].contains(protocol)) {
            rig.assert_passes("another protocol", &patched(from, IP + from.family().pick(9, 6), &[protocol]));
        }
        for ether_type in [[0x08, 0x06], [0x81, 0x00], [0x88, 0x47]] {
            rig.assert_passes("another EtherType", &patched(from, 12, &ether_type));
        }
        if from.protocol == Protocol::Tcp {
            rig.assert_passes("a short TCP header", &patched(from, from.transport_at() + 12, &[4 << 4]));
            rig.assert_passes("TCP options past the end", &patched(from, from.transport_at() + 12, &[15 << 4]));
        }
    });
}

#[test]
fn frames_for_another_host_and_marked_packets_pass() {
    each_leased(|rig, from, _| {
        for mac in [[2, 0, 0, 0, 0, 1], [0xff; 6], [1, 0, 0x5e, 0, 0, 1]] {
            rig.assert_passes("another MAC", &patched(from, 0, &mac));
        }
        let outcome = rig.run_with(FROM_NET, &from.frame(), Context { mark: 0x20, ..Context::default() });
        assert_eq!((outcome.verdict, outcome.context.mark), (NEXT, 0x20));
    });
}

#[test]
fn truncated_packets_pass() {
    each_leased(|rig, from, _| {
        let frame = from.frame();
        // Newer kernels refuse a test run without a whole IP header.
        for length in from.transport_at()..frame.len() {
            rig.assert_passes(&format!("{length} bytes"), &frame[..length]);
        }
    });
}

#[test]
fn a_randomly_damaged_packet_is_passed_untouched_or_has_only_its_headers_rewritten() {
    let rng = &mut Rng::with_seed(2);
    each_leased(|rig, from, to| {
        let mut redirected = 0;
        let tuple = tuple_bytes(from);
        let (original, translated) = (from.frame(), to.frame());
        for _ in 0..1000 {
            rig.lease(from, to, Terms::default());
            let mut frame = original.clone();
            for _ in 0..rng.usize(1..4) {
                frame[rng.usize(IP..original.len())] = rng.u8(..);
            }
            let outcome = rig.run(FROM_POD, &frame);
            if outcome.verdict == REDIRECT {
                redirected += 1;
                assert_eq!(frame[tuple.clone()], original[tuple.clone()]);
                assert_eq!(outcome.frame[tuple.clone()], translated[tuple.clone()]);
                assert_eq!(outcome.frame[from.checksum_at() + 2..], frame[from.checksum_at() + 2..]);
            } else {
                assert_eq!((outcome.verdict, &outcome.frame), (NEXT, &frame));
            }
            for program in [TO_POD, TO_NET] {
                let outcome = rig.run(program, &frame);
                assert_eq!((outcome.verdict, &outcome.frame), (NEXT, &frame));
            }
        }
        assert!((1..1000).contains(&redirected), "{redirected} packets were redirected");
    });
}
