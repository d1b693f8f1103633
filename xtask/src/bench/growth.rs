//! Whether a kubelet ever fails a pod that was scheduled into a block which its node had only just got.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_tests::cluster::{Cluster, Proxy, items, manifest, node_path, pod_on};
use berth_tests::lab::{Run, wait_for};
use serde_json::{Value, json};

use crate::shell::{is_rerun, say};
use crate::suites;

const NODE: &str = "node1";
const RESOURCE: &str = "berth.dev/ip";
/// The node is emptied after this many growths, which keeps it within the kubelet's limit of pods.
const BATCH: u16 = 20;
/// The load ends by itself, even if the run hangs.
const LONGEST: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Args {
    /// How many times the node's capacity rises while pods wait for it.
    #[arg(default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..=500))]
    growths: u16,
}

pub fn run(args: &Args) -> Result<()> {
    if !is_rerun() {
        return suites::rerun_with_cluster();
    }
    say("starting a cluster");
    let cluster = set_up();
    let (is_done, start) = (AtomicBool::new(false), Instant::now());
    let spinners = 2 * thread::available_parallelism()?.get();
    let outcomes = thread::scope(|scope| {
        for _ in 0..spinners {
            scope.spawn(|| while !black_box(&is_done).load(Ordering::Relaxed) && start.elapsed() < LONGEST {});
        }
        let outcomes =
            scope.spawn(|| (1..=args.growths).map(|number| grow(&cluster, number)).collect::<Vec<_>>()).join();
        is_done.store(true, Ordering::Relaxed);
        outcomes.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    let mut waits: Vec<Duration> = outcomes.iter().flatten().copied().collect();
    waits.sort();
    let failed = outcomes.len() - waits.len();
    println!(
        "| Measure, over {} growths beside {spinners} busy threads | Target | Value |\n|---|---|---|",
        args.growths
    );
    println!("| Growths in which the kubelet failed a pod | 0 | {failed} |");
    println!(
        "| From a new pool to the pods' admission, median | | {:.1?} |",
        waits.get(waits.len() / 2).unwrap_or(&LONGEST)
    );
    ensure!(failed == 0, "the kubelet failed a pod in {failed} growths");
    Ok(())
}

/// One node whose blocks have two addresses each, and whose first block is full.
fn set_up() -> Cluster {
    let cluster = Cluster::start_without_pod_cidrs(&[Proxy::Nftables]);
    cluster.load_berth_image();
    cluster.apply_file(&manifest("berth.yaml"));
    cluster.kubectl("-n kube-system set env daemonset/berth BERTH_SPARE_ADDRESSES=1 BERTH_BLOCK_RETURN_DELAY=2s").run();
    cluster.apply_file(&manifest("scheduling.yaml"));
    cluster.add_class("blocks", "10.244.100.0/31", json!({"prefixLength": 31}));
    cluster.mark_block_class("blocks");
    cluster.wait_rollout("berth");
    cluster.wait_nodes_ready();
    wait_for("the policy to be in force", || {
        cluster
            .create("/api/v1/namespaces/default/pods?dryRun=All", &pod_on("probe", NODE))
            .to_string()
            .contains(RESOURCE)
    });
    cluster.run_pods([&pod_on("resident1", NODE), &pod_on("resident2", NODE)]);
    cluster
}

/// How long two waiting pods took to be admitted once there was a pool. None if either was failed.
fn grow(cluster: &Cluster, number: u16) -> Option<Duration> {
    let paths = ["a", "b"].map(|suffix| {
        let mut pod = pod_on(&format!("growth{number}{suffix}"), NODE);
        pod["metadata"]["labels"]["name"] = "growth".into();
        cluster.create_pod(&pod)
    });
    for path in &paths {
        cluster
            .wait("the pod to be refused", path, |pod| pod["status"].to_string().contains("Insufficient berth.dev/ip"));
    }
    let (start, [high, low]) = (Instant::now(), (2 * number).to_be_bytes());
    let pool = json!({"cidr": format!("10.244.{}.{low}/31", 101 + high), "classNames": ["blocks"]});
    cluster.add_object("ippools", "IPPool", &format!("growth{number}"), &pool);
    // The kubelet sets this both when it admits a pod and when it fails one.
    let pods =
        paths.map(|path| cluster.wait("the kubelet's answer", &path, |pod| pod["status"]["startTime"].is_string()));
    let outcome = pods.iter().all(|pod| pod["status"]["phase"] != "Failed").then(|| start.elapsed());
    if number.is_multiple_of(BATCH) || outcome.is_none() {
        say(format!("{number} growths"));
        empty(cluster);
    }
    outcome
}

fn empty(cluster: &Cluster) {
    let pools = cluster.get("/apis/berth.dev/v1alpha1/ippools");
    let names: Vec<&str> =
        items(&pools).iter().filter_map(|it| it["metadata"]["name"].as_str()).filter(|it| *it != "blocks").collect();
    cluster.kubectl("delete pod --selector name=growth").run();
    cluster.kubectl("delete ippool --wait=false").args(&names).run();
    cluster.kubectl("-n kube-system delete ipclaim --wait=false").args(later_blocks(cluster)).run();
    cluster.wait("the pools to go", "/apis/berth.dev/v1alpha1/ippools", |pools| items(pools).len() == 1);
    cluster.wait("the first capacity", &node_path(NODE), |node| node["status"]["allocatable"][RESOURCE] == "2");
}

fn later_blocks(cluster: &Cluster) -> Vec<String> {
    let claims = cluster.get("/apis/berth.dev/v1alpha1/namespaces/kube-system/ipclaims");
    let is_later = |claim: &&Value| claim["status"]["pool"].as_str().is_some_and(|pool| pool != "blocks");
    items(&claims)
        .iter()
        .filter(is_later)
        .filter_map(|claim| claim["metadata"]["name"].as_str().map(Into::into))
        .collect()
}
