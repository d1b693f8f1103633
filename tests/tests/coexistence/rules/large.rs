//! The table of a node with hundreds of peers.

use berth_tests::lab::{Echo, Family, Launch, Node, Protocol, source_seen};
use serde_json::json;

use super::support::listed;
use crate::ask;

#[test]
fn the_blocks_of_many_nodes_are_hashed_and_spared_the_masquerade_until_a_rollback_is_prepared() {
    let [node, peer] = Node::several();
    let others = (0..300)
        .map(|n| format!("--peer=198.18.{0}.{1}=10.{2}.{1}.0/24,fd00:7:{n}::/64", n / 200, n % 200 + 1, 10 + n / 200));
    let launch: Launch = node.agent().peered(&node, &peer).args(others);
    let (mut agent, _peers_agent) = (launch.clone().start(), peer.agent().peered(&peer, &node).start());
    let (client, server) = (node.add_pod(), peer.add_pod());
    let assert_spared = || {
        for family in Family::BOTH {
            let echo = Echo::start(&server, server.ip(family));
            assert_eq!(source_seen(&client, Protocol::Tcp, echo.address).unwrap().ip(), client.ip(family));
            let answer = ask(&node, &format!("explain {} {}", client.ip(family), server.ip(family))).to_string();
            assert!(answer.contains("another node's pod range"), "{answer}");
        }
    };
    assert_spared();
    let table = listed(&node, "nft");
    assert!(table.contains("@pods4_24") && table.contains("@pods6_64") && !table.contains("10.244.2.0/24"), "{table}");

    agent.restart();
    assert_spared();
    assert_eq!((listed(&node, "nft").len(), &agent.status()["repairs"]), (table.len(), &json!({})));

    drop(agent);
    let _agent = launch.args(["--prepare-rollback"]).start();
    assert_spared();
    let table = listed(&node, "nft");
    assert!(!table.contains("pods4_24") && table.contains("10.244.2.0/24"), "{table}");
}
