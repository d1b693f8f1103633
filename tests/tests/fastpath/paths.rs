//! Every way that a flow can take through a node.

use std::net::{IpAddr, SocketAddr};

use berth_tests::lab::{Capture, Family, Listener, Node, Pair, Pod, Protocol};
use serde_json::json;

use crate::world::{Mode, World, chat, chat_sized, cluster_ip, invisible, listen};

/// Checks the source that the server sees, and that small and large messages take the fast path.
#[track_caller]
fn check(world: &World, pod: &Pod, pair: &Pair, source: IpAddr) {
    assert_eq!(pair.source().ip(), source);
    world.carries(pod, || chat(pair));
    world.carries(pod, || chat_sized(pair, 1300));
}

#[test]
fn flows_to_and_from_the_outside_keep_their_translation() {
    invisible(|world, family| {
        let (pod, outside) = (world.pod(), &world.node.outside);
        for protocol in Protocol::BOTH {
            check(world, &pod, &Pair::open(protocol, &pod, outside, family.masqueraded()), world.node.ip(family));
            check(world, &pod, &Pair::open(protocol, &pod, outside, family.exempt()), pod.ip(family));
            check(world, &pod, &Pair::open(protocol, outside, &pod, pod.ip(family)), family.gateway());
        }
    });
}

#[test]
fn pods_reach_each_other_directly_and_through_a_service() {
    invisible(|world, family| {
        let (client, backend) = (world.pod(), world.pod());
        for protocol in Protocol::BOTH {
            check(world, &client, &Pair::open(protocol, &client, &backend, backend.ip(family)), client.ip(family));

            let server = listen(&backend, protocol, family);
            world.serve(cluster_ip(family), server.address);
            let mut capture = Capture::start(&client, "eth0");
            check(world, &backend, &server.pair(&client, None, cluster_ip(family)), client.ip(family));
            let from = |source| capture.packets().iter().filter(|packet| packet.source == source).count();
            let [service, direct] = [cluster_ip(family), server.address].map(from);
            assert!(service > 0 && direct == 0, "{service} replies came from the Service, {direct} from its backend");
        }
    });
}

#[test]
fn a_pod_reaches_itself_through_its_service() {
    invisible(|world, family| {
        let pod = world.pod();
        for protocol in Protocol::BOTH {
            let server = listen(&pod, protocol, family);
            world.serve(cluster_ip(family), server.address);
            let pair = server.pair(&pod, None, cluster_ip(family));
            assert_ne!(pair.source().ip(), pod.ip(family));
            world.carries(&pod, || chat(&pair));
        }
    });
}

#[test]
fn a_node_port_translates_both_addresses() {
    invisible(|world, family| {
        let pod = world.pod();
        let node_port = SocketAddr::new(world.node.ip(family), 30080);
        for protocol in Protocol::BOTH {
            let server = listen(&pod, protocol, family);
            world.serve(node_port, server.address);
            let pair = server.pair(&world.node.outside, None, node_port);
            assert_ne!(pair.source().ip(), family.gateway());
            world.carries(&pod, || chat(&pair));
        }
    });
}

#[test]
fn a_host_port_of_the_portmap_plugin_reaches_its_pod() {
    Mode::each(|mode| {
        let world = World::new(mode);
        let pod = world.pod();
        let mappings =
            Protocol::BOTH.map(|protocol| json!({"hostPort": 8080, "containerPort": 80, "protocol": protocol.name()}));
        let portmap = world.node.cni("ADD", &pod).plugin("portmap").set("prevResult", pod.result.clone());
        portmap.runtime_config("portMappings", json!(mappings)).run().ok();
        world.in_both_families(|world, family| {
            for protocol in Protocol::BOTH {
                let server = Listener::bind(protocol, &pod, SocketAddr::new(pod.ip(family), 80));
                let pair = server.pair(&world.node.outside, None, SocketAddr::new(world.node.ip(family), 8080));
                check(world, &pod, &pair, family.gateway());
            }
        })
    });
}

fn across_nodes(tunnel: &str, peers: &str) {
    Mode::each(|mode| {
        let [a, b] = Node::several();
        let [agent_a, agent_b] = [(&a, &b), (&b, &a)]
            .map(|(own, peer)| mode.agent(own).peered(own, peer).args(["--tunnel", tunnel]).start());
        let (near, far) = (World { mode, agent: agent_a, node: a }, World { mode, agent: agent_b, node: b });
        for world in [&near, &far] {
            world.agent.wait_status("the peer's routes", |status| status["peers"][peers].as_u64() > Some(0));
        }
        let (client, server) = (near.pod(), far.pod());
        near.foreign_rules("postrouting", "udp dport 4789 meta mark != 0 counter name seen");
        let mut wire = Capture::start(&near.node, "eth0");
        near.in_both_families(|near, family| {
            for protocol in Protocol::BOTH {
                let pair = Pair::open(protocol, &client, &server, server.ip(family));
                check(near, &client, &pair, client.ip(family));
                far.carries(&server, || chat_sized(&pair, if protocol == Protocol::Tcp { 30_000 } else { 64 }));
            }
        });
        let wrapped = wire.packets().iter().any(|packet| packet.destination.port() == 4789);
        let bare = wire.packets().iter().any(|packet| packet.destination.ip() == server.ip(Family::V4));
        assert_eq!((wrapped, bare), (tunnel == "always", tunnel != "always"));
        assert_eq!(near.seen(), 0, "the mark leaked onto the tunnel's outer packets");
    });
}

#[test]
fn pods_on_two_nodes_talk_over_direct_routes() {
    across_nodes("never", "direct");
}

#[test]
fn pods_on_two_nodes_talk_through_vxlan_whose_packets_stay_unmarked() {
    across_nodes("always", "tunnelled");
}
