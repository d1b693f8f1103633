//! Two agents in lab nodes against a real API server, with made-up Node objects and no kubelet.

use berth_tests::cluster::{KernelWrites, MadeUpNode, Rig, pod_on};
use berth_tests::lab::{Capture, Echo, Family, Node, Pod, Protocol, condition, source_seen, wait_for, wait_some};
use berth_tests::scenarios;
use serde_json::json;

use crate::api_faults;

scenarios! {
    agents_follow_the_api_and_outlast_it(|| Rig::start().with_nodes(["own", "peer"])) {
        in_turn {
            pods_on_two_nodes_reach_each_other,
            an_agent_watches_only_its_own_nodes_pods,
            routes_come_and_go_with_nodes,
            routes_follow_a_nodes_address_and_block,
            heartbeats_cost_no_kernel_write_and_no_api_write,
            a_node_that_moves_behind_a_router_is_reached_through_vxlan,
            api_faults::pods_start_and_stop_while_the_api_server_hangs,
            api_faults::a_throttled_agent_serves_pods_says_so_and_removes_nothing,
            api_faults::an_agent_restarts_without_the_api_server_and_removes_nothing,
            a_node_that_comes_back_with_another_block_gives_it_to_new_pods,
            a_node_without_a_block_says_so_until_it_gets_one,
        }
    }
}

pub fn pods_on_two_nodes_reach_each_other(Rig { nodes: [own, peer], .. }: &Rig<2>) {
    for family in Family::BOTH {
        let server = Echo::start(peer.client(), peer.client().ip(family));
        for protocol in Protocol::BOTH {
            let seen = wait_some("the other node's pod", || source_seen(own.client(), protocol, server.address).ok());
            assert_eq!(seen.ip(), own.client().ip(family));
        }
    }
}

#[track_caller]
pub fn wait_routed(node: &Node, to: &MadeUpNode, routed: bool) {
    for family in Family::BOTH {
        let what = format!("the {family:?} route to {} to {}", to.name, if routed { "come" } else { "go" });
        wait_for(&what, || to.route_in(node, family).is_empty() != routed);
    }
}

/// Has a Node join and leave. The agent has then seen every earlier change to Nodes.
fn visit(Rig { nodes: [own, _], api, .. }: &Rig<2>, index: u16) {
    let visitor = MadeUpNode::remote(index);
    visitor.create(api);
    wait_routed(&own.node, &visitor, true);
    api.delete(&visitor.path());
    wait_routed(&own.node, &visitor, false);
}

/// Whether the agent's rules or routes still name the node.
fn mentions(node: &Node, other: &MadeUpNode) -> bool {
    let state = node.sh("nft list table inet berth; ip route show table all; ip -6 route show table all; bridge fdb");
    let addresses = other.addresses.into_iter().chain(other.blocks.map(|block| block.addr()));
    addresses.into_iter().any(|address| state.contains(&address.to_string()))
}

fn an_agent_watches_only_its_own_nodes_pods(Rig { nodes: [own, peer], api, .. }: &Rig<2>) {
    for member in [own, peer] {
        let (source, selector) =
            (member.node.ip(Family::V4).to_string(), format!("spec.nodeName%3D{}", member.object.name));
        let reads = wait_some("a watch of Pods", || {
            let mut reads = api.agent_requests();
            reads.retain(|request| request.source == source && request.resource == "pods" && !request.is_write());
            reads.iter().any(|request| request.verb == "watch").then_some(reads)
        });
        assert!(reads.iter().all(|request| request.uri.contains(&selector)), "{reads:#?}");
    }
}

fn routes_come_and_go_with_nodes(rig: &Rig<2>) {
    visit(rig, 1);
    wait_for("every trace of the Node to go", || !mentions(&rig.nodes[0].node, &MadeUpNode::remote(1)));
    rig.nodes[0].agent().wait_status("one peer", |status| status["peers"] == json!({"direct": 1, "tunnelled": 0}));
}

