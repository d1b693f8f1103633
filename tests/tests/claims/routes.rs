//! What a pod gets for its claims, and how every node reaches it.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::thread;

use berth_tests::cluster::Rig;
use berth_tests::cluster::claim_path;
use berth_tests::lab::{Capture, Echo, Family, Node, Pod, Protocol, Reply, source_seen, wait_for};
use serde_json::json;

use crate::{reach, wait_carried, wait_unheld};

#[track_caller]
pub fn assert_reached(rig: &Rig<2>, pod: &Pod, address: IpAddr) {
    for member in &rig.nodes {
        assert_eq!(reach(member.client(), pod, address), member.client().ip(Family::of(address)));
    }
}

fn routes(node: &Node, address: IpAddr) -> String {
    node.sh(&format!("ip {} route show {address}", Family::of(address).pick("-4", "-6")))
}

pub fn a_move_takes_the_old_route_and_conntrack_entries_with_it(rig @ Rig { api, nodes: [one, two], .. }: &Rig<2>) {
    let addresses = [("move4", "four"), ("move6", "six")]
        .map(|(name, class)| api.add_claim(name, &json!({"className": class})).addr());
    for (holder, other) in [(one, two), (two, one)] {
        let pod = rig.add(holder, "move4,move6");
        assert_eq!(pod.ips(), addresses);
        wait_carried(api, "move6", &pod.name);
        addresses.into_iter().for_each(|address| assert_reached(rig, &pod, address));
        let tracked = |address| other.node.sh(&format!("conntrack -L -d {address}"));
        for address in addresses {
            // The last move's flush may still be running.
            wait_for("an entry", || {
                reach(other.client(), &pod, address);
                !tracked(address).is_empty()
            });
        }

        holder.node.del_pod(&pod);
        wait_unheld(api, "move4");
        for address in addresses {
            wait_for("the old route to go", || !routes(&other.node, address).contains("via"));
            wait_for("the old entries to go", || tracked(address).is_empty());
        }
    }
}

pub fn a_release_costs_a_node_that_never_called_the_address_no_flush(
    rig @ Rig { api, nodes: [one, two], .. }: &Rig<2>,
) {
    let [(quiet, quiet_pod), (called, called_pod)] = ["uncalled", "called"].map(|name| {
        let (address, pod) = (api.add_claim(name, &json!({"className": "four"})).addr(), rig.add(one, name));
        wait_for("a route", || routes(&two.node, address).contains("via"));
        (address, pod)
    });
    // No packet made this entry, so it goes only if the node flushes the address regardless.
    two.node.sh(&format!("conntrack -I -p udp -s 192.0.2.99 -d {quiet} --sport 1 --dport 1 -t 600"));
    reach(two.client(), &called_pod, called);
    let is_tracked = |address| !two.node.sh(&format!("conntrack -L -d {address}")).is_empty();
    assert!(is_tracked(called));

    one.node.del_pod(&quiet_pod);
    wait_for("the first release to be seen", || !routes(&two.node, quiet).contains("via"));
    one.node.del_pod(&called_pod);
    wait_for("the called address to be flushed", || !is_tracked(called));
    assert!(is_tracked(quiet));
}

pub fn traffic_for_an_unheld_address_stays_on_the_node(Rig { api, nodes: [one, _], .. }: &Rig<2>) {
    for (class, family) in ["four", "six"].into_iter().zip(Family::BOTH) {
        let address = api.add_claim(&format!("idle-{class}"), &json!({"className": class})).addr();
        wait_for("an unreachable route", || routes(&one.node, address).starts_with("unreachable"));
        let mut wire = Capture::start(&one.node.outside, "port1");
        let socket = one.client().enter(|| UdpSocket::bind((family.unspecified(), 0))).unwrap();
        let marker = SocketAddr::new(family.exempt(), 4242);
        for destination in [SocketAddr::new(address, 4242), marker] {
            socket.send_to(b"hello", destination).unwrap();
        }
        wire.wait_packet("the packet after it", |packet| packet.destination == marker);
        assert!(wire.packets().iter().all(|packet| packet.destination.ip() != address));
    }
}

