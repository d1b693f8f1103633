//! A node of a hundred pods, each with its own policy, in a cluster of 50,000.

use std::{
    net::{SocketAddr, UdpSocket},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use berth_tests::{
    cluster::Rig,
    lab::{Echo, Family, Flow, Pod, Protocol, wait_for},
};
use serde_json::json;

use super::{Row, app, crowd, pods, policies, prepare, start, wait_policies};
use crate::{
    bench::{cpu, report::Spread},
    shell::say,
};

const OWN_PODS: u32 = 100;
const ROUNDS: u32 = 31;
/// Lets the watch show a new Pod, as it has by the time that a kubelet has made the sandbox.
const PAUSE: Duration = Duration::from_millis(80);
const CHANGE_GAP: Duration = Duration::from_millis(50);
/// Long enough to hold one of the agent's readings of its whole table.
const WINDOW: Duration = Duration::from_secs(60);

/// The app of one of the node's pods. There is one in each namespace.
fn own_app(pod: u32) -> u32 {
    pod * (crowd::APPS / OWN_PODS)
}

fn start_app(rig: &Rig<3>, node: usize, number: u32) -> Pod {
    start(prepare(rig, &rig.nodes[node], &crowd::namespace(number), &crowd::name(number)))
}

pub(super) fn measure(rig: &Rig<3>) -> Result<Vec<Row>> {
    say("creating 50,000 Pods and 1,000 policies");
    crowd::create(rig)?;
    wait_policies(&rig.nodes[0], crowd::APPS as usize);
    say("starting the node's pods");
    let began = Instant::now();
    let mut own = vec![start_app(rig, 0, own_app(0))];
    let result = format!("{:.1} s", began.elapsed().as_secs_f64());
    let mut rows =
        vec![Row { what: "The node's first selected pod, which waits for the list of Pods", result, target: None }];
    own.extend((1..OWN_PODS).map(|pod| start_app(rig, 0, own_app(pod))));
    let _baseline: Vec<_> = (0..OWN_PODS).map(|pod| start_app(rig, 2, own_app(pod))).collect();

    rows.extend([
        adds(rig, "ADD of a selected pod, over that without policy", own_app),
        adds(rig, "The same for the first pod of its policy on the node", |pod| own_app(pod) + 5),
    ]);
    let (server, client) = (&own[1], start_app(rig, 2, crowd::client_of(own_app(1))));
    // The client's agent leaves policy alone, so the test says what the kubelet would.
    let path = format!("{}/{}", pods(&crowd::namespace(own_app(1))), client.name);
    rig.merge(
        &format!("{path}/status"),
        &json!({"status": {"podIPs": client.ips().iter().map(|ip| json!({"ip": ip})).collect::<Vec<_>>()}}),
    );
    let echo = Echo::start(server, server.ip(Family::V4));
    rows.extend(changes(rig, &client, &path, echo.address)?);
    rows.extend(churn(rig, server, &Flow::start(&client, Protocol::Tcp, echo.address))?);
    Ok(rows)
}

fn adds(rig: &Rig<3>, what: &'static str, app_of: fn(u32) -> u32) -> Row {
    say(what);
    let (mut times, mut kept) = ([Vec::new(), Vec::new()], Vec::new());
    for round in 1..=ROUNDS {
        for side in [round % 2, 1 - round % 2].map(|it| it as usize) {
            let number = app_of(round);
            let (pod, call) = prepare(rig, &rig.nodes[2 * side], &crowd::namespace(number), &crowd::name(number));
            sleep(PAUSE);
            let began = Instant::now();
            call.run().ok();
            times[side].push(began.elapsed().as_secs_f64() * 1e3);
            kept.push((side, pod));
            sleep(PAUSE);
        }
    }
    kept.iter().for_each(|(side, pod)| rig.nodes[2 * side].node.del_pod(pod));
    let (ratio, [with, without]) =
        (Spread::of_ratios(&times[0], &times[1]), times.each_ref().map(|it| Spread::of(it).median));
    Row {
        what,
        result: format!("{ratio}: {with:.1} ms and {without:.1} ms"),
        target: Some(("at most 1.2x", ratio.median <= 1.2)),
    }
}

/// From before the request to the API until the first datagram comes back.
fn changes(rig: &Rig<3>, client: &Pod, path: &str, server: SocketAddr) -> Result<[Row; 2]> {
    say("changes of a policy and of a label");
    let passes = |patience| -> Result<bool> {
        let socket = client.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
        socket.set_read_timeout(Some(patience))?;
        socket.send_to(b"x", server)?;
        Ok(socket.recv(&mut [0; 8]).is_ok())
    };
    let (number, admitted) = (own_app(1), crowd::name(crowd::client_of(own_app(1))));
    let by_policy = |label: &str| {
        let mut policy = crowd::policy(number);
        policy["spec"]["ingress"][0]["from"][0]["podSelector"] = app(label);
        rig.merge(&format!("{}/{}", policies(&crowd::namespace(number)), crowd::name(number)), &policy);
    };
    let by_label = |label: &str| _ = rig.merge(path, &json!({"metadata": {"labels": {"app": label}}}));
    let time = |what, change: &dyn Fn(&str)| -> Result<Row> {
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            change("nobody");
            wait_for("the flow to be denied", || passes(PAUSE).is_ok_and(|it| !it));
            let began = Instant::now();
            change(&admitted);
            (0..10_000)
                .find(|_| passes(Duration::from_millis(1)).is_ok_and(|it| it))
                .context("the flow stayed denied")?;
            times.push(began.elapsed().as_secs_f64() * 1e3);
        }
        let (median, slowest) = (Spread::of(&times).median, times.iter().copied().fold(0.0, f64::max));
        Ok(Row {
            what,
            result: format!("{median:.0} ms, and {slowest:.0} ms at worst"),
            target: Some(("100 ms", slowest <= 100.0)),
        })
    };
    Ok([
        time("A policy's change is in force after", &by_policy)?,
        time("A label's change is in force after", &by_label)?,
    ])
}

