//! Random calls, damage and SIGKILLs against the real binaries under live traffic.
//!
//! After every round the node is compared with a reference model, and any difference panics.
//! The seed fixes the choices, but not how the calls of one round interleave.

mod census;
mod drift;
mod model;
mod report;
mod round;
mod traffic;

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::ensure;
pub use census::{addresses, assert_connected, assert_reaches, descriptors, eventually, repairs, wait_exactly};
pub use drift::{DRIFTS, Drift, Target};
use model::{BLOCKS, Model};
pub use report::{Footprint, Report};
pub use traffic::Flows;

use crate::lab::{Agent, Launch, Node, Pod, wait_for};

/// The most calls in one round.
const WIDTH: usize = 16;
/// Room for the stacks of the threads that delete veths, which come and go, and for bounded queues to fill.
const HEAP_SLACK_MIB: f64 = 1.0;
/// The agent takes ten repairs of one thing in this time for a fight, and then slows down on purpose.
const FIGHT_WINDOW: Duration = Duration::from_secs(30);
const ROUTED: &str = "for to in 10.244.2.1 fd00:244:2::1; do ip route get $to | grep -q vx-berth; done";

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub operations: usize,
    /// They all fall in the first two thirds, so that one process lives through the rest.
    pub kills: usize,
    pub seed: u64,
}

struct World {
    flows: Flows,
    agent: Agent,
    launch: Launch,
    model: Model,
    /// Sandboxes to use again.
    emptied: Vec<Pod>,
    node: Node,
    _peer: Node,
    rng: fastrand::Rng,
    /// The drift that this agent has repaired, and the pod that it was aimed at.
    drifted: Vec<(Instant, Drift, String)>,
    report: Report,
}

pub fn run(plan: Plan) -> Report {
    let (started, mut world) = (Instant::now(), World::new(plan.seed));
    let first = world.measure("at the start");
    let stormy = plan.operations * 2 / 3;
    while world.report.total() < stormy || world.report.kills < plan.kills {
        let (calls, kills) = (stormy.saturating_sub(world.report.total()), plan.kills - world.report.kills);
        let width = world.rng.usize(1..=WIDTH).min(calls);
        let kill = kills > 0 && world.rng.usize(..=calls) <= kills * WIDTH / 2;
        world.round(width, kill);
    }
    world.calm_until(plan.operations * 3 / 4);
    let warm = world.measure(&format!("after the last kill and {} operations", world.report.total()));
    world.calm_until(plan.operations);
    for pod in std::mem::take(&mut world.model.pods) {
        world.node.del_pod(&pod);
    }
    world.check();
    eventually(|| {
        let open = descriptors(&world.agent);
        ensure!(open <= first.descriptors.min(warm.descriptors), "{open} descriptors, from {first:?} and {warm:?}");
        let tombstones = std::fs::read_dir(world.node.socket().with_file_name("tombstones"));
        ensure!(tombstones.into_iter().flatten().next().is_none(), "tombstones are left");
        Ok(())
    });
    let last = world.measure(&format!("the same process after {}", world.report.total()));
    assert!(last.heap_mib <= warm.heap_mib + HEAP_SLACK_MIB, "the agent grew from {warm:?} to {last:?}");
    Report { round_trips: world.flows.finish(), elapsed: started.elapsed(), ..world.report }
}

impl World {
    fn new(seed: u64) -> Self {
        let [node, peer] = Node::several();
        // As kube-proxy's does, it keeps the kernel translating known flows while berth's table is deleted.
        node.nft("table inet proxy { chain late { type nat hook postrouting priority 99; meta mark 1 masquerade; }; }");
        let launch = node.agent().peered(&node, &peer).args(["--tunnel=always", "--resync-interval=3600"]);
        let agent = launch.clone().blocks(BLOCKS[0]).start();
        let residents = vec![node.add_pod(), node.add_pod()];
        residents.iter().for_each(|pod| agent.wait_hooked(pod));
        Self {
            flows: Flows::start(&node, &residents[0], &residents[1]),
            agent,
            launch,
            model: Model::new(BLOCKS[0], residents),
            emptied: Vec::new(),
            node,
            _peer: peer,
            rng: fastrand::Rng::with_seed(seed),
            drifted: Vec::new(),
            report: Report::default(),
        }
    }