fn routes_follow_a_nodes_address_and_block(Rig { nodes: [own, _], api, .. }: &Rig<2>) {
    let mut other = MadeUpNode::remote(2);
    other.create(api);
    for family in Family::BOTH {
        wait_for("a tunnelled route", || other.route_in(&own.node, family).contains("vx-berth"));
    }
    other.addresses = Family::BOTH.map(|family| family.address("192.0.2.77", "2001:db8::77"));
    other.report_addresses(api);
    for (family, address) in Family::BOTH.into_iter().zip(other.addresses) {
        wait_for("a direct route", || other.route_in(&own.node, family).contains(&format!("via {address} dev eth0")));
    }

    // A Node's podCIDRs are immutable: it must register again.
    let reborn = MadeUpNode { blocks: MadeUpNode::remote(3).blocks, ..other.clone() };
    api.delete(&other.path());
    reborn.create(api);
    wait_routed(&own.node, &reborn, true);
    wait_routed(&own.node, &other, false);
    api.delete(&reborn.path());
    wait_for("every trace of the Node to go", || {
        !mentions(&own.node, &reborn) && !mentions(&own.node, &MadeUpNode::remote(2))
    });
}

fn heartbeats_cost_no_kernel_write_and_no_api_write(rig: &Rig<2>) {
    let Rig { nodes: [own, peer], api, .. } = rig;
    // A Pod object for the lab's pod, so that the agent has conditions to keep on it.
    let mut object = pod_on(&own.client().name, &own.object.name);
    object["spec"]["nodeName"] = json!(own.object.name);
    let pod = api.create_pod(&object);
    api.patch(&format!("{pod}/status"), &json!({"status": {"podIP": own.client().ip(Family::V4)}}));
    for path in [&pod, &own.object.path(), &peer.object.path()] {
        api.wait("the conditions", path, |object| condition(&object["status"], "berth.dev/Programmed").0 == "True");
    }
    // The lab's pod lowers its node's capacity a moment after its ADD, and that write must come before the count.
    for member in [own, peer] {
        let block = &member.agent().status()["blocks"][0];
        let [capacity, used] = ["capacity", "used"].map(|key| block[key].as_str().unwrap().parse::<u64>().unwrap());
        api.wait("all that the agent has to say", &member.object.path(), |node| {
            node["status"]["capacity"]["berth.dev/ip"] == *(capacity - used).to_string()
                && node["metadata"]["annotations"]["berth.dev/node-network"].is_string()
                && condition(&node["status"], "berth.dev/PeersReachable").0 == "True"
        });
    }
    // With a tunnelled peer that stays, no visitor pays for the tunnel itself.
    let resident = MadeUpNode::remote(4);
    resident.create(api);
    wait_routed(&own.node, &resident, true);

    let kernel = KernelWrites::watch(&own.node);
    // Counts from one marker's arrival to the next's, so that a count holds whole changes.
    let mut markers = (10..).step_by(2).map(MadeUpNode::remote);
    let mut writes_up_to_a_marker = || {
        let marker = markers.next().unwrap();
        let known = own.agent().status()["peers"]["tunnelled"].as_u64().unwrap();
        marker.create(api);
        wait_routed(&own.node, &marker, true);
        own.agent().wait_status("the marker", |status| status["peers"]["tunnelled"] == known + 1);
        wait_for("the marker in the rules", || {
            let rules = own.node.sh("nft list table inet berth");
            marker.blocks.iter().all(|block| rules.contains(&block.to_string()))
        });
        // A dry run queues behind the agent's transaction, which announces itself last.
        own.node.sh("nft --check add table inet barrier");
        kernel.take()
    };
    own.agent().wait_status("the resident", |status| status["peers"]["tunnelled"] == 1);
    writes_up_to_a_marker();
    let api_writes = || api.agent_requests().into_iter().filter(|request| request.is_write()).collect::<Vec<_>>();
    let (marker_alone, written) = (writes_up_to_a_marker(), api_writes().len());
    for beat in 1..=20 {
        [&own.object, &peer.object, &resident].iter().for_each(|node| node.heartbeat(api, beat));
        api.patch(&pod, &json!({"metadata": {"labels": {"beat": beat.to_string()}}}));
    }
    assert!(marker_alone > 0);
    assert_eq!(writes_up_to_a_marker(), marker_alone, "kernel writes with and without heartbeats");
    let writes = api_writes();
    assert_eq!(writes.len(), written, "{:#?}", &writes[written..]);
}

