//! Which flows keep their leases.

use std::time::Instant;

use berth_ebpf_types::LEASE_NS;
use berth_tests::lab::{Echo, Family, Flow, Node, Pair, Pod, Protocol, released, wait_for};

use crate::world::{Mode, World, chat};

/// Requires that the pod's one flow takes the stack only to renew its leases, though `disturb` runs before each chat.
#[track_caller]
fn assert_undisturbed(world: &World, pod: &Pod, pair: &Pair, mut disturb: impl FnMut()) {
    const CHATS: u64 = 8;
    wait_for("a run that is quick enough to tell", || {
        let start = Instant::now();
        let ((), traffic) = world.agent.traffic_during(pod, || (0..CHATS).for_each(|_| (disturb(), chat(pair)).1));
        let renewals = 1 + start.elapsed().as_nanos() as u64 / (LEASE_NS - LEASE_NS / 20);
        renewals < CHATS / 2 && traffic.stack.iter().all(|stack| *stack <= renewals)
    });
}

#[test]
fn a_foreign_transaction_costs_no_flow_its_lease() {
    let world = World::new(Mode::On);
    let pod = world.pod();
    let pair = world.masqueraded(&pod, Protocol::Udp, Family::V4);
    assert_undisturbed(&world, &pod, &pair, || world.foreign_rules("forward", "tcp dport 9 drop"));
}

#[test]
fn a_del_ends_its_own_pods_leases_and_no_others() {
    let world = World::new(Mode::On);
    let pod = world.pod();
    let pair = world.masqueraded(&pod, Protocol::Udp, Family::V6);
    assert_undisturbed(&world, &pod, &pair, || world.node.del_pod(&world.node.add_pod()));
}

#[test]
fn light_flows_do_not_evict_a_busy_one() {
    World::on(Node::new(), Mode::On, &["--fast-path-flows=8"]).in_both_families(|world, family| {
        let (busy, light) = (world.pod(), world.pod());
        let open = |_| Pair::open(Protocol::Udp, &light, &world.node.outside, family.exempt());
        let others: Vec<_> = (0..40).map(open).collect();
        let pair = Pair::open(Protocol::Udp, &busy, &world.node.outside, family.exempt());
        assert_undisturbed(world, &busy, &pair, || others.iter().for_each(|it| it.round_trip(b"light").unwrap()));
    });
}

#[test]
fn an_upgrade_and_a_rollback_resize_the_table_under_traffic_and_the_upgrade_keeps_the_counters() {
    let node = Node::new();
    let old = |node: &Node| Mode::On.agent(node).program(released("berth")).start();
    let mut world = World { mode: Mode::On, agent: old(&node), node };
    let (pod, server) = (world.pod(), Echo::start(&world.node.outside, Family::V4.masqueraded()));
    let flow = Flow::start(&pod, Protocol::Udp, server.address);
    let counted = |world: &World| world.agent.status().attachment(&pod)["traffic"]["sent"]["fastPackets"].as_u64();
    flow.advance(1000);
    flow.stop().assert_unbroken();
    let before = counted(&world);
    world.agent.terminate();
    world.agent = Mode::On.agent(&world.node).start();
    world.wait_state(&pod, "Hooked");
    assert!(before > Some(500) && counted(&world) == before, "{before:?}");

    let flow = Flow::start(&pod, Protocol::Udp, server.address);
    for start in [old, |node: &Node| Mode::On.agent(node).start()] {
        world.agent.terminate();
        world.agent = start(&world.node);
        world.wait_state(&pod, "Hooked");
        world.masqueraded(&pod, Protocol::Tcp, Family::V4);
    }
    flow.stop().assert_unbroken();
}
