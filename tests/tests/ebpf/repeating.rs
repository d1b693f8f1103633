//! A packet with a live lease comes out as if it had been built for its new addresses.

use std::net::{IpAddr, SocketAddr};

use berth_ebpf_types::{FAST, INTO_POD, RECEIVED, SENT, STACK};
use berth_tests::lab::{Crafted, Family, Protocol};
use fastrand::Rng;

use crate::rig::{
    Context, DEVICE, FROM_NET, FROM_POD, NEXT, OUT_DEVICE, REDIRECT, Rig, TO_POD, Terms, each_leased, flows, forwarded,
};

/// Favours the bytes that make sums carry.
fn bytes<const N: usize>(rng: &mut Rng) -> [u8; N] {
    std::array::from_fn(|_| [0, 0xff, rng.u8(..)][rng.usize(..3)])
}

fn endpoint(rng: &mut Rng, family: Family) -> SocketAddr {
    SocketAddr::new(
        family.pick(IpAddr::from(bytes::<4>(rng)), IpAddr::from(bytes::<16>(rng))),
        u16::from_ne_bytes(bytes(rng)),
    )
}

/// Translates the address, the port, both or neither.
fn translate(rng: &mut Rng, old: SocketAddr) -> SocketAddr {
    let new = endpoint(rng, Family::of(old.ip()));
    SocketAddr::new(if rng.bool() { new } else { old }.ip(), if rng.bool() { new } else { old }.port())
}

#[test]
fn random_translations_match_a_full_recomputation() {
    let (mut rig, rng) = (Rig::new(), &mut Rng::with_seed(1));
    for _ in 0..4000 {
        let (family, protocol) = (Family::BOTH[rng.usize(..2)], Protocol::BOTH[rng.usize(..2)]);
        let payload = bytes::<80>(rng);
        let from = Crafted {
            ttl: rng.u8(2..),
            tos: rng.u8(..),
            tcp_flags: Crafted::ACK | rng.u8(..) & 0xe8,
            tcp_sequence: rng.u32(..),
            ..Crafted::new(protocol, endpoint(rng, family), endpoint(rng, family), &payload[..rng.usize(..=80)])
        };
        let to = forwarded(&from, translate(rng, from.source), translate(rng, from.destination));
        let out_device = OUT_DEVICE | if rng.bool() { INTO_POD } else { 0 };
        rig.set_epoch(rng.u64(..));
        rig.lease(&from, &to, Terms { out_device, way: rng.usize(..2), ..Terms::default() });
        rig.assert_repeats(&from.frame(), &to.frame());
    }
}

#[test]
fn a_checksum_that_is_or_becomes_zero_is_written_as_its_protocol_demands() {
    each_leased(|rig, from, to| {
        for zeroed in [from, to] {
            // A payload that holds the checksum of the rest brings the sum to zero.
            let with =
                |packet: &Crafted, payload: &[u8]| Crafted { payload: payload.to_vec(), ..packet.clone() }.frame();
            let payload = &with(zeroed, &[0, 0])[from.checksum_at()..][..2];
            let expected = if from.protocol == Protocol::Udp { [0xff; 2] } else { [0; 2] };
            assert_eq!(with(zeroed, payload)[from.checksum_at()..][..2], expected);
            rig.assert_repeats(&with(from, payload), &with(to, payload));
        }
    });
}

#[test]
fn a_datagram_without_a_checksum_gets_none() {
    each_leased(|rig, from, to| {
        if from.protocol == Protocol::Udp {
            let [from, to] = [from, to].map(|packet| {
                let mut frame = packet.frame();
                frame[packet.checksum_at()..][..2].fill(0);
                frame
            });
            rig.assert_repeats(&from, &to);
        }
    });
}

#[test]
fn a_damaged_payload_is_not_given_a_good_checksum() {
    each_leased(|rig, from, to| {
        let [from, to] = [from, to].map(|packet| {
            let mut frame = packet.frame();
            *frame.last_mut().unwrap() ^= 0x40;
            frame
        });
        rig.assert_repeats(&from, &to);
    });
}

#[test]
fn ecn_may_change_within_a_lease_and_is_kept() {
    each_leased(|rig, from, to| {
        for tos in 1..4 {
            rig.assert_repeats(&Crafted { tos, ..from.clone() }.frame(), &Crafted { tos, ..to.clone() }.frame());
        }
    });
}

#[test]
fn a_large_packet_is_judged_by_the_size_of_its_segments() {
    each_leased(|rig, from, to| {
        let [big, expected] = [from, to].map(|packet| Crafted { payload: vec![7; 3000], ..packet.clone() }.frame());
        let fitting = 1500 - (big.len() - 3000 - Crafted::IP) as u32;
        let outcome = rig.run_with(FROM_POD, &big, Context { gso_size: fitting, ..Context::default() });
        assert_eq!((outcome.verdict, outcome.frame), (REDIRECT, expected));
        assert_eq!(rig.run_with(FROM_POD, &big, Context { gso_size: fitting + 1, ..Context::default() }).verdict, NEXT);
    });
}

#[test]
fn a_packet_for_an_uplink_gets_the_priority_that_the_stack_gave() {
    each_leased(|rig, from, to| {
        rig.lease(from, to, Terms { priority: 0x1_0002, ..Terms::default() });
        assert_eq!(rig.run(FROM_POD, &from.frame()).context.priority, 0x1_0002);
    });
}

#[test]
fn each_pods_packets_and_bytes_are_counted_by_direction_and_path() {
    let mut rig = Rig::new();
    let (from, to) = flows().next().unwrap();
    let frame = from.frame();
    let times = |count: u64| [count, count * frame.len() as u64];
    rig.count(DEVICE);
    rig.count(OUT_DEVICE);
    rig.run(FROM_POD, &frame);
    rig.lease(&from, &to, Terms { out_device: OUT_DEVICE | INTO_POD, ..Terms::default() });
    for program in [FROM_POD, FROM_POD, FROM_NET, TO_POD, TO_POD, TO_POD, TO_POD] {
        rig.run(program, &frame);
    }
    assert_eq!(rig.traffic(DEVICE, SENT, STACK), times(1));
    assert_eq!(rig.traffic(DEVICE, SENT, FAST), times(2));
    assert_eq!(rig.traffic(OUT_DEVICE, RECEIVED, FAST), times(3));
    assert_eq!(rig.traffic(DEVICE, RECEIVED, STACK), times(4));
}