fn a_node_that_moves_behind_a_router_is_reached_through_vxlan(rig: &mut Rig<2>) {
    let Rig { nodes: [own, peer], api, .. } = &mut *rig;
    peer.node.outside.ip_batch(
        "link set port2 nomaster
         address add 198.51.100.1/24 dev port2
         address add 2001:db8:2::1/64 dev port2",
    );
    peer.node.ip_batch(
        "address del 192.0.2.12/24 dev eth0
         address del 2001:db8::12/64 dev eth0
         address add 198.51.100.12/24 dev eth0
         address add 2001:db8:2::12/64 dev eth0
         route replace default via 198.51.100.1
         route replace default via 2001:db8:2::1",
    );
    peer.object.addresses = Family::BOTH.map(|family| family.address("198.51.100.12", "2001:db8:2::12"));
    // The kubelet would report the new address. The agent's own watch died with the old one.
    peer.object.report_addresses(api);
    peer.agent().restart();
    for (from, to) in [(&*own, &*peer), (&*peer, &*own)] {
        for family in Family::BOTH {
            wait_for("a tunnelled route", || to.object.route_in(&from.node, family).contains("vx-berth"));
        }
    }
    let mut wire = Capture::start(&own.node.outside, "port2");
    pods_on_two_nodes_reach_each_other(rig);
    wire.wait_packet("VXLAN", |packet| packet.destination.port() == 4789);
}

fn a_node_that_comes_back_with_another_block_gives_it_to_new_pods(Rig { nodes: [own, peer], api, .. }: &mut Rig<2>) {
    let old = own.object.clone();
    own.object.blocks = ["10.244.9.0/24", "fd00:244:9::/64"].map(|block| block.parse().unwrap());
    api.delete(&old.path());
    own.object.create(api);
    own.agent().wait_status("the old pod to be stranded", |status| {
        condition(status.attachment(own.client()), "Allocated") == ("False", "BlockWithdrawn")
    });
    wait_routed(&peer.node, &own.object, true);
    wait_routed(&peer.node, &old, false);
    own.agent().wait_condition("Allocated", "True", "AddressesFree");
    api.wait("conditions on the new Node", &old.path(), |node| {
        condition(&node["status"], "berth.dev/Allocated").0 == "True"
    });

    let pod = own.node.add_pod();
    for (family, block) in Family::BOTH.into_iter().zip(own.object.blocks) {
        assert!(block.contains(&pod.ip(family)), "{}", pod.result);
        let server = Echo::start(&pod, pod.ip(family));
        wait_for("the new pod to be reachable", || source_seen(peer.client(), Protocol::Tcp, server.address).is_ok());
    }
}

fn a_node_without_a_block_says_so_until_it_gets_one(Rig { nodes: [own, _], api, .. }: &Rig<2>) {
    let path = own.object.path();
    api.delete(&path);
    api.create("/api/v1/nodes", &json!({"metadata": {"name": own.object.name}}));
    own.object.report_addresses(api);
    api.wait("NoBlock", &path, |node| condition(&node["status"], "berth.dev/Allocated") == ("False", "NoBlock"));
    own.node.cni("ADD", &Pod::new()).set("waitSeconds", 0).run().error(11);

    api.patch(&path, &json!({"spec": {"podCIDRs": own.object.blocks.map(|block| block.to_string())}}));
    api.wait("the block", &path, |node| condition(&node["status"], "berth.dev/Allocated").0 == "True");
    assert!(own.object.blocks[0].contains(&own.node.add_pod().ip(Family::V4)));
}
