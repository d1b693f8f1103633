//! The gap in traffic when a claim's pod moves between two real kubelets.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use berth_tests::cluster::{CLUSTER_PATIENCE, Cluster, Proxy, claiming, pod_on, pod_path};
use serde_json::json;

use crate::shell::{is_rerun, say};
use crate::suites;

const TARGET_SECONDS: f64 = 1.0;
/// A lost SYN must not cost TCP's own second.
const PROBE_PATIENCE: Duration = Duration::from_millis(50);
const PROBE_GAP: Duration = Duration::from_millis(5);
/// Serves the machine's uptime at the container's start, which also tells one pod from the next.
const SERVER: &str =
    "cat /proc/uptime > /dev/shm/index.html; httpd -p 80 -h /dev/shm; trap exit TERM; sleep 86400 & wait";

#[derive(clap::Args)]
pub struct Args {
    /// How many moves to measure.
    #[arg(default_value_t = 10, value_parser = clap::value_parser!(u8).range(1..))]
    moves: u8,
}

pub fn run(args: Args) -> Result<()> {
    if !is_rerun() {
        return suites::rerun_with_cluster();
    }
    say("starting a cluster");
    let cluster = Cluster::start(&[Proxy::Nftables, Proxy::Nftables]);
    cluster.install_berth();
    cluster.add_class("fixed", "10.200.0.0/24", json!({}));
    let server = SocketAddr::new(cluster.add_claim("mover", &json!({"className": "fixed"})).addr(), 80);
    let client = cluster.run_pod(&pod_on("client", "node1"));

    let (mut gaps, mut outages, mut last_start) = (Vec::new(), Vec::new(), 0.0);
    for round in 0..=args.moves {
        let watcher = client.spawn(move || wait_for_successor(server, last_start));
        if round > 0 {
            cluster.delete(&pod_path(&format!("mover{}", round - 1)));
        }
        let mut pod = claiming(pod_on(&format!("mover{round}"), &format!("node{}", 1 + round % 2)), "mover");
        pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", SERVER]);
        cluster.create_pod(&pod);
        let (start, gap, outage) = watcher.join().ok().context("the client failed")??;
        last_start = start;
        if round > 0 {
            gaps.push(gap);
            outages.push(outage);
        }
    }
    let [gap, outage] = [gaps, outages].map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        (seconds[seconds.len() / 2], seconds[seconds.len() - 1])
    });
    let verdict = if gap.1 < TARGET_SECONDS { "met" } else { "missed" };
    println!("| Over {} moves | Target | Median | Longest |\n|---|---|---|---|", args.moves);
    println!("| New container's start to its first answer | under 1 s: {verdict} | {:.2} s | {:.2} s |", gap.0, gap.1);
    println!("| Old pod's last answer to the new one's first | | {:.2} s | {:.2} s |", outage.0, outage.1);
    Ok(())
}

/// The next pod's start, the time from that to its first answer, and the time since the answer before.
fn wait_for_successor(server: SocketAddr, last_start: f64) -> Result<(f64, f64, f64)> {
    let mut answered = Instant::now();
    let deadline = answered + CLUSTER_PATIENCE;
    loop {
        ensure!(Instant::now() < deadline, "the new pod never answered");
        match probe(server) {
            Some(start) if start > last_start => {
                let now = first_number(&fs::read_to_string("/proc/uptime")?).context("cannot read the uptime")?;
                return Ok((start, now - start, answered.elapsed().as_secs_f64()));
            }
            Some(_) => answered = Instant::now(),
            None => {}
        }
        thread::sleep(PROBE_GAP);
    }
}

fn probe(server: SocketAddr) -> Option<f64> {
    let mut stream = TcpStream::connect_timeout(&server, PROBE_PATIENCE).ok()?;
    stream.set_read_timeout(Some(PROBE_PATIENCE * 4)).ok()?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).ok()?;
    first_number(answer.split_once("\r\n\r\n")?.1)
}

fn first_number(text: &str) -> Option<f64> {
    text.split(' ').next()?.parse().ok()
}
