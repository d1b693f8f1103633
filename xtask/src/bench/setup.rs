//! The time that a runtime waits for the plugin's whole process, and the agent's memory.

use std::thread::sleep;
use std::time::{Duration, Instant};

use berth_tests::lab::{Family, Node, Pod, Reply};

use super::Filter;
use super::host::{Host, NETWORKS, Network};
use super::report::{Row, Spread, Target};
use crate::shell::say;

const ADD: &str = "ADD, dual-stack against IPv4";
const DEL: &str = "DEL";
const BURST: &str = "110 ADDs at once";
const MEMORY: &str = "Resident memory and eBPF maps, with 250 pods";
const ADD_250: &str = "The 250th ADD against the first";
const ADD_2000: &str = "The 2,000th ADD against the first";
pub const NAMES: [&str; 6] = [ADD, DEL, BURST, MEMORY, ADD_250, ADD_2000];

const ROUNDS: usize = 21;
const BURSTS: usize = 3;
/// Lets what one call left to the background end before the next is timed.
const PAUSE: Duration = Duration::from_millis(60);

pub fn measure(filter: &Filter) -> Vec<Row> {
    let mut rows = Vec::new();
    if filter.wants(ADD) || filter.wants(DEL) {
        rows.extend(one_at_a_time());
    }
    if filter.wants(BURST) {
        rows.push(bursts());
    }
    if [MEMORY, ADD_250, ADD_2000].iter().any(|name| filter.wants(name)) {
        rows.extend(crowded(filter.wants(ADD_2000)));
    }
    rows.retain(|row| filter.wants(&row.name));
    rows
}

/// The seconds that each host takes for `verb` on each of its pods. The hosts take turns.
fn in_turns(verb: &str, hosts: [&Host; 2], pods: &mut [[Pod; 2]]) -> [Vec<f64>; 2] {
    let mut times = [Vec::new(), Vec::new()];
    for round in pods {
        for ((host, pod), times) in hosts.iter().zip(round).zip(&mut times) {
            let call = host.cni(verb, pod, Family::V4);
            sleep(PAUSE);
            let start = Instant::now();
            let reply = call.run();
            times.push(start.elapsed().as_secs_f64());
            pod.result = reply.ok();
        }
    }
    times
}

fn pod_pairs() -> Vec<[Pod; 2]> {
    (0..ROUNDS).map(|_| [Pod::new(), Pod::new()]).collect()
}

fn milliseconds(times: &[f64]) -> String {
    format!("{:.1} ms", Spread::of(times).median * 1e3)
}

fn faster(name: &str, [berth, baseline]: &[Vec<f64>; 2], least: f64) -> Row {
    Row {
        name: name.into(),
        berth: milliseconds(berth),
        baseline: milliseconds(baseline),
        ..Row::new(Spread::of_ratios(baseline, berth), Target::AtLeast(least))
    }
}

fn one_at_a_time() -> [Row; 2] {
    say("ADD and DEL");
    let (hosts, mut pods) = (NETWORKS.map(Host::alone), pod_pairs());
    let [added, deleted] = ["ADD", "DEL"].map(|verb| in_turns(verb, hosts.each_ref(), &mut pods));
    [faster(ADD, &added, 4.0), faster(DEL, &deleted, 1.0)]
}

fn bursts() -> Row {
    say(BURST);
    // All are kept to the end, as the kernel removes a namespace in the background.
    let rounds: Vec<_> = (0..BURSTS)
        .map(|_| NETWORKS.map(|network| (Host::alone(network), (0..110).map(|_| Pod::new()).collect::<Vec<_>>())))
        .collect();
    let mut times = [Vec::new(), Vec::new()];
    for ((host, pods), side) in rounds.iter().flatten().zip([0, 1].into_iter().cycle()) {
        let calls: Vec<_> = pods.iter().map(|pod| host.cni("ADD", pod, Family::V4)).collect();
        let start = Instant::now();
        let plugins: Vec<_> = calls.iter().map(|call| call.spawn()).collect();
        plugins.into_iter().for_each(|plugin| drop(Reply::of(plugin).ok()));
        times[side].push(start.elapsed().as_secs_f64());
        wait_hooked(host);
    }
    faster(BURST, &times, 4.0)
}

fn wait_hooked(host: &Host) {
    if let Some(agent) = &host.agent {
        agent.wait_status("every pod to be hooked", |status| {
            status.attachments().iter().all(|pod| pod["fastPath"] == "Hooked")
        });
    }
}

/// Fills one node, and compares its ADDs with those of an empty one.
fn crowded(to_2000: bool) -> Vec<Row> {
    let node = Node::new();
    let launch = node.agent().blocks(&["10.244.0.0/20", "fd00:244:1::/64"]);
    let full = Host::start(Network::Berth, node, launch);
    let (mut rows, mut residents, mut kept) = (Vec::new(), Vec::new(), Vec::new());
    for (name, count, most) in [(ADD_250, 250, 1.2), (ADD_2000, 2000, 2.0)].into_iter().take(1 + usize::from(to_2000)) {
        say(format!("filling a node to {count} pods"));
        while residents.len() + ROUNDS < count {
            residents.push(full.node.add_pod());
        }
        wait_hooked(&full);
        let (empty, mut pods) = (Host::alone(Network::Berth), pod_pairs());
        let [late, first] = in_turns("ADD", [&full, &empty], &mut pods);
        residents.extend(pods.iter().map(|[resident, _]| resident.clone()));
        kept.push((empty, pods));
        if name == ADD_250 {
            rows.push(memory(&full));
        }
        rows.push(Row {
            name: name.into(),
            berth: format!("{}, from {}", milliseconds(&late), milliseconds(&first)),
            ..Row::new(Spread::of_ratios(&late, &first), Target::AtMost(most))
        });
    }
    rows
}

fn memory(host: &Host) -> Row {
    wait_hooked(host);
    let agent = host.agent.as_ref().expect("berth has an agent");
    let maps = agent.status()["fastPath"]["mapBytes"].as_f64().expect("the status gives the maps' size") / 1_048_576.0;
    let resident = agent.memory_mib("VmRSS");
    Row {
        name: MEMORY.into(),
        berth: format!("{resident:.1} and {maps:.1} MiB"),
        ..Row::new(Spread::of(&[resident + maps]), Target::Mebibytes(24.0))
    }
}
