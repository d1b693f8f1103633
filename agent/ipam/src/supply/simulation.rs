//! How much of what nodes hold is in use, on the real ledger and the real decisions, with the default settings.
//!
//! `cargo test --lib simulation::growing -- --nocapture` prints the figures.

use super::{
    tests::{attach, block, key},
    *,
};

const NODES: usize = 1000;
const MEAN_PODS: f64 = 30.0;
const MAX_PODS: usize = 110;
/// A step is a minute, so a block takes three to go back where a real one takes 70 s.
const MINUTES: u32 = 75;
const WARM_UP: u32 = 45;
const POD_MINUTES: f64 = 20.0;
/// How long a node keeps its level of load, on average.
const LEVEL_MINUTES: f64 = 120.0;

/// Knuth's linear congruential generator, so that the figures never change with a library.
struct Dice(u64);

impl Dice {
    /// Between 0 and 1, and never 0.
    fn roll(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((self.0 >> 11) + 1) as f64 / (1_u64 << 53) as f64
    }

    /// A gamma distribution of shape two: many light nodes, and a few at the kubelet's limit.
    fn level(&mut self) -> f64 {
        -MEAN_PODS / 2.0 * (self.roll() * self.roll()).ln()
    }

    fn poisson(&mut self, mean: f64) -> usize {
        let mut product = 1.0;
        let is_within = |_: &usize| {
            product *= self.roll();
            product > (-mean).exp()
        };
        (0..MAX_PODS).take_while(is_within).count()
    }
}

#[derive(Default)]
struct Pool {
    free: Vec<IpNet>,
    cut: u32,
    grants: u32,
}

struct SimulatedNode {
    ledger: Ledger,
    supply: Supply,
    advertised: Option<u64>,
    level: f64,
    pods: Vec<u32>,
}

impl SimulatedNode {
    fn review(&mut self, pool: &mut Pool, now: Instant) {
        let (count, families) = (self.pods.len() as u64, [Family::V4].into());
        let load = Load { requested: count, backed: count, owed: 0 };
        let facts = Facts { load, families: &families, unwanted: &BTreeSet::new(), advertised: self.advertised };
        let decision = self.supply.decide(&mut self.ledger, &facts, now);
        self.advertised = Some(decision.capacity);
        for cidr in decision.releasable {
            self.ledger.remove_block(cidr);
            pool.free.push(cidr);
        }
        if decision.lacking.contains_key(&Family::V4) {
            pool.grants += 1;
            pool.cut += u32::from(pool.free.is_empty());
            assert!(self.ledger.add_pooled(pool.free.pop().unwrap_or(block(Family::V4, pool.cut))));
            self.review(pool, now);
        }
        self.ledger.journal.0.clear();
    }
}

#[test]
fn growing_blocks_keep_most_held_addresses_in_use() {
    let (mut dice, mut pool, start) = (Dice(1), Pool::default(), Instant::now());
    let node = |_| SimulatedNode {
        ledger: Ledger::default(),
        supply: Supply::new(Settings::default()),
        advertised: None,
        level: dice.level(),
        pods: Vec::new(),
    };
    let mut nodes: Vec<SimulatedNode> = (0..NODES).map(node).collect();
    let (mut started, mut used, mut held) = (0, 0, 0);
    for minute in 0..MINUTES {
        let now = start + Duration::from_secs(60) * minute;
        for node in &mut nodes {
            if dice.roll() < 1.0 / LEVEL_MINUTES {
                node.level = dice.level();
            }
            for pod in node.pods.extract_if(.., |_| dice.roll() < 1.0 / POD_MINUTES) {
                node.ledger.detach(&key(pod));
            }
            let arrivals = dice.poisson(if minute == 0 { node.level } else { node.level / POD_MINUTES });
            for _ in 0..arrivals.min(MAX_PODS - node.pods.len()) {
                // The scheduler waits for the node to advertise more.
                if node.advertised <= Some(node.pods.len() as u64) {
                    node.review(&mut pool, now);
                }
                started += 1;
                assert!(attach(&mut node.ledger, started, None));
                node.pods.push(started);
            }
            node.review(&mut pool, now);
            if minute >= WARM_UP {
                used += node.pods.len();
                held += node.ledger.blocks().len() * 8;
            }
        }
    }
    let [used, held] = [used, held].map(|sum| sum as f64 / f64::from(MINUTES - WARM_UP));
    let mut counts: Vec<_> = nodes.iter().map(|node| node.pods.len()).collect();
    counts.sort_unstable();
    let [low, median, high] = [5, 50, 95].map(|percent| counts[NODES * percent / 100]);
    let (mean, growing, fixed) = (used / NODES as f64, used / held, used / (NODES * 256) as f64);
    println!("{started} pods started; {mean:.1} a node (5th percentile {low}, median {median}, 95th {high})");
    println!("/29 blocks: {held:.0} addresses held, {:.1}% in use", growing * 100.0);
    println!("            at most {} held at once, {} blocks granted", pool.cut * 8, pool.grants);
    println!("fixed /24s: {} addresses held, {:.1}% in use", NODES * 256, fixed * 100.0);
    assert!((29.0..31.0).contains(&mean) && high > 5 * low, "the load is not the one described");
    assert!(growing >= 0.70 && fixed < 0.125);
}
