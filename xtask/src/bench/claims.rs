//! How long a claim waits for its address, against a real API server.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_tests::cluster::{CLUSTER_PATIENCE, ControlPlane, claim_path, manifest};
use berth_tests::lab::{Node, condition};
use serde_json::json;

use crate::shell::{is_rerun, say};
use crate::suites;

const TARGET: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// How many claims to make, one after the other.
    #[arg(default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    claims: u16,
}

pub fn run(args: &Args) -> Result<()> {
    if !is_rerun() {
        return suites::rerun_with_cluster();
    }
    say("starting etcd, the API server and the controller");
    let api = ControlPlane::start(Node::new());
    api.apply_file(&manifest("berth.yaml"));
    let _controller = api.controller();
    api.add_class("bench", "10.200.0.0/16", json!({}));
    let spec = json!({"className": "bench"});
    api.add_claim("first", &spec);

    say("measuring");
    let (mut creations, mut waits) = (Vec::new(), Vec::new());
    for number in 0..args.claims {
        let name = format!("claim{number}");
        let claim =
            json!({"apiVersion": "berth.dev/v1alpha1", "kind": "IPClaim", "metadata": {"name": name}, "spec": spec});
        let start = Instant::now();
        api.create(claim_path("").trim_end_matches('/'), &claim);
        creations.push(start.elapsed());
        while condition(&api.get(&claim_path(&name))["status"], "Allocated").0 != "True" {
            ensure!(start.elapsed() < CLUSTER_PATIENCE, "{name} was never allocated");
            sleep(Duration::from_millis(2));
        }
        waits.push(start.elapsed());
    }
    creations.sort();
    waits.sort();
    let at = |times: &[Duration], percent: usize| times[times.len() * percent / 100];
    let (median, write) = (at(&waits, 50), at(&creations, 50));
    let verdict = if median < TARGET { "met" } else { "missed" };
    println!("| Measure, over {} claims | Target | Value |\n|---|---|---|", args.claims);
    println!("| From sending a claim to reading Allocated, median | under {TARGET:?} | {median:.1?}, {verdict} |");
    println!("| The same, 99th percentile | | {:.1?} |", at(&waits, 99));
    println!("| The median, in creations of a claim ({write:.1?} each) | | {:.1} |", median.div_duration_f64(write));
    Ok(())
}
