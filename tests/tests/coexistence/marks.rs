//! Other programs' packet and conntrack marks.

use std::io::Read;
use std::net::{Shutdown, SocketAddr};

use berth_tests::lab::{Family, Listener, Node, Pair, Protocol, deliver};

fn counted(node: &Node, counter: &str) -> u64 {
    node.json(&format!("nft -j list counter inet other {counter}"))["nftables"][1]["counter"]["packets"]
        .as_u64()
        .unwrap()
}

/// Sends data each way, before and after a half close, then ends with a RST or a FIN.
fn live_and_die(pair: Pair, by_reset: bool) {
    (0..40).for_each(|_| pair.round_trip(&[7; 500]).unwrap());
    if by_reset {
        pair.client.set_linger(Some(std::time::Duration::ZERO)).unwrap();
        drop(pair.client);
        return assert!((&pair.server).read(&mut [0]).is_err());
    }
    pair.client.shutdown(Shutdown::Write).unwrap();
    assert_eq!((&pair.server).read(&mut [0]).unwrap(), 0);
    (0..10).for_each(|_| deliver(&pair.server, &pair.client, b"after the FIN").unwrap());
}

#[test]
fn whole_marks_that_are_saved_and_restored_stay_as_their_owner_set_them() {
    let node = Node::new();
    let agent = node.agent().start();
    let pod = node.add_pod();
    agent.wait_hooked(&pod);
    for (mark, family) in [0, 1, 0x2000, 0x3001].into_iter().flat_map(|mark| Family::BOTH.map(|family| (mark, family)))
    {
        let server = Listener::bind(Protocol::Tcp, &pod, SocketAddr::new(pod.ip(family), 0));
        let is_tested = format!("meta l4proto tcp ct original proto-dst {}", server.address.port());
        node.nft(&format!(
            "add table inet other\ndelete table inet other
             table inet other {{
               counter right {{}}
               counter wrong {{}}
               chain restore {{
                 type filter hook prerouting priority mangle
                 {is_tested} ct state new ct mark set {mark}
                 {is_tested} meta mark set ct mark
               }}
               chain save {{
                 type filter hook postrouting priority mangle
                 {is_tested} meta mark {mark} ct mark {mark} counter name right ct mark set meta mark return
                 {is_tested} ct state established counter name wrong
               }}
             }}"
        ));
        for by_reset in [false, true] {
            let pair = server.pair(&node.outside, None, server.address);
            let ((), traffic) = agent.traffic_during(&pod, || live_and_die(pair, by_reset));
            assert!(mark == 0 || traffic.fast() == 0, "marked packets took the fast path");
        }
        assert!(counted(&node, "right") > 0 && counted(&node, "wrong") == 0, "with the mark {mark:#x} in {family:?}");
    }
}
