//! The flags that govern the fast path.

use berth_tests::lab::{Family, Launch, Node, Pair, Protocol, wait_for};

use crate::world::{CHAT, Mode, World, chat};

#[test]
fn the_only_mark_on_packets_is_the_chosen_bit() {
    for (args, bit) in [(&[][..], "0x1000"), (&["--fast-path-mark=0x100000"], "0x100000")] {
        let world = World::on(Node::new(), Mode::On, args);
        let pod = world.pod();
        world.foreign_rules("postrouting", &format!("meta mark {bit} counter name seen accept\nmeta mark != 0 drop"));
        world
            .in_both_families(|world, family| Protocol::BOTH.map(|protocol| world.masqueraded(&pod, protocol, family)));
        assert!(world.seen() > 0);
    }
}

#[test]
fn packets_bound_for_a_device_that_is_not_hooked_are_not_marked() {
    let world = World::new(Mode::On);
    let hooked = world.pod();
    let other = world.node.add_pod_with(|call| call.annotation("berth.dev/fast-path", "false"));
    world.foreign_rules(
        "postrouting",
        &format!("oifname {} meta l4proto tcp meta mark != 0 counter name seen", other.host_interface()),
    );
    world.in_both_families(|_, family| chat(&Pair::open(Protocol::Tcp, &hooked, &other, other.ip(family))));
    assert_eq!(world.seen(), 0);
}

#[test]
fn status_names_the_hook_and_the_uplink() {
    let world = World::new(Mode::Clsact);
    let status = world.agent.wait_condition("FastPath", "True", "Attached");
    assert_eq!(status["fastPath"]["hook"], "clsact");
    assert_eq!(status["fastPath"]["uplinks"], serde_json::json!(["eth0"]));
    assert!(world.node.sh("tc filter show dev eth0 ingress").contains("bpf"));
}

/// The packets of one chat that a firewall rule sees.
fn seen_by_the_firewall(world: &World, pair: &Pair) -> u64 {
    let before = world.seen();
    chat(pair);
    world.seen() - before
}

#[test]
fn a_carried_flow_skips_the_firewall_until_the_fast_path_is_turned_off() {
    for mode in [Mode::On, Mode::Clsact] {
        let mut world = World::new(mode);
        let pod = world.pod();
        world.foreign_rules("forward", "meta l4proto udp counter name seen");
        let pairs = world.in_both_families(|world, family| world.masqueraded(&pod, Protocol::Udp, family));
        world.agent.terminate();
        for pair in &pairs {
            wait_for("leases to be renewed with no agent", || seen_by_the_firewall(&world, pair) < CHAT);
        }
        world.agent = Mode::Off.agent(&world.node).start();
        world.agent.wait_condition("FastPath", "False", "Disabled");
        for pair in &pairs {
            assert_eq!(seen_by_the_firewall(&world, pair), 2 * CHAT);
        }
    }
}

/// An agent whose bpffs cannot be made: the path lies under a file.
fn without_bpffs(node: &Node, mode: &str) -> Launch {
    node.agent().args(["--fast-path", mode, "--bpffs", &node.config().join("bpf").to_string_lossy()])
}

#[test]
fn auto_carries_on_with_nftables_and_says_why() {
    let node = Node::new();
    let agent = without_bpffs(&node, "auto").start();
    let status = agent.wait_condition("FastPath", "False", "Unsupported");
    assert!(status.message("FastPath").contains("ip-masq-agent/bpf"), "{status}");
    agent.wait_condition("Programmed", "True", "InSync");
    let world = World { mode: Mode::Off, agent, node };
    let pod = world.pod();
    for family in Family::BOTH {
        world.masqueraded(&pod, Protocol::Tcp, family);
    }
}

#[test]
fn on_exits_where_the_fast_path_cannot_run_and_says_why() {
    let node = Node::new();
    let mut agent = without_bpffs(&node, "on").spawn();
    assert_eq!(agent.wait_exit().code(), Some(1));
    assert!(agent.log().contains("ip-masq-agent/bpf"));
}