    fn count(&mut self, operation: &'static str) {
        *self.report.operations.entry(operation).or_default() += 1;
        if self.report.total().is_multiple_of(500) {
            eprintln!("{} operations, {} kills", self.report.total(), self.report.kills);
        }
    }

    fn calm_until(&mut self, operations: usize) {
        while let left @ 1.. = operations.saturating_sub(self.report.total()) {
            let width = self.rng.usize(1..=WIDTH).min(left);
            self.round(width, false);
        }
    }

    fn round(&mut self, width: usize, kill: bool) {
        // A standalone agent's blocks change only with a restart.
        let change_blocks = kill && self.rng.u8(..6) == 0;
        if change_blocks {
            self.change_blocks();
        }
        let room = self.model.room();
        let calls = self.start_calls(width);
        if kill && !change_blocks {
            sleep(Duration::from_micros(self.rng.u64(..1000) << self.rng.u8(..6)));
            self.kill();
            self.agent.respawn();
        }
        let emptied = self.finish_calls(calls, room);
        self.agent.wait_ready();
        // The sandboxes stay until now, so that it is DEL and GC that must have emptied them.
        self.check();
        self.emptied.extend(emptied.into_iter().map(|pod| Pod { result: serde_json::Value::Null, ..pod }));
        if self.rng.u8(..3) == 0 {
            self.drift();
        }
    }

    fn kill(&mut self) {
        assert_eq!(self.agent.exited(), None, "the agent ended by itself");
        self.agent.kill();
        self.report.kills += 1;
        self.drifted.clear();
    }

    fn change_blocks(&mut self) {
        let blocks = BLOCKS[self.rng.usize(..BLOCKS.len())];
        self.kill();
        self.agent = self.launch.clone().blocks(blocks).spawn();
        self.model.set_blocks(blocks);
        self.count("block change");
    }

    fn check(&self) {
        self.model.check_conditions(&wait_exactly(&self.node, &self.agent, self.model.live()));
    }

    fn drift(&mut self) {
        let Some(pod) = self.rng.choice(&self.model.pods).cloned() else { return };
        let drift = DRIFTS[self.rng.usize(..DRIFTS.len())];
        self.drifted.retain(|(when, ..)| when.elapsed() < FIGHT_WINDOW);
        // Damage to the node can make for several repairs, and for one in every pod.
        let recent = self.drifted.iter().filter(|(_, earlier, id)| !earlier.concerns_one_pod() || *id == pod.id);
        if recent.count() >= if drift.concerns_one_pod() { 6 } else { 3 } {
            return;
        }
        self.agent.wait_hooked(&pod);
        let (node, agent, model) = (&self.node, &self.agent, &self.model);
        let suffer = || {
            let (before, start) = (repairs(&agent.status(), drift.kind), Instant::now());
            drift.inflict(node, &pod);
            agent.wait_status(&format!("the repair of: {}", drift.name), |now| repairs(now, drift.kind) > before);
            let taken = start.elapsed();
            wait_exactly(node, agent, model.live());
            if !drift.concerns_one_pod() {
                wait_for("the routes to the other node", || node.succeeds(ROUTED));
            }
            taken
        };
        let taken = if drift.target == Target::Forwarding { self.flows.without_udp(suffer) } else { suffer() };
        self.report.repairs.entry(drift.kind).or_default().push(taken);
        self.drifted.push((Instant::now(), drift, pod.id));
        self.count("drift");
    }

    fn measure(&mut self, when: &str) -> Footprint {
        // The least of several, as the agent's periodic work opens files for a moment.
        let sample = |_| {
            sleep(Duration::from_millis(20));
            descriptors(&self.agent)
        };
        let descriptors = (0..10).map(sample).min().unwrap_or_default();
        let footprint = Footprint { heap_mib: self.agent.memory_mib("RssAnon"), descriptors };
        self.report.footprints.push((when.to_owned(), footprint));
        footprint
    }
}
