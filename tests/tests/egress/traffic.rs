//! What becomes of translated traffic.

use std::collections::BTreeSet;
use std::net::{SocketAddr, UdpSocket};

use berth_proto::egress::{EgressAddress, probe::Order};
use berth_tests::cluster::{Gateways, policy_path};
use berth_tests::lab::{Connection, Family, Protocol, Run, reach, wait_for};
use serde_json::json;

use crate::support::{addresses_of, assert_seen, capture, explain, is_exported, metric, sources, try_call, wait_seen};

pub fn replicas_leave_from_one_address_and_others_keep_the_nodes(lab: &Gateways) {
    let mut addresses = lab.apply("partner", &Gateways::translating(&["one"]));
    let replicas = lab.nodes.each_ref().map(|member| lab.start_pod(member, "pay", "api"));
    let others = lab.nodes.each_ref().map(|member| lab.start_pod(member, "web", "api"));
    // The replies take direct routes from the first gateway, and the tunnel from the second.
    for gateway in ["one", "three"] {
        addresses = lab.apply("partner", &Gateways::translating(&[gateway]));
        assert!(lab.wait_programmed("partner", "InSync").iter().all(|(_, node)| node == gateway));
        let mut capture = capture(lab);
        replicas.iter().for_each(|pod| wait_seen(lab, pod, &addresses));
        replicas.iter().for_each(|pod| assert_seen(lab, pod, &addresses));
        assert_eq!(sources(lab, &mut capture), BTreeSet::from_iter(addresses.clone()));
        for (member, (other, replica)) in lab.nodes.iter().zip(others.iter().zip(&replicas)) {
            assert_seen(lab, other, &addresses_of(member));
            let is_gateway = member.object.name == gateway;
            wait_for("the export table", || addresses.iter().all(|it| is_exported(member, *it) == is_gateway));
            let answer = explain(member, replica, Family::V4.masqueraded());
            assert_eq!(
                (&answer["source"], &answer["outcome"]),
                (&json!(addresses[0]), &json!("Forwarded")),
                "{answer}"
            );
            assert!(answer["summary"].as_str().unwrap().ends_with("by the EgressPolicy partner"), "{answer}");
            assert_eq!(
                answer["steps"].to_string().contains(&format!("the gateway {gateway}")),
                !is_gateway,
                "{answer}"
            );
            assert_eq!(member.agent().status()["verdict"]["summary"], "Healthy");
        }
    }
    // The policy names every destination, yet pods, nodes and the answers to callers are none of its business.
    let (pod, node) = (&replicas[1], &lab.nodes[0].node);
    for family in Family::BOTH {
        assert_eq!(reach(pod, &others[0], others[0].ip(family)), pod.ip(family));
        assert_eq!(reach(pod, node, node.ip(family)), pod.ip(family));
        assert_eq!(reach(lab.outside(), pod, pod.ip(family)), family.gateway());
    }
    let inventory = lab.berth(&format!("inventory --address {}", addresses[0])).run();
    assert!(inventory.contains("egress.partner.") && inventory.contains("three"), "{inventory}");
    lab.clear();
    replicas.iter().zip(&lab.nodes).for_each(|(pod, member)| assert_seen(lab, pod, &addresses_of(member)));
}

