//! Routes, rules and sources on healthy nodes.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use berth_tests::lab::{Capture, Connection, Echo, Family, Node, Protocol, Run, binary, wait_some};
use berth_tests::masquerade::{Mode, NET_ADMIN_ALONE, Site};

use crate::support::{Report, berth, doctor, explain, iptables, located, name, refusal};

#[test]
fn destinations_on_and_beyond_one_node_see_the_source_that_was_foretold() {
    let Site { node, pod, agent, .. } = &Site::new(Mode::Full);
    let other = node.add_pod();
    agent.wait_hooked(&other);
    for family in Family::BOTH {
        let ask = |destination: IpAddr| explain(node, name(pod), destination);
        let (own, outside) = (pod.ip(family).to_string(), &node.outside);
        (ask(family.masqueraded()).holds(pod, outside, family.masqueraded()).is("outcome", "Forwarded"))
            .is("device", "eth0")
            .is("gateway", &family.gateway().to_string())
            .says("route", "the default route")
            .says("rule", "in no exempt range");
        let range = family.pick("10.99.0.0/16", "fd00:99::/64");
        ask(family.exempt()).holds(pod, outside, family.exempt()).is("source", &own).says("rule", range);
        ask(other.ip(family))
            .holds(pod, &other, other.ip(family))
            .says("route", &name(&other))
            .says("rule", "pod range");
        ask(node.ip(family)).holds(pod, node, node.ip(family)).is("outcome", "Local").is("fastPath", "No");
        ask(pod.ip(family)).is("outcome", "Local").says("route", "the sender itself");

        let free = family.address("10.244.1.200", "fd00:244:1::ffff");
        ask(free)
            .is("outcome", "Unreachable")
            .says("route", &format!("free address in this node's block {}", node.block(family)));
        assert!(matches!(refusal(pod, free), ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable));
    }
    explain(node, &pod.name, name(&other)).is("device", other.host_interface());
    explain(node, pod.ip(Family::V6), "[fe80::9]:80").is("outcome", "Unreachable").says("route", "one link only");

    let text = berth(node, &["explain", &name(pod), "203.0.113.1:443"]).run();
    assert!(
        text.starts_with(&format!("{} to 203.0.113.1: leaves by eth0 masqueraded as 192.0.2.11\n", name(pod))),
        "{text}"
    );
    assert!(!text.contains('\x1b'), "{text:?}");
}

#[test]
fn holes_link_local_and_fixed_addresses_follow_the_config() {
    let site = Site::new(Mode::Full);
    let check = |destination: &str, topic: &str, words: &str| {
        let answer = explain(&site.node, name(&site.pod), destination);
        let seen = site.probe.source(&site.pod, destination.parse().unwrap()).ip();
        answer.is("source", &seen.to_string()).says(topic, words);
        assert_eq!(answer.0["masqueraded"], !site.pod.ips().contains(&seen));
    };
    let holes = "nonMasqueradeCIDRs: [10.0.0.0/8, 'fd00::/8']\nmasqueradeCIDRs: [10.7.0.0/16, 'fd07::/16']\n";
    site.apply(holes);
    for (destination, words) in [
        ("10.6.255.255", "10.0.0.0/8, listed in nonMasqueradeCIDRs"),
        ("10.7.0.0", "10.7.0.0/16, listed in masqueradeCIDRs"),
        ("10.8.0.0", "10.0.0.0/8"),
        ("11.0.0.0", "no exempt range"),
        ("fd07::1", "fd07::/16, listed in masqueradeCIDRs"),
        ("fd08::", "fd00::/8"),
        ("169.254.7.7", "link-local"),
    ] {
        check(destination, "rule", words);
    }
    // Masquerading takes the address in the gateway's subnet, and not the first or the route's.
    site.node.ip_batch(
        "address add 198.51.100.11/24 dev eth0
         route add 11.1.0.0/16 via 198.51.100.1 src 192.0.2.11
         address add 2001:db8:7::11/64 dev eth0",
    );
    site.node.outside.ip_batch("address add 198.51.100.1/24 dev lan");
    check("11.1.0.1", "source", "198.51.100.11");
    check("2001:db8:7:1::1", "source", "2001:db8:7::11");

    site.apply(&format!("{holes}masqLinkLocal: true\nsnatAddresses: [192.0.2.77, '2001:db8::77']"));
    for destination in ["10.7.0.1", "fd07::1", "169.254.7.7"] {
        check(destination, "source", "snatAddresses");
    }
}

