//! How long a claim waits for its address, and what it costs the controller, against a real API server.

use std::ops::Range;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_tests::cluster::{CLUSTER_PATIENCE, ControlPlane, Daemon, claim_path, manifest};
use berth_tests::lab::{Node, condition};
use nix::time::ClockId;
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::shell::{is_rerun, say};
use crate::suites;

const TARGET: Duration = Duration::from_millis(100);
/// The cost of one more claim among many is held against its cost among this number.
const FEW: u16 = 100;
const COST_TARGET: f64 = 3.0;
const COST_SAMPLES: usize = 100;
/// A pool's status lists this many releases, and a claim costs less until that list is full.
const WARM_UP: usize = 256;
const LANES: usize = 8;
/// Between polls. It is shorter than the harness's, since the wait is what is measured.
const GAP: Duration = Duration::from_millis(2);
/// Polls would otherwise take the API server's time from the claims that they wait for.
const FILL_GAP: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// How many claims to make, one after the other.
    #[arg(default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    claims: u16,

    /// Among how many claims to take the cost of one more.
    #[arg(long, default_value_t = 20_000, value_parser = clap::value_parser!(u16).range(200..=50_000))]
    among: u16,
}

pub fn run(args: &Args) -> Result<()> {
    if !is_rerun() {
        return suites::rerun_with_cluster();
    }
    say("starting etcd, the API server and the controller");
    let api = ControlPlane::start(Node::new());
    api.apply_file(&manifest("berth.yaml"));
    let controller = api.controller();
    api.add_class("bench", "10.200.0.0/16", json!({}));

    say("measuring among few claims");
    fill(&api, 0..FEW)?;
    cost_of_one_more(&api, &controller, WARM_UP)?;
    let among_few = cost_of_one_more(&api, &controller, COST_SAMPLES)?;
    let (mut creations, mut waits) = (Vec::new(), Vec::new());
    for number in 0..args.claims {
        let (name, start) = (format!("claim{number}"), Instant::now());
        create(&api, &name);
        creations.push(start.elapsed());
        allocated(&api, &name, GAP)?;
        waits.push(start.elapsed());
    }

    let total = args.among.max(FEW + args.claims);
    say(format!("making {total} claims"));
    fill(&api, FEW + args.claims..total)?;
    say("measuring among them");
    let among_many = cost_of_one_more(&api, &controller, COST_SAMPLES)?;

    creations.sort();
    waits.sort();
    let at = |times: &[Duration], percent: usize| times[times.len() * percent / 100];
    let (median, write) = (at(&waits, 50), at(&creations, 50));
    let verdict = if median < TARGET { "met" } else { "missed" };
    println!("| Measure, over {} claims | Target | Value |\n|---|---|---|", args.claims);
    println!("| From sending a claim to reading Allocated, median | under {TARGET:?} | {median:.1?}, {verdict} |");
    println!("| The same, 99th percentile | | {:.1?} |", at(&waits, 99));
    println!("| The median, in creations of a claim ({write:.1?} each) | | {:.1} |", median.div_duration_f64(write));
    let ratio = among_many.div_duration_f64(among_few);
    let verdict = if ratio <= COST_TARGET { "met" } else { "missed" };
    println!(
        "| The controller's CPU time for one more claim, among {total} ({among_many:.1?}) over among {FEW} \
         ({among_few:.1?}) | at most {COST_TARGET} | {ratio:.2}, {verdict} |"
    );
    Ok(())
}

fn create(api: &ControlPlane, name: &str) {
    api.add_object("namespaces/default/ipclaims", "IPClaim", name, &json!({"className": "bench"}));
}

fn poll(api: &ControlPlane, what: &str, path: &str, gap: Duration, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
    let start = Instant::now();
    loop {
        let object = api.get(path);
        if wanted(&object) {
            return Ok(object);
        }
        ensure!(start.elapsed() < CLUSTER_PATIENCE, "{path} was never {what}");
        sleep(gap);
    }
}

fn allocated(api: &ControlPlane, name: &str, gap: Duration) -> Result<Value> {
    poll(api, "allocated", &claim_path(name), gap, |claim| condition(&claim["status"], "Allocated").0 == "True")
}

/// Waits until the controller has done all that a new claim needs, and returns the path of its IPAddress.
fn mirrored(api: &ControlPlane, name: &str, gap: Duration) -> Result<String> {
    let claim = allocated(api, name, gap)?;
    let path =
        format!("/apis/networking.k8s.io/v1/ipaddresses/{}", claim["status"]["address"].as_str().unwrap_or_default());
    poll(api, "created", &path, gap, Value::is_object).map(|_| path)
}

/// Makes a claim for each number. Each lane stays at most 32 claims ahead of the controller.
fn fill(api: &ControlPlane, numbers: Range<u16>) -> Result<()> {
    let lane = |first| {
        let names: Vec<_> =
            numbers.clone().skip(first).step_by(LANES).map(|number| format!("filler{number}")).collect();
        names.chunks(32).try_for_each(|names| {
            names.iter().for_each(|name| create(api, name));
            // The newest first: by then the rest are mostly done, and cost one request each.
            names.iter().rev().try_for_each(|name| mirrored(api, name, FILL_GAP).map(drop))
        })
    };
    thread::scope(|scope| {
        let lanes: Vec<_> = (0..LANES).map(|first| scope.spawn(move || lane(first))).collect();
        lanes.into_iter().try_for_each(|lane| lane.join().expect("a lane panicked"))
    })
}

/// The controller's median CPU time from a claim's creation until it has been bound, deleted and cleaned up after.
fn cost_of_one_more(api: &ControlPlane, controller: &Daemon, samples: usize) -> Result<Duration> {
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(controller.pid().cast_signed()))?;
    let mut costs = Vec::new();
    for _ in 0..samples {
        let before = Duration::from(clock.now()?);
        create(api, "one-more");
        let mirror = mirrored(api, "one-more", GAP)?;
        api.delete(&claim_path("one-more"));
        poll(api, "deleted", &mirror, GAP, Value::is_null)?;
        costs.push(Duration::from(clock.now()?) - before);
    }
    costs.sort();
    Ok(costs[samples / 2])
}