/// Each change gives a pod new addresses, in sets that this node has.
fn churn(rig: &Rig<3>, server: &Pod, flow: &Flow) -> Result<[Row; 4]> {
    say("twenty pod changes a second");
    let agent = rig.nodes[0].agent();
    flow.advance(10);
    let (cpu_before, began) = (cpu::time_of(agent.pid())?, Instant::now());
    let ((), traffic) = agent.traffic_during(server, || {
        for change in 0..WINDOW.div_duration_f64(CHANGE_GAP) as u32 {
            let number = crowd::client_of(own_app(change % OWN_PODS));
            let path =
                format!("{}/{}/status", pods(&crowd::namespace(number)), crowd::pod_name(number, change / OWN_PODS));
            rig.merge(&path, &json!({"status": crowd::addresses(crowd::APPS * crowd::REPLICAS + change)}));
            sleep((CHANGE_GAP * (change + 1)).saturating_sub(began.elapsed()));
        }
    });
    let share = (cpu::time_of(agent.pid())? - cpu_before).div_duration_f64(began.elapsed()) * 100.0;
    let hits = 100.0 * traffic.fast() as f64 / traffic.all() as f64;
    let memory = |what, key| {
        let size = agent.memory_mib(key);
        Row { what, result: format!("{size:.1} MiB"), target: Some(("at most 64 MiB", size <= 64.0)) }
    };
    Ok([
        Row {
            what: "The agent's share of a CPU, at 20 pod changes a second",
            result: format!("{share:.1}%"),
            target: Some(("at most 5%", share <= 5.0)),
        },
        Row {
            what: "The fast path's hit rate meanwhile",
            result: format!("{hits:.2}%"),
            target: Some(("above 99%", hits > 99.0)),
        },
        memory("The agent's resident memory", "VmRSS"),
        memory("Its peak over the whole run", "VmHWM"),
    ])
}
