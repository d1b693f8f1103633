//! What a large cluster costs one agent, against a real API server that holds made-up Nodes.

use std::{
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use berth_tests::{
    cluster::{CLUSTER_PATIENCE, ControlPlane, KernelWrites, MadeUpNode, manifest},
    lab::{Agent, Echo, Family, Node, PATIENCE, POLICY, Protocol, source_seen, wait_some, wait_within},
};
use serde_json::json;

use super::cpu;
use crate::{
    shell::{is_rerun, say},
    suites,
};

const POOL: &str = "100.64.0.0/10";
const CHANGES: u16 = 21;
const HEARTBEATS: u16 = 300;
const IDLE: Duration = Duration::from_secs(30);
/// A change is over once the kernel has announced nothing for this long.
const QUIET: Duration = Duration::from_millis(300);
const MEMORY_TARGET_MIB: f64 = 40.0;

#[derive(clap::Args)]
pub struct Args {
    /// The cluster sizes to measure, ascending.
    #[arg(default_values_t = [500, 5000], value_parser = clap::value_parser!(u16).range(2..=15_000))]
    nodes: Vec<u16>,
    /// Give each Node this many /29 blocks from a pool, beside its podCIDRs.
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(0..=32))]
    blocks: u8,
}

/// A measure, its target and its value.
type Figure = (String, &'static str, String);

pub fn run(args: Args) -> Result<()> {
    ensure!(args.nodes.is_sorted(), "give the sizes in ascending order");
    if !is_rerun() {
        return suites::rerun_with_cluster();
    }
    say("starting etcd and the API server");
    let [node, control_plane] = Node::several();
    let api = ControlPlane::start(control_plane);
    api.apply_file(&manifest("berth.yaml"));
    api.set_masquerade_config(POLICY);
    MadeUpNode::of("own", &node).create(&api);

    if args.blocks > 0 {
        api.add_class("blocks", POOL, json!({"prefixLength": 29}));
        api.mark_block_class("blocks");
    }

    let (mut columns, mut peers) = (Vec::new(), 0);
    for size in &args.nodes {
        say(format!("creating {size} Nodes"));
        populate(&api, peers..size - 1, args.blocks);
        peers = size - 1;
        say("measuring");
        columns.push(measure(&api, &node, peers, args.blocks)?);
    }
    let heads: Vec<_> = args.nodes.iter().map(|size| format!("{size} Nodes")).collect();
    println!("| Measure | Target | {} |\n|---|---|{}", heads.join(" | "), "---|".repeat(heads.len()));
    for (row, (what, target, _)) in columns[0].iter().enumerate() {
        let values: Vec<_> = columns.iter().map(|column| column[row].2.as_str()).collect();
        println!("| {what} | {target} | {} |", values.join(" | "));
    }
    Ok(())
}

fn populate(api: &ControlPlane, indexes: Range<u16>, blocks: u8) {
    let _controller = (blocks > 0).then(|| api.controller());
    let create = |index| {
        let node = MadeUpNode::remote(index);
        node.create(api);
        if blocks > 0 {
            let object = api.get(&node.path());
            let ask = |block| api.ask_block(&object, &format!("{}.{block}", node.name), "blocks");
            (0..blocks).map(ask).collect::<Vec<_>>().iter().for_each(|claim| drop(api.take_block(&object, claim)));
        }
    };
    thread::scope(|scope| {
        for lane in 0..4 {
            let share = indexes.clone().skip(lane).step_by(4);
            scope.spawn(move || share.for_each(create));
        }
    });
}

fn measure(api: &ControlPlane, node: &Node, peers: u16, blocks: u8) -> Result<Vec<Figure>> {
    let started = Instant::now();
    let agent = api.agent(node, "own").start();
    wait_within(CLUSTER_PATIENCE, "every peer", || {
        let status = agent.status();
        (status["peers"]["tunnelled"] == peers && status.condition("Programmed").0 == "True").then_some(())
    });
    wait_within(CLUSTER_PATIENCE, "every block", || {
        let routed = node.sh(&format!("ip route show root {POOL} type unicast")).lines().count();
        (routed == usize::from(peers) * usize::from(blocks)).then_some(())
    });
    let mut figures = vec![("Start until every peer is routed".into(), "", format!("{:.1?}", started.elapsed()))];
    let bench = Bench { api, agent, kernel: KernelWrites::watch(node) };
    bench.settle();

    let visitors: Vec<_> = (peers..peers + CHANGES).map(MadeUpNode::remote).collect();
    let moved = |visitor: &MadeUpNode, index| MadeUpNode {
        addresses: MadeUpNode::remote(16_000 + index).addresses,
        ..visitor.clone()
    };
    let each = |index: u16| &visitors[usize::from(index)];
    figures.extend(bench.changes("joins", |index| each(index).create(api))?);
    figures.extend(bench.changes("changes address", |index| moved(each(index), index).report_addresses(api))?);
    figures.extend(bench.changes("leaves", |index| api.delete(&each(index).path()))?);
    figures.extend(bench.heartbeats(peers)?);
    figures.extend(bench.idle()?);
    figures.push(("A ConfigMap edit is in force".into(), "1 s", spread(config_map_edits(api, node))));
    for (what, key) in [("Resident memory", "VmRSS"), ("Resident memory at its peak", "VmHWM")] {
        let mib = bench.agent.memory_mib(key);
        let verdict = if mib > MEMORY_TARGET_MIB { " (missed)" } else { "" };
        figures.push((what.into(), "40 MiB", format!("{mib:.1} MiB{verdict}")));
    }
    Ok(figures)
}

struct Bench<'a> {
    api: &'a ControlPlane,
    agent: Agent,
    kernel: KernelWrites,
}

