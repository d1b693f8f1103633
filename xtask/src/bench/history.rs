//! What the address history and the flow log cost, and how fast they answer.

use std::fs;
use std::net::UdpSocket;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_tests::lab::{Family, Node, Pair, Pod, Protocol, Run, unix_time};
use serde_json::Value;

use super::cpu::time_of;
use super::host::{Host, Network};
use super::report::{Spread, in_turns};
use super::route::{Path, Route};
use super::work::Work;
use crate::shell::{is_rerun, say};
use crate::suites;

const RATE: u16 = 5000;
const SECONDS: usize = 20;
const RECORDS: usize = 1_000_000;
const FLOW_LOG: [&str; 1] = ["--flow-log=translated"];

pub fn run() -> Result<()> {
    if !is_rerun() {
        return suites::rerun_with_cluster_and(&[]);
    }
    let (add, connections) = (add()?, connections()?);
    let (cpu, query) = flow_log()?;
    let missed = |is_met: bool| if is_met { "" } else { ": **missed**" };
    println!("| Measure | Result | Target |\n|---|---|---|");
    println!("| The time of an ADD, over that with no history | {add} | under 1.05x{} |", missed(add.median < 1.05));
    println!(
        "| The agent's share of a CPU at {RATE} new connections a second | {cpu:.1}% | at most 10%{} |",
        missed(cpu <= 10.0)
    );
    println!("| The cost of a short connection, over that with no flow log | {connections} | |");
    let Spread { low, median, high } = query;
    println!(
        "| A query of a million records | {median:.0} ms ({low:.0} to {high:.0}) | under 100 ms{} |",
        missed(median < 100.0)
    );
    Ok(())
}

fn add() -> Result<Spread> {
    say("ADD");
    let nodes = [Node::new(), Node::new()];
    // No flag turns the history off, but a file in its folder's place does.
    fs::create_dir(nodes[1].state_dir()).and_then(|()| fs::write(nodes[1].state_dir().join("history"), ""))?;
    let (_agents, mut pods) = (nodes.each_ref().map(|node| node.agent().start()), Vec::new());
    let [with, without] = in_turns(201, |side| {
        let pod = Pod::new();
        let call = nodes[side].cni("ADD", &pod);
        sleep(Duration::from_millis(30));
        let start = Instant::now();
        call.run().ok();
        pods.push(pod);
        Ok(start.elapsed().as_secs_f64())
    })?;
    Ok(Spread::of_ratios(&with, &without))
}

fn connections() -> Result<Spread> {
    say("short connections");
    let routes = [&FLOW_LOG[..], &[]].map(|flags| {
        let node = Node::new();
        let launch = node.agent().args(flags);
        Route::over(vec![Host::start(Network::Berth, node, launch)], Path::Masqueraded, Family::V4)
    });
    let [with, without] = Work::Connections.costs(&routes)?;
    Ok(Spread::of_ratios(&with, &without))
}

/// The agent's share of a CPU in percent, and the milliseconds of a query.
fn flow_log() -> Result<(f64, Spread)> {
    say("the flow log");
    let node = Node::new();
    let agent = node.agent().args(FLOW_LOG).start();
    let (pod, to) = (node.add_pod(), Family::V4.masqueraded());
    let socket = pod.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
    let ask = |arguments: String| -> Result<Value> {
        Ok(serde_json::from_str(&node.berth(&format!("history -o json --with-gaps {arguments}")).run())?)
    };
    // Each connection makes two records.
    let begin_and_end = |pace: Duration| -> Result<()> {
        let start = Instant::now();
        for port in 0..RATE {
            socket.send_to(b"x", (to, port + 1))?;
            if port % 10 == 0 {
                sleep((pace * port.into() / RATE.into()).saturating_sub(start.elapsed()));
            }
        }
        node.sh("conntrack -F");
        sleep(pace.saturating_sub(start.elapsed()));
        Ok(())
    };
    let (wanted, early) = (Pair::open(Protocol::Tcp, &pod, &node.outside, to), unix_time());

    let (cpu, start) = (time_of(agent.pid())?, Instant::now());
    (0..SECONDS).try_for_each(|_| begin_and_end(Duration::from_secs(1)))?;
    let cpu = 100.0 * (time_of(agent.pid())? - cpu).div_duration_f64(start.elapsed());

    (SECONDS..RECORDS / 2 / usize::from(RATE)).try_for_each(|_| begin_and_end(Duration::from_millis(300)))?;
    let gaps = &ask(wanted.source().to_string())?["gaps"];
    ensure!(gaps.as_array().is_some_and(|it| it.len() == 1), "the flow log did not keep up: {gaps}");
    let [times] = in_turns(21, |_| {
        let start = Instant::now();
        let answer = ask(format!("{} --at {early} --to {}", wanted.source(), wanted.called()))?;
        ensure!(answer["entries"][0]["pod"].is_string(), "the query found no pod: {answer}");
        Ok(1e3 * start.elapsed().as_secs_f64())
    })?;
    Ok((cpu, Spread::of(&times)))
}