pub fn a_pod_gets_prefixes_and_several_addresses_with_the_first_as_primary(
    rig @ Rig { api, nodes: [one, two], .. }: &Rig<2>,
) {
    api.add_class("wide4", "10.201.0.0/24", json!({"prefixLength": 28}));
    api.add_class("wide6", "fd00:244:ffff::/64", json!({"prefixLength": 80}));
    let claims = [("z4", "four"), ("z6", "six"), ("a4", "wide4"), ("a6", "wide6")];
    let nets = claims.map(|(name, class)| api.add_claim(name, &json!({"className": class})));
    let pod = rig.add(one, "z4,z6,a4,a6");
    assert!(pod.ips().len() == 4 && pod.ips().iter().zip(nets).all(|(address, net)| net.contains(address)));
    pod.ips().into_iter().for_each(|address| assert_reached(rig, &pod, address));
    // The prefix is closer to the IPv6 destination, which would make it the kernel's choice.
    for (family, primary) in Family::BOTH.into_iter().zip(nets) {
        assert_eq!(reach(&pod, two.client(), two.client().ip(family)), primary.addr());
    }
    for last in [nets[2].broadcast(), nets[3].broadcast()] {
        pod.ip_batch(&format!("address add {last} dev eth0"));
        assert_reached(rig, &pod, last);
    }
    one.node.sh(&format!("ip route del {} metric 1", nets[2]));
    assert_reached(rig, &pod, nets[2].broadcast());
    one.node.cni("CHECK", &pod).run().ok();
}

pub fn a_pod_gets_all_its_claims_or_none(rig @ Rig { api, nodes: [one, two], .. }: &Rig<2>) {
    let [_, busy] = ["a-free", "b-busy"].map(|name| api.add_claim(name, &json!({"className": "four"})).addr());
    let first = rig.add(one, "b-busy");
    let (second, add) = rig.prepare(two, "a-free,b-busy");
    assert!(add.run_until_decided().error(101).contains(&format!("held by pod {} on node one", first.name)));
    assert!(!second.succeeds("ip link show eth0"));
    assert!(api.get(&claim_path("a-free"))["status"]["holder"].is_null());

    // The runtime cleans up after the failure, which must not end the other pod's hold.
    two.node.del_pod(&second);
    assert_reached(rig, &first, busy);
    wait_carried(api, "b-busy", &first.name);
}

/// Runs two ADDs at once, and returns the pods that got through.
fn race(rig: &Rig<2>, claims: [&str; 2]) -> Vec<Pod> {
    let prepared = [0, 1].map(|index| rig.prepare(&rig.nodes[index], claims[index]));
    let started = prepared.map(|(pod, call)| (pod, thread::spawn(move || call.run_until_decided())));
    let replies = started.map(|(pod, add)| (pod, add.join().unwrap()));
    let winner = |(pod, reply): (Pod, Reply)| match reply.success {
        true => Some(Pod { result: reply.json, ..pod }),
        false => {
            assert!(reply.error(101).contains("claim default/") && !pod.succeeds("ip link show eth0"));
            None
        }
    };
    replies.into_iter().filter_map(winner).collect()
}

pub fn of_two_pods_that_race_for_the_same_claims_one_wins(rig: &Rig<2>) {
    let addresses = ["left", "right"].map(|name| rig.api.add_claim(name, &json!({"className": "four"})).addr());
    let [winner] = &race(rig, ["left,right", "right,left"])[..] else { panic!("exactly one pod gets both") };
    addresses.into_iter().for_each(|address| assert_reached(rig, winner, address));
}

