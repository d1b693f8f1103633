//! How long new connections fail when an egress address moves to another gateway.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_tests::cluster::Gateways;
use berth_tests::lab::{Connection, Family, PATIENCE, Pod, Protocol};
use serde_json::json;

use crate::shell::{is_rerun, say};
use crate::suites;

const TARGET_SECONDS: f64 = 5.0;
const CALL_PATIENCE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    /// How many moves of each kind to measure.
    #[arg(default_value_t = 10, value_parser = clap::value_parser!(u8).range(1..))]
    moves: u8,
}

pub fn run(args: Args) -> Result<()> {
    if !is_rerun() {
        return suites::rerun_with_cluster();
    }
    say("starting an API server and three nodes");
    let (lab, mut spec) = (Gateways::start(|_, launch| launch), Gateways::translating(&["two", "three"]));
    spec["addresses"] = json!([{"className": "lan4"}]);
    lab.apply("partner", &spec);
    let pod = lab.start_pod(lab.member("one"), "pay", "api");
    let cordon = |node: &str, is_cordoned: bool| {
        lab.merge(&lab.member(node).object.path(), &json!({"spec": {"unschedulable": is_cordoned}}));
    };
    let (mut losses, mut cordons) = (Vec::new(), Vec::new());
    for round in 0..args.moves {
        let gateway = || lab.wait_programmed("partner", "InSync").remove(0).1;
        let old = gateway();
        // Each round starts at another point between two probes.
        thread::sleep(Duration::from_millis(37) * round.into());
        losses.push(gap(&lab, &pod, || {
            lab.member(&old).agent().kill();
            lab.set_link(&old, false);
        })?);
        lab.wait_moved_off("partner", &old);
        lab.set_link(&old, true);
        lab.member(&old).agent().restart();
        lab.member(&old).agent().wait_condition("EgressPolicy", "True", "Enforced");

        let old = gateway();
        cordons.push(gap(&lab, &pod, || cordon(&old, true))?);
        lab.wait_moved_off("partner", &old);
        cordon(&old, false);
    }
    let [loss, cordon] = [losses, cordons].map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        (seconds[seconds.len() / 2], seconds[seconds.len() - 1])
    });
    let verdict = if loss.1 <= TARGET_SECONDS { "met" } else { "missed" };
    println!("| No new connection, over {} moves | Target | Median | Longest |\n|---|---|---|---|", args.moves);
    println!(
        "| The gateway loses its link and its agent | at most 5 s: {verdict} | {:.2} s | {:.2} s |",
        loss.0, loss.1
    );
    println!("| The gateway is cordoned | | {:.2} s | {:.2} s |", cordon.0, cordon.1);
    Ok(())
}

/// The seconds from the last connection that worked to the next, around a fault that ends five in a row.
fn gap(lab: &Gateways, pod: &Pod, fault: impl FnOnce()) -> Result<f64> {
    let server = lab.server(Family::V4);
    let (start, mut failures, mut answered) = (Instant::now(), 0, Instant::now());
    fault();
    loop {
        ensure!(start.elapsed() < PATIENCE, "the address did not move");
        match Connection::over(Protocol::Tcp.socket(pod, server)?, server, CALL_PATIENCE) {
            Ok(_) if failures >= 5 => return Ok(answered.elapsed().as_secs_f64()),
            Ok(_) => (failures, answered) = (0, Instant::now()),
            Err(_) => failures += 1,
        }
        thread::sleep(Duration::from_millis(2));
    }
}
