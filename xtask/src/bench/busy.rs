//! What other programs' routes and connections, and a burst of DELs, cost a node's pods and its agent.

use std::{
    io::Write,
    net::{Ipv4Addr, UdpSocket},
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use berth_tests::lab::{Agent, Call, Family, Node, Pod, Reply, wait_within};

use super::{cpu, report::Spread};
use crate::{
    shell::{is_rerun, say},
    suites,
};

const ROUTES: u32 = 1_000_000;
const CHANGE_GAP: Duration = Duration::from_millis(50);
const PEERS: u16 = 1000;
const CONNECTIONS: u32 = 200_000;
const BURST: usize = 110;
const BURSTS: usize = 5;
const ROUNDS: usize = 21;
/// Lets what one call left to the background end before the next is timed.
const PAUSE: Duration = Duration::from_millis(60);
const CPU_WINDOW: Duration = Duration::from_secs(10);

struct Figure {
    what: &'static str,
    /// On a quiet node and on the busy one.
    values: [String; 2],
    result: f64,
    unit: &'static str,
    limit: f64,
}

pub fn run() -> Result<()> {
    if !is_rerun() {
        return suites::rerun_in_lab();
    }
    println!("| Measure | Quiet | Busy | Result | Target |\n|---|---|---|---|---|");
    show(during_dels()?);
    show([beside_connections()?]);
    show(beside_routes()?);
    Ok(())
}

fn show(figures: impl IntoIterator<Item = Figure>) {
    for Figure { what, values: [quiet, busy], result, unit, limit } in figures {
        let missed = if result <= limit { "" } else { ": **missed**" };
        println!("| {what} | {quiet} | {busy} | {result:.2}{unit} | at most {limit}{unit}{missed} |");
    }
}

fn milliseconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}

fn time(call: &Call) -> f64 {
    sleep(PAUSE);
    milliseconds(|| drop(call.run().ok()))
}

fn slowdown(what: &'static str, [quiet, busy]: &[Vec<f64>; 2], limit: f64) -> Figure {
    let values = [quiet, busy].map(|times| format!("{:.1} ms", Spread::of(times).median));
    Figure { what, values, result: Spread::of_ratios(busy, quiet).median, unit: "x", limit }
}

fn pods(count: usize) -> Vec<Pod> {
    (0..count).map(|_| Pod::new()).collect()
}

/// Each burst's slowest ADD and slowest `/status`, which take turns until its last DEL has ended.
fn during_dels() -> Result<[Figure; 2]> {
    say("bursts of DELs");
    let node = Node::new();
    let agent = node.agent().blocks(&["10.244.0.0/20", "fd00:244:1::/64"]).start();
    let probe = |pod: &Pod| {
        let call = node.cni("ADD", pod);
        [milliseconds(|| drop(call.run().ok())), milliseconds(|| drop(agent.status()))]
    };
    // All are kept to the end, as the kernel removes a namespace in the background.
    let (mut kept, mut samples) = (Vec::new(), Vec::new());
    for _ in 0..BURSTS {
        let (leaving, coming): (Vec<_>, _) = ((0..BURST).map(|_| node.add_pod()).collect(), pods(BURST));
        leaving.iter().for_each(|pod| agent.wait_hooked(pod));
        let (quiet, mut slowest, mut added) = (probe(&coming[0]), [0.0; 2], 1);
        thread::scope(|scope| {
            let burst = scope.spawn(|| {
                let plugins: Vec<_> = leaving.iter().map(|pod| node.cni("DEL", pod).spawn()).collect();
                plugins.into_iter().for_each(|plugin| drop(Reply::of(plugin).ok()));
            });
            for pod in coming[1..].iter().take_while(|_| !burst.is_finished()) {
                sleep(Duration::from_millis(10));
                let times = probe(pod);
                (slowest, added) = ([0, 1].map(|at| times[at].max(slowest[at])), added + 1);
            }
        });
        ensure!(added > 1, "the DELs ended before the first ADD began");
        coming[..added].iter().for_each(|pod| node.del_pod(pod));
        samples.push([quiet, slowest]);
        kept.push((leaving, coming));
    }
    Ok([(0, "The slowest ADD during 110 DELs"), (1, "The slowest `/status` during 110 DELs")].map(|(at, what)| {
        let [quiet, busy] =
            [0, 1].map(|side| Spread::of(&samples.iter().map(|it| it[side][at]).collect::<Vec<_>>()).median);
        Figure { what, values: [quiet, busy].map(|it| format!("{it:.1} ms")), result: busy, unit: " ms", limit: 100.0 }
    }))
}