pub fn an_address_in_two_scopes_is_programmed_once(rig @ Rig { api, nodes: [one, two], .. }: &Rig<2>) {
    api.add_class("tenants", "10.202.0.0/24", json!({"uniqueWithin": ["tenant"]}));
    let claim = |tenant: &str, address: &str| {
        api.add_claim(tenant, &json!({"className": "tenants", "address": address, "scope": {"tenant": tenant}})).addr()
    };
    let [address, _] = ["red", "blue"].map(|tenant| claim(tenant, "10.202.0.5"));
    let red = rig.add(one, "red");
    wait_carried(api, "red", &red.name);
    for member in [one, two] {
        assert!(rig.refusal(member, "blue", 101).contains("overlaps claim default/red"));
        wait_unheld(api, "blue");
        assert_reached(rig, &red, address);
    }
    one.node.del_pod(&red);
    wait_unheld(api, "red");
    assert_reached(rig, &rig.add(two, "blue"), address);

    _ = ["green", "grey"].map(|tenant| claim(tenant, "10.202.0.6"));
    assert!(race(rig, ["green", "grey"]).len() <= 1);
}

pub fn a_class_without_masquerade_shows_its_address_from_the_first_packet(
    rig @ Rig { api, nodes: [one, two], .. }: &Rig<2>,
) {
    api.add_class("stable", "10.203.0.0/24", json!({"masquerade": false}));
    // The network sends the range to the node that does not hold it, which passes it on.
    one.node.outside.ip_batch(&format!("route add 10.203.0.0/24 via {}", one.node.ip(Family::V4)));
    let server = Echo::start(&one.node.outside, Family::V4.masqueraded());
    let address = api.add_claim("stable", &json!({"className": "stable"})).addr();
    let pod = rig.add(two, "stable");
    wait_for("an answer", || source_seen(&pod, Protocol::Udp, server.address).is_ok());
    assert!(server.sources().iter().all(|source| source.ip() == address), "{:?}", server.sources());

    api.merge("/apis/berth.dev/v1alpha1/ipclasses/stable", &json!({"spec": {"masquerade": true}}));
    let is_hidden = |source: SocketAddr| source.ip() == two.node.ip(Family::V4);
    wait_for("the edit to apply", || source_seen(&pod, Protocol::Udp, server.address).is_ok_and(is_hidden));
}

pub fn bad_requests_are_refused_with_their_cause(rig @ Rig { nodes: [one, _], .. }: &Rig<2>) {
    assert!(rig.refusal(one, "../x", 7).contains("berth.dev/claim"));
    assert!(rig.prepare(one, "x").1.annotation("berth.dev/ips", "10.244.1.5").run().error(7).contains("spec.address"));
    assert!(
        rig.prepare(one, "x")
            .1
            .cni_arg("K8S_POD_UID=earlier")
            .run_until_decided()
            .error(7)
            .contains("has been replaced")
    );
    let (_pod, add) = rig.prepare(one, "nothing");
    wait_for("the missing claim to be named", || add.run().error(11).contains("claim default/nothing does not exist"));
}

pub fn a_claim_of_one_rack_is_held_only_on_that_racks_nodes(rig @ Rig { api, nodes: [one, two], .. }: &Rig<2>) {
    const RACK: &str = "example.com/rack";
    api.merge(&one.object.path(), &json!({"metadata": {"labels": {RACK: "a"}}}));
    api.add_class("racks", "10.205.0.0/16", json!({"prefixLength": 24}));
    let spec = json!({"ipFamily": "IPv4", "parentClassName": "racks", "poolPer": [RACK]});
    let class =
        json!({"apiVersion": "berth.dev/v1alpha1", "kind": "IPClass", "metadata": {"name": "rack"}, "spec": spec});
    api.apply(&class.to_string());
    let address = api.add_claim("racked", &json!({"className": "rack", "scope": {RACK: "a"}})).addr();
    assert!(rig.refusal(two, "racked", 7).contains("example.com/rack=a"));
    assert_reached(rig, &rig.add(one, "racked"), address);
}

pub fn a_retained_address_returns_to_a_later_claims_pod(rig @ Rig { api, nodes: [one, two], .. }: &Rig<2>) {
    let spec = json!({"className": "four", "reclaimPolicy": "Retain"});
    let address = api.add_claim("kept", &spec).addr();
    one.node.del_pod(&rig.add(one, "kept"));
    api.delete(&claim_path("kept"));
    api.add_claim("kept", &spec);
    assert_reached(rig, &rig.add(two, "kept"), address);
}

