//! The CPU cost of traffic between two pods of a node, when a thousand policies select both.

use std::{
    net::{SocketAddr, TcpStream},
    os::fd::AsFd,
};

use anyhow::Result;
use berth_tests::{
    cluster::Rig,
    lab::{Family, Listener, Pod, Protocol},
};
use serde_json::{Value, json};

use super::{Row, add_namespace, policies, prepare, start, wait_policies};
use crate::{
    bench::{cpu::Meter, report::Spread, work::exchange},
    shell::say,
};

const POLICIES: u16 = 1000;
const FIRST_PORT: u16 = 10_000;
const ROUNDS: u16 = 101;

/// Lets pods reach each other at these ports. Each policy has a selector of its own.
fn policy(number: u16, ports: &Value) -> Value {
    let values = json!(["both", format!("app-{number}")]);
    let peers = json!([{"podSelector": {"matchExpressions": [{"key": "app", "operator": "In", "values": values}]}}]);
    let (ingress, egress) = (json!([{"from": peers, "ports": [ports]}]), json!([{"to": peers, "ports": [ports]}]));
    json!({"metadata": {"name": format!("policy-{number}")}, "spec": {"podSelector": {}, "ingress": ingress, "egress": egress}})
}

pub(super) fn measure(rig: &Rig<3>) -> Result<Vec<Row>> {
    say("traffic under a thousand policies");
    rig.nodes.iter().for_each(|member| add_namespace(rig, &member.object.name));
    (0..POLICIES).for_each(|at| _ = rig.create(&policies("many"), &policy(at, &json!({"port": FIRST_PORT + 2 * at}))));
    rig.create(&policies("one"), &policy(0, &json!({"port": FIRST_PORT, "endPort": FIRST_PORT + 2 * POLICIES})));
    rig.nodes[..2].iter().for_each(|member| wait_policies(member, usize::from(POLICIES) + 1));
    let [fast, slow] = ["true", "false"].map(|is_fast| {
        rig.nodes.each_ref().map(|member| {
            [(); 2].map(|()| {
                let (pod, call) = prepare(rig, member, &member.object.name, "both");
                start((pod, call.annotation("berth.dev/fast-path", is_fast)))
            })
        })
    });
    rig.nodes.iter().zip(&fast).for_each(|(member, pods)| pods.iter().for_each(|pod| member.agent().wait_hooked(pod)));

    let meter = Meter::new(rig.nodes.iter().map(|member| member.agent().pid()))?;
    let mut port = FIRST_PORT;
    // Returns the ratios of the first node's cost to the second's and to the third's.
    let mut compare = |pairs: &[[Pod; 2]; 3], work: fn(&Pod, &Listener) -> Result<()>| -> Result<[Spread; 2]> {
        let mut costs = [const { Vec::new() }; 3];
        for round in 0..usize::from(ROUNDS) {
            // A new port for each round, so that no tuple meets its own TIME_WAIT.
            port += 2;
            for side in (0..3).map(|turn| (round + turn) % 3) {
                let [client, server] = &pairs[side];
                let listener = Listener::bind(Protocol::Tcp, server, SocketAddr::new(server.ip(Family::V4), port));
                costs[side].push(meter.cost(|| work(client, &listener))?);
            }
        }
        Ok([1, 2].map(|other| Spread::of_ratios(&costs[0], &costs[other])))
    };
    let ([_, on_fast_path], [_, in_stack]) = (compare(&fast, round_trips)?, compare(&slow, round_trips)?);
    let [over_one, over_none] = compare(&fast, connections)?;

    for (member, pods) in rig.nodes.iter().zip(&fast).chain(rig.nodes.iter().zip(&slow)) {
        pods.iter().for_each(|pod| member.node.del_pod(pod));
        rig.request("DELETE", &policies(&member.object.name), "", &Value::Null)?;
    }
    wait_policies(&rig.nodes[0], 0);
    let row = |what, ratio: Spread, target: Option<(&'static str, f64)>| Row {
        what,
        result: ratio.to_string(),
        target: target.map(|(text, most)| (text, ratio.median <= most)),
    };
    Ok(vec![
        row(
            "An established flow's cost under 1,000 policies, over that with none",
            on_fast_path,
            Some(("at most 1.02x", 1.02)),
        ),
        row("The same for pods that have opted out of the fast path", in_stack, None),
        row(
            "A new connection's cost under 1,000 policies, over that under one",
            over_one,
            Some(("at most 1.05x", 1.05)),
        ),
        row("The same, over that with none", over_none, None),
    ])
}

fn round_trips(client: &Pod, listener: &Listener) -> Result<()> {
    let (pair, mut buffer) = (listener.pair(client, None, listener.address), [0; 64]);
    (0..3000).try_for_each(|_| exchange(pair.client.as_fd(), pair.server.as_fd(), &mut buffer))
}

fn connections(client: &Pod, listener: &Listener) -> Result<()> {
    let connect = |_| {
        let client = TcpStream::connect(listener.address)?;
        exchange(client.as_fd(), listener.socket.accept()?.0.as_fd(), &mut [0; 64])
    };
    client.enter(|| (0..300).try_for_each(connect))
}