impl Bench<'_> {
    /// Waits for the kernel to fall quiet. Returns how many writes came, and when the last did.
    fn settle(&self) -> (usize, Instant) {
        let (start, mut count, mut last) = (Instant::now(), 0, Instant::now());
        while last.elapsed() < QUIET && start.elapsed() < PATIENCE {
            if let writes @ 1.. = self.kernel.take() {
                (count, last) = (count + writes, Instant::now());
            }
            thread::sleep(Duration::from_micros(500));
        }
        (count, last)
    }

    /// The delay runs from the API request's start to the last kernel write.
    fn changes(&self, what: &str, change: impl Fn(u16)) -> Result<[Figure; 3]> {
        let (before, mut writes, mut delays) = (self.cpu()?, Vec::new(), Vec::new());
        for index in 0..CHANGES {
            let start = Instant::now();
            change(index);
            let first = wait_some("a kernel write", || Some(self.kernel.take()).filter(|count| *count > 0));
            let (more, last) = self.settle();
            writes.push(first + more);
            delays.push(last - start);
        }
        writes.sort_unstable();
        let cpu = (self.cpu()? - before) / CHANGES.into();
        Ok([
            (format!("A Node {what}: kernel writes"), "constant", writes[writes.len() / 2].to_string()),
            (format!("A Node {what}: CPU"), "constant", format!("{cpu:.1?}")),
            (format!("A Node {what}: delay"), "constant", spread(delays)),
        ])
    }

    fn heartbeats(&self, peers: u16) -> Result<[Figure; 2]> {
        let before = self.cpu()?;
        for beat in 0..HEARTBEATS {
            // Each size gets times of its own: the API server drops a write that changes nothing.
            MadeUpNode::remote(beat % peers).heartbeat(self.api, u32::from(1 + beat + peers % 3000));
        }
        let (writes, _) = self.settle();
        Ok([
            (format!("{HEARTBEATS} heartbeats: kernel writes"), "0", writes.to_string()),
            ("A heartbeat: CPU".into(), "", format!("{:.1?}", (self.cpu()? - before) / HEARTBEATS.into())),
        ])
    }

    fn idle(&self) -> Result<[Figure; 3]> {
        let api_writes = || self.api.agent_requests().iter().filter(|request| request.is_write()).count();
        let (cpu, written) = (self.cpu()?, api_writes());
        thread::sleep(IDLE);
        Ok([
            (format!("Idle for {IDLE:?}: API writes"), "0", (api_writes() - written).to_string()),
            (format!("Idle for {IDLE:?}: kernel writes"), "0", self.kernel.take().to_string()),
            (format!("Idle for {IDLE:?}: CPU"), "", format!("{:.1?}", self.cpu()? - cpu)),
        ])
    }

    fn cpu(&self) -> Result<Duration> {
        cpu::time_of(self.agent.pid())
    }
}

/// From each edit's request until a new connection leaves with the other source.
fn config_map_edits(api: &ControlPlane, node: &Node) -> Vec<Duration> {
    let (pod, server) = (node.add_pod(), Echo::start(&node.outside, Family::V4.exempt()));
    let edits = [("nonMasqueradeCIDRs: []", node.ip(Family::V4)), (POLICY, pod.ip(Family::V4))];
    let delays = edits.iter().cycle().take(20).map(|(config, source)| {
        let start = Instant::now();
        api.set_masquerade_config(config);
        wait_some("the edit", || {
            source_seen(&pod, Protocol::Tcp, server.address).ok().filter(|seen| seen.ip() == *source)
        });
        let delay = start.elapsed();
        thread::sleep(QUIET);
        delay
    });
    let delays = delays.collect();
    node.del_pod(&pod);
    delays
}

/// The median, then the least and the most.
fn spread(mut samples: Vec<Duration>) -> String {
    samples.sort_unstable();
    format!("{:.0?} ({:.0?} to {:.0?})", samples[samples.len() / 2], samples[0], samples[samples.len() - 1])
}
