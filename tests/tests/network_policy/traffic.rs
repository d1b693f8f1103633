//! Which packets pass, and what the agent says of the others.

use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use berth_tests::cluster::Rig;
use berth_tests::lab::{Capture, Connection, Crafted, Echo, Family, Flow, Protocol, Run, binary, wait_for};
use serde_json::{Value, json};

use crate::support::{App, PORT, Team, app, assert_allowed, at, wait_allowed, wait_allowed_at};

const BOTH_WAYS: [&str; 2] = ["Ingress", "Egress"];

pub fn a_connection_needs_both_sides_and_follows_labels(rig: &Rig<2>) {
    let (shop, ops) = (Team::new(rig, "shop"), Team::new(rig, "ops"));
    let (db, webs, probe) =
        (shop.start(0, "db"), [shop.start(0, "web-near"), shop.start(1, "web-far")], ops.start(1, "web"));
    let trusted = json!({"namespaceSelector": {"matchLabels": {"trusted": "yes"}}});
    shop.policy("db", json!({"policyTypes": BOTH_WAYS, "ingress": [{"from": [app("web"), trusted]}]}));
    shop.wait_denied(&probe, &db);
    for web in &webs {
        wait_allowed(web, &db);
        shop.assert_denied(&db, web);
        shop.relabel(web, "other");
        shop.wait_denied(web, &db);
        shop.relabel(web, "web");
        wait_allowed(web, &db);
    }
    rig.merge("/api/v1/namespaces/ops", &json!({"metadata": {"labels": {"trusted": "yes"}}}));
    wait_allowed(&probe, &db);

    shop.policy("web", json!({"policyTypes": ["Egress"]}));
    webs.iter().for_each(|web| shop.wait_denied(web, &db));
    shop.policy("web", json!({"policyTypes": ["Egress"], "egress": [{"to": [app("db")]}]}));
    webs.iter().for_each(|web| wait_allowed(web, &db));
    shop.relabel(&db, "free");
    wait_allowed(&db, &webs[1]);
}

fn explain(from: &App, team: &str, destination: &str) -> Value {
    let mut command = from.member.node.command(binary("berth"));
    command.args(["explain", &format!("{team}/{}", from.name), destination, "-o", "json", "--socket"]);
    serde_json::from_str(&command.arg(from.member.node.socket()).run()).unwrap()
}

fn step<'a>(answer: &'a Value, topic: &str) -> &'a str {
    let found = answer["steps"].as_array().unwrap().iter().find(|step| step["topic"] == topic);
    found.and_then(|step| step["text"].as_str()).unwrap_or_else(|| panic!("no step {topic}: {answer:#}"))
}