pub fn a_later_block_passes_over_live_allocations(rig @ Rig { api, nodes: [one, two], .. }: &Rig<2>) {
    api.add_class("early", "10.204.0.0/28", json!({}));
    let claim = |name, address: &str| api.add_claim(name, &json!({"className": "early", "address": address})).addr();
    let [held, idle] = [claim("early-held", "10.204.0.1"), claim("early-idle", "10.204.0.2")];
    let holder = rig.add(one, "early-held");

    let mut object = two.object.clone();
    object.blocks[0] = "10.204.0.0/28".parse().unwrap();
    api.delete(&object.path());
    object.create(api);
    two.agent().wait_status("the new block", |status| status["blocks"].to_string().contains("10.204.0.0/28"));
    let pod = two.node.add_pod();
    assert_eq!(pod.ip(Family::V4), IpAddr::from([10, 204, 0, 3]));
    assert_eq!(reach(&pod, &holder, held), pod.ip(Family::V4));
    let asker = Pod::new();
    let asked = two.node.cni("ADD", &asker).annotation("berth.dev/ips", &idle.to_string());
    assert!(asked.run().error(101).contains("IPAllocation"));
    assert_eq!(rig.add(two, "early-idle").ips(), [idle]);

    two.node.del_pod(&pod);
    api.delete(&object.path());
    two.object.create(api);
}

pub fn pods_move_with_the_controller_down_and_through_the_tunnel(rig: &mut Rig<2>) {
    rig.add_claim("alone", &json!({"className": "four"}));
    rig.add_claim("alone6", &json!({"className": "six"}));
    rig.controller = None;
    let rig @ Rig { api, nodes, .. } = &*rig;
    // A route through the router puts the other node off-link.
    for (member, other) in nodes.iter().zip(nodes.iter().rev()) {
        for family in Family::BOTH {
            member.node.ip_batch(&format!("route add {} via {}", other.node.ip(family), family.gateway()));
        }
        member.agent().wait_status("a tunnelled peer", |status| status["peers"]["tunnelled"] == 1);
    }
    for (holder, other) in nodes.iter().zip(nodes.iter().rev()) {
        let pod = rig.add(holder, "alone,alone6");
        wait_carried(api, "alone", &pod.name);
        for address in pod.ips() {
            assert_reached(rig, &pod, address);
            assert!(routes(&other.node, address).contains("vx-berth"));
            assert_eq!(reach(&pod, &other.node, other.node.ip(Family::of(address))), address);
        }
        holder.node.del_pod(&pod);
    }
}

pub fn no_pool_gives_out_an_address_that_the_nodes_network_needs(api: &Rig<2>) {
    for (name, cidr, needed, role) in [
        ("gateway", "192.0.2.0/30", "192.0.2.1", "a node's gateway"),
        ("api", "192.0.2.14/31", "192.0.2.14", "the API server's address"),
        ("broadcast", "192.0.2.254/31", "192.0.2.255", "the broadcast address"),
    ] {
        api.add_class(name, cidr, json!({}));
        api.wait("the pool to say why", &format!("/apis/berth.dev/v1alpha1/ippools/{name}"), |pool| {
            pool["status"]["conditions"].to_string().contains(&format!("{needed} ({role}"))
        });
        let asking = format!("asking-for-{name}");
        api.add_object(
            "namespaces/default/ipclaims",
            "IPClaim",
            &asking,
            &json!({"className": name, "address": needed}),
        );
        let refused = api.wait("an answer", &claim_path(&asking), |claim| claim["status"]["conditions"].is_array());
        assert!(refused["status"]["address"].is_null() && refused.to_string().contains(role), "{refused}");
        let given = api.add_claim(name, &json!({"className": name})).addr().to_string();
        assert!(![needed, "192.0.2.0"].contains(&&*given), "{given}");
    }
}