pub fn a_translated_flow_takes_the_fast_path_and_learns_its_mtu(lab: &Gateways) {
    for name in ["two", "three"] {
        let (addresses, (home, gateway)) =
            (lab.apply("partner", &Gateways::translating(&[name])), (lab.member("one"), lab.member(name)));
        let pod = lab.start_pod(home, "pay", "api");
        home.agent().wait_hooked(&pod);
        wait_seen(lab, &pod, &addresses);
        gateway.node.nft("table inet spy { chain seen { type filter hook forward priority 0; counter; }; }");
        let forwarded = || {
            gateway.node.json("nft -j list chain inet spy seen")["nftables"][2]["rule"]["expr"][0]["counter"]["packets"]
                .as_u64()
                .unwrap()
        };
        for (family, protocol) in Family::BOTH.into_iter().flat_map(|family| Protocol::BOTH.map(|it| (family, it))) {
            let connection = Connection::open(&pod, protocol, lab.server(family)).unwrap();
            // The manual's limit: a gateway that tunnels its replies offloads IPv6 UDP one way.
            let replies = if (name, family, protocol) == ("three", Family::V6, Protocol::Udp) { 500 } else { 0 };
            wait_for(&format!("{protocol:?} over {family:?} to be offloaded on one and {name}"), || {
                let before = forwarded();
                let (outcome, traffic) = home.agent().traffic_during(&pod, || connection.round_trips(500, 64));
                outcome.unwrap();
                traffic.fast.iter().all(|it| *it > 450) && forwarded() - before < replies + 100
            });
        }
        gateway.node.nft("delete table inet spy");
        // The pod's MTU is the uplink's, so the tunnel is too narrow for it, and a router beyond the gateway is narrower still.
        assert!(pod.sh("ip link show eth0").contains("mtu 1500"));
        for family in Family::BOTH {
            let (ip, to) = (family.pick("ip", "ip -6"), family.masqueraded());
            let mut capture = capture(lab);
            Connection::open(&pod, Protocol::Tcp, lab.server(family)).unwrap().round_trips(3, 60_000).unwrap();
            gateway.node.sh(&format!("{ip} route add {to} via {} mtu lock 1300", family.gateway()));
            Connection::open(&pod, Protocol::Tcp, lab.server(family)).unwrap().round_trips(3, 60_000).unwrap();
            gateway.node.sh(&format!("{ip} route del {to}"));
            assert!(pod.sh(&format!("{ip} route get {to}")).contains("mtu 1300"));
            // That goes for the gateway's word to the partner that a reply is too large, too.
            let to_partner = capture.packets().iter().filter(|it| it.destination.ip() == to);
            assert_eq!(BTreeSet::from_iter(to_partner.map(|it| it.source.ip())), [addresses[family.pick(0, 1)]].into());
        }
        lab.outside().sh("ip route flush cache; ip -6 route flush cache");
    }
    lab.clear();
}

pub fn network_policy_is_judged_first_and_no_pod_reaches_a_gateways_device(lab: &Gateways) {
    let addresses = lab.apply("partner", &Gateways::translating(&["two"]));
    let policies = "/apis/networking.k8s.io/v1/namespaces/pay/networkpolicies";
    let spec = json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"to": [{"ipBlock": {"cidr": "203.0.113.0/24"}}]}]});
    lab.create(policies, &json!({"metadata": {"name": "partner"}, "spec": spec}));
    for member in &lab.nodes[..2] {
        member.agent().wait_condition("NetworkPolicy", "True", "Enforced");
        let (pod, mut capture) = (lab.start_pod(member, "pay", "api"), capture(lab));
        let denied =
            || metric(member, "berth_network_policy_denied_packets_total{direction=\"egress\",action=\"dropped\"}");
        let before = denied();
        wait_for("a denial", || try_call(&pod, Protocol::Udp, lab.server(Family::V6)).is_none() && denied() > before);
        assert_seen(lab, &pod, &addresses[..1]);
        assert_eq!(sources(lab, &mut capture), [addresses[0]].into());
    }
    lab.delete(&format!("{policies}/partner"));

    let policy = lab.get(&policy_path("partner"));
    let number = policy["status"]["addresses"][0]["number"].as_u64().unwrap() as u8;
    let address = EgressAddress::new(policy["metadata"]["uid"].as_str().unwrap(), addresses[0], number);
    let (gateway, stranger) = (lab.member("two"), lab.outside());
    let [near, far] = [gateway, lab.member("one")].map(|member| lab.start_pod(member, "web", "api"));
    for (sender, guard) in [(&*near, gateway), (&*far, lab.member("one")), (stranger, gateway)] {
        let refused = || metric(guard, "berth_dropped_packets_total{reason=\"tunnel_sender\"}");
        let (socket, before) = (sender.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap(), refused());
        Order::Revoke
            .datagrams(address)
            .for_each(|it| _ = socket.send_to(&it, (gateway.node.ip(Family::V4), 4789)).unwrap());
        wait_for("both datagrams to be refused", || refused() >= before + 2.0);
    }
    lab.clear();
}

pub fn a_gateway_that_runs_out_of_ports_counts_it(lab: &Gateways) {
    lab.apply("partner", &Gateways::translating(&["two"]));
    let failures = || metric(lab.member("two"), "berth_nat_failures_total");
    let before = failures();
    // NAT keeps a port below 512 in that range.
    for pod in [(); 2].map(|()| lab.start_pod(lab.member("one"), "pay", "api")) {
        for port in 1..512 {
            let socket = pod.enter(|| UdpSocket::bind(SocketAddr::new(pod.ip(Family::V4), port))).unwrap();
            socket.send_to(b"hello", lab.server(Family::V4)).unwrap();
        }
    }
    wait_for("the failures to be counted", || failures() >= before + 100.0);
    lab.clear();
    // The notice lasts a minute.
    lab.member("two").agent().restart();
}
