//! What ends a lease early, and what the egress programs do besides learning.

use berth_tests::lab::{Crafted, Protocol};

use crate::rig::{Context, FROM_NET, FROM_POD, MARK, NEXT, Rig, TO_NET, TO_POD, Terms, each_leased, flows};

fn reversed(packet: &Crafted) -> Crafted {
    Crafted { source: packet.destination, destination: packet.source, ..packet.clone() }
}

#[test]
fn syn_fin_and_rst_end_their_lease_and_resets_are_counted() {
    each_leased(|rig, from, to| {
        let flags =
            [(Crafted::SYN, 0), (Crafted::FIN | Crafted::ACK, 0), (Crafted::RST, 1), (Crafted::RST | Crafted::ACK, 1)];
        for (tcp_flags, resets) in flags.into_iter().filter(|_| from.protocol == Protocol::Tcp) {
            rig.lease(from, to, Terms::default());
            let before = rig.resets();
            rig.run(FROM_NET, &Crafted { tcp_flags, ..from.clone() }.frame());
            rig.assert_passes("a segment after the end", &from.frame());
            assert_eq!(rig.resets() - before, resets);
        }
    });
}

#[test]
fn an_unmarked_packet_from_the_stack_ends_the_lease_of_its_replies_and_no_other() {
    each_leased(|rig, from, to| {
        for program in [TO_POD, TO_NET] {
            for way in [0, 1] {
                rig.lease(from, to, Terms { way, ..Terms::default() });
                let mut unrelated = reversed(from);
                unrelated.source.set_port(444);
                rig.run(program, &unrelated.frame());
                rig.run_with(program, &reversed(from).frame(), Context { mark: MARK, ..Context::default() });
                rig.assert_repeats(&from.frame(), &to.frame());

                rig.run(program, &reversed(from).frame());
                rig.assert_passes("a revoked lease", &from.frame());
            }
        }
    });
}

#[test]
fn egress_clears_its_own_mark_bit_and_changes_nothing_else() {
    let mut rig = Rig::new();
    for (packet, _) in flows() {
        let mut not_ip = packet.frame();
        not_ip[12..14].copy_from_slice(&[0x08, 0x06]);
        for (program, frame) in [(TO_POD, packet.frame()), (TO_NET, packet.frame()), (TO_NET, not_ip)] {
            for mark in [0, MARK, 0x1000, u32::MAX] {
                let outcome = rig.run_with(program, &frame, Context { mark, ..Context::default() });
                assert_eq!((outcome.verdict, outcome.context.mark, &outcome.frame), (NEXT, mark & !MARK, &frame));
            }
        }
    }
}

#[test]
fn a_marked_packet_that_only_looks_like_the_noted_one_earns_no_lease() {
    let mut rig = Rig::new();
    for (from, to) in flows() {
        rig.run(FROM_POD, &from.frame());
        rig.run_with(TO_NET, &to.frame(), Context { mark: MARK, ..Context::default() });
        rig.assert_passes("the next packet", &from.frame());
    }
}
