//! Which flows keep their leases.

use std::mem::offset_of;
use std::time::{Duration, Instant};

use aya::maps::{Array, Map, MapData};
use berth_ebpf_types::{LEASE_NS, Lease, V4};
use berth_proto::net::octets;
use berth_tests::lab::{Echo, Family, Flow, Node, Pair, Protocol, released, wait_for};

use crate::world::{CHAT, Mode, World, chat, outlast_leases};

/// A lease may be this short, since its clock is coarse.
const SHORTEST_LEASE: Duration = Duration::from_nanos(LEASE_NS - LEASE_NS / 20);

#[test]
fn a_foreign_transaction_costs_no_flow_its_lease() {
    const CHATS: u64 = 8;
    let world = World::new(Mode::On);
    let pod = world.pod();
    let pair = world.masqueraded(&pod, Protocol::Udp, Family::V4);
    wait_for("a quick run in which the flow takes the stack only to renew its leases", || {
        let start = Instant::now();
        let ((), traffic) = world.agent.traffic_during(&pod, || {
            for _ in 0..CHATS {
                world.foreign_rules("forward", "tcp dport 9 drop");
                chat(&pair);
            }
        });
        let renewals = 1 + start.elapsed().div_duration_f64(SHORTEST_LEASE) as u64;
        renewals < CHATS / 2 && traffic.stack.iter().all(|stack| *stack <= renewals)
    });
}

#[test]
fn a_del_ends_its_own_pods_leases_and_no_others() {
    const WORDS: usize = size_of::<Lease<V4>>() / 8;
    const EXPIRES: usize = offset_of!(Lease<V4>, expires) / 8;
    let world = World::on(Node::new(), Mode::On, &["--fast-path-flows=64"]);
    let pinned = |name| Map::Array(MapData::from_pin(world.node.bpffs().join("berth/maps-1-64").join(name)).unwrap());
    let epoch = Array::<_, u64>::try_from(pinned("EPOCH")).unwrap();
    let mut leases = Array::<_, [[u64; WORDS]; 2]>::try_from(pinned("LEASES4")).unwrap();
    let pods = [world.pod(), world.pod()];
    // Real leases would soon end by themselves. These two fill the last bucket.
    let endless = pods.each_ref().map(|pod| {
        let (source, mut words) = (octets(pod.ip(Family::V4)).try_into().unwrap(), [0; WORDS]);
        (words[0], words[EXPIRES]) = (u32::from_ne_bytes(source).into(), u64::MAX);
        words
    });
    leases.set(63, endless, 0).unwrap();
    let before = epoch.get(&0, 0).unwrap();
    world.node.del_pod(&pods[1]);
    wait_for("the pod's lease to end", || leases.get(&63, 0).unwrap()[1][EXPIRES] == 0);
    assert_eq!((leases.get(&63, 0).unwrap()[0], epoch.get(&0, 0).unwrap()), (endless[0], before));
}

#[test]
fn light_flows_do_not_evict_a_busy_one() {
    World::on(Node::new(), Mode::On, &["--fast-path-flows=8"]).in_both_families(|world, family| {
        let (busy, light) = (world.pod(), world.pod());
        let open = |_| Pair::open(Protocol::Udp, &light, &world.node.outside, family.exempt());
        let others: Vec<_> = (0..40).map(open).collect();
        let pair = Pair::open(Protocol::Udp, &busy, &world.node.outside, family.exempt());
        wait_for("a run, within one lease, in which the busy flow never takes the stack", || {
            // A place that is free goes to whoever asks first, so each try starts from an empty table.
            outlast_leases();
            chat(&pair);
            let ((), traffic) = world.agent.traffic_during(&busy, || {
                others.iter().for_each(|it| it.round_trip(b"light").unwrap());
                chat(&pair);
            });
            traffic.stack == [0, 0] && traffic.fast == [CHAT, CHAT]
        });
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