/// All namespaces share one conntrack table, so the quiet node is the same one, earlier.
fn beside_connections() -> Result<Figure> {
    say("conntrack entries");
    let node = Node::new();
    let _agent = node.agent().start();
    let [before, after]: [Vec<Pod>; 2] = [(); 2].map(|()| (0..ROUNDS).map(|_| node.add_pod()).collect());
    let dels = |pods: &[Pod]| pods.iter().map(|pod| time(&node.cni("DEL", pod))).collect::<Vec<_>>();
    let quiet = dels(&before);
    node.set_sysctl("netfilter/nf_conntrack_udp_timeout", "120");
    let socket = node.enter(|| UdpSocket::bind("127.0.0.1:0"))?;
    for index in 0..CONNECTIONS {
        socket.send_to(&[], (Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 0).to_bits() + index), 9))?;
    }
    let busy = dels(&after);
    let count: u32 = node.sysctl("netfilter/nf_conntrack_count").parse()?;
    ensure!(count >= CONNECTIONS, "conntrack holds only {count} entries; raise nf_conntrack_max");
    node.sh("conntrack -F");
    Ok(slowdown("DEL beside 200,000 conntrack entries", &[quiet, busy], 2.0))
}

fn foreign_route(verb: &str, index: u32) -> String {
    let network = Ipv4Addr::from_bits(Ipv4Addr::new(11, 0, 0, 0).to_bits() + (index << 8));
    format!("route {verb} {network}/24 via 192.0.2.1 proto bgp\n")
}

fn start_with_peers(node: &Node) -> Agent {
    let peer = |[high, low]: [u8; 2]| format!("--peer=172.16.{high}.{low}=10.{high}.{low}.0/24");
    let address = format!("--node-address={}", node.ip(Family::V4));
    node.agent().args([address]).args((1..=PEERS).map(|number| peer(number.to_be_bytes()))).start()
}

/// The busy node's agent starts beside the routes, and so has to read them once.
fn beside_routes() -> Result<[Figure; 5]> {
    say("a million routes");
    let nodes = [Node::new(), Node::new()];
    nodes[1].ip_batch(&(0..ROUTES).map(|index| foreign_route("add", index)).collect::<String>());
    let agents = nodes.each_ref().map(start_with_peers);
    for agent in &agents {
        let is_routed =
            || agent.status()["peers"]["tunnelled"] == PEERS && agent.status().condition("Programmed").0 == "True";
        wait_within(Duration::from_secs(60), "every peer", || is_routed().then_some(()));
    }
    let mut daemon = nodes[1].command("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn()?;
    let (mut commands, is_done) = (daemon.stdin.take().context("ip has no input")?, &AtomicBool::new(false));
    let figures = thread::scope(|scope| {
        let changes = scope.spawn(move || {
            for index in (0..10_000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                let verb = if index % 2 == 0 { "del" } else { "add" };
                commands.write_all(foreign_route(verb, index / 2 * 199).as_bytes())?;
                sleep(CHANGE_GAP);
            }
            anyhow::Ok(())
        });
        let figures = compare(&nodes, &agents);
        is_done.store(true, Ordering::Relaxed);
        changes.join().ok().context("the routes stopped changing")?.and(figures)
    });
    ensure!(daemon.wait()?.success(), "a route could not be changed");
    figures
}

fn compare(nodes: &[Node; 2], agents: &[Agent; 2]) -> Result<[Figure; 5]> {
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [Pod::new(), Pod::new()]).collect();
    let [adds, dels] = ["ADD", "DEL"].map(|verb| {
        let times: Vec<_> = rounds.iter().map(|pods| [0, 1].map(|at| time(&nodes[at].cni(verb, &pods[at])))).collect();
        [0, 1].map(|at| times.iter().map(|round| round[at]).collect())
    });
    let before = [cpu::time_of(agents[0].pid())?, cpu::time_of(agents[1].pid())?];
    sleep(CPU_WINDOW);
    let share =
        |at: usize| anyhow::Ok((cpu::time_of(agents[at].pid())? - before[at]).div_duration_f64(CPU_WINDOW) * 100.0);
    let cpu = [share(0)?, share(1)?];
    let shares = cpu.map(|it| format!("{it:.2}%"));
    let memory = |what, key| {
        let sizes = agents.each_ref().map(|agent| agent.memory_mib(key));
        Figure {
            what,
            values: sizes.map(|it| format!("{it:.1} MiB")),
            result: sizes[1] / sizes[0],
            unit: "x",
            limit: 1.05,
        }
    };
    Ok([
        slowdown("ADD beside a million routes", &adds, 1.5),
        slowdown("DEL there", &dels, 2.0),
        Figure { what: "The agent's share of a CPU there", values: shares, result: cpu[1], unit: "%", limit: 2.0 },
        memory("Its resident memory there", "VmRSS"),
        memory("Its peak memory there", "VmHWM"),
    ])
}
