//! An API server that hangs, throttles or is away.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use berth_tests::cluster::{MadeUpNode, Rig};
use berth_tests::lab::{Echo, Family, Flow, Protocol, source_seen, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::nodes::{pods_on_two_nodes_reach_each_other, wait_routed};

/// A new pod reaches the other node, is translated as the ConfigMap said, and goes again.
fn start_and_stop_a_pod(Rig { nodes: [own, peer], .. }: &Rig<2>) {
    let pod = own.node.add_pod();
    for family in Family::BOTH {
        let paths = [
            (Echo::start(peer.client(), peer.client().ip(family)), pod.ip(family)),
            (Echo::start(&own.node.outside, family.exempt()), pod.ip(family)),
            (Echo::start(&own.node.outside, family.masqueraded()), own.node.ip(family)),
        ];
        for (server, source) in paths {
            assert_eq!(source_seen(&pod, Protocol::Tcp, server.address).unwrap().ip(), source, "{}", server.address);
        }
    }
    own.node.del_pod(&pod);
    own.agent().wait_status("the pod to go", |status| status.attachment(&pod).is_null());
}

pub fn pods_start_and_stop_while_the_api_server_hangs(rig: &Rig<2>) {
    let server = rig.api.api_server.as_ref().expect("the API server runs");
    server.signal(Signal::SIGSTOP);
    start_and_stop_a_pod(rig);
    server.signal(Signal::SIGCONT);
}

pub fn an_agent_restarts_without_the_api_server_and_removes_nothing(rig: &mut Rig<2>) {
    let (leaver, joiner) = (MadeUpNode::remote(100), MadeUpNode::remote(200));
    leaver.create(&rig.api);
    wait_routed(&rig.nodes[0].node, &leaver, true);
    let before = rig.nodes[0].routes();
    let server = Echo::start(rig.nodes[1].client(), rig.nodes[1].client().ip(Family::V4));
    let flow = Flow::start(rig.nodes[0].client(), Protocol::Udp, server.address);

    rig.api.api_server = None;
    start_and_stop_a_pod(rig);
    rig.nodes[0].agent().kill();
    rig.nodes[0].agent().restart();
    start_and_stop_a_pod(rig);
    assert_eq!(rig.nodes[0].routes(), before);

    // What changes while the agent does not watch must be caught up with.
    rig.nodes[0].agent().signal(Signal::SIGSTOP);
    rig.api.restart_api_server();
    rig.api.delete(&leaver.path());
    joiner.create(&rig.api);
    rig.nodes[0].agent().signal(Signal::SIGCONT);
    wait_routed(&rig.nodes[0].node, &joiner, true);
    wait_routed(&rig.nodes[0].node, &leaver, false);
    // The other agent ran throughout, so it is resuming a watch that has expired.
    wait_routed(&rig.nodes[1].node, &joiner, true);
    wait_routed(&rig.nodes[1].node, &leaver, false);

    flow.advance(100);
    flow.stop().assert_unbroken();
    pods_on_two_nodes_reach_each_other(rig);
}

/// The real server always lets one request through, so a stand-in does the throttling.
pub fn a_throttled_agent_serves_pods_says_so_and_removes_nothing(rig: &mut Rig<2>) {
    let listener = rig.nodes[0].node.enter(|| TcpListener::bind("127.0.0.1:0")).unwrap();
    listener.set_nonblocking(true).unwrap();
    let kubeconfig = rig.nodes[0].node.state_dir().join("throttled.conf");
    let config = json!({
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
    });
    fs::write(&kubeconfig, config.to_string()).unwrap();
    let before = rig.nodes[0].routes();

    rig.nodes[0].agent().kill();
    *rig.nodes[0].agent() =
        rig.api.agent(&rig.nodes[0].node, "own").env("KUBECONFIG", kubeconfig.to_str().unwrap()).start();
    wait_for("the status to name the throttle", || {
        if let Ok((mut stream, _)) = listener.accept() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let body =
                json!({"kind": "Status", "status": "Failure", "reason": "TooManyRequests", "code": 429}).to_string();
            let head = format!("HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\nContent-Length: {}", body.len());
            _ = write!(stream, "{head}\r\n\r\n{body}");
        }
        let status = rig.nodes[0].agent().status();
        let message = status.message("APIConnected");
        status.condition("APIConnected").0 == "False"
            && message.contains("Nodes")
            && message.contains("TooManyRequests")
    });
    start_and_stop_a_pod(rig);
    assert_eq!(rig.nodes[0].routes(), before);

    rig.nodes[0].agent().kill();
    *rig.nodes[0].agent() = rig.api.agent(&rig.nodes[0].node, "own").start();
}