#[test]
fn other_nodes_are_reached_directly_or_through_the_tunnel_as_explained() {
    for (mode, device, words) in [("auto", "eth0", "reached directly"), ("always", "vx-berth", "VXLAN tunnel")] {
        let [one, two] = Node::several();
        let _agents = [(&one, &two), (&two, &one)]
            .map(|(own, peer)| own.agent().peered(own, peer).args(["--tunnel", mode]).start());
        let (client, server) = (one.add_pod(), two.add_pod());
        let mut wire = Capture::start(&one.outside, "port1");
        for family in Family::BOTH {
            (explain(&one, name(&client), server.ip(family))
                .holds(&client, &server, server.ip(family))
                .is("device", device))
            .says("route", words)
            .says("route", &two.block(family).to_string())
            .says("rule", "another node's pod range");
            (explain(&one, name(&client), two.ip(family)).holds(&client, &two, two.ip(family)).is("device", device))
                .says("rule", "another node's own address");
        }
        assert_eq!(wire.packets().iter().any(|packet| packet.destination.port() == 4789), mode == "always");
        doctor(&one).assert_healthy();
    }
}

#[test]
fn a_service_is_left_to_kube_proxy_until_conntrack_shows_its_choice() {
    let Site { node, pod, agent: _, .. } = &Site::new(Mode::Full);
    let backend = node.add_pod();
    for family in Family::BOTH {
        let echo = Echo::start(&backend, backend.ip(family));
        let service = SocketAddr::new(family.address("10.96.0.10", "fd00:96::10"), 80);
        let (ip, empty) = (service.ip(), family.address("10.96.0.11", "fd00:96::11"));
        let program = family.pick("iptables-nft", "ip6tables-legacy");
        iptables(
            node,
            &format!(
                "{program} -t nat -N KUBE-SERVICES; {program} -t nat -A PREROUTING -j KUBE-SERVICES
                 {program} -t nat -A KUBE-SERVICES -d {ip} -p tcp --dport 80 -j DNAT --to-destination {}
                 {program} -N KUBE-SERVICES; {program} -A KUBE-SERVICES -d {empty} -p tcp --dport 80 -j DROP",
                echo.address
            ),
        );
        let before = explain(node, name(pod), service);
        assert!(before.is("outcome", "Service").says("service", "kube-proxy picks").0["source"].is_null());
        explain(node, name(pod), empty).says("service", "no endpoints");

        let connection = Connection::open(pod, Protocol::Tcp, service).unwrap();
        (explain(node, name(pod), service).is("source", &connection.source.ip().to_string()))
            .says("service", &echo.address.to_string())
            .says("route", &name(&backend));
        explain(node, name(pod), SocketAddr::new(ip, 81)).is("outcome", "Service");

        drop((connection, echo));
        iptables(node, &format!("{program} -A KUBE-SERVICES -d {ip} -p tcp --dport 80 -j DROP"));
        let ask = || Some(explain(node, name(pod), service)).filter(|answer| answer.0["flows"][0]["closed"] == true);
        wait_some("the connection to close", ask).is("outcome", "Service").says("service", "no endpoints");
    }
}

#[test]
fn a_masquerade_only_agent_takes_a_source_address() {
    let Site { node, pod, agent: _, .. } = &Site::new(Mode::Only);
    for family in Family::BOTH {
        for (destination, words) in [(family.masqueraded(), "no exempt range"), (family.exempt(), "nonMasqueradeCIDRs")]
        {
            (explain(node, pod.ip(family), destination).holds(pod, &node.outside, destination))
                .says("rule", words)
                .says("fast path", "--masquerade-only");
            explain(node, node.ip(family), destination).holds(node, &node.outside, destination);
        }
    }
    let refused = berth(node, &["explain", "shop/web", "10.0.0.1"]).attempt(b"");
    assert!(String::from_utf8_lossy(&refused.stderr).contains("give the address"), "{refused:?}");
    let mut as_in_its_pod = located(node.command(NET_ADMIN_ALONE[0]), node);
    as_in_its_pod.args(&NET_ADMIN_ALONE[1..]).arg(binary("berth")).args(["doctor", "-o", "json"]);
    Report::of(as_in_its_pod.attempt(b"")).assert_healthy();
}

#[test]
fn bad_questions_are_refused_with_a_way_out() {
    let Site { node, pod, agent: _, .. } = &Site::new(Mode::Full);
    let (known, long) = (name(pod), "x".repeat(100_000));
    for (sender, destination, words) in [
        (&*format!("defualt/{}", pod.name), "10.0.0.1", &*format!("did you mean {known}?")),
        ("shop/\x1b[2J", "10.0.0.1", "berth status"),
        (&known, "example.com", "resolves no names"),
        (&known, "10.0.0.1:99999", "10.0.0.1:443"),
        (&known, &long, "neither an address nor a pod"),
        (&long, "10.0.0.1", "at most"),
    ] {
        let output = berth(node, &["explain", sender, destination]).attempt(b"");
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && error.contains(words), "{error}");
        assert!(error.len() < 400 && !error.contains('\x1b'), "{error}");
    }
}
