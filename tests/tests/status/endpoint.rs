//! Who may read what over HTTP.

use std::net::{SocketAddr, TcpListener};

use berth_tests::lab::{Family, Netns, Node, wait_for};
use serde_json::Value;

use crate::support::exchange;

fn code(netns: &Netns, server: SocketAddr, request: &str, host: &str) -> Option<u16> {
    exchange(netns, server, &format!("{request} HTTP/1.1\r\nHost: {host}")).ok()?.split(' ').nth(1)?.parse().ok()
}

#[test]
fn loopback_refuses_foreign_hosts_and_every_route_only_reads() {
    let node = Node::new();
    let _agent = node.agent().start();
    let code = |request: &str, host| code(&node, ([127, 0, 0, 1], 9742).into(), request, host).unwrap();
    // As the kubelet names it, and as a browser does through a forwarded port.
    for host in ["127.0.0.1:9742", "localhost:8080", "LOCALHOST", "[::1]:8080", "[::1]"] {
        assert_eq!(["GET /", "GET /healthz", "GET /status"].map(|request| code(request, host)), [200; 3], "{host}");
    }
    for host in ["site.example", "localhost.example:9742", "127.0.0.1.example", "192.0.2.11:9742", "localhost:x", ""] {
        assert_eq!(code("GET /status", host), 403, "{host}");
    }
    assert_eq!(code("GET http://site.example/status", "localhost"), 403);
    for path in ["/", "/status", "/policy", "/explain", "/metrics", "/healthz", "/readyz"] {
        assert_eq!(code(&format!("GET {path}"), "site.example:9742"), 403, "{path}");
        assert_eq!(code(&format!("POST {path}"), "localhost"), 405, "{path}");
    }
}

#[test]
fn the_metrics_port_serves_other_hosts_nothing_else_and_waits_until_it_is_free() {
    for family in Family::BOTH {
        let node = Node::new();
        let address = SocketAddr::new(node.ip(family), 9743);
        let squatter = node.enter(|| TcpListener::bind(address)).unwrap();
        let agent = node.agent().env("BERTH_METRICS_LISTEN", &format!("[{}]:9743", address.ip())).start();
        let is_noticed = || agent.status()["notices"].to_string().contains(&format!("metrics on {address}"));
        assert!(is_noticed(), "{}", agent.status());
        drop(squatter);
        wait_for("the notice to go", || !is_noticed());
        let code = |path| code(&node.outside, address, &format!("GET {path}"), "node1.example:9743");
        assert_eq!(["/metrics", "/", "/status", "/policy", "/explain"].map(code), [200, 404, 404, 404, 404].map(Some));
    }
}

#[test]
fn a_long_policy_is_sent_in_part_with_its_length() {
    let node = Node::new();
    let ranges: Vec<_> = (0..1000).map(|at| format!("10.{}.{}.0/25", at / 256, at % 256)).collect();
    node.write_config(format!("nonMasqueradeCIDRs: {ranges:?}"));
    let agent = node.agent().masquerade_only().start();
    let policy: Value = serde_json::from_str(&agent.get("/policy").unwrap().1).unwrap();
    let exempt = &policy["nonMasqueradeCIDRs"];
    assert_eq!((&exempt["count"], &exempt["first"]), (&1000.into(), &ranges[..256].into()));
}

#[test]
fn a_failure_that_repeats_is_one_event_with_its_latest_time() {
    let node = Node::new();
    let agent = node.agent().args(["--fast-path=off"]).start();
    let pod = node.add_pod();
    let [first, second] = [(); 2].map(|()| {
        node.cni("ADD", &pod).run().error(102);
        agent.status()["events"].as_array().unwrap().clone()
    });
    assert_eq!([first.len(), second.len()], [1, 1], "{second:?}");
    assert_ne!(first[0]["time"], second[0]["time"]);
}