pub fn a_denial_is_explained_counted_and_logged_with_both_names(rig: &Rig<2>) {
    let team = Team::new(rig, "debug");
    let (db, web, stranger) = (team.start(0, "db"), team.start(0, "web"), team.start(1, "stranger"));
    // No rule names a pod, so only the log needs the names of other nodes' pods.
    team.policy("db", json!({"ingress": [{"ports": [{"port": 1}]}, {"ports": [{"port": 5432}]}]}));
    rig.patch(
        &format!("{}/status", stranger.path),
        &json!({"status": {"podIPs": stranger.ips().iter().map(|ip| json!({"ip": ip})).collect::<Vec<_>>()}}),
    );
    wait_for("a denied flow with both names", || {
        team.wait_denied(&stranger, &db);
        db.member.agent().status()["networkPolicy"]["denied"].as_array().unwrap().iter().any(|flow| {
            ["direction", "sourcePod", "destinationPod", "protocol"].map(|key| &flow[key])
                == ["ingress", "debug/stranger", "debug/db", "tcp"]
                && flow["port"] == PORT
                && flow["why"] == "it is isolated by NetworkPolicy debug/db, and no rule allows this flow"
        })
    });
    assert_eq!(db.attachment()["networkPolicy"]["ingress"], json!({"count": 1, "first": ["NetworkPolicy debug/db"]}));

    let allowed = explain(&web, "debug", "debug/db:5432");
    assert_eq!(step(&allowed, "ingress"), "for tcp port 5432, the rule ingress[1] of NetworkPolicy debug/db allows it");
    assert_eq!(
        (step(&allowed, "egress"), &allowed["outcome"]),
        ("for tcp port 5432, no policy selects it", &json!("Forwarded"))
    );
    let denied = explain(&web, "debug", "debug/db:5432/udp");
    assert!(
        denied["outcome"] == "Dropped" && step(&denied, "ingress").ends_with("no rule allows this flow"),
        "{denied:#}"
    );
    assert_eq!(explain(&web, "debug", "debug/db")["outcome"], "MayBeDropped");

    let (agent, flood, start) =
        (db.member.agent(), web.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap(), Instant::now());
    let count = || {
        let metrics = agent.get("/metrics").unwrap().1;
        let series = r#"berth_network_policy_denied_packets_total{direction="ingress",action="dropped"} "#;
        metrics.lines().find_map(|line| line.strip_prefix(series)?.parse::<u64>().ok()).expect("the series")
    };
    let lines = || agent.log().matches(r#"source_pod="debug/web""#).count();
    let before = count();
    wait_for("a line in the log", || {
        (10_000..12_000).for_each(|port| _ = flood.send_to(b"x", (db.ip(Family::V4), port)).unwrap());
        lines() > 0
    });
    assert!(count() >= before + 2000 && agent.log().contains(r#"destination_pod="debug/db" protocol="udp" port=1"#));
    assert!(lines() as u64 <= 10 * (start.elapsed().as_secs() + 1), "{} lines", lines());
}

pub fn a_node_reaches_its_pods_and_they_reach_it_by_their_egress(rig: &Rig<2>) {
    let (team, [own, other]) = (Team::new(rig, "hosts"), rig.nodes.each_ref().map(|member| &member.node));
    let pod = team.start(0, "shut");
    team.policy("shut", json!({"policyTypes": BOTH_WAYS}));
    team.wait_denied(other, &pod);
    assert_allowed(own, &pod);

    // As NodeLocal DNSCache does it.
    own.ip_batch("address add 169.254.20.10 dev lo");
    own.nft(
        "table ip cache { chain in { type filter hook prerouting priority raw; ip daddr 169.254.20.10 notrack; }
             chain out { type filter hook output priority raw; ip saddr 169.254.20.10 notrack; }; }",
    );
    let servers =
        [own.ip(Family::V4), own.ip(Family::V6), "169.254.20.10".parse().unwrap()].map(|ip| Echo::start(own, ip));
    servers.iter().for_each(|server| team.wait_denied_at(&pod, server.address));
    let block = |server: &Echo| json!({"ipBlock": {"cidr": ipnet::IpNet::from(server.address.ip())}});
    team.policy("shut", json!({"policyTypes": BOTH_WAYS, "egress": [{"to": servers.each_ref().map(block)}]}));
    servers.iter().for_each(|server| wait_allowed_at(&pod, server.address));
    own.nft("delete table ip cache");
}

pub fn errors_discovery_and_probes_pass_and_nothing_else_gets_round(rig: &Rig<2>) {
    let (team, node) = (Team::new(rig, "edges"), &rig.nodes[0].node);
    // Probes borrow a block's first address.
    let first =
        Family::BOTH.map(|family| node.block(family).hosts().find(|it| *it != node.block(family).addr()).unwrap());
    let pod = team.prepare(0, &team.object(0, "shut", "shut")).started(at(&first));
    let peer = team.start(1, "peer");
    team.policy("shut", json!({"policyTypes": BOTH_WAYS, "egress": [{"ports": [{"protocol": "UDP"}]}]}));
    team.wait_denied(&peer, &pod);

    pod.sh("ip neigh flush nud all dev eth0; ip -6 neigh flush nud all dev eth0");
    node.sh(&format!("ip -6 neigh flush nud all dev {}", pod.host_interface()));
    for family in Family::BOTH {
        let closed = Connection::open(&pod, Protocol::Udp, SocketAddr::new(peer.ip(family), 9));
        assert_eq!(closed.err().map(|error| error.kind()), Some(ErrorKind::ConnectionRefused), "the ICMP error");
    }

    let mut inside = Capture::start(&pod, "eth0");
    let (from, to) = (SocketAddr::new(peer.ip(Family::V4), 7777), pod.addresses()[0]);
    let mut invalid = Crafted::new(Protocol::Tcp, from, to, b"");
    (invalid.tcp_flags, invalid.macs) = (0x03, [rig.nodes[1].node.mac(peer.host_interface()), peer.mac("eth0")]);
    Capture::start(&peer, "eth0").inject(&invalid.frame());
    node.nft("table inet blind { chain in { type filter hook prerouting priority raw; th dport 8080 notrack; }; }");
    team.assert_denied(&peer, &pod);
    node.nft("delete table inet blind");
    assert!(inside.packets().iter().all(|packet| packet.destination.port() != PORT), "{:?}", inside.packets());

    for member in &rig.nodes {
        member.agent().restart();
        member.agent().wait_condition("PeersReachable", "True", "Reachable");
    }
    // A connection that the policy cut while this test waited for it may still be sending.
    let mut denied = rig.nodes[0].agent().status()["networkPolicy"]["denied"].as_array().unwrap().clone();
    denied.retain(|flow| flow["port"] != PORT);
    assert!(denied.is_empty(), "a probe or discovery was denied: {denied:?}");
}

pub fn an_open_connection_is_cut_also_on_the_fast_path(rig: &Rig<2>) {
    let team = Team::new(rig, "cut");
    let (db, web) = (team.start(0, "db"), team.start(1, "web"));
    team.admit("db", "web");
    wait_allowed(&web, &db);
    db.member.agent().wait_hooked(&db);
    for (protocol, family) in Protocol::BOTH.into_iter().zip(Family::BOTH) {
        let connection = Connection::open(&web, protocol, SocketAddr::new(db.ip(family), PORT)).unwrap();
        let (_, traffic) = db.member.agent().traffic_during(&db, || connection.round_trips(200, 64).unwrap());
        assert!(traffic.fast() > 200, "{traffic:?}");
        team.relabel(&web, "other");
        team.wait_denied(&web, &db);
        connection.socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        assert!(connection.round_trip(b"too late").is_err());
        team.relabel(&web, "web");
        wait_allowed(&web, &db);
    }

    // A server that streams must not reach its client either, though nothing isolates the client.
    let server = db.enter(|| UdpSocket::bind((db.ip(Family::V4), 5000))).unwrap();
    let client = Protocol::Udp.socket(&web, server.local_addr().unwrap()).unwrap();
    client.send_to(b"start", &server.local_addr().unwrap().into()).unwrap();
    let (_, address) = server.recv_from(&mut [0; 8]).unwrap();
    server.send_to(b"one", address).unwrap();
    assert_eq!((&client).read(&mut [0; 8]).unwrap(), 3);
    team.admit("db", "nobody");
    team.wait_denied(&web, &db);
    server.send_to(b"two", address).unwrap();
    client.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    assert!((&client).read(&mut [0; 8]).is_err());
}

pub fn pods_that_start_elsewhere_cost_no_lease(rig: &Rig<2>) {
    const PODS: u64 = 60;
    let team = Team::new(rig, "churn");
    let (db, web) = (team.start(0, "db"), team.start(1, "web"));
    team.admit("db", "web");
    wait_allowed(&web, &db);
    let (agent, flow) = (db.member.agent(), Flow::start(&web, Protocol::Udp, db.addresses()[0]));
    agent.wait_hooked(&db);
    flow.advance(10);
    let (start, writes) = (Instant::now(), agent.status()["policy"]["writes"].as_u64().unwrap());
    let ((), traffic) = agent.traffic_during(&db, || {
        for at in 1..=PODS {
            rig.create(&team.pods(), &team.object(1, &format!("web-{at}"), "web"));
            let status = json!({"status": {"podIPs": [{"ip": format!("10.250.0.{at}")}]}});
            rig.patch(&format!("{}/web-{at}/status", team.pods()), &status);
            agent.wait_status("its address in the set", |status| {
                status["policy"]["writes"].as_u64() >= Some(writes + at)
            });
            flow.advance(2);
        }
    });
    // A lease ends by itself about twice a second, in each direction.
    let renewals = (start.elapsed().as_secs_f64() * 6.0) as u64 + 4;
    assert!(traffic.all() - traffic.fast() < renewals + PODS / 2, "{traffic:?} in {:?}", start.elapsed());
    flow.stop().assert_unbroken();
}
